"""A layer's state on the device."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from stages.messages import Capacity
from stages.state.sizes import layer_stores
from stages.weights.spec import ModelSpec

LayerState = Mapping[str, Tensor]


def allocate_state(
    spec: ModelSpec, layer: int, capacity: Capacity, device: torch.device, half: torch.dtype
) -> LayerState:
    """Return the layer's stores, unfilled: kernels read only positions that were written."""
    return {
        name: torch.empty(store.shape, dtype=half if store.half else torch.float32, device=device)
        for name, store in layer_stores(spec, layer, capacity).items()
    }
