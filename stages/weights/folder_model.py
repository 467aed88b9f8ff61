"""A model in a Hugging Face folder: transformers' keys, tensor names and conventions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta

from stages.errors import ModelError
from stages.weights.description import (
    Description,
    Family,
    Index,
    Mixer,
    Size,
    Small,
    build_spec,
    find_family,
)
from stages.weights.inventory import Inventory, Stored
from stages.weights.layout import Tensor, model_tensors, mtp_tensors
from stages.weights.rotary import Floats, llama3_divisors
from stages.weights.safetensors_file import INT64, read_config, read_tensors, weight_files
from stages.weights.spec import ModelSpec, NgramSpec

MTP_ROOT = "mtp."
_PROJECTIONS = ("gate", "up", "down")
_NGRAMS = "ple.ple_embedding"
_MIXER_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_MIXERS = {
    "output_hc": "hyper_connection_mixer",
    "nextn.hc_head": "hyper_connection_mixer",
    "hc_attn": "attn_hyper_connection",
    "hc_ffn": "mlp_hyper_connection",
}
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    "attn_output": "self_attn.o_proj",
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"indexer.{x}_proj": f"self_attn.indexer.{x}_proj" for x in "qk"},
    **{f"indexer.{x}_norm": f"self_attn.indexer.{x}_layernorm" for x in "qk"},
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in _PROJECTIONS},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in _PROJECTIONS},
    **{f"{a}_{b}": f"{x}.{y}" for a, x in _MIXERS.items() for b, y in _MIXER_PARTS.items()},
    "nextn.embedding_proj": "fc_embedding",
    "nextn.hidden_proj": "fc_hidden",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.head_norm": "norm",
    **{f"ple_{x}": f"ple.{x}_proj" for x in ("key", "value")},
    **{f"ple_{x}": f"ple.{x}" for x in ("conv1d", "norm_key", "norm_query", "norm_conv")},
}
_NAMES = {role: f"{module}.weight" for role, module in _MODULES.items()} | {
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
    **{f"ffn_{x}_exps": f"mlp.experts.{x}_proj" for x in _PROJECTIONS},
}
# Granite's names as published, then as transformers 5 has them. They come before `_NAMES`.
_GRANITE_NAMES = {
    "ffn_gate_inp": ("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
    "ffn_down_exps": (
        "block_sparse_moe.output_linear.weight",
        "block_sparse_moe.experts.down_proj",
    ),
}
_FUSED = {  # by the role of the first rows: the role of the rest, and the fused tensor's names
    "indexer.q_proj": ("indexer.k_proj", ["self_attn.indexer.index_qk_proj.weight"]),
    "nextn.embedding_proj": ("nextn.hidden_proj", ["fc.weight"]),
    "ffn_gate_exps": (
        "ffn_up_exps",
        [
            "mlp.experts.gate_up_proj",
            "block_sparse_moe.input_linear.weight",
            "block_sparse_moe.experts.gate_up_proj",
        ],
    ),
}
_LayerType = Literal[
    "linear_attention", "full_attention", "indexed_attention", "qwen_sparse_attention"
]


def _is_text_weight(name: str) -> bool:
    ignored = name.startswith((MTP_ROOT, "model.visual.", "visual."))
    return not ignored and not name.endswith("rotary_emb.inv_freq")  # old checkpoints saved it


class FolderDescription(Description):
    """Reads config.json on construction, and refuses all that it alone shows to be unsupported."""

    tiled_heads = False

    def __init__(self, folder: Path) -> None:
        path, values = folder / "config.json", read_config(folder)
        model_type = str(values.get("model_type")).removesuffix("_text")
        super().__init__(path, find_family(path, "model_type", model_type), values)
        tied = self.get("tie_word_embeddings", bool, False)
        for section in ("text_config", "rope_parameters", "rope_scaling"):
            entries = self.get(section, dict[str, Any], {})
            if "type" in entries:  # the older name
                values["rope_type"] = entries["type"]
            values |= entries
        self.may_tie = tied or self.get("tie_word_embeddings", bool, False)
        self._refuse_unsupported()

    def _refuse_unsupported(self) -> None:
        if quantization := self.get("quantization_config", dict[str, Any], {}):
            method = str(quantization.get("quant_method", "an unnamed method"))
            raise ModelError(
                f"{self.path}: the weights are quantized with {method.upper()!r:.40}, which Strata "
                "does not read. Use a GGUF of the model, or its unquantized checkpoint"
            )
        self.only("hidden_act", "silu", "swish")
        self.only("attention_bias", False)
        self.only("mlp_bias", False)
        self.only("sliding_window", 0)
        self.only("rope_interleaved", False)
        self.only("rope_type", "default", "linear", "llama3")
        self.only("mrope_interleaved", True)
        self.only("attn_output_gate", True)
        self.only("indexer_kv_heads", 1)
        if not self.family.qwen:
            self.only("partial_rotary_factor", 1)

    def attach(self, inventory: Inventory) -> None:
        """Supply the tensors, which decide what config.json leaves open."""
        self.inventory = inventory
        wrapped = any(name.startswith("model.language_model.") for name in inventory.left)
        self.root = "model.language_model." if wrapped else "model."

    def vocabulary(self) -> tuple[int, bool]:
        return self.get("vocab_size"), self.may_tie and "lm_head.weight" not in self.inventory.left

    def layers(self) -> int:
        return self.get("num_hidden_layers", Small)

    def listed_mixers(self) -> list[Mixer] | None:
        types = self.get("layer_types", list[_LayerType], None)
        if types is None:
            return None
        return ["delta" if name == "linear_attention" else "attention" for name in types]

    def rotated_dim(self, head_dim: int) -> int:
        default = 0.25 if self.family.qwen and not self.family.streams else 1.0
        return int(head_dim * self.real("partial_rotary_factor", default))

    def rope_divisors(self, frequencies: Floats) -> Floats | float:
        kind = self.get("rope_type", str, "default")
        if kind != "llama3":
            return self.real("factor") if kind == "linear" else 1.0
        low, high = self.real("low_freq_factor"), self.real("high_freq_factor")
        self.require(low <= high, "low_freq_factor is above high_freq_factor")
        context = self.get("original_max_position_embeddings")
        return llama3_divisors(frequencies, self.real("factor"), low, high, context)

    def value_dim(self, value_heads: int) -> int:
        return self.get("linear_value_head_dim")

    def delta_gate(self) -> Literal["silu", "sigmoid"]:
        return self.get("output_gate_type", Literal["silu", "sigmoid"], "silu")

    def block_tokens(self) -> int:
        return self.get("indexer_compress_ratio")

    def _integers(self, layer: int, buffer: str) -> tuple[int, ...]:
        name = f"{self.root}layers.{layer}.{_NGRAMS}.{buffer}"
        found = self.inventory.peek(name)
        is_list = found.format is INT64 and len(found.shape) == 1 and found.shape[0] <= 4096
        self.require(is_list, f"{name} is not a short list of 64-bit integers")
        return tuple(self.inventory.left.pop(name).data.view("<i8").tolist())

    def ngram(self) -> NgramSpec | None:
        numbers = self.get("ple_layer_ids", Annotated[list[Size], Meta(max_length=1)], [])
        if not numbers:
            return None
        layer = numbers[0] - 1
        sizes = self._integers(layer, "ngram_heads_vocab_sizes")
        reset = self.get("eos_token_id", Index | Annotated[list[Index], Meta(min_length=1)])
        return NgramSpec(
            layer=layer,
            row_width=self.get("ple_embed_dim", default=self.get("hidden_size")) // len(sizes),
            conv_taps=self.get("ple_conv_kernel_size"),
            reset_token=reset[0] if isinstance(reset, list) else reset,
            multipliers=self._integers(layer, "layer_multipliers"),
            head_offsets=self._integers(layer, "ngram_heads_offsets"),
            head_sizes=sizes,
        )


@dataclass(frozen=True)
class _Module:
    """The trunk or the MTP block. Each numbers its own layers from 0."""

    inventory: Inventory
    family: Family
    root: str
    first_layer: int = 0

    def prefix(self, tensor: Tensor) -> str:
        if tensor.layer is None or tensor.role.startswith("nextn."):
            return self.root
        return f"{self.root}layers.{tensor.layer - self.first_layer}."


def _name(source: _Module, tensor: Tensor) -> str:
    if tensor.role == "output":
        return "lm_head.weight"
    prefix = source.prefix(tensor)
    if source.family.multipliers and tensor.role in _GRANITE_NAMES:
        published, newer = (prefix + name for name in _GRANITE_NAMES[tensor.role])
        return newer if newer in source.inventory.left else published
    return prefix + _NAMES[tensor.role]


def _numbered(inventory: Inventory, pattern: str) -> list[str]:
    """Return the names made by filling in 0, 1, 2 and so on, as far as they exist."""
    return list(takewhile(inventory.left.__contains__, map(pattern.format, count())))


def _conversion(tensor: Tensor, qwen: bool) -> Callable[[Floats], Floats] | None:
    if tensor.role == "ssm_a":
        return lambda log: -np.exp(log)
    if qwen and tensor.kind == "norm" and tensor.role != "ssm_norm":
        return lambda weight: weight + 1
    return None


def _take(source: _Module, tensor: Tensor, spec: ModelSpec) -> Stored:
    inventory = source.inventory
    if spec.ngram and tensor.kind == "table":
        table = f"{source.root}layers.{spec.ngram.layer}.{_NGRAMS}.ngram_embedding"
        names = _numbered(inventory, table + ".shard_{}.weight") or [f"{table}.weight"]
        return Stored(tensor, inventory.take_parts(names, tensor))
    name = _name(source, tensor)
    if tensor.role.endswith("_exps"):
        pattern = name.replace(".experts.", ".experts.{}.") + ".weight"
        if names := _numbered(inventory, pattern)[: tensor.shape[0]]:
            inventory.peek(pattern.format(min(len(names), tensor.shape[0] - 1)))  # names a gap
            return Stored(tensor, inventory.take_parts(names, tensor))
    published_apart = spec.streams and tensor.role == "nextn.embedding_proj"
    if tensor.role in _FUSED and name not in inventory.left and not published_apart:
        fused_names = _FUSED[tensor.role][1]  # report it as it is published
        name = source.prefix(tensor) + fused_names[1 if source.family.multipliers else 0]
    convert = _conversion(tensor, source.family.qwen)
    return Stored(tensor, (inventory.take(name, tensor.shape),), convert=convert)


def _take_all(source: _Module, wanted: Iterable[Tensor], spec: ModelSpec) -> list[Stored]:
    tensors, stored = {(tensor.layer, tensor.role): tensor for tensor in wanted}, []
    for tensor in tensors.values():
        rest, fused_names = _FUSED.get(tensor.role, ("", []))
        for fused in fused_names:
            second = tensors[tensor.layer, rest]
            source.inventory.unfuse(
                source.prefix(tensor) + fused,
                (_name(source, tensor), tensor),
                (_name(source, second), second),
            )
        stored.append(_take(source, tensor, spec))
    source.inventory.require_empty()
    return stored


def match_folder(folder: Path) -> tuple[ModelSpec, list[Stored]]:
    source = FolderDescription(folder)
    files = [folder / name for name in weight_files(folder)]
    source.attach(Inventory(folder, read_tensors(files, _is_text_weight)))
    spec = build_spec(source)
    trunk = _Module(source.inventory, source.family, source.root)
    return spec, _take_all(trunk, model_tensors(spec), spec)


def _is_mtp_weight(name: str) -> bool:
    """Only the first block drafts, and the trunk's embedding and head serve it."""
    if name.startswith(f"{MTP_ROOT}layers."):
        return name.startswith(f"{MTP_ROOT}layers.0.")
    return name.startswith(MTP_ROOT) and name.split(".")[1] not in ("embed_tokens", "lm_head")


def match_safetensors_mtp(path: Path, files: Sequence[Path], spec: ModelSpec) -> list[Stored]:
    """Return the MTP block in `path`'s files for a model of this shape, or nothing."""
    if not (tensors := read_tensors(files, _is_mtp_weight)):
        return []
    family = find_family(path, "model_type", spec.family)
    block = _Module(Inventory(path, tensors), family, MTP_ROOT, spec.layers)
    return _take_all(block, mtp_tensors(spec), spec)
