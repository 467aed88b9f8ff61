"""The helper's card, and its share of memory, for Flash-Next at its full size."""

import pytest

from stages.experts.arena import Arena
from stages.probe import Hardware, Memory
from strata.cluster.expert_settings import expert_plans
from strata.cluster.fitter import RUNTIME_BYTES, Device
from strata.cluster.helper_plan import plan_helper, seat_helper
from strata.settings import SettingsError, resolve
from tests.support.planning import CONTEXT_BYTES, GIB, MIB, hollow_flash_next, plan_for

ON = "--expert-cache-device1 auto"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hollow_flash_next(tmp_path_factory.mktemp("hollow"))


def helped(model, flags, name="cuda:7", helper_gib=12, card_gib=24):
    memory = Memory(helper_gib * GIB - CONTEXT_BYTES, helper_gib * GIB, CONTEXT_BYTES)
    plan = plan_for(model, flags, card_gib)
    return plan_helper(plan, Device(name, Hardware("small", 10**11), memory))


def lines(config):
    return "\n".join(map(str, config.adjustments))


@pytest.mark.parametrize(
    ("flags", "cards", "stages", "helper"),
    [
        ("", 3, ("cuda:0", "cuda:1"), "cuda:2"),
        ("--helper-device 0", 2, ("cuda:1",), "cuda:0"),
        ("--devices 1", 2, ("cuda:1",), "cuda:0"),
        ("--devices 0 --helper-device cuda:0", 2, ("cuda:0",), "cuda:0"),
        ("--helper-device 0", 1, "auto", "cuda:0"),
        ("", 1, "auto", None),
        ("--layer-split 27", 2, "auto", None),
    ],
)
def test_the_helper_takes_the_last_card_to_spare(model, flags, cards, stages, helper):
    config = seat_helper(resolve(f"{ON} {flags}".split(), {}).for_model(model.spec), cards)
    assert (config.settings.devices, config.settings.helper_device) == (stages, helper)
    assert ("no GPU to spare" in lines(config)) == (helper is None)


def test_only_a_gpu_can_help():
    with pytest.raises(SettingsError, match="--helper-device needs auto or one GPU"):
        resolve(["--helper-device", "0,1"], {})


def test_auto_fills_the_card_and_serves_each_stage_by_what_it_lacks(model):
    plan = helped(model, f"{ON} --devices 0,1 --layer-split 30 --strict", card_gib=16)
    settings, room = plan.config.settings, 12 * GIB - CONTEXT_BYTES - 512 * MIB
    assert 0 <= room - plan.helper.nbytes < 3 * MIB
    pairs = zip(plan.caches, expert_plans(plan), strict=True)
    slots = [Arena(cache.sizes, 512, own.helper_bytes).slots for cache, own in pairs]
    lacking = [cache.experts - cache.slots for cache in plan.caches]
    assert sum(slots) == settings.expert_cache_device1
    assert slots[0] / slots[1] == pytest.approx(lacking[0] / lacking[1], rel=0.02)
    assert settings.remote_expert_opt and settings.pcie_frac == 0


def test_on_a_stage_s_card_it_gets_what_the_stage_leaves(model):
    plan = helped(model, f"{ON} --expert-cache 3000", "cuda:0", 24)
    stage_bytes = plan.allowed_bytes[0] + RUNTIME_BYTES
    assert plan.helper.slots > 3000 and stage_bytes > sum(plan.stage_bytes[0])
    assert stage_bytes + plan.helper.nbytes <= 24 * GIB - CONTEXT_BYTES - 512 * MIB


@pytest.mark.parametrize(
    ("flags", "card", "said", "runs"),
    [
        ("--expert-cache-device1 99999", {}, "99999 is too large for the 11.01 GiB", True),
        ("--expert-cache-device1 99999", {"helper_gib": 80}, "more than the stages lack", True),
        (f"{ON} --no-remote-expert-opt", {}, "which has no other mode, using on", True),
        (ON, {"name": "cuda:0", "helper_gib": 24}, "that cuda:0 has left, using 0", False),
        ("--expert-cache-device1 9", {"card_gib": 80}, "9 is without effect when every", False),
    ],
)
def test_each_adjustment_has_its_reason(model, flags, card, said, runs):
    plan = helped(model, flags, **card)
    assert said in lines(plan.config)
    assert bool(plan.helper) == plan.config.settings.remote_expert_opt == runs
