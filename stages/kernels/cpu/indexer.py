"""Chooses the blocks of earlier tokens that each row of a step reads in sparse attention."""

from __future__ import annotations

import numpy as np

from stages.kernels.cpu.attention import norm_and_rotate
from stages.kernels.cpu.jit import Floats, Indices, Ints, address, helper, kernel, parallel
from stages.kernels.cpu.rows import ZERO, add_scaled, copy
from stages.kernels.cpu.stores import Paged, cell_of, paged, score_cells, write_head
from stages.messages import PAGE_TOKENS

_TASK_PAGES = 16


@parallel
def _score_pages(
    index: int,
    thread: int,
    queries: Ints,
    _: Floats,
    seen: Ints,
    pages: Indices,
    size: int,
    store: Paged,
    scratch: Floats,
    scores: Floats,
) -> None:
    part, row = divmod(index, len(seen))
    finished, in_page, dots = seen[row] // size, PAGE_TOKENS // size, scratch[thread]
    stop = min((part + 1) * _TASK_PAGES * in_page, finished)
    for first in range(part * _TASK_PAGES * in_page, stop, in_page):
        cell, count = cell_of(pages[row], first * size) // size, min(in_page, stop - first)
        score_cells(store, cell, count, 0, queries[row], dots, 0)
        for i in range(count):
            total = ZERO
            for head in range(len(dots)):
                total += dots[head, i] if dots[head, i] > 0 else ZERO
            scores[row, first + i] = total


@helper
def _count_at_least(bits: Indices, floor: int) -> int:
    count, limit = 0, np.int32(floor)
    for i in range(len(bits)):
        count += bits[i] >= limit
    return count


@parallel
def _choose_row(
    row: int,
    _: int,
    score_bits: Indices,
    seen: Ints,
    pages: Indices,
    size: int,
    runs: Ints,
    tokens: Ints,
) -> None:
    """List the best finished blocks in order, the earliest of equals, then the unfinished one."""
    finished, rest = divmod(seen[row], size)
    bits, wanted = score_bits[row, :finished], min(runs.shape[1] - 1, finished)
    floor = 0  # becomes the lowest score that is kept: floats above zero sort as their bits do
    for bit in range(30, -1, -1):
        if _count_at_least(bits, floor | 1 << bit) >= wanted:
            floor |= 1 << bit
    equals, count = wanted - _count_at_least(bits, floor + 1), 0
    for block in range(finished):
        if bits[block] > floor or (bits[block] == floor and equals > 0):
            equals -= bits[block] == floor
            runs[row, count] = cell_of(pages[row], block * size)
            count += 1
    if rest:
        runs[row, count] = cell_of(pages[row], finished * size)
    tokens[row] = count * size + rest


@kernel
def choose_blocks(
    projected: Floats,
    heads: int,
    size: int,
    norms: Floats,
    eps: float,
    rotary: Floats,
    block_rotary: Floats,
    slots: Indices,
    seen: Ints,
    pages: Indices,
    rings: Floats,
    block_keys: Ints,
    runs: Ints,
    tokens: Ints,
    threads: int,
) -> None:
    """Store the blocks that the rows complete, and fill `runs` and `tokens` for `attend`.

    `projected` ends with the indexer's queries and key. Each of its rows has `seen` tokens so far,
    its own included, in its row of `pages`.
    """
    store, rows, longest = paged(block_keys), len(projected), 0
    dim = store.dim
    vectors = np.zeros((rows, heads, dim), np.float32)
    queries = np.empty((rows, heads), np.int64)
    for row in range(rows):
        x, ring, last = projected[row, -(heads + 1) * dim :], rings[slots[row]], seen[row] - 1
        longest = max(longest, last + 1)
        copy(x[-dim:], ring[last % len(ring)])
        if (last + 1) % size == 0:
            pooled = vectors[row, 0]  # is still zero
            for position in range(last + 1 - size, last + 1):
                add_scaled(ring[position % len(ring)], np.float32(1 / size), pooled)
            norm_and_rotate(pooled, norms[1], eps, block_rotary[row], pooled)
            write_head(store, cell_of(pages[row], last) // size, 0, pooled)
        for head in range(heads):
            norm_and_rotate(
                x[head * dim : (head + 1) * dim], norms[0], eps, rotary[row], vectors[row, head]
            )
            queries[row, head] = address(vectors[row, head])

    scratch = np.empty((threads, heads, PAGE_TOKENS), np.float32)
    scores = np.empty((rows, longest // size), np.float32)
    tasks = rows * ((longest - 1) // (_TASK_PAGES * PAGE_TOKENS) + 1)
    # `vectors` goes along only to stay allocated.
    _score_pages(tasks, threads, (queries, vectors, seen, pages, size, store, scratch, scores))
    _choose_row(rows, threads, (scores.view(np.int32), seen, pages, size, runs, tokens))
