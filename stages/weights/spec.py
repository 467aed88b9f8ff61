"""The shape of a model, whatever its family and file format."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct


class IndexerSpec(Struct, frozen=True, kw_only=True):
    """Picks the blocks of earlier tokens that a sparse attention layer reads."""

    heads: int
    head_dim: int
    block_tokens: int
    budget_tokens: int


class AttentionSpec(Struct, frozen=True, kw_only=True):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies q·k
    gated: bool  # `attn_q` holds, for each head, query rows and then output gate rows
    normed: bool  # `attn_q_norm` and `attn_k_norm` exist
    # Frequency i turns features i and i + len(frequencies) of a head, by the position on axis
    # `frequency_axes[i]` (0 time, 1 height, 2 width). Text has one position on all three.
    frequencies: tuple[float, ...]
    frequency_axes: tuple[int, ...]
    indexer: IndexerSpec | None = None


class DeltaSpec(Struct, frozen=True, kw_only=True):
    """A gated delta net (GDN) layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    gate: Literal["silu", "sigmoid"]
    # Value head i reads key head i mod key_heads if tiled (GGUF), else i div (value/key heads).
    tiled_heads: bool

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class MoeSpec(Struct, frozen=True, kw_only=True):
    """Routed experts, weighted by a softmax over the chosen ones."""

    experts: int
    experts_used: int
    expert_width: int
    shared_width: int = 0  # 0: no shared expert


class StreamSpec(Struct, frozen=True, kw_only=True):
    """Hyper-connections: several residual streams, mixed wherever other models have a norm."""

    count: int
    rank: int


class NgramSpec(Struct, frozen=True, kw_only=True):
    """The hashed n-gram table (PLE) and the layer that reads it."""

    layer: int  # counts from 0
    row_width: int
    conv_taps: int
    reset_token: int
    multipliers: tuple[int, ...]  # one for each token of the longest n-gram
    head_offsets: tuple[int, ...]
    head_sizes: tuple[int, ...]

    @property
    def size(self) -> int:
        """The longest n-gram, which is also the convolution's dilation."""
        return len(self.multipliers)

    @property
    def width(self) -> int:
        return self.row_width * len(self.head_sizes)


class ModelSpec(Struct, frozen=True, kw_only=True):
    family: str  # for people; the maths follows the fields below
    vocab: int
    width: int
    context: int
    norm_eps: float
    mixers: tuple[Literal["attention", "delta"], ...]  # one for each layer, without MTP blocks
    attention: AttentionSpec
    delta: DeltaSpec | None = None
    moe: MoeSpec | None = None
    ffn_width: int = 0  # of a model without experts
    streams: StreamSpec | None = None
    ngram: NgramSpec | None = None
    tied_head: bool = False  # `output` is absent and `token_embd` serves
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0  # multiplies the logits

    @property
    def layers(self) -> int:
        return len(self.mixers)

    def mixer(self, layer: int) -> Literal["attention", "delta"]:
        """Like `mixers[layer]`, but also for the MTP block, which is layer number `layers`."""
        return "attention" if layer == self.layers else self.mixers[layer]

    @property
    def residual_width(self) -> int:
        """The values that a row carries from layer to layer, and from stage to stage."""
        return self.width * (self.streams.count if self.streams else 1)
