"""Matrix products and experts on packed weights. Nothing here needs the GIL."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from stages.kernels.cpu.instructions import FLOAT_TILE
from stages.kernels.cpu.jit import Floats, Ints, address, call, helper, kernel, parallel
from stages.kernels.cpu.routines import LINE_BYTES, product, round_input, routine, widen
from stages.kernels.cpu.rows import ZERO, add_scaled, copy, exp, silu, threads_for
from stages.kernels.operands import Matrix

# Kernels know a matrix, or a stack, as a row of these integers.
_START, _MEMBER_BYTES, _ROW_BYTES, _OUTPUTS, _WIDTH, _ROUNDS, _PRODUCT, _WIDEN, _F32 = range(9)

FEW_ROWS = 32  # more rows than this repay widening the weights to float32 first
_PANEL_ROWS = FLOAT_TILE[0]  # weight rows that are widened at a time, to stay in the L1 cache
_BLOCK_BYTES = 384 << 10  # of the input rows that a task multiplies, to stay in the L2 cache
_TASKS_PER_THREAD = 8
_LEAST_TASK_PRODUCTS = 1 << 14  # less is not worth handing to a thread
_MOST_TASK_WEIGHTS = 1 << 17  # they stay in the L2 cache from one tile of inputs to the next
_LINE_FLOATS = LINE_BYTES // 4


def describe(matrix: Matrix, *, exact: bool) -> Ints:
    """Return a matrix as the kernels take it, and compile the routines for its format."""
    layout, data = matrix.format, matrix.data
    assert (data[0] if data.ndim == 3 else data).is_contiguous()
    rounds = not (exact or layout.is_float)
    direct = routine(product, layout.name) if rounds or layout.is_float else 0
    routines = (direct, routine(widen, layout.name), routine(product, "F32"))
    sizes = (data.stride(0), data.shape[-1], *matrix.shape[-2:])
    return np.array([data.data_ptr(), *sizes, rounds, *routines], np.int64)


@kernel
def aligned(rows: int, width: int) -> Floats:
    """Allocate rows of at least `width` that start on cache lines, but not on the same few."""
    padded = ((width - 1) // _LINE_FLOATS + 1 | 1) * _LINE_FLOATS
    flat = np.empty(rows * padded + _LINE_FLOATS, np.float32)
    first = -address(flat) % LINE_BYTES // 4
    return flat[first : first + rows * padded].reshape(rows, padded)


@kernel
def unpack(widen_routine: int, packed: NDArray[np.uint8], out: Floats) -> None:
    call(widen_routine, (address(packed), out.size, address(out)))


@parallel
def _prepare_row(row: int, _: int, x: Floats, width: int, rounds: bool, inputs: Floats) -> None:
    source, target = x[row], inputs[row]
    if len(source) == width:
        copy(source, target)
    else:
        up = source[width:]
        for i in range(width):
            target[i] = silu(source[i]) * up[i]
    if rounds:
        round_input((address(target), width))


@helper
def _multiply_rows(
    matrix: Ints,
    member: int,
    first: int,
    stop: int,
    inputs: Ints,
    panel: Floats,
    out: int,
    stride: int,
) -> None:
    """Multiply rows `first` to `stop` of one matrix, and write the results from address `out`."""
    row_bytes, width, rows = matrix[_ROW_BYTES], matrix[_WIDTH], len(inputs)
    weights = matrix[_START] + member * matrix[_MEMBER_BYTES] + first * row_bytes
    if matrix[_PRODUCT] and rows <= FEW_ROWS:
        arguments = (weights, row_bytes, stop - first, width, address(inputs), rows, out, stride)
        call(matrix[_PRODUCT], arguments)
        return
    for done in range(0, stop - first, _PANEL_ROWS):
        count = min(_PANEL_ROWS, stop - first - done)
        call(matrix[_WIDEN], (weights + done * row_bytes, count * width, address(panel)))
        place = out + 4 * done
        call(
            matrix[_F32],
            (address(panel), 4 * width, count, width, address(inputs), rows, place, stride),
        )


@parallel
def _multiply_part(
    index: int,
    thread: int,
    matrices: Ints,
    blocks: Ints,
    columns: int,
    addresses: Ints,
    _: Floats,
    panels: Floats,
    out: Floats,
) -> None:
    block, part = divmod(index, (out.shape[1] - 1) // columns + 1)
    member, row, inputs = (
        blocks[block, 0],
        blocks[block, 1],
        addresses[blocks[block, 1] : blocks[block, 2]],
    )
    offset = 0
    for i in range(len(matrices)):
        first = max(part * columns - offset, 0)
        stop = min((part + 1) * columns - offset, matrices[i, _OUTPUTS])
        if first < stop:
            place = address(out[row]) + 4 * (offset + first)
            _multiply_rows(
                matrices[i], member, first, stop, inputs, panels[thread], place, out.strides[0]
            )
        offset += matrices[i, _OUTPUTS]


@helper
def _cut_into_blocks(bounds: Ints, most_rows: int, blocks: Ints) -> int:
    """Write (member, first row, end row) for even shares of each member's rows; count them."""
    count = 0
    for member in range(len(bounds) - 1):
        first, rows = bounds[member], bounds[member + 1] - bounds[member]
        shares = (rows + most_rows - 1) // most_rows
        for share in range(shares):
            blocks[count, 0] = member
            blocks[count, 1] = first + rows * share // shares
            blocks[count, 2] = first + rows * (share + 1) // shares
            count += 1
    return count


@helper
def _task_columns(outputs: int, rows: int, blocks: int, width: int, threads: int) -> int:
    """Return how many weight rows a task multiplies by its block of inputs: whole tiles."""
    for_balance = outputs * blocks // (threads * _TASKS_PER_THREAD)
    least = _LEAST_TASK_PRODUCTS * blocks // (width * rows)
    parts = (outputs - 1) // max(min(for_balance, _MOST_TASK_WEIGHTS // width), least, 1) + 1
    return ((outputs - 1) // (parts * _PANEL_ROWS) + 1) * _PANEL_ROWS


@kernel
def multiply(
    x: Floats, picks: Ints, bounds: Ints, matrices: Ints, out: Floats, threads: int, board: int
) -> None:
    """Set out[i] to x[picks[i]] times each matrix, side by side.

    Rows bounds[m] to bounds[m + 1] of `out` use member m of the stacks. An `x` of twice the
    matrices' width holds gates and values, and stands for their SwiGLU.
    `parallel` tells of `board`.
    """
    width, rounds = matrices[0, _WIDTH], False
    for i in range(len(matrices)):
        rounds |= matrices[i, _ROUNDS] != 0
    inputs = aligned(len(x), width + width // 2 * rounds)
    _prepare_row(len(x), threads_for(x.size, threads), (x, width, rounds, inputs), board)
    addresses = np.empty(len(out), np.int64)
    for i in range(len(out)):
        addresses[i] = address(inputs[picks[i]])

    blocks = np.empty((len(out), 3), np.int64)
    count = _cut_into_blocks(bounds, max(_BLOCK_BYTES // (4 * width), 2 * FEW_ROWS), blocks)
    columns = _task_columns(out.shape[1], len(out), count, width, threads)
    panels = aligned(threads, _PANEL_ROWS * width)
    # `inputs` goes along only to stay allocated.
    arguments = (matrices, blocks, columns, addresses, inputs, panels, out)
    _multiply_part(count * ((out.shape[1] - 1) // columns + 1), threads, arguments, board)


@parallel
def _sum_row(row: int, _: int, results: Floats, places: Ints, shares: Floats, out: Floats) -> None:
    for rank in range(places.shape[1]):
        add_scaled(results[places[row, rank]], shares[row, rank], out[row])


@kernel
def add_experts(
    x: Floats,
    chosen: Ints,
    shares: Floats,
    members: int,
    matrices: Ints,
    out: Floats,
    threads: int,
    board: int,
) -> None:
    """Add to each row of `out` its chosen experts' outputs, weighted by `shares`.

    `matrices` describes the gate, up and down stacks. Each expert is read once for all its rows.
    """
    rows, used = chosen.shape
    bounds = np.zeros(members + 1, np.int64)
    for expert in chosen.flat:
        bounds[expert] += 1
    for member in range(members):
        bounds[member + 1] += bounds[member]
    picks, places = np.empty(chosen.size, np.int64), np.empty((rows, used), np.int64)
    for row in range(rows):
        for rank in range(used):
            bounds[chosen[row, rank]] -= 1
            places[row, rank] = bounds[chosen[row, rank]]
            picks[places[row, rank]] = row

    hidden = np.empty((chosen.size, 2 * matrices[0, _OUTPUTS]), np.float32)
    multiply(x, picks, bounds, matrices[:2], hidden, threads, board)
    for i in range(chosen.size):
        picks[i] = i
    results = np.empty((chosen.size, out.shape[1]), np.float32)
    multiply(hidden, picks, bounds, matrices[2:], results, threads, board)
    _sum_row(rows, threads_for(results.size, threads), (results, places, shares, out), board)


@parallel
def _route_row(
    row: int, _: int, logits: Floats, experts: int, chosen: Ints, shares: Floats
) -> None:
    best, top = chosen[row], shares[row]
    for expert in range(experts):  # an insertion sort, which keeps only the best
        rank, logit = min(expert, len(best)), logits[row, expert]
        while rank > 0 and logit > top[rank - 1]:
            if rank < len(best):
                best[rank], top[rank] = best[rank - 1], top[rank - 1]
            rank -= 1
        if rank < len(best):
            best[rank], top[rank] = expert, logit
    highest, total = top[0], ZERO
    for rank in range(len(top)):
        top[rank] = exp(top[rank] - highest)
        total += top[rank]
    for rank in range(len(top)):
        top[rank] /= total


@kernel
def route(logits: Floats, experts: int, chosen: Ints, shares: Floats, threads: int) -> None:
    """Choose each row's best of the first `experts` logits, and share by a softmax over those."""
    _route_row(len(logits), threads_for(logits.size, threads), (logits, experts, chosen, shares))
