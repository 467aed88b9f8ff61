from io import StringIO

from rich.console import Console

from strata.cluster.display import LoadingBars, print_stage

GIB = 1 << 30


def shown(terminal):
    console = Console(file=StringIO(), force_terminal=terminal, width=100, _environ={})
    with LoadingBars(console) as bars:
        for done in (1, 2, 3, 4, 4):
            bars.update(1, {"load": (done * GIB, 4 * GIB)})
        bars.update(1, {"load": (4 * GIB, 4 * GIB), "compile": (9, 9)})
    return console.file.getvalue()


def test_a_log_gets_few_plain_lines():
    assert shown(terminal=False).splitlines() == [
        "stage 1 load: 1.00 GiB of 4.00 GiB",
        "stage 1 load: 4.00 GiB of 4.00 GiB",
        "stage 1 compile: 9 of 9 kernels",
    ]


def test_a_terminal_gets_bars():
    text = shown(terminal=True)
    assert "━" in text and "4.00 GiB of 4.00 GiB" in text and "9 of 9 kernels" in text


def test_a_stage_shows_its_memory_and_its_slots():
    console = Console(file=StringIO())
    stage = {"index": 0, "device": "cuda:1", "device_model": "[b]T4", "layers": [0, 9]}
    stage |= {"kernels": "portable", "bytes": {"weights": 2 * GIB, "expert_cache": GIB // 2}}
    stage |= {"expert_cache": {"slots": 1280, "experts": 5120}}
    room = {"checkpoints": 3, "parked_checkpoints": 29, "parked_pages": 5000}
    print_stage(console, stage, {"slots": 8, "pages": 2048, **room})
    assert console.file.getvalue().splitlines() == [
        "stage 0 on cuda:1 ([b]T4): layers 0-9, portable kernels; weights 2.00 GiB, "
        "expert cache 512 MiB; slots 8, pages 2,048 of 64 tokens (+5,000 in RAM), "
        "checkpoints 3 (+29 in RAM); expert slots 1,280 for 5,120 experts (25%)",
    ]
