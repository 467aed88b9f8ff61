"""The GGUF metadata of a preset, and the model that it describes."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import gguf

from stages.weights.description import build_spec
from stages.weights.gguf_model import GgufDescription
from stages.weights.inventory import Inventory
from stages.weights.spec import ModelSpec
from strata.bench.synthetic.blocks import labelled_rng
from strata.bench.synthetic.mixes import ATTENTION_INTERVAL
from strata.bench.synthetic.presets import (
    CONV_KERNEL,
    HEAD_DIM,
    HEADS_PER_NGRAM,
    INDEXER_BUDGET,
    INDEXER_DIM,
    INDEXER_HEADS,
    INDEXER_POOL,
    LINEAR_HEAD_DIM,
    NGRAM_HEADS,
    NGRAM_LAYER,
    NGRAM_SIZE,
    STREAMS,
    Preset,
)
from strata.bench.synthetic.tokenizer import add_tokenizer


def add_metadata(writer: gguf.GGUFWriter, p: Preset) -> None:
    integers = {
        "vocab_size": p.vocab,
        "context_length": 262_144,
        "block_count": p.blocks,
        "embedding_length": p.width,
        "full_attention_interval": ATTENTION_INTERVAL,
        "attention.head_count": p.heads,
        "attention.head_count_kv": p.kv_heads,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "rope.dimension_count": HEAD_DIM // 4,
        "expert_count": p.experts,
        "expert_used_count": p.experts_used,
        "expert_feed_forward_length": p.expert_width,
        "expert_shared_feed_forward_length": p.expert_width,
        "ssm.conv_kernel": CONV_KERNEL,
        "ssm.state_size": LINEAR_HEAD_DIM,
        "ssm.group_count": p.linear_key_heads,
        "ssm.time_step_rank": p.linear_value_heads,
        "ssm.inner_size": p.linear_value_heads * LINEAR_HEAD_DIM,
    }
    if p.mtp:
        integers["nextn_predict_layers"] = 1
    arrays = {"rope.dimension_sections": [11, 11, 10, 0]}
    wide_arrays: dict[str, list[int]] = {}
    if p.arch == "qwen4exp":
        integers |= {
            "hyper_connection.count": STREAMS,
            "hyper_connection.low_rank": p.stream_rank,
            "attention.indexer.head_count": INDEXER_HEADS,
            "attention.indexer.key_length": INDEXER_DIM,
            "attention.indexer.top_k": INDEXER_BUDGET,
            "embedding_length_per_layer_input": p.width // NGRAM_HEADS,
            "ple.ngram_size": NGRAM_SIZE,
            "ple.heads_per_ngram": HEADS_PER_NGRAM,
            "ple.conv_kernel": CONV_KERNEL,
            "ple.eos_token_id": min(248_044, p.vocab - 1),
        }
        arrays["ple.layers"] = [NGRAM_LAYER]
        arrays["attention.compress_ratios"] = [
            INDEXER_POOL if p.has_full_attention(block) else 0 for block in range(p.blocks)
        ]
        # The n-gram hash takes odd multipliers that cannot overflow 63 bits on a token id.
        multipliers = labelled_rng(0, "n-gram hash").integers(1 << 40, 1 << 44, NGRAM_SIZE) | 1
        wide_arrays = {
            "ple.layer_multipliers": multipliers.tolist(),
            "ple.head_offsets": [head * p.ngram_rows_per_head for head in range(NGRAM_HEADS)],
            "ple.head_vocab_sizes": [p.ngram_rows_per_head] * NGRAM_HEADS,
        }

    writer.add_name(f"synthetic {p.arch} (random weights)")
    writer.add_file_type(p.file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if p.tokenizer:
        add_tokenizer(writer, p.vocab)
    else:
        writer.add_tokenizer_model("none")
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    for key, value in integers.items():
        writer.add_uint32(f"{p.arch}.{key}", value)
    kinds = gguf.GGUFValueType
    for group, item_kind in ((arrays, kinds.INT32), (wide_arrays, kinds.UINT64)):
        for key, values in group.items():
            writer.add_key_value(f"{p.arch}.{key}", values, kinds.ARRAY, sub_type=item_kind)


def preset_spec(preset: Preset) -> ModelSpec:
    """Return what the loader will make of the preset's metadata."""

    class Unwritten(GgufDescription):
        def vocabulary(self) -> tuple[int, bool]:
            return preset.vocab, False

    writer = gguf.GGUFWriter(None, preset.arch)
    add_metadata(writer, replace(preset, tokenizer=False))
    values = {key: entry.value for key, entry in writer.kv_data[0].items()}
    path = Path(preset.arch)
    return build_spec(Unwritten(path, values, Inventory(path, {})))
