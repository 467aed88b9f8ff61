import dataclasses
import os
import struct

import gguf
import numpy as np
import pytest
from msgspec.structs import replace

from stages.weights.checkpoint import open_checkpoint
from stages.weights.formats import FORMATS
from strata.bench.synthetic import PRESETS, write_gguf
from tests.support.models import load_reference, write_as_gguf, write_random_checkpoint
from tests.support.weights import all_values, assert_same_model, refusal


@pytest.fixture
def shards(saved, tmp_path):
    write_as_gguf(saved("llama"), tmp_path / "m.gguf", shard_tensors=20)
    return [tmp_path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_same_model_as_the_folder(saved, tmp_path, family):
    path = write_as_gguf(saved(family), tmp_path / "m.gguf", "BF16")
    assert_same_model(open_checkpoint(saved(family)), open_checkpoint(path))


def test_quantized_llama_as_transformers_reads_it(saved, tmp_path):
    from transformers import AutoModelForCausalLM

    values = all_values(open_checkpoint(write_as_gguf(saved("llama"), tmp_path / "m.gguf", "Q4_0")))
    layer = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf").model.layers[2]
    for x in "qkv":
        expected = getattr(layer.self_attn, f"{x}_proj").weight.detach().float()
        np.testing.assert_allclose(values[f"blk.2.attn_{x}"], expected, atol=2e-3)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 256,
        },
    ],
)
def test_scaled_frequencies_match_transformers(tmp_path, scaling):
    write_random_checkpoint(tmp_path, "llama", rope_parameters=scaling | {"rope_theta": 5e3})
    expected = load_reference(tmp_path).model.rotary_emb.inv_freq
    for path in (tmp_path, write_as_gguf(tmp_path, tmp_path / "m.gguf")):
        np.testing.assert_allclose(open_checkpoint(path).spec.attention.frequencies, expected, 1e-6)


def test_metadata_as_the_gguf_package_reads_it(saved, tmp_path):
    path = write_as_gguf(saved("llama"), tmp_path / "m.gguf")
    fields = gguf.GGUFReader(path).fields
    expected = {key: field.contents() for key, field in fields.items() if key[:5] != "GGUF."}
    assert dict(open_checkpoint(path).metadata) == expected


def test_fused_experts_and_other_alignments(saved, tmp_path):
    def edit(writer):
        writer.add_custom_alignment(4096)
        gate, up = (writer.tensors[0].pop(f"blk.1.ffn_{x}_exps.weight") for x in ("gate", "up"))
        fused = np.concatenate([gate.tensor, up.tensor], axis=1)
        writer.add_tensor("blk.1.ffn_gate_up_exps.weight", fused)

    path = write_as_gguf(saved("granitemoe"), tmp_path / "m.gguf", edit=edit)
    assert_same_model(open_checkpoint(saved("granitemoe")), open_checkpoint(path))


def test_any_shard_opens_the_whole_model(saved, shards):
    assert not gguf.GGUFReader(shards[0]).tensors
    header_end = shards[0].read_bytes().rindex(b"split.tensors.count") + 19 + 4 + 4
    os.truncate(shards[0], header_end)  # without padding, as some are published
    for shard in shards:
        checkpoint = open_checkpoint(shard)
        assert checkpoint.path == shards[0] and checkpoint.is_gguf
        assert_same_model(open_checkpoint(saved("llama")), checkpoint)


def test_a_bad_shard_is_named(shards):
    first, second, third = shards
    os.truncate(third, third.stat().st_size - 1)
    assert f"{third} is cut short" in refusal(first)
    third.write_bytes(second.read_bytes())
    assert f"{third} is not shard 3 of 3" in refusal(first)
    third.unlink()
    assert f"{third} is missing" in refusal(second)
    assert "one of 3 shards" in refusal(first.rename(first.with_name("renamed.gguf")))


def test_shards_of_different_uploads(saved, shards):
    other = shards[0].with_name("other.gguf")
    write_as_gguf(saved("llama"), other, shard_tensors=25)
    other.with_name("other-00003-of-00003.gguf").replace(shards[2])
    assert "different uploads" in refusal(shards[0])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda w: w.add_rope_scaling_type(gguf.RopeScalingType.YARN), "'yarn' is not supported"),
        (lambda w: w.add_sliding_window(512), "llama.attention.sliding_window = 512"),
        (lambda w: w.add_expert_count(8), "llama.expert_count = 8"),
        (lambda w: w.add_rope_dimension_count(16), "llama.rope.dimension_count = 16"),
        (lambda w: w.add_string("general.architecture", "gemma3"), "architecture 'gemma3'"),
        (lambda w: w.add_string("general.architecture", "clip"), "mmproj"),
        (lambda w: w.add_block_count(5), "lacks the tensor blk.4.attn_norm.weight"),
        (lambda w: w.add_head_count_kv([2, 2, 4, 2]), "head_count_kv is not valid"),
        (lambda w: w.add_tensor("blk.0.attn_q.bias", np.zeros(128, "f")), "biases"),
        (lambda w: w.add_tensor("x", np.zeros(4, "f8")), "stores 'x' as F64"),
    ],
)
def test_files_that_are_refused(saved, tmp_path, edit, cause):
    assert cause in refusal(write_as_gguf(saved("llama"), tmp_path / "m.gguf", edit=edit))


def test_another_block_under_type_42(tmp_path, monkeypatch):
    ours = FORMATS["Q2_0"]
    fields = ours.fields[0], dataclasses.replace(ours.fields[1], nbytes=32)
    with monkeypatch.context() as fork:
        fork.setitem(FORMATS, "Q2_0", dataclasses.replace(ours, block_weights=128, fields=fields))
        write_gguf(tmp_path / "m.gguf", PRESETS["qwen3.8-flash-next"].tiny(), threads=2)
    assert "type 42 for a block of 128" in refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<QQ", 1 << 40, 0),
        struct.pack("<QQ", 0, 1 << 25),
        struct.pack("<QQQ", 0, 1, 1 << 29),
        struct.pack("<QQQsIIQ", 0, 1, 1, b"k", 9, 8, 1 << 26),
    ],
    ids=["tensors", "keys", "string", "array"],
)
def test_absurd_counts_that_the_file_has_room_for(tmp_path, header):
    path = tmp_path / "m.gguf"
    path.write_bytes(b"GGUF\3\0\0\0" + header)
    os.truncate(path, 1 << 30)
    assert "claims" in refusal(path)


def in_gguf_head_order(role, values, delta):
    """Move the value heads of a folder's tensor to where llama.cpp's converter puts them."""
    if role == "ssm_out":
        return in_gguf_head_order("attn_gate", values.T, delta).T
    if role not in ("attn_qkv", "attn_gate") and (role[:4] != "ssm_" or role == "ssm_norm"):
        return values
    keys = 2 * delta.key_heads * delta.key_dim if role in ("attn_qkv", "ssm_conv1d") else 0
    heads = values[keys:].reshape(delta.key_heads, delta.value_heads // delta.key_heads, -1)
    return np.concatenate([values[:keys], heads.swapaxes(0, 1).reshape(values[keys:].shape)])


@pytest.mark.parametrize(
    ("model", "kind", "tolerance"),
    [
        ("tiny-flash-next", "BF16", 1e-6),
        ("tiny-flash-next", "fused-Q8_0", 0.01),
        ("tiny-qwen3.6", "BF16", 1e-6),
    ],
)
def test_llama_cpp_conversions_match_their_source(shared, model, kind, tolerance):
    root = shared / "test-models" / model
    folder, file = open_checkpoint(root / "hf"), open_checkpoint(root / f"gguf/{model}-{kind}.gguf")
    delta = folder.spec.delta
    assert not delta.tiled_heads
    assert file.spec == replace(folder.spec, delta=replace(delta, tiled_heads=True))
    assert open_checkpoint(root / f"gguf/{model}-mixed-00002-of-00003.gguf").spec == file.spec
    converted = all_values(file)
    for name, values in all_values(folder).items():
        expected = in_gguf_head_order(name.split(".")[-1], values, delta)
        assert np.abs(converted[name] - expected).max() <= tolerance * np.abs(values).max(), name
    assert not file.matrix("blk.0.attn_gate").data.flags.writeable  # a view, fused or not


def test_side_files_are_not_models(shared):
    folder = shared / "test-models/tiny-flash-next/gguf"
    assert "vision projector" in refusal(folder / "mmproj-BF16.gguf")
    assert "only an MTP draft block" in refusal(folder / "mtp-tiny-flash-next-Q8_0.gguf")
