"""The dashboard's panels as text."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from operator import attrgetter

from rich.console import Console
from rich.text import Text

from strata.cluster.fitter import format_bytes
from strata.dashboard.fetch import ConfigReport
from strata.dashboard.status import CachedLayer, Crossing, Driver, Second, Stage, Status
from strata.settings.kinds import as_text
from strata.settings.report import print_line

_HEALTH_STYLES = {"serving": "", "silent": "yellow", "restarting": "yellow", "dead": "bold red"}
_MARKS = {
    "prompt": ("P", "magenta"),
    "verified": ("V", "blue"),
    "guessed": ("G", "green"),
    "discarded": ("X", "red"),
}
_RECENT_SECONDS = 5  # of work of each kind
_RATIOS = {
    "decode {:,.1f} tokens/s": ("decode_tokens", "decode_seconds"),
    "prompt {:,.1f} tokens/s": ("prompt_tokens", "prompt_seconds"),
    "{:.0%} of drafts accepted": ("accepted", "drafted"),
    "{:.0%} of guesses held": ("held_guesses", "guesses"),
}
_LANE_WINDOWS = 16


def print_status(console: Console, status: Status, config: ConfigReport) -> None:
    state = f"not serving: {status.failure}" if status.failure else "serving"
    print_line(console, f"{status.model}: {state}", "bold red" if status.failure else "bold")
    if status.restarts:
        cause = f"; the last one seen: {status.last_failure}" if status.last_failure else ""
        print_line(console, f"restarts: {status.restarts}{cause}", "yellow")
    for stage in status.stages:
        _print_stage(console, stage)
    console.print()
    if status.driver:
        print_line(console, _describe_slots(status.driver))
    if status.windows:
        print_line(console, _describe_speed(status.history))
        _print_timeline(console, status.windows[-_LANE_WINDOWS:], status.now)
    console.print()
    _print_config(console, config)


def _print_stage(console: Console, stage: Stage) -> None:
    first, last = stage.layers
    busy = f", {stage.busy_share:.0%} busy" if stage.health == "serving" else ""
    place = f"{stage.device} ({stage.device_model}) on {stage.node}, layers {first}-{last}"
    console.print()
    print_line(
        console, f"stage {stage.index}: {stage.health}{busy}; {place}", _HEALTH_STYLES[stage.health]
    )
    if stage.health != "serving":
        return
    uses = (f"{use.replace('_', ' ')} {format_bytes(n)}" for use, n in stage.bytes.items() if n)
    print_line(console, f"  memory: {', '.join(uses)}")
    if cache := stage.expert_cache:
        by_layer = " ".join(_hit_rate([layer]).removesuffix("%") for layer in cache.layers)
        hits = f"{_hit_rate(cache.layers)} hits; by layer: {by_layer}"
        print_line(console, f"  expert cache: {cache.slots:,} slots, {hits}")


def _hit_rate(layers: Sequence[CachedLayer]) -> str:
    uses = sum(layer.uses for layer in layers)
    return f"{sum(layer.hits for layer in layers) / uses:.0%}" if uses else "-"


def _describe_slots(driver: Driver) -> str:
    return (
        f"slots: {driver.slots - driver.free_slots} of {driver.slots} in use, "
        f"{driver.waiting} waiting; "
        f"KV pages: {driver.pages - driver.free_pages:,} of {driver.pages:,} in use, "
        f"{driver.cached_pages:,} cached"
    )


def _describe_speed(history: Sequence[Second]) -> str:
    phrases = []
    for phrase, names in _RATIOS.items():
        pairs = [pair for pair in map(attrgetter(*names), history) if pair[1]]
        if recent := pairs[-_RECENT_SECONDS:]:
            part, whole = map(sum, zip(*recent, strict=True))
            phrases.append(phrase.format(part / whole))
    return f"latest speed: {', '.join(phrases)}"


def _print_timeline(console: Console, windows: Sequence[Crossing], now: float) -> None:
    """Each window starts with its letter in upper case, and goes on in lower case."""
    begin, end, width = windows[0].sent, windows[-1].back, max(console.width - 12, 20)
    key = ", ".join(f"{mark} {kind}" for kind, (mark, _) in _MARKS.items())
    print_line(
        console, f"windows over {(end - begin) * 1e3:,.0f} ms, {now - end:,.0f} s ago ({key}):"
    )
    for stage in range(len(windows[0].starts)):
        cells = [(".", "dim")] * width
        for window in windows:
            (mark, style), start = _MARKS[window.kind], window.starts[stage] - begin
            edges = (at / (end - begin) * width for at in (start, start + window.seconds[stage]))
            first, last = (min(max(round(edge), 0), width) for edge in edges)
            cells[first:last] = [
                (mark.lower() if cell else mark, style) for cell in range(last - first)
            ]
        console.print(Text.assemble(f"  stage {stage:<2} ", *cells), soft_wrap=True)


def _print_config(console: Console, config: ConfigReport) -> None:
    print_line(console, f"argv: {shlex.join(config.argv)}")
    print_line(console, f"effective config {config.fingerprint}, where it is not the default:")
    for name, setting in config.settings.items():
        row = f"{name:<22} {as_text(setting.effective)}"
        given = setting.source != "default"
        if given and setting.reason:
            asked = f"asked {as_text(setting.requested)}: {setting.reason}"
            print_line(console, f"* {row} ({asked})", "yellow")
        elif given or setting.effective not in (None, setting.requested):
            print_line(console, f"  {row} ({setting.reason})" if setting.reason else f"  {row}")
    for notice in config.notices:
        print_line(console, f"notice: {notice}", "yellow")
