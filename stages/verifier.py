"""The rule that accepts drafts and guesses."""

from __future__ import annotations

from msgspec.structs import replace

from stages.messages import LATEST_SAMPLE, Sample, Segment


class Verifier:
    """Drafts do not change a sample, so a draft is right exactly when it is that sample."""

    def __init__(self) -> None:
        self._next: dict[int, tuple[int, int]] = {}  # by slot: a position and the token there

    def complete(self, segment: Segment) -> Segment:
        if segment.tokens[0] != LATEST_SAMPLE:
            return segment
        return replace(segment, tokens=[self._next[segment.slot][1]])

    def has_failed(self, segment: Segment) -> bool:
        return segment.guess and self._next.get(segment.slot) != (segment.start, segment.tokens[0])

    def accept(self, segment: Segment, samples: list[Sample]) -> list[Sample]:
        """Return the samples up to the first that is not the draft after it."""
        if not samples or self.has_failed(segment):
            return []
        drafts, kept = segment.tokens[len(segment.tokens) - segment.outputs + 1 :], 0
        while kept < len(drafts) and drafts[kept] == samples[kept].token:
            kept += 1
        self._next[segment.slot] = segment.end - len(drafts) + kept, samples[kept].token
        return samples[: kept + 1]
