"""Chooses the blocks of earlier tokens that each row of a sparse attention layer reads."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages import messages
from stages.batch import PACKED_ROWS, TILE_ROWS, Batch
from stages.kernels.gpu.history import load_tile
from stages.kernels.gpu.intrinsics import await_inputs
from stages.kernels.gpu.launch import Launcher
from stages.messages import STEP_ROWS
from stages.weights.spec import IndexerSpec

PAGE_TOKENS = tl.constexpr(messages.PAGE_TOKENS)
_SCORES = 1 << 25  # a long prompt's scores are taken some tiles at a time
_RUN = tl.constexpr(4096)


@triton.jit
def _stored_block(
    pages: tl.tensor, block: tl.tensor, mask: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    PER_PAGE: tl.constexpr = PAGE_TOKENS // SPEC.block_tokens
    return tl.load(pages + block // PER_PAGE, mask, 0) * PER_PAGE + block % PER_PAGE


@triton.jit(do_not_specialize=["first_tile", "stride", "slot_pages"])
def _score(
    queries: tl.tensor,
    block_keys: tl.tensor,
    tiles: tl.tensor,
    spans: tl.tensor,
    page_table: tl.tensor,
    scores: tl.tensor,
    first_tile: tl.int32,
    stride: tl.int32,
    slot_pages: tl.int32,
    SPEC: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = 64
    span, position, first_row, rows = load_tile(tiles, spans, first_tile + tl.program_id(1))
    blocks = (position + rows) // SPEC.block_tokens
    await_inputs(PDL)
    if blocks > SPEC.budget_tokens // SPEC.block_tokens:
        row, feature = tl.arange(0, ROWS)[:, None], tl.arange(0, SPEC.head_dim)
        heads: tl.tuple = ()
        for head in tl.static_range(tl.constexpr(SPEC.heads)):
            source = queries + ((first_row + row) * SPEC.heads + head) * SPEC.head_dim
            heads += (tl.load(source + feature[None, :], row < rows, 0.0),)
        for first in range(tl.program_id(0) * BLOCKS, blocks, tl.num_programs(0) * BLOCKS):
            block = first + tl.arange(0, BLOCKS)[None, :]
            stored = _stored_block(page_table + span[0] * slot_pages, block, block < blocks, SPEC)
            keys = block_keys + stored.to(tl.int64) * SPEC.head_dim + feature[:, None]
            keys = tl.load(keys, block < blocks, 0.0)
            total = tl.zeros((ROWS, BLOCKS), tl.float32)
            for head in tl.static_range(tl.constexpr(SPEC.heads)):
                total += tl.maximum(tl.dot(heads[head], keys), 0.0)
            targets = scores + (tl.program_id(1) * ROWS + row) * stride + block
            tl.store(targets, total, (row < rows) & (block < blocks))


@triton.jit
def _load_run(scores: tl.tensor, first: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Scores are not negative, so their bits sort as they do."""
    block = first + tl.arange(0, _RUN)
    return tl.load(scores + block, block < blocks, -1.0).to(tl.int32, bitcast=True)


@triton.jit
def _count_from(
    head: tl.tensor, scores: tl.tensor, blocks: tl.tensor, bound: tl.tensor
) -> tl.tensor:
    """Count the scores of `bound` or more. The first run is held in registers."""
    counts = (head >= bound).to(tl.int32)
    for first in range(_RUN, blocks, _RUN):
        counts += (_load_run(scores, first, blocks) >= bound).to(tl.int32)
    return tl.sum(counts, 0)


@triton.jit
def _keep_best(
    scores: tl.tensor, blocks: tl.tensor, pages: tl.tensor, out: tl.tensor, SPEC: tl.constexpr
) -> None:
    """Find the lowest score that is kept, bit by bit; among equals the earliest blocks win."""
    BUDGET: tl.constexpr = SPEC.budget_tokens // SPEC.block_tokens
    head = _load_run(scores, 0, blocks)
    bound, bit, count = 0, 1 << 30, blocks
    while (bit > 0) & (count > BUDGET):
        above = _count_from(head, scores, blocks, bound | bit)
        if above >= BUDGET:
            bound, count = bound | bit, above
        bit >>= 1
    ties_left, written = BUDGET - _count_from(head, scores, blocks, bound + 1), 0
    for first in range(0, blocks, _RUN):
        run = _load_run(scores, first, blocks)
        ties = (run == bound).to(tl.int32)
        kept = (run > bound) | ((ties > 0) & (tl.cumsum(ties, 0) <= ties_left))
        place = written + tl.cumsum(kept.to(tl.int32), 0) - 1
        stored = _stored_block(pages, first + tl.arange(0, _RUN), kept, SPEC)
        tl.store(out + place, stored, kept)
        ties_left -= tl.sum(ties, 0)
        written += tl.sum(kept.to(tl.int32), 0)


@triton.jit(do_not_specialize=["first_tile", "stride", "slot_pages"])
def _select(
    scores: tl.tensor,
    tiles: tl.tensor,
    spans: tl.tensor,
    page_table: tl.tensor,
    chosen: tl.tensor,
    first_tile: tl.int32,
    stride: tl.int32,
    slot_pages: tl.int32,
    SPEC: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BUDGET: tl.constexpr = SPEC.budget_tokens // SPEC.block_tokens
    row = tl.program_id(0)
    span, position, first_row, rows = load_tile(tiles, spans, first_tile + tl.program_id(1))
    await_inputs(PDL)
    if row < rows:
        pages, out = page_table + span[0] * slot_pages, chosen + (first_row + row) * (BUDGET + 1)
        blocks = (position + row + 1) // SPEC.block_tokens
        if blocks <= BUDGET:
            block = tl.arange(0, triton.next_power_of_2(BUDGET))
            tl.store(out + block, _stored_block(pages, block, block < blocks, SPEC), block < blocks)
        else:
            _keep_best(scores + (tl.program_id(1) * ROWS + row) * stride, blocks, pages, out, SPEC)
        own = _stored_block(pages, (position + row) // SPEC.block_tokens, True, SPEC)
        tl.store(out + tl.minimum(blocks, BUDGET), own)


def choose_blocks(
    launch: Launcher, queries: Tensor, block_keys: Tensor, spec: IndexerSpec, batch: Batch
) -> Tensor:
    """Return each row's finished blocks in order and then its own, as stored block numbers."""
    shape, slot_pages = batch.shape, batch.page_table.shape[1]
    rows, splits = (TILE_ROWS, 8) if shape.chunked else (STEP_ROWS, 128)
    tokens = slot_pages * messages.PAGE_TOKENS
    if shape.chunked and shape.rows > PACKED_ROWS:  # which is never in a graph
        tokens = max(span.end for span in batch.spans)
    stride = triton.cdiv(tokens, spec.block_tokens)
    at_once = min(max(_SCORES // (rows * stride), 1), shape.tiles)
    scores = queries.new_empty((at_once * rows, stride), dtype=torch.float32)
    budget = spec.budget_tokens // spec.block_tokens
    chosen = queries.new_empty((shape.rows, budget + 1), dtype=torch.int32)
    tables = batch.tile_table, batch.span_table, batch.page_table
    for first in range(0, shape.tiles, at_once):
        tiles, sizes = min(at_once, shape.tiles - first), (first, stride, slot_pages, spec, rows)
        launch(_score, (splits, tiles), queries, block_keys, *tables, scores, *sizes, num_stages=1)
        grid = min(rows, shape.rows), tiles
        launch(_select, grid, scores, *tables, chosen, *sizes, num_warps=8, num_stages=1)
    return chosen
