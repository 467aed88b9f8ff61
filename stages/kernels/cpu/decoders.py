"""Decodes every format, for all CPU kernels: a block becomes 8-bit codes, scales and mins."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stages.kernels.cpu.instructions import from_half, gather, look_up
from stages.kernels.cpu.vectors import Memory, Value, concat, constant
from stages.weights import codebooks
from stages.weights.formats import Field, Format

RUN = 32  # the fewest weights that are decoded at a time
INT8 = Format("I8", 24, 1, (Field("value", 1),))  # of 8-bit KV, whose scales lie elsewhere
_Runs = Callable[[range], Value]  # from one or two runs of a block to a lane for each weight


class Block(NamedTuple):
    """A weight is ±(code - the format's zero) * scale - min.

    Each lane of `scales` and `mins` covers an equal share of the block, 16 weights or more.
    """

    codes: _Runs  # int8, or uint8 below 128
    scales: Value
    mins: Value | None = None
    negative: _Runs | None = None


def decode_block(layout: Format, block: Memory, count: int = 1) -> Block:
    """Blocks that have a single scale can be taken as one, `count` at a time."""
    return _DECODERS[layout.name](_Fields(layout, block, count))


def decode_floats(layout: Format, weights: Memory, lanes: int) -> Value:
    if layout.name == "F32":
        return weights.load(np.float32, lanes)
    if layout is INT8:
        return weights.load(np.int8, lanes).astype(np.float32)
    bits = weights.load(np.uint16, lanes)
    if layout.name == "F16":
        return from_half(bits)
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _split(values: Value, bits: int, count: int, dtype: DTypeLike = np.uint32) -> Value:
    """Cut each integer into `count` codes, lowest first."""
    spread = values.stretch(values.lanes * count).astype(dtype)
    return spread >> bits * np.arange(count) & (1 << bits) - 1


def _floats(integers: Value) -> Value:
    return integers.astype(np.int32).astype(np.float32)


@dataclass(frozen=True)
class _Fields:
    layout: Format
    block: Memory
    count: int

    def at(self, name: str) -> Memory:
        return self.block + self.layout.offset(name)

    def read(self, name: str, dtype: DTypeLike = np.uint8) -> Value:
        nbytes = next(field.nbytes for field in self.layout.fields if field.name == name)
        return self.at(name).load(dtype, nbytes // np.dtype(dtype).itemsize)

    def of_each(self, name: str, dtype: DTypeLike) -> Value:
        """Read a number from each of the blocks."""
        starts = range(0, self.count * self.layout.block_bytes, self.layout.block_bytes)
        return concat([(self.at(name) + start).load(dtype, 1) for start in starts])

    def halves(self, name: str = "d") -> Value:
        return from_half(self.of_each(name, np.uint16))

    def half(self, name: str = "d") -> Value:
        """Return a float16 field in 8 lanes, since it is cheaper to repeat before widening."""
        return from_half(self.read(name, np.uint16).stretch(8))

    def scaled(self, factors: Value, name: str = "d") -> Value:
        return self.half(name).tile(factors.lanes // 8) * _floats(factors)

    def codes(self, runs: range) -> Value:
        """Join the low and high bits of each weight's code."""
        fields = {field.name: field for field in self.layout.fields}
        low = self._bits(fields["low"], runs)
        if "high" not in fields:
            return low
        return low | self._bits(fields["high"], runs, fields["low"].bits)

    def levels(self, runs: range) -> Value:
        return look_up(codebooks.levels(self.layout.name), self.codes(runs))

    def entries(self, index: Value, grid: NDArray[np.int8] | None = None) -> _Runs:
        """Look up the block's codebook entries. The format's own have no signs."""
        values = codebooks.grid(self.layout.name).view(np.uint8) if grid is None else grid
        table = Memory.table(self.block.builder, f"grid.{self.layout.name}", values)
        entries_of = gather(table, index, values.shape[1])
        return lambda runs: concat([*map(entries_of, runs)]).view(values.dtype)

    def _bits(self, field: Field, runs: range, shift: int = 0) -> Value:
        """Return a field's codes, moved `shift` bits up. Bytes are shifted four at a time."""
        parts, depths = zip(*(self._words(field, run) for run in runs), strict=True)
        words, down = concat(parts), np.concatenate(depths) - shift
        codes = (words >> down if down.min() >= 0 else words << -down).view(np.uint8)
        if field.bits == 2 and field.span < RUN:
            codes = codes[np.arange(codes.lanes).reshape(-1, 4, 4).mT.ravel()]
        return codes & ((1 << field.bits) - 1) << shift

    def _words(self, field: Field, run: int) -> tuple[Value, list[int]]:
        """Return 8 words whose bytes hold a run's codes, and how many bits up in each they lie."""
        number, run = divmod(run, self.layout.block_weights // RUN)
        start, bits = self.at(field.name) + number * self.layout.block_bytes, field.bits
        if field.span >= RUN:
            layer, column = divmod(run * RUN, field.span)
            group, layer = divmod(layer, 8 // bits)
            return (start + (group * field.span + column)).load(np.uint32, 8), [layer * bits] * 8
        if bits == 4:
            return (start + 16 * run).load(np.uint32, 4).tile(2), [0] * 4 + [4] * 4
        if bits == 2:
            return (start + 8 * run).load(np.uint32, 2).stretch(8), [0, 2, 4, 6] * 2
        flags = _flags(start)(range(run, run + 1))
        return constant(start.builder, 255, np.uint8, RUN).where(flags, 0).view(np.uint32), [0] * 8


def _flags(bits: Memory) -> _Runs:
    return lambda runs: (bits + 4 * runs[0]).load(np.uint32, len(runs)).view(bool)


def _with_parity(signs: Value) -> _Runs:
    """Add the eighth sign to each byte, which makes the number of negative weights even."""
    words = signs.view(np.uint32)
    parity = words ^ words << 4 & 0xF0F0F0F0
    parity ^= parity << 2
    parity ^= parity << 1
    return _flags((words | parity & 0x80808080).spill())


def _q8_0(b: _Fields) -> Block:
    return Block(lambda runs: b.codes(runs).view(np.int8), b.halves())


def _mxfp4(b: _Fields) -> Block:
    exponent = b.of_each("exponent", np.uint8).astype(np.uint32)
    bits = ((exponent + 1) << 21).where(exponent < 2, (exponent - 1) << 23)
    return Block(b.levels, bits.view(np.float32))


def _q2_k(b: _Fields) -> Block:
    scales = b.read("scales")
    return Block(b.codes, b.scaled(scales & 15), b.scaled(scales >> 4, "dmin"))


def _q3_k(b: _Fields) -> Block:
    words = b.read("scales", np.uint32)
    low = words[[0, 1, 0, 1]] >> [0, 0, 4, 4] & 0x0F0F0F0F
    high = words[[2, 2, 2, 2]] >> [0, 2, 4, 6] & 0x03030303
    return Block(b.codes, b.scaled((low | high << 4).view(np.int8) - 32))


def _q4_k(b: _Fields) -> Block:
    words = b.at("scales").load(np.uint32, 4)  # the fourth belongs to the next field
    low = words[[0, 2, 1, 2]] >> [0, 0, 0, 4] & [0x3F3F3F3F, 0x0F0F0F0F]
    high = words[[0, 0, 1, 1]] >> 2 & [0, 0x30303030]
    factors = (low | high).view(np.uint8)
    return Block(b.codes, b.scaled(factors[:8]), b.scaled(factors[8:], "dmin"))


def _iq4_xs(b: _Fields) -> Block:
    high = _split(b.read("scales_high", np.uint16), 2, 8)
    return Block(b.levels, b.scaled((_split(b.read("scales", np.uint32), 4, 8) | high << 4) - 32))


def _iq1(b: _Fields, high: Value, d: Value, scales: Value) -> Block:
    """`high` has three bits of each index; its fourth moves the entry down, not up, by 1/8."""
    eighths = 8 * codebooks.grid(b.layout.name)
    index = b.read("index").astype(np.uint16) | high << 8
    codes = b.entries(index, np.concatenate([eighths + 1, eighths - 1]))
    return Block(codes, d.stretch(scales.lanes) * _floats(scales * 2 + 1) * 0.125)


def _iq1_s(b: _Fields) -> Block:
    words = b.read("index_high", np.uint16)
    high = _split(words, 3, 4, np.uint16) | (words >> 12 & 8).stretch(32)
    return _iq1(b, high, b.half(), words >> 12 & 7)


def _iq1_m(b: _Fields) -> Block:
    words = b.read("scales", np.uint16)
    # The block's own scale is spread over the top four bits of its four scale words.
    d = from_half((words >> 12 << [0, 4, 8, 12]).fold())
    return _iq1(b, _split(b.read("index_high"), 4, 2, np.uint16), d, _split(words, 3, 4))


def _codebook(b: _Fields, index: Value, negative: _Runs, scales: Value, step: float) -> Block:
    return Block(b.entries(index), b.scaled(scales * 2 + 1) * step, negative=negative)


def _xxs(b: _Fields, index: Value, words: Value, step: float) -> Block:
    """Each word holds the 28 signs and the scale of 32 weights."""
    pairs = words & 0x3FFF | words << 2 & 0x3FFF0000
    signs = pairs & 0x007F007F | pairs << 1 & 0x7F007F00
    return _codebook(b, index, _with_parity(signs), words >> 28, step)


def _iq2_xxs(b: _Fields) -> Block:
    words = b.read("index", np.uint32)
    return _xxs(b, words[0::2].view(np.uint8), words[1::2], 0.125)


def _iq2_xs(b: _Fields) -> Block:
    words, scales = b.read("index", np.uint16), _split(b.read("scales", np.uint32), 4, 8)
    return _codebook(b, words & 511, _with_parity((words >> 9).astype(np.uint8)), scales, 0.125)


def _iq2_s(b: _Fields) -> Block:
    # A multiplication moves each pair of bits into place, as AVX2 cannot shift 16-bit lanes apart.
    high = b.read("index_high").stretch(32).astype(np.uint16) * [256, 64, 16, 4] & 0x300
    index, scales = b.read("index").astype(np.uint16), _split(b.read("scales", np.uint32), 4, 8)
    return _codebook(b, index | high, _flags(b.at("signs")), scales, 0.125)


def _iq3_s(b: _Fields) -> Block:
    index = b.read("index").astype(np.uint16)
    index = (index | 256).where(b.read("index_high").view(bool), index)
    return _codebook(b, index, _flags(b.at("signs")), _split(b.read("scales", np.uint32), 4, 8), 1)


_DECODERS: dict[str, Callable[[_Fields], Block]] = {
    **dict.fromkeys(("Q2_0", "Q4_0", "Q5_0"), lambda b: Block(b.codes, b.halves())),
    **dict.fromkeys(("Q4_1", "Q5_1"), lambda b: Block(b.codes, b.halves(), -b.halves("dmin"))),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q4_k,
    "Q6_K": lambda b: Block(b.codes, b.scaled(b.read("scales", np.int8))),
    "IQ4_NL": lambda b: Block(b.levels, b.halves()),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": lambda b: _xxs(b, b.read("index"), b.read("signs", np.uint32), 0.25),
    "IQ3_S": _iq3_s,
}
