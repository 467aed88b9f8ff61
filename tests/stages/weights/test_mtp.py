import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stages.errors import ModelError
from stages.weights.checkpoint import open_checkpoint
from stages.weights.gguf_file import read_gguf
from stages.weights.mtp import open_mtp
from strata.bench.synthetic import PRESETS, write_gguf
from tests.support.models import mtp_reference, write_random_checkpoint
from tests.support.trained import TRAINED, text_prompts
from tests.support.weights import mtp_values, write_tensors

QWEN = ["qwen4_exp", "qwen3_5_moe", "qwen3_5"]


def refusal(checkpoint, path):
    with pytest.raises(ModelError) as caught:
        open_mtp(checkpoint, path)
    assert str(path) in str(caught.value)
    return str(caught.value)


def saved_block(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    """A Flash-Next GGUF with its MTP block, and that block's tensors as they are stored."""
    path = tmp_path_factory.mktemp("flash") / "m.gguf"
    write_gguf(path, replace(PRESETS["qwen3.8-flash-next"].tiny(), layers=4), threads=2)
    tensors = read_gguf(path).tensors
    return open_checkpoint(path), {n: t for n, t in tensors.items() if n.startswith("blk.4.")}


@pytest.mark.parametrize("family", QWEN)
def test_a_folders_own_block(saved, family):
    checkpoint = open_checkpoint(saved(family))
    block, stored = open_mtp(checkpoint), saved_block(saved(family))
    values = {name.removeprefix("blk.4."): value for name, value in mtp_values(block).items()}
    assert block.spec == checkpoint.spec and block.spec.mixer(4) == "attention"
    assert sum(v.size for v in values.values()) == sum(t.numel() for t in stored.values())
    weights = {name[4:-7]: tensor.float() for name, tensor in stored.items()}
    if family == "qwen4_exp":
        halves, final = (weights["fc_embedding"], weights["fc_hidden"]), "hc_head_norm"
    else:
        halves, final = weights["fc"].chunk(2, dim=1), "head_norm"
    expected = {
        "nextn.embedding_proj": halves[0],
        "nextn.hidden_proj": halves[1],
        "nextn.enorm": 1 + weights["pre_fc_norm_embedding"],
        "nextn.hnorm": 1 + weights["pre_fc_norm_hidden"],
        f"nextn.{final}": 1 + weights.get("norm", weights.get("hyper_connection_mixer.hc_norm")),
        "attn_v": weights["layers.0.self_attn.v_proj"],
    }
    for role, tensor in expected.items():
        np.testing.assert_array_equal(values[role], tensor, role)
    assert block.matrix("blk.4.nextn.hidden_proj").data.flags.c_contiguous

    total = sum(tensor.numel() * (4 if tensor.ndim == 1 else 2) for tensor in stored.values())
    idle = 0 if family == "qwen3_5" else (12 - 3) * 3 * 64 * 128 * 2
    assert (block.layer_bytes(4), block.layer_bytes_per_token(4)) == (total, total - idle)
    np.testing.assert_equal(mtp_values(open_mtp(checkpoint, block.path)), mtp_values(block))


def test_separate_safetensors(saved, tmp_path):
    trunk = open_checkpoint(write_random_checkpoint(tmp_path / "trunk", "qwen3_5", mtp=False))
    assert open_mtp(trunk) is None and "holds no MTP block" in refusal(trunk, trunk.path)
    expected = mtp_values(open_mtp(trunk, saved("qwen3_5")))
    stored, folder = saved_block(saved("qwen3_5")), tmp_path / "mtp"
    folder.mkdir()
    extras = ("lm_head.weight", "mtp.embed_tokens.weight", "mtp.layers.1.input_layernorm.weight")
    save_file(stored | {name: torch.zeros(2) for name in extras}, folder / "a.safetensors")
    for path in (folder, folder / "a.safetensors"):
        np.testing.assert_equal(mtp_values(open_mtp(trunk, path)), expected)

    # Of a checkpoint in shards, only those with the block need be there.
    save_file({"mtp.fc.weight": stored.pop("mtp.fc.weight")}, folder / "b.safetensors")
    save_file(stored, folder / "a.safetensors")
    assert "lacks the tensor mtp.fc.weight" in refusal(trunk, folder / "a.safetensors")
    files = dict.fromkeys(stored, "a.safetensors") | {"mtp.fc.weight": "b.safetensors", "x": "c"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for path in (folder, folder / "b.safetensors"):
        np.testing.assert_equal(mtp_values(open_mtp(trunk, path)), expected)


@pytest.mark.parametrize(
    "names",
    [
        {},
        {part: f"output_hc_{part}" for part in ("norm", "down", "up")},
        {"norm": "blk.4.nextn.shared_head_norm", "down": "output_hc_down", "up": "output_hc_up"},
    ],
)
def test_a_separate_gguf_under_each_publishers_names(flash, tmp_path, names):
    checkpoint, stored = flash[0], dict(flash[1])
    for unused in ("token_embd", "output", "output_hc_norm", "blk.4.nextn.embed_tokens"):
        stored[f"{unused}.weight"] = stored["blk.4.nextn.hnorm.weight"]
    for part, name in names.items():
        stored[f"{name}.weight"] = stored.pop(f"blk.4.nextn.hc_head_{part}.weight")
    path = write_tensors(tmp_path / "b.gguf", "qwen4exp", stored)
    (tmp_path / "a.gguf").write_text("not this one")
    for given in (path, tmp_path):
        block = open_mtp(checkpoint, given)
        assert block.path == path
        np.testing.assert_equal(mtp_values(block), mtp_values(open_mtp(checkpoint)))


def test_ggufs_that_are_refused(flash, tmp_path):
    (checkpoint, stored), fused = flash, "blk.4.nextn.eh_proj.weight"
    causes = {
        "holds no MTP block": {"token_embd.weight": stored[fused]},
        "with 4 layers is blk.4": {n.replace(".4.", ".5."): t for n, t in stored.items()},
        f"lacks the tensor {fused}": {n: t for n, t in stored.items() if n != fused},
        "attn_k.weight has the shape [512, 1024]": stored | {"blk.4.attn_k.weight": stored[fused]},
        "biases are not supported": stored | {"blk.4.attn_k.bias": stored[fused]},
    }
    for number, (cause, tensors) in enumerate(causes.items()):
        path = write_tensors(tmp_path / f"{number}.gguf", "qwen4exp", tensors)
        assert cause in refusal(checkpoint, path)
    path = write_tensors(tmp_path / "other.gguf", "qwen35moe", stored)
    assert "'qwen35moe' model, not of a 'qwen4exp'" in refusal(checkpoint, path)


def test_blocks_that_cannot_be_halved(saved, flash, tmp_path):
    wide = flash[0].matrix("output")  # Q6_K, whose one block a row would span both halves
    fused = replace(wide, shape=(128, 256), data=wide.data[:128, : wide.format.block_bytes])
    path = write_tensors(tmp_path / "m.gguf", "qwen35", {"blk.4.nextn.eh_proj.weight": fused})
    assert "is Q6_K, whose blocks straddle" in refusal(open_checkpoint(saved("qwen3_5")), path)


def test_paths_that_are_refused(saved, tmp_path):
    checkpoint, llama = open_checkpoint(saved("qwen3_5_moe")), open_checkpoint(saved("llama"))
    assert "is missing" in refusal(checkpoint, tmp_path / "absent")
    assert "holds no MTP block" in refusal(checkpoint, tmp_path)
    (tmp_path / "dense.bin").write_bytes(b"converted")
    assert "converted for the C++ engine" in refusal(checkpoint, tmp_path)
    assert "not a GGUF file" in refusal(checkpoint, tmp_path / "dense.bin")
    assert "lacks the tensor mtp.layers.0.mlp.gate.weight" in refusal(checkpoint, saved("qwen3_5"))
    assert open_mtp(llama) is None
    assert "llama models have no MTP block" in refusal(llama, saved("qwen3_5"))


@pytest.mark.parametrize(
    ("model", "file", "tolerance"),
    [
        ("tiny-qwen3.6", "tiny-qwen3.6-BF16.gguf", 1e-6),
        ("tiny-qwen3.6", "tiny-qwen3.6-mixed-00003-of-00003.gguf", 0.2),
        ("tiny-flash-next", "mtp-tiny-flash-next-BF16.gguf", 1e-6),
        ("tiny-flash-next", "mtp-tiny-flash-next-Q8_0.gguf", 0.02),
        ("tiny-flash-next", "tiny-flash-next-fused-Q8_0.gguf", 0.02),
    ],
)
def test_llama_cpps_conversions_match_their_source(shared, model, file, tolerance):
    folder = shared / "test-models" / model
    source = open_checkpoint(folder / "hf")
    expected = mtp_values(open_mtp(source))
    for name, values in mtp_values(open_mtp(source, folder / "gguf" / file)).items():
        assert np.linalg.norm(values - expected[name]) < tolerance * np.linalg.norm(values), name


@pytest.mark.parametrize("model", TRAINED)
def test_the_oracle_gives_the_recorded_drafts(shared, model):
    prompt = min(text_prompts(shared, model), key=lambda prompt: len(prompt["ids"]))
    logits = mtp_reference(shared / "test-models" / model / "hf")
    rows = logits(prompt["ids"] + prompt["tokens"][:8])[-8:].log_softmax(-1).max(-1)
    assert rows.indices.tolist() == prompt["mtp_drafts"][:8]
    np.testing.assert_allclose(rows.values, prompt["mtp_logprobs"][:8], atol=1e-4)
