"""What a device can hold and how fast it reads, as seen from inside its stage."""

from __future__ import annotations

import platform
import re
import time
from pathlib import Path

import psutil
from msgspec import Struct

from stages.errors import DeviceError

# CUDA tells what all processes use of a card, but not what one uses. A fresh context is taken to
# be all of that, up to this bound.
_MAX_CONTEXT_BYTES = 768 << 20
_SAMPLE_BYTES = 128 << 20  # more than most last-level caches hold
# The limit, the usage, and the prefix of the page cache's counts in memory.stat: cgroups 2 and 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_"),
)


class Memory(Struct, frozen=True):
    free_bytes: int
    total_bytes: int
    context_bytes: int = 0  # what the stage holds already, just by having opened the device


class Hardware(Struct, frozen=True):
    model: str
    read_bytes_per_second: int


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> Memory:
    """Return the RAM within this container's limit. The page cache counts as free."""
    ram = psutil.virtual_memory()
    free, total = ram.available, ram.total
    for limit_name, usage_name, prefix in _CGROUP_FILES:
        limit_file = cgroup / limit_name
        if limit_file.exists() and (limit := limit_file.read_text().strip()).isdigit():
            stat_file = limit_file.with_name("memory.stat")
            stat = stat_file.read_text() if stat_file.exists() else ""
            cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", stat, re.MULTILINE)
            used = int((cgroup / usage_name).read_text()) - sum(map(int, cached))
            free, total = min(free, max(0, int(limit) - used)), min(total, int(limit))
    return Memory(free, total)


def measure_memory(device: str) -> Memory:
    import torch

    if device == "cpu":
        return host_memory()
    if device.startswith("mps"):
        total = torch.mps.recommended_max_memory()
        return Memory(min(total, host_memory().free_bytes), total)
    free, total = torch.get_device_module(device).mem_get_info(device)
    return Memory(free, total, min(total - free, _MAX_CONTEXT_BYTES))


def open_device(device: str) -> Hardware:
    """Check that torch can drive the device, and time it. It holds nothing afterwards."""
    import torch

    try:
        torch.zeros(1, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise DeviceError(f"PyTorch {torch.__version__} cannot use this device: {cause}") from None
    hardware = Hardware(_model_name(device), _read_rate(device))
    if device != "cpu":
        torch.get_device_module(device).empty_cache()
    return hardware


def _model_name(device: str) -> str:
    import torch

    if device.startswith(("cuda", "xpu")):
        return str(torch.get_device_module(device).get_device_name(device))
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return found[1] if found else platform.machine()


def _read_rate(device: str) -> int:
    import torch

    values = torch.ones(_SAMPLE_BYTES // 4, device=device)
    passes = 1 if device == "cpu" else 16  # enough to hide a GPU's launch and wait

    def seconds() -> float:
        start = time.perf_counter()
        [values.sum() for _ in range(passes)][-1].item()
        return time.perf_counter() - start

    return int(passes * _SAMPLE_BYTES / min(seconds() for _ in range(4)))
