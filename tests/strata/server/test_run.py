"""The two commands from start to finish, on real files and a scripted engine."""

import asyncio
import io
import json
import os
import queue
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest
from rich.console import Console

from stages.errors import StrataError
from strata.server import run
from strata.server.listener import PortError, bind
from strata.settings import resolve
from tests.support.engine import wait_until
from tests.support.models import write_random_checkpoint
from tests.support.scripted import HANG, ScriptedEngine
from tests.support.text import TURN_END, write_text_files


class Log(io.StringIO):
    def __init__(self):
        super().__init__()
        self.ready = queue.Queue()

    def write(self, text):
        if url := re.search(r"http://127\.0\.0\.1:(\d+)", text):
            self.ready.put(int(url[1]))
        return super().write(text)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = write_random_checkpoint(tmp_path_factory.mktemp("saved"), "llama", vocab_size=320)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    return write_text_files(folder)


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "my-model")


@pytest.fixture
def engine(monkeypatch):
    engine = ScriptedEngine(None)

    @contextmanager
    def start_engine(checkpoint, config, console, on_settled, vocabulary=None):
        engine.config = config.settle("max-context", 64)
        on_settled(engine.config)
        try:
            yield engine
        finally:
            engine.failure = "stopped"

    monkeypatch.setattr(run, "start_engine", start_engine)
    return engine


def get(port, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, json.load(response)


def generate(model, prompt, **options):
    log = Log()
    run.generate_reply(resolve([str(model)], {}), Console(file=log), id, prompt, **options)
    return log.getvalue()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_serve_from_loading_to_a_signal(model, engine, tmp_path, monkeypatch, number):
    monkeypatch.setattr("strata.server.door.DRAIN_SECONDS", 0.01)
    (tmp_path / "a.json").write_text('{"sampling": {"top_k": 3, "top_p": 0.5}}')
    config = resolve([str(model), "--port", "0", "--config", str(tmp_path / "a.json")], {})
    engine.script, log = [HANG], Log()

    def while_loading(settled):
        status, reply = get(settled.settings.port, "/health")
        assert (status, reply["error"]["message"]) == (503, "the model is loading")

    def visit():
        port = log.ready.get(timeout=30)
        connection = HTTPConnection("127.0.0.1", port, timeout=30)
        try:
            assert get(port, "/v1/config")[1]["settings"]["port"]["effective"] == port
            (listed,) = get(port, "/v1/models")[1]["data"]
            assert (listed["id"], listed["max_model_len"]) == ("my-model", 64)
            connection.request("POST", "/v1/completions", '{"prompt": [5], "top_p": 0.9}')
            engine.wait_until_running(1)
        finally:
            os.kill(os.getpid(), number)
        return connection

    with ThreadPoolExecutor(1) as thread:
        visitor = thread.submit(visit)
        run.serve(config, Console(file=log), while_loading)
        visitor.result().close()
    assert (engine.running, engine.failure) == (0, "stopped")
    sampling = engine.jobs[0].sampling
    # From the model, the config file and the request.
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.7, 3, 0.9)
    bind("127.0.0.1", engine.config.settings.port).close()


@pytest.mark.parametrize("impatient", [False, True])
def test_a_signal_lets_open_requests_finish_and_a_second_ends_them(
    model, engine, monkeypatch, impatient
):
    monkeypatch.setattr("strata.server.door.DRAIN_SECONDS", 600)
    log, go_on, scripted = Log(), threading.Event(), engine.generate
    engine.script = [5, TURN_END]

    async def generate(job):
        async for output in scripted(job):
            while not go_on.is_set():
                await asyncio.sleep(0.01)
            yield output

    def visit():
        port = log.ready.get(timeout=30)
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("POST", "/v1/completions", '{"prompt": [5]}')
            engine.wait_until_running(1)
            os.kill(os.getpid(), signal.SIGTERM)
            refusing = wait_until(lambda: get(port, "/health")[0] == 503)
            os.kill(os.getpid(), signal.SIGINT) if impatient else go_on.set()
            try:
                return refusing, connection.getresponse().status
            except ConnectionError:
                return refusing, None

    engine.generate = generate
    with ThreadPoolExecutor(1) as thread:
        visitor = thread.submit(visit)
        run.serve(resolve([str(model), "--port", "0"], {}), Console(file=log), id)
        assert visitor.result() == (True, None if impatient else 200)


def test_sigterm_while_loading_unwinds(model, engine):
    config = resolve([str(model), "--port", "0"], {})
    with pytest.raises(KeyboardInterrupt):
        run.serve(config, Console(file=Log()), lambda _: signal.raise_signal(signal.SIGTERM))
    bind("127.0.0.1", engine.config.settings.port).close()


def test_a_taken_port_fails_before_the_model_is_opened(tmp_path):
    with bind("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        config = resolve([str(tmp_path), "--port", str(port)], {})
        with pytest.raises(PortError, match=f"port {port} on 127.0.0.1 is already in use"):
            run.serve(config, Console(file=Log()), id)


def test_bad_input_fails_before_the_engine_starts(model, engine):
    with pytest.raises(StrataError, match="empty"):
        generate(model, "", raw=True)
    (model / "tokenizer.json").write_text("{")
    with pytest.raises(StrataError, match=r"tokenizer\.json is damaged"):
        generate(model, "Hello")
    assert engine.config is None


@pytest.mark.parametrize("raw", [False, True])
def test_generate_prints_the_reply_and_logs_the_timings(model, engine, text, capsys, raw):
    engine.script = [*text.tokenizer.encode("[b]Hello\t🦩"), TURN_END]
    log = generate(model, "Hello", temperature=0, seed=4, raw=raw)
    assert capsys.readouterr().out == "[b]Hello\t🦩\n"
    assert f"reply: {len(engine.script)} tokens, 100.0 tokens/s" in log
    (job,) = engine.jobs
    assert (job.sampling.temperature, job.sampling.seed) == (0, 4)
    assert (job.prompt == text.tokenizer.encode("Hello")) == raw


@pytest.mark.parametrize("window", [1, 100])
def test_generate_shows_thinking_between_its_tags(model, engine, text, capsys, window):
    (model / "chat_template.jinja").write_text("{# </think> #}<think>\n\n")
    engine.script, engine.window = [*text.tokenizer.encode("Hm</think>Hello"), TURN_END], window
    generate(model, "Hello")
    assert capsys.readouterr().out == "<think>\nHm\n</think>\n\nHello\n"


def test_generate_without_a_tokenizer_takes_and_prints_ids(model, engine, capsys):
    (model / "tokenizer.json").unlink()
    engine.script = [7, 8, 9]
    generate(model, "[4, 5 6]", max_tokens=2)
    assert (engine.jobs[0].prompt, capsys.readouterr().out) == ([4, 5, 6], "7 8\n")
    with pytest.raises(StrataError, match="token ids"):
        generate(model, "Hello")
