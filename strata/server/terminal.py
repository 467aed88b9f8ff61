"""The terminal as an adapter: one prompt in, one streamed reply out."""

from __future__ import annotations

import re
from contextlib import aclosing

from rich.console import Console

from strata.server.core import Core
from strata.server.events import timings
from strata.server.request import Prompt, Request
from strata.text.chat import Chat, Turn
from strata.text.errors import RequestError
from strata.text.model import TextModel
from strata.text.reasoning import THINK_CLOSE, THINK_OPEN


def read_prompt(text: TextModel, prompt: str, raw: bool) -> Prompt:
    """A user's turn if the model has a chat template, else text to continue, else token ids."""
    if text.tokenizer is None:
        words = re.findall(r"[^\s,\[\]]+", prompt)
        if not all(re.fullmatch("[0-9]{1,18}", word) for word in words):
            raise RequestError("this model has no tokenizer; give the prompt as token ids: 1,2,3")
        return [int(word) for word in words]
    return prompt if raw or not text.template else Chat([Turn("user", [prompt])])


async def print_reply(core: Core, request: Request, console: Console) -> None:
    """The reply goes to stdout as it is, with any thinking between its tags."""
    thinking = False
    async with aclosing(core.run(core.model.prepare(request))) as deltas:
        async for delta in deltas:
            shown, content = delta.text("reasoning"), delta.text("content")
            if shown and not thinking:
                shown, thinking = f"{THINK_OPEN}\n{shown}", True
            if content and thinking:
                shown, thinking = f"{shown}\n{THINK_CLOSE}\n\n", False
            shown += content
            if core.model.text.tokenizer is None:
                shown = " ".join(str(sample.token) for sample in delta.samples)
                shown += "" if delta.ending else " "
            print(shown, end="\n" if delta.ending else "", flush=True)
            if delta.ending:
                console.print(_summary(timings([delta.ending])), markup=False, soft_wrap=True)


def _summary(work: dict[str, float]) -> str:
    drafts = f"; drafts: {work['draft_n_accepted']} of {work['draft_n']} accepted"
    return (
        f"prompt: {work['prompt_n']} tokens, {work['prompt_per_second']:.1f} tokens/s; "
        f"reply: {work['predicted_n']} tokens, {work['predicted_per_second']:.1f} tokens/s"
    ) + (drafts if work["draft_n"] else "")
