"""The kernels compile for an RTX 3090 (sm_86) and fit its shared memory, with no GPU at hand."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from stages.weights.formats import FORMATS
from strata.bench.synthetic import PRESETS, write_gguf

SHARED_MEMORY_BYTES = 99 * 1024
COMMON = {"project._project", "delta_step._step", "delta_chunk._scan", "experts_many._gate_up"}


def compile_for_sm86(*model):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DISABLE_LINE_INFO"] = "1"
    command = [sys.executable, "-m", "tests.support.compiling", "86", *model]
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[4], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert not [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY_BYTES]
    return [kernel["name"].removeprefix("stages.kernels.gpu.") for kernel in kernels]


def test_every_formats_decoder():
    quantized = sum(not layout.is_float for layout in FORMATS.values())
    # Dense floats are all placed as float16.
    assert compile_for_sm86().count("placing._widen") == quantized + 1


@pytest.mark.parametrize(
    ("name", "memory", "own"),
    [
        (
            "qwen3.8-flash-next",
            "tight",
            {"indexer._score", "residual._blend_many", "fetching._fetch", "mailbox._post"},
        ),
        ("qwen3.6-35b-a3b", "roomy", {"attention._attend_tiles"}),
    ],
)
def test_a_model_of_real_widths(tmp_path, name, memory, own):
    # One mix of formats, and fewer layers, experts and tokens: none changes a kernel's tiles.
    preset = PRESETS[name]
    mix = {role: formats[:1] for role, formats in preset.mix.items()}
    small = replace(preset, mix=mix, layers=4, experts=16, vocab=1024, ngram_rows_per_head=101)
    write_gguf(tmp_path / "model.gguf", small)
    assert set(compile_for_sm86(tmp_path / "model.gguf", memory)) >= COMMON | own
