"""Activations as matrix products read them.

A few rows are multiplied on the packed weights, as 8-bit codes with a scale for every 16; the
kernel that makes the rows writes those too. More rows go to the tensor cores in float16.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from stages.kernels.gpu.decode import to_floats
from stages.kernels.gpu.intrinsics import await_inputs, dot_bytes, half, load_words, to_half
from stages.kernels.gpu.launch import Launcher
from stages.kernels.operands import Operand
from stages.messages import STEP_ROWS

_VALUES, _CODES, _SCALES = map(tl.constexpr, range(3))  # the parts of an Operand


def is_few(rows: int) -> bool:
    return rows <= STEP_ROWS


def empty_operand(rows: int, width: int, device: torch.device) -> Operand:
    values = torch.empty((rows, width), dtype=torch.float16, device=device)
    if not is_few(rows):
        return Operand(values)
    codes = torch.empty((rows, width), dtype=torch.int8, device=device)
    # Beside each scale is the sum of its 16 values, which meets the weights' bias.
    return Operand(values, codes, torch.empty((rows, width // 16, 2), device=device))


@triton.jit
def store_operand(out: tl.tuple, start: tl.tensor, x: tl.tensor, count: tl.tensor) -> None:
    """Write the first `count` values of a flat x at element `start`; both are multiples of 16."""
    index = tl.arange(0, x.shape[0])
    start = tl.multiple_of(start, 16)
    tl.store(out[_VALUES] + start + index, to_half(x), index < count)
    if len(out) > _CODES:
        groups = x.reshape(x.shape[0] // 16, 16)
        scale = tl.max(tl.abs(groups), 1) / 127
        codes = tl.floor(groups * (1 / tl.maximum(scale, 1e-30))[:, None] + 0.5)
        tl.store(out[_CODES] + start + index, codes.reshape(x.shape).to(tl.int8), index < count)
        group = tl.arange(0, x.shape[0] // 16)[:, None]
        pairs = tl.join(scale, scale * tl.sum(codes, 1))
        tl.store(out[_SCALES] + start // 8 + 2 * group + tl.arange(0, 2), pairs, 16 * group < count)


@triton.jit(do_not_specialize=["count"])
def _convert(values: tl.tensor, out: tl.tuple, count: tl.int32, PDL: tl.constexpr) -> None:
    await_inputs(PDL)
    start = tl.program_id(0) * 512
    index = start + tl.arange(0, 512)
    store_operand(out, start, tl.load(values + index, index < count, 0.0), count - start)


def to_operand(launch: Launcher, values: torch.Tensor) -> Operand:
    out = empty_operand(len(values), values.shape[1], values.device)
    launch(_convert, (triton.cdiv(values.numel(), 512),), values, out, values.numel())
    return out


@triton.jit
def dot_unit(C: tl.constexpr, decoded: tl.tuple, x: tl.tuple, unit: tl.tensor) -> tl.tensor:
    """Multiply a decoded unit of weights by unit number `unit` of an operand."""
    total = tl.zeros(unit.shape, tl.float32)
    if C.is_float:
        weights, words = to_floats(C, decoded), load_words(x[_VALUES] + 8 * unit, 4)
        for i in tl.static_range(8):
            total += weights[i] * half(words[i // 2] >> 16 * (i % 2))
    else:
        codes, scales, biases = decoded
        words, factors = load_words(x[_CODES] + 32 * unit, 8), load_words(x[_SCALES] + 4 * unit, 4)
        for h in tl.static_range(2):
            products = tl.zeros(unit.shape, tl.int32)
            for i in tl.static_range(4 * h, 4 * h + 4):
                products = dot_bytes(codes[i], words[i], products)
            x_sum = factors[2 * h + 1].to(tl.float32, bitcast=True)
            part = products * factors[2 * h].to(tl.float32, bitcast=True)
            if C.zero != 0:
                part -= C.zero * x_sum
            total += scales[h] * part
            if C.has_min:
                total += biases[h] * x_sum
    return total
