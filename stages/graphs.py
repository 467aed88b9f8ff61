"""Runs device work from CUDA graphs, each captured when its key first comes up."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch

_MOST_GRAPHS = 128  # the driver keeps a megabyte or two for each


class Graphs:
    """The work must take its inputs from fixed addresses, and leave its results at such."""

    def __init__(self, device: torch.device) -> None:
        self._graphs: OrderedDict[Hashable, torch.cuda.CUDAGraph] = OrderedDict()
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        if key not in self._graphs:
            self._graphs[key] = self._capture(work)
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        self._graphs[key].replay()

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
