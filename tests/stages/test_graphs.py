"""Warm-up reaches the largest graph, and a later capture finds room."""

import pytest
import torch

from stages.graphs import Graphs
from stages.messages import Capacity
from stages.warm_up import warm_up_windows


@pytest.mark.parametrize("slots", [5, 6, 9, 32])
def test_warm_up_has_the_largest_window_of_steps(slots):
    sizes = {"slots": slots, "step_rows": 4 * slots, "unsettled_rows": 13}
    capacity = Capacity(pages=8, context_tokens=512, window_rows=256, **sizes)
    steps = [w.segments for w in warm_up_windows(capacity, full_size=True) if len(w.segments) > 1]
    assert max(sum(len(each.tokens) for each in segments) for segments in steps) == 4 * slots


@pytest.mark.gpu
def test_a_capture_gets_the_memory_that_prompts_left_cached():
    size, total = 256 << 20, torch.zeros(1, device="cuda")
    graphs = Graphs(total.device)

    def work(count):
        total.add_(torch.ones(count, dtype=torch.uint8, device="cuda")[-1])

    work(1)
    graphs.run(1, lambda: work(1))
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 1.5 * size
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        work(size)
        graphs.run(2, lambda: work(size))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert total.item() == 4
