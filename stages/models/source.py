"""Where blocks get their weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stages.experts.cache import ExpertCache
from stages.experts.host import release_pages
from stages.kernels.operands import CachedExperts, Matrix, MlpWeights
from stages.kernels.reference import Kernels
from stages.weights.checkpoint import Checkpoint
from stages.weights.spec import ModelSpec


@dataclass(frozen=True)
class Source:
    """A checkpoint's tensors, or one layer's, placed on the kernels' device as they are named."""

    checkpoint: Checkpoint
    kernels: Kernels
    on_placed: Callable[[int], None]  # is told the bytes of each tensor
    expert_cache: ExpertCache | None = None
    index: int | None = None  # of the layer

    @property
    def spec(self) -> ModelSpec:
        return self.checkpoint.spec

    def layer(self, index: int) -> Source:
        return replace(self, index=index)

    def matrix(self, name: str) -> Matrix:
        packed = self.checkpoint.matrix(self._full(name))
        matrix = self.kernels.place(packed)
        if self.kernels.device.type != "cpu":
            release_pages(packed.data)
        self.on_placed(packed.data.nbytes)
        return matrix

    def vector(self, name: str) -> Tensor:
        vector = torch.from_numpy(self.checkpoint.vector(self._full(name))).contiguous()
        self.on_placed(vector.nbytes)
        return vector.to(self.kernels.device)

    def mlp(self, suffix: str = "") -> MlpWeights:
        return MlpWeights(*(self.matrix(f"ffn_{part}{suffix}") for part in ("gate", "up", "down")))

    def experts(self) -> CachedExperts:
        if self.expert_cache and self.index is not None:
            return self.expert_cache.experts(self.index)
        return CachedExperts(self.mlp("_exps"))

    def stream_norm(self, name: str) -> Tensor:
        """Return a norm's weights as [streams, width]."""
        return self.vector(name).view(-1, self.spec.width)

    def _full(self, name: str) -> str:
        return name if self.index is None else f"blk.{self.index}.{name}"
