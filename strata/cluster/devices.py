"""Which card and which cores each stage gets. Nothing here imports torch."""

from __future__ import annotations

import ctypes
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct

from stages.errors import DeviceError

Core = tuple[int, ...]  # the logical CPUs of one physical core


class Placement(Struct, frozen=True, kw_only=True):
    name: str  # as the user gave it
    device: str  # as torch names it inside the stage's process
    card: int | None  # among the CUDA cards that the user can see
    gpu_share: float  # reserved in Ray
    cpus: tuple[int, ...]  # empty: any

    @property
    def memory_name(self) -> str:
        """Equal for stages that draw on the same memory."""
        return self.device if self.card is None else f"cuda:{self.card}"


def _hip_library() -> Path | None:
    """Only torch's ROCm build brings it, and that build calls AMD's cards "cuda"."""
    torch = find_spec("torch")
    library = Path(torch.origin).parent / "lib/libamdhip64.so" if torch and torch.origin else None
    return library if library and library.exists() else None


def count_cards() -> int:
    """Ask the driver, which filters and orders the cards just as it will for torch."""
    count = ctypes.c_int(0)
    try:
        if hip := _hip_library():
            failed = ctypes.CDLL(str(hip)).hipGetDeviceCount(ctypes.byref(count))
        else:
            cuda = ctypes.CDLL("libcuda.so.1")
            failed = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    except OSError:
        return 0
    return 0 if failed else count.value


def _visibility_variable(environ: Mapping[str, str]) -> str:
    """ROCm reads CUDA's variable too, unless its own is set."""
    has_own = "HIP_VISIBLE_DEVICES" in environ and _hip_library()
    return "HIP_VISIBLE_DEVICES" if has_own else "CUDA_VISIBLE_DEVICES"


def default_devices() -> tuple[str, ...]:
    return tuple(f"cuda:{card}" for card in range(count_cards())) or ("cpu",)


def host_cores() -> list[Core]:
    if not hasattr(os, "sched_getaffinity"):
        return [()] * (os.cpu_count() or 1)
    cores: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), []).append(cpu)
    return [tuple(cpus) for cpus in cores.values()]


def usable_cores(cores: Sequence[Core], cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return how many cores can be kept busy, within this container's quota of CPU time."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdigit():
                return max(1, min(len(cores), int(quota) // int(period)))
    return len(cores)


def survey_cores() -> tuple[list[Core], int]:
    cores = host_cores()
    return cores, usable_cores(cores)


def require_cards(devices: Sequence[str], flag: str = "devices") -> int:
    """Return how many of this machine's cards are named. All must be there."""
    cards = {card for name in devices if (card := card_number(name)) is not None}
    if cards and max(cards) >= (present := count_cards()):
        variable, maker = _visibility_variable(os.environ), "AMD" if _hip_library() else "NVIDIA"
        within = f" with {variable}={os.environ[variable]}" if variable in os.environ else ""
        raise DeviceError(
            f"--{flag} names cuda:{max(cards)}, but {present} {maker} GPU(s) can be used{within}"
        )
    return len(cards)


def may_spin(devices: Sequence[str], cores: int) -> bool:
    """Polling needs a core for each stage and the driver, and two for the front end and links."""
    return "cpu" not in devices and cores >= len(devices) + 3


def place_stages(devices: Sequence[str], cores: Sequence[Core], threads: int) -> list[Placement]:
    """CPU stages divide the cores among them, if that leaves each enough for its threads."""
    cards = [card_number(name) for name in devices]
    sharers = Counter(card for card in cards if card is not None)
    # One size for every shared card: Ray can pack unequal fractions so that the last finds no room.
    fraction = 10_000 // max(sharers.values(), default=1) / 10_000
    cores_each = len(cores) // max(1, devices.count("cpu"))
    placements = []
    for index, (name, card) in enumerate(zip(devices, cards, strict=True)):
        first = devices[:index].count("cpu") * cores_each
        own = cores[first : first + cores_each] if name == "cpu" and cores_each >= threads else []
        placements.append(
            Placement(
                name=name,
                device=name if card is None else "cuda:0",
                card=card,
                gpu_share=0 if card is None else 1 if sharers[card] == 1 else fraction,
                cpus=tuple(cpu for core in own for cpu in core),
            )
        )
    return placements


def stage_environment(
    placement: Placement, threads: int, environ: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that give a stage its card, its threads and the user's caches."""
    variable = _visibility_variable(environ)
    if placement.card is None:
        card = ""
    elif visible := environ.get(variable):
        card = visible.split(",")[placement.card].strip()
    else:
        card = str(placement.card)
    return {"HOME": str(Path.home()), variable: card, **thread_environment(threads)}


def thread_environment(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), str(threads))


def card_number(name: str) -> int | None:
    kind, _, index = name.partition(":")
    return int(index or 0) if kind == "cuda" else None
