"""Activations as matrix products read them: in float16."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from stages.kernels.gpu.intrinsics import await_inputs, to_half
from stages.kernels.gpu.launch import Launcher
from stages.kernels.operands import Operand
from stages.messages import STEP_ROWS


def is_few(rows: int) -> bool:
    return rows <= STEP_ROWS


def empty_operand(rows: int, width: int, device: torch.device) -> Operand:
    return torch.empty((rows, width), dtype=torch.float16, device=device)


@triton.jit
def store_operand(out: tl.tensor, start: tl.tensor, x: tl.tensor, count: tl.tensor) -> None:
    """Write the first `count` values of a flat x at element `start`; both are multiples of 16."""
    index = tl.arange(0, x.shape[0])
    tl.store(out + tl.multiple_of(start, 16) + index, to_half(x), index < count)


@triton.jit(do_not_specialize=["count"])
def _convert(values: tl.tensor, out: tl.tensor, count: tl.int32, PDL: tl.constexpr) -> None:
    await_inputs(PDL)
    start = tl.program_id(0) * 512
    index = start + tl.arange(0, 512)
    store_operand(out, start, tl.load(values + index, index < count, 0.0), count - start)


def to_operand(launch: Launcher, values: torch.Tensor) -> Operand:
    out = empty_operand(len(values), values.shape[1], values.device)
    launch(_convert, (triton.cdiv(values.numel(), 512),), values, out, values.numel())
    return out
