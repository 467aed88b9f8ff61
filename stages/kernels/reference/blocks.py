"""Decodes packed blocks with PyTorch. Each decoder maps uint8 [blocks, bytes] to its weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from stages.weights import codebooks
from stages.weights.formats import Format

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def decode(data: Tensor, layout: Format) -> Tensor:
    """Return the float32 weights [..., n] of packed rows [..., bytes]."""
    if layout.is_float:
        return data.contiguous().view(FLOAT_TYPES[layout.name]).float()
    blocks = _Blocks(data.reshape(-1, layout.block_bytes), layout)
    return _DECODERS[layout.name](blocks).reshape(*data.shape[:-1], -1)


def _split(values: Tensor, bits: int, count: int) -> Tensor:
    """Cut each integer into `count` codes, lowest first, along a new last axis."""
    shifts = bits * torch.arange(count, dtype=values.dtype, device=values.device)
    return (values[..., None] >> shifts) & ((1 << bits) - 1)


def _scaled(codes: Tensor, scales: Tensor, mins: Tensor | None = None) -> Tensor:
    """Apply each of a block's scales to its equal share of the block's codes."""
    weights = codes.reshape(*scales.shape, -1) * scales[..., None]
    return weights if mins is None else weights - mins[..., None]


@cache
def _table(format_name: str, is_grid: bool, device: torch.device) -> Tensor:
    values = codebooks.grid(format_name) if is_grid else codebooks.levels(format_name)
    return torch.tensor(values, dtype=torch.float32, device=device)


class _Blocks:
    def __init__(self, data: Tensor, layout: Format) -> None:
        self.layout = layout
        parts = data.split([field.nbytes for field in layout.fields], dim=1)
        self._fields = {field.name: part for field, part in zip(layout.fields, parts, strict=True)}

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        part = self._fields[name]
        return part.reshape(-1).clone().view(dtype).view(len(part), -1)

    def ints(self, name: str, dtype: torch.dtype = torch.uint8) -> Tensor:
        return self.read(name, dtype).int()

    def half(self, name: str = "d") -> Tensor:
        return self.read(name, torch.float16).float()

    def codes(self) -> Tensor:
        """Join the low and high bits of each weight's code, and take off the zero."""
        codes, shift = torch.tensor(-self.layout.zero), 0
        for field in sorted(self.layout.fields, key=lambda field: field.name == "high"):
            if field.bits:
                spans = self._fields[field.name].unflatten(1, (-1, field.span))
                part = _split(spans, field.bits, 8 // field.bits).transpose(2, 3).flatten(1)
                codes, shift = (part.short() << shift) + codes, field.bits
        return codes

    def levels(self) -> Tensor:
        codes = self.codes().int()
        return _table(self.layout.name, False, codes.device)[codes]

    def entries(self, index: Tensor, signs: Tensor | None = None) -> Tensor:
        """Look up codebook entries; `signs` has a byte for every 8 weights."""
        values = _table(self.layout.name, True, index.device)[index].flatten(1)
        return values if signs is None else values * (1 - 2 * _split(signs, 1, 8).flatten(1))


def _with_parity(signs: Tensor) -> Tensor:
    """Add the eighth sign, which makes the number of negative weights even."""
    return signs | (_split(signs, 1, 7).sum(-1) & 1).int() << 7


def _q2_k(b: _Blocks) -> Tensor:
    scales = b.ints("scales")
    return _scaled(b.codes(), b.half() * (scales & 15), b.half("dmin") * (scales >> 4))


def _q3_k(b: _Blocks) -> Tensor:
    low, high = b.ints("scales").split([8, 4], dim=1)
    scales = _split(low, 4, 2).mT.flatten(1) | _split(high, 2, 4).mT.flatten(1) << 4
    return _scaled(b.codes(), b.half() * (scales - 32))


def _q4_k(b: _Blocks) -> Tensor:
    first, second, third = b.ints("scales").split(4, dim=1)
    scales = torch.cat([first & 63, third & 15 | (first >> 6) << 4], dim=1)
    mins = torch.cat([second & 63, third >> 4 | (second >> 6) << 4], dim=1)
    return _scaled(b.codes(), b.half() * scales, b.half("dmin") * mins)


def _iq4_xs(b: _Blocks) -> Tensor:
    high = _split(b.ints("scales_high"), 2, 4).flatten(1)
    scales = _split(b.ints("scales"), 4, 2).flatten(1) | high << 4
    return _scaled(b.levels(), b.half() * (scales - 32))


def _iq1_s(b: _Blocks) -> Tensor:
    high = b.ints("index_high", torch.int16)
    values = b.entries(b.ints("index") | _split(high, 3, 4).flatten(1) << 8).unflatten(1, (8, 32))
    shifted = values + torch.where(high < 0, -0.125, 0.125)[..., None]
    return _scaled(shifted, b.half() * (2 * (high >> 12 & 7) + 1))


def _iq1_m(b: _Blocks) -> Tensor:
    high, scales = _split(b.ints("index_high"), 4, 2).flatten(1), b.ints("scales", torch.int16)
    # The block's own scale is spread over the top four bits of its four scale words.
    bits = sum(((scales[:, i, None] >> 12) & 15) << 4 * i for i in range(4))
    d = torch.as_tensor(bits).short().view(torch.float16).float()
    values = b.entries(b.ints("index") | (high & 7) << 8).unflatten(1, (32, 8))
    shifted = values + torch.where(high > 7, -0.125, 0.125)[..., None]
    return _scaled(shifted, d * (2 * _split(scales, 3, 4).flatten(1) + 1))


def _xxs(b: _Blocks, index: Tensor, words: Tensor, step: float) -> Tensor:
    """Each word holds the 28 signs and the scale of 32 weights."""
    values = b.entries(index, _with_parity(_split(words, 7, 4)))
    return _scaled(values, b.half() * (0.5 + (words >> 28 & 15)) * step)


def _iq2_xxs(b: _Blocks) -> Tensor:
    words = b.ints("index", torch.int32)
    return _xxs(b, _split(words[:, 0::2], 8, 4), words[:, 1::2], 0.25)


def _iq2(b: _Blocks, index: Tensor, signs: Tensor) -> Tensor:
    scales = _split(b.ints("scales"), 4, 2).flatten(1)
    return _scaled(b.entries(index, signs), b.half() * (0.5 + scales) * 0.25)


def _iq2_xs(b: _Blocks) -> Tensor:
    words = b.ints("index", torch.int16)
    return _iq2(b, words & 511, _with_parity(words >> 9 & 127))


def _iq2_s(b: _Blocks) -> Tensor:
    high = _split(b.ints("index_high"), 2, 4).flatten(1)
    return _iq2(b, b.ints("index") | high << 8, b.ints("signs"))


def _iq3_s(b: _Blocks) -> Tensor:
    index = b.ints("index") | _split(b.ints("index_high"), 1, 8).flatten(1) << 8
    scales = _split(b.ints("scales"), 4, 2).flatten(1)
    return _scaled(b.entries(index, b.ints("signs")), b.half() * (2 * scales + 1))


_DECODERS: dict[str, Callable[[_Blocks], Tensor]] = {
    **dict.fromkeys(("Q2_0", "Q4_0", "Q5_0"), lambda b: b.codes() * b.half()),
    **dict.fromkeys(("Q4_1", "Q5_1"), lambda b: b.codes() * b.half() + b.half("dmin")),
    "Q8_0": lambda b: b.read("low", torch.int8) * b.half(),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q4_k,
    "Q6_K": lambda b: _scaled(b.codes(), b.half() * b.read("scales", torch.int8)),
    "IQ4_NL": lambda b: b.levels() * b.half(),
    "IQ4_XS": _iq4_xs,
    "MXFP4": lambda b: b.levels() * torch.exp2(b.ints("exponent") - 128.0),
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": lambda b: _xxs(b, b.ints("index"), b.ints("signs", torch.int32), 0.5),
    "IQ3_S": _iq3_s,
}
