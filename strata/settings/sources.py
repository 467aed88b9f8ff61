"""Reads settings from the words of a command line and from environment variables."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os.path import expanduser, isdir, isfile
from typing import Any

from strata.settings.errors import SettingsError, suggest
from strata.settings.kinds import HIDDEN, Secret, Switch, as_text
from strata.settings.table import SPELLINGS, Flag

# The C++ engine's variables, and what each comes to here.
CPP_VARIABLES = {
    "STRATA_PIPELINE_ADAPT_ASYNC": "without effect: --adapt-async decides, beside two windows too",
    "STRATA_ADAPT_LAG": "without effect: a swap counts from the first window after it has ended",
    "STRATA_EXCHANGE_ROTATE": "without effect: a swap copies no expert back to the host",
    "STRATA_SPEC_COUPLED": "always on: the drafter samples with the verifier's noise",
    "STRATA_SPEC_GUMBEL": "always on: every token is sampled with Gumbel noise, drafts included",
    "STRATA_SPEC_PROB": "without effect: a draft passes if it is the token that was sampled",
    "STRATA_PF_FUSED": "always on: the fast GPU kernels run a prompt's experts on tensor cores",
    "STRATA_DF_BRANCH": "always on: a layer's independent projections share one launch",
}
VARIABLES = {f"STRATA_{name.upper().replace('-', '_')}": flag for name, flag in SPELLINGS.items()}
NEGATIONS = {f"no-{name}": f for name, f in SPELLINGS.items() if isinstance(f.kind, Switch)}
OPTIONS = {f"--{name}": flag for name, flag in (SPELLINGS | NEGATIONS).items()}


@dataclass
class Reader:
    """Gathers the values of one source. Messages never quote a value that might be a secret."""

    place: str = ""  # begins each message; none for argv
    values: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def notice(self, message: str) -> None:
        self.notices.append(self.place + message)

    def error(self, message: str) -> SettingsError:
        return SettingsError(self.place + message)

    def put(self, flag: Flag, spelling: str, text: str) -> None:
        try:
            value = flag.kind.parse(text.strip())
        except ValueError as needed:
            given = "" if isinstance(flag.kind, Secret) else f", not {text[:200]!r}"
            raise self.error(f"{spelling} needs {needed}{given}") from None
        if flag.name == "expert-profile" and value and _is_profile_file(value):
            self.notice(
                f"{spelling} {value} is not a folder, and the C++ engine's profiles are not read; "
                "the expert cache learns its own"
            )
            return
        if flag.name in self.values:
            first, last = (as_text(flag.public(v)) for v in (self.values[flag.name], value))
            self.notice(f"--{flag.name} is given twice ({first}, then {last}); the last counts")
        self.values[flag.name] = value

    def read_words(
        self, argv: Sequence[str], *, lenient: bool = False, others: Sequence[str] = ()
    ) -> None:
        """`lenient` passes over unknown flags with a notice; `others` are the command's own."""
        words = deque(argv)
        while words:
            word = words.popleft()
            option = word.partition("=")[0]
            if word == "--serve":  # the C++ engine's name for the command
                continue
            if option in OPTIONS:
                self.put(OPTIONS[option], option, self._text(word, words))
            elif not word.startswith("-"):
                self._read_model(word)
            elif lenient:
                self.notice(f"{option} means nothing here{suggest(option, OPTIONS, cutoff=0.85)}")
                while words and not words[0].startswith("--"):
                    words.popleft()
            else:
                hint = suggest(option.lower(), [*OPTIONS, *others], cutoff=0)
                raise self.error(f"unknown flag {option}{hint}")

    def _text(self, word: str, rest: deque[str]) -> str:
        """The value of the flag in `word`, which may be the next word."""
        option, equals, text = word.partition("=")
        kind = OPTIONS[option].kind
        if option[2:] in NEGATIONS:
            if equals:
                raise self.error(f"{option} takes no value")
            return "off"
        if equals:
            return text
        if rest and kind.takes(rest[0]):
            return rest.popleft()
        if kind.bare is None:
            raise self.error(f"{option} needs a value")
        return as_text(kind.bare)

    def _read_model(self, word: str) -> None:
        if "model" in self.values:
            first = self.values["model"]
            raise self.error(f"{first!r} and {word!r} follow no flag, and only one can be MODEL")
        self.put(SPELLINGS["model"], "MODEL", word)

    def read_variables(self, environ: Mapping[str, str]) -> None:
        for name in sorted(name for name in environ if name.startswith("STRATA_")):
            if name in CPP_VARIABLES:
                self.notice(f"{name}={environ[name]} is {CPP_VARIABLES[name]}")
            elif name not in VARIABLES:
                hint = suggest(name, VARIABLES, cutoff=0.85)
                self.notice(f"{name} means nothing here{hint}")
            elif environ[name].strip():
                self.put(VARIABLES[name], name, environ[name])
            else:
                self.notice(f"{name} is empty, so counts as not set")


def _is_profile_file(name: str) -> bool:
    """The C++ engine's may be named relative to a folder that is not ours."""
    path = expanduser(name)  # noqa: PTH111 (Path's own methods raise on odd names)
    return isfile(path) or (name.endswith(".bin") and not isdir(path))  # noqa: PTH112, PTH113


def hide_secrets(argv: Sequence[str], api_key: str | None) -> tuple[str, ...]:
    secret = [option for option, flag in OPTIONS.items() if isinstance(flag.kind, Secret)]
    shown = []
    for previous, word in zip(["", *argv], argv, strict=False):
        option, equals, _ = word.partition("=")
        if previous in secret or word == api_key:
            word = HIDDEN
        elif equals and option in secret:
            word = f"{option}={HIDDEN}"
        # Bytes that are not UTF-8 reach argv as surrogates, which JSON cannot carry.
        shown.append(word.encode(errors="backslashreplace").decode())
    return tuple(shown)
