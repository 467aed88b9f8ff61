"""A GDN layer for steps: convolution, recurrence and gated norm, one program a head."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from stages.batch import Batch
from stages.kernels.gpu.history import load_span, ring_row, ring_shape, row_at
from stages.kernels.gpu.intrinsics import (
    await_earlier,
    load_bytes,
    prefetch,
    release_next,
    silu,
    stack,
    store_words,
    to_half,
)
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.residual import rms_scale
from stages.kernels.gpu.warps import swap_lanes
from stages.kernels.operands import DeltaWeights, Operand
from stages.state.layers import LayerState

_ROWS = tl.constexpr(4)  # that are convolved together, and normed together
# What scratch holds for each of them. Its numbers are its decay and its beta.
_QUERY, _KEY, _VALUE, _GATE, _NUMBERS, _RECALLED, _PARTS = map(tl.constexpr, range(7))


@triton.jit
def key_head_of(head: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    RATIO: tl.constexpr = SPEC.value_heads // SPEC.key_heads
    return head % SPEC.key_heads if SPEC.tiled_heads else head // RATIO


@triton.jit
def log_decay(step: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    x = step + bias
    # Softplus; below -8, log(1 + e^x) would lose most of its digits.
    return rate * tl.where(x > 20, x, tl.where(x < -8, tl.exp(x), tl.log(1 + tl.exp(x))))


@triton.jit
def gated_norm(
    x: tl.tensor, gate: tl.tensor, gain: tl.tensor, SPEC: tl.constexpr, EPS: tl.constexpr
) -> tl.tensor:
    """Norm q·memory. The queries' 1 / sqrt(dim) matters only beside the epsilon."""
    x *= SPEC.key_dim**-0.5
    gate = silu(gate) if SPEC.gate == "silu" else tl.sigmoid(gate)
    return x * rms_scale(x, SPEC.value_dim, EPS) * gain * gate


@triton.jit
def _first_column(part: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Return where the head's query, key, value or gate starts in a projected row."""
    head = tl.program_id(0)
    own = tl.where(part < _VALUE, key_head_of(head, SPEC), head)
    gate = SPEC.channels + 2 * SPEC.value_heads + head * SPEC.key_dim
    return tl.where(part == _GATE, gate, (part * SPEC.key_heads + own) * SPEC.key_dim)


@triton.jit
def _load_floats(pointer: tl.tensor, COUNT: tl.constexpr, masks: tl.tuple) -> tl.tuple:
    words = load_bytes(pointer, 4 * COUNT, masks)
    floats: tl.tuple = ()
    for i in tl.static_range(COUNT):
        floats += (words[i].to(tl.float32, bitcast=True),)
    return floats


@triton.jit
def _store_floats(pointer: tl.tensor, floats: tl.tuple) -> None:
    store_words(pointer, [each.to(tl.uint32, bitcast=True) for each in floats])


@triton.jit
def _load_taps(conv: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """Return each tap as [2 rows * 4 parts, dim], four features a thread, as the inputs arrive."""
    DIM: tl.constexpr = SPEC.key_dim
    TAPS: tl.constexpr = SPEC.conv_taps
    cell = 4 * tl.arange(0, 2 * DIM)
    channel = _first_column(tl.minimum(cell // DIM % 4, _VALUE), SPEC) + cell % DIM
    floats = _load_floats(conv + channel * TAPS, 4 * TAPS, ())
    taps: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        four = floats[tap], floats[TAPS + tap], floats[2 * TAPS + tap], floats[3 * TAPS + tap]
        taps += (stack(four).reshape(8, DIM),)
    return taps


@triton.jit
def _load_inputs(
    projected: tl.tensor,
    ring: tl.tensor,
    span: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    taps: tl.tuple,
    SPEC: tl.constexpr,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tuple:
    """Return two rows' own inputs and their convolutions, [2 * 4 parts, dim]; and step and beta."""
    line = tl.arange(0, 8)[:, None]
    position, part = first + line // 4, line % 4
    column = _first_column(part, SPEC) + tl.arange(0, SPEC.key_dim)[None, :]
    mixed = tl.zeros(column.shape, tl.float32)
    for tap in tl.static_range(len(taps)):
        earlier = position - (len(taps) - 1 - tap)
        source = row_at(projected, ring, span, earlier, STRIDE, RING)
        # The ring holds no gates.
        wanted = (position < end) & (earlier >= tl.where(part == _GATE, span[1], 0))
        latest = tl.load(source + column, wanted, 0.0)
        mixed += latest * taps[tap]
    number = SPEC.channels + part % 2 * SPEC.value_heads + tl.program_id(0)
    return latest, mixed, tl.load(source + number, position < end, 0.0)


@triton.jit
def _prepare(
    inputs: tl.tuple,
    scratch: tl.tensor,
    ring: tl.tensor,
    span: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    rate: tl.tensor,
    bias: tl.tensor,
    SPEC: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    """Fill two rows' scratch, and keep the window's own inputs in the ring."""
    DIM: tl.constexpr = SPEC.key_dim
    latest, mixed, number = inputs
    line, feature = tl.arange(0, 8)[:, None], tl.arange(0, DIM)[None, :]
    position, part, row = first + line // 4, line % 4, scratch + line // 4 * _PARTS * DIM
    mixed = silu(mixed)
    length = tl.sum(mixed * mixed, 1, keep_dims=True)
    mixed *= tl.where(part < _VALUE, tl.rsqrt(length + 1e-6), 1.0)
    tl.store(row + part * DIM + feature, tl.where(part == _GATE, latest, mixed))
    factor = tl.where(part == 0, tl.exp(log_decay(number, rate, bias)), tl.sigmoid(number))
    tl.store(row + _NUMBERS * DIM + part, factor)
    kept, own = ring_row(ring, span[0], position, RING), (position >= span[1]) & (position < end)
    tl.store(kept + _first_column(part, SPEC) + feature, latest, own & (part < _GATE))
    column = SPEC.channels + part * SPEC.value_heads + tl.program_id(0)
    tl.store(kept + column, number, own & (part < 2))


@triton.jit
def _seat(DIM: tl.constexpr) -> tl.tuple:
    """Return the first of a thread's 4 keys in every 32, and of its 4 columns.

    A warp thus holds whole columns of memory, and sums over keys wait for no other warp.
    """
    thread = tl.arange(0, 2 * DIM)
    return thread // 4 % 8 * 4, thread // 32 * 16 + thread % 4 * 4


@triton.jit
def _recall(memory: tl.tuple, vector: tl.tuple) -> tl.tuple:
    totals = [cell * vector[0] for cell in memory[0]]
    for key in tl.static_range(1, len(memory)):
        totals = [totals[i] + memory[key][i] * vector[key] for i in (0, 1, 2, 3)]
    for level in tl.static_range(2, 5):
        totals = [total + swap_lanes(total, 1 << level) for total in totals]
    return totals


@triton.jit
def _absorb(memory: tl.tuple, row: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """Take a row of scratch into memory, and store what its query then recalls."""
    key, column = _seat(DIM)
    q: tl.tuple = ()
    k: tl.tuple = ()
    for first in tl.static_range(0, DIM, 32):
        k += _load_floats(row + _KEY * DIM + key + first, 4, ())
    v = _load_floats(row + _VALUE * DIM + column, 4, ())
    decay, beta = _load_floats(row + _NUMBERS * DIM + key * 0, 2, ())
    for first in tl.static_range(0, DIM, 32):
        q += _load_floats(row + _QUERY * DIM + key + first, 4, ())
    known = _recall(memory, k)
    news = [(v[i] - decay * known[i]) * beta for i in (0, 1, 2, 3)]
    updated: tl.tuple = ()
    for each in tl.static_range(len(memory)):
        updated += ([tl.fma(k[each], news[i], memory[each][i] * decay) for i in (0, 1, 2, 3)],)
    _store_floats(row + _RECALLED * DIM + column, _recall(updated, q))
    return updated


@triton.jit
def _step(
    projected: tl.tensor,
    conv: tl.tensor,
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    norm: tl.tensor,
    memories: tl.tensor,
    ring: tl.tensor,
    spans: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    SPEC: tl.constexpr,
    STRIDE: tl.constexpr,
    RING: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Replay the kept rows that memory lacks; with `out`, go on through the segment's own."""
    release_next(PDL)
    DIM: tl.constexpr = SPEC.key_dim
    ROW: tl.constexpr = _PARTS * DIM
    head, feature = tl.program_id(0), tl.arange(0, DIM)[None, :]
    span = load_span(spans, tl.program_id(1))
    slot, start, first_row, rows, folded, settled = span
    end = start if out is None else start + rows
    scratch += (tl.program_id(1) * SPEC.value_heads + head).to(tl.int64) * _ROWS * ROW
    key, column = _seat(DIM)
    stored = memories + (slot * SPEC.value_heads + head).to(tl.int64) * DIM * DIM
    stored += key * DIM + column
    memory: tl.tuple = ()
    for each in tl.static_range(DIM // 8):
        memory += (_load_floats(stored + (each // 4 * 32 + each % 4) * DIM, 4, (folded > 0,)),)
    line = tl.arange(0, 2 * DIM)
    first_column = _first_column(line % 3, SPEC) + line // 3 * 16 % DIM
    prefetch(ring_row(ring, slot, folded - 1 - line // (DIM // 4), RING) + first_column)
    taps, gain = _load_taps(conv, SPEC), tl.load(norm + feature)
    rate, bias = tl.load(decay_rate + head), tl.load(step_bias + head)
    await_earlier(PDL)
    for first in range(folded, end, _ROWS):
        early = _load_inputs(projected, ring, span, first, end, taps, SPEC, STRIDE, RING)
        late = _load_inputs(projected, ring, span, first + 2, end, taps, SPEC, STRIDE, RING)
        _prepare(early, scratch, ring, span, first, end, rate, bias, SPEC, RING)
        _prepare(late, scratch + 2 * ROW, ring, span, first + 2, end, rate, bias, SPEC, RING)
        tl.debug_barrier()
        for row in range(tl.minimum(end - first, _ROWS)):
            memory = _absorb(memory, scratch + row * ROW, DIM)
            if first + row + 1 == tl.minimum(settled, end):
                for each in tl.static_range(DIM // 8):
                    _store_floats(stored + (each // 4 * 32 + each % 4) * DIM, memory[each])
        tl.debug_barrier()
        if out is not None:
            offset = tl.arange(0, _ROWS)[:, None]
            recalled = tl.load(scratch + offset * ROW + _RECALLED * DIM + feature)
            gate = tl.load(scratch + offset * ROW + _GATE * DIM + feature)
            cells = ((first_row + first + offset - start) * SPEC.value_heads + head) * DIM + feature
            own = (first + offset >= start) & (first + offset < end)
            tl.store(out + cells, to_half(gated_norm(recalled, gate, gain, SPEC, EPS)), own)
            tl.debug_barrier()


def delta_step(
    launch: Launcher,
    projected: Tensor,
    w: DeltaWeights,
    state: LayerState,
    batch: Batch,
    out: Operand | None,
) -> None:
    ring, grid = state["input_ring"], (w.spec.value_heads, batch.shape.segments)
    scratch = projected.new_empty((*grid, _ROWS.value, _PARTS.value, w.spec.key_dim))
    tensors = w.conv, w.decay_rate, w.step_bias, w.norm, state["memory"], ring, batch.span_table
    constants = w.spec, projected.stride(0), ring_shape(ring), w.eps
    launch(
        _step,
        grid,
        projected,
        *tensors,
        scratch,
        out,
        *constants,
        num_warps=w.spec.key_dim // 16,
        num_stages=1,
    )
