"""Matches the tensors of a file with those that its model needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stages.errors import ModelError
from stages.weights.files import cut_rows, halve_columns
from stages.weights.formats import FORMATS, Packed
from stages.weights.layout import Tensor
from stages.weights.rotary import Floats


@dataclass(frozen=True)
class Stored:
    """Where one of the model's tensors lies, and what is to be done to it when it is read."""

    tensor: Tensor
    parts: tuple[Packed, ...]  # several: experts saved one by one, or the n-gram table's shards
    paired_head_dim: int = 0  # rows are in rotary pairs, within heads of this width
    convert: Callable[[Floats], Floats] | None = None

    @property
    def nbytes(self) -> int:
        """The size as `Checkpoint` hands it out."""
        if self.tensor.kind in ("norm", "vector"):
            return 4 * math.prod(self.tensor.shape)
        return sum(part.data.nbytes for part in self.parts)


class Inventory:
    """A file's tensors under its own names. Each is taken once, and none may be left over."""

    def __init__(self, path: Path, tensors: dict[str, Packed]) -> None:
        self.path, self.left = path, dict(tensors)

    def peek(self, name: str) -> Packed:
        if name not in self.left:
            raise ModelError(f"{self.path} lacks the tensor {name}")
        return self.left[name]

    def take(self, name: str, shape: tuple[int, ...], *, packed: bool = True) -> Packed:
        found = self.peek(name)
        # The formats differ in the axes of size 1 that they keep.
        if found.shape[-1] != shape[-1] or _squeeze(found.shape) != _squeeze(shape):
            raise ModelError(
                f"{self.path}: {name} has the shape {list(found.shape)}, "
                f"but the model's description gives {list(shape)}"
            )
        if found.format.name not in FORMATS or not (packed or found.format.is_float):
            raise ModelError(f"{self.path}: {name} is {found.format.name}, not a float type")
        del self.left[name]
        return Packed(found.format, shape, found.data.reshape(*shape[:-1], -1))

    def take_parts(self, names: Sequence[str], tensor: Tensor) -> tuple[Packed, ...]:
        """Take the experts of a stack, or the shards of a table."""
        if tensor.kind == "table":
            parts = [self.take(name, (self.peek(name).shape[0], tensor.shape[1])) for name in names]
            if (rows := sum(part.shape[0] for part in parts)) < tensor.shape[0]:
                raise ModelError(
                    f"{self.path}: the n-gram table has {rows:,} of its {tensor.shape[0]:,} rows"
                )
        else:
            parts = [self.take(name, tensor.shape[1:]) for name in names]
        if len({part.format.name for part in parts}) > 1:
            raise ModelError(f"{self.path}: {names[0]} and its like are of different types")
        return tuple(parts)

    def unfuse(self, name: str, first: tuple[str, Tensor], second: tuple[str, Tensor]) -> None:
        """Cut a fused matrix, if the file has it, into two that can be taken by the given names."""
        if name not in self.left or first[0] in self.left or second[0] in self.left:
            return
        *stack, rows, width = first[1].shape
        if first[1].role == "nextn.embedding_proj":  # the one pair that lies side by side
            self.left[first[0]], self.left[second[0]] = self._take_halves(name, rows, width)
            return
        fused = self.take(name, (*stack, rows + second[1].shape[-2], width))
        self.left[first[0]] = cut_rows(fused, slice(rows))
        self.left[second[0]] = cut_rows(fused, slice(rows, None))

    def _take_halves(self, name: str, rows: int, width: int) -> tuple[Packed, Packed]:
        fused = self.take(name, (rows, 2 * width))
        if width % fused.format.block_weights:
            raise ModelError(
                f"{self.path}: {name} is {fused.format.name}, whose blocks straddle its two "
                f"halves of {width} columns. Quantize that tensor to Q8_0"
            )
        return halve_columns(fused)

    def require_empty(self) -> None:
        if not self.left:
            return
        name = min(self.left, key=lambda name: (not name.endswith(".bias"), name))
        reason = "biases are not supported" if name.endswith(".bias") else "it has no use for it"
        raise ModelError(f"Strata cannot run {self.path} with its tensor {name!r:.120}: {reason}")


def _squeeze(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
