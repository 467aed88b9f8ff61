"""The ggml storage types: where each one keeps the parts of a block."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Field:
    """A run of bytes in a block.

    A field with `bits` holds one code of that width for each weight. The codes fill the lowest
    bits of `span` consecutive bytes, then the next higher bits of the same bytes, and so on,
    before they move to the next `span` bytes.
    """

    name: str
    nbytes: int
    bits: int = 0
    span: int = 0


@dataclass(frozen=True)
class Format:
    """A storage type. A float type is a block of one weight."""

    name: str
    type_id: int
    block_weights: int
    fields: tuple[Field, ...]
    zero: int = 0  # the code that stands for 0, where codes are spaced evenly

    @property
    def block_bytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    @property
    def is_float(self) -> bool:
        return self.block_weights == 1

    def offset(self, name: str) -> int:
        """Return where a field starts in the block."""
        index = [field.name for field in self.fields].index(name)
        return sum(field.nbytes for field in self.fields[:index])

    def row_bytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


@dataclass(frozen=True)
class Packed:
    """A matrix, or a stack of them, as its file stores it.

    `shape` counts weights and ends with the input dimension. `data` has the same shape, but counts
    bytes in its last axis. It is usually a read-only view of a mapped file. Each matrix is
    contiguous; the matrices of a stack may lie apart.
    """

    format: Format
    shape: tuple[int, ...]
    data: NDArray[np.uint8]


def padded_blocks(layout: Format, shape: tuple[int, ...]) -> int:
    """Return the blocks of one matrix, rounded up so that a run of any field stays aligned."""
    return -(-shape[-2] * shape[-1] // layout.block_weights // 16) * 16


_D, _MIN = Field("d", 2), Field("dmin", 2)
_LOW4, _HIGH1 = Field("low", 16, bits=4, span=16), Field("high", 4, bits=1, span=1)
_K_LOW2, _K_LOW4 = Field("low", 64, bits=2, span=32), Field("low", 128, bits=4, span=32)
_K_HIGH1, _K_SCALES = Field("high", 32, bits=1, span=32), Field("scales", 12)
_Q6_CODES = Field("low", 128, bits=4, span=64), Field("high", 64, bits=2, span=32)
_IQ4_SCALES = Field("scales_high", 2), Field("scales", 4)
_IQ_HIGH, _IQ_SIGNS = Field("index_high", 8), Field("signs", 32)

FORMATS: dict[str, Format] = {
    entry.name: entry
    for entry in (
        Format("F32", 0, 1, (Field("value", 4),)),
        Format("F16", 1, 1, (Field("value", 2),)),
        Format("BF16", 30, 1, (Field("value", 2),)),
        Format("Q2_0", 42, 64, (_D, Field("low", 16, bits=2, span=1)), zero=1),
        Format("Q4_0", 2, 32, (_D, _LOW4), zero=8),
        Format("Q4_1", 3, 32, (_D, _MIN, _LOW4)),
        Format("Q5_0", 6, 32, (_D, _HIGH1, _LOW4), zero=16),
        Format("Q5_1", 7, 32, (_D, _MIN, _HIGH1, _LOW4)),
        Format("Q8_0", 8, 32, (_D, Field("low", 32, bits=8, span=32))),
        Format("Q2_K", 10, 256, (Field("scales", 16), _K_LOW2, _D, _MIN)),
        Format("Q3_K", 11, 256, (_K_HIGH1, _K_LOW2, _K_SCALES, _D), zero=4),
        Format("Q4_K", 12, 256, (_D, _MIN, _K_SCALES, _K_LOW4)),
        Format("Q5_K", 13, 256, (_D, _MIN, _K_SCALES, _K_HIGH1, _K_LOW4)),
        Format("Q6_K", 14, 256, (*_Q6_CODES, Field("scales", 16), _D), zero=32),
        Format("IQ4_NL", 20, 32, (_D, _LOW4)),
        Format("IQ4_XS", 23, 256, (_D, *_IQ4_SCALES, Field("low", 128, bits=4, span=16))),
        Format("MXFP4", 39, 32, (Field("exponent", 1), _LOW4)),
        Format("IQ1_S", 19, 256, (_D, Field("index", 32), Field("index_high", 16))),
        Format("IQ1_M", 29, 256, (Field("index", 32), Field("index_high", 16), Field("scales", 8))),
        Format("IQ2_XXS", 16, 256, (_D, Field("index", 64))),
        Format("IQ2_XS", 17, 256, (_D, Field("index", 64), Field("scales", 8))),
        Format("IQ2_S", 22, 256, (_D, Field("index", 32), _IQ_SIGNS, _IQ_HIGH, Field("scales", 8))),
        Format("IQ3_XXS", 18, 256, (_D, Field("index", 64), _IQ_SIGNS)),
        Format("IQ3_S", 21, 256, (_D, Field("index", 64), _IQ_HIGH, _IQ_SIGNS, Field("scales", 4))),
    )
}
