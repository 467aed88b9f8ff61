"""The settings that the scheduler follows. The defaults switch everything off."""

from __future__ import annotations

from msgspec import Struct


class Policy(Struct, frozen=True, kw_only=True):
    stages: int = 1
    pipeline_windows: int = 0
    groups: int = 1
    sequels: bool = False  # a lone stage gets a step without drafts before the last one is back
    spec_rows: int = 0  # 0: no drafts of any kind
    mtp_rows: int = 0  # at most `spec_rows`; 0: no MTP block
    min_draft_probability: float = 0.0
    suffix_tokens: int = 0  # the shortest match that the suffix drafter copies from; 0: off
    lookup_chain: int = 0
    always: bool = False  # draft every row and make every guess, whatever they cost
    batch_drafts: bool = True  # False: only a conversation that decodes alone drafts
    prompt_cache: int = 0  # prefixes kept
    recurrent: bool = True  # False: all state is in pages, so a prefix needs no checkpoint

    @property
    def segment_rows(self) -> int:
        """The most rows of one slot that a window verifies."""
        return self.spec_rows + self.lookup_chain if self.spec_rows else 1

    @property
    def guesses(self) -> bool:
        return self.pipeline_windows == 2 and self.spec_rows > 0

    @property
    def unsettled_rows(self) -> int:
        """What `Capacity.unsettled_rows` must be."""
        return max(self.segment_rows * (2 if self.guesses else 1) - 1, int(self.sequels))

    @property
    def mtp_drafts(self) -> int:
        """What `Capacity.drafts` must be: enough for the next window, and a guess after it."""
        return max(self.mtp_rows * (2 if self.guesses else 1) - 1, 0)
