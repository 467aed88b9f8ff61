"""A folder of safetensors files.

The `safetensors` package hands out copies, and NumPy has no bfloat16, so the files are mapped here.
"""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from stages.errors import ModelError
from stages.weights.files import (
    MAX_HEADER_BYTES,
    map_file,
    reading,
    require_length,
    stored_bytes,
    view,
)
from stages.weights.formats import FORMATS, Field, Format, Packed

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
INT64 = Format("I64", 27, 1, (Field("value", 8),))  # the n-gram hash's constants

_FORMAT_BY_DTYPE = {"I64": INT64} | {name: FORMATS[name] for name in ("F32", "F16", "BF16")}
_Offset = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=1)], ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Offset, _Offset]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _decode[T](path: Path, text: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ModelError(f"{path} is damaged: {error}") from None


def _read_json[T](path: Path, kind: type[T]) -> T:
    with reading(path), path.open("rb") as file:
        text = file.read(MAX_HEADER_BYTES)
    return _decode(path, text.removeprefix(codecs.BOM_UTF8), kind)


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    return _read_json(folder / name, dict[str, Any])


def weight_files(folder: Path, prefix: str = "") -> list[str]:
    """Return the names of the files that hold the folder's model, or its tensors under `prefix`."""
    if not (folder / INDEX).exists():
        return [SINGLE_FILE]
    files = _read_json(folder / INDEX, _Index).weight_map
    names = sorted({name for tensor, name in files.items() if tensor.startswith(prefix)})
    for name in names:
        if not name.isprintable() or Path(name).is_absolute() or ".." in Path(name).parts:
            raise ModelError(f"{folder / INDEX} names {name!r:.80}, which is not in its folder")
    return names


def _read_file(path: Path, wanted: Callable[[str], bool]) -> dict[str, Packed]:
    mapped = map_file(path)
    start = 8 + int.from_bytes(mapped[:8], "little")
    if start > MAX_HEADER_BYTES:
        raise ModelError(f"{path} is not a safetensors file")
    require_length(path, mapped, start)
    header = _decode(path, mapped[8:start], dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    entries = {name: _decode(path, text, _Entry) for name, text in header.items()}
    end = 0
    for first, last in sorted(entry.data_offsets for entry in entries.values()):
        if first != end or last < first:
            raise ModelError(f"{path} is damaged: its tensors overlap or leave a gap")
        end = last
    require_length(path, mapped, start + end)
    return {
        name: view(mapped, start + entry.data_offsets[0], *_type_and_shape(path, name, entry))
        for name, entry in entries.items()
        if wanted(name)
    }


def _type_and_shape(path: Path, name: str, entry: _Entry) -> tuple[Format, tuple[int, ...]]:
    if entry.dtype not in _FORMAT_BY_DTYPE:
        raise ModelError(
            f"{path} stores {name!r:.120} as {entry.dtype!r:.20}. Strata reads F32, F16 and BF16 "
            "safetensors, and quantized models from GGUF"
        )
    kind, shape = _FORMAT_BY_DTYPE[entry.dtype], entry.shape or (1,)
    if stored_bytes(kind, shape) != entry.data_offsets[1] - entry.data_offsets[0]:
        raise ModelError(f"{path} is damaged: the size of {name!r:.120} does not fit its shape")
    return kind, shape


def read_tensors(paths: Iterable[Path], wanted: Callable[[str], bool]) -> dict[str, Packed]:
    """Return the tensors whose names are `wanted`, from all the files."""
    tensors: dict[str, Packed] = {}
    for path in paths:
        found = _read_file(path, wanted)
        if repeated := found.keys() & tensors.keys():
            raise ModelError(f"{path} repeats the tensor {min(repeated)!r:.120}")
        tensors |= found
    return tensors
