"""Sends mixed requests to two CPU stages while clients leave and stages are killed.

    python -m benchmarks.soak [--requests 5000] [--clients 32] [--kills 3]

It serves a tiny random model, and exits with 1 if a slot, a page or a process is lost, a client
hangs or gets an answer that it should not, or memory grows.
"""

from __future__ import annotations

import argparse
import asyncio
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import psutil

from tests.support.engine import Launcher, serve
from tests.support.models import write_random_checkpoint

FLAGS = ["--devices", "cpu,cpu", "--batch", 16, "--max-context", 512, "--prefill", 128]
REQUEST_SECONDS = 60  # a client that waits longer has hung
RESTART_SECONDS = 180
GROWTH_MIB = 16  # allowed to a process between two samples under the same load
WORDS = ("the", "stage", "window", "reads", "a", "page", "of", "tokens", "and", "then", "é", "🦩")
PREFIXES = [" ".join(random.Random(seed).choices(WORDS, k=30)) for seed in range(4)]
# What the last events of a whole stream hold.
ENDINGS = {
    "/v1/completions": (b"[DONE]",),
    "/v1/chat/completions": (b"[DONE]",),
    "/v1/responses": (b"response.completed", b"response.incomplete"),
    "/v1/messages": (b"message_stop",),
}
EXPECTED = {"answered", "refused", "left", "ended by a kill"}


@dataclass(frozen=True)
class Order:
    path: str
    body: dict[str, Any]
    is_bad: bool
    patience_seconds: float | None  # after which the client leaves


def draw_order(seed: int) -> Order:
    dice = random.Random(seed)
    path, text = dice.choice(list(ENDINGS)), " ".join(dice.choices(WORDS, k=dice.randint(1, 4)))
    if dice.random() < 0.25:
        text = f"{dice.choice(PREFIXES)} {text}"
    leaves, is_bad = dice.random() < 0.08, dice.random() < 0.08
    count = 200 if leaves else dice.randint(1, 4)
    body = {"model": "any", "stream": dice.random() < 0.5, "temperature": dice.choice((0, 1))}
    if is_bad and dice.random() < 0.5:
        body["temperature"] = "warm"
    elif is_bad:
        # Just past the context. After far longer texts malloc keeps tens of MiB for each
        # tokenizing thread, which would hide a leak.
        text += " x" * 600
    if path == "/v1/completions":
        body |= {"prompt": text, "max_tokens": count, "n": dice.choice((1, 1, 1, 2))}
    elif path == "/v1/responses":
        body |= {"input": text, "max_output_tokens": count}
    else:
        body |= {"messages": [{"role": "user", "content": text}], "max_tokens": count}
    return Order(path, body, is_bad, dice.uniform(0, 0.5) if leaves else None)


class Soak:
    def __init__(self, server: Launcher, session: aiohttp.ClientSession) -> None:
        self._server, self._session = server, session
        self.outcomes: Counter[str] = Counter()
        self.problems: list[str] = []
        self._kills = 0
        self._serving = asyncio.Event()
        self._serving.set()

    async def run(self, requests: int, clients: int, kills: int) -> None:
        """Each round but the last ends in a kill, under load, once its state has been checked."""
        seeds, share = iter(range(requests)), requests // (kills + 1)
        processes = None
        first: dict[str, int] = {}
        for turn in range(kills + 1):
            samples = []
            for _ in range(3):
                await self._send(seeds, share * 3 // 10, clients)
                samples.append(await self._check_at_rest())
            first = first or samples[1]
            self._check_growth(samples[1], samples[2], "within a round")
            self._check_growth(first, samples[2], "since the first round")
            count = len(self._server.descendants())
            if count > (processes := processes or count):
                self.problems.append(f"{processes} processes became {count}")
            print(f"round {turn}: {count} processes; MiB after each third:", flush=True)
            print("  " + "; ".join(f"{n} {[each[n] for each in samples]}" for n in first))
            if turn < kills:
                rest = share - 3 * (share * 3 // 10)
                await asyncio.gather(self._send(seeds, rest, clients), self._kill(turn % 2))
        await self._send(seeds, requests, clients)
        await self._check_at_rest()

    async def _send(self, seeds: Iterator[int], count: int, clients: int) -> None:
        share = (seed for _, seed in zip(range(count), seeds, strict=False))

        async def client() -> None:
            for seed in share:
                await self._serving.wait()
                outcome = await self._ask(draw_order(seed))
                self.outcomes[outcome] += 1

        await asyncio.gather(*(client() for _ in range(clients)))

    async def _ask(self, order: Order) -> str:
        kills = self._kills
        try:
            async with (
                asyncio.timeout(order.patience_seconds or REQUEST_SECONDS),
                self._session.post(order.path, json=order.body) as response,
            ):
                status, answer = response.status, await response.read()
        except TimeoutError:
            return "left" if order.patience_seconds else "hung"
        except aiohttp.ClientError as error:
            return f"{order.path}: {error!r}"
        if b"was lost" in answer and kills != self._kills:
            return "ended by a kill"
        if order.is_bad and status == 400:
            return "refused"
        is_whole = not order.body["stream"] or any(end in answer for end in ENDINGS[order.path])
        if not order.is_bad and status == 200 and is_whole and b'"error":{' not in answer:
            return "answered"
        return f"{order.path}: {status} {answer[-200:]!r}"

    async def _kill(self, index: int) -> None:
        status = await self._status()
        actors = [psutil.Process(each["pid"]) for each in (status["driver"], *status["stages"])]
        self._serving.clear()
        self._kills += 1
        actors[1 + index].kill()
        start = time.monotonic()
        async with asyncio.timeout(RESTART_SECONDS):
            while (await self._status())["restarts"] < self._kills:
                await asyncio.sleep(0.2)
        print(f"stage {index} killed; serving again after {time.monotonic() - start:.1f} s")
        if left := set(actors) & set(self._server.descendants()):
            self.problems.append(f"old actors still run: {left}")
        self._serving.set()

    async def _check_at_rest(self) -> dict[str, int]:
        """Return each process's resident MiB."""
        for _ in range(50):  # the last cancellations may be on their way
            driver = (status := await self._status())["driver"]
            held = driver["slots"] - driver["free_slots"], driver["pages"] - driver["free_pages"]
            if held == (0, 0) and not driver["waiting"]:
                break
            await asyncio.sleep(0.1)
        else:
            self.problems.append(f"slots or pages are held at rest: {driver}")
        if status["restarts"] != self._kills:
            self.problems.append(f"{status['restarts']} restarts after {self._kills} kills")
        pids = {"front end": self._server.pid, "driver": driver["pid"]}
        pids |= {f"stage {stage['index']}": stage["pid"] for stage in status["stages"]}
        return {name: psutil.Process(pid).memory_info().rss >> 20 for name, pid in pids.items()}

    def _check_growth(self, before: dict[str, int], after: dict[str, int], when: str) -> None:
        for name, mib in before.items():
            if after[name] > mib + GROWTH_MIB:
                self.problems.append(f"{name} grew from {mib} to {after[name]} MiB {when}")

    async def _status(self) -> Any:
        async with self._session.get("/v1/stages") as response:
            return await response.json()


async def soak(server: Launcher, options: argparse.Namespace) -> list[str]:
    """Return what went wrong."""
    async with aiohttp.ClientSession(
        server.url, connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        run, start = Soak(server, session), time.monotonic()
        try:
            async with asyncio.timeout(options.seconds):
                await run.run(options.requests, options.clients, options.kills)
        except TimeoutError:
            run.problems.append("the run or a restart did not finish in time")
    print(f"{run.outcomes.total()} requests in {time.monotonic() - start:.0f} s:")
    print("  " + ", ".join(f"{run.outcomes[name]} {name}" for name in sorted(EXPECTED)))
    return run.problems + [
        f"{n} {name}" for name, n in run.outcomes.items() if name not in EXPECTED
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=600, help="the limit of the run")
    parser.add_argument("--family", default="qwen3_5_moe", help="of the random model")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        model = write_random_checkpoint(Path(folder), options.family)
        with serve(model, *FLAGS) as server:  # leaving it checks that nothing is left
            problems = asyncio.run(soak(server, options))
    if "Traceback" in server.log:
        problems.append(f"the log has a traceback:\n{server.log}")
    print("\n".join(problems) or "No slot, page or process lost, no client hung, memory flat.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
