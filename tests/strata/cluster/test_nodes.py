"""The memory plan and the model's files, where the stages are on different machines."""

import shutil

import pytest

from stages.errors import DeviceError, ModelError
from stages.messages import Capacity, StagePlan
from strata.cluster.model_files import Origin, localize, origin_of
from strata.cluster.ram import home_of
from strata.cluster.threads import settle_threads
from tests.support.planning import GIB, hollow_flash_next, plan_for


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hollow_flash_next(tmp_path_factory.mktemp("hollow"))


def test_cpu_stages_each_have_their_own_node_s_ram(model):
    flags = "--devices cpu,cpu --max-context 4096"
    with pytest.raises(DeviceError, match="does not fit"):
        plan_for(model, flags, ram_gib=44)
    small, large = plan_for(model, flags, ram_gib=[16, 64]).node_bytes
    assert sum(small) <= 16 * GIB < sum(large) <= 64 * GIB
    with pytest.raises(DeviceError, match=r"cpu of node 0 has 4\.00 GiB, cpu of node 1 has 8\.00"):
        plan_for(model, flags, ram_gib=[4, 8])


@pytest.mark.parametrize(
    ("ram_gib", "home"),
    [([64, 64], "pinned"), ([256, 20], "resident"), ([20, 256], "resident"), ([256, 6], "mapped")],
)
def test_the_node_that_is_shortest_of_ram_decides_for_all(model, ram_gib, home):
    plan = plan_for(model, "--devices 0,1", card_gib=24, ram_gib=ram_gib)
    assert home_of(plan.config.settings) == home
    assert all(sum(use) <= gib * GIB for use, gib in zip(plan.node_bytes, ram_gib, strict=True))
    holds_table = [model.spec.ngram.layer in layers for layers in plan.layers]
    assert [use.ngram_rows > 0 for use in plan.node_bytes] == holds_table
    assert settle_threads(plan, [16, 8]).config.settings.pool_workers == (12, 4)


def stage_plan(folder):
    capacity = Capacity(slots=1, pages=1, context_tokens=16, window_rows=16)
    layers = {"first_layer": 0, "end_layer": 4}
    return StagePlan(
        model_path=str(folder), device="cpu", capacity=capacity, exact=True, threads=1, **layers
    )


def test_a_model_named_by_its_path_must_be_there_and_the_same(random_checkpoint, tmp_path):
    folder = shutil.copytree(random_checkpoint("llama"), tmp_path / "model")
    plan, weights = stage_plan(folder), folder / "model.safetensors"
    origin = origin_of(str(folder), plan)
    assert localize(plan, origin) == plan
    content = weights.read_bytes()
    weights.write_bytes(content[:-100_000] + bytes(100_000))
    with pytest.raises(ModelError, match="differs from"):
        localize(plan, origin)
    shutil.rmtree(folder)
    with pytest.raises(ModelError, match="at that path on every node"):
        localize(plan, origin)


def test_a_model_from_the_hub_is_taken_from_the_node_s_own_cache(
    random_checkpoint, tmp_path, monkeypatch
):
    plan = stage_plan(random_checkpoint("llama"))
    origin = Origin("owner/name", origin_of(plan.model_path, plan).digests)
    own = shutil.copytree(plan.model_path, tmp_path / "models--owner--name/snapshots/abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert localize(plan, origin).model_path == str(own)
