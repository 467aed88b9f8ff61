import pytest

from stages.errors import DeviceError
from strata.cluster import devices

CORES = [(cpu, cpu + 4) for cpu in range(4)]  # two logical CPUs each


@pytest.fixture(autouse=True)
def three_cards(monkeypatch):
    monkeypatch.setattr(devices, "count_cards", lambda: 3)


def place(names, threads=1):
    return devices.place_stages(names.split(","), CORES, threads)


def test_auto_is_every_card_or_else_one_cpu(monkeypatch):
    assert devices.default_devices() == ("cuda:0", "cuda:1", "cuda:2")
    monkeypatch.setattr(devices, "count_cards", lambda: 0)
    assert devices.default_devices() == ("cpu",)


@pytest.mark.parametrize(
    ("environ", "cards"),
    [({}, ["2", "0", ""]), ({"CUDA_VISIBLE_DEVICES": "5, 3,GPU-ab12"}, ["GPU-ab12", "5", ""])],
)
def test_a_stage_sees_only_the_card_that_was_named(environ, cards):
    placements = place("cuda:2,cuda:0,cpu")
    seen = [devices.stage_environment(each, 1, environ) for each in placements]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in seen] == cards
    assert [each.device for each in placements] == ["cuda:0", "cuda:0", "cpu"]
    assert [each.memory_name for each in placements] == ["cuda:2", "cuda:0", "cpu"]


def test_rocm_s_own_variable_counts_only_with_its_build_of_torch(monkeypatch):
    (placement,), environ = place("cuda:1"), {"HIP_VISIBLE_DEVICES": "4,6"}
    monkeypatch.setattr(devices, "_hip_library", lambda: None)
    assert "HIP_VISIBLE_DEVICES" not in devices.stage_environment(placement, 1, environ)
    monkeypatch.setattr(devices, "_hip_library", lambda: "libamdhip64.so")
    assert devices.stage_environment(placement, 1, environ)["HIP_VISIBLE_DEVICES"] == "6"


def test_shared_cards_are_reserved_in_equal_fractions():
    placements = place("cuda:0,cuda:0,cuda:1,cuda:2,cuda:2,cuda:2,xpu:1")
    assert [each.gpu_share for each in placements] == [0.3333, 0.3333, 1, *[0.3333] * 3, 0]
    assert placements[-1].device == "xpu:1"


def test_a_card_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    with pytest.raises(DeviceError, match=r"cuda:3, but 3 NVIDIA.*CUDA_VISIBLE_DEVICES=4,5,6"):
        devices.require_cards(["cuda:0", "cuda:3"])


def test_cpu_stages_get_whole_cores_of_their_own_where_there_are_enough():
    assert [each.cpus for each in place("cpu,cuda:0,cpu", 2)] == [(0, 4, 1, 5), (), (2, 6, 3, 7)]
    assert [each.cpus for each in place("cpu,cpu", 3)] == [(), ()]
    assert {each.cpus for each in place("cpu,cpu,cpu,cpu,cpu")} == {()}


def test_nothing_spins_beside_a_cpu_stage_or_on_few_cores():
    assert devices.may_spin(["cuda:0", "cuda:1"], 8)
    assert not devices.may_spin(["cuda:0", "cuda:1"], 4)
    assert not devices.may_spin(["cuda:0", "cpu"], 64)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 4),
        ({"cpu.max": "max 100000"}, 4),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_a_container_s_quota_bounds_the_cores(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert devices.usable_cores(CORES, tmp_path) == cores
