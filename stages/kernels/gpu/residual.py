"""Between blocks: adding to the residual streams, norming them, and blending them."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.kernels.gpu.decode import to_floats
from stages.kernels.gpu.intrinsics import await_inputs, load_words, release_next, sum_lanes, to_half
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.operand import empty_operand, store_operand
from stages.kernels.gpu.planes import grid_table
from stages.kernels.gpu.project import load_row, project_few, project_many, tiling, widened
from stages.kernels.operands import MixWeights, Operand, Residual


@triton.jit
def rms_scale(x: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """Return the factor that norms the last axis of x, which is zero past WIDTH."""
    return tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) / WIDTH + EPS)


@triton.jit(do_not_specialize=["inject_stride"], do_not_specialize_on_alignment=["inject"])
def _add_norm(
    streams: tl.tensor,
    update: tl.tensor,
    inject: tl.tensor,
    inject_stride: tl.int32,
    weight: tl.tensor,
    summed: tl.tensor,
    out: tl.tuple,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, stream = tl.program_id(0), tl.program_id(1)
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside, start = column < WIDTH, (row * STREAMS + stream) * WIDTH
    if weight is not None:
        gain = tl.load(weight + stream * WIDTH + column, inside, 0.0)
    await_inputs(PDL)
    x = tl.load(streams + start + column, inside, 0.0)
    if update is not None:
        scale = SCALE
        if inject is not None:
            scale *= 2 * tl.sigmoid(tl.load(inject + row * inject_stride + stream) / STREAMS)
        x += scale * tl.load(update + row * WIDTH + column, inside, 0.0)
        tl.store(summed + start + column, x, inside)
    if weight is not None:
        store_operand(out, start, x * rms_scale(x, WIDTH, EPS) * gain, WIDTH)


def add_norm(
    launch: Launcher, residual: Residual, weight: Tensor | None, out: Operand | None, eps: float
) -> Tensor:
    """Return the updated streams; with a `weight`, also write them normed to `out`."""
    streams, update, inject, scale = residual
    if update is None and weight is None:
        return streams
    width = (update if update is not None else weight).shape[1]  # type: ignore[union-attr]
    summed = streams if update is None else torch.empty_like(streams)
    count = streams.shape[1] // width
    args = streams, update, inject, 0 if inject is None else inject.stride(0), weight, summed, out
    launch(_add_norm, (len(streams), count), *args, count, width, scale, eps, num_warps=8)
    return summed


@triton.jit(do_not_specialize=["x_rows"])
def _blend_few(
    normed: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    out: tl.tuple,
    grids: tl.tensor,
    x_rows: tl.int32,
    T: tl.constexpr,
    STREAMS: tl.constexpr,
    LOW_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program makes 16 columns, the fewest that share a scale, from every stream."""
    release_next(PDL)
    WIDTH: tl.constexpr = T.rows // STREAMS
    UNIT: tl.constexpr = T.codec().unit_weights
    first = tl.program_id(0) * 16
    thread, cell = tl.arange(0, 16 * STREAMS * T.lanes), tl.arange(0, 16 * STREAMS)
    lane, own = thread % T.lanes, thread // T.lanes
    decoded = load_row(T, up, own % STREAMS * WIDTH + first + own // STREAMS, lane, grids)
    await_inputs(PDL)
    for x_row in range(x_rows):
        z = tl.load(normed + x_row * T.rows + cell % STREAMS * WIDTH + first + cell // STREAMS)
        total = tl.zeros(thread.shape, tl.float32)
        for step in tl.static_range(tl.constexpr(T.steps)):
            unit = lane + step * T.lanes
            start = x_row * LOW_STRIDE + tl.minimum(unit, T.units - 1) * UNIT
            inputs, weights = load_words(low + start, UNIT), to_floats(T.codec(), decoded[step])
            part = tl.zeros(thread.shape, tl.float32)
            for i in tl.static_range(UNIT):
                part += weights[i] * inputs[i].to(tl.float32, bitcast=True)
            total += tl.where(unit < T.units, part, 0.0)
        blended = sum_lanes(tl.sigmoid(sum_lanes(total, T.lanes)) * z, STREAMS) / STREAMS
        store_operand(out, x_row * WIDTH + first, blended, 16)


@triton.jit(do_not_specialize=["x_rows"])
def _blend_many(
    normed: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    x_rows: tl.int32,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    STREAMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    DEPTH: tl.constexpr = 64 if RANK % 64 == 0 else 16
    # Tiles past the edge repeat the last row, and write the same values again.
    row = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), x_rows - 1)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    blended = tl.zeros((ROWS, COLUMNS), tl.float32)
    for stream in range(STREAMS):
        z = tl.load(normed + (row * STREAMS + stream) * WIDTH + column)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, RANK, DEPTH):
            depth = first + tl.arange(0, DEPTH)
            weights = tl.load(up + (stream * WIDTH + column) * RANK + depth[:, None])
            total = tl.dot(tl.load(low + row * RANK + depth[None, :]), weights, total)
        blended += tl.sigmoid(total) * z
    tl.store(out + row * WIDTH + column, to_half(blended / STREAMS))


def mix(
    launch: Launcher, normed: Operand, w: MixWeights, streams: int
) -> tuple[Operand, Tensor | None]:
    rows, device = len(normed.values), normed.values.device
    rank, width = w.down.shape[0], w.down.shape[1] // streams
    out = empty_operand(rows, width, device)
    matrices = [w.down, w.inject] if w.inject else [w.down]
    if normed.codes is not None:
        low = project_few(launch, normed, matrices, silu_gain=1 / streams)
        up = tiling(w.up)
        args = normed.values, low, w.up.data, out, grid_table(device), rows, up, streams
        warps = max(16 * streams * up.lanes // 32, 1)
        launch(
            _blend_few,
            (width // 16,),
            *args,
            low.stride(0),
            num_warps=warps,
            num_stages=1,
            maxnreg=64,
        )
    else:
        low = project_many(launch, normed, matrices)
        active = torch.nn.functional.silu(low[:, :rank] / streams).half()
        columns = 64 if width % 64 == 0 else 32
        grid = width // columns, triton.cdiv(rows, 128)
        tensors = normed.values, active, widened(launch, [w.up]), out.values
        launch(_blend_many, grid, *tensors, rows, rank, width, streams, 128, columns, num_warps=8)
    return out, low[:, rank:] if w.inject else None
