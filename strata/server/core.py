"""Runs checked choices on the engine, and turns its tokens into events."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING

from strata.driver.protocol import Job
from strata.server.events import Delta, Ending
from strata.server.request import Choice, ServedModel
from strata.text.reply import ReplyDecoder

if TYPE_CHECKING:
    from strata.cluster.engine import Engine

Deltas = AsyncGenerator[Delta, None]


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
        job = Job(
            id=next(self._job_ids),
            prompt=choice.prompt,
            max_tokens=choice.max_tokens,
            sampling=choice.sampling,
            stop_tokens=choice.stop_tokens,
            cache_prompt=choice.cache_prompt,
            boundaries=choice.boundaries,
        )
        decoder = ReplyDecoder(
            self.model.text.tokenizer, choice.stop_tokens, choice.stop_strings, choice.phase
        )
        reply_tokens = 0
        async with aclosing(self.engine.generate(job)) as outputs:
            async for output in outputs:
                tokens = [sample.token for sample in output.samples]
                reasoning, content, offsets = decoder.feed(tokens, last=output.finish is not None)
                samples = output.samples[: len(offsets)]
                reply_tokens += len(samples)
                if decoder.stopped or output.finish:
                    break
                yield Delta(choice.index, reasoning, content, samples, offsets, None)
        # The job is over by now, so a slow reader of the last delta does not keep it running.
        ending = Ending(
            reason="length" if output.finish == "length" and not decoder.stopped else "stop",
            prompt_tokens=len(choice.prompt),
            reply_tokens=reply_tokens,
            last_output=output,
        )
        yield Delta(choice.index, reasoning, content, samples, offsets, ending)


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
