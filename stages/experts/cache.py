"""A stage's expert cache. It decides on the device, so that a step never waits for Python.

A step's misses are shared between a kernel that fetches them from pinned RAM and the CPU pool.
Larger windows fetch all that they miss, and a long prompt sends for each layer's ahead of time.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.experts.arena import Arena, courier_bytes, expert_offsets
from stages.experts.courier import copy_now, new_courier
from stages.experts.host import HostExperts, mapped_experts, pin_all
from stages.experts.profile import Profile
from stages.experts.relay import Relay
from stages.experts.routes import SWAP_WINDOWS, choose_routes
from stages.experts.swaps import Swap, Swapper
from stages.experts.tables import Tables
from stages.kernels.operands import CachedExperts, Demand, Transit, Work
from stages.kernels.reference import Kernels
from stages.messages import MAX_STEP_ROWS, STEP_ROWS, StagePlan
from stages.weights.checkpoint import Checkpoint
from stages.weights.spec import MoeSpec

_HALF_LIFE_USES = 8  # an expert's score counts its uses, and halves as the average one gets these
_STREAM_USES = 4  # with this many uses of the average expert, a prompt wants nearly all of them
_SAVE_SECONDS = 10


def row_decay(moe: MoeSpec) -> float:
    """Return the factor on every expert's score for each row."""
    return 0.5 ** (moe.experts_used / moe.experts / _HALF_LIFE_USES)


class ExpertCache:
    def __init__(
        self,
        layers: Sequence[tuple[Checkpoint, int]],
        stage: StagePlan,
        kernels: Kernels,
        on_read: Callable[[int], None],
    ) -> None:
        spec, plan, threads = layers[0][0].spec, stage.experts, stage.threads
        assert spec.moe and plan
        self._moe, self._kernels, self._plan = spec.moe, kernels, plan
        self._numbers = [number for _, number in layers]
        # An MTP block comes last. Its experts see only one row of each slot, in the draft steps.
        self._trunk_layers = stage.end_layer - stage.first_layer
        self._draft_rows = stage.capacity.slots
        self._notices: list[str] = []
        offsets = [expert_offsets(*layer) for layer in layers]
        sizes = [starts[-1] for starts in offsets]
        self._hosts = self._open_hosts(layers, offsets, threads, on_read)
        self._pinned = self._hosts[0].pinned is not None
        self._arena = Arena(sizes, spec.moe.experts, plan.cache_bytes)
        self._borrow = cache(self._borrow_for)
        self._tables = tables = Tables(self._arena, self._hosts, offsets, kernels.device)
        self._no_demand = Demand(None, torch.zeros_like(tables.filled[0]), 1.0, 0.0)
        room = sizes, spec.moe.experts
        self._courier = new_courier(kernels, *room, threads, bounces=not self._pinned)
        self.nbytes = plan.cache_bytes + kernels.graphs * courier_bytes(*room)
        self._routes = choose_routes(plan, self._hosts, spec, kernels, threads)
        pool, self._relay = self._routes.pool, None
        if pool and plan.helper_desk:
            theirs = Arena(*room, plan.helper_bytes)
            self._relay = Relay(plan.helper_desk, theirs, tables, pool, spec)
        self._mailbox = (self._relay or pool).mailbox if pool else None
        self._swapper = None
        if self._routes.pcie_share == 0:
            parts = tables.scores, tables.homes, tables.filled, self._carry
            self._swapper = Swapper(*parts, frozen=not self._routes.adapt_every)
        self._profile = None
        if plan.profile_folder:
            self._profile = Profile(Path(plan.profile_folder), self._numbers, spec.moe.experts)
        self._saver, self._save_at = ThreadPoolExecutor(1, "profile"), np.inf
        self._started, self._windows = False, 0
        self._errands: list[tuple[list[int], list[int]]] = []
        self._arrivals: dict[int, list[torch.cuda.Event]] = {}
        self._deal()

    def experts(self, layer: int) -> CachedExperts:
        index = self._numbers.index(layer)
        locate = partial(self._locate, index)
        return CachedExperts(self._tables.layers[index].matrices, locate, self._mailbox)

    def allows_graph(self, rows: int) -> bool:
        """A larger window asks the host for experts that are not pinned."""
        return self._pinned or rows <= STEP_ROWS

    @contextmanager
    def window(self, rows: int) -> Iterator[Callable[[], object]]:
        """Surround a window, which must have finished on the device by the end.

        Call what it gives before any draft steps. Until then a large window leaves the pool
        asleep, since its polling would take the cores from the threads that read experts.
        """
        swapper, relay, every = self._swapper, self._relay, self._routes.adapt_every
        if swapper:  # a larger window borrows slots, and the courier
            swapper.finish(wait=rows > STEP_ROWS)
        with ExitStack() as awake:
            servers = relay.window() if relay else self._routes.pool or nullcontext()
            wake = cache(lambda: awake.enter_context(servers))
            if rows <= STEP_ROWS:
                wake()
            yield wake
        self._windows += 1
        is_due = self._windows % (every or SWAP_WINDOWS) == 0
        if swapper and self._started and rows <= STEP_ROWS and is_due:
            swapper.start()
            swapper.finish(wait=not self._plan.adapt_async)
        if relay and every and self._started and self._windows % max(every, SWAP_WINDOWS) == 0:
            relay.adapt(wait=not self._plan.adapt_async)
        if self._profile and every and time.monotonic() > self._save_at:
            self._save_at = time.monotonic() + _SAVE_SECONDS
            self._saver.submit(self._profile.save, self._tables.scores.cpu().numpy().copy())

    def start(self) -> None:
        """Forget the warm-up, and fill every slot with what earlier runs used most."""
        self._deal()
        tables, resident = self._tables, self._plan.home == "resident"
        for index, (layer, host) in enumerate(zip(tables.layers, self._hosts, strict=True)):
            owners = Demand(None, (layer.homes >= 0).int(), 1.0, 0.0)
            self._bring(index, owners, Transit(self._arena.granules, 0), in_step=False)
            if resident:
                host.release(range(self._moe.experts))
        homeless = (np.flatnonzero(row < 0) for row in tables.homes.cpu().numpy())
        if resident and not all(map(HostExperts.lock, self._hosts, homeless)):
            self._notices.append(
                "the experts that no GPU holds could not be locked in RAM (see ulimit -l), "
                "so the system may page them out"
            )
        if self._relay:
            self._relay.start()
        tables.counters.zero_()
        self._started, self._save_at = True, time.monotonic() + _SAVE_SECONDS

    def describe(self) -> dict[str, Any]:
        """A hit or a miss is one expert that a window's layer used, for however many rows."""
        notices = [*self._notices, self._profile and self._profile.notice]
        rows = self._tables.counters.tolist()
        left = self._relay.counts() if self._relay else [[0, row[2]] for row in rows]
        counts = zip(self._numbers, self._arena.places, rows, left, strict=True)
        return {
            "slots": self._arena.slots,
            "home": "mapped"
            if self._plan.home == "pinned" and not self._pinned
            else self._plan.home,
            **self._routes.describe(),
            "swaps": self._swapper.count if self._swapper else 0,
            "helper": self._relay.describe() if self._relay else None,
            "notices": [notice for notice in notices if notice],
            "layers": [
                {
                    "layer": n,
                    "slots": len(places),
                    "hits": row[0],
                    "fetches": row[1],
                    "helper_hits": helper_hits,
                    "cpu_misses": cpu_misses,
                }
                for n, places, row, (helper_hits, cpu_misses) in counts
            ],
        }

    def _open_hosts(
        self,
        layers: Sequence[tuple[Checkpoint, int]],
        offsets: Sequence[Sequence[int]],
        threads: int,
        on_read: Callable[[int], None],
    ) -> list[HostExperts]:
        hosts = [mapped_experts(*layer) for layer in layers]
        if self._plan.home == "pinned" and self._kernels.graphs:
            if pinned := pin_all(hosts, offsets, threads, on_read):
                return pinned
            self._notices.append("RAM could not be pinned, so the experts stay in the model's file")
        on_read(sum(host.nbytes for host in hosts))
        return hosts

    def _deal(self) -> None:
        cold = np.zeros(self._tables.scores.shape, np.float32)
        self._tables.deal(self._profile.scores if self._profile else cold)

    def _locate(
        self,
        index: int,
        rows: int,
        chosen: Tensor | None,
        counts: Tensor | None,
        work: Work | None = None,
    ) -> Tensor:
        layer, routes, experts = self._tables.layers[index], self._routes, self._moe.experts
        uses, decay = rows * self._moe.experts_used, row_decay(self._moe)
        demand = Demand(chosen, counts, decay**rows, (1 - decay**rows) / (1 - decay) / rows)
        streams = self._courier and rows > MAX_STEP_ROWS and uses >= _STREAM_USES * experts
        if streams and (size := self._borrow(rows, 2)) is not None:
            self._stream(index, size)
            self._kernels.assign(layer, demand, None)
            return layer.places
        share = routes.pcie_share if work else 1.0
        size = self._borrow(rows, 1) if share else 0
        assert size is not None
        # Under a swapper, only it changes what the slots hold.
        limit, every = self._arena.granules - size, 0 if self._swapper else routes.adapt_every
        if index == 0 and size:
            self._lend_draft_slots(limit)
        transit = Transit(limit, limit, share, every)
        self._bring(index, demand, transit, work, in_step=rows <= MAX_STEP_ROWS)
        return layer.places

    def _borrow_for(self, rows: int, buffers: int) -> int | None:
        seen = [rows] * self._trunk_layers + [min(rows, self._draft_rows)]
        wanted = (count * self._moe.experts_used for count in seen[: len(self._numbers)])
        return self._arena.borrow(tuple(wanted), buffers)

    def _lend_draft_slots(self, limit: int) -> None:
        """A layer learns what was borrowed as it runs, but the MTP block may not run at all."""
        for layer in self._tables.layers[self._trunk_layers :]:
            self._kernels.assign(layer, self._no_demand, Transit(limit, limit))

    def _bring(
        self,
        index: int,
        demand: Demand,
        transit: Transit,
        work: Work | None = None,
        *,
        in_step: bool,
    ) -> None:
        layer = self._tables.layers[index]
        self._kernels.assign(layer, demand, transit)
        if work and self._mailbox:
            self._kernels.post(self._mailbox, index, work, layer.places)
        if not transit.share:
            return
        if not self._courier or (self._pinned and in_step):
            self._kernels.fetch(layer)
        else:
            (errands,) = self._tables.read_errands(slice(index, index + 1))
            self._await(self._send(index, *errands))

    def _stream(self, index: int, size: int) -> None:
        """Await a layer's experts, and send for all of the next one's while it is computed."""
        assert self._courier
        layers, limit = self._tables.layers[: self._trunk_layers], self._arena.granules - 2 * size
        if index == 0:
            self._lend_draft_slots(limit)
            for each, layer in enumerate(layers):
                self._kernels.assign(layer, None, Transit(limit, limit + each % 2 * size))
            self._errands = self._tables.read_errands(slice(None))
            self._arrivals[0] = self._send(0, *self._errands[0])
        if index + 1 < len(layers):
            self._courier.follow(torch.cuda.current_stream())  # until the other buffer is free
            self._arrivals[index + 1] = self._send(index + 1, *self._errands[index + 1])
        self._await(self._arrivals.pop(index))

    def _send(self, index: int, experts: list[int], places: list[int]) -> list[torch.cuda.Event]:
        host, layer, arrivals = self._hosts[index], self._tables.layers[index], []
        if self._courier:
            arrivals = self._courier.send(host, layer, experts, places)
        else:
            copy_now(self._kernels, layer, experts, places)
        if self._plan.home == "resident":  # they have been read by now
            host.release(experts)
        return arrivals

    def _await(self, events: list[torch.cuda.Event]) -> None:
        for event in events:
            torch.cuda.current_stream().wait_event(event)

    def _carry(self, swaps: Sequence[Swap]) -> None:
        """Fill the swaps' slots, on the swapper's thread."""
        for index, group in groupby(sorted(swaps), lambda swap: swap.layer):
            _, experts, places, victims = map(list, zip(*group, strict=True))
            if self._plan.home == "resident":
                self._hosts[index].unlock(experts)
                self._hosts[index].lock(set(victims) - set(experts))
            for event in self._send(index, experts, places):
                event.synchronize()
