"""`strata serve` and `strata generate`, from the settings to a clean exit."""

from __future__ import annotations

import asyncio
import ipaddress
import re
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from stages.weights.checkpoint import Checkpoint, open_checkpoint
from strata.cluster.engine import Engine, start_engine
from strata.hub import locate_model
from strata.server.app import make_app, make_loading_app
from strata.server.core import Core
from strata.server.door import DRAIN_SECONDS, Door
from strata.server.listener import bind, listening, listening_aside
from strata.server.request import Request, ServedModel
from strata.server.terminal import print_reply, read_prompt
from strata.settings import Config
from strata.text.model import text_model_from_folder, text_model_from_gguf
from strata.text.sampling import SamplingOptions

OnSettled = Callable[[Config], None]


def serve(config: Config, console: Console, on_settled: OnSettled) -> None:
    """Serves until SIGINT or SIGTERM."""
    with _sigterm_interrupts(), ExitStack() as stack:
        listener = stack.enter_context(bind(config.settings.host, config.settings.port))
        if config.settings.port == 0:
            config = config.settle("port", listener.getsockname()[1], None)
        with listening_aside(make_loading_app(), listener):
            checkpoint, config, model = _open_model(config, console)
            vocabulary = model.vocabulary()
            engine = stack.enter_context(
                start_engine(checkpoint, config, console, on_settled, vocabulary=vocabulary)
            )
        core = _core(engine, model)
        if vocabulary:
            _ = (
                core.model.grammar_tokenizer
            )  # built now: that takes a second, which streams would feel
        asyncio.run(_serve_until_signal(core, listener, console))


def generate_reply(
    config: Config,
    console: Console,
    on_settled: OnSettled,
    prompt: str,
    *,
    max_tokens: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    raw: bool = False,
) -> None:
    """Streams one reply to stdout. `raw` skips the chat template."""
    with _sigterm_interrupts():
        checkpoint, config, model = _open_model(config, console)
        request = Request(
            prompts=[read_prompt(model.text, prompt, raw)],
            max_tokens=max_tokens,
            sampling=SamplingOptions(temperature=temperature, seed=seed).chosen(),
        )
        model.prepare(request)  # a bad prompt fails here, before the weights load
        with start_engine(checkpoint, config, console, on_settled) as engine:
            asyncio.run(print_reply(_core(engine, model), request, console))


def _open_model(config: Config, console: Console) -> tuple[Checkpoint, Config, ServedModel]:
    """All that can fail without loading a weight."""
    settings = config.settings
    assert settings.model, "the command line asks for a model"
    checkpoint = open_checkpoint(locate_model(settings.model))
    config = config.for_model(checkpoint.spec)
    if checkpoint.is_gguf:
        text = text_model_from_gguf(checkpoint.path, checkpoint.metadata)
    else:
        text = text_model_from_folder(checkpoint.path)
    if text.tokenizer is None:
        console.print("The model has no tokenizer, so prompts and replies are token ids.")
    model = ServedModel(
        name=settings.model_name or _model_name(settings.model),
        text=text,
        vocab=checkpoint.spec.vocab,
        context_tokens=checkpoint.spec.context,
        sampling={**text.sampling, **settings.sampling},
    )
    return checkpoint, config, model


def _model_name(model: str) -> str:
    """A hub name as given. A path loses its folders, which are not the clients' business."""
    path = Path(model).expanduser()
    if not path.exists():
        return model
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", path.name or path.resolve().name)


def _core(engine: Engine, model: ServedModel) -> Core:
    context_tokens = int(engine.config.settings.max_context)
    return Core(engine, replace(model, context_tokens=context_tokens, vision=engine.vision))


async def _serve_until_signal(core: Core, listener: socket.socket, console: Console) -> None:
    door, stop = Door(), asyncio.Event()

    def on_signal() -> None:
        if stop.is_set():
            door.evict()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    address, port = listener.getsockname()[:2]
    app = make_app(core, on_loopback=ipaddress.ip_address(address).is_loopback, door=door)
    async with listening(app, listener):
        host = core.engine.config.settings.host
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        ready = f"Ready: serving {core.model.name} at {url}"
        console.print(ready, markup=False, emoji=False, highlight=False, soft_wrap=True)
        await stop.wait()
        if door.requests:
            console.print(
                f"Stopping: open requests get {DRAIN_SECONDS:.0f} s. A second signal ends them."
            )
        await door.drain()


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """Makes SIGTERM unwind the stack as Ctrl-C does, so that the actors are stopped."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
