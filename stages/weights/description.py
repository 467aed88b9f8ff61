"""A model's numbers, from config.json or GGUF metadata, and the `ModelSpec` made of them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from stages.errors import ModelError
from stages.weights.rotary import Floats, base_frequencies, interleaved_axes
from stages.weights.spec import (
    AttentionSpec,
    DeltaSpec,
    IndexerSpec,
    ModelSpec,
    MoeSpec,
    NgramSpec,
    StreamSpec,
)

Mixer = Literal["attention", "delta"]
Size = Annotated[int, Meta(ge=1, le=1 << 30)]
Index = Annotated[int, Meta(ge=0, le=1 << 30)]
Small = Annotated[int, Meta(ge=1, le=4096)]  # layers and head widths: what is looped over here
Wide = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Positive = Annotated[float, Meta(ge=1e-30, le=1e30)]
REQUIRED: Any = object()


@dataclass(frozen=True)
class Family:
    model_type: str  # in config.json
    architecture: str  # in GGUF
    experts: bool = False
    qwen: bool = False  # GDN layers, gated and normed attention, three position axes, 1 + w norms
    streams: bool = False  # hyper-connections, and with them the indexer and the n-gram table
    multipliers: bool = False


FAMILIES = (
    Family("qwen4_exp", "qwen4exp", experts=True, qwen=True, streams=True),
    Family("qwen3_5_moe", "qwen35moe", experts=True, qwen=True),
    Family("qwen3_5", "qwen35", qwen=True),
    Family("granitemoe", "granitemoe", experts=True, multipliers=True),
    Family("llama", "llama"),
)


def find_family(path: Path, attribute: str, name: object) -> Family:
    for family in FAMILIES:
        if getattr(family, attribute) == name:
            return family
    known = ", ".join(getattr(family, attribute) for family in FAMILIES)
    raise ModelError(f"{path} has the {attribute} {name!r:.80}; Strata runs {known}")


class Description(ABC):
    """Checked access to a model's numbers. Subclasses supply what differs between the formats."""

    tiled_heads: bool

    def __init__(self, path: Path, family: Family, values: Mapping[str, Any]) -> None:
        self.path, self.family, self.values = path, family, values

    def key(self, name: str) -> str:
        """Return the file's own key for a number, given config.json's."""
        return name

    def get(self, name: str, kind: Any = Size, default: Any = REQUIRED) -> Any:
        key = self.key(name)
        if self.values.get(key) is None:
            self.require(default is not REQUIRED, f"{key} is missing")
            return default
        try:
            return msgspec.convert(self.values[key], kind)
        except msgspec.ValidationError as error:
            raise ModelError(f"{self.path}: {key} is not valid: {error!s:.200}") from None

    def real(self, name: str, default: Any = REQUIRED) -> float:
        """Return the shortest decimal with the same float32, on which both formats agree."""
        return float(str(np.float32(self.get(name, Positive, default))))

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise ModelError(f"{self.path}: {problem}")

    def only(self, name: str, *supported: Any) -> None:
        """Refuse an option whose maths Strata lacks."""
        value = self.get(name, Any, supported[0])
        self.require(value in supported, f"{self.key(name)} = {value!r:.80} is not supported")

    def require_multiple(self, name: str, value: int, of_name: str, of: int) -> None:
        problem = f"{self.key(name)} = {value} is not a multiple of {self.key(of_name)} = {of}"
        self.require(value % of == 0, problem)

    @abstractmethod
    def vocabulary(self) -> tuple[int, bool]:
        """Return the number of tokens, and whether the embedding is also the head."""

    @abstractmethod
    def layers(self) -> int: ...

    @abstractmethod
    def listed_mixers(self) -> list[Mixer] | None: ...

    @abstractmethod
    def rotated_dim(self, head_dim: int) -> int: ...

    @abstractmethod
    def rope_divisors(self, frequencies: Floats) -> Floats | float: ...

    @abstractmethod
    def value_dim(self, value_heads: int) -> int: ...

    @abstractmethod
    def delta_gate(self) -> Literal["silu", "sigmoid"]: ...

    @abstractmethod
    def block_tokens(self) -> int: ...

    @abstractmethod
    def ngram(self) -> NgramSpec | None: ...


def _mixers(source: Description) -> tuple[Mixer, ...]:
    layers = source.layers()
    if not source.family.qwen:
        return tuple("attention" for _ in range(layers))
    if (listed := source.listed_mixers()) is not None:
        source.require(len(listed) == layers, f"{len(listed)} layer types for {layers} layers")
        return tuple(listed)
    interval = source.get("full_attention_interval", default=4)
    return tuple("delta" if (layer + 1) % interval else "attention" for layer in range(layers))


def _frequencies(source: Description, head_dim: int) -> tuple[float, ...]:
    rotated = source.rotated_dim(head_dim)
    problem = f"{rotated} rotary features do not make pairs in a head of {head_dim}"
    source.require(0 < rotated <= head_dim and rotated % 2 == 0, problem)
    theta = source.real("rope_theta", 10000.0)
    source.require(theta >= 1, f"{source.key('rope_theta')} is below 1")
    frequencies = base_frequencies(theta, rotated)
    return tuple((frequencies / source.rope_divisors(frequencies)).tolist())


def _indexer(source: Description, rotated: int) -> IndexerSpec:
    spec = IndexerSpec(
        heads=source.get("indexer_n_heads"),
        head_dim=source.get("indexer_head_dim"),
        block_tokens=source.block_tokens(),
        budget_tokens=source.get("indexer_budget"),
    )
    source.require_multiple(
        "indexer_budget", spec.budget_tokens, "indexer_compress_ratio", spec.block_tokens
    )
    source.require(rotated <= spec.head_dim, "the indexer's heads are narrower than the rotation")
    return spec


def _attention(source: Description, width: int) -> AttentionSpec:
    family, heads = source.family, source.get("num_attention_heads")
    kv_heads = source.get("num_key_value_heads", default=heads)
    source.require_multiple("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    head_dim = source.get("head_dim", Small, 256 if family.qwen else width // heads)
    source.require(head_dim <= 4096, f"attention heads of width {head_dim} are not supported")
    frequencies = _frequencies(source, head_dim)
    sections, scale = [0, 0, 0], head_dim**-0.5
    if family.qwen:
        sections = source.get(
            "mrope_section", Annotated[list[Index], Meta(min_length=3)], [11, 11, 10]
        )
    if family.multipliers:
        scale = source.real("attention_multiplier")
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=scale,
        gated=family.qwen,
        normed=family.qwen,
        frequencies=frequencies,
        frequency_axes=interleaved_axes(len(frequencies), sections),
        indexer=_indexer(source, 2 * len(frequencies)) if family.streams else None,
    )


def _delta(source: Description) -> DeltaSpec:
    keys, values = source.get("linear_num_key_heads"), source.get("linear_num_value_heads")
    source.require_multiple("linear_num_value_heads", values, "linear_num_key_heads", keys)
    return DeltaSpec(
        key_heads=keys,
        value_heads=values,
        key_dim=source.get("linear_key_head_dim"),
        value_dim=source.value_dim(values),
        conv_taps=source.get("linear_conv_kernel_dim"),
        gate=source.delta_gate() if source.family.streams else "silu",
        tiled_heads=source.tiled_heads,
    )


def _moe(source: Description) -> MoeSpec:
    qwen = source.family.qwen
    source.only("norm_topk_prob", True)
    spec = MoeSpec(
        experts=source.get("num_experts" if qwen else "num_local_experts"),
        experts_used=source.get("num_experts_per_tok"),
        expert_width=source.get("moe_intermediate_size" if qwen else "intermediate_size"),
        shared_width=source.get("shared_expert_intermediate_size") if qwen else 0,
    )
    problem = f"a token cannot use {spec.experts_used} of {spec.experts} experts"
    source.require(spec.experts_used <= spec.experts, problem)
    return spec


def _ngram(source: Description, layers: int, vocab: int) -> NgramSpec | None:
    spec = source.ngram()
    if spec is None:
        return None
    heads = (source.get("ngram_size") - 1) * source.get("heads_per_ngram")
    source.require(spec.layer in range(layers), "the n-gram layer is not one of the model's")
    source.require(spec.reset_token < vocab, "the n-gram reset token is not in the vocabulary")
    source.require(
        spec.size == source.get("ngram_size")
        and len(spec.head_sizes) == len(spec.head_offsets) == heads > 0
        and min(spec.head_sizes) > 0
        and min(spec.head_offsets) >= 0,
        "the n-gram hash's constants do not fit the n-gram size and the number of heads",
    )
    return spec


def build_spec(source: Description) -> ModelSpec:
    family, width, mixers = source.family, source.get("hidden_size"), _mixers(source)
    vocab, tied_head = source.vocabulary()
    streams, scales = None, {}
    if family.streams:
        streams = StreamSpec(count=source.get("hc_count"), rank=source.get("hc_lowrank"))
    if family.multipliers:
        scales["embedding"] = source.real("embedding_multiplier", 1.0)
        scales["residual"] = source.real("residual_multiplier", 1.0)
        scales["logit"] = 1 / source.real("logits_scaling", 1.0)
    return ModelSpec(
        family=family.model_type,
        vocab=vocab,
        width=width,
        context=source.get("max_position_embeddings"),
        norm_eps=source.real("rms_norm_eps", 1e-6),
        mixers=mixers,
        attention=_attention(source, width),
        delta=_delta(source) if family.qwen else None,
        moe=_moe(source) if family.experts else None,
        ffn_width=0 if family.experts else source.get("intermediate_size"),
        streams=streams,
        ngram=_ngram(source, len(mixers), vocab) if family.streams else None,
        tied_head=tied_head,
        embedding_scale=scales.get("embedding", 1.0),
        residual_scale=scales.get("residual", 1.0),
        logit_scale=scales.get("logit", 1.0),
    )
