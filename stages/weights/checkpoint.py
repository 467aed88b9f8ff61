"""A model's files, opened: its shape, and its tensors under one set of names (see `layout`)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.errors import ModelError
from stages.weights.files import reading, to_float32
from stages.weights.folder_model import match_folder
from stages.weights.formats import Format, Packed
from stages.weights.gguf_file import read_gguf
from stages.weights.gguf_model import match_gguf
from stages.weights.inventory import Stored
from stages.weights.layout import NGRAM_TABLE
from stages.weights.spec import ModelSpec


class Checkpoint:
    """`path` is the folder, or a GGUF's first shard. `metadata` is empty for a folder."""

    def __init__(
        self, path: Path, spec: ModelSpec, stored: Sequence[Stored], metadata: Mapping[str, Any]
    ) -> None:
        self.path, self.spec, self.metadata = path, spec, metadata
        self._stored = {entry.tensor.name: entry for entry in stored}
        self._layers: dict[int | None, list[Stored]] = {}
        for entry in stored:
            self._layers.setdefault(entry.tensor.layer, []).append(entry)

    @property
    def is_gguf(self) -> bool:
        return bool(self.metadata)

    def matrix(self, name: str) -> Packed:
        """Return a view of the file, or a copy where rows or experts had to be put in order."""
        entry = self._stored[name]
        assert entry.tensor.kind == "matrix", name
        first, shape = entry.parts[0], entry.tensor.shape
        if first.shape != shape:
            return Packed(first.format, shape, np.stack([part.data for part in entry.parts]))
        if entry.paired_head_dim:
            pairs = first.data.reshape(-1, entry.paired_head_dim // 2, 2, first.data.shape[-1])
            return Packed(first.format, shape, pairs.swapaxes(1, 2).reshape(first.data.shape))
        if len(shape) == 2:  # it may be half of a matrix's columns
            return Packed(first.format, shape, np.ascontiguousarray(first.data))
        return first

    def describe(self, name: str) -> tuple[Format, tuple[int, ...]]:
        """Return a matrix's format and shape, reading nothing."""
        entry = self._stored[name]
        return entry.parts[0].format, entry.tensor.shape

    def vector(self, name: str) -> NDArray[np.float32]:
        """Return a writable copy. A norm is the plain multiplier, and `ssm_a` is -exp(A_log)."""
        entry = self._stored[name]
        assert entry.tensor.kind in ("norm", "vector"), name
        values = to_float32(entry.parts[0])
        return entry.convert(values) if entry.convert else values

    @property
    def ngram_shards(self) -> tuple[Packed, ...]:
        """The n-gram table's rows, in order."""
        return self._stored[NGRAM_TABLE].parts

    def layer_bytes(self, layer: int) -> int:
        return sum(entry.nbytes for entry in self._layers[layer])

    def layer_expert_bytes(self, layer: int) -> int:
        """Return the routed experts' part of `layer_bytes`."""
        return sum(e.nbytes for e in self._layers[layer] if e.tensor.role.endswith("_exps"))

    def layer_bytes_per_token(self, layer: int) -> int:
        """Return the bytes that decoding one token reads."""
        moe, total = self.spec.moe, self.layer_bytes(layer)
        if not moe:
            return total
        idle_experts = moe.experts - moe.experts_used
        return total - self.layer_expert_bytes(layer) // moe.experts * idle_experts

    @property
    def embedding_bytes(self) -> int:
        return self._stored["token_embd"].nbytes

    @property
    def head_bytes(self) -> int:
        """The final norm or mixer and the head, which counts here even where it is tied."""
        own = sum(e.nbytes for e in self._layers[None] if e.tensor.role.startswith("output"))
        return own + (self.embedding_bytes if self.spec.tied_head else 0)


def _open_folder(folder: Path) -> Checkpoint:
    if not (folder / "config.json").exists() and (files := sorted(folder.glob("*.gguf"))):
        raise ModelError(f"{folder} has no config.json. For a GGUF, name its file: {files[0]}")
    return Checkpoint(folder, *match_folder(folder), metadata={})


def open_checkpoint(path: Path) -> Checkpoint:
    """Check the headers of a folder, or of a GGUF given by any shard, and read no weights."""
    # Not `resolve`: in the Hugging Face cache, the links have the names and the files do not.
    path = path.absolute()
    with reading(path):
        path.stat()
        if path.is_dir():
            return _open_folder(path)
        if path.suffix in (".safetensors", ".json"):
            return _open_folder(path.parent)
    file = read_gguf(path)
    return Checkpoint(file.path, *match_gguf(file), metadata=file.metadata)
