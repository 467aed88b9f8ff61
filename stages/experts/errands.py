"""Which absent experts the host sends, and which of them before the routing is known."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


def likely_count(rows: int) -> int:
    """Return about as many experts as cross the link while a layer of so many rows is computed."""
    return 32 + rows // 24


class Errands(NamedTuple):
    experts: NDArray[np.int32]
    places: NDArray[np.int32]

    def where(self, mask: NDArray[np.bool_]) -> Errands:
        return Errands(self.experts[mask], self.places[mask])

    def split(self, scores: NDArray[Any], count: int, limit: int) -> tuple[Errands, Errands]:
        """Return the `count` best by the layer's scores, and the others.

        One whose place lies below `limit` is always among the first: its slot counts as filled.
        """
        first = self.places < limit
        first[np.argsort(-scores[self.experts], kind="stable")[:count]] = True
        return self.where(first), self.where(~first)
