"""Random weights, made directly in their storage formats."""

from __future__ import annotations

import math
import zlib

import gguf
import numpy as np
from numpy.typing import NDArray

from stages.weights.formats import FORMATS

Bytes = NDArray[np.uint8]


def labelled_rng(seed: int, label: str) -> np.random.Generator:
    """Return a generator of its own for each label, so that order does not matter."""
    return np.random.default_rng((seed, zlib.crc32(label.encode())))


def encode_floats(values: NDArray[np.floating], format_name: str) -> Bytes:
    """Return `values` as the flat bytes of a floating-point format."""
    kind = gguf.GGMLQuantizationType[format_name]
    return gguf.quantize(values.astype(np.float32).ravel(), kind).view(np.uint8)


def _set_scales(blocks: Bytes, format_name: str, scales: NDArray[np.floating]) -> None:
    def store(offset: int, values: NDArray[np.floating]) -> None:
        blocks[:, offset : offset + 2] = values.astype("<f2").view(np.uint8).reshape(-1, 2)

    if format_name == "IQ1_M":  # its scale lies in the top four bits of four 16-bit words
        words = blocks[:, FORMATS[format_name].offset("scales") :].view("<u2")
        nibbles = scales.astype("<f2").view("<u2")[:, None] >> np.arange(0, 16, 4) & 0xF
        words[:] = words & 0x0FFF | nibbles << 12
        return
    store(FORMATS[format_name].offset("d"), scales)
    if format_name == "Q5_1":  # a weight is d * code + dmin
        store(FORMATS[format_name].offset("dmin"), scales * -15.5)
    if format_name in ("Q4_K", "Q5_K"):
        # A weight is d * scale * code - dmin * min. Copying each 6-bit scale into its
        # min, with dmin at d times the middle code, centres the weights on zero.
        store(
            FORMATS[format_name].offset("dmin"), scales * (7.5 if format_name == "Q4_K" else 15.5)
        )
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 0x0F) * 0x11


def _rms_at_unit_scale(blocks: Bytes, format_name: str) -> float:
    if format_name == "Q2_0":
        return math.sqrt((1 + 0 + 1 + 4) / 4)
    sample = blocks[:1024].copy()
    _set_scales(sample, format_name, np.ones(len(sample)))
    weights = gguf.dequantize(sample, gguf.GGMLQuantizationType[format_name])
    return math.sqrt(np.mean(np.square(weights, dtype=np.float64)))


def random_blocks(format_name: str, count: int, std: float, rng: np.random.Generator) -> Bytes:
    """Return `count` blocks, one a row, of weights with mean 0 and deviation about `std`."""
    if FORMATS[format_name].is_float:
        values = rng.standard_normal(count, dtype=np.float32) * np.float32(std)
        return encode_floats(values, format_name).reshape(count, -1)
    # Any bit pattern is a valid code in these formats: only the scales need care.
    blocks = rng.integers(0, 256, (count, FORMATS[format_name].block_bytes), dtype=np.uint8)
    if format_name == "Q8_0":
        blocks[blocks == 0x80] = 0  # quantizers never emit -128, and kernels rely on that
    # A random sign cancels the bias of lopsided codebooks such as IQ4_NL's and Q2_0's.
    spread = rng.uniform(0.75, 1.25, count) * rng.choice((-1.0, 1.0), count)
    _set_scales(blocks, format_name, spread * std / _rms_at_unit_scale(blocks, format_name))
    return blocks
