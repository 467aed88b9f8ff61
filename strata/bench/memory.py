"""The memory that a server on this machine has taken."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from strata.bench.client import Stage
from strata.cluster.forecast import listed_cards
from strata.cluster.venue import cluster_address
from strata.settings import Config


class Meter:
    """Make it before the server starts, and read it after the work, while the server runs."""

    def __init__(self, config: Config) -> None:
        self._is_local = not cluster_address(config)
        self._free_mib = self._free_vram_mib() if self._is_local else 0

    def vram_mib(self, stages: Sequence[Stage]) -> int | None:
        """Of all cards, by nvidia-smi. PyTorch keeps what it has once needed, so it is the peak."""
        if not self._free_mib or not any(stage.device.startswith("cuda") for stage in stages):
            return None
        return self._free_mib - self._free_vram_mib()

    def ram_mib(self, stages: Sequence[Stage]) -> int | None:
        """The sum of the stages' peaks, with the pages that they have mapped from files."""
        if not self._is_local:
            return None
        try:
            texts = [Path(f"/proc/{stage.pid}/status").read_text() for stage in stages]
        except OSError:
            return None
        return sum(map(int, re.findall(r"VmHWM:\s+(\d+) kB", "".join(texts)))) // 1024 or None

    @staticmethod
    def _free_vram_mib() -> int:
        return sum(card.free_mib for card in listed_cards())
