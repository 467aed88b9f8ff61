"""Attention for steps, over paged keys and values. Threads share heads and parts of the context."""

from __future__ import annotations

import numpy as np

from stages.kernels.cpu.jit import Floats, Indices, Ints, address, helper, kernel, parallel
from stages.kernels.cpu.rows import ONE, ZERO, add_scaled, exp, rms_norm, sigmoid, threads_for
from stages.kernels.cpu.stores import Paged, blend_cells, paged, score_cells, write_head

# A row's context is cut by its own length alone, so that its result is the same in any window.
_PART_TOKENS = 128
_MOST_PARTS = 32


@helper
def norm_and_rotate(x: Floats, weight: Floats, eps: float, rotary: Floats, out: Floats) -> None:
    rms_norm(x, weight, eps, out)
    half = len(rotary) // 2
    second, sines = out[half:], rotary[half:]
    for i in range(half):
        a, b = out[i], second[i]
        out[i], second[i] = a * rotary[i] - b * sines[i], b * rotary[i] + a * sines[i]


@parallel
def _enter_row(
    row: int,
    _: int,
    projected: Floats,
    norms: Floats,
    eps: float,
    head_width: int,
    rotary: Floats,
    cells: Indices,
    keys: Paged,
    values: Paged,
    queries: Floats,
) -> None:
    """Store a row's keys and values, and make its queries."""
    x, dim, heads = projected[row], keys.dim, queries.shape[1]
    k, v = x[heads * head_width :], x[heads * head_width + keys.heads * dim :]
    key = queries[row, 0]  # is free until the keys are stored
    for head in range(keys.heads):
        norm_and_rotate(k[head * dim : (head + 1) * dim], norms[1], eps, rotary[row], key)
        write_head(keys, np.int64(cells[row]), head, key)
        write_head(values, np.int64(cells[row]), head, v[head * dim :])
    for head in range(heads):
        query = x[head * head_width : head * head_width + dim]
        norm_and_rotate(query, norms[0], eps, rotary[row], queries[row, head])


@helper
def _part_tokens(tokens: int) -> int:
    return ((tokens - 1) // (_PART_TOKENS * _MOST_PARTS) + 1) * _PART_TOKENS


@helper
def _exponentiate(scores: Floats, scale: np.float32, summary: Floats) -> None:
    """Turn scores into a softmax's numerators, and note the shift and the denominator."""
    highest, total = scores[0], ZERO
    for i in range(len(scores)):
        highest = scores[i] if scores[i] > highest else highest
    for i in range(len(scores)):
        scores[i] = exp((scores[i] - highest) * scale)
        total += scores[i]
    summary[0], summary[1] = highest * scale, total


@parallel
def _attend_part(
    index: int,
    thread: int,
    queries: Ints,
    scale: np.float32,
    runs: Ints,
    run_tokens: int,
    tokens: Ints,
    keys: Paged,
    values: Paged,
    scratch: Floats,
    sums: Floats,
    summaries: Floats,
) -> None:
    """Attend, for one row and the query heads of one key head, to a part of the row's tokens."""
    rest, row = divmod(index, len(tokens))
    part, kv_head = divmod(rest, keys.heads)
    size, group = _part_tokens(tokens[row]), queries.shape[1] // keys.heads
    first, stop = part * size, min((part + 1) * size, tokens[row])
    if first >= stop:
        return
    heads, scores = slice(kv_head * group, (kv_head + 1) * group), scratch[thread]
    for token in range(first, stop, run_tokens):
        cell, count = runs[row, token // run_tokens], min(run_tokens, stop - token)
        score_cells(keys, cell, count, kv_head, queries[row, heads], scores, token - first)
    for i in range(group):
        _exponentiate(scores[i, : stop - first], scale, summaries[row, part, heads.start + i])
    for token in range(first, stop, run_tokens):
        cell, count = runs[row, token // run_tokens], min(run_tokens, stop - token)
        blend_cells(values, cell, count, kv_head, scores, token - first, sums[row, part, heads])


@parallel
def _join_parts(
    index: int,
    _: int,
    projected: Floats,
    head_width: int,
    tokens: Ints,
    sums: Floats,
    summaries: Floats,
    out: Floats,
) -> None:
    row, head = divmod(index, out.shape[1])
    parts, result = (tokens[row] - 1) // _part_tokens(tokens[row]) + 1, out[row, head]
    highest, total = summaries[row, 0, head, 0], ZERO
    for part in range(parts):
        highest = max(highest, summaries[row, part, head, 0])
    for i in range(len(result)):
        result[i] = ZERO
    for part in range(parts):
        share = exp(summaries[row, part, head, 0] - highest)
        total += share * summaries[row, part, head, 1]
        add_scaled(sums[row, part, head], share, result)
    gate = projected[row, head * head_width + len(result) : (head + 1) * head_width]
    for i in range(len(result)):
        result[i] *= ONE / total
    for i in range(len(gate)):
        result[i] *= sigmoid(gate[i])


@kernel
def attend(
    projected: Floats,
    norms: Floats,
    eps: float,
    scale: float,
    gated: bool,
    rotary: Floats,
    cells: Indices,
    runs: Ints,
    run_tokens: int,
    tokens: Ints,
    key_store: Ints,
    value_store: Ints,
    out: Floats,
    threads: int,
) -> None:
    """Store the rows' keys and values, and fill `out` [rows, heads, dim].

    Row r reads tokens[r] tokens, in runs of `run_tokens` that start at the cells runs[r].
    `norms` holds the weights for queries and keys.
    """
    keys, values = paged(key_store), paged(value_store)
    rows, heads, dim = out.shape
    head_width = dim * (1 + gated)
    # `out` holds the queries until the parts are joined.
    arguments = (projected, norms, eps, head_width, rotary, cells, keys, values, out)
    _enter_row(rows, threads_for(projected.size, threads), arguments)
    queries, longest = np.empty((rows, heads), np.int64), 0
    for row in range(rows):
        longest = max(longest, tokens[row])
        for head in range(heads):
            queries[row, head] = address(out[row, head])

    parts = min((longest - 1) // _PART_TOKENS + 1, _MOST_PARTS)
    scratch = np.empty((threads, heads // keys.heads, _part_tokens(longest)), np.float32)
    sums = np.zeros((rows, parts, heads, dim), np.float32)
    summaries = np.empty((rows, parts, heads, 2), np.float32)
    _attend_part(
        rows * parts * keys.heads,
        threads,
        (
            queries,
            np.float32(scale),
            runs,
            run_tokens,
            tokens,
            keys,
            values,
            scratch,
            sums,
            summaries,
        ),
    )
    joined = (projected, head_width, tokens, sums, summaries, out)
    _join_parts(rows * heads, threads_for(sums.size, threads), joined)
