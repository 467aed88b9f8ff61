"""The rows of the table in docs/performance.md, under the servers that time them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from strata.bench.cases import DECODE_TOKENS, SHORTEST_PROMPT, STREAM_PROMPT_TOKENS, Case
from strata.settings import SettingsError

WINDOW_ROWS = 4


class Row(NamedTuple):
    letter: str
    work: str
    case: Case
    target: float  # on an H100
    recorded_peer: float  # llama.cpp f5e6915c2 on an H100
    peer_flags: str = ""
    per_window: bool = False  # its figures are milliseconds a window, and not tokens a second
    peer_serves: bool = False


class Server(NamedTuple):
    model: str
    preset: str
    router_skew: float
    flags: Mapping[str, object]
    rows: Sequence[Row]


_DECODE = Case("decode", SHORTEST_PROMPT, DECODE_TOKENS)
_DEEP = Case("decode", 16_384, DECODE_TOKENS)
_LONG = Case("decode", SHORTEST_PROMPT, 384)  # a warm-up of this length fills an expert cache
_PROMPT = Case("prompt", 4096)
_STREAMS = Case("streams", STREAM_PROMPT_TOKENS, DECODE_TOKENS, 32)

_PLAIN = {"spec": 0, "batch": 1}
_DRAFTS = {"spec": WINDOW_ROWS, "spec-policy": "always", "suffix-draft": 0, "lookup-chain": 0}
# With a saved profile, a run would start from what the last one learnt. As llama.cpp's rows do,
# these set little aside for a context that they never reach.
_IN_24_GIB = {**_PLAIN, "vram-limit-mib": 24_576, "expert-profile": "off", "max-context": 8192}
_PEER_CACHE = "-ncmoe 48 -lm none -ub 512 --moe-cache-mib"

_FLASH_NEXT = ("Flash-Next IQ3_S", "qwen3.8-flash-next", 0.0)
_SKEWED = ("Flash-Next IQ3_S in 24 GiB", "qwen3.8-flash-next", 0.35)
_QWEN36 = ("Qwen3.6-35B-A3B UD-Q4_K_M", "qwen3.6-35b-a3b", 0.0)

_A = Row("A", "Decode", _DECODE, 250, 106.7)
_B = Row("B", "Decode at depth 16,384", _DEEP, 225, 96.3)
_C = Row("C", "A 4-row window", _DECODE, 6.3, 12.7, per_window=True)
_D = Row("D", "A prompt of 4,096", _PROMPT, 11_200, 5576)
_E = Row("E", "Decode", _LONG, 137, 68.2, f"{_PEER_CACHE} 18872", peer_serves=True)
_HALF_ON_CPU = f"{_PEER_CACHE} 14986 --moe-cache-cpu-share 0.5"
_F = Row("F", "Decode, misses on the CPU", _LONG, 85, 56.5, _HALF_ON_CPU, peer_serves=True)
_G = Row("G", "A prompt of 4,096", _PROMPT, 5400, 2698, "-ncmoe 34 -lm none")
_H = Row("H", "Decode", _DECODE, 460, 229.6)
_I = Row("I", "A 4-row window", _DECODE, 3.6, 6.4, per_window=True)
_J = Row("J", "A prompt of 4,096", _PROMPT, 30_000, 11_719, "-ub 2048")
_K = Row("K", "Decode of 32 streams", _STREAMS, 2900, 1441)

SERVERS = (
    Server(*_FLASH_NEXT, _PLAIN, (_A, _B, _D)),
    Server(*_FLASH_NEXT, {**_DRAFTS, "batch": 1}, (_C,)),
    Server(*_SKEWED, _IN_24_GIB, (_E, _G)),
    Server(*_SKEWED, {**_IN_24_GIB, "pcie-frac": 0}, (_F,)),
    Server(*_QWEN36, {**_PLAIN, "batch": _STREAMS.slots}, (_H, _J, _K)),
    Server(*_QWEN36, {**_DRAFTS, "batch": 1}, (_I,)),
)


def servers_for(letters: str | None) -> list[Server]:
    """Each with only the rows that `letters` names. None: all."""
    known = {row.letter for server in SERVERS for row in server.rows}
    chosen = known if letters is None else {word.strip() for word in letters.upper().split(",")}
    if not chosen <= known:
        raise SettingsError(
            f"--rows needs letters from {min(known)} to {max(known)}, such as A,C, not {letters!r}"
        )
    cut = (s._replace(rows=[row for row in s.rows if row.letter in chosen]) for s in SERVERS)
    return [server for server in cut if server.rows]
