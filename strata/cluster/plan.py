"""Fits a model to its devices, from headers and measurements alone, and settles the settings."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stages.errors import DeviceError
from stages.messages import PAGE_TOKENS, Capacity
from stages.probe import Hardware, Memory
from stages.state.sizes import state_bytes, workspace_bytes
from stages.weights.checkpoint import Checkpoint
from strata.cluster import split as splits
from strata.cluster.split import Budget, Costs, Split
from strata.driver.pages import pages_for
from strata.settings import Config, Settings

MIB = 1 << 20
RUNTIME_BYTES = 256 * MIB  # what torch's allocator does not see: compiled kernels and graphs
GPU_PREFILL, CPU_PREFILL = 4096, 512
MIN_CONTEXT, MIN_PREFILL = 256, 64
ROOMY_CONTEXT = 8192  # with both on auto, the prefill gives way before the context falls below it
AUTO_STATE_SHARE, AUTO_ROW_CACHE_SHARE = 16, 32  # each takes at most one part in so many of RAM
AUTO_ROW_CACHE_ROWS = 1 << 23
ROW_KEY_BYTES = 8


class Device(NamedTuple):
    memory_name: str
    hardware: Hardware
    memory: Memory


class StageBytes(NamedTuple):
    weights: int
    state: int
    workspace: int
    runtime: int


@dataclass(frozen=True)
class Plan:
    config: Config  # with nothing left to settle
    capacity: Capacity
    layers: list[range]
    stage_bytes: list[StageBytes]
    allowed_bytes: list[int]  # the most that each stage may allocate through torch


def format_bytes(count: int) -> str:
    return f"{count / MIB:,.0f} MiB" if count < 1 << 30 else f"{count / (1 << 30):,.2f} GiB"


def budgets_of(devices: Sequence[Device], reserve_mib: int, limit_mib: int | None) -> list[Budget]:
    budgets = []
    for name, hardware, memory in devices:
        shared = own = min(d.memory.free_bytes for d in devices if d.memory_name == name)
        if name != "cpu":
            shared = own = max(0, shared - reserve_mib * MIB)
            if limit_mib is not None:
                own = min(shared, max(0, limit_mib * MIB - memory.context_bytes))
        # Equal devices count as equally fast, so that noise does not move the split between starts.
        alike = (device.hardware for device in devices if device.hardware.model == hardware.model)
        budgets.append(Budget(name, shared, own, max(h.read_bytes_per_second for h in alike)))
    return budgets


def largest(fits: Callable[[int], bool], least: int, most: int, step: int) -> int:
    """Return `most` if it fits, else the largest multiple of `step` that does, else `least`."""
    if fits(most):
        return most
    sizes = range(least - least % step + step, most, step)
    count = bisect_left(sizes, True, key=lambda size: not fits(size))
    return sizes[count - 1] if count else least


class Fitter:
    """Answers whether a context and a window size fit, and with which split."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, budgets: list[Budget]) -> None:
        self._checkpoint, self._settings, self._budgets = checkpoint, settings, budgets
        layers = range(checkpoint.spec.layers)
        self._weight_bytes = [checkpoint.layer_bytes(layer) for layer in layers]
        self._read_bytes = tuple(checkpoint.layer_bytes_per_token(layer) for layer in layers)
        # What the first and last stages hold beside their layers. One stage holds a tied head once.
        self._end_bytes = [0] * len(budgets)
        self._end_bytes[-1] += checkpoint.head_bytes
        if len(budgets) > 1 or not checkpoint.spec.tied_head:
            self._end_bytes[0] += checkpoint.embedding_bytes

    def capacity(self, context: int, rows: int) -> Capacity:
        slots = self._settings.batch
        pages = slots * pages_for(context)
        return Capacity(slots=slots, pages=pages, context_tokens=context, window_rows=rows)

    def state_bytes(self, context: int) -> list[int]:
        spec, capacity = self._checkpoint.spec, self.capacity(context, 1)
        exact = self._settings.dtype == "float32"
        return [state_bytes(spec, layer, capacity, exact=exact) for layer in range(spec.layers)]

    def split(self, context: int, rows: int) -> Split | None:
        costs, given = self._costs(context, rows), self._settings.layer_split
        if given == "auto":
            return splits.fastest_split(costs, self._budgets)
        overfull = splits.overfull_pool(splits.needed_bytes(costs, given), self._budgets)
        return None if overfull else given

    def fits(self, context: int, rows: int) -> bool:
        return self.split(context, min(rows, context)) is not None

    def stage_bytes(self, context: int, rows: int, split: Split) -> list[StageBytes]:
        state, workspace = self.state_bytes(context), self._workspace_bytes(context, rows)
        return [
            StageBytes(
                weights=end_bytes + sum(self._weight_bytes[layer] for layer in layers),
                state=sum(state[layer] for layer in layers),
                workspace=workspace,
                runtime=RUNTIME_BYTES,
            )
            for end_bytes, layers in zip(
                self._end_bytes, splits.layer_ranges(split, len(state)), strict=True
            )
        ]

    def shortfall(self, context: int, rows: int) -> str:
        """Say, in numbers, why these do not fit."""
        costs, given = self._costs(context, rows), self._settings.layer_split
        if given == "auto":
            need = sum(costs.layer_bytes) + sum(costs.stage_bytes)
            stages = range(len(self._budgets))
            subject = "it needs" if len(stages) == 1 else "cut between whole layers, it needs"
            return f"{subject} {format_bytes(need)}, and {self._room(stages)}"
        needs = splits.needed_bytes(costs, given)
        pool = splits.overfull_pool(needs, self._budgets)
        assert pool
        need, names = sum(needs[stage] for stage in pool.stages), ", ".join(map(str, pool.stages))
        subject = f"stage {names} needs" if len(pool.stages) == 1 else f"stages {names} need"
        return f"with this --layer-split, {subject} {format_bytes(need)}, and " + self._room(
            pool.stages
        )

    def _room(self, stages: Sequence[int]) -> str:
        rooms = []
        for pool in splits.pools_of(self._budgets):
            if budgets := [self._budgets[stage] for stage in pool.stages if stage in stages]:
                size = min(pool.size_bytes, sum(budget.own_bytes for budget in budgets))
                rooms.append(f"{budgets[0].memory_name} has {format_bytes(size)}")
        return ", ".join(rooms)

    def _workspace_bytes(self, context: int, rows: int) -> int:
        return workspace_bytes(self._checkpoint.spec, self.capacity(context, rows))

    def _costs(self, context: int, rows: int) -> Costs:
        fixed = self._workspace_bytes(context, rows) + RUNTIME_BYTES
        pairs = zip(self._weight_bytes, self.state_bytes(context), strict=True)
        return Costs(
            layer_bytes=tuple(weights + state for weights, state in pairs),
            layer_read_bytes=self._read_bytes,
            stage_bytes=tuple(end_bytes + fixed for end_bytes in self._end_bytes),
            head_read_bytes=self._checkpoint.head_bytes,
        )


def make_plan(
    checkpoint: Checkpoint, config: Config, devices: Sequence[Device], ram: Memory
) -> Plan:
    """`config` has been through `for_model`, and its devices are settled."""
    settings = config.settings
    budgets = budgets_of(devices, settings.vram_reserve_mib, settings.vram_limit_mib)
    fitter = Fitter(checkpoint, settings, budgets)
    config, context, rows = _settle_lengths(config, fitter, checkpoint.spec.context, ram)
    split = fitter.split(context, rows)
    assert split is not None
    stage_bytes = fitter.stage_bytes(context, rows, split)
    needs = [sum(parts) for parts in stage_bytes]
    in_ram = sum(n for n, d in zip(needs, devices, strict=True) if d.memory_name == "cpu")
    config = _settle_row_cache(config.settle("layer-split", split), checkpoint, ram, in_ram)
    return Plan(
        config=config,
        capacity=fitter.capacity(context, rows),
        layers=splits.layer_ranges(split, checkpoint.spec.layers),
        stage_bytes=stage_bytes,
        allowed_bytes=[each - RUNTIME_BYTES for each in splits.allowed_bytes(needs, budgets)],
    )


def _settle_lengths(
    config: Config, fitter: Fitter, model_context: int, ram: Memory
) -> tuple[Config, int, int]:
    """Choose the context and the prefill. One that the user gave outranks one left on auto."""
    settings = config.settings
    on_cpu, context_reason = "cpu" in settings.devices, None
    if settings.prefill == "auto":
        wanted_rows, least_context = CPU_PREFILL if on_cpu else GPU_PREFILL, ROOMY_CONTEXT
    else:
        wanted_rows = least_context = settings.prefill
    if settings.max_context != "auto":
        wanted_context = least_context = settings.max_context
    elif on_cpu:
        share = ram.total_bytes // AUTO_STATE_SHARE
        least = min(max(least_context, ROOMY_CONTEXT), model_context)
        wanted_context = largest(
            lambda size: sum(fitter.state_bytes(size)) <= share, least, model_context, 1024
        )
        if wanted_context < model_context:
            context_reason = f"a modest share of RAM; the model takes up to {model_context}"
    else:
        wanted_context = model_context
    wanted_rows = min(wanted_rows, wanted_context)
    min_context, min_rows = min(MIN_CONTEXT, wanted_context), min(MIN_PREFILL, wanted_rows)
    if not fitter.fits(min_context, min_rows):
        raise DeviceError(_too_large(fitter, settings, min_context, min_rows))

    least_context = min(max(least_context, min_context), wanted_context)
    rows = largest(lambda size: fitter.fits(least_context, size), min_rows, wanted_rows, 64)
    context = largest(
        lambda size: fitter.fits(size, rows), min_context, wanted_context, PAGE_TOKENS
    )
    rows, rows_reason = min(rows, context), None
    if context < wanted_context:
        context_reason = _lowered(settings.max_context, fitter, wanted_context, rows)
    if rows < wanted_rows:
        rows_reason = _lowered(settings.prefill, fitter, least_context, wanted_rows)
    config = config.settle("prefill", rows, rows_reason)
    return config.settle("max-context", context, context_reason), context, rows


def _lowered(asked: int | str, fitter: Fitter, context: int, rows: int) -> str:
    if asked == "auto":
        return "the most that fits in memory"
    return f"too large for the memory ({fitter.shortfall(context, rows)})"


def _too_large(fitter: Fitter, settings: Settings, context: int, rows: int) -> str:
    bounds = ""
    if set(settings.devices) != {"cpu"}:
        bounds = f" free after --vram-reserve-mib {settings.vram_reserve_mib}"
        if settings.vram_limit_mib is not None:
            bounds += f" and within --vram-limit-mib {settings.vram_limit_mib}"
    return (
        f"the model does not fit in memory, even with a context of {context} tokens: "
        f"{fitter.shortfall(context, rows)}{bounds or ' free'}"
    )


def _settle_row_cache(
    config: Config, checkpoint: Checkpoint, ram: Memory, taken_bytes: int
) -> Config:
    ngram, asked = checkpoint.spec.ngram, config.settings.ple_row_cache
    if ngram is None:
        return config
    row_bytes = checkpoint.ngram_shards[0].data.shape[-1] + ROW_KEY_BYTES
    spare_bytes = max(0, ram.free_bytes - taken_bytes)
    if asked == "auto":
        rows = min(ram.total_bytes // AUTO_ROW_CACHE_SHARE, spare_bytes // 2) // row_bytes
        return config.settle("ple-row-cache", min(rows, AUTO_ROW_CACHE_ROWS, sum(ngram.head_sizes)))
    reason = f"too large for the {format_bytes(spare_bytes)} of RAM that is left"
    return config.settle("ple-row-cache", min(asked, spare_bytes // row_bytes), reason)
