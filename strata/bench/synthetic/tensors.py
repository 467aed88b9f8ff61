"""The tensors of a synthetic file: the loader's list, with a format and a filling for each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from stages.weights.files import stored_bytes
from stages.weights.formats import FORMATS
from stages.weights.gguf_model import gguf_name
from stages.weights.layout import NGRAM_TABLE, Tensor, model_tensors, mtp_tensors
from stages.weights.spec import ModelSpec
from strata.bench.synthetic.metadata import preset_spec
from strata.bench.synthetic.presets import Preset


class Fill(Enum):
    """What a tensor holds."""

    MATRIX = auto()  # deviation 1 / sqrt(inputs), which keeps activations near 1
    RESIDUAL = auto()  # a damped matrix, since its output is added to the residual stream
    EMBEDDING = auto()  # deviation 1
    ROUTER = auto()  # a matrix with one gain per expert
    NORM = auto()  # near 1
    DECAY = auto()  # -exp(A_log) of the gated delta net: must be negative
    STEP_BIAS = auto()  # its time-step bias, before the softplus


_RESIDUAL = ("attn_output", "ssm_out", "ffn_down_exps", "ffn_down_shexp", "ple_value", "ple_conv1d")
_FILLS = {
    **dict.fromkeys(_RESIDUAL, Fill.RESIDUAL),
    **dict.fromkeys(("token_embd", NGRAM_TABLE), Fill.EMBEDDING),
    "ffn_gate_inp": Fill.ROUTER,
    "ssm_a": Fill.DECAY,
    "ssm_dt": Fill.STEP_BIAS,
}


@dataclass(frozen=True)
class FileTensor:
    """`shape` is in numpy's order: the input dimension is last."""

    name: str
    shape: tuple[int, ...]
    fill: Fill
    format_name: str = "F32"

    @property
    def nbytes(self) -> int:
        kind = FORMATS[self.format_name]
        if self.shape[-1] % kind.block_weights:
            raise ValueError(f"rows of {self.name} are not whole {self.format_name} blocks")
        return stored_bytes(kind, self.shape)


def _in_file(tensor: Tensor, spec: ModelSpec, format_name: str = "F32") -> FileTensor:
    fill = Fill.NORM if tensor.kind == "norm" else _FILLS.get(tensor.role, Fill.MATRIX)
    # The published files keep this one as a vector.
    shape = tensor.shape[1:] if tensor.role == "ffn_gate_inp_shexp" else tensor.shape
    return FileTensor(gguf_name(tensor, spec), shape, fill, format_name)


def _mtp_block(preset: Preset, spec: ModelSpec) -> Iterator[FileTensor]:
    for tensor in mtp_tensors(spec):
        if tensor.role == "nextn.embedding_proj":  # files hold it and the next side by side
            fused = tensor._replace(role="nextn.eh_proj", shape=(spec.width, 2 * spec.width))
            yield _in_file(fused, spec, preset.mtp_format)
        elif tensor.kind == "norm":
            yield _in_file(tensor, spec)
        elif tensor.role != "nextn.hidden_proj":
            yield _in_file(tensor, spec, preset.mtp_mix.get(tensor.role, preset.mtp_format))


def list_tensors(preset: Preset) -> list[FileTensor]:
    """Return every tensor of the preset, in file order, with its format."""
    spec = preset_spec(preset)
    tensors: list[FileTensor] = []
    places: dict[str, list[int]] = {}
    for tensor in model_tensors(spec):
        if tensor.kind in ("matrix", "table") or tensor.role in preset.mix:
            places.setdefault(tensor.role, []).append(len(tensors))
        tensors.append(_in_file(tensor, spec))
    for role, indices in places.items():
        formats = preset.mix.get(role, [preset.default_format])
        # A model with fewer layers samples the list evenly, from end to end.
        picks = np.linspace(0, len(formats) - 1, len(indices)).round().astype(int)
        for index, pick in zip(indices, picks, strict=True):
            tensors[index] = replace(tensors[index], format_name=formats[pick])
    return [*tensors, *_mtp_block(preset, spec)] if preset.mtp else tensors
