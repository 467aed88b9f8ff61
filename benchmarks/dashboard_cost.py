"""What the dashboard costs an idle `strata serve` on this machine, closed and open.

python -m benchmarks.dashboard_cost [--url URL]
"""

import json
import statistics
import time
import timeit
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import psutil
import typer

from stages.actor import Load
from stages.messages import Verdict
from strata.driver.sequence import Flight, Kind
from strata.driver.timeline import Timeline


def ask(url: str, body: dict[str, Any] | None = None) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, body and json.dumps(body).encode()) as response:
        return json.load(response)


def print_recording_cost() -> None:
    timeline, flight, load = Timeline(stages=2), Flight(Kind.STEP, []), Load()
    verdict = Verdict(1, [], [1e-3, 1e-3], stage_starts=[1.0, 2.0])
    work = {
        "the driver": lambda: timeline.record(flight, verdict, 3.0, 1, 0, 0),
        "a stage": lambda: (load.turn(1.0, busy=True), load.turn(2.0, busy=False)),
    }
    for name, once in work.items():
        seconds = min(timeit.repeat(once, number=10_000, repeat=9)) / 10_000
        print(f"recording a window, in {name}: {seconds * 1e6:.2f} us")


def print_refresh_cost(url: str, refreshes: int) -> None:
    """The actors' CPU time bounds the time for which a refresh keeps them from their windows."""
    report = ask(f"{url}/v1/stages")
    actors = [psutil.Process(each["pid"]) for each in (report["driver"], *report["stages"])]

    def spent_seconds(path: str) -> list[float]:
        before = [sum(actor.cpu_times()[:2]) for actor in actors]
        for _ in range(refreshes):
            ask(url + path)
            time.sleep(0.1)
        return [sum(a.cpu_times()[:2]) - start for a, start in zip(actors, before, strict=True)]

    pairs = zip(spent_seconds("/v1/status"), spent_seconds("/health"), strict=True)
    extra = ", ".join(f"{(watched - idle) / refreshes * 1e3:.1f}" for watched, idle in pairs)
    print(f"CPU time of a refresh, in the driver and each stage: {extra} ms")


def watch(url: str, closed: Event) -> None:
    """Ask as the page does."""
    run, after = "", 0
    while not closed.is_set():
        status = ask(f"{url}/v1/status?run={run}&after={after}")
        run, after = status["run"], max([after, *(each["serial"] for each in status["windows"])])
        closed.wait(1)


def decode_speed(url: str, tokens: int, is_open: bool) -> float:
    body = {"prompt": [5, 6, 7], "max_tokens": tokens, "seed": 1, "ignore_eos": True}
    closed = Event()
    with ThreadPoolExecutor(1) as thread:
        viewer = thread.submit(watch, url, closed) if is_open else None
        try:
            return ask(f"{url}/v1/completions", body)["timings"]["predicted_per_second"]
        finally:
            closed.set()
            if viewer:
                viewer.result()


def main(
    url: str = "http://127.0.0.1:8080", refreshes: int = 200, pairs: int = 10, tokens: int = 1500
) -> None:
    print_recording_cost()
    print_refresh_cost(url, refreshes)
    decode_speed(url, tokens, is_open=False)
    changes = []
    for pair in range(pairs):
        order = (False, True) if pair % 2 else (True, False)
        speeds = {is_open: decode_speed(url, tokens, is_open) for is_open in order}
        changes.append(speeds[True] / speeds[False] - 1)
    mean, error = statistics.mean(changes), statistics.stdev(changes) / pairs**0.5
    print(f"decode, open against closed: {mean:+.2%}, with a standard error of {error:.2%}")


if __name__ == "__main__":
    typer.run(main)
