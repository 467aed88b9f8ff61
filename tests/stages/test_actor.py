import numpy as np
import pytest
import torch

from stages.actor import Counters, Load, portable_error
from stages.errors import DeviceError, ModelError, StrataError
from stages.messages import Segment, Window


def window(*sizes):
    """Each size is a segment's rows and its outputs."""
    shared = {"slot": 0, "start": 0, "settled": 1, "pages": [0]}
    return Window(0, [Segment(tokens=[0] * rows, outputs=n, **shared) for rows, n in sizes])


def test_only_windows_whose_rows_are_all_outputs_count_as_decoding():
    counters = Counters()
    for power, sizes in enumerate([[(5, 1)], [(1, 1)], [(1, 1), (4, 4)], [(1, 1), (2, 1)], []]):
        counters.count(window(*sizes), 2**power)
    assert counters == Counters(5, 14, 31, 2, 6, 6)


def test_the_busy_share_follows_recent_work_and_counts_the_window_in_hand():
    load = Load()
    for start in np.arange(100, 120, 0.004):
        load.turn(start, busy=True)
        load.turn(start + 0.003, busy=False)
    assert load.share(120) == pytest.approx(0.75, abs=0.01) and load.share(140) < 0.01
    load.turn(140, busy=True)
    assert load.share(150) > 0.99


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(1 << 58),
        lambda: np.empty(1 << 58),
        pytest.param(lambda: torch.empty(1 << 40, device="cuda"), marks=pytest.mark.gpu),
    ],
)
def test_running_out_of_memory_is_one_line_with_a_remedy(allocate):
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        allocate()
    error = portable_error(caught.value)
    assert type(error) is DeviceError and "\n" not in str(error)
    assert str(error).startswith("out of memory (") and "--max-context" in str(error)


def test_a_cache_is_named_only_when_its_card_is_full():
    card = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB. GPU 0 has")
    assert "lower --expert-cache, or raise --vram-res" in str(
        portable_error(card, "--expert-cache")
    )
    assert "--prefill, or raise --vram-reserve-mib" in str(portable_error(card))
    assert str(portable_error(MemoryError(), "--expert-cache")).endswith("context or --prefill")


def test_a_bug_keeps_its_traceback_and_bad_input_its_message():
    with pytest.raises(RuntimeError) as caught:
        torch.ones(2) @ torch.ones(3)
    error = portable_error(caught.value)
    assert type(error) is StrataError and "torch.ones(2) @" in str(error)
    assert portable_error(damaged := ModelError("cut short")) is damaged
