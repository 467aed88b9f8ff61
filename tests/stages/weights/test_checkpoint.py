"""Whatever is done to a header, the model opens and can be read, or one clear line says why not."""

import json
import os
import random
import subprocess
import sys

import pytest

from stages.errors import ModelError
from stages.weights.checkpoint import open_checkpoint
from stages.weights.layout import model_tensors
from strata.bench.synthetic import PRESETS, write_gguf
from tests.support.models import FAMILIES, write_as_gguf

ROUNDS = int(os.environ.get("MUTATION_ROUNDS", 200))
ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 10**30, 1e-300, 0.5, "x\n", [], [0], [[1]], {}]


def is_refused(path):
    try:
        checkpoint = open_checkpoint(path)
    except ModelError as error:
        assert str(path.parent) in str(error) and "\n" not in str(error) and len(str(error)) < 600
        return True
    for tensor in model_tensors(checkpoint.spec):
        if tensor.kind != "table":
            read = checkpoint.matrix if tensor.kind == "matrix" else checkpoint.vector
            assert read(tensor.name).shape == tensor.shape
    assert None not in checkpoint.metadata.values()
    return False


def refusals_of_changed_bytes(model, file, header_bytes, alphabet):
    rng, refused = random.Random(0), 0
    with file.open("r+b", buffering=0) as stream:
        original = stream.read(header_bytes)
        for _ in range(ROUNDS):
            for _ in range(rng.randint(1, 2)):
                stream.seek(rng.randrange(header_bytes))
                stream.write(bytes([rng.choice(alphabet)]))
            refused += is_refused(model)
            stream.seek(0)
            stream.write(original)
    return refused


@pytest.mark.parametrize("family", ["granitemoe", "qwen4_exp"])
def test_changed_gguf_headers(saved, tmp_path, family):
    path = tmp_path / "m.gguf"
    if family == "qwen4_exp":
        write_gguf(path, PRESETS["qwen3.8-flash-next"].tiny(), threads=2)
    else:
        write_as_gguf(saved(family), path, "Q8_0")
    header_bytes = path.read_bytes().index(b"blk.1.")
    alphabet = [*range(14), 30, 42, 127, 128, 255]
    assert refusals_of_changed_bytes(path, path, header_bytes, alphabet) > ROUNDS / 4


def test_every_cut_of_a_gguf_header(saved, tmp_path):
    path = write_as_gguf(saved("llama"), tmp_path / "m.gguf")
    for length in range(12_000, 3, -37):
        os.truncate(path, length)
        with pytest.raises(ModelError, match="cut short"):
            open_checkpoint(path)


def test_changed_safetensors_headers(copied):
    file = copied("granitemoe") / "model.safetensors"
    header_bytes = 8 + int.from_bytes(file.read_bytes()[:8], "little")
    alphabet = b'0123456789-",[]{}\\ \0\xff'
    assert refusals_of_changed_bytes(file.parent, file, header_bytes, alphabet) > ROUNDS / 4


@pytest.mark.parametrize("family", FAMILIES)
def test_changed_configs(copied, family):
    path, rng, refused = copied(family) / "config.json", random.Random(0), 0
    text = path.read_text()
    for _ in range(ROUNDS):
        config = json.loads(text)
        section = rng.choice([config] * 5 + [config["rope_parameters"]])
        section[rng.choice(list(section))] = rng.choice(ODD_VALUES)
        path.write_text(json.dumps(config))
        refused += is_refused(path.parent)
    assert refused > ROUNDS / 4


def test_opening_imports_nothing_heavy(saved):
    code = (
        "import sys, strata.hub, stages.weights.checkpoint as c;"
        "c.open_checkpoint(strata.hub.find_local_model(sys.argv[1]));"
        "assert not {'torch', 'numba', 'gguf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, saved("qwen4_exp")], check=True)
