"""Writes a preset's file at the speed of memory."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from stages.errors import ModelError
from stages.weights.formats import FORMATS
from strata.bench.synthetic.blocks import Bytes, encode_floats, labelled_rng, random_blocks
from strata.bench.synthetic.metadata import add_metadata
from strata.bench.synthetic.presets import Preset
from strata.bench.synthetic.tensors import FileTensor, Fill, list_tensors

POOL_WEIGHTS = 1 << 23  # weights in one pool of random blocks
MAX_ROUTER_SKEW = 10


def _write_header(path: Path, preset: Preset, tensors: Sequence[FileTensor]) -> list[int]:
    """Write all but the weights; return each tensor's offset, then the file's length."""
    writer = gguf.GGUFWriter(path, preset.arch)
    add_metadata(writer, preset)
    for tensor in tensors:
        # Any dtype but uint8 tells the writer that the shape counts weights, not bytes.
        type_id = FORMATS[tensor.format_name].type_id
        writer.add_tensor_info(
            tensor.name,
            tensor.shape,
            np.dtype(np.float32),
            tensor.nbytes,
            raw_dtype=type_id,  # type: ignore[arg-type]  # the enum lacks Q2_0
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    sizes = [path.stat().st_size, *(tensor.nbytes for tensor in tensors)]
    return list(accumulate(writer.ggml_pad(size, writer.data_alignment) for size in sizes))


def _deviation(tensor: FileTensor, preset: Preset) -> float:
    if tensor.fill is Fill.EMBEDDING:
        return 1.0
    # Damping keeps the token's own embedding a large part of the residual stream. Without
    # it all tokens drift towards one direction and choose the same experts.
    damping = 2 * preset.layers if tensor.fill is Fill.RESIDUAL else 1
    return 1 / math.sqrt(tensor.shape[-1] * damping)


def router_weights(
    shape: tuple[int, ...], skew: float, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Return a router whose rows have log-normal lengths: long rows win more often."""
    gains = np.exp(skew * rng.standard_normal((shape[0], 1)))
    gains /= np.sqrt(np.mean(gains**2) * shape[1])
    return (rng.standard_normal(shape, dtype=np.float32) * gains).astype(np.float32)


def _small_tensor(tensor: FileTensor, skew: float, rng: np.random.Generator) -> Bytes:
    if tensor.fill is Fill.ROUTER:
        return encode_floats(router_weights(tensor.shape, skew, rng), tensor.format_name)
    ranges = {Fill.NORM: (0.9, 1.1), Fill.DECAY: (-4.0, -0.25), Fill.STEP_BIAS: (-4.0, -1.0)}
    return encode_floats(rng.uniform(*ranges[tensor.fill], tensor.shape), tensor.format_name)


def _copy_windows(target: Bytes, pool: Bytes, rng: np.random.Generator) -> None:
    """Fill `target` with runs of blocks from random places in `pool`, at memory speed."""
    blocks = target.reshape(-1, pool.shape[1])
    run = len(pool) // 2
    for start in range(0, len(blocks), run):
        window = blocks[start : start + run]
        source = rng.integers(run)
        window[:] = pool[source : source + len(window)]


def _write_file(
    path: Path,
    preset: Preset,
    tensors: Sequence[FileTensor],
    seed: int,
    router_skew: float,
    threads: int,
) -> None:
    *offsets, length = _write_header(path, preset, tensors)
    os.truncate(path, length)

    # Tensors of one format and deviation share a pool.
    pooled = (Fill.MATRIX, Fill.RESIDUAL, Fill.EMBEDDING)
    pool_keys = {t: (t.format_name, _deviation(t, preset)) for t in tensors if t.fill in pooled}

    def make_pool(key: tuple[str, float]) -> Bytes:
        format_name, std = key
        count = POOL_WEIGHTS // FORMATS[format_name].block_weights
        return random_blocks(
            format_name, count, std, labelled_rng(seed, f"{format_name} {std:.6g}")
        )

    def write_tensor(tensor: FileTensor, offset: int) -> None:
        # A map for each tensor lets threads fault pages in, and drop them, side by side.
        target = np.asarray(np.memmap(path, np.uint8, "r+", offset, (tensor.nbytes,)))
        rng = labelled_rng(seed, tensor.name)
        if tensor in pool_keys:
            _copy_windows(target, pools[pool_keys[tensor]], rng)
        else:
            target[:] = _small_tensor(tensor, router_skew, rng)

    with ThreadPoolExecutor(threads) as executor:
        keys = list(set(pool_keys.values()))
        pools = dict(zip(keys, executor.map(make_pool, keys), strict=True))
        list(executor.map(write_tensor, tensors, offsets))  # list() re-raises any failure


def _check_arguments(seed: int, router_skew: float) -> None:
    if seed < 0 or not 0 <= router_skew <= MAX_ROUTER_SKEW:
        raise ModelError(f"The seed must be 0 or more, and the router skew 0 to {MAX_ROUTER_SKEW}")


def reskew(path: Path, preset: Preset, router_skew: float, *, seed: int = 0) -> None:
    """Turn the preset's file into that of another skew, which differs only in its routers."""
    _check_arguments(seed, router_skew)
    tensors = list_tensors(preset)
    sizes = (
        gguf.GGUFWriter.ggml_pad(tensor.nbytes, gguf.GGUF_DEFAULT_ALIGNMENT)
        for tensor in reversed(tensors)
    )
    with path.open("r+b") as file:
        for tensor, from_end in zip(reversed(tensors), accumulate(sizes), strict=True):
            if tensor.fill is Fill.ROUTER:
                file.seek(-from_end, os.SEEK_END)
                file.write(_small_tensor(tensor, router_skew, labelled_rng(seed, tensor.name)).data)


def write_gguf(
    path: Path, preset: Preset, *, seed: int = 0, router_skew: float = 0.0, threads: int = 8
) -> None:
    """Write the preset's model to `path`, replacing any file there.

    `router_skew` spreads the experts' popularity: 0 is uniform.
    """
    _check_arguments(seed, router_skew)
    if path.exists() and not path.is_file():
        raise ModelError(f"{path} cannot be written: it is not a plain file")
    tensors = list_tensors(preset)
    # An interrupted file has its full length and would open, so it gets its name when it is whole.
    partial = path.parent / f"{path.name}.partial"
    try:
        # Running out of space under a memory map kills the process, so look first.
        needed = sum(tensor.nbytes for tensor in tensors)
        free = shutil.disk_usage(path.parent).free + (path.stat().st_size if path.exists() else 0)
        if needed > free:
            raise ModelError(
                f"{path} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free"
            )
        path.unlink(missing_ok=True)
        try:
            _write_file(partial, preset, tensors, seed, router_skew, threads)
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"{path} cannot be written: {error.strerror}") from None
