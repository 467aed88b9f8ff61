"""Takes the expert cache's settings to the stages, and brings back what loading settles."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from os.path import expanduser
from pathlib import Path
from typing import Any

from stages.messages import ExpertPlan
from stages.weights.checkpoint import Checkpoint
from strata.cluster.plan import Plan
from strata.cluster.ram import home_of
from strata.settings import Config
from strata.settings.expert_rules import PORTABLE, UNPINNED
from strata.settings.kinds import AUTO, as_text, by_stage, of_stage

GB = 10**9


def _absolute(name: str) -> Path:
    return Path(expanduser(name)).absolute()  # noqa: PTH111 (Path's own raises on an unknown user)


def settle_profile(plan: Plan, checkpoint: Checkpoint) -> Plan:
    """A model is known by its name and sizes, so that its profile follows it to another folder."""
    if plan.config.settings.expert_profile != AUTO:
        return plan
    sizes = [checkpoint.layer_bytes(layer) for layer in range(checkpoint.spec.layers)]
    name = f"{checkpoint.path.name[:48]}-{sha256(repr(sizes).encode()).hexdigest()[:12]}"
    folder = _absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "strata/experts" / name
    return replace(plan, config=plan.config.settle("expert-profile", str(folder)))


def expert_plans(plan: Plan) -> list[ExpertPlan | None]:
    settings = plan.config.settings

    def given(value: Any, stage: int) -> Any:
        return None if of_stage(value, stage) == AUTO else of_stage(value, stage)

    def plan_for(stage: int, cache_bytes: int) -> ExpertPlan:
        rate, folder = given(settings.pcie_rate, stage), settings.expert_profile
        return ExpertPlan(
            cache_bytes=cache_bytes,
            home=home_of(settings),
            pcie_share=given(settings.pcie_frac, stage),
            link_bytes_per_second=rate and rate * GB,
            adapt_every=given(settings.adapt_every, stage),
            adapt_async=settings.adapt_async != 0,
            profile_folder=folder and str(_absolute(folder)),
            helper_bytes=plan.helper.arena_bytes[stage] if plan.helper else 0,
        )

    return [plan_for(n, c.arena_bytes) if c else None for n, c in enumerate(plan.caches)]


def settle_loaded(config: Config, accounts: Sequence[Mapping[str, Any]]) -> Config:
    """`accounts` are what the loaded stages say of themselves."""
    caches = [account["expert_cache"] for account in accounts]
    if not any(caches):
        return config

    def each(name: str) -> list[Any]:
        return [cache[name] if cache else None for cache in caches]

    links, cpus = (_in_gb(each(f"{route}_bytes_per_second")) for route in ("link", "cpu"))
    reason = None
    if config.requests["pcie-frac"].value != AUTO:
        portable = (a["expert_cache"] for a in accounts if a["kernels"] == "portable")
        reason = PORTABLE if any(cache and cache["pcie_share"] for cache in portable) else UNPINNED
    elif any(cpus):
        reason = f"by GB/s of {as_text(links)} over PCIe and {as_text(cpus)} on the CPU threads"
    # The share comes first, because from here on the rules take it as final.
    config = config.after_loading().settle("pcie-frac", by_stage(each("pcie_share")), reason)
    config = _settle_rates(config, [cpu and link for link, cpu in zip(links, cpus, strict=True)])
    mapped = by_stage([home and home == "mapped" for home in each("home")])
    config = config.settle("mmap-experts", mapped, "decided by a stage that pins no experts")
    for stage, notices in enumerate(each("notices")):
        for notice in notices or ():
            config = config.noting(f"stage {stage}: {notice}")
    return config.settle("adapt-every", by_stage(each("adapt_every")))


def _in_gb(rates: Sequence[float | None]) -> list[float | None]:
    return [rate and max(0.1, round(rate / GB, 1)) for rate in rates]


def _settle_rates(config: Config, used: Sequence[float | None]) -> Config:
    """`used` are the links' rates by which a share was chosen. Given ones stay as they are."""
    asked = config.settings.pcie_rate
    if asked not in (None, AUTO) and not any(used):
        return config.settle("pcie-rate", None, "without effect when no stage has pinned experts")
    if asked != AUTO or config.requests["pcie-rate"].value != AUTO:
        return config
    return config.settle("pcie-rate", by_stage(used))
