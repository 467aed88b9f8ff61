"""Finds the vision tower for --vision. Text needs none, so no fault here is fatal."""

from __future__ import annotations

from pathlib import Path

from stages.errors import ModelError
from stages.weights.checkpoint import Checkpoint
from stages.weights.vision import VisionCheckpoint
from strata.hub import locate_vision
from strata.settings import Config


def find_vision(
    config: Config, checkpoint: Checkpoint, *, download: bool
) -> tuple[Config, VisionCheckpoint | None]:
    """Switch --vision off if there is no tower. The plan settles where one runs."""
    if config.settings.vision == "off":
        return config, None
    model, reason = str(config.settings.model), "without effect on a model with no vision tower"
    try:
        if tower := locate_vision(model, checkpoint, download=download):
            return config, tower
    except ModelError as error:
        return config.drop("vision", "off", f"not usable ({error}), so images are refused"), None
    if checkpoint.is_gguf and checkpoint.spec.delta:
        if not (download or Path(model).expanduser().exists()):
            return config, None  # its repository may have one
        reason = "without effect with no mmproj file beside the model"
    return config.drop("vision", "off", reason), None
