from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from stages.kernels.reference import Kernels
from stages.runner import Runner
from stages.weights.checkpoint import open_checkpoint
from strata.cluster.devices import place_stages
from strata.cluster.engine import stage_plans
from strata.cluster.expert_settings import expert_plans, settle_loaded, settle_profile
from strata.settings import resolve
from tests.support.planning import hollow_flash_next, plan_for


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hollow_flash_next(tmp_path_factory.mktemp("hollow"))


def account(share, link=None, cpu=None, *, home="pinned", kernels="triton", notices=()):
    cache = {"home": home, "pcie_share": share, "adapt_every": 1 if share else 8}
    cache |= {"link_bytes_per_second": link, "cpu_bytes_per_second": cpu, "notices": notices}
    return {"kernels": kernels, "expert_cache": cache}


def loaded(flags, *accounts):
    return settle_loaded(resolve(f"--devices 0,1 {flags}".split(), {}), accounts)


def test_flags_reach_their_stages(model):
    flags = "--devices 0,1 --pcie-rate 6,auto --adapt-every 3 --adapt-async 0 --expert-profile p"
    first, last = expert_plans(plan_for(model, f"{flags} --strict", card_gib=24))
    assert (first.link_bytes_per_second, last.link_bytes_per_second) == (6e9, None)
    assert (last.pcie_share, last.adapt_every, last.adapt_async) == (None, 3, False)
    assert last.profile_folder == str(Path.cwd() / "p")
    (only,) = expert_plans(plan_for(model, "--pcie-frac 0 --expert-profile off", card_gib=24))
    assert (only.pcie_share, only.adapt_every, only.profile_folder) == (0, None, None)


def test_a_profile_follows_its_model(model, tmp_path, monkeypatch):
    def folder(checkpoint):
        plan = settle_profile(plan_for(checkpoint, "", card_gib=24), checkpoint)
        return Path(expert_plans(plan)[0].profile_folder)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert folder(model) == folder(hollow_flash_next(tmp_path))
    assert folder(model).parent == tmp_path / "strata/experts"


def test_measured_values_are_settled_for_each_stage():
    config = loaded("--strict", account(0.0, 6e9, 40e9), account(0.33, 25.04e9, 40e9))
    values = [config.effective[name] for name in ("pcie-frac", "pcie-rate", "adapt-every")]
    assert values == [(0, 0.33), (6, 25), (8, 1)]
    line = (
        "--pcie-frac is settled as 0,0.33: by GB/s of 6,25 over PCIe and 40,40 on the CPU threads"
    )
    assert line in map(str, config.changes)
    alike = loaded("--strict", {"expert_cache": None}, account(0.5, 25e9, 20e9))
    assert (alike.settings.pcie_frac, alike.settings.mmap_experts) == (0.5, False)


def test_a_failure_to_pin_is_said():
    unpinned = account(0.0, home="mapped", notices=["no pinning"])
    config = loaded("--pcie-frac 1 --adapt-async 0", account(1.0), unpinned)
    assert config.notices == ("stage 1: no pinning",)
    assert (config.settings.mmap_experts, config.settings.adapt_async) == ((False, True), 0)
    (line,) = map(str, config.adjustments)
    assert line.startswith("--pcie-frac 1 is not possible with experts that are not pinned")


def test_what_the_stages_say_outranks_the_rules():
    portable = account(1.0, home="resident", kernels="portable")
    config = loaded("--resident-experts --pcie-frac 0 --adapt-async 0", portable, portable)
    share, blocking = map(str, config.adjustments)
    assert share.startswith("--pcie-frac 0 is not possible on the portable kernels")
    assert blocking.startswith("--adapt-async 0 is without effect above --pcie-frac 0")
    assert (config.settings.pcie_frac, config.settings.adapt_async) == (1, 1)


def test_a_stage_holds_what_was_planned(random_checkpoint):
    checkpoint = open_checkpoint(random_checkpoint("qwen3_5_moe"))
    flags = "--expert-cache 20 --expert-profile off --dtype float32 --max-context 64 --strict"
    plan = plan_for(checkpoint, f"{flags} --pool-workers 1")
    (stage,) = stage_plans(checkpoint, plan, place_stages(["cpu"], [], 1))
    stage = replace(stage, capacity=replace(stage.capacity, window_rows=16))
    held = Runner(stage, lambda *_: None, Kernels(torch.device("cpu"), exact=True)).describe()
    assert held["expert_cache"]["slots"] == 20
    assert held["bytes"]["expert_cache"] == plan.caches[0].arena_bytes
    assert held["bytes"]["weights"] == pytest.approx(plan.stage_bytes[0].weights, rel=0.01)
    settings = settle_loaded(plan.config, [held]).settings
    assert (settings.pcie_frac, settings.adapt_every, settings.mmap_experts) == (1, 1, True)
