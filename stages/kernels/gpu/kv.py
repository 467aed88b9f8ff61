"""A paged store of keys or values: a tuple of its float16 heads, or of int8 heads and scales."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from stages.kernels.gpu.intrinsics import to_half
from stages.state.layers import LayerState


def kv_stores(state: LayerState) -> tuple[tuple[Tensor, ...], ...]:
    """Return the keys' store and the values'."""
    return tuple(
        tuple(state[part] for part in (name, f"{name}_scales") if part in state)
        for name in ("keys", "values")
    )


@triton.jit
def store_heads(store: tl.tuple, head: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Write x [heads, dim]. `head` [heads, 1] counts through all cells' heads."""
    targets = store[0] + head * x.shape[1] + tl.arange(0, x.shape[1])[None, :]
    if len(store) == 1:
        tl.store(targets, to_half(x), mask)
    else:
        scale = tl.max(tl.abs(x), 1, keep_dims=True) / 127
        tl.store(store[1] + head, scale, mask)
        tl.store(targets, tl.floor(x / tl.maximum(scale, 1e-30) + 0.5).to(tl.int8), mask)


@triton.jit
def load_heads(
    store: tl.tuple, base: tl.tensor, head: tl.tensor, mask: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Return heads number `base + head` [tokens, 1] in float16."""
    x = tl.load(store[0] + base * DIM + (head * DIM + tl.arange(0, DIM)[None, :]), mask, 0)
    if len(store) > 1:
        x = x.to(tl.float16) * tl.load(store[1] + base + head, mask, 0.0).to(tl.float16)
    return x
