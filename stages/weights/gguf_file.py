"""The GGUF container, whole or split.

The `gguf` package's reader refuses a file that holds Q2_0, and builds arrays for each of a
vocabulary's half a million strings, so the header is parsed here.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from stages.errors import ModelError
from stages.weights.files import MAX_HEADER_BYTES, map_file, require_length, stored_bytes, view
from stages.weights.formats import FORMATS, Format, Packed

MAX_ENTRIES = 1 << 16  # keys, or tensors, in one file
MAX_ARRAY_ITEMS = 1 << 22

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_FORMAT_BY_ID = {kind.type_id: kind for kind in FORMATS.values()}
_STRING, _ARRAY = 8, 9
_STRUCT_CODES = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_unpack_length = struct.Struct("<Q").unpack_from


class Metadata(Mapping[str, Any]):
    """A file's keys and values. An array is a list, decoded when it is first asked for."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        return value() if callable(value) else value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class Gguf:
    path: Path
    metadata: Metadata
    tensors: dict[str, Packed]


class _Entry(NamedTuple):
    name: str
    kind: Format
    shape: tuple[int, ...]
    offset: int  # from the start of the data

    @property
    def end(self) -> int:
        return self.offset + stored_bytes(self.kind, self.shape)


class _Header:
    """A cursor over the start of one file."""

    def __init__(self, path: Path) -> None:
        self.path, self.mapped, self.position = path, map_file(path), 0

    def damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self.path} is damaged: {reason}")

    def skip(self, nbytes: int) -> int:
        """Move on, and return the position before."""
        start, self.position = self.position, self.position + nbytes
        if self.position > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims to be over {MAX_HEADER_BYTES >> 20} MiB long")
        if self.position > len(self.mapped):
            raise ModelError(f"{self.path} is cut short or damaged: it ends inside its header")
        return start

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.mapped, self.skip(struct.calcsize(code)))[0]

    def count(self, code: str, what: str, limit: int) -> int:
        count: int = self.number(code)
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        start = self.skip(self.number("Q"))
        return self.mapped[start : self.position].decode(errors="replace")

    def struct_code(self, type_id: int) -> str:
        if type_id not in _STRUCT_CODES:
            raise self.damaged(f"its header has a value of the unknown type {type_id}")
        return _STRUCT_CODES[type_id]

    def value(self) -> Any:
        type_id = self.number("I")
        if type_id == _STRING:
            return self.string()
        if type_id == _ARRAY:
            return cache(self.array())
        return self.number(self.struct_code(type_id))

    def array(self) -> Callable[[], list[Any]]:
        type_id, count = self.number("I"), self.count("Q", "items in an array", MAX_ARRAY_ITEMS)
        if type_id == _STRING:
            return self.strings(count)
        layout = f"<{count}{self.struct_code(type_id)}"
        start = self.skip(struct.calcsize(layout))
        return lambda: list(struct.unpack_from(layout, self.mapped, start))

    def strings(self, count: int) -> Callable[[], list[str]]:
        mapped, start = self.mapped, self.position
        end, last = start, min(len(mapped), MAX_HEADER_BYTES) - 8
        for _ in range(count):
            if end > last:
                end += 8  # so that `skip` refuses it
                break
            end += 8 + _unpack_length(mapped, end)[0]
        self.skip(end - start)

        def decode() -> list[str]:
            items, stop = [], start
            for _ in range(count):
                first = stop + 8
                stop = first + _unpack_length(mapped, stop)[0]
                items.append(mapped[first:stop].decode(errors="replace"))
            return items

        return decode

    def entry(self) -> _Entry:
        name = self.string()
        axes = self.count("I", "axes in a tensor", 4)
        shape = tuple(reversed([self.number("Q") for _ in range(axes)])) or (1,)
        type_id = self.number("I")
        if type_id not in _FORMAT_BY_ID:
            raise ModelError(
                f"{self.path} stores {name!r:.80} as {_type_name(type_id)}, "
                "which Strata does not read"
            )
        kind = _FORMAT_BY_ID[type_id]
        if 0 in shape or shape[-1] % kind.block_weights:
            raise self.damaged(f"{name!r:.80} of shape {list(shape)} is not whole {kind.name} rows")
        return _Entry(name, kind, shape, self.number("Q"))

    def tensors(self, count: int, alignment: Any) -> dict[str, Packed]:
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self.damaged("general.alignment is not a power of two")
        entries = sorted((self.entry() for _ in range(count)), key=lambda entry: entry.offset)
        if not entries:  # such a shard may lack the padding after its header
            return {}
        if len({entry.name for entry in entries}) < count:
            raise self.damaged("two tensors have the same name")
        if entries[0].offset:
            raise self.damaged("its first tensor does not start its data")
        for entry, following in pairwise(entries):
            if following.offset != _pad(entry.end, alignment):
                raise self.wrong_size(entry, following.offset - entry.offset)
        start = _pad(self.position, alignment)
        require_length(self.path, self.mapped, start + entries[-1].end)
        return {e.name: view(self.mapped, start + e.offset, e.kind, e.shape) for e in entries}

    def wrong_size(self, entry: _Entry, room: int) -> ModelError:
        reason = (
            f"{entry.name!r:.80} takes {entry.end - entry.offset:,} bytes as {entry.kind.name}, "
            f"but the file gives it {room:,}"
        )
        if entry.kind.name != "Q2_0":
            return self.damaged(reason)
        return ModelError(
            f"{self.path}: {reason}. Some forks of llama.cpp use type 42 for a block of 128 "
            "weights, which Strata does not read"
        )


def _pad(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _type_name(type_id: int) -> str:
    from gguf import GGMLQuantizationType

    names = {kind.value: kind.name for kind in GGMLQuantizationType}
    return names.get(type_id, f"type {type_id}")


def read_gguf_file(path: Path) -> Gguf:
    """Read the header of one file, which may be a shard."""
    header = _Header(path)
    if header.mapped[:4] != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file")
    header.skip(4)
    if (version := header.number("I")) not in (2, 3):
        raise ModelError(f"{path} is GGUF version {version}; Strata reads little-endian 2 and 3")
    tensor_count = header.count("Q", "tensors", MAX_ENTRIES)
    key_count = header.count("Q", "keys", MAX_ENTRIES)
    metadata = Metadata({header.string(): header.value() for _ in range(key_count)})
    return Gguf(path, metadata, header.tensors(tensor_count, metadata.get("general.alignment", 32)))


def shard_names(name: str) -> list[str]:
    """Return the names of all the files of the model that has a file of this name, in order."""
    match = _SHARD.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def read_gguf(path: Path) -> Gguf:
    """Read a model from any of its shards: the first one's path and metadata, and all tensors."""
    named = read_gguf_file(path)
    count = named.metadata.get("split.count", 1)
    if count in (0, 1):  # merging shards leaves a count of 0
        return named
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count!r:.20} shards, but its name does not end in the matching "
            "-0000N-of-0000M.gguf, so the others cannot be found"
        )
    shards = [named if other == path else read_gguf_file(other) for other in paths]
    for index, shard in enumerate(shards):
        if (shard.metadata.get("split.no"), shard.metadata.get("split.count")) != (index, count):
            raise ModelError(f"{shard.path} is not shard {index + 1} of {count}, despite its name")
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    total = shards[0].metadata.get("split.tensors.count")
    if not total == len(tensors) == sum(len(shard.tensors) for shard in shards):
        raise ModelError(
            f"The shards of {paths[0]} do not add up to its {total!r:.20} tensors. They may come "
            "from different uploads: download them all again"
        )
    return Gguf(paths[0], shards[0].metadata, tensors)
