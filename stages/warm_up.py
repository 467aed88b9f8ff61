"""Windows that take a stage through every kernel, before any slot is in use."""

from __future__ import annotations

from stages.batch import PACKED_ROWS
from stages.messages import PAGE_TOKENS, STEP_ROWS, Admission, Capacity, Sampling, Segment, Window


def warm_up_windows(capacity: Capacity, *, full_size: bool) -> list[Window]:
    """With `full_size` they also claim the largest window's memory, and the usual graphs."""
    drafts = min(capacity.drafts, 2)
    room = max(capacity.context_tokens - drafts, 1)

    def segment(slot: int, rows: int, outputs: int) -> Segment:
        # Slots share their pages, since no result matters.
        pages = -(-min(rows + drafts, capacity.context_tokens) // PAGE_TOKENS)
        return Segment(
            slot=slot,
            start=0,
            tokens=[row % 16 for row in range(rows)],
            settled=rows,
            pages=list(range(pages)),
            outputs=outputs,
            drafts=drafts,
            admission=Admission(Sampling(), rows),
        )

    longest = (
        min(capacity.window_rows, room)
        if full_size
        else min(capacity.window_rows, room, STEP_ROWS + 1)
    )
    lengths = longest, PACKED_ROWS + 1, STEP_ROWS + 1, 2
    prompts = sorted({min(rows, longest) for rows in lengths}, reverse=True)
    windows = [[segment(0, rows, 1)] for rows in prompts]
    step = min(capacity.unsettled_rows + 1, capacity.step_rows, STEP_ROWS, room)
    if full_size and capacity.slots > 1:
        for most in sorted({1, step}):
            total = min(capacity.slots * most, capacity.step_rows)
            sizes = [min(most, total - first) for first in range(0, total, most)]
            windows.append([segment(slot, rows, rows) for slot, rows in enumerate(sizes)])
    steps = range(1, step + 1) if full_size else sorted({1, min(step, 2)})
    windows += [[segment(0, rows, rows)] for rows in steps]
    return [Window(0, segments) for segments in windows]
