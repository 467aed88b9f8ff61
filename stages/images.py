"""Puts what the vision tower sees in place of an image's token embeddings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from stages.batch import Span
from stages.messages import Admission, Image, Segment


class ImageRows:
    """An image is encoded when its first row comes up, so one in a reused prefix never is."""

    def __init__(self, tower: Callable[[Image], Tensor]) -> None:
        self._tower = tower
        self._images: dict[int, list[Image]] = {}  # by slot: those with rows still to come
        self._features: dict[int, Tensor] = {}  # by slot: of an image that a chunk ended within

    def admit(self, slot: int, admission: Admission) -> None:
        self._features.pop(slot, None)
        self._images[slot] = [each for each in admission.images if each.end > len(admission.prefix)]

    def fall_in(self, segments: Sequence[Segment]) -> bool:
        return any(next(self._before(each.slot, each.end), None) for each in segments)

    def insert(self, embeddings: Tensor, spans: Sequence[Span]) -> None:
        for span in spans:
            for image in list(self._before(span.slot, span.end)):
                features = self._features.pop(span.slot, None)
                if features is None:
                    features = self._tower(image)
                first, end = max(image.start, span.start), min(image.end, span.end)
                rows = embeddings[span.window_rows][first - span.start : end - span.start]
                rows.copy_(features[first - image.start : end - image.start])
                if end < image.end:
                    self._features[span.slot] = features
                else:
                    del self._images[span.slot][0]

    def _before(self, slot: int, end: int) -> Iterator[Image]:
        return (image for image in self._images.get(slot, ()) if image.start < end)
