"""A model in GGUF: llama.cpp's keys, tensor names and row orders."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from stages.errors import ModelError
from stages.weights.description import (
    Description,
    Index,
    Mixer,
    Small,
    Wide,
    build_spec,
    find_family,
)
from stages.weights.files import to_float32
from stages.weights.gguf_file import Gguf
from stages.weights.inventory import Inventory, Stored
from stages.weights.layout import Tensor, model_tensors, mtp_tensors
from stages.weights.rotary import Floats
from stages.weights.spec import ModelSpec, NgramSpec

_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rope_theta": "rope.freq_base",
    "mrope_section": "rope.dimension_sections",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "norm_topk_prob": "expert_weights_norm",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "indexer_compress_ratio": "attention.compress_ratios",
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
}
_FUSED = {  # by the role of the first rows: the fused tensor, and the role of the rest
    "attn_qkv": ("attn_qkv_gate", "attn_gate"),
    "ssm_beta": ("ssm_beta_alpha", "ssm_alpha"),
    "hc_attn_down": ("hc_attn_down_inject", "hc_attn_inject"),
    "hc_ffn_down": ("hc_ffn_down_inject", "hc_ffn_inject"),
    "ffn_gate_exps": ("ffn_gate_up_exps", "ffn_up_exps"),
    "nextn.embedding_proj": ("nextn.eh_proj", "nextn.hidden_proj"),
}
_MTP_ALIASES = {  # what other publishers call Flash-Next's final mixer, the surest name first
    "nextn.hc_head_norm": ("blk.{}.nextn.shared_head_norm.weight", "output_hc_norm.weight"),
    "nextn.hc_head_down": ("output_hc_down.weight",),
    "nextn.hc_head_up": ("output_hc_up.weight",),
}


class GgufDescription(Description):
    tiled_heads = True

    def __init__(self, path: Path, metadata: Mapping[str, Any], inventory: Inventory) -> None:
        architecture = metadata.get("general.architecture")
        if architecture == "clip":
            raise ModelError(f"{path} is a vision projector (mmproj); name the model's own file")
        if metadata.get("general.type") in ("adapter", "imatrix"):
            raise ModelError(f"{path} is an {metadata['general.type']}; name the model's own file")
        super().__init__(path, find_family(path, "architecture", architecture), metadata)
        self.inventory = inventory
        self.only("attention.sliding_window", 0)
        self.only("rope.scaling.type", "linear", "none")
        self.only("rope.scaling.attn_factor", 1)
        self.only("expert_weights_scale", 0, 1)
        if not self.family.experts:
            self.only("expert_count", 0)
        if self.family.multipliers:  # Granite uses this key to switch the rotation off
            self.only("rope.scaling.finetuned", True)

    def key(self, name: str) -> str:
        return f"{self.family.architecture}.{_KEYS.get(name, name)}"

    def vocabulary(self) -> tuple[int, bool]:
        tied = "output.weight" not in self.inventory.left
        return self.inventory.peek("token_embd.weight").shape[0], tied

    def layers(self) -> int:
        layers = self.get("block_count", Small) - self.get("nextn_predict_layers", Index, 0)
        self.require(layers > 0, "it has no layers but its MTP blocks")
        return layers

    def listed_mixers(self) -> list[Mixer] | None:
        recurrent = self.get("attention.recurrent_layers", list[bool], None)
        if recurrent is None:
            return None
        return ["delta" if flag else "attention" for flag in recurrent[: self.layers()]]

    def rotated_dim(self, head_dim: int) -> int:
        return self.get("rope.dimension_count", Small, head_dim)

    def rope_divisors(self, frequencies: Floats) -> Floats | float:
        factor = self.real("rope.scaling.factor", self.real("rope.scale_linear", 1.0))
        if self.get("rope.scaling.type", str, "linear") == "none":
            factor = 1.0
        if "rope_freqs.weight" not in self.inventory.left:
            return factor
        stored = self.inventory.take("rope_freqs.weight", frequencies.shape, packed=False)
        divisors = to_float32(stored)
        self.require(np.all((divisors > 1e-6) & (divisors < 1e6)), "rope_freqs is damaged")
        return divisors * factor

    def value_dim(self, value_heads: int) -> int:
        inner = self.get("ssm.inner_size")
        self.require_multiple("ssm.inner_size", inner, "linear_num_value_heads", value_heads)
        return inner // value_heads

    def delta_gate(self) -> Literal["silu", "sigmoid"]:
        return "sigmoid"  # the metadata has no key for it

    def block_tokens(self) -> int:
        ratios = set(self.get("indexer_compress_ratio", list[Index])[: self.layers()]) - {0}
        self.require(
            len(ratios) == 1,
            f"{self.key('indexer_compress_ratio')} must give all attention layers one block size. "
            "Convert the model again, with the transformers version that llama.cpp pins",
        )
        return ratios.pop()

    def ngram(self) -> NgramSpec | None:
        layers = self.get("ple.layers", Annotated[list[Index], Meta(max_length=1)], [])
        if not layers:
            return None
        return NgramSpec(
            layer=layers[0],
            row_width=self.get("embedding_length_per_layer_input"),
            conv_taps=self.get("ple.conv_kernel"),
            reset_token=self.get("ple.eos_token_id", Index),
            multipliers=self.get("ple.layer_multipliers", tuple[Wide, ...]),
            head_offsets=self.get("ple.head_offsets", tuple[Wide, ...]),
            head_sizes=self.get("ple.head_vocab_sizes", tuple[Wide, ...]),
        )


def gguf_name(tensor: Tensor, spec: ModelSpec) -> str:
    """Return a tensor's name in a file."""
    if tensor.role == "ffn_norm" and spec.delta:
        tensor = tensor._replace(role="post_attention_norm")
    if tensor.role == "nextn.head_norm":
        tensor = tensor._replace(role="nextn.shared_head_norm")
    return tensor.name + {"ssm_a": "", "ssm_dt": ".bias"}.get(tensor.role, ".weight")


def _drop_mtp_blocks(source: GgufDescription) -> None:
    left = source.inventory.left
    blocks = tuple(f"blk.{n}." for n in range(source.layers(), source.get("block_count")))
    mtp = [name for name in left if name.startswith(blocks)]
    for name in mtp:
        del left[name]
    if mtp and not any(name.startswith("blk.") for name in left):
        raise ModelError(f"{source.path} holds only an MTP draft block; name the model's own file")


def _take(inventory: Inventory, tensor: Tensor, spec: ModelSpec) -> Stored:
    name = gguf_name(tensor, spec)
    if tensor.kind == "table":
        return Stored(tensor, inventory.take_parts([name], tensor))
    found = inventory.take(name, tensor.shape, packed=tensor.kind == "matrix")
    # The converter reorders these rows for Llama and Granite, and not for Qwen.
    paired = tensor.role in ("attn_q", "attn_k") and not spec.delta
    return Stored(tensor, (found,), paired_head_dim=spec.attention.head_dim if paired else 0)


def _take_all(inventory: Inventory, wanted: Iterable[Tensor], spec: ModelSpec) -> list[Stored]:
    tensors = {(tensor.layer, tensor.role): tensor for tensor in wanted}
    for first in tensors.values():
        if first.role in _FUSED:
            fused, rest = _FUSED[first.role]
            second = tensors[first.layer, rest]
            fused_name = gguf_name(first._replace(role=fused), spec)
            if first.role == "nextn.embedding_proj":
                inventory.peek(fused_name)  # no file has the halves, so report the whole
            inventory.unfuse(
                fused_name, (gguf_name(first, spec), first), (gguf_name(second, spec), second)
            )
    stored = [_take(inventory, tensor, spec) for tensor in tensors.values()]
    inventory.require_empty()
    return stored


def match_gguf(file: Gguf) -> tuple[ModelSpec, list[Stored]]:
    inventory = Inventory(file.path, file.tensors)
    source = GgufDescription(file.path, file.metadata, inventory)
    _drop_mtp_blocks(source)
    spec = build_spec(source)
    if not spec.delta:
        source.only("rope.dimension_count", spec.attention.head_dim)
    return spec, _take_all(inventory, model_tensors(spec), spec)


def match_gguf_mtp(file: Gguf, spec: ModelSpec) -> list[Stored]:
    """Return the file's MTP block for a model of this shape, or nothing if it has no such block."""
    if not (marks := [name for name in file.tensors if ".nextn." in name]):
        return []
    prefix = f"blk.{spec.layers}."
    architecture = find_family(file.path, "model_type", spec.family).architecture
    if (found := file.metadata.get("general.architecture")) != architecture:
        raise ModelError(
            f"{file.path} holds the MTP block of a {found!r:.40} model, not of a {architecture!r}"
        )
    if not any(name.startswith(prefix) for name in marks):
        raise ModelError(
            f"{file.path} belongs to another model: it has {min(marks)!r:.80}, and the MTP block "
            f"of a model with {spec.layers} layers is blk.{spec.layers}"
        )
    block = {name: tensor for name, tensor in file.tensors.items() if name.startswith(prefix)}
    for copy in ("embed_tokens", "shared_head_head"):  # the trunk's serve
        block.pop(f"{prefix}nextn.{copy}.weight", None)
    for role, patterns in _MTP_ALIASES.items() if spec.streams else ():
        for alias in (pattern.format(spec.layers) for pattern in patterns):
            if alias in file.tensors:
                block.pop(alias, None)
                block.setdefault(f"{prefix}{role}.weight", file.tensors[alias])
    return _take_all(Inventory(file.path, block), mtp_tensors(spec), spec)
