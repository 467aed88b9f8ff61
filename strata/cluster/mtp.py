"""Settles --mtp: which block drafts, if any. Drafts change no answer, so no fault here is fatal."""

from __future__ import annotations

from os.path import expanduser
from pathlib import Path

from stages.errors import ModelError
from stages.weights.checkpoint import Checkpoint
from stages.weights.mtp import open_mtp
from strata.hub import locate_mtp
from strata.settings import Config


def find_mtp(
    config: Config, checkpoint: Checkpoint, *, download: bool
) -> tuple[Config, Checkpoint | None]:
    """Try the model's own block, then a given path, then the files near the model."""
    asked, model = config.settings.mtp, str(config.settings.model)
    if asked is None:
        return config, None
    faults: list[ModelError] = []

    def attempt(path: Path | None) -> Checkpoint | None:
        try:
            return open_mtp(checkpoint, path)
        except ModelError as error:
            faults.append(error)
            return None

    if block := attempt(None):
        reason = None if asked == "auto" else "without effect on a model with its own MTP block"
        return config.settle("mtp", model, reason), block
    # Path's own `expanduser` raises on an unknown user.
    if asked != "auto" and (block := attempt(Path(expanduser(asked)))):  # noqa: PTH111
        return config, block
    try:
        found = locate_mtp(model, checkpoint, download=download)
    except ModelError as error:
        found = None
        faults.append(error)
    fault = f"not usable ({faults[-1]})" if faults else None
    if found and (block := attempt(found)):
        return config.settle("mtp", str(found), fault), block
    if not (download or fault or Path(model).expanduser().exists()):
        return config, None  # its repository may have one
    reason = fault or "not found in or beside the model"
    return config.drop("mtp", None, f"{reason}, so only lookup can draft"), None
