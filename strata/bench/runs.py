"""One timed run of each kind of case."""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from msgspec import structs

from strata.bench import agents, figures
from strata.bench.cases import MODES, SHORTEST_PROMPT, Case, Workload
from strata.bench.client import BenchError, Client, Line, Reply
from strata.bench.results import Figures

_MOST_LENGTHENING = 8
_SURE_BIAS = 100
_SCHEMA_PROMPT = "List the open tickets."


class Runs:
    """Times cases on one server."""

    def __init__(self, client: Client, workload: Workload) -> None:
        self.client = client
        self.model = client.model()
        self.config = client.config()
        self._workload = workload
        self._sampling = workload.sampling
        # Unseeded, no run finds its prompt in a cache, not even in another benchmark's.
        self._random = random.Random()
        self._rounds: Counter[Case] = Counter()
        self._deep_prompts: dict[Case, list[int]] = {}
        self._lengthened: dict[Case, int] = {}  # the tokens that its streams now decode

    def time(self, case: Case) -> Figures:
        if case.slots > 1 and case.slots > (batch := self.config["settings"]["batch"]["effective"]):
            raise BenchError(f"it needs --batch {case.slots}, and the server runs with {batch}")
        if self._workload.seed is not None:
            self._random.seed(f"{self._workload.seed} {case} {self._rounds[case]}")
            self._sampling = {**self._sampling, "seed": self._random.getrandbits(31)}
            self._rounds[case] += 1
        match case.kind:
            case "prompt":
                return figures.of_prompt(self.ask(case), case.prompt_tokens)
            case "decode":
                return self._decode(case)
            case "text":
                return self.decode(self._workload.text, case.decode_tokens)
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

    def ask(self, case: Case, line: Line | None = None, prompt: list[int] | None = None) -> Reply:
        prompt = prompt or self._random_tokens(case.prompt_tokens)
        return self.client.complete(prompt, 1 + case.decode_tokens, self._sampling, line)

    def decode(self, prompt: list[int] | str, tokens: int, **options: Any) -> Figures:
        before = self.client.stages()
        reply = self.client.complete(prompt, 1 + tokens, {**self._sampling, **options})
        seconds = reply.arrivals[-1] - reply.arrivals[0]
        after = self.client.stages()
        found = figures.of_decode(reply, figures.per_window(seconds, before, after))
        return structs.replace(found, hit_rate=figures.hit_rate(before, after))

    def _decode(self, case: Case) -> Figures:
        prompt = self._random_tokens(case.prompt_tokens)
        options = MODES[case.mode] if case.mode else {}
        if case.mode == "schema":
            return self.decode(_SCHEMA_PROMPT, case.decode_tokens, **options)
        if self._workload.cache_depth and case.prompt_tokens > SHORTEST_PROMPT:
            prompt, options = self._deep_prompts.setdefault(case, prompt), {"cache_prompt": True}
        return self.decode(prompt, case.decode_tokens, **options)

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

        prompts = [self._random_tokens(case.prompt_tokens) for case in cases]  # in a fixed order

        def ask(case: Case, line: Line, prompt: list[int]) -> Reply:
            try:
                return self.ask(case, line, prompt)
            finally:
                line.begun.set()  # or a request that fails would be waited for

        with ThreadPoolExecutor(len(cases)) as pool:
            try:
                replies = [
                    pool.submit(ask, *each) for each in zip(cases, lines, prompts, strict=True)
                ]
                for line in lines:
                    line.begun.wait()
                yield replies
            finally:
                for line in lines:
                    line.hang_up.set()

    def _ask_cached(self, prompt: list[int], tokens: int) -> Reply:
        return self.client.complete(prompt, tokens, {**self._sampling, "cache_prompt": True})

    def _random_tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self.model.vocab_size), k=count)
