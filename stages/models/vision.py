"""The Qwen families' vision tower: a transformer over patches, which it then merges into tokens."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stages.experts.host import release_pages
from stages.kernels.reference.blocks import decode
from stages.messages import Image
from stages.weights.formats import Packed
from stages.weights.vision import VisionCheckpoint
from stages.weights.vision_spec import CHANNELS, is_halved

_NORM_EPSILON = 1e-6
_ROPE_THETA = 10_000.0


def _product_type(device: torch.device, exact: bool) -> torch.dtype:
    if exact or device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def _widen(part: Packed) -> Tensor:
    values = decode(torch.from_numpy(part.data.copy()), part.format)
    release_pages(part.data)
    return values


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn x [heads, patches, head_dim] by angles [patches, head_dim / 2], in float32."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)


class VisionTower:
    """Residuals, norms and rotations are float32; on a GPU the products are 16-bit unless exact.

    `on_placed` is told each tensor's bytes in its file. `nbytes` is what all take once loaded.
    """

    def __init__(
        self,
        vision: VisionCheckpoint,
        device: torch.device | str,
        exact: bool,
        on_placed: Callable[[int], None],
    ) -> None:
        self.spec, self.device = vision.spec, torch.device(device)
        self._dtype = _product_type(self.device, exact)
        self._weights: dict[str, Tensor] = {}
        for name, parts in vision.tensors.items():
            values = sum(map(_widen, parts[1:]), _widen(parts[0]))
            dtype = self._dtype if is_halved(name) else torch.float32
            self._weights[name] = values.to(dtype).to(self.device)
            on_placed(sum(part.data.nbytes for part in parts))
        self.nbytes = sum(weight.nbytes for weight in self._weights.values())

    @torch.no_grad()
    def __call__(self, image: Image) -> Tensor:
        """Return the image's tokens as float32 [rows * columns, width], on the tower's device."""
        grid = image.rows * self.spec.merge_size, image.columns * self.spec.merge_size
        x = self._linear("v.patch_embd", self._patches(image.pixels, *grid))
        x += self._positions(*grid)
        angles = self._angles(*grid)
        cos, sin = angles.cos(), angles.sin()
        for layer in range(self.spec.layers):
            x += self._attention(f"v.blk.{layer}", x, cos, sin)
            x += self._mlp(f"v.blk.{layer}", x)
        merged = self._norm("v.post_ln", x).view(image.rows * image.columns, -1)
        return self._linear("mm.2", F.gelu(self._linear("mm.0", merged))).float()

    def _by_token(self, grid: Tensor) -> Tensor:
        """Flatten [patch rows, patch columns, ...] so that each token's patches lie together."""
        merge = self.spec.merge_size
        blocks = grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge))
        return blocks.transpose(1, 2).flatten(0, 3)

    def _patches(self, pixels: bytes, rows: int, columns: int) -> Tensor:
        """Return normalized pixels [patches, channels * side * side]."""
        spec, side = self.spec, self.spec.patch_size
        values = torch.tensor(np.frombuffer(pixels, np.uint8), device=self.device)
        grid = values.view(rows, side, columns, side, CHANNELS).permute(0, 2, 4, 1, 3)
        mean, std = torch.tensor((spec.mean, spec.std), device=self.device)[..., None, None]
        return self._by_token(grid).contiguous().float().div_(255).sub_(mean).div_(std).flatten(1)

    def _positions(self, rows: int, columns: int) -> Tensor:
        """Stretch the learned square of positions over the image."""
        side = self.spec.position_side
        table = self._weights["v.position_embd.weight"].view(1, side, side, -1).permute(0, 3, 1, 2)
        grid = F.interpolate(table, (rows, columns), mode="bilinear", align_corners=True)
        return self._by_token(grid[0].permute(1, 2, 0))

    def _angles(self, rows: int, columns: int) -> Tensor:
        """Return [patches, head_dim / 2]: the row's angles, then the column's."""
        count = self.spec.hidden_width // self.spec.heads // 4
        frequencies = 1 / _ROPE_THETA ** (torch.arange(count) / count)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
        places = self._by_token(places.view(rows, columns, 2))
        return (places[..., None] * frequencies).flatten(1).to(self.device)

    def _attention(self, block: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self._linear(f"{block}.attn_qkv", self._norm(f"{block}.ln1", x))
        # The fused attention kernels, which keep no matrix of scores, need the batch axis.
        q, k, v = qkv.view(1, len(x), 3, self.spec.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(_rotate(q, cos, sin), _rotate(k, cos, sin), v)
        return self._linear(f"{block}.attn_out", mixed[0].transpose(0, 1).flatten(1))

    def _mlp(self, block: str, x: Tensor) -> Tensor:
        inner = self._linear(f"{block}.ffn_up", self._norm(f"{block}.ln2", x))
        return self._linear(f"{block}.ffn_down", F.gelu(inner, approximate="tanh"))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return F.layer_norm(x, weight.shape, weight, bias, _NORM_EPSILON).to(self._dtype)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return F.linear(x, weight.flatten(1), bias)
