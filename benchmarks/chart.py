"""Draws the published table as an SVG: each row's speed as a multiple of llama.cpp's.

    strata bench --table /dev/shm/strata --json > rows.jsonl
    python benchmarks/chart.py rows.jsonl > docs/speed.svg

Where a row is in the files more than once, the last counts.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from pathlib import Path

import msgspec

from strata.bench.table import RowResult

WIDTH, LEFT, RIGHT, TOP, LINE = 800, 222, 230, 76, 24
# It brings its own background, so it is legible even where the page's theme is not the system's.
STYLE = """
svg { font: 13px system-ui, sans-serif }
text { fill: #1f2328 } .page { fill: #fff } .bar { fill: #0969da } .soft { fill: #59636e }
.grid { stroke: #d1d9e0 } .peer { stroke: #1f2328; stroke-dasharray: 3 3 }
.target { stroke: #bc4c00; stroke-width: 3 } .head { font-weight: 600 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .page { fill: #0d1117 } .bar { fill: #4493f8 } .soft { fill: #9198a1 }
  .grid { stroke: #3d444d } .peer { stroke: #f0f6fc } .target { stroke: #ffa657 }
}
"""


def read_rows(paths: Sequence[Path]) -> list[RowResult]:
    decoder = msgspec.json.Decoder(RowResult)
    rows = {row.row: row for path in paths for row in decoder.decode_lines(path.read_bytes())}
    return [rows[letter] for letter in sorted(rows)]


def peer_of(row: RowResult) -> float:
    if not (peer := row.peer or row.recorded_peer):
        raise SystemExit(f"row {row.row} has no figure of llama.cpp's to compare with")
    return peer


def text(x: float, y: float, words: str, style: str = "", anchor: str = "start") -> str:
    return (
        f'<text x="{x:.0f}" y="{y}" class="{style}" text-anchor="{anchor}">{escape(words)}</text>'
    )


def upright(x: float, top: int, bottom: int, style: str) -> str:
    return f'<path d="M{x:.0f} {top}V{bottom}" class="{style}"/>'


def draw_row(row: RowResult, y: int, scale: float) -> Iterator[str]:
    peer = peer_of(row)
    gain = row.gain_over(peer)
    yield text(28, y, row.work)
    yield f'<rect x="{LEFT}" y="{y - 12}" width="{gain * scale:.0f}" height="15" class="bar"/>'
    yield upright(LEFT + scale, y - 16, y + 8, "peer")
    if row.target:
        wanted = gain / row.gain_over(row.target)
        yield upright(LEFT + wanted * scale, y - 15, y + 6, "target")
    decimals = 1 if row.value < 100 else 0
    figures = f"{row.value:,.{decimals}f} vs {peer:,.{decimals}f} {row.unit}"
    yield text(WIDTH - RIGHT + 48, y, f"{gain:.1f}\u00d7", "head", "end")
    yield text(WIDTH - RIGHT + 56, y, figures, "soft")


def draw(rows: Sequence[RowResult]) -> str:
    gains = [row.gain_over(peer_of(row)) for row in rows]
    wanted = [g / r.gain_over(r.target) for g, r in zip(gains, rows, strict=True) if r.target]
    most = math.ceil(max(1, *gains, *wanted))
    scale, y, body = (WIDTH - LEFT - RIGHT) / most, TOP, []
    for model, group in groupby(rows, key=lambda row: row.model):
        body.append(text(16, y, model, "head"))
        first = y + LINE
        lines = [(row, first + LINE * index) for index, row in enumerate(group)]
        last = lines[-1][1]
        body += [upright(LEFT + n * scale, first - 16, last + 8, "grid") for n in range(most + 1)]
        body += [part for row, at in lines for part in draw_row(row, at, scale)]
        y = last + LINE + 8
    ticks = range(0, most + 1, math.ceil(most / 8))
    body += [text(LEFT + n * scale, y - 8, f"{n}\u00d7", "soft", "middle") for n in ticks]
    devices = ", ".join(sorted({name.rpartition(" (")[0] for r in rows for name in r.devices}))
    source = "run beside it" if all(row.peer for row in rows) else "as recorded on an H100"
    title = f"Strata's speed as a multiple of llama.cpp's, on {devices}"
    note = f"Random weights. Dashed: llama.cpp, {source}." + " Orange: the target." * bool(wanted)
    height = y + 8
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}">',
        f"<title>{escape(title)}</title><style>{STYLE}</style>",
        f'<rect width="{WIDTH}" height="{height}" rx="6" class="page"/>',
        text(16, 26, title, "head"),
        text(16, 46, note, "soft"),
    ]
    return "\n".join([*head, *body, "</svg>"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, help="from strata bench --table DIR --json")
    print(draw(read_rows(parser.parse_args().files)).encode("ascii", "xmlcharrefreplace").decode())
