"""The objects with which clients steer thinking. Chat completions take both."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from strata.text.template import Effort

Budget = Annotated[int, Meta(ge=0)]  # tokens


class Reasoning(Struct, frozen=True, forbid_unknown_fields=True):
    """OpenAI's `reasoning`, with OpenRouter's additions."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    # The thinking is sent whole, so there is no summary to shape.
    summary: str | None = None
    generate_summary: str | None = None

    def variables(self) -> dict[str, bool]:
        if self.context in (None, "auto"):
            return {}
        return {"preserve_thinking": self.context == "all_turns"}


class Thinking(Struct, frozen=True, forbid_unknown_fields=True):
    """Anthropic's `thinking`."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Budget | None = None
    display: Literal["summarized", "omitted"] | None = None

    @property
    def enabled(self) -> bool | None:
        return None if self.type is None else self.type != "disabled"
