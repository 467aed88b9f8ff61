import codecs
import json
import random
from contextlib import suppress

import pytest

from stages.errors import ModelError
from stages.weights.checkpoint import open_checkpoint
from stages.weights.vision import open_vision
from tests.support.vision import (
    IMAGE_TOKEN,
    gguf_with_image_token,
    random_tower,
    with_tower,
    write_mmproj,
)


@pytest.fixture(scope="module")
def tower():
    return random_tower(out_hidden_size=512, depth=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_checkpoint(gguf_with_image_token(tmp_path_factory.mktemp("model") / "m.gguf"))


@pytest.fixture
def folder(random_checkpoint, tmp_path):
    return with_tower(random_checkpoint("qwen3_5_moe"), tmp_path, random_tower())


def refusal(checkpoint, path=None):
    with pytest.raises(ModelError) as caught:
        open_vision(checkpoint, path)
    return str(caught.value)


def test_models_without_a_tower(random_checkpoint, model, tmp_path):
    llama, qwen = (open_checkpoint(random_checkpoint(name)) for name in ("llama", "qwen3_5_moe"))
    assert open_vision(llama) is open_vision(qwen) is open_vision(model) is None
    assert "llama models take no images" in refusal(llama, tmp_path)
    assert "holds no vision tower" in refusal(qwen, qwen.path)


@pytest.mark.parametrize(
    ("name", "values", "bounds"),
    [
        (
            "preprocessor_config.json",
            {"size": {"shortest_edge": 70, "longest_edge": 900}},
            (70, 900),
        ),
        ("preprocessor_config.json", {"min_pixels": 10**9, "max_pixels": 10**9}, (65536, 131072)),
        ("processor_config.json", {"image_processor": {"min_pixels": 80}}, (80, 131072)),
    ],
)
def test_pixel_bounds_follow_the_processor_up_to_the_cap(name, values, bounds, folder):
    (folder / "preprocessor_config.json").unlink()
    (folder / name).write_bytes(codecs.BOM_UTF8 + json.dumps(values).encode())
    spec = open_vision(open_checkpoint(folder)).spec
    assert (spec.min_pixels, spec.max_pixels, spec.token) == (*bounds, IMAGE_TOKEN)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes"),
        ({"hidden_act": "silu"}, "hidden_act"),
        ({"depth": 3}, "lacks the tensor model.visual.blocks.2"),
        ({"depth": 1}, "with its tensor 'model.visual.blocks.1"),
        ({"num_heads": 16}, "not a multiple of 8"),
        ({"intermediate_size": 8}, "linear_fc1.weight has the shape [96, 64]"),
        ({"image_token_id": 9999}, "not in its vocabulary"),
        ({"image_token_id": None}, "image_token_id"),
    ],
)
def test_a_config_that_does_not_fit(change, cause, folder):
    config = json.loads((folder / "config.json").read_text())
    (config if "image_token_id" in change else config["vision_config"]).update(change)
    (folder / "config.json").write_text(json.dumps(config))
    assert cause in refusal(open_checkpoint(folder))


def test_the_best_mmproj_near_a_gguf_is_found(tower, tmp_path):
    checkpoint = open_checkpoint(gguf_with_image_token(tmp_path / "Q4_K/m-Q4_K.gguf"))
    write_mmproj(tmp_path / "Q4_K/mmproj-a-BF16.gguf", random_tower())
    assert "output is 128 wide, and m-Q4_K.gguf needs 512" in refusal(checkpoint)
    for name in ("mmproj-BF16.gguf", "Q4_K/m.mmproj-Q8_0.gguf", "Q4_K/mmproj-f16.gguf"):
        write_mmproj(tmp_path / name, tower)
        assert open_vision(checkpoint).path == tmp_path / name
    own = write_mmproj(tmp_path / "mmproj-z.gguf", tower, name=checkpoint.metadata["general.name"])
    vision = open_vision(checkpoint)
    assert (vision.path, vision.spec.token) == (own, IMAGE_TOKEN)
    elsewhere = open_checkpoint(gguf_with_image_token(tmp_path / "other/m.gguf"))
    assert open_vision(elsewhere) is None


def test_files_that_are_no_tower_for_the_model(model, tower, tmp_path):
    path = tmp_path / "mmproj.gguf"
    assert "is missing" in refusal(model, path)
    assert "is not a vision tower" in refusal(model, model.path)
    assert "'gemma3', not Qwen's" in refusal(model, write_mmproj(path, tower, projector="gemma3"))
    assert "the tensor mm.2.bias" in refusal(model, write_mmproj(path, tower, drop="mm.2.bias"))
    unaware = open_checkpoint(gguf_with_image_token(tmp_path / "m.gguf", "other"))
    assert "no token <|image_pad|>" in refusal(unaware, write_mmproj(path, tower))
    path.write_bytes(path.read_bytes()[:-100])
    assert "cut short" in refusal(model, path)


def test_a_mutated_header_is_read_or_refused(model, tower, tmp_path):
    path, chance, opened = write_mmproj(tmp_path / "mmproj.gguf", tower), random.Random(0), 0
    header = path.read_bytes()[:1900]
    with path.open("r+b", buffering=0) as file:
        for _ in range(400):
            changed = bytearray(header)
            changed[chance.randrange(len(header))] = chance.choice((0, 1, 8, 255))
            file.seek(0)
            file.write(changed)
            with suppress(ModelError):
                opened += open_vision(model, path).spec.width == 512
    assert 0 < opened < 400
