"""The expert cache inside a graph: one kernel picks the slots, and one fills them over PCIe."""

from __future__ import annotations

import math
from functools import cache

import torch
import triton
import triton.language as tl

from stages.experts.arena import GRANULE_BYTES
from stages.kernels.gpu.intrinsics import await_inputs
from stages.kernels.gpu.launch import Launcher
from stages.kernels.gpu.placing import move_blocks
from stages.kernels.gpu.project import Tiling, tiling
from stages.kernels.gpu.routing import expert_matrix
from stages.kernels.operands import CachedLayer, Demand, Transit

_PIECE_BYTES = tl.constexpr(8192)  # the most that a program reads at a time
# Enough to keep the link full. In the background fewer, to leave most of the card to the prompt.
_PROGRAMS, _BACKGROUND_PROGRAMS = 256, 64


@triton.jit
def _value_at(values: tl.tensor, here: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(here, values, -1), 0)


@triton.jit(do_not_specialize=["pairs", "limit", "spare", "size", "every"])
def _assign(
    chosen: tl.tensor,
    counted: tl.tensor,
    tables: tl.tuple,
    pairs: tl.int32,
    decay: tl.float32,
    gain: tl.float32,
    limit: tl.int32,
    spare: tl.int32,
    size: tl.int32,
    every: tl.int32,
    EXPERTS: tl.constexpr,
    MOVES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Follows `reference.caching.assign`. Scores are compared as their bits."""
    NEVER: tl.constexpr = 0x7FFFFFFF
    home_table, filled_table, score_table, place_table, errands, counters = tables
    await_inputs(PDL)
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    real = expert < EXPERTS
    homes, filled = tl.load(home_table + expert, real, -1), tl.load(filled_table + expert, real, 0)
    scores, wanted = tl.load(score_table + expert, real, 0.0), real
    windows = tl.load(counters + 2).to(tl.int32)
    if chosen is not None or counted is not None:
        if chosen is None:
            counts = tl.load(counted + expert, real, 0)
        else:
            counts = tl.zeros_like(expert)
            for pair in tl.range(pairs, loop_unroll_factor=4):
                counts += expert == tl.load(chosen + pair)
        scores, wanted = scores * decay + counts * gain, counts > 0
        tl.store(score_table + expert, scores, real)
    if MOVES:
        housed = (homes >= 0) & (homes + size <= limit)
        held = (filled > 0) & housed
        missing, homeless = wanted & ~held, wanted & ~housed
        bits, adapts = (
            scores.to(tl.int32, bitcast=True),
            (every > 0) & (windows % max(every, 1) == 0),
        )
        worth = tl.where(housed & ~wanted & adapts, tl.where(held, bits, -1), NEVER)
        places = homes
        for _ in range(tl.sum(homeless.to(tl.int32), 0)):
            own = expert == tl.min(tl.where(homeless, expert, NEVER), 0)
            least = tl.min(worth, 0)
            if least < _value_at(bits, own):
                victim = expert == tl.min(tl.where(worth == least, expert, NEVER), 0)
                place = _value_at(homes, victim)
                homes = tl.where(own, place, tl.where(victim, _value_at(homes, own), homes))
                housed, worth = (housed | own) & ~victim, tl.where(victim, NEVER, worth)
            else:
                place = spare
                spare += size
            places, homeless = tl.where(own, place, places), homeless & ~own
        tl.store(home_table + expert, homes, real)
        tl.store(filled_table + expert, ((held | wanted) & housed).to(tl.int32), real)
        tl.store(place_table + expert, places, real)
        count = tl.sum(missing.to(tl.int32), 0)
        tl.store(errands, count)
        tl.store(errands + tl.cumsum(missing.to(tl.int32), 0), expert, missing)
        tl.atomic_add(
            counters, (tl.sum(wanted.to(tl.int32), 0) - count).to(tl.int64), sem="relaxed"
        )
        tl.atomic_add(counters + 1, count.to(tl.int64), sem="relaxed")
        tl.atomic_add(counters + 2, 1, sem="relaxed")


def assign(
    launch: Launcher, layer: CachedLayer, demand: Demand | None, transit: Transit | None, every: int
) -> None:
    chosen, counts, decay, gain = demand or (None, None, 1.0, 0.0)
    tables = layer.homes, layer.filled, layer.scores, layer.places, layer.errands, layer.counters
    pairs, size = 0 if chosen is None else len(chosen), layer.offsets[-1] // GRANULE_BYTES
    args = chosen, counts, tables, pairs, decay, gain, *(transit or (0, 0)), size, every
    launch(_assign, (1,), *args, len(layer.homes), transit is not None, num_warps=1, num_stages=1)


class _Pieces:
    """An expert's three matrices, cut into runs of blocks."""

    def __init__(self, tilings: tuple[Tiling, ...], offsets: tuple[int, ...]) -> None:
        self._tilings, self._offsets, self.expert_bytes = tilings, offsets, offsets[-1]
        self.count = self.first(3)

    def __repr__(self) -> str:  # part of Triton's cache key
        return "_".join(map(repr, self._tilings))

    def tiling(self, matrix: int) -> Tiling:
        return self._tilings[matrix]

    def offset(self, matrix: int) -> int:
        return self._offsets[matrix]

    def blocks(self, matrix: int) -> int:
        return 1 << int(math.log2(_PIECE_BYTES.value / self._tilings[matrix].codec().block_bytes))

    def first(self, matrix: int) -> int:
        return sum(triton.cdiv(self._tilings[i].blocks, self.blocks(i)) for i in range(matrix))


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
                scratch + block * C.block_bytes, target, within, within < T.blocks, T.blocks, C
            )


@triton.jit
def _fetch(
    host: tl.tensor,
    memory: tl.tensor,
    scratch: tl.tensor,
    errands: tl.tensor,
    places: tl.tensor,
    P: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    scratch += tl.program_id(0) * _PIECE_BYTES
    for item in range(tl.program_id(0), tl.load(errands) * P.count, tl.num_programs(0)):
        expert, piece = tl.load(errands + 1 + item // P.count), tl.cast(item, tl.int32) % P.count
        source = host + expert.to(tl.int64) * P.expert_bytes
        target = expert_matrix(memory, places, expert, None)
        for i in tl.static_range(3):
            if (piece >= P.first(i)) & (piece < P.first(i + 1)):
                matrix, planes = source + P.offset(i), target + P.offset(i)
                _fetch_piece(matrix, planes, scratch, piece - P.first(i), P.tiling(i), P.blocks(i))


def fetch(launch: Launcher, layer: CachedLayer, in_background: bool) -> None:
    w, programs = layer.matrices, _BACKGROUND_PROGRAMS if in_background else _PROGRAMS
    pieces = _pieces((tiling(w.gate), tiling(w.up), tiling(w.down)), layer.offsets)
    scratch = torch.empty(
        programs * _PIECE_BYTES.value, dtype=torch.uint8, device=w.gate.data.device
    )
    tensors = layer.host, w.gate.data, scratch, layer.errands, layer.places
    launch(_fetch, (programs,), *tensors, pieces, num_warps=8, num_stages=1)
