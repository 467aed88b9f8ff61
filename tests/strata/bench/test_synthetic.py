import hashlib
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from stages.errors import ModelError
from stages.weights.checkpoint import open_checkpoint
from stages.weights.gguf_file import read_gguf
from stages.weights.mtp import open_mtp
from strata.bench.synthetic import PRESETS, write_gguf
from strata.bench.synthetic.blocks import random_blocks
from strata.bench.synthetic.tensors import list_tensors
from tests.support.weights import decode

TINY = PRESETS["qwen3.6-35b-a3b"].tiny()


def digest(path):
    return hashlib.sha256(path.read_bytes()).digest()


@pytest.mark.parametrize("name", ["qwen3.6-35b-a3b", "qwen3.6-35b-a3b-plain", "qwen3.8-flash-next"])
def test_files_open_with_weights_of_a_sane_size(tmp_path, name):
    write_gguf(tmp_path / "m.gguf", PRESETS[name].tiny(), threads=2)
    checkpoint = open_checkpoint(tmp_path / "m.gguf")
    for matrix in ("blk.0.attn_qkv", "blk.3.attn_q", "blk.7.ffn_up_exps", "output"):
        deviation = decode(checkpoint.matrix(matrix)).std()
        assert deviation == pytest.approx(checkpoint.spec.width**-0.5, rel=0.1)
    assert np.all(checkpoint.vector("blk.0.ssm_a") < 0)
    deviation = decode(open_mtp(checkpoint).matrix("blk.8.nextn.hidden_proj")).std()
    assert deviation == pytest.approx((2 * checkpoint.spec.width) ** -0.5, rel=0.1)


def test_full_size_matches_the_published_file():
    tensors = list_tensors(replace(PRESETS["qwen3.6-35b-a3b"], mtp=False))
    header_bytes = 22_134_528_992 - sum(tensor.nbytes for tensor in tensors)
    assert len(tensors) == 733 and 10e6 < header_bytes < 12e6
    assert len(list_tensors(PRESETS["qwen3.6-35b-a3b"])) == 753
    block = list_tensors(PRESETS["qwen3.8-flash-next"])[1224:]
    header_bytes = 2_786_568_256 - sum(tensor.nbytes for tensor in block)
    assert len(block) == 32 and 10e6 < header_bytes < 12e6


@pytest.mark.parametrize(
    ("name", "published_bytes", "tolerance"),  # without the n-gram table
    [
        ("qwen3.6-35b-a3b-ud-q4_k_xl", 22_360_456_160, 1e-5),
        ("qwen3.6-35b-a3b-ud-iq4_xs", 17_730_509_792, 1e-5),
        ("qwen3.8-flash-next", 54_817_524_224, 1e-5),
        ("qwen3.8-flash-next-ud-q4_k_xl", 82_534_516_346, 1e-5),
        ("qwen3.8-flash-next-ud-iq4_xs", 64_872_221_306, 0.003),
        ("qwen3.8-flash-next-q2_0", 37_623_740_192, 0.003),
        ("qwen3.8-flash-next-iq2_xs", 39_225_954_592, 0.003),
    ],
)
def test_each_mix_has_the_published_size(name, published_bytes, tolerance):
    tensors = list_tensors(replace(PRESETS[name], mtp=False))
    size = sum(tensor.nbytes for tensor in tensors if "per_layer_token_embd" not in tensor.name)
    assert size + 11e6 == pytest.approx(published_bytes, rel=tolerance)  # with the header


def test_random_blocks_of_every_format_in_use_are_centred():
    presets = [preset.tiny() for preset in PRESETS.values()]
    names = {tensor.format_name for preset in presets for tensor in list_tensors(preset)}
    for name in names - {"Q2_0"}:  # which the gguf package lacks
        blocks = random_blocks(name, 4096, 0.02, np.random.default_rng(0))
        weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
        assert (weights.mean(), weights.std()) == pytest.approx((0, 0.02), abs=0.001), name


def test_the_mtp_block_leaves_the_trunk_as_it_is(tmp_path):
    write_gguf(tmp_path / "with.gguf", TINY, threads=2)
    write_gguf(tmp_path / "without.gguf", replace(TINY, mtp=False), threads=2)
    whole, trunk = read_gguf(tmp_path / "with.gguf"), read_gguf(tmp_path / "without.gguf")
    for name, tensor in trunk.tensors.items():
        assert np.array_equal(tensor.data, whole.tensors[name].data)
    assert open_checkpoint(whole.path).spec == open_checkpoint(trunk.path).spec
    assert open_mtp(open_checkpoint(trunk.path)) is None


def test_bytes_follow_the_seed_and_not_the_threads(tmp_path):
    path, digests = tmp_path / "m.gguf", []
    for seed, threads in [(1, 1), (1, 3), (2, 3)]:
        write_gguf(path, TINY, seed=seed, threads=threads)
        digests.append(digest(path))
    assert digests[0] == digests[1] != digests[2]
    assert list(tmp_path.iterdir()) == [path]


def test_same_bytes_as_the_tool_behind_the_baselines(shared, tmp_path):
    name, ours, theirs = "qwen3.8-flash-next", tmp_path / "a.gguf", tmp_path / "b.gguf"
    tool = [sys.executable, shared / "tools/synthetic_gguf.py", name, theirs, "--tiny"]
    subprocess.run([*tool, "--seed", "5", "--router-skew", "0.35"], check=True)
    write_gguf(ours, replace(PRESETS[name].tiny(), mtp=False), seed=5, router_skew=0.35, threads=2)
    assert digest(ours) == digest(theirs)


def test_what_cannot_be_written(tmp_path, monkeypatch):
    for path in (tmp_path, tmp_path / "absent/m.gguf"):
        with pytest.raises(ModelError, match="cannot be written"):
            write_gguf(path, TINY)
    with pytest.raises(ModelError, match="router skew"):
        write_gguf(tmp_path / "m.gguf", TINY, router_skew=float("nan"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    with pytest.raises(ModelError, match=r"needs 22\.7 GB, and 1\.0 GB are free"):
        write_gguf(tmp_path / "m.gguf", PRESETS["qwen3.6-35b-a3b"])
    assert not list(tmp_path.iterdir())
