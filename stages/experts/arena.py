"""How the expert cache's memory is cut up. Integers only, so that it is planned without torch."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from stages.weights.checkpoint import Checkpoint
from stages.weights.formats import padded_blocks

GRANULE_BYTES = 256  # a place in the arena counts these
COURIER_LANES = 4  # a prompt's largest kernels can keep a lane waiting for two copies' time
STACKS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


def expert_offsets(checkpoint: Checkpoint, layer: int) -> list[int]:
    """Return where an expert's three matrices start, in RAM and in the cache, and then its size."""
    sizes = []
    for name in STACKS:
        layout, shape = checkpoint.describe(f"blk.{layer}.{name}")
        nbytes = padded_blocks(layout, shape) * layout.block_bytes
        sizes.append(-(-nbytes // GRANULE_BYTES) * GRANULE_BYTES)
    return [0, *accumulate(sizes)]


class Arena:
    """One block of device memory, dealt out to the layers a slot at a time, in turn.

    A window borrows the block's end for the experts that it fetches but does not keep, so every
    layer lends about as many slots as the others, and a small window borrows few.
    """

    def __init__(self, expert_bytes: Sequence[int], experts: int, nbytes: int) -> None:
        self._sizes, self.experts = [size // GRANULE_BYTES for size in expert_bytes], experts
        self.nbytes, self.granules = nbytes, nbytes // GRANULE_BYTES
        self.places: list[list[int]] = [[] for _ in expert_bytes]  # by layer, rising
        end = 0
        for _ in range(experts):
            for places, size in zip(self.places, self._sizes, strict=True):
                if end + size <= self.granules:
                    places.append(end)
                    end += size

    @property
    def slots(self) -> int:
        return sum(map(len, self.places))

    def borrow(self, wanted: tuple[int, ...], buffers: int = 1) -> int | None:
        """Return each buffer's granules, if they fit, when each layer wants so many experts."""
        size = 0
        while (limit := self.granules - buffers * size) >= 0:
            need = max(
                min(count, self.experts - bisect_right(places, limit - each)) * each
                for count, places, each in zip(wanted, self.places, self._sizes, strict=True)
            )
            if need <= size:
                return size
            size = need
        return None


def least_bytes(expert_bytes: Sequence[int], experts: int) -> int:
    """Return the smallest cache: a prompt may want every expert of a layer at once."""
    return experts * max(expert_bytes)


def courier_bytes(expert_bytes: Sequence[int], experts: int) -> int:
    """Return the device memory, beside the cache's, through which the host sends experts."""
    largest = max(expert_bytes)
    return COURIER_LANES * largest * min(max((32 << 20) // largest, 1), experts)
