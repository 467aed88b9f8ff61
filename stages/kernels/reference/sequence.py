"""The operations that look back along a sequence, in plain PyTorch and one segment at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from stages.batch import Batch, Span
from stages.kernels.operands import AttentionWeights, DeltaWeights, NgramWeights
from stages.messages import PAGE_TOKENS
from stages.state.layers import LayerState

_MASK_ELEMENTS = 1 << 22  # queries are taken in runs, to bound the memory of a long context


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def with_history(ring: Tensor, span: Span, rows: Tensor, first: int) -> Tensor:
    """Return the slot's rows from position `first` to the span's end, and remember the new ones.

    Positions before 0 hold zeros.
    """
    ring, length = ring[span.slot], ring.shape[1]
    earlier = torch.arange(first, span.start, device=ring.device)
    history = torch.where(earlier[:, None] >= 0, ring[earlier % length], 0.0)
    latest = torch.arange(max(span.start, span.end - length), span.end, device=ring.device)
    ring[latest % length] = rows[-length:]
    return torch.cat([history, rows])


def causal_conv(x: Tensor, weight: Tensor, dilation: int = 1) -> Tensor:
    """Convolve each channel of x [history + rows, channels], and apply SiLU."""
    taps = weight.shape[1]
    rows = len(x) - (taps - 1) * dilation
    terms = [x[tap * dilation :][:rows] * weight[:, tap] for tap in range(taps)]
    return F.silu(sum(terms[1:], terms[0]))


def gated_delta(projected: Tensor, w: DeltaWeights, state: LayerState, span: Span) -> Tensor:
    spec = w.spec
    heads, history, key_width = spec.value_heads, spec.conv_taps - 1, spec.key_heads * spec.key_dim
    inputs, gate = projected.split([spec.channels + 2 * heads, heads * spec.value_dim], dim=1)
    inputs = with_history(state["input_ring"], span, inputs, span.folded - history)
    qkv, step, beta = inputs.split([spec.channels, heads, heads], dim=1)
    q, k, v = causal_conv(qkv, w.conv).tensor_split([key_width, 2 * key_width], dim=1)

    index = torch.arange(heads, device=projected.device)
    key_head = index % spec.key_heads if spec.tiled_heads else index // (heads // spec.key_heads)
    q, k = (x.unflatten(1, (spec.key_heads, 1, -1))[:, key_head] for x in (q, k))
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    v = v.unflatten(1, (heads, 1, -1))
    decay = torch.exp(w.decay_rate * F.softplus(step[history:] + w.step_bias))[..., None, None]
    beta = beta[history:].sigmoid()[..., None, None]

    stored = state["memory"][span.slot]
    if span.folded == 0:
        stored.zero_()
    memory, outputs = stored, []
    for i, position in enumerate(range(span.folded, span.end)):
        memory = memory * decay[i]
        memory = memory + k[i].mT * (beta[i] * (v[i] - k[i] @ memory))
        outputs.append(q[i] @ memory)
        if position + 1 == span.settled:
            stored.copy_(memory)
    out = torch.stack(outputs[-span.rows :]).squeeze(2) / math.sqrt(spec.key_dim)
    gate = F.silu(gate) if spec.gate == "silu" else gate.sigmoid()
    return rms_norm(out, w.norm, w.eps).flatten(1) * gate


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turn the first features of x [rows, heads, dim]."""
    cos, sin = rotary[:, None].chunk(2, dim=-1)
    first, second, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _store(state: LayerState, name: str, cells: Tensor, heads: Tensor) -> None:
    """In 8 bits, each head of each token has a scale of its own."""
    if state[name].dtype == torch.int8:
        state[f"{name}_scales"][cells] = scales = heads.abs().amax(-1) / 127
        heads = (heads / scales.clamp_min(1e-30)[..., None] + 0.5).floor()
    state[name][cells] = heads.to(state[name].dtype)


def _load(state: LayerState, name: str, cells: Tensor) -> Tensor:
    heads = state[name][cells].float()
    if state[name].dtype == torch.int8:
        heads *= state[f"{name}_scales"][cells, :, None]
    return heads


def _store_block_keys(
    keys: Tensor, w: AttentionWeights, state: LayerState, batch: Batch, span: Span
) -> None:
    """Pool the index keys of each block that this span completes."""
    assert w.spec.indexer
    size = w.spec.indexer.block_tokens
    keys = with_history(state["index_ring"], span, keys, span.start // size * size)
    pooled = keys[: len(keys) // size * size].unflatten(0, (-1, size)).mean(1, keepdim=True)
    lasts = slice(span.first_row + size - 1 - span.start % size, span.window_rows.stop, size)
    pooled = _rotate(rms_norm(pooled, w.index_k_norm, w.eps), batch.block_rotary[lasts])
    store = state["block_keys"]
    store[batch.cells[lasts] // size] = pooled[:, 0].to(store.dtype)


def _chosen_tokens(
    queries: Tensor, block_keys: Tensor, positions: Tensor, w: AttentionWeights, tokens: int
) -> Tensor:
    """Return which tokens each query reads: its best blocks and the unfinished one."""
    assert w.spec.indexer
    size, budget = w.spec.indexer.block_tokens, w.spec.indexer.budget_tokens
    blocks = torch.arange(len(block_keys) + 1, device=queries.device)
    unfinished = blocks >= (positions[:, None] + 1) // size
    scores = (queries @ block_keys.T).relu().sum(1).masked_fill(unfinished[:, :-1], -1.0)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : budget // size]
    return unfinished.scatter(1, best, True).repeat_interleave(size, dim=1)[:, :tokens]


def attend(
    projected: Tensor, w: AttentionWeights, state: LayerState, batch: Batch, span: Span
) -> Tensor:
    spec, rows = w.spec, span.window_rows
    q, k, v, *index = projected.split(w.widths, dim=1)
    q, gate = q.unflatten(1, (spec.heads, -1)).tensor_split([spec.head_dim], dim=2)
    k, v = (x.unflatten(1, (spec.kv_heads, -1)) for x in (k, v))
    q = _rotate(rms_norm(q, w.q_norm, w.eps), batch.rotary[rows])
    k = _rotate(rms_norm(k, w.k_norm, w.eps), batch.rotary[rows])
    _store(state, "keys", batch.cells[rows], k)
    _store(state, "values", batch.cells[rows], v)

    seen = torch.arange(span.end, device=projected.device)
    cells = batch.page_table[span.slot][seen // PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS
    keys, values = (_load(state, name, cells).transpose(0, 1)[None] for name in ("keys", "values"))
    if spec.indexer:
        size = spec.indexer.block_tokens
        _store_block_keys(index[1], w, state, batch, span)
        block_keys = state["block_keys"][cells[size - 1 :: size] // size].float()
        index_q = index[0].unflatten(1, (spec.indexer.heads, -1))
        index_q = _rotate(rms_norm(index_q, w.index_q_norm, w.eps), batch.rotary[rows])

    outputs = []
    for run in torch.arange(span.rows, device=q.device).split(max(_MASK_ELEMENTS // span.end, 1)):
        positions = span.start + run
        mask = seen <= positions[:, None]
        if spec.indexer:
            mask &= _chosen_tokens(index_q[run], block_keys, positions, w, span.end)
        attended = F.scaled_dot_product_attention(
            q[run].transpose(0, 1)[None], keys, values, mask, scale=spec.scale, enable_gqa=True
        )
        outputs.append(attended[0].transpose(0, 1))
    out = torch.cat(outputs)
    return (out * gate.sigmoid() if spec.gated else out).flatten(1)


def add_ngrams(
    streams: Tensor, projected: Tensor, w: NgramWeights, state: LayerState, span: Span
) -> Tensor:
    count, width = w.key_norm.shape
    key, value = projected.split([count * width, width], dim=1)
    key = rms_norm(key.unflatten(1, (count, width)), w.key_norm, w.eps)
    query = rms_norm(streams.unflatten(1, (count, width)), w.query_norm, w.eps)
    match = (key * query).sum(-1, keepdim=True) / math.sqrt(width)
    gated = torch.sigmoid(match.abs().clamp_min(1e-6).sqrt() * match.sign()) * value[:, None]
    normed = rms_norm(gated, w.conv_norm, w.eps).flatten(1)
    reach = (w.spec.conv_taps - 1) * w.spec.size
    normed = with_history(state["ngram_ring"], span, normed, span.start - reach)
    return streams + gated.flatten(1) + causal_conv(normed, w.conv, w.spec.size)
