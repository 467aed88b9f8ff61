"""Fills the expert cache's slots with planes, from experts in the file's layout."""

from __future__ import annotations

import math
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from stages.kernels.gpu.intrinsics import await_inputs
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.placing import move_blocks
from stages.kernels.gpu.planes import Stored, stored
from stages.kernels.gpu.routing import expert_matrix
from stages.kernels.operands import CachedLayer

_PIECE_BYTES = tl.constexpr(8192)  # the most that a program reads at a time
_PROGRAMS, _STAGED_PROGRAMS = 396, 1024


class _Pieces:
    """An expert's three matrices, cut into runs of blocks."""

    def __init__(self, matrices: tuple[Stored, ...], offsets: tuple[int, ...]) -> None:
        self._matrices, self._offsets, self.expert_bytes = matrices, offsets, offsets[-1]
        self.count = self.first(3)

    def __repr__(self) -> str:  # part of Triton's cache key
        return "_".join(map(repr, self._matrices))

    def stored(self, matrix: int) -> Stored:
        return self._matrices[matrix]

    def offset(self, matrix: int) -> int:
        return self._offsets[matrix]

    def blocks(self, matrix: int) -> int:
        return 1 << int(math.log2(_PIECE_BYTES.value / self._matrices[matrix].codec().block_bytes))

    def first(self, matrix: int) -> int:
        return sum(triton.cdiv(self._matrices[i].blocks, self.blocks(i)) for i in range(matrix))


_pieces = cache(_Pieces)


@triton.jit
def _fetch_piece(
    source: tl.tensor,
    target: tl.tensor,
    scratch: tl.tensor,
    piece: tl.tensor,
    T: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """PCIe wants wide reads and the planes want single bytes, so a piece stops over in scratch."""
    C: tl.constexpr = T.codec()
    PIECE_WORDS: tl.constexpr = BLOCKS * C.block_bytes // 4
    word, first = tl.arange(0, _PIECE_BYTES // 4), piece * PIECE_WORDS
    inside = (word < PIECE_WORDS) & (first + word < T.nbytes // 4)
    words = tl.load(source.to(tl.pointer_type(tl.int32)) + first + word, inside)
    if C.is_float:
        tl.store(target.to(tl.pointer_type(tl.int32)) + first + word, words, inside)
    else:
        tl.debug_barrier()
        tl.store(scratch.to(tl.pointer_type(tl.int32)) + word, words, inside)
        tl.debug_barrier()
        RUN: tl.constexpr = max(BLOCKS // 4, 8)
        for start in range(0, BLOCKS, RUN):
            block = start + tl.arange(0, RUN)
            within = piece * BLOCKS + block
            move_blocks(
                scratch + block * C.block_bytes,
                target,
                within,
                within < T.rows * T.row_blocks,
                T.blocks,
                T.row_blocks,
                T.woven_rows,
                C,
            )


@triton.jit(do_not_specialize=["staged"], do_not_specialize_on_alignment=["places"])
def _fetch(
    sources: tl.tensor,
    memory: tl.tensor,
    scratch: tl.tensor,
    errands: tl.tensor,
    places: tl.tensor,
    staged: tl.int32,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Move the sources that `errands` lists, or else the first `staged`, to their places."""
    await_inputs(PDL)
    scratch += tl.program_id(0) * _PIECE_BYTES
    count = tl.load(errands, staged == 0, staged)
    for item in range(tl.program_id(0), count * P.count, tl.num_programs(0)):
        errand, piece = tl.cast(item, tl.int32) // P.count, tl.cast(item, tl.int32) % P.count
        expert = tl.load(errands + 1 + errand, staged == 0, errand)
        source = sources + expert.to(tl.int64) * P.expert_bytes
        target = expert_matrix(memory, places, expert, None)
        for i in tl.static_range(3):
            if (piece >= P.first(i)) & (piece < P.first(i + 1)):
                matrix, planes = source + P.offset(i), target + P.offset(i)
                _fetch_piece(matrix, planes, scratch, piece - P.first(i), P.stored(i), P.blocks(i))


def fetch(launch: Launcher, layer: CachedLayer, staged: tuple[Tensor, Tensor] | None) -> None:
    w, (sources, places) = layer.matrices, staged or (layer.pinned, layer.places)
    pieces = _pieces((stored(w.gate), stored(w.up), stored(w.down)), layer.offsets)
    programs = _STAGED_PROGRAMS if staged else _PROGRAMS
    scratch = w.gate.data.new_empty(programs * _PIECE_BYTES.value)
    args = sources, w.gate.data, scratch, layer.errands, places, len(places) if staged else 0
    launch(_fetch, (programs,), *args, pieces, num_warps=8, num_stages=1)
