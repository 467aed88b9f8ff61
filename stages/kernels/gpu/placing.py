"""Takes matrices from the file to the GPU's planes, and from there to plain floats."""

from __future__ import annotations

import warnings
from itertools import cycle

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.kernels.gpu.decode import decode, fetch, to_floats
from stages.kernels.gpu.intrinsics import await_inputs, join_halves, store_words
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.planes import grid_table, stored, weave
from stages.kernels.operands import Matrix
from stages.weights.formats import FORMATS, Format, Packed, padded_blocks

_PIECE_BYTES = 64 << 20
_THREADS = 128


@triton.jit
def _move_field(
    source: tl.tensor,
    plane: tl.tensor,
    within: tl.tensor,
    valid: tl.tensor,
    C: tl.constexpr,
    FIELD: tl.constexpr,
) -> None:
    BYTES: tl.constexpr = C.nbytes(FIELD)
    BITS: tl.constexpr = C.bits(FIELD)
    byte = tl.arange(0, triton.next_power_of_2(BYTES))[None, :]
    mask = valid[:, None] & (byte < BYTES)
    if BITS == 0:
        value = tl.load(source[:, None] + byte, mask)
    else:
        OLD: tl.constexpr = C.file_span(FIELD)
        NEW: tl.constexpr = C.plane_span
        PER_BYTE: tl.constexpr = 8 // BITS
        value = tl.zeros(mask.shape, tl.int32)
        for slot in tl.static_range(PER_BYTE):
            weight = (byte // NEW * PER_BYTE + slot) * NEW + byte % NEW
            old = tl.load(source[:, None] + weight // (OLD * PER_BYTE) * OLD + weight % OLD, mask)
            value |= ((old >> (weight // OLD % PER_BYTE * BITS)) & ((1 << BITS) - 1)) << slot * BITS
    tl.store((plane + within * BYTES)[:, None] + byte, value.to(tl.uint8), mask)


@triton.jit
def move_blocks(
    sources: tl.tensor,
    matrix: tl.tensor,
    within: tl.tensor,
    valid: tl.tensor,
    blocks: tl.tensor,
    row_blocks: tl.tensor,
    woven_rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Take blocks in the file's layout, numbered `within` there, to planes of `blocks` blocks."""
    within = within.to(tl.int32)
    within = weave(
        within // row_blocks, within % row_blocks, row_blocks, woven_rows, C.group_blocks
    )
    within = within.to(tl.int64)
    for field in tl.static_range(tl.constexpr(C.field_count)):
        plane = matrix + blocks * C.offset(field)
        _move_field(sources + C.offset(field), plane, within, valid, C, field)


@triton.jit(
    do_not_specialize=["first", "count", "matrix_blocks", "blocks", "row_blocks", "woven_rows"]
)
def _to_planes(
    source: tl.tensor,
    target: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    matrix_blocks: tl.int64,
    blocks: tl.int64,
    row_blocks: tl.int32,
    woven_rows: tl.int32,
    C: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Move `count` blocks in the file's layout to their places, from block `first` of a stack."""
    await_inputs(PDL)
    index = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    matrix = target + (first + index) // matrix_blocks * blocks * C.block_bytes
    within = (first + index) % matrix_blocks
    move_blocks(
        source + index * C.block_bytes,
        matrix,
        within,
        index < count,
        blocks,
        row_blocks,
        woven_rows,
        C,
    )


@triton.jit(do_not_specialize=["blocks", "units", "row_units", "woven_rows"])
def _widen(
    matrix: tl.tensor,
    picks: tl.tensor,
    out: tl.tensor,
    grids: tl.tensor,
    blocks: tl.int32,
    units: tl.int32,
    row_units: tl.int32,
    woven_rows: tl.int32,
    C: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    # Threads past the end repeat the last unit.
    index = tl.minimum(tl.program_id(0) * THREADS + tl.arange(0, THREADS), units - 1)
    row = index // row_units if picks is None else tl.load(picks + index // row_units)
    unit = weave(row, index % row_units, row_units, woven_rows, C.group_units)
    weights = to_floats(C, decode(C, fetch(C, matrix, blocks, unit, 0, ()), unit, grids))
    if out.dtype.element_ty == tl.float32:
        words: tl.tuple = [weight.to(tl.uint32, bitcast=True) for weight in weights]
    else:
        words = ()
        for i in tl.static_range(0, len(weights), 2):
            words += (join_halves(weights[i], weights[i + 1]),)
    store_words(out + index.to(tl.int64) * C.unit_weights, words)


def _empty_matrix(layout: Format, shape: tuple[int, ...], device: torch.device) -> Matrix:
    size = (*shape[:-2], padded_blocks(layout, shape) * layout.block_bytes)
    return Matrix(layout, shape, torch.empty(size, dtype=torch.uint8, device=device))


def _fill(launch: Launcher, matrix: Matrix, piece: Tensor, first_block: int) -> None:
    layout = matrix.format
    count = len(piece) // layout.block_bytes
    if layout.is_float:  # whole rows of 16 weights or more, so no padding
        matrix.data.view(-1)[first_block * layout.block_bytes :][: len(piece)] = piece
        return
    shape = stored(matrix)
    sizes = shape.rows * shape.row_blocks, shape.blocks, shape.row_blocks, shape.woven_rows
    grid = (triton.cdiv(count, 16),)
    launch(_to_planes, grid, piece, matrix.data, first_block, count, *sizes, shape.codec(), 16)


class Uploader:
    """Copies a file's matrices through two pinned buffers, so that reading and sending overlap."""

    def __init__(self, launch: Launcher, device: torch.device) -> None:
        self._launch, self._device = launch, device
        is_gpu = device.type == "cuda"  # not under Triton's interpreter
        buffers = torch.empty((2, _PIECE_BYTES), dtype=torch.uint8, pin_memory=is_gpu)
        event = torch.cuda.Event if is_gpu else torch.cpu.Event
        self._buffers = cycle([(buffer, event()) for buffer in buffers])

    def __call__(self, packed: Packed) -> Matrix:
        matrix = _empty_matrix(packed.format, packed.shape, self._device)
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            data = torch.from_numpy(packed.data)
        block_bytes, done = packed.format.block_bytes, 0
        for run in [data] if data.is_contiguous() else data:
            for piece in run.view(-1).split(_PIECE_BYTES // block_bytes * block_bytes):
                buffer, sent = next(self._buffers)
                sent.synchronize()
                staged = buffer[: len(piece)].copy_(piece).to(self._device, non_blocking=True)
                sent.record()
                _fill(self._launch, matrix, staged, done // block_bytes)
                done += len(piece)
        return _in_halves(matrix) if packed.format.is_float and len(packed.shape) == 2 else matrix


def _in_halves(matrix: Matrix) -> Matrix:
    """Products round every weight to float16. A dense matrix of floats has that done once."""
    kind = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[matrix.format.name]
    return Matrix(FORMATS["F16"], matrix.shape, matrix.data.view(kind).half().view(torch.uint8))


def from_file_rows(launch: Launcher, rows: Tensor, layout: Format) -> Matrix:
    """Make a matrix of packed rows [rows, bytes] that are on the device already."""
    width = rows.shape[1] // layout.block_bytes * layout.block_weights
    matrix = _empty_matrix(layout, (len(rows), width), rows.device)
    _fill(launch, matrix, rows.view(-1), 0)
    return matrix


def widen(launch: Launcher, matrix: Matrix, out: Tensor, picks: Tensor | None = None) -> Tensor:
    """Decode a matrix, or the rows that `picks` names, into `out`."""
    shape = stored(matrix)
    units = len(out) * shape.units
    sizes = shape.blocks, units, shape.units, shape.woven_rows
    args = matrix.data, picks, out, grid_table(out.device), *sizes
    launch(_widen, (triton.cdiv(units, _THREADS),), *args, shape.codec(), _THREADS)
    return out
