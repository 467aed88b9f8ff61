"""What the cache has learned of a model's experts, kept on disk to warm the next start.

A folder holds a safetensors file for each layer, so that any split can read and write it.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
from numpy.typing import NDArray
from safetensors.numpy import save_file

VERSION = "1"
_NEW_SHARE = 0.1  # of the latest scores, which speak of one conversation only


class Profile:
    """`notice` says why it could not be read or written. Either only costs speed."""

    def __init__(self, folder: Path, layers: Sequence[int], experts: int) -> None:
        self._files = [folder / f"layer-{layer}.safetensors" for layer in layers]
        self._foreign: set[Path] = set()
        self.notice: str | None = None
        self.scores = np.stack([self._read(file, experts) for file in self._files])

    def _read(self, file: Path, experts: int) -> NDArray[np.float32]:
        try:
            with safetensors.safe_open(file, "np") as opened:
                if (version := (opened.metadata() or {}).get("version")) != VERSION:
                    self._foreign.add(file)
                    raise ValueError(f"it has version {version}, and is left as it is")
                scores = opened.get_tensor("scores").astype(np.float32)
            if scores.shape != (experts,) or not np.all((scores >= 0) & np.isfinite(scores)):
                raise ValueError(f"it does not hold a score for each of {experts} experts")
            return scores
        except FileNotFoundError:
            pass
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            self.notice = f"the expert cache starts cold where {file} cannot be used: {error}"
        return np.zeros(experts, np.float32)

    def save(self, latest: NDArray[np.float32]) -> None:
        known = self.scores.any(axis=1, keepdims=True)
        self.scores = np.where(known, self.scores + _NEW_SHARE * (latest - self.scores), latest)
        try:
            for file, scores in zip(self._files, self.scores, strict=True):
                if file not in self._foreign:
                    file.parent.mkdir(parents=True, exist_ok=True)
                    partial = file.with_suffix(f".{os.getpid()}.partial")
                    save_file({"scores": scores}, partial, {"version": VERSION})
                    partial.replace(file)
        except (OSError, safetensors.SafetensorError) as error:
            self.notice = f"what the expert cache learns cannot be saved: {error}"
