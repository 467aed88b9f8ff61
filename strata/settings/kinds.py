"""The kinds of value that a setting can hold: how each is read, bounded and described.

Every source hands its values over as text, so a value means the same wherever it is written.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Final

AUTO: Final = "auto"
HIDDEN = "<hidden>"


def as_text(value: Any) -> str:
    """A value as it is written on the command line."""
    match value:
        case bool():
            return "on" if value else "off"
        case None | [] | "":
            return "none"
        case [*items]:
            return ",".join(map(as_text, items))
        case Mapping():
            return ",".join(f"{key}={as_text(item)}" for key, item in value.items()) or "none"
        case float():
            return repr(value).removesuffix(".0")
    return str(value)


def by_stage(values: Sequence[Any]) -> Any:
    """The one value that the stages share, else each one's. None: a stage that has none."""
    distinct = set(values) - {None}
    return tuple(values) if len(distinct) > 1 else next(iter(distinct), None)


def of_stage(value: Any, stage: int) -> Any:
    return value[stage] if isinstance(value, tuple) else value


class Kind:
    metavar: ClassVar[str] = "TEXT"
    bare: Any = None  # what the flag means with no value after it; None: it needs one

    @property
    def range(self) -> str:
        """The values that run as given, for people."""
        return ""

    def parse(self, text: str) -> Any:
        """Raises a ValueError whose message says what is needed instead."""
        raise NotImplementedError

    def clamp(self, value: Any) -> tuple[Any, str | None]:
        """The nearest value in range, and why it differs."""
        return value, None

    def takes(self, word: str) -> bool:
        """Whether the word after the flag is its value."""
        return not word.startswith("--")

    def schema(self) -> dict[str, Any]:
        return {"type": "string"}


@dataclass(frozen=True)
class Text(Kind):
    bare: str | None = None

    def parse(self, text: str) -> str:
        if not re.fullmatch(r"[^\x00-\x1f\ud800-\udfff]+", text):
            raise ValueError("some UTF-8 text, without control characters")
        return text

    def schema(self) -> dict[str, Any]:
        return {"anyOf": [super().schema(), {"const": True}]} if self.bare else super().schema()


class Folder(Text):
    metavar = "DIR"
    range = "a folder, auto, off"

    def parse(self, text: str) -> Any:
        return {AUTO: AUTO, "off": None, "none": None}.get(text.lower(), super().parse(text))


class Secret(Kind):
    def parse(self, text: str) -> str:
        if not re.fullmatch(r"[!-~]+", text):  # what an HTTP header carries intact
            raise ValueError("printable ASCII without spaces")
        return text


class Switch(Kind):
    metavar = ""
    bare = True

    def parse(self, text: str) -> bool:
        if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
            raise ValueError("on or off")
        return text.lower() in ("1", "true", "yes", "on")

    def takes(self, word: str) -> bool:
        return False

    def schema(self) -> dict[str, Any]:
        return {"type": "boolean"}


class Choice(Kind):
    metavar = "NAME"

    def __init__(self, *names: str, bare: str | None = None) -> None:
        self.names = names
        self.bare = bare

    @property
    def range(self) -> str:
        return ", ".join(self.names)

    def parse(self, text: str) -> str:
        if text.lower() not in self.names:
            raise ValueError(f"one of {self.range}")
        return text.lower()

    def takes(self, word: str) -> bool:
        return word.lower() in self.names if self.bare else super().takes(word)

    def schema(self) -> dict[str, Any]:
        return {"enum": list(self.names)}


@dataclass(frozen=True)
class Number(Kind):
    metavar = "X"
    noun: ClassVar[str] = "a number"
    json_type: ClassVar[str] = "number"

    low: float
    high: float = math.inf
    auto: bool = False
    zero: bool = False  # 0, though below `low`, means off

    @property
    def range(self) -> str:
        span = f"{self.low} to {self.high}" if self.high < math.inf else f"{self.low} or more"
        return ", ".join(["0"] * self.zero + [span] + [AUTO] * self.auto)

    def parse(self, text: str) -> float | str:
        if self.auto and text.lower() == AUTO:
            return AUTO
        try:
            number = float(text) + 0.0  # the sum turns -0 into 0
        except ValueError:
            number = math.nan
        whole = self.json_type == "integer"
        if not math.isfinite(number) or (whole and not number.is_integer()):
            raise ValueError(self.noun + " or auto" * self.auto)
        if whole:
            return int(text if text.isdecimal() else number)  # a float would round a long seed
        return number

    def clamp(self, value: Any) -> tuple[Any, str | None]:
        # A tuple holds what each stage settled on.
        if value == AUTO or isinstance(value, tuple) or (self.zero and value == 0):
            return value, None
        if self.zero and value < self.low:
            return 0, f"below the minimum {self.low if value > 0 else 0}"
        if value < self.low:
            return type(value)(self.low), f"below the minimum {self.low}"
        if value > self.high:
            return type(value)(self.high), f"above the maximum {self.high}"
        return value, None

    def schema(self) -> dict[str, Any]:
        span: dict[str, Any] = {"type": self.json_type, "minimum": self.low}
        if self.high < math.inf:
            span["maximum"] = self.high
        others = [0] * self.zero + [AUTO] * self.auto
        return {"anyOf": [span, {"enum": others}]} if others else span


class Whole(Number):
    metavar = "N"
    noun = "a whole number"
    json_type = "integer"


class Port(Whole):
    """Never clamped: the nearest port is no use to a client that expects another."""

    def parse(self, text: str) -> float | str:
        port = super().parse(text)
        if self.clamp(port)[1]:
            raise ValueError(f"a port from {self.range}")
        return port


class EachStage(Number):
    """One value for all stages, or a list with one for each."""

    metavar = "X,..."

    def parse(self, text: str) -> Any:
        values = tuple(Number.parse(self, word.strip()) for word in text.split(","))
        return values if len(values) > 1 else values[0]

    def clamp(self, value: Any) -> tuple[Any, str | None]:
        if not isinstance(value, tuple):
            return super().clamp(value)
        pairs = [(None, None) if each is None else Number.clamp(self, each) for each in value]
        reasons = dict.fromkeys(reason for _, reason in pairs if reason)
        return tuple(each for each, _ in pairs), " and ".join(reasons) or None

    def schema(self) -> dict[str, Any]:
        return {"anyOf": [super().schema(), {"type": "array", "items": super().schema()}]}


class Devices(Kind):
    metavar = "LIST"
    range = "GPU numbers, cuda:N, cpu, xpu:N or mps; auto"

    def parse(self, text: str) -> tuple[str, ...] | str:
        if text.lower() == AUTO:
            return AUTO
        return tuple(self._device(word.strip()) for word in text.lower().split(","))

    def _device(self, word: str) -> str:
        if re.fullmatch(r"cpu|mps|xpu(:\d{1,4})?", word):
            return word
        gpu = re.fullmatch(r"cuda|(?:cuda:)?(\d{1,4})", word)
        if not gpu:
            raise ValueError("auto or a list such as 0,2 or cuda:0,cpu")
        return f"cuda:{int(gpu[1] or 0)}"

    def schema(self) -> dict[str, Any]:
        return {"type": ["string", "integer", "array"], "items": {"type": ["string", "integer"]}}


class Gpu(Devices):
    metavar = "GPU"
    range = "a GPU's number, cuda:N, auto"

    def parse(self, text: str) -> str:
        if not re.fullmatch(r"auto|(?:cuda:)?\d{1,4}", text.lower()):
            raise ValueError("auto or one GPU, such as 1 or cuda:1")
        return AUTO if text.lower() == AUTO else self._device(text.lower())

    def schema(self) -> dict[str, Any]:
        return {"type": ["string", "integer"]}


class Split(Kind):
    metavar = "LIST"
    range = "rising from 1, auto"

    def parse(self, text: str) -> tuple[int, ...] | str:
        if text.lower() == AUTO:
            return AUTO
        if re.fullmatch(r"\d{1,9}(\s*,\s*\d{1,9})*", text):
            layers = tuple(map(int, text.split(",")))
            if all(first < second for first, second in pairwise((0, *layers))):
                return layers
        raise ValueError("auto or layer numbers that rise from 1, such as 16,32")

    def schema(self) -> dict[str, Any]:
        return {"type": ["string", "integer", "array"], "items": {"type": "integer", "minimum": 1}}


class Numbers(Kind):
    """Named numbers: a table in a config file, `name=1,other=2` elsewhere."""

    metavar = "NAME=X,..."

    def __init__(self, **members: Number) -> None:
        self.members = members

    @property
    def range(self) -> str:
        return "; ".join(f"{name} {kind.range}" for name, kind in self.members.items())

    def parse(self, text: str) -> dict[str, Any]:
        numbers: dict[str, Any] = {}
        for pair in [] if text == "none" else text.split(","):
            name, _, number = map(str.strip, pair.partition("="))
            name = name.lower().replace("-", "_")
            if name not in self.members or name in numbers:
                raise ValueError(f"each name once, out of {', '.join(self.members)}")
            try:
                numbers[name] = self.members[name].parse(number)
            except ValueError as error:
                raise ValueError(f"{error} for {name}") from None
        return numbers

    def clamp(self, value: Any) -> tuple[Any, str | None]:
        clamped = {name: self.members[name].clamp(number) for name, number in value.items()}
        reasons = [f"{reason} for {name}" for name, (_, reason) in clamped.items() if reason]
        return {name: pair[0] for name, pair in clamped.items()}, " and ".join(reasons) or None

    def schema(self) -> dict[str, Any]:
        members = {name: kind.schema() for name, kind in self.members.items()}
        return {"type": "object", "properties": members, "additionalProperties": False}
