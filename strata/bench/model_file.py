"""Puts a synthetic model where a benchmark expects it, without harming a real one."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from stages.errors import ModelError
from stages.weights.checkpoint import open_checkpoint
from strata.bench.synthetic import PRESETS, reskew, write_gguf
from strata.settings import SettingsError
from strata.settings.report import print_line


def provide_synthetic(
    model: str,
    preset_name: str,
    tiny: bool,
    router_skew: float,
    console: Console,
    *,
    tokenizer: bool = False,
) -> None:
    """Writes the model, unless the stamp beside it shows that these arguments already did."""
    if preset_name not in PRESETS:
        raise SettingsError(f"--synthetic needs one of {', '.join(PRESETS)}, not {preset_name!r}")
    if not model.endswith(".gguf"):
        raise SettingsError(f"--synthetic writes MODEL, which must end in .gguf, not {model!r}")
    preset = PRESETS[preset_name].tiny() if tiny else PRESETS[preset_name]
    preset = replace(preset, tokenizer=tokenizer)
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises on an unknown user)
    stamp_path = Path(f"{path}.stamp")

    def stamp() -> bytes:
        """The skew comes last."""
        written = path.stat().st_mtime_ns
        return f"{preset_name} {tiny=} {tokenizer=} {written} {router_skew}\n".encode()

    try:
        if os.path.lexists(path) and not _is_synthetic(path):
            raise ModelError(f"{path} is not a synthetic model, so it is not overwritten")
        found = stamp_path.read_bytes() if path.exists() and stamp_path.is_file() else b""
        if found and found == stamp():
            print_line(console, f"reusing {path}")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with console.status("writing the synthetic model"):
            if found and found.split()[:-1] == stamp().split()[:-1]:
                reskew(path, preset, router_skew)
            else:
                threads = os.cpu_count() or 1
                write_gguf(path, preset, seed=0, router_skew=router_skew, threads=threads)
        stamp_path.write_bytes(stamp())
        print_line(console, f"wrote {path} ({path.stat().st_size / 1e9:.2f} GB)")
    except OSError as error:
        raise ModelError(f"cannot write {error.filename}: {error.strerror}") from None


def _is_synthetic(path: Path) -> bool:
    try:
        name = open_checkpoint(path).metadata.get("general.name")
    except ModelError:
        return False
    return bool(re.fullmatch(r"synthetic \S+ \(random weights\)", str(name)))
