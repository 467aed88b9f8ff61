"""Random matrices in any format."""

import numpy as np
import torch

from stages.kernels.reference.blocks import FLOAT_TYPES, decode
from stages.weights.formats import FORMATS, Packed


def random_packed(name, shape, seed=0):
    """Random bits, keeping only the blocks whose largest weight is between 0.01 and 1."""
    layout, generator = FORMATS[name], torch.Generator().manual_seed(seed)
    if layout.is_float:
        values = torch.randn(shape, generator=generator).div(8).to(FLOAT_TYPES[name])
        return Packed(layout, shape, values.view(torch.uint8).numpy())
    pool = torch.randint(256, (4096, layout.block_bytes), generator=generator, dtype=torch.uint8)
    peaks = decode(pool, layout).abs().amax(1)
    pool = pool[(peaks > 0.01) & (peaks < 1)]
    count = np.prod(shape) // layout.block_weights
    blocks = pool[torch.randint(len(pool), (count,), generator=generator)]
    return Packed(layout, shape, blocks.view(*shape[:-1], -1).numpy())


def libggml_blocks(shared, name):
    """Return packed rows and the values that libggml decodes from them."""
    archive = np.load(shared / "test-models" / "quant-blocks.npz")
    values = archive[f"{name}.values"]
    data = archive[f"{name}.packed"].view(np.uint8).reshape(len(values), -1)
    return Packed(FORMATS[name], values.shape, data), torch.from_numpy(values)
