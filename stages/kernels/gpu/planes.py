"""How a packed matrix lies on the GPU.

Each field of the file's blocks gets a plane of its own, so that threads read aligned words. Codes
are also reordered within their field, so that a shift and a mask give four neighbouring weights.
No bit is lost or added. Where the shape allows, 8 rows are woven together, a group of blocks of
each in turn, so that a warp's reads lie side by side.
"""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl

from stages.kernels.operands import Matrix
from stages.weights import codebooks
from stages.weights.formats import FORMATS, Format, padded_blocks

_GRID_FORMATS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_LEVEL_FORMATS = ("IQ4_NL", "IQ4_XS", "MXFP4")


class Codec:
    """A format's constants, as kernels ask for them while they compile.

    A thread decodes one unit at a time: 32 quantized weights, or 8 floats.
    """

    def __init__(self, layout: Format) -> None:
        self.layout, self.name = layout, layout.name
        self.is_float = layout.is_float
        self.unit_weights = 8 if layout.is_float else 32
        self.block_units = max(layout.block_weights // 32, 1)
        self.group_units = max(self.block_units, 4)
        self.group_blocks = self.group_units // self.block_units
        self.block_bytes, self.field_count = layout.block_bytes, len(layout.fields)
        self.has_grid, self.has_levels = self.name in _GRID_FORMATS, self.name in _LEVEL_FORMATS
        self.has_min = self.has("dmin")
        self.zero = (
            128 if self.has_levels or self.name in ("Q8_0", "IQ1_S", "IQ1_M") else layout.zero
        )
        self.has_signs = self.has_grid and not self.zero
        self.unit_words = sum(-(-self.unit_bytes(i) // 4) for i in range(self.field_count))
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
        """Return four levels' magnitudes."""
        return int(np.abs(codebooks.levels(self.name)).view(np.uint32)[index])

    def grid_start(self) -> int:
        """Return where the format's codebook starts in `grid_table`, in words."""
        return sum(
            len(_grid_words(name)) for name in _GRID_FORMATS[: _GRID_FORMATS.index(self.name)]
        )


CODECS = {name: Codec(layout) for name, layout in FORMATS.items()}


class Stored:
    """A matrix's format and size, as kernels ask for them while they compile."""

    def __init__(self, format_name: str, shape: tuple[int, ...]) -> None:
        self._codec = codec = CODECS[format_name]
        self.rows, self.width = shape[-2:]
        self.blocks = padded_blocks(codec.layout, shape)
        self.nbytes = self.blocks * codec.block_bytes
        self.units = self.width // codec.unit_weights
        self.row_blocks = self.width // codec.layout.block_weights
        is_plain = codec.is_float or self.rows % 8 or self.units % codec.group_units
        self.woven_rows = 1 if is_plain else 8

    def __repr__(self) -> str:  # part of Triton's cache key
        return f"{self._codec}_{self.rows}x{self.units}"

    def codec(self) -> Codec:  # Triton passes on a method's result, but no attribute, as a constant
        return self._codec


_stored = cache(Stored)


def stored(matrix: Matrix) -> Stored:
    return _stored(matrix.format.name, matrix.shape)


@triton.jit
def weave(
    row: tl.tensor, index: tl.tensor, per_row: tl.tensor, woven_rows: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """Return the place in the planes of a row's unit, or block, number `index`."""
    row, index = row.to(tl.uint32), index.to(tl.uint32)
    strand = row & (woven_rows - 1)
    return (row - strand) * per_row + (index // GROUP * woven_rows + strand) * GROUP + index % GROUP


@cache
def _grid_words(name: str) -> np.ndarray:
    """Pack a codebook small, since every lookup of a warp touches its own cache line."""
    grid = codebooks.grid(name)
    if grid.shape[1] == 4:
        return grid.view(np.int32).ravel()
    ranks = np.searchsorted(np.unique(grid), grid)  # eight weights of three values, a nibble each
    return (4 + ranks << 4 * np.arange(8)).sum(1).astype(np.int32)


@cache
def grid_table(device: torch.device) -> torch.Tensor:
    """Return all codebooks, aligned to more than their size, as `look_up` needs."""
    words = torch.from_numpy(np.concatenate([_grid_words(name) for name in _GRID_FORMATS]))
    room = triton.next_power_of_2(len(words))
    memory = torch.empty(2 * room, dtype=torch.int32, device=device)
    return memory[-memory.data_ptr() // 4 % room :][: len(words)].copy_(words)
