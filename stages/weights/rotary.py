"""Rotary frequencies, with the roundings of transformers' float32 arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def base_frequencies(theta: float, rotated_dim: int) -> Floats:
    exponents = np.arange(0, rotated_dim, 2, dtype=np.float32) / rotated_dim
    return np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))


def llama3_divisors(
    frequencies: Floats, factor: float, low_turns: float, high_turns: float, context: int
) -> Floats:
    """Return what Llama 3 divides each frequency by, which GGUF stores as `rope_freqs`.

    That is `factor` where the original context holds under `low_turns` turns, 1 where it holds
    over `high_turns`, and a blend between.
    """
    turns = context * frequencies.astype(np.float64) / (2 * np.pi)
    blend = np.interp(turns, (low_turns, high_turns), (0, 1))
    return (1 / ((1 - blend) / factor + blend)).astype(np.float32)


def interleaved_axes(count: int, sections: Sequence[int]) -> tuple[int, ...]:
    """Deal frequencies to time, height and width in turn. Time takes what the others leave."""
    return tuple(index % 3 if index // 3 < sections[index % 3] else 0 for index in range(count))
