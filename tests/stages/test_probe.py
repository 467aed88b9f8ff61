import psutil
import pytest

from stages import probe
from stages.errors import DeviceError


def cgroup(folder, files):
    (folder / "memory").mkdir()
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")
    return probe.host_memory(folder)


def test_the_page_cache_counts_as_free_in_a_container(tmp_path):
    stat = "anon 300\nfile 650\ninactive_file 400\nactive_file 200"
    files = {"memory.max": 1000, "memory.current": 950, "memory.stat": stat}
    assert cgroup(tmp_path, files) == probe.Memory(650, 1000)


def test_the_older_cgroup_files_are_read_too(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 1000,
        "memory/memory.usage_in_bytes": 950,
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 400\ntotal_active_file 200",
    }
    assert cgroup(tmp_path, files) == probe.Memory(650, 1000)


def test_without_a_limit_all_ram_counts(tmp_path):
    memory = cgroup(tmp_path, {"memory.max": "max", "memory.current": 950})
    assert 0 < memory.free_bytes <= memory.total_bytes == psutil.virtual_memory().total


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_device_is_named_and_measured(device):
    hardware, memory = probe.open_device(device), probe.measure_memory(device)
    assert hardware.model and hardware.read_bytes_per_second > 0
    assert 0 < memory.free_bytes <= memory.total_bytes - memory.context_bytes


def test_a_device_that_torch_cannot_drive_is_refused():
    with pytest.raises(DeviceError, match="cannot use this device"):
        probe.open_device("xpu:99")
