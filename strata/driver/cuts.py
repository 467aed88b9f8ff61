"""Where a prompt's prefixes are filed. Recurrent state cannot be rewound, so a chunk ends there.

No measured time enters here: a prompt read alone is cut alike in every run, and so rounds alike.
"""

from __future__ import annotations

from stages.messages import STEP_ROWS
from strata.driver.sequence import Cut, Sequence

# The fewest tokens that a cut must save. It costs one more window: a chunk, or a mere step if it
# lies near the prompt's end.
CHUNK_SAVING, STEP_SAVING = 128, 16
_INTERVAL_TOKENS, _MOST_INTERVALS = 2048, 8


def plan_cuts(sequence: Sequence, fork: int) -> list[Cut]:
    """Cut after the system prompt, at a fork, at the last turn, and before the last token."""
    last = len(sequence.job.prompt) - 1
    wanted = {last: False, sequence.turn: False, fork: True}
    if len(sequence.job.boundaries) > 1:
        wanted[sequence.job.boundaries[0]] = True
    cuts, previous = [], sequence.computed
    for position, shared in sorted(wanted.items()):
        saving = STEP_SAVING if last - position < STEP_ROWS else CHUNK_SAVING
        if previous + saving <= position <= last:
            cuts.append(Cut(position, shared))
            previous = position
    return cuts


def cut_for_follower(leader: Sequence, common: int) -> int:
    """Make sure that a prompt is cut near `common`, which is still ahead, and return where."""
    for position, _ in reversed(leader.cuts):
        if common - CHUNK_SAVING < position <= common:
            return position
    leader.cuts = sorted([*leader.cuts, Cut(common, shared=True)])
    return common


def interval_has_passed(sequence: Sequence) -> bool:
    """These prefixes are filed where a chunk happens to end, and cost no window."""
    interval = max(_INTERVAL_TOKENS, len(sequence.tokens) // _MOST_INTERVALS)
    return sequence.computed - sequence.filed >= interval and sequence.unread_tokens > CHUNK_SAVING
