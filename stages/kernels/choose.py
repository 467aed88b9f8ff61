"""Picks the backend for a device."""

from __future__ import annotations

import os
import shutil
from importlib.util import find_spec

import torch

from stages.kernels.reference import Kernels
from stages.weights.spec import ModelSpec


def choose_kernels(
    device: torch.device, spec: ModelSpec, *, exact: bool, threads: int
) -> tuple[Kernels, str | None]:
    """Return the fastest backend, and a line for the user if that is the portable one."""
    if device.type == "cpu":
        from stages.kernels.cpu import CpuKernels

        return CpuKernels(device, exact=exact, threads=threads), None
    if reason := _why_portable(device, spec, exact):
        return Kernels(device, exact=exact), f"using the slow, portable PyTorch kernels: {reason}"
    from stages.kernels.gpu import GpuKernels

    return GpuKernels(device, torch.cuda.get_device_capability(device)), None


def _why_portable(device: torch.device, spec: ModelSpec, exact: bool) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "the fused ones need an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the fused ones need compute capability 8.0"
    if exact:
        return "the fused ones round activations, which --dtype float32 forbids"
    if not find_spec("triton"):
        return "the fused ones need Triton, from Strata's `cuda` extra"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton needs gcc or clang to start the fused ones"
    head_dims = [spec.attention.head_dim]
    if spec.delta:
        head_dims += [spec.delta.key_dim, spec.delta.value_dim]
    if spec.attention.indexer:
        head_dims.append(spec.attention.indexer.head_dim)
    if any(dim not in (32, 64, 128, 256) for dim in head_dims):
        return "the fused ones need heads of 32, 64, 128 or 256 features"
    widths = [spec.width, spec.ffn_width, 2 * spec.streams.rank if spec.streams else 0]
    if spec.moe:
        widths += [spec.moe.expert_width, spec.moe.shared_width]
    if any(width % 32 for width in widths):
        return "the fused ones need layer widths that are multiples of 32"
    return None
