import codecs
import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stages.weights.checkpoint import open_checkpoint
from tests.support.models import FAMILIES, load_reference, random_model, write_random_checkpoint
from tests.support.weights import all_values, assert_same_model, decode, refusal


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def edit_tensors(folder, changes):
    """Add or replace tensors; None removes one."""
    path = folder / "model.safetensors"
    tensors = {name: t.clone() for name, t in (load_file(path) | changes).items() if t is not None}
    path.unlink()
    save_file(tensors, path)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_every_parameter_is_there_once(saved, family):
    checkpoint = open_checkpoint(saved(family))
    count = sum(values.size for values in all_values(checkpoint).values())
    assert count == sum(weight.numel() for weight in random_model(family).parameters())
    assert (checkpoint.spec.family, checkpoint.is_gguf, checkpoint.metadata) == (family, False, {})
    assert checkpoint.spec.tied_head == (family in ("qwen3_5", "granitemoe"))


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5_moe", "granitemoe"])
def test_experts_in_every_layout(saved, copied, family):
    model, checkpoint = random_model(family), open_checkpoint(saved(family))
    layer = model.model.layers[1]
    experts = (layer.block_sparse_moe if family == "granitemoe" else layer.mlp).experts
    expected = (*experts.gate_up_proj.detach().chunk(2, dim=1), experts.down_proj.detach())
    for name, values in zip(("gate", "up", "down"), expected, strict=True):
        np.testing.assert_array_equal(decode(checkpoint.matrix(f"blk.1.ffn_{name}_exps")), values)

    folder = copied(family)
    model.save_pretrained(folder, save_original_format=False)  # stacked, in float32
    assert_same_model(checkpoint, open_checkpoint(folder))
    gate = open_checkpoint(folder).matrix("blk.1.ffn_gate_exps").data
    assert gate[0].flags.c_contiguous and not gate.flags.writeable


def test_vectors_are_ready_to_multiply_by(saved):
    checkpoint, layer = open_checkpoint(saved("qwen3_5")), random_model("qwen3_5").model.layers[0]
    delta = layer.linear_attn
    expected = {
        "attn_norm": 1 + layer.input_layernorm.weight,
        "ffn_norm": 1 + layer.post_attention_layernorm.weight,
        "ssm_norm": delta.norm.weight,
        "ssm_a": -delta.A_log.exp(),
        "ssm_dt": delta.dt_bias,
        "ssm_conv1d": delta.conv1d.weight[:, 0],
    }
    for role, values in expected.items():
        vector = checkpoint.vector(f"blk.0.{role}")
        assert vector.dtype == np.float32 and vector.flags.writeable
        np.testing.assert_allclose(vector, values.detach(), rtol=1e-6)
    plain = random_model("llama").model.norm.weight.detach()
    np.testing.assert_array_equal(open_checkpoint(saved("llama")).vector("output_norm"), plain)


def test_granite_multipliers(saved):
    spec = open_checkpoint(saved("granitemoe")).spec
    scales = spec.attention.scale, spec.embedding_scale, spec.residual_scale, spec.logit_scale
    assert scales == (0.25, 0.4, 0.7, 1 / 0.8)


@pytest.mark.parametrize("sections", [[3, 3, 2], [6, 1, 1], [11, 11, 10]])
def test_rotary_axes_match_transformers(tmp_path, sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    write_random_checkpoint(tmp_path, "qwen3_5", rope_parameters=rope | {"mrope_section": sections})
    attention, position = open_checkpoint(tmp_path).spec.attention, torch.tensor([5, 40, 300])
    _, sines = load_reference(tmp_path).model.rotary_emb(torch.zeros(1), position.view(3, 1, 1))
    angles = position[list(attention.frequency_axes)] * torch.tensor(attention.frequencies)
    torch.testing.assert_close(angles.sin().repeat(2), sines[0, 0])


def test_older_rope_keys(copied):
    old = {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4.0}}
    folder = edit_config(copied("llama"), rope_parameters=None, **old)
    expected = load_reference(folder).model.rotary_emb.inv_freq
    np.testing.assert_allclose(open_checkpoint(folder).spec.attention.frequencies, expected, 3e-7)


def test_byte_counts(saved):
    checkpoint = open_checkpoint(saved("granitemoe"))
    expert, dense = 2 * 3 * 64 * 128, 2 * 128 * (128 + 64 + 64 + 128 + 8) + 4 * 2 * 128
    assert checkpoint.layer_bytes(2) == dense + 8 * expert
    assert checkpoint.layer_bytes_per_token(2) == dense + 3 * expert
    assert checkpoint.embedding_bytes == 2 * 288 * 128 == checkpoint.head_bytes - 4 * 128


def test_a_file_names_its_folder(copied):
    folder = copied("llama")
    config = folder / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes().replace(b"\n", b"\r\n"))
    assert open_checkpoint(config).path == folder
    assert open_checkpoint(folder / "model.safetensors").path == folder


def test_shards_follow_the_index(saved, tmp_path):
    random_model("llama").save_pretrained(tmp_path, max_shard_size="600KB")
    (tmp_path / "consolidated.safetensors").write_text("not in the index")
    assert_same_model(open_checkpoint(saved("llama")), open_checkpoint(tmp_path))
    shard = sorted(tmp_path.glob("model-*"))[1]
    os.truncate(shard, shard.stat().st_size - 1)
    assert f"{shard} is cut short" in refusal(tmp_path)
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{shard} is a Git LFS pointer" in refusal(tmp_path)
    shard.unlink()
    assert f"{shard} is missing" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        *[
            ("llama", {"quantization_config": {"quant_method": method}}, method.upper())
            for method in ("fp8", "gptq", "awq")
        ],
        ("llama", {"model_type": "gemma3"}, "'gemma3'; Strata runs qwen4_exp"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"sliding_window": 4096}, "sliding_window"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "yarn"),
        ("llama", {"hidden_size": "128"}, "hidden_size is not valid"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers is not valid"),
        ("llama", {"num_hidden_layers": 3}, "model.layers.3."),
        ("llama", {"num_key_value_heads": 3}, "not a multiple"),
        ("llama", {"intermediate_size": 64}, "gate_proj.weight has the shape [96, 128]"),
        ("qwen3_5", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ("qwen4_exp", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen4_exp", {"ple_layer_ids": [1, 3]}, "ple_layer_ids"),
        ("granitemoe", {"num_experts_per_tok": 9}, "9 of 8 experts"),
    ],
)
def test_configs_that_are_refused(copied, family, changes, cause):
    assert cause in refusal(edit_config(copied(family), **changes))


@pytest.mark.parametrize(
    ("family", "ending", "value", "cause"),
    [
        ("llama", "2.mlp.up_proj.weight", None, "lacks the tensor {}"),
        ("llama", "2.mlp.up_proj.weight", torch.zeros(96, 128, dtype=torch.int64), "{} is I64"),
        ("llama", "2.mlp.up_proj.weight", torch.zeros(96, 128).to(torch.float8_e4m3fn), "F8_E4M3"),
        ("granitemoe", "1.block_sparse_moe.input_linear.weight", None, "lacks the tensor {}"),
        ("qwen3_5_moe", "1.mlp.experts.7.up_proj.weight", None, "lacks the tensor {}"),
        ("qwen3_5_moe", "1.mlp.experts.7.up_proj.weight", torch.zeros(64, 128), "different types"),
        ("qwen4_exp", "shard_5.weight", None, "the n-gram table has"),
        ("qwen4_exp", "ngram_heads_vocab_sizes", torch.zeros(4, dtype=torch.int64), "n-gram hash"),
    ],
)
def test_tensors_that_are_refused(copied, family, ending, value, cause):
    folder = copied(family)
    (name,) = (name for name in load_file(folder / "model.safetensors") if name.endswith(ending))
    assert cause.format(name) in refusal(edit_tensors(folder, {name: value}))


def test_only_known_extras_are_ignored(copied):
    extras = ("mtp.fc.weight", "model.visual.x", "model.layers.0.self_attn.rotary_emb.inv_freq")
    folder = edit_tensors(copied("llama"), {name: torch.zeros(2).byte() for name in extras})
    assert open_checkpoint(folder).spec.layers == 4
    edit_tensors(folder, {"model.layers.0.self_attn.q_proj.bias": torch.zeros(128)})
    assert "q_proj.bias': biases are not supported" in refusal(folder)


def test_paths_that_hold_no_model(tmp_path):
    assert "absent is missing" in refusal(tmp_path / "absent")
    assert "config.json is missing" in refusal(tmp_path)
    (tmp_path / "a.gguf").touch()
    assert f"name its file: {tmp_path / 'a.gguf'}" in refusal(tmp_path)
    assert "a.gguf is empty" in refusal(tmp_path / "a.gguf")
    (tmp_path / "notes.txt").write_text("hello")
    assert "not a GGUF file" in refusal(tmp_path / "notes.txt")
