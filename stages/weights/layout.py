"""The tensors that a model has, under the one set of names: GGUF's, unfused, without a suffix."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from stages.weights.spec import AttentionSpec, DeltaSpec, ModelSpec, MoeSpec, NgramSpec, StreamSpec

NGRAM_TABLE = "per_layer_token_embd"


class Tensor(NamedTuple):
    """Matrices stay packed. Norms and other vectors (convolutions too) are read as float32."""

    role: str
    shape: tuple[int, ...]  # ends with the input dimension
    kind: Literal["matrix", "norm", "vector", "table"] = "matrix"
    layer: int | None = None

    @property
    def name(self) -> str:
        return self.role if self.layer is None else f"blk.{self.layer}.{self.role}"


def _attention(spec: AttentionSpec, width: int) -> Iterator[Tensor]:
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    yield Tensor("attn_q", (2 * queries if spec.gated else queries, width))
    yield Tensor("attn_k", (keys, width))
    yield Tensor("attn_v", (keys, width))
    yield Tensor("attn_output", (width, queries))
    if spec.normed:
        yield Tensor("attn_q_norm", (spec.head_dim,), "norm")
        yield Tensor("attn_k_norm", (spec.head_dim,), "norm")
    if indexer := spec.indexer:
        yield Tensor("indexer.q_proj", (indexer.heads * indexer.head_dim, width))
        yield Tensor("indexer.k_proj", (indexer.head_dim, width))
        yield Tensor("indexer.q_norm", (indexer.head_dim,), "norm")
        yield Tensor("indexer.k_norm", (indexer.head_dim,), "norm")


def _delta(spec: DeltaSpec, width: int) -> Iterator[Tensor]:
    values = spec.value_heads * spec.value_dim
    yield Tensor("attn_qkv", (spec.channels, width))
    yield Tensor("attn_gate", (values, width))
    yield Tensor("ssm_conv1d", (spec.channels, spec.conv_taps), "vector")
    yield Tensor("ssm_alpha", (spec.value_heads, width))
    yield Tensor("ssm_beta", (spec.value_heads, width))
    yield Tensor("ssm_a", (spec.value_heads,), "vector")
    yield Tensor("ssm_dt", (spec.value_heads,), "vector")
    yield Tensor("ssm_norm", (spec.value_dim,), "norm")
    yield Tensor("ssm_out", (width, values))


def _feed_forward(suffix: str, inner: int, width: int, *stack: int) -> Iterator[Tensor]:
    yield Tensor(f"ffn_gate{suffix}", (*stack, inner, width))
    yield Tensor(f"ffn_up{suffix}", (*stack, inner, width))
    yield Tensor(f"ffn_down{suffix}", (*stack, width, inner))


def _experts(spec: MoeSpec, width: int) -> Iterator[Tensor]:
    yield Tensor("ffn_gate_inp", (spec.experts, width))
    if spec.shared_width:
        yield Tensor("ffn_gate_inp_shexp", (1, width))
    yield from _feed_forward("_exps", spec.expert_width, width, spec.experts)
    if spec.shared_width:
        yield from _feed_forward("_shexp", spec.shared_width, width)


def _stream_mixer(prefix: str, spec: StreamSpec, wide: int) -> Iterator[Tensor]:
    yield Tensor(f"{prefix}_norm", (wide,), "norm")
    yield Tensor(f"{prefix}_down", (spec.rank, wide))
    yield Tensor(f"{prefix}_up", (wide, spec.rank))


def _ngram_mixer(spec: NgramSpec, width: int, wide: int) -> Iterator[Tensor]:
    yield Tensor("ple_key", (wide, spec.width))
    yield Tensor("ple_value", (width, spec.width))
    yield Tensor("ple_conv1d", (wide, spec.conv_taps), "vector")
    for part in ("key", "query", "conv"):
        yield Tensor(f"ple_norm_{part}", (wide,), "norm")


def _layer(spec: ModelSpec, layer: int) -> Iterator[Tensor]:
    for block in ("attn", "ffn"):
        if spec.streams:
            yield from _stream_mixer(f"hc_{block}", spec.streams, spec.residual_width)
            yield Tensor(f"hc_{block}_inject", (spec.streams.count, spec.residual_width))
        else:
            yield Tensor(f"{block}_norm", (spec.width,), "norm")
    if spec.ngram and spec.ngram.layer == layer:
        yield from _ngram_mixer(spec.ngram, spec.width, spec.residual_width)
    if spec.delta and spec.mixer(layer) == "delta":
        yield from _delta(spec.delta, spec.width)
    else:
        yield from _attention(spec.attention, spec.width)
    if spec.moe:
        yield from _experts(spec.moe, spec.width)
    else:
        yield from _feed_forward("", spec.ffn_width, spec.width)


def model_tensors(spec: ModelSpec) -> Iterator[Tensor]:
    """Yield every tensor. A file may pad the n-gram table with more rows than are given here."""
    yield Tensor("token_embd", (spec.vocab, spec.width))
    if not spec.tied_head:
        yield Tensor("output", (spec.vocab, spec.width))
    if ngram := spec.ngram:
        rows = max(map(sum, zip(ngram.head_offsets, ngram.head_sizes, strict=True)))
        yield Tensor(NGRAM_TABLE, (rows, ngram.row_width), "table")
    if spec.streams:
        yield from _stream_mixer("output_hc", spec.streams, spec.residual_width)
    else:
        yield Tensor("output_norm", (spec.width,), "norm")
    for layer in range(spec.layers):
        yield from (tensor._replace(layer=layer) for tensor in _layer(spec, layer))


def mtp_tensors(spec: ModelSpec) -> Iterator[Tensor]:
    """Yield the MTP block's tensors: one more attention layer, its input and its final entry."""
    tensors = [
        *_layer(spec, spec.layers),
        Tensor("nextn.embedding_proj", (spec.width, spec.width)),
        Tensor("nextn.hidden_proj", (spec.width, spec.width)),
        Tensor("nextn.enorm", (spec.width,), "norm"),
        Tensor("nextn.hnorm", (spec.residual_width,), "norm"),
    ]
    if spec.streams:
        tensors += _stream_mixer("nextn.hc_head", spec.streams, spec.residual_width)
    else:
        tensors.append(Tensor("nextn.head_norm", (spec.width,), "norm"))
    return (tensor._replace(layer=spec.layers) for tensor in tensors)
