"""Each fused operation against its reference twin, inside whole models."""

from dataclasses import replace

import numpy as np
import pytest

from strata.bench.synthetic import PRESETS, write_gguf
from tests.support.models import write_random_checkpoint
from tests.support.pipeline import Pipeline
from tests.support.twins import Twins

TOLERANCE = 0.004  # relative to a row's norm
# Rounding may flip a close choice of an expert or a block, which changes that row outright.
MAY_FLIP = ("moe", "attend")


def exercise(pipeline, prompt_rows):
    """Prompts in two slots, steps with guesses, rollbacks, a second guess, then a chunk again."""
    rng, segment = np.random.default_rng(0), pipeline.segment

    def tokens(count):
        return rng.integers(pipeline.spec.vocab, size=count).tolist()

    end = prompt_rows + 19
    pipeline.run(segment(tokens(prompt_rows), outputs=0), segment(tokens(2), slot=1))
    pipeline.run(segment(tokens(19), prompt_rows))
    pipeline.run(segment(tokens(1), 2, slot=1), segment(tokens(4), end, guesses=3))
    pipeline.run(segment(tokens(2), end + 4, settled=end + 1))
    pipeline.run(segment(tokens(2), end + 3, guesses=1, outputs=2))
    pipeline.run(segment(tokens(17), end + 5))
    pipeline.run(segment(tokens(1), end + 22))


def check(twins):
    assert {"project", "add_norm", "attend"} <= set(twins.errors)
    report = {name: (np.median(rows), max(rows)) for name, rows in twins.errors.items()}
    for name, rows in twins.errors.items():
        off = np.array(rows) > TOLERANCE
        assert np.isfinite(rows).all(), report
        assert off.mean() <= (0.02 if name in MAY_FLIP else 0), (name, report)


# As small as shows every path: the interpreter takes a millisecond for a few dozen operations.
SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 32}
FAMILIES = {
    "qwen4_exp": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "hc_count": 2,
        "ple_layer_ids": [1],
        "eos_token_id": 3,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "heads_per_ngram": 1,
    },
    "llama": {"num_hidden_layers": 1, "head_dim": 32, "eos_token_id": 3},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_small_models(gpu_kernels, tmp_path, family, monkeypatch):
    monkeypatch.setattr("stages.kernels.gpu.project.PACKED_ROWS", 17)
    monkeypatch.setattr("stages.runner.warm_up_windows", lambda *_, **__: [])
    folder = write_random_checkpoint(tmp_path, family, **SMALL, **FAMILIES[family])
    twins = Twins(gpu_kernels)
    options = {"slots": 2, "context": 128, "kv_int8": family == "llama"}
    exercise(Pipeline(folder, kernels=twins, exact=False, **options), 70)
    check(twins)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_int8", [False, True])
@pytest.mark.parametrize("preset", ["qwen3.8-flash-next", "qwen3.6-35b-a3b"])
def test_real_shapes(gpu_kernels, tmp_path, preset, kv_int8):
    path = tmp_path / "model.gguf"
    write_gguf(path, replace(PRESETS[preset], layers=4, ngram_rows_per_head=1021), router_skew=0.35)
    twins = Twins(gpu_kernels)
    exercise(
        Pipeline(path, kernels=twins, exact=False, slots=2, context=2560, kv_int8=kv_int8), 2400
    )
    path.unlink()
    check(twins)


SMOLLM2 = {"hidden_size": 960, "num_attention_heads": 15, "num_key_value_heads": 5}
SMOLLM2 |= {"intermediate_size": 2560, "vocab_size": 49152}
GRANITE = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}
GRANITE |= {"intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8}
GRANITE |= {"vocab_size": 49155}


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "shapes"), [("llama", SMOLLM2), ("granitemoe", GRANITE)])
def test_shapes_of_the_small_real_models(gpu_kernels, tmp_path, family, shapes):
    folder = write_random_checkpoint(tmp_path, family, num_hidden_layers=1, **shapes)
    twins = Twins(gpu_kernels)
    exercise(Pipeline(folder, kernels=twins, exact=False, slots=2, context=512), 300)
    check(twins)
