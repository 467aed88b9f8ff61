"""Finds a marker in text that arrives in pieces."""

from __future__ import annotations

from collections.abc import Sequence


class Scanner:
    """Passes text on up to the first marker, holding back whatever may be the start of one.

    The first marker is the one that is complete first, so the result does not depend on where the
    pieces were cut.
    """

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._initials = {marker[0] for marker in markers}
        self.held = ""
        self.found: str | None = None

    def feed(self, piece: str) -> tuple[str, str | None]:
        """The text that is clear of any marker and, once one is found, the text after it."""
        text = self.held + piece
        if self._initials.isdisjoint(text):
            return text, None
        spans = [
            (at + len(marker), at) for marker in self._markers if (at := text.find(marker)) >= 0
        ]
        if spans:
            end, start = min(spans)
            self.held, self.found = "", text[start:end]
            return text[:start], text[end:]
        start = next((at for at in range(len(text)) if self._may_begin(text[at:])), len(text))
        self.held = text[start:]
        return text[:start], None

    def _may_begin(self, tail: str) -> bool:
        return tail[0] in self._initials and any(m.startswith(tail) for m in self._markers)
