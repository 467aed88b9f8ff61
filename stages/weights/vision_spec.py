"""The shape of a Qwen vision tower, what it asks of an image, and the memory that it takes."""

from __future__ import annotations

import math
from dataclasses import dataclass

# Larger images are scaled down to this. Attention in the tower grows with its square.
MAX_IMAGE_TOKENS = 2048
CHANNELS = 3
_LIBRARY_BYTES = 48 << 20  # cuBLAS's workspaces, and the allocator's rounding


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    layers: int
    heads: int
    hidden_width: int
    mlp_width: int
    width: int  # of its output, which is the language model's
    position_side: int  # the learned positions are a square of this many patches a side
    patch_size: int  # pixels along a patch's side
    merge_size: int  # patches along a token's side
    mean: tuple[float, ...]
    std: tuple[float, ...]
    min_pixels: int
    max_pixels: int
    token: int  # the placeholder that the chat template writes for an image

    @property
    def token_side(self) -> int:
        """The pixels along a token's side."""
        return self.patch_size * self.merge_size

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the tower's tensors, under an mmproj's names. The patch kernel is one frame's."""
        hidden, merged = self.hidden_width, self.hidden_width * self.merge_size**2
        block = {
            "ln1": (hidden,),
            "attn_qkv": (3 * hidden, hidden),
            "attn_out": (hidden, hidden),
            "ln2": (hidden,),
            "ffn_up": (self.mlp_width, hidden),
            "ffn_down": (hidden, self.mlp_width),
        }
        modules: dict[str, tuple[int, ...]] = {
            "v.patch_embd": (hidden, CHANNELS, self.patch_size, self.patch_size),
            **{f"v.blk.{i}.{name}": block[name] for i in range(self.layers) for name in block},
            "v.post_ln": (hidden,),
            "mm.0": (merged, merged),
            "mm.2": (self.width, merged),
        }
        return {
            "v.position_embd.weight": (self.position_side**2, hidden),
            **{f"{name}.weight": shape for name, shape in modules.items()},
            **{f"{name}.bias": shape[:1] for name, shape in modules.items()},
        }

    def weight_bytes(self, *, half: bool) -> int:
        """Return the size of the loaded tower. `half` is a GPU's, unless it is exact."""
        return sum(
            math.prod(shape) * (2 if half and is_halved(name) else 4)
            for name, shape in self.shapes().items()
        )

    def workspace_bytes(self, *, half: bool) -> int:
        """Return a bound on what encoding the largest image takes besides the weights."""
        hidden, patches = self.hidden_width, MAX_IMAGE_TOKENS * self.merge_size**2
        # For a patch, in float32: the residuals, their norm, and a rotation's three temporaries.
        # In the products' type: the larger of attention's tensors and the MLP's.
        block = 4 * 5 * hidden + (2 if half else 4) * max(6 * hidden, hidden + 2 * self.mlp_width)
        pixels = CHANNELS * self.patch_size**2 * (1 + 1 + 4)  # as given, in order, and normalized
        output = MAX_IMAGE_TOKENS * self.width * (2 + 4)
        return patches * max(block, pixels + 4 * 3 * hidden) + output + _LIBRARY_BYTES


def is_halved(name: str) -> bool:
    """Whether a GPU keeps a tensor in 16 bits. Norms and embeddings stay in float32."""
    return name.startswith("mm.") or ".attn_" in name or ".ffn_" in name
