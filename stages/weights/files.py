"""Read-only maps of model files, and views of the tensors in them."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stages.errors import ModelError
from stages.weights.formats import Format, Packed

MAX_HEADER_BYTES = 128 << 20  # the largest published headers take 11 MB


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's refusal to read `path` into a message."""
    try:
        yield
    except FileNotFoundError:
        raise ModelError(f"{path} is missing") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


def map_file(path: Path) -> mmap.mmap:
    with reading(path):
        if not path.stat().st_size or not path.is_file():
            raise ModelError(f"{path} is {'empty' if path.is_file() else 'not a file'}")
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if mapped[:24] == b"version https://git-lfs.":
        raise ModelError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
    return mapped


def require_length(path: Path, mapped: mmap.mmap, nbytes: int) -> None:
    if len(mapped) < nbytes:
        raise ModelError(
            f"{path} is cut short: it has {len(mapped):,} bytes and needs {nbytes:,}. "
            "Download it again"
        )


def stored_bytes(kind: Format, shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1]) * kind.row_bytes(shape[-1])


def view(mapped: mmap.mmap, offset: int, kind: Format, shape: tuple[int, ...]) -> Packed:
    data = np.frombuffer(mapped, np.uint8, stored_bytes(kind, shape), offset)
    return Packed(kind, shape, data.reshape(*shape[:-1], -1))


def cut_rows(matrix: Packed, rows: slice) -> Packed:
    """Return a view of some output rows of a matrix, or of each matrix in a stack."""
    data = matrix.data[..., rows, :]
    return Packed(matrix.format, (*data.shape[:-1], matrix.shape[-1]), data)


def halve_columns(matrix: Packed) -> tuple[Packed, Packed]:
    """Return views of a matrix's left and right halves, whose rows lie apart."""
    shape = (matrix.shape[0], matrix.shape[1] // 2)
    left, right = np.split(matrix.data, 2, axis=1)
    return Packed(matrix.format, shape, left), Packed(matrix.format, shape, right)


def to_float32(tensor: Packed) -> NDArray[np.float32]:
    """Return a writable copy of a tensor in a float format."""
    if tensor.format.name == "BF16":
        return (tensor.data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return tensor.data.view(f"<f{tensor.format.block_bytes}").astype(np.float32)
