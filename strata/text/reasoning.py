"""Splits a reply into the model's thinking and its answer."""

from __future__ import annotations

from enum import Enum, auto

from strata.text.scanner import Scanner

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"


class Phase(Enum):
    UNDECIDED = auto()  # the model may open a thinking block itself
    THINKING = auto()
    ANSWER = auto()


def phase_after(prompt: str) -> Phase:
    """Where a thinking model's reply starts, given its rendered prompt."""
    tail = prompt.rstrip()
    if tail.endswith(THINK_OPEN):
        return Phase.THINKING
    return Phase.ANSWER if tail.endswith(THINK_CLOSE) else Phase.UNDECIDED


class ReasoningSplitter:
    """The tags are dropped, with the newlines next to them: the template puts those back."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase
        self._scanner = Scanner([THINK_CLOSE])
        self._held = ""  # the reply so far while undecided; trailing newlines while thinking
        self._after_tag = phase is Phase.THINKING

    @property
    def thinking(self) -> bool:
        return self._phase is Phase.THINKING

    def feed(self, text: str) -> tuple[str, str]:
        """What `text` adds to the thinking, and to the answer."""
        if self._phase is Phase.UNDECIDED:
            text = self._decide(text)
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return self._think(text) if self._phase is Phase.THINKING else ("", text)

    def flush(self) -> tuple[str, str]:
        """What was held back. Thinking that is cut off stays thinking."""
        held = self._held + self._scanner.held
        return (held, "") if self._phase is Phase.THINKING else ("", held)

    def _decide(self, text: str) -> str:
        text, self._held = self._held + text, ""
        opening = text.lstrip()
        if opening.startswith(THINK_OPEN):
            self._phase, self._after_tag = Phase.THINKING, True
            return opening.removeprefix(THINK_OPEN)
        if THINK_OPEN.startswith(opening):
            self._held = text
            return ""
        self._phase = Phase.ANSWER
        return text

    def _think(self, text: str) -> tuple[str, str]:
        clear, rest = self._scanner.feed(text)
        clear = self._held + clear
        thought = clear.rstrip("\n")
        if rest is None:
            self._held = clear[len(thought) :]
            return thought, ""
        self._phase, self._held, self._after_tag = Phase.ANSWER, "", True
        return thought, self.feed(rest)[1]
