import asyncio
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec import structs

from strata.server.app import make_app
from strata.server.core import Core
from strata.server.listener import bind, listening_aside
from strata.server.request import ServedModel
from strata.settings import resolve
from strata.text.model import text_model_from_gguf
from tests.support.scripted import ScriptedEngine


@dataclass
class CountingEngine(ScriptedEngine):
    script: list = field(default_factory=lambda: [1] * 512)
    pause_seconds: float = 0.0
    lead: int = 0  # the tokens that a running job gets before the next one starts

    def __post_init__(self):
        self._door = asyncio.Lock()

    async def generate(self, job):
        async with aclosing(super().generate(job)) as outputs:
            async with self._door:
                for _ in range(min(self.lead, job.max_tokens)):
                    await asyncio.sleep(self.pause_seconds)
                    yield await anext(outputs)
            async for output in outputs:
                await asyncio.sleep(self.pause_seconds)
                yield structs.replace(output, drafted_tokens=6, accepted_tokens=5)

    async def stages(self):
        windows = sum(job.max_tokens - 1 for job in self.jobs)
        counters = {"decode_windows": windows, "decode_seconds": windows / 1000}
        counters["decode_rows"] = 4 * windows
        return {"stages": [{"device": "cpu", "device_model": "[red]Chip", **counters}] * 2}


@contextmanager
def serving(engine):
    """The URL of the real front end over a scripted engine."""
    text = text_model_from_gguf(Path("m.gguf"), {})
    app = make_app(Core(engine, ServedModel("m", text, 1000, 512, {})), on_loopback=True)
    with bind("127.0.0.1", 0) as listener, listening_aside(app, listener):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def server():
    """A scripted engine, and the flags that reach it."""
    engine = CountingEngine(resolve(["--api-key", "hunter2", "--batch", "4"], {}))
    with serving(engine) as url:
        yield engine, ("--url", f"{url}/v1", "--api-key", "hunter2")


@pytest.fixture
def launches(monkeypatch):
    """Puts scripted engines in the place of servers.

    `engines` has those that were started, and `prepare` may change each one first.
    """
    launches = SimpleNamespace(engines=[], prepare=lambda engine: None)

    @contextmanager
    def launched(commands, console):
        (words,) = commands
        launches.engines.append(engine := CountingEngine(resolve(words, {})))
        launches.prepare(engine)
        with serving(engine) as url:
            yield [url]

    monkeypatch.setattr("strata.bench.measure.launched", launched)
    return launches
