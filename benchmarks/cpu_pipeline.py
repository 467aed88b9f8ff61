"""Measures what overlapping windows gain on CPU stages that have cores of their own.

    python benchmarks/cpu_pipeline.py real [--model MODEL] [--stages 2]
    python benchmarks/cpu_pipeline.py synthetic [--stages 2,4]
    python benchmarks/cpu_pipeline.py synthetic --only repeat:2,prompt:4,streams:4

For each number of stages there are two servers, one whose stages take turns and one whose stages
overlap. All start side by side, and each is idle while another is timed. Settings that are not
options of this script go to every server.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from io import StringIO
from operator import methodcaller
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from rich.console import Console

from stages.errors import StrataError
from stages.weights.checkpoint import Checkpoint, open_checkpoint
from strata.bench.cases import REPEAT_PROMPT_TOKENS, SHORTEST_PROMPT, Case, Workload
from strata.bench.client import Client
from strata.bench.launch import launched
from strata.bench.results import Figures, medians, out_of, print_columns, spread
from strata.bench.runs import Runs
from strata.bench.synthetic import PRESETS, write_gguf
from strata.cluster.devices import host_cores, usable_cores
from strata.cluster.split import Budget, Costs, fastest_split
from strata.hub import locate_model
from strata.settings import SettingsError
from strata.settings.report import print_line

Trial = Callable[[Runs], Figures]
Trials = dict[str, tuple[str, Trial]]  # by the name that --only takes: a label, and what is timed

PASSAGE = (
    "The ferry to Skarrow leaves twice a day, weather allowing, from the slip behind the old salt "
    "store. Its skipper has made the crossing for thirty-one years and keeps a "
    "notebook of every seal she meets. Passengers bring bicycles, crates of hens, and once a "
    "piano, which had to be lashed beside the funnel. Halfway over, the engine is stopped for a "
    "minute so that the mail can be passed to the lighthouse keeper, who rows out in a green "
    "dinghy and pays for it in smoked mackerel. In winter the harbour freezes, the timetable is "
    "taken down, and the islanders walk across on a path marked with spruce branches, pulling "
    "their shopping behind them on sledges.\n\n"
)
COPY = 2 * PASSAGE + "The ferry to Skarrow leaves"
PROSE = "In the spring of that year the town council met to discuss the new bridge, and"
REAL_TOKENS = 128  # the rest of the passage is longer
CHUNK_TOKENS, STREAMS = 24, 16
LOG_LINES = 30  # shown after a fault
MOST_WORKERS = 4  # more would leave overlapping stages waiting for the same memory


def real_trials() -> Trials:
    prompts = {"copying": COPY, "prose": PROSE}
    return {
        name: (name, methodcaller("decode", text, REAL_TOKENS)) for name, text in prompts.items()
    }


def synthetic_trials(options: argparse.Namespace) -> Trials:
    cases = (
        Case("repeat", REPEAT_PROMPT_TOKENS, options.repeat_decode),
        Case("prompt", CHUNK_TOKENS * options.chunks),
        Case("streams", SHORTEST_PROMPT, options.stream_decode, STREAMS),
    )
    return {case.kind: (str(case), methodcaller("time", case)) for case in cases}


def chosen_trials(options: argparse.Namespace) -> dict[int, Trials]:
    """What to time, for each number of stages."""
    trials = real_trials() if options.mode == "real" else synthetic_trials(options)
    if not options.only:
        return dict.fromkeys(options.stages, trials)
    chosen: dict[int, Trials] = {}
    for name, stages in options.only:
        if name not in trials:
            raise SettingsError(f"--only takes the cases {', '.join(trials)}, not {name!r}")
        chosen.setdefault(stages, {})[name] = trials[name]
    return chosen


def workers_for(stages: int, cores: int) -> int:
    """A core is left for the driver and the client: a stage waits for a thread that they delay."""
    return max(1, min(MOST_WORKERS, (cores - 1) // stages))


def even_split(checkpoint: Checkpoint, stages: int) -> str:
    """`auto` would follow speeds measured while other servers start, and differ between arms."""
    layers = range(checkpoint.spec.layers)
    costs = Costs(
        layer_bytes=(0,) * len(layers),
        layer_read_bytes=tuple(map(checkpoint.layer_bytes_per_token, layers)),
        stage_bytes=(0,) * stages,
        head_read_bytes=checkpoint.head_bytes,
    )
    split = fastest_split(costs, [Budget("cpu", 0, 0, read_bytes_per_second=1)] * stages)
    if split is None:
        raise SettingsError(f"{len(layers)} layers do not make {stages} stages")
    return ",".join(map(str, split))


def arms(checkpoint: Checkpoint, stages: int, batch: int) -> list[list[str]]:
    """The commands of the server whose stages take turns, and of the one whose stages overlap."""
    both = [str(checkpoint.path), "--devices", ",".join(["cpu"] * stages), "--batch", str(batch)]
    both += ["--layer-split", even_split(checkpoint, stages)]
    return [
        [*both, "--pipeline-windows", "0", "--batch-groups", "1"],
        [*both, "--pipeline-windows", "2", "--batch-groups", str(min(stages, batch))],
    ]


def compare(trial: Trial, pair: Sequence[Runs], repeats: int) -> dict[str, str]:
    """The arms alternate, and each ratio is of neighbouring runs, so that drift cancels."""
    runs: list[list[Figures]] = [[], []]
    for repeat in range(repeats):
        for arm in (repeat % 2, 1 - repeat % 2):
            runs[arm].append(trial(pair[arm]))
    turns, overlap = ([run.tokens_per_second or 0.0 for run in arm] for arm in runs)
    ratios = [fast / slow for slow, fast in zip(turns, overlap, strict=True)]
    middle = medians(runs[1])
    return {
        "turns\ntok/s": f"{median(turns):,.1f}",
        "turns\nrange": spread(turns, 1),
        "overlap\ntok/s": f"{median(overlap):,.1f}",
        "overlap\nrange": spread(overlap, 1),
        "ratio": f"{median(ratios):.2f}",
        "ratio\nrange": spread(ratios, 2),
        "window\nrows": f"{middle.window_rows:.1f}" if middle.window_rows else "",
        "drafts\naccepted": out_of(middle.accepted_drafts, middle.drafts),
        "guesses\nheld": out_of(middle.held_guesses, middle.guesses),
    }


def print_comparisons(
    trials: dict[int, Trials], servers: Sequence[Runs], repeats: int, console: Console
) -> None:
    rows = []
    try:
        for pair in zip(servers[::2], servers[1::2], strict=True):
            stages = len(pair[0].client.stages())
            workers = pair[0].config["settings"]["pool-workers"]["effective"]
            shape = {"stages x\nthreads": f"{stages} x {workers}"}
            for label, trial in trials[stages].values():
                rows.append({"case": label, **shape, **compare(trial, pair, repeats)})
    finally:  # what was timed before a fault or Ctrl-C is still worth having
        if rows:
            print_columns(console, rows)


def notices(server: Runs) -> list[str]:
    """What keeps a server from being the arm that it is labelled as."""
    found = [
        f"--{name} {value['requested']} runs as {value['effective']}: {value['reason']}"
        for name, value in server.config["settings"].items()
        if value["reason"] and value["source"] != "default"
    ]
    if not all(stage.cpus for stage in server.client.stages()):
        found.append("some stages have no cores of their own; lower --pool-workers or --stages")
    return found


@contextmanager
def model_for(options: argparse.Namespace, cores: int) -> Iterator[Checkpoint]:
    if options.mode == "real":
        yield open_checkpoint(locate_model(options.model))
        return
    preset = replace(PRESETS["qwen3.6-small"], mtp=options.mtp_block)
    with TemporaryDirectory() as folder:
        path = Path(folder, "qwen3.6-small.gguf")
        write_gguf(path, preset.tiny() if options.tiny else preset, threads=cores)
        yield open_checkpoint(path)


@contextmanager
def servers_for(commands: Sequence[Sequence[str]], temperature: float) -> Iterator[list[Runs]]:
    log = StringIO()
    try:
        with launched(commands, Console(file=log)) as urls:
            yield [Runs(Client(url, None), Workload([], 1, greedy=not temperature)) for url in urls]
    except StrataError:
        print(*log.getvalue().splitlines()[-LOG_LINES:], sep="\n", file=sys.stderr)
        raise


def run(options: argparse.Namespace, settings: list[str], console: Console) -> None:
    real = options.mode == "real"
    cores = usable_cores(host_cores())
    common = ["--port", "0", "--max-context", "1024", "--prompt-cache", "0"]
    common += [] if real else ["--prefill", str(CHUNK_TOKENS)]
    trials = chosen_trials(options)
    workers = {stages: options.pool_workers or workers_for(stages, cores) for stages in trials}
    launch = time.perf_counter()
    with model_for(options, cores) as checkpoint:
        commands = [
            [*arm, *common, "--pool-workers", str(workers[stages]), *settings]
            for stages in trials
            for arm in arms(checkpoint, stages, batch=1 if real else STREAMS)
        ]
        with servers_for(commands, temperature=0 if real else 1) as servers:
            start = time.perf_counter()
            for server in servers:
                server.ask(Case("decode", CHUNK_TOKENS + SHORTEST_PROMPT, 4))
            model = options.model if real else servers[0].model.id
            chip = servers[0].client.stages()[0].device_model
            print_line(console, f"{model} on {chip}", "bold")
            for notice in dict.fromkeys(line for server in servers for line in notices(server)):
                print_line(console, f"notice: {notice}", "yellow")
            print_comparisons(trials, servers, options.repeats, console)
    times = f"{start - launch:.0f} s to start, {time.perf_counter() - start:.0f} s to time"
    print_line(console, "Turns: --pipeline-windows 0, one group. Overlap: 2, a group a stage.")
    print_line(console, f"Medians of {options.repeats}; the counts are of overlap. {times}.")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def stage_counts(text: str) -> list[int]:
    counts = [int(word) for word in text.split(",")]
    if min(counts) < 2:
        raise argparse.ArgumentTypeError("overlap needs at least 2 stages")
    return counts


def cases_on_stages(text: str) -> list[tuple[str, int]]:
    pairs = [word.partition(":") for word in text.split(",")]
    if not all(count.isdecimal() for _, _, count in pairs):
        raise argparse.ArgumentTypeError("each case needs a number of stages, as in prompt:4")
    return [(name, stage_counts(count)[0]) for name, _, count in pairs]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(dest="mode", required=True)
    real = modes.add_parser("real", allow_abbrev=False, help="copying text, and prose")
    real.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    synthetic = modes.add_parser("synthetic", allow_abbrev=False, help="guesses, prompts, groups")
    synthetic.add_argument("--tiny", action="store_true", help="shrink the model")
    synthetic.add_argument("--mtp-block", action="store_true", help="give it an MTP block")
    for flag, default, meaning in (
        ("--repeat-decode", 80, "tokens of the reply in which every guess holds"),
        ("--chunks", 16, f"of {CHUNK_TOKENS} tokens, in the long prompt"),
        ("--stream-decode", 8, "tokens of each stream"),
    ):
        synthetic.add_argument(flag, type=positive, default=default, help=meaning)
    for mode, stages, repeats in ((real, [2], 5), (synthetic, [2, 4], 3)):
        work = mode.add_mutually_exclusive_group()
        work.add_argument("--stages", type=stage_counts, default=stages, metavar="LIST")
        work.add_argument("--only", type=cases_on_stages, metavar="CASE:STAGES,...")
        mode.add_argument("--repeats", type=positive, default=repeats)
        mode.add_argument("--pool-workers", type=positive, help="the threads of every stage")
    try:
        run(*parser.parse_known_args(), Console())
    except StrataError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
