"""Measures the real front end and driver around two fake stages.

    python -m benchmarks.front_end [--model MODEL] [--clients 64]

First the stages answer at once, and clients read all that they can. Then windows take a fixed
time, and the gaps in the streams are measured with and without a long prompt beside them.
Only the model's tokenizer and template are used.
"""

from __future__ import annotations

import argparse
import asyncio
import multiprocessing
import random
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import aiohttp
import numpy as np
import psutil

from stages.messages import PAGE_TOKENS, Capacity, Sample, Verdict, Window
from strata.hub import locate_model
from strata.server.app import make_app
from strata.server.core import Core
from strata.server.listener import bind, listening_aside
from strata.server.request import ServedModel
from strata.settings import resolve
from strata.text.model import text_model_from_folder
from tests.support.ring import fake_ring

CONTEXT_TOKENS = 1 << 17
LONG_PROMPT_TOKENS = 100_000
PACED_WINDOW_SECONDS = 0.02
SENTENCE = " the quick brown fox jumps over a lazy dog and then runs home"  # a token a word


class Reciter:
    """A runner whose last stage says `tokens` over and over, one for each slot in a window."""

    def __init__(self, tokens: list[int], seconds: float, width: int, is_last: bool) -> None:
        self._tokens, self._seconds, self._width, self._is_last = tokens, seconds, width, is_last

    def run(self, window: Window, residuals: Any) -> Verdict | np.ndarray:
        if not self._is_last:
            return np.zeros((window.rows, self._width), np.float32)
        if self._seconds and any(segment.outputs for segment in window.segments):
            time.sleep(self._seconds)
        samples = [
            [Sample(self._tokens[segment.end % len(self._tokens)])] * segment.outputs
            for segment in window.segments
        ]
        return Verdict(window.serial, samples, [])


def _serve(
    model: str, slots: int, seconds: float, listener: socket.socket, pipe: Connection
) -> None:
    text = text_model_from_folder(locate_model(model))
    capacity = Capacity(
        slots=slots,
        pages=4 * CONTEXT_TOKENS // PAGE_TOKENS,
        context_tokens=CONTEXT_TOKENS,
        window_rows=2048,
        step_rows=256,
    )
    runner = partial(Reciter, text.tokenizer.encode(SENTENCE), seconds)
    with fake_ring(2, 1, capacity=capacity, runner=runner) as client:
        engine = SimpleNamespace(config=resolve([], {}), failure=None, generate=client.generate)
        core = Core(engine, ServedModel("fake", text, 1 << 20, CONTEXT_TOKENS, {}))
        with listening_aside(make_app(core, on_loopback=True), listener):
            pipe.poll(None)


@contextmanager
def front_end(
    model: str, slots: int, window_seconds: float
) -> Iterator[tuple[str, psutil.Process]]:
    """Give the address and the process of a front end that is apart from the clients."""
    context = multiprocessing.get_context("spawn")
    theirs, ours = context.Pipe(duplex=False)
    with bind("127.0.0.1", 0) as listener:
        process = context.Process(
            target=_serve, args=(model, slots, window_seconds, listener, theirs)
        )
        process.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield url, psutil.Process(process.pid)
    finally:
        ours.close()
        process.join()


def _chat(text: str, tokens: int) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}


async def _stream(session: aiohttp.ClientSession, tokens: int) -> list[float]:
    """Return when each part of a streamed reply arrived."""
    body, parts = _chat("Hello", tokens) | {"stream": True}, []
    async with session.post("/v1/chat/completions", json=body) as response:
        async for part in response.content.iter_any():
            parts.append((time.perf_counter(), part))
    events = b"".join(part for _, part in parts)
    assert events.count(b'"content":" ') == tokens, events[-500:]
    return [when for when, _ in parts]


def _session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
    )


async def measure_rate(url: str, server: psutil.Process, clients: int, tokens: int) -> None:
    async with _session(url) as session:
        await _stream(session, 10)
        for _ in range(3):
            start, used = time.perf_counter(), sum(server.cpu_times()[:2])
            await asyncio.gather(*(_stream(session, tokens) for _ in range(clients)))
            seconds, used = time.perf_counter() - start, sum(server.cpu_times()[:2]) - used
            print(
                f"{clients} streams: {clients * tokens / seconds:,.0f} tokens/s, an event each; "
                f"the front end takes {used / (clients * tokens) * 1e6:.0f} us of CPU a token"
            )


async def measure_gaps(url: str, clients: int) -> None:
    text = " ".join(random.Random(0).choices(SENTENCE.split(), k=LONG_PROMPT_TOKENS))

    async def long_prompt(session: aiohttp.ClientSession) -> tuple[float, float, int]:
        await asyncio.sleep(3)
        start = time.perf_counter()
        async with session.post("/v1/chat/completions", json=_chat(text, 1)) as response:
            usage = (await response.json())["usage"]
        return start, time.perf_counter(), usage["prompt_tokens"]

    async with _session(url) as session:
        await _stream(session, 10)
        streams = (_stream(session, round(6 / PACED_WINDOW_SECONDS)) for _ in range(clients))
        (start, end, count), *arrivals = await asyncio.gather(long_prompt(session), *streams)
    assert all(times[-1] > end for times in arrivals), "the long prompt outlasted the streams"
    gaps = [gap for times in arrivals for gap in pairwise(times)]
    beside = max(b - a for a, b in gaps if b > start and a < end)
    before = max(b - a for a, b in gaps if start - 2 < a and b <= start)
    print(
        f"A prompt of {count:,} tokens is answered in {end - start:.2f} s. With windows of "
        f"{PACED_WINDOW_SECONDS * 1e3:.0f} ms, the longest gap in {clients} streams is "
        f"{before * 1e3:.0f} ms before it and {beside * 1e3:.0f} ms beside it"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=1000, help="in each reply")
    options = parser.parse_args()
    with front_end(options.model, options.clients, 0) as (url, server):
        asyncio.run(measure_rate(url, server, options.clients, options.tokens))
    with front_end(options.model, options.clients + 1, PACED_WINDOW_SECONDS) as (url, _):
        asyncio.run(measure_gaps(url, options.clients))


if __name__ == "__main__":
    main()
