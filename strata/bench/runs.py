"""One timed run of each kind of case."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from msgspec import structs

from strata.bench import agents, figures
from strata.bench.cases import SHORTEST_PROMPT, Case
from strata.bench.client import BenchError, Client, Line, Reply
from strata.bench.results import Figures

_MOST_LENGTHENING = 8
_SURE_BIAS = 100


class Runs:
    """Times cases on one server. `sampling` goes into every request."""

    def __init__(self, client: Client, sampling: Mapping[str, float]) -> None:
        self.client = client
        self.model = client.model()
        self.config = client.config()
        self._sampling = sampling
        self._lengthened: dict[Case, int] = {}  # the tokens that its streams now decode

    def time(self, case: Case) -> Figures:
        if case.slots > 1 and case.slots > (batch := self.config["settings"]["batch"]["effective"]):
            raise BenchError(f"it needs --batch {case.slots}, and the server runs with {batch}")
        match case.kind:
            case "prompt":
                return figures.of_prompt(self.ask(case), case.prompt_tokens)
            case "decode":
                return self.decode(self._random_tokens(case.prompt_tokens), case.decode_tokens)
            case "repeat":
                return self._repeat(case)
            case "streams":
                return self._streams(case)
            case "stall":
                return self._stall(case)
            case "agents":
                return agents.replay(case, self._random_tokens, self._ask_cached)

    def notices(self) -> list[str]:
        return [
            f"{case} decode {tokens:,} tokens each, so that all of them decode together for "
            "long enough; the overall figure is of those"
            for case, tokens in self._lengthened.items()
        ]

    def ask(self, case: Case, line: Line | None = None) -> Reply:
        prompt = self._random_tokens(case.prompt_tokens)
        return self.client.complete(prompt, 1 + case.decode_tokens, self._sampling, line)

    def decode(self, prompt: list[int] | str, tokens: int, **options: Any) -> Figures:
        before = self.client.stages()
        reply = self.client.complete(prompt, 1 + tokens, {**self._sampling, **options})
        seconds = reply.arrivals[-1] - reply.arrivals[0]
        return figures.of_decode(reply, figures.per_window(seconds, before, self.client.stages()))

    def _repeat(self, case: Case) -> Figures:
        *head, token = self._random_tokens(case.prompt_tokens // 4 + 1)
        prompt = head + [token] * (case.prompt_tokens - len(head))
        return self.decode(prompt, case.decode_tokens, logit_bias={token: _SURE_BIAS})

    def _streams(self, case: Case) -> Figures:
        """Early streams decode while later prompts are read, so replies may have to be longer."""
        room = self.model.max_model_len - case.prompt_tokens - 1
        limit = min(room, _MOST_LENGTHENING * case.decode_tokens)
        least = max(case.decode_tokens // 2, 1)
        while True:
            tokens = self._lengthened.get(case, case.decode_tokens)
            replies, windows = self._together(structs.replace(case, decode_tokens=tokens))
            if found := figures.of_streams(replies, windows, least):
                return found
            if tokens >= limit:
                self._lengthened.pop(case, None)
                raise BenchError(
                    f"in replies of {tokens:,} tokens they did not decode {least:,} side by side"
                )
            self._lengthened[case] = min(2 * tokens, limit)

    def _together(self, case: Case) -> tuple[list[Reply], dict[str, float]]:
        """The replies, and the figures of the windows from the last start to the first end."""
        with self._running([case] * case.conversations) as replies:
            before, start = self.client.stages(), time.perf_counter()
            wait(replies, return_when=FIRST_COMPLETED)
            after, end = self.client.stages(), time.perf_counter()
            return [r.result() for r in replies], figures.per_window(end - start, before, after)

    def _stall(self, case: Case) -> Figures:
        endless = Case("decode", SHORTEST_PROMPT, self.model.max_model_len - SHORTEST_PROMPT - 1)
        with self._running([endless]) as (stream,):
            reply = self.ask(case)
        gap_ms = figures.longest_gap_ms(stream.result(), reply)
        return structs.replace(figures.of_prompt(reply, case.prompt_tokens), longest_gap_ms=gap_ms)

    @contextmanager
    def _running(self, cases: Sequence[Case]) -> Iterator[list[Future[Reply]]]:
        """Enters once every request has its first token, and hangs up on the way out."""
        lines = [Line() for _ in cases]

        def ask(case: Case, line: Line) -> Reply:
            try:
                return self.ask(case, line)
            finally:
                line.begun.set()  # or a request that fails would be waited for

        with ThreadPoolExecutor(len(cases)) as pool:
            try:
                replies = [pool.submit(ask, *each) for each in zip(cases, lines, strict=True)]
                for line in lines:
                    line.begun.wait()
                yield replies
            finally:
                for line in lines:
                    line.hang_up.set()

    def _ask_cached(self, prompt: list[int], tokens: int) -> Reply:
        return self.client.complete(prompt, tokens, {**self._sampling, "cache_prompt": True})

    def _random_tokens(self, count: int) -> list[int]:
        # Unseeded, so that no run, not even another benchmark's, finds its prompt in a cache.
        return random.choices(range(self.model.vocab_size), k=count)
