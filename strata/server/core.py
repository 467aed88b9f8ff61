"""Runs checked choices on the engine, and turns its tokens into events."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING

from msgspec.structs import replace

from strata.driver.protocol import Job, Output
from strata.server.events import Delta, Ending
from strata.server.request import Choice, ServedModel
from strata.text.errors import GrammarError
from strata.text.grammar import meets_grammar
from strata.text.reply import ReplyDecoder

if TYPE_CHECKING:
    from strata.cluster.engine import Engine

Deltas = AsyncGenerator[Delta, None]
_COUNTERS = ("drafted_tokens", "accepted_tokens", "guesses", "held_guesses")


class Core:
    def __init__(self, engine: Engine, model: ServedModel) -> None:
        self.engine = engine
        self.model = model
        self._job_ids = itertools.count()

    def run(self, choices: Sequence[Choice]) -> Deltas:
        """Each choice's last delta has an ending. Closing the stream cancels what is unfinished."""
        streams = [self._reply(choice) for choice in choices]
        return streams[0] if len(streams) == 1 else _interleave(streams)

    async def _reply(self, choice: Choice) -> Deltas:
        """One job, and a second one for the answer if the thinking runs over its budget."""
        decoder = ReplyDecoder(
            self.model.text.tokenizer,
            choice.stop_tokens,
            choice.stop_strings,
            choice.phase,
            choice.toolbox,
            choice.overtime,
        )
        job, earlier, reply_tokens = self._first_job(choice), None, 0
        while True:
            used: list[int] = []
            async with aclosing(self.engine.generate(job)) as outputs:
                async for output in outputs:
                    tokens = [sample.token for sample in output.samples]
                    parts, offsets = decoder.feed(tokens, last=output.finish is not None)
                    used += tokens[: len(offsets)]
                    delta = Delta(
                        choice.index, parts, output.samples[: len(offsets)], offsets, None
                    )
                    if decoder.stopped or decoder.over_budget or output.finish:
                        break
                    yield delta
            # The job is over by now, so a slow reader of its last delta does not keep it running.
            reply_tokens += len(used)
            if not decoder.over_budget:
                break
            yield replace(delta, parts=parts + decoder.end_thinking())
            job, earlier = self._answer_job(choice, job, used), output
        cut_off = output.finish == "length" and not decoder.stopped
        if job.grammar and not (cut_off or decoder.stopped):
            await asyncio.to_thread(self._check_reply, job.grammar, used[:-1])
        ending = Ending(
            reason="length" if cut_off else "tool_calls" if decoder.called else "stop",
            stop_string=decoder.stop_string,
            prompt_tokens=len(choice.prompt),
            reply_tokens=reply_tokens,
            thinking_tokens=decoder.thinking_tokens,
            last_output=_sum_outputs(earlier, output) if earlier else output,
        )
        yield replace(delta, ending=ending)

    def _first_job(self, choice: Choice) -> Job:
        return Job(
            id=next(self._job_ids),
            prompt=choice.prompt,
            max_tokens=choice.max_tokens,
            sampling=choice.sampling,
            stop_tokens=choice.stop_tokens,
            cache_prompt=choice.cache_prompt,
            boundaries=choice.boundaries,
            images=choice.images,
            grammar=choice.grammar.reply if choice.grammar else None,
        )

    def _answer_job(self, choice: Choice, first: Job, thinking: list[int]) -> Job:
        added = thinking + choice.end_of_thinking
        return replace(
            first,
            id=next(self._job_ids),
            prompt=first.prompt + added,
            max_tokens=first.max_tokens - len(added),
            grammar=choice.grammar.answer if choice.grammar else None,
        )

    def _check_reply(self, grammar: str, tokens: list[int]) -> None:
        """The last stage forces a stop token when its matcher fails."""
        if not meets_grammar(grammar, self.model.grammar_tokenizer, tokens):
            raise GrammarError("the reply ended before it met its schema; try a simpler schema")


def _sum_outputs(thinking: Output, answer: Output) -> Output:
    """The two jobs' totals, as if they had been one."""
    return replace(
        thinking,
        decode_seconds=thinking.decode_seconds + answer.prompt_seconds + answer.decode_seconds,
        **{name: getattr(thinking, name) + getattr(answer, name) for name in _COUNTERS},
    )


async def _interleave(streams: Sequence[Deltas]) -> Deltas:
    """Deltas as they come. A fault in one stream ends them all."""
    arrivals: asyncio.Queue[Delta | Exception] = asyncio.Queue()

    async def forward(stream: Deltas) -> None:
        try:
            async for delta in stream:
                arrivals.put_nowait(delta)
        except Exception as error:
            arrivals.put_nowait(error)

    tasks = [asyncio.create_task(forward(stream)) for stream in streams]
    try:
        unfinished = len(streams)
        while unfinished:
            arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            unfinished -= arrival.ending is not None
            yield arrival
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
