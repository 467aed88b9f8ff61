"""Runs device work from CUDA graphs, each captured when its key first comes up."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress

import torch

_MOST_GRAPHS = 128  # of each type of key; the driver keeps a megabyte or two for each


class Graphs:
    """The work must take its inputs from fixed addresses, and leave its results at such."""

    def __init__(self, device: torch.device) -> None:
        self._graphs: dict[type, OrderedDict[Hashable, torch.cuda.CUDAGraph]]
        self._graphs = defaultdict(OrderedDict)
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        graphs = self._graphs[type(key)]
        if key not in graphs:
            graphs[key] = self._capture_with_room(work)
            if len(graphs) > _MOST_GRAPHS:
                graphs.popitem(last=False)
        graphs.move_to_end(key)
        graphs[key].replay()

    def _capture_with_room(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """During a capture, torch cannot take back the memory that it keeps from prompts."""
        with suppress(torch.OutOfMemoryError):
            return self._capture(work)
        torch.cuda.empty_cache()
        return self._capture(work)

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which first gives back the memory that prompts will need again.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph
