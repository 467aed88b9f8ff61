"""Where blocks get their weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stages.experts.cache import ExpertCache
from stages.kernels.operands import Locate, Matrix, MlpWeights
from stages.kernels.reference import Kernels
from stages.weights.checkpoint import Checkpoint
from stages.weights.spec import ModelSpec


@dataclass(frozen=True)
class Source:
    """A checkpoint's tensors under a prefix, placed on the kernels' device as they are named."""

    checkpoint: Checkpoint
    kernels: Kernels
    on_placed: Callable[[int], None]  # is told the bytes of each tensor
    expert_cache: ExpertCache | None = None
    prefix: str = ""

    @property
    def spec(self) -> ModelSpec:
        return self.checkpoint.spec

    def layer(self, index: int) -> Source:
        return replace(self, prefix=f"blk.{index}.")

    def matrix(self, name: str) -> Matrix:
        packed = self.checkpoint.matrix(self.prefix + name)
        matrix = self.kernels.place(packed)
        self.on_placed(packed.data.nbytes)
        return matrix

    def vector(self, name: str) -> Tensor:
        vector = torch.from_numpy(self.checkpoint.vector(self.prefix + name)).contiguous()
        self.on_placed(vector.nbytes)
        return vector.to(self.kernels.device)

    def mlp(self, suffix: str = "") -> MlpWeights:
        return MlpWeights(*(self.matrix(f"ffn_{part}{suffix}") for part in ("gate", "up", "down")))

    def experts(self) -> tuple[MlpWeights, Locate | None]:
        if self.expert_cache:
            return self.expert_cache.load_next(self.on_placed)
        return self.mlp("_exps"), None

    def stream_norm(self, name: str) -> Tensor:
        """Return a norm's weights as [streams, width]."""
        return self.vector(name).view(-1, self.spec.width)
