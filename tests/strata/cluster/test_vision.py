"""Where the tower goes, for Flash-Next at its full size."""

from pathlib import Path

import pytest

from stages.weights.checkpoint import open_checkpoint
from stages.weights.vision import VisionCheckpoint, VisionSpec
from strata.cluster.devices import place_stages
from strata.cluster.engine import stage_plans
from strata.settings import SettingsError
from tests.support.planning import hollow_flash_next, plan_for
from tests.support.vision import gguf_with_image_token, random_tower, with_tower

SPEC = VisionSpec(
    layers=27,
    heads=16,
    hidden_width=1152,
    mlp_width=4304,
    width=2560,
    position_side=48,
    patch_size=16,
    merge_size=2,
    mean=(0.5,) * 3,
    std=(0.5,) * 3,
    min_pixels=1 << 16,
    max_pixels=1 << 21,
    token=0,
)
TOWER = VisionCheckpoint(Path("mmproj.gguf"), SPEC, {})
HALF, FULL = (SPEC.weight_bytes(half=h) + SPEC.workspace_bytes(half=h) for h in (True, False))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hollow_flash_next(tmp_path_factory.mktemp("hollow"))


def lines(plan):
    return [str(change) for change in plan.config.changes if change.name == "vision"]


@pytest.mark.parametrize(
    ("flags", "card_gib", "place", "first_stage", "ram"),
    [
        ("", 80, "gpu", HALF, 0),
        ("--dtype float32", 80, "gpu", FULL, 0),
        ("--devices 0,1 --vision", 24, "cpu", 0, FULL),
        ("--devices 0,1 --vision gpu", 24, "gpu", HALF, 0),
        ("--devices 0,cpu --vision cpu", 80, "cpu", 0, FULL),
        ("--devices cpu,0", 80, "cpu", FULL, 0),
        ("--vision off", 80, "off", 0, 0),
    ],
)
def test_the_tower_is_counted_where_it_runs(model, flags, card_gib, place, first_stage, ram):
    plan = plan_for(model, f"{flags} --strict", card_gib, tower=TOWER)
    first, *rest = (parts.vision for parts in plan.stage_bytes)
    assert (plan.config.settings.vision, first, plan.ram_bytes.vision) == (place, first_stage, ram)
    assert not any(rest) and (plan.vision is None) == (place == "off")
    assert sum(plan.stage_bytes[0]) <= plan.devices[0].memory.free_bytes


@pytest.mark.parametrize(
    ("flags", "card_gib", "ram_gib", "line"),
    [
        ("", 24, 128, "is settled as cpu: the first stage's VRAM goes to its expert cache"),
        ("--vision gpu", 8, 128, "gpu is too large for the GPU"),
        ("--vision gpu --devices cpu", 80, 128, "not possible when the first stage is on a CPU"),
        ("--vision cpu", 80, 2, "RAM has 2.00 GiB), so images are refused, using off"),
        ("--devices cpu", 80, 53, "is settled as off: too large for the memory"),
    ],
)
def test_the_tower_gives_way_with_a_reason(model, flags, card_gib, ram_gib, line):
    (found,) = lines(plan_for(model, flags, card_gib, ram_gib, TOWER))
    assert line in found


def test_the_stages_are_told_of_a_checkpoints_own_tower(random_checkpoint, tmp_path):
    model = open_checkpoint(with_tower(random_checkpoint("qwen3_5_moe"), tmp_path, random_tower()))
    plan = plan_for(model, "--devices cpu --pool-workers 1")
    (stage,) = stage_plans(model, plan, place_stages(["cpu"], [], 1))
    assert (stage.vision_path, stage.vision_on_cpu) == (str(tmp_path), True)


def test_without_a_usable_tower_text_is_served(random_checkpoint, tmp_path):
    llama = open_checkpoint(random_checkpoint("llama"))
    assert plan_for(llama, "--strict").config.settings.vision == "off"
    with pytest.raises(SettingsError, match="without effect on a model with no vision tower"):
        plan_for(llama, "--vision --strict")
    qwen = open_checkpoint(gguf_with_image_token(tmp_path / "m.gguf"))
    assert "no mmproj file beside the model" in lines(plan_for(qwen, ""))[0]
    (tmp_path / "mmproj.gguf").write_text("other")
    plan = plan_for(qwen, "")
    assert plan.vision is None and "is not a GGUF file), so images are refused" in lines(plan)[0]
