"""Times the same work on a build of llama.cpp."""

from __future__ import annotations

import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from statistics import median
from typing import Any

import msgspec
from msgspec import Struct, structs
from rich.console import Console

from strata.bench.cases import SHORTEST_PROMPT, Case, Workload
from strata.bench.client import BenchError, Client, Timings
from strata.bench.launch import end_with_parent, stop
from strata.bench.results import PeerResult, Result
from strata.cluster import devices
from strata.settings import Config, SettingsError

_BATCH_TOKENS = 4096
_SHORT_TOKENS = 16
_SHORT_WARM_UPS, _SHORT_REPEATS = 3, 20  # its first runs of a new size capture graphs
_BYTE_TOKENS = 256  # the first of a synthetic tokenizer


class _BenchLine(Struct):
    samples_ts: list[float]


class _BatchedLine(Struct):
    speed_tg: float


class _Completion(Struct):
    timings: Timings


class Peer:
    """`flags` go after the usual ones, and win over them."""

    def __init__(self, folder: str, config: Config) -> None:
        folder = os.path.expanduser(folder)  # noqa: PTH111 (Path's own raises on an unknown user)
        self._search_path = os.pathsep.join(f"{folder}{end}" for end in ("", "/bin", "/build/bin"))
        if not shutil.which("llama-bench", path=self._search_path):
            raise SettingsError(
                f"--peer needs a build of llama.cpp, and {folder} has no llama-bench"
            )
        settings = config.settings
        threads = settings.pool_workers
        if threads == "auto":
            threads = devices.usable_cores(devices.host_cores())
        gpu_layers = 0 if set(settings.devices) == {"cpu"} else 99
        self._usual = {"-ngl": gpu_layers, "-fa": 1, "-t": threads}

    def time(self, model: str, case: Case, repeats: int, flags: str = "") -> PeerResult:
        if case.kind == "streams":
            return self._batched(model, case, repeats, flags)
        if case.kind not in ("decode", "prompt") or case.mode:
            raise BenchError("llama.cpp's benchmarks have no such case")
        warm_ups = 0  # beyond its own
        if case.kind == "decode":
            depth = case.prompt_tokens if case.prompt_tokens > SHORTEST_PROMPT else 0
            work = {"-p": 0, "-n": case.decode_tokens, "-d": depth}
        else:
            work = {"-p": case.prompt_tokens, "-n": 0, "-b": _BATCH_TOKENS, "-ub": _BATCH_TOKENS}
            if case.prompt_tokens <= _SHORT_TOKENS:
                warm_ups, repeats = _SHORT_WARM_UPS, max(repeats, _SHORT_REPEATS)
        options = {**work, "-r": warm_ups + repeats, "-o": "jsonl"}
        command = self._command("llama-bench", model, options, flags)
        return PeerResult(median(_run(command, _BenchLine)[0].samples_ts[warm_ups:]), command)

    def time_served(self, model: str, workload: Workload, flags: str) -> PeerResult:
        """Decodes on its server, which alone has the expert cache. The model needs a tokenizer."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = {"--host": "127.0.0.1", "--port": port, "-c": _BATCH_TOKENS, "-np": 1}
        command = self._command("llama-server", model, options, flags)
        client = Client(f"http://127.0.0.1:{port}", None)
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            child = subprocess.Popen(
                command, stdout=log, stderr=log, text=True, preexec_fn=end_with_parent
            )
            try:
                if not _await_health(client, child):
                    log.seek(0)
                    raise _failure(command, child.returncode, log.read())
                speeds = [_served_speed(client, workload) for _ in range(1 + workload.repeats)]
            finally:
                stop([child])
        return PeerResult(median(speeds[1:]), command)

    def add_to(self, result: Result, model: str, console: Console) -> None:
        for index, entry in enumerate(result.cases):
            try:
                with console.status(f"llama.cpp: {entry.case}"):
                    found = self.time(model, entry.case, result.repeats)
                result.cases[index] = structs.replace(entry, peer=found)
            except BenchError as error:
                result.faults.append(f"{entry.case}: {error}")

    def _batched(self, model: str, case: Case, repeats: int, flags: str) -> PeerResult:
        tokens = case.prompt_tokens + case.decode_tokens
        options = {
            "-c": case.conversations * (1 << (tokens - 1).bit_length()),
            "-b": _BATCH_TOKENS,
            "-ub": _BATCH_TOKENS,
            "-npp": case.prompt_tokens,
            "-ntg": case.decode_tokens,
            "-npl": ",".join([str(case.conversations)] * (1 + repeats)),
            "--output-format": "jsonl",
        }
        command = self._command("llama-batched-bench", model, options, flags)
        lines = _run(command, _BatchedLine)
        return PeerResult(median(line.speed_tg for line in lines[-repeats:]), command)

    def _command(self, name: str, model: str, options: dict[str, Any], flags: str) -> list[str]:
        if not (program := shutil.which(name, path=self._search_path)):
            raise BenchError(f"the build of llama.cpp has no {name}")
        # llama-bench would take a flag that is given twice for two benchmarks.
        words = flags.split()
        merged = {"-m": model, **self._usual, **options}
        merged |= zip(words[::2], words[1::2], strict=True)
        return [program, *(str(word) for pair in merged.items() for word in pair)]


def _run[T](command: Sequence[str], kind: type[T]) -> list[T]:
    """The JSON lines that it prints, of which there is at least one."""
    try:
        run = subprocess.run(
            command, capture_output=True, text=True, errors="replace", preexec_fn=end_with_parent
        )
        texts = [line for line in run.stdout.splitlines() if line.startswith("{")]
        if run.returncode or not texts:
            raise _failure(command, run.returncode, run.stderr)
        return [msgspec.json.decode(text, type=kind) for text in texts]
    except (OSError, msgspec.DecodeError) as error:
        raise BenchError(f"no figures from {command[0]}: {error}") from None


def _failure(command: Sequence[str], code: int, log: str) -> BenchError:
    last = " ".join(log.strip().splitlines()[-3:])
    return BenchError(f"{command[0]} gave no figures and ended with code {code}: {last}")


def _await_health(client: Client, child: subprocess.Popen[str]) -> bool:
    while child.poll() is None:
        with suppress(BenchError):
            client.fetch("/health", dict)
            return True
        time.sleep(0.1)
    return False


def _served_speed(client: Client, workload: Workload) -> float:
    (case,) = workload.cases
    fields = {
        "prompt": random.choices(range(_BYTE_TOKENS, 2 * _BYTE_TOKENS), k=case.prompt_tokens),
        # It answers 500 to a reply that is not UTF-8, so the lone bytes are banned.
        "logit_bias": [[token, False] for token in range(_BYTE_TOKENS)],
        "n_predict": case.decode_tokens,
        "ignore_eos": True,
        "cache_prompt": False,
        "min_p": 0,
        **workload.sampling,
    }
    return client.fetch("/completion", _Completion, fields).timings.predicted_per_second
