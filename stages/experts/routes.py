"""How a stage shares a step's missed experts between its PCIe link and its CPU threads."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stages.experts.host import HostExperts
from stages.experts.pool import CpuPool
from stages.kernels.reference import Kernels
from stages.messages import ExpertPlan
from stages.weights.spec import ModelSpec

_KERNEL_SHARE = 0.8  # of the copy engine's rate, that a kernel reading RAM reaches
SWAP_WINDOWS = 8  # a round of swaps costs the host a fraction of a millisecond


@dataclass(frozen=True)
class Routes:
    pcie_share: float
    adapt_every: int
    pool: CpuPool | None
    link_bytes_per_second: float | None = None
    cpu_bytes_per_second: float | None = None

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "pool"}


def balanced_share(link_bytes_per_second: float, cpu_bytes_per_second: float) -> float:
    """Return 0, a half or 1, whichever ends both routes soonest.

    A layer misses only an expert or two. A route that is under half as fast as the other would
    hold it up, and any share between would often give both misses to one route.
    """
    link = link_bytes_per_second * _KERNEL_SHARE
    share = link / (link + cpu_bytes_per_second)
    return 0.0 if share < 1 / 3 else 1.0 if share > 2 / 3 else 0.5


def choose_routes(
    plan: ExpertPlan, hosts: Sequence[HostExperts], spec: ModelSpec, kernels: Kernels, threads: int
) -> Routes:
    share, pinned, link, cpu = plan.pcie_share, hosts[0].pinned, plan.link_bytes_per_second, None
    if not (kernels.graphs or plan.helper_bytes):  # the portable path fetches everything
        share = 1.0
    elif pinned is None:
        share = 0.0
    pool = None if share == 1 else CpuPool(hosts, spec, kernels.device, threads)
    if share is None:
        assert pool and pinned is not None
        expert_bytes = sum(host.nbytes for host in hosts) / len(pinned)
        cpu = expert_bytes / len(hosts) / pool.seconds_an_expert()
        link = link or _link_rate(pinned, kernels.device)
        share = balanced_share(link, cpu)
    every = plan.adapt_every
    if every is None:
        every = 1 if share else SWAP_WINDOWS
    return Routes(share, every, pool if share < 1 else None, link, cpu)


def _link_rate(pinned: torch.Tensor, device: torch.device) -> float:
    source, seconds = pinned.view(-1)[: 64 << 20], []
    for _ in range(4):
        start = time.perf_counter()
        source.to(device)
        seconds.append(time.perf_counter() - start)
    return source.nbytes / min(seconds)
