"""Takes matrices from the file to the GPU's planes, and from there to plain floats."""

from __future__ import annotations

import math
import warnings
from itertools import cycle

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.kernels.gpu.decode import decode, fetch, to_floats
from stages.kernels.gpu.intrinsics import await_inputs, store_words
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.planes import CODECS, codec, grid_table
from stages.kernels.operands import Matrix
from stages.weights.formats import Format, Packed, padded_blocks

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
    C: tl.constexpr,
) -> None:
    """Make blocks in the file's layout those numbered `within`, of planes of `blocks` blocks."""
    for field in tl.static_range(tl.constexpr(C.field_count)):
        plane = matrix + blocks * C.offset(field)
        _move_field(sources + C.offset(field), plane, within, valid, C, field)


@triton.jit(do_not_specialize=["first", "count", "matrix_blocks", "blocks"])
def _to_planes(
    source: tl.tensor,
    target: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    matrix_blocks: tl.int64,
    blocks: tl.int64,
    C: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Move `count` blocks in the file's layout to their places, from block `first` of a stack."""
    await_inputs(PDL)
    index = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    matrix = target + (first + index) // matrix_blocks * blocks * C.block_bytes
    within = (first + index) % matrix_blocks
    move_blocks(source + index * C.block_bytes, matrix, within, index < count, blocks, C)


@triton.jit(do_not_specialize=["blocks", "units", "row_units"])
def _widen(
    matrix: tl.tensor,
    picks: tl.tensor,
    out: tl.tensor,
    grids: tl.tensor,
    blocks: tl.int32,
    units: tl.int32,
    row_units: tl.int32,
    C: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    # Threads past the end repeat the last unit.
    index = tl.minimum(tl.program_id(0) * THREADS + tl.arange(0, THREADS), units - 1)
    unit = index
    if picks is not None:
        unit = tl.load(picks + unit // row_units) * row_units + unit % row_units
    weights = to_floats(C, decode(C, fetch(C, matrix, blocks, unit), unit, grids))
    if out.dtype.element_ty == tl.float32:
        words: tl.tuple = [weight.to(tl.uint32, bitcast=True) for weight in weights]
    else:
        halves = [weight.to(tl.float16).to(tl.uint16, bitcast=True) for weight in weights]
        words = ()
        for i in tl.static_range(0, len(halves), 2):
            words += (halves[i].to(tl.uint32) | halves[i + 1].to(tl.uint32) << 16,)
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
    matrix_blocks = math.prod(matrix.shape[-2:]) // layout.block_weights
    sizes = first_block, count, matrix_blocks, padded_blocks(layout, matrix.shape)
    grid = (triton.cdiv(count, 16),)
    launch(_to_planes, grid, piece, matrix.data, *sizes, CODECS[layout.name], 16)


class Uploader:
    """Copies a file's matrices through two pinned buffers, so that reading and sending overlap."""

    def __init__(self, launch: Launcher, device: torch.device) -> None:
        self._launch, self._device = launch, device
        is_gpu = device.type == "cuda"  # not under Triton's interpreter
        self._buffers = cycle(
            (
                torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=is_gpu),
                torch.cuda.Event() if is_gpu else torch.cpu.Event(),
            )
            for _ in range(2)
        )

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
        return matrix


def from_file_rows(launch: Launcher, rows: Tensor, layout: Format) -> Matrix:
    """Make a matrix of packed rows [rows, bytes] that are on the device already."""
    width = rows.shape[1] // layout.block_bytes * layout.block_weights
    matrix = _empty_matrix(layout, (len(rows), width), rows.device)
    _fill(launch, matrix, rows.view(-1), 0)
    return matrix


def widen(launch: Launcher, matrix: Matrix, out: Tensor, picks: Tensor | None = None) -> Tensor:
    """Decode a matrix, or the rows that `picks` names, into `out`."""
    row_units = matrix.shape[1] // codec(matrix).unit_weights
    units = len(out) * row_units
    sizes = padded_blocks(matrix.format, matrix.shape), units, row_units
    args = matrix.data, picks, out, grid_table(out.device), *sizes
    launch(_widen, (triton.cdiv(units, _THREADS),), *args, codec(matrix), _THREADS)
    return out
