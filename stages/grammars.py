"""Which tokens each sampled row may choose, by its request's grammar."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask
from numpy.typing import NDArray

from stages.messages import Admission, Segment, Vocabulary


@dataclass
class _Reply:
    matcher: LLMatcher
    start: int  # the position of its first token
    consumed: list[int] = field(default_factory=list)

    def follow(self, text: NDArray[np.int32], same: int, stops: list[int]) -> bool:
        """Bring the matcher to the end of `text`, whose first `same` tokens it has seen or will.

        Returns whether the grammar allows that text.
        """
        consumed, kept = self.consumed, min(same - self.start, len(self.consumed))
        tail = text[self.start + kept :].tolist()
        while tail and kept < len(consumed) and consumed[kept] == tail[0]:
            kept, tail = kept + 1, tail[1:]
        if kept < len(consumed):
            self.matcher.rollback(len(consumed) - kept)
            del consumed[kept:]
        for token in tail:
            if token in stops or not self.matcher.try_consume_tokens([token]):
                return False
            consumed.append(token)
        return not self.matcher.is_error()


class Grammars:
    """A matcher advances over drafts too, and is rolled back when they turn out wrong."""

    def __init__(self, vocabulary: Vocabulary, vocab: int) -> None:
        self._stops = vocabulary.stop_tokens
        self._tokenizer = LLTokenizer(vocabulary.tokenizer_json, vocab, self._stops or None)
        self._replies: dict[int, _Reply] = {}  # by slot

    def admit(self, slot: int, admission: Admission) -> None:
        self._replies.pop(slot, None)
        if admission.grammar is not None:
            matcher = LLMatcher(self._tokenizer, admission.grammar, log_level=0)
            self._replies[slot] = _Reply(matcher, admission.prompt_tokens)

    def fill(self, segment: Segment, text: NDArray[np.int32], masks: NDArray[np.int32]) -> bool:
        """Write a bit mask for each of the segment's outputs, if its slot has a grammar.

        `text` is the slot's tokens. After a draft that the grammar forbids no sample counts, and a
        matcher that has failed allows nothing more, so such rows can only stop.
        """
        if not (reply := self._replies.get(segment.slot)):
            return False
        first_end = segment.end - segment.outputs + 1
        for row, end in enumerate(range(first_end, segment.end + 1)):
            same = max(end - 1 if row else segment.start, reply.start)
            if reply.follow(text[:end], same, self._stops):
                fill_next_token_bitmask(reply.matcher, masks, row)
                if not reply.matcher.is_error():
                    continue
            masks[row] = 0
            word, bit = divmod(self._tokenizer.eos_token, 32)
            masks[row].view(np.uint32)[word] = 1 << bit
        return True
