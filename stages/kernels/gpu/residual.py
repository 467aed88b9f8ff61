"""Between blocks: adding to the residual streams, norming them, and blending them."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.kernels.gpu.intrinsics import await_earlier, await_inputs, release_next, silu, to_half
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.operand import empty_operand, store_operand
from stages.kernels.gpu.planes import grid_table
from stages.kernels.gpu.project import is_packed, project_few, project_many, widened
from stages.kernels.gpu.tiles import Cut, begin, finish, seats, tiling
from stages.kernels.gpu.warps import shared_buffer, sum_warps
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
    out: tl.tensor,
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


@triton.jit
def _sum_splits(
    low: tl.tensor, mask: tl.tensor, stride: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    total = tl.load(low, mask, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(low + split * stride, mask, 0.0)
    return total


@triton.jit(do_not_specialize=["x_rows"])
def _blend_few(
    normed: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    inject: tl.tensor,
    grids: tl.tensor,
    x_rows: tl.int32,
    T: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program makes 16 columns of 8 rows, from a tile for each stream."""
    release_next(PDL)
    STREAMS: tl.constexpr = T.tiles
    WIDTH: tl.constexpr = T.rows // STREAMS
    RANK: tl.constexpr = T.side(0).width
    STRIDE: tl.constexpr = RANK if inject is None else RANK + STREAMS
    first_input, first = tl.program_id(0) * 8, tl.program_id(1) * 16
    stream, own, start = seats(T)
    weights = (up, up), (stream * WIDTH + first + own, stream * WIDTH + first + own + 8, start)
    fetched = begin(T, weights, None)
    await_earlier(PDL)
    count, rows = tl.minimum(x_rows - first_input, 8), weights[1]
    x_row = first_input + 2 * start, first_input + 2 * start + 1
    z = [
        tl.load(normed + x_row[i % 2] * T.rows + rows[i // 2], x_row[i % 2] < x_rows, 0.0)
        for i in (0, 1, 2, 3)
    ]
    # Every warp needs all the activations, so the threads share the work through scratch.
    scratch += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 8 * RANK
    for first_cell in range(0, count * RANK, 16 * T.threads):
        index = first_cell + tl.arange(0, 16 * T.threads)
        sources = low + (first_input + index // RANK) * STRIDE + index % RANK
        active = silu(
            _sum_splits(sources, index < count * RANK, x_rows * STRIDE, STREAMS) / STREAMS
        )
        tl.store(scratch + index, to_half(active), index < count * RANK)
    tl.debug_barrier()
    (totals,) = finish(
        T, fetched, weights, None, (scratch + tl.minimum(own, count - 1) * RANK,), grids
    )
    gated = [tl.sigmoid(totals[i]) * z[i] / STREAMS for i in (0, 1, 2, 3)]
    blended = sum_warps(gated, shared_buffer(16 * T.threads), STREAMS)
    for i in tl.static_range(4):
        wanted = (stream == 0) & (x_row[i % 2] < x_rows)
        tl.store(out + x_row[i % 2] * WIDTH + rows[i // 2], to_half(blended[i]), wanted)
    if inject is not None and first == 0:
        row = first_input + own
        mask = row < x_rows
        gates = _sum_splits(low + row * STRIDE + RANK + stream, mask, x_rows * STRIDE, STREAMS)
        tl.store(inject + row * STREAMS + stream, gates, mask)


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
    rows, device = len(normed), normed.device
    rank, width = w.down.shape[0], w.down.shape[1] // streams
    out = empty_operand(rows, width, device)
    matrices = [w.down, w.inject] if w.inject else [w.down]
    if is_packed(rows):
        low = project_few(launch, normed, matrices, splits=streams)
        cut = Cut(1, streams, 80)
        grid = triton.cdiv(rows, 8), width // 16
        scratch = out.new_empty((*grid, 8, rank))
        inject = low.new_empty((rows, streams)) if w.inject else None
        args = normed, low, w.up.data, scratch, out, inject, grid_table(device), rows
        launch(_blend_few, grid, *args, tiling(w.up, w.up, cut), **cut.options())
        return out, inject
    low = project_many(launch, normed, matrices)
    active = torch.nn.functional.silu(low[:, :rank] / streams).half()
    columns = 64 if width % 64 == 0 else 32
    grid = width // columns, triton.cdiv(rows, 128)
    tensors = normed, active, widened(launch, [w.up]), out
    launch(_blend_many, grid, *tensors, rows, rank, width, streams, 128, columns, num_warps=8)
    return out, low[:, rank:] if w.inject else None
