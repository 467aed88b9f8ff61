"""How a packed matrix lies on the GPU.

Each field of the file's blocks gets a plane of its own, so that threads read aligned words. Codes
are also reordered within their field, so that a shift and a mask give four neighbouring weights.
No bit is lost or added.
"""

from __future__ import annotations

from functools import cache

import numpy as np
import torch

from stages.kernels.operands import Matrix
from stages.weights import codebooks
from stages.weights.formats import FORMATS, Format

_GRID_FORMATS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_LEVEL_FORMATS = ("IQ4_NL", "IQ4_XS", "MXFP4")


class Codec:
    """A format's constants, as kernels ask for them while they compile.

    A thread decodes one unit at a time: 32 quantized weights, or 8 floats.
    """

    def __init__(self, layout: Format) -> None:
        self.layout, self.name, self.zero = layout, layout.name, layout.zero
        self.is_float = layout.is_float
        self.unit_weights = 8 if layout.is_float else 32
        self.block_units = max(layout.block_weights // 32, 1)
        self.block_bytes, self.field_count = layout.block_bytes, len(layout.fields)
        self.has_grid, self.has_levels = self.name in _GRID_FORMATS, self.name in _LEVEL_FORMATS
        self.has_min = self.has("dmin")
        self.is_signed = self.has_grid or self.has_levels or self.name == "Q8_0"
        # Table lookups take their selectors from neighbouring nibbles, not neighbouring bytes.
        self.plane_span = 1 if self.has_levels else 4

    def __repr__(self) -> str:  # part of Triton's cache key
        return self.name

    def has(self, name: str) -> bool:
        return any(field.name == name for field in self.layout.fields)

    def index(self, name: str) -> int:
        return [field.name for field in self.layout.fields].index(name)

    def offset(self, field: int) -> int:
        return self.layout.offset(self.layout.fields[field].name)

    def nbytes(self, field: int) -> int:
        return self.layout.fields[field].nbytes

    def bits(self, field: int) -> int:
        return self.layout.fields[field].bits

    def file_span(self, field: int) -> int:
        return self.layout.fields[field].span

    def sharers(self, field: int) -> int:
        """Return how many units read the same bytes of a field: one, or the whole block's."""
        entry = self.layout.fields[field]
        scattered_scale = self.name == "IQ1_M" and entry.name == "scales"
        whole = entry.name in ("d", "dmin") or entry.nbytes % self.block_units or scattered_scale
        return self.block_units if whole else 1

    def unit_bytes(self, field: int) -> int:
        if self.is_float:
            return self.block_bytes * self.unit_weights
        return self.nbytes(field) * self.sharers(field) // self.block_units

    def level_word(self, index: int) -> int:
        return int(codebooks.levels(self.name).view(np.uint32)[index])

    def grid_start(self) -> int:
        """Return where the format's codebook starts in `grid_table`, in words."""
        return sum(
            len(_grid_words(name)) for name in _GRID_FORMATS[: _GRID_FORMATS.index(self.name)]
        )


CODECS = {name: Codec(layout) for name, layout in FORMATS.items()}


def codec(matrix: Matrix) -> Codec:
    return CODECS[matrix.format.name]


@cache
def _grid_words(name: str) -> np.ndarray:
    """Pack a codebook small, since every lookup of a warp touches its own cache line."""
    grid = codebooks.grid(name)
    if grid.shape[1] == 4:
        return grid.view(np.int32).ravel()
    # Eight weights of three possible values: weight i is at bit 4·(i mod 4) + 2·(i div 4).
    ranks = np.searchsorted(np.unique(grid), grid)
    shifts = np.array([4 * (i % 4) + 2 * (i // 4) for i in range(8)])
    return (ranks << shifts).sum(1).astype(np.uint16).view(np.int32)


@cache
def grid_table(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([_grid_words(name) for name in _GRID_FORMATS])).to(
        device
    )
