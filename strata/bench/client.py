"""A small blocking HTTP client, so that little but the server is timed."""

from __future__ import annotations

import http.client
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from threading import Event
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from stages.errors import StrataError
from strata.settings import SettingsError

SILENCE_SECONDS = 600


class BenchError(StrataError):
    """The server could not be started or timed."""


class Model(Struct):
    id: str
    max_model_len: int
    vocab_size: int


class _CachedLayer(Struct):
    hits: int
    fetches: int
    cpu_misses: int
    helper_hits: int = 0


class ExpertCache(Struct):
    layers: list[_CachedLayer]


class Stage(Struct):
    device: str
    decode_rows: int
    decode_windows: int
    decode_seconds: float
    device_model: str
    skipped_windows: int = 0  # decode windows that held nothing but failed guesses
    cpus: list[int] = []  # its own; empty if it shares them
    pid: int = 0
    expert_cache: ExpertCache | None = None


class Timings(Struct, frozen=True):
    """The server's own figures."""

    prompt_per_second: float = 0.0
    predicted_per_second: float = 0.0
    cache_n: int = 0
    draft_n: int = 0
    draft_n_accepted: int = 0
    guess_n: int = 0
    guess_n_held: int = 0


class Reply(Struct):
    """Times are on the client's `time.perf_counter`."""

    sent: float
    arrivals: list[float]  # one for each token
    timings: Timings  # all 0 if the client hung up
    tokens: list[int] = []


class Line:
    """Joins a request that runs on one thread to the thread that watches it."""

    def __init__(self) -> None:
        self.begun = Event()  # its first token has come
        self.hang_up = Event()  # set this to end it at its next token


class _Choice(Struct):
    token_ids: list[int] = []  # a chat opens with none


class _Error(Struct):
    message: str


class _Event(Struct):
    choices: list[_Choice] = []
    timings: Timings | None = None
    error: _Error | None = None


class _Models(Struct):
    data: tuple[Model]


class _Stages(Struct):
    stages: list[Stage]


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url)
            secure = {"http": False, "https": True}[parts.scheme]
            if not parts.hostname or parts.username or parts.port == 0:
                raise ValueError
        except (KeyError, ValueError):
            raise SettingsError("--url needs an address such as http://127.0.0.1:8080") from None
        self._connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        self._address = parts.netloc
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def model(self) -> Model:
        return self.fetch("/v1/models", _Models).data[0]

    def stages(self) -> list[Stage]:
        return self.fetch("/v1/stages", _Stages).stages

    def devices(self) -> list[str]:
        return [f"{stage.device_model} ({stage.device})" for stage in self.stages()]

    def config(self) -> dict[str, Any]:
        return self.fetch("/v1/config", dict[str, Any])

    def complete(
        self,
        prompt: list[int] | str,
        tokens: int,
        options: Mapping[str, Any],
        line: Line | None = None,
    ) -> Reply:
        """`options` are further fields of the request. Unless they say so, no prefix is reused."""
        path = "/v1/completions"
        fields: dict[str, Any] = {"prompt": prompt, "ignore_eos": True}
        if "response_format" in options:  # only a chat takes one
            path = "/v1/chat/completions"
            fields = {"messages": [{"role": "user", "content": prompt}], "enable_thinking": False}
        fields |= {"max_tokens": tokens, "cache_prompt": False, **options}
        body = msgspec.json.encode(fields | {"stream": True, "return_token_ids": True})
        sent = time.perf_counter()
        with self._open(path, body) as response:
            texts, hung_up = _read_events(response, line or Line())  # parsed once off the clock
            events = [(moment, msgspec.json.decode(text, type=_Event)) for moment, text in texts]
        arrivals = [moment for moment, e in events for c in e.choices for _ in c.token_ids]
        last = events[-1][1] if events else _Event()
        if last.error or not (hung_up or (last.timings and len(arrivals) == tokens)):
            cause = f": {last.error.message}" if last.error else ""
            raise BenchError(f"the reply ended after {len(arrivals)} of {tokens} tokens{cause}")
        ids = [token for _, e in events for c in e.choices for token in c.token_ids]
        return Reply(sent, arrivals, last.timings or Timings(), ids)

    def fetch[T](self, path: str, kind: type[T], fields: Mapping[str, Any] | None = None) -> T:
        """A GET, or with `fields` a POST."""
        with self._open(path, msgspec.json.encode(fields) if fields else None) as response:
            return msgspec.json.decode(response.read(), type=kind)

    @contextmanager
    def _open(self, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        place = f"{self._address}{self._prefix}{path}"
        try:
            with closing(self._connect(self._address, timeout=SILENCE_SECONDS)) as connection:
                method = "GET" if body is None else "POST"
                connection.request(method, self._prefix + path, body, self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    said = " ".join(response.read(500).decode(errors="replace").split())
                    raise BenchError(f"{place} answered {response.status}: {said}")
                yield response
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise BenchError(f"no answer from {place}: {error}") from None
        except msgspec.DecodeError as error:
            raise BenchError(f"{place} does not answer as Strata does: {error}") from None


def _read_events(response: Iterable[bytes], line: Line) -> tuple[list[tuple[float, bytes]], bool]:
    """Return each event with the time that it came, and whether the client hung up."""
    events = []
    for text in response:
        if text.startswith(b"data: {"):
            last = line.hang_up.is_set()  # before the clock, so that the last event follows it
            events.append((time.perf_counter(), text.removeprefix(b"data: ")))
            if len(events) == 1:
                line.begun.set()
            if last:
                return events, True
    return events, False
