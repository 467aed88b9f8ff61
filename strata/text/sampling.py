"""The sampling values that a model's files, a config file and a request may each set."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Factor = Annotated[float, Meta(ge=0.01, le=100)]


class SamplingOptions(Struct, frozen=True, kw_only=True):
    """None leaves a value to the layer below. The bounds keep every logit finite."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: _Factor | None = None
    repeat_penalty: _Factor | None = None  # llama.cpp's name for the one above
    seed: int | None = None

    def chosen(self) -> dict[str, Any]:
        """The values that are set, under the names that `Sampling` gives them."""
        values = {
            name: value
            for name in SamplingOptions.__struct_fields__
            if (value := getattr(self, name)) is not None
        }
        if "repeat_penalty" in values:
            values.setdefault("repetition_penalty", values.pop("repeat_penalty"))
        return values


def check_sampling(values: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling values among `values`. Raises msgspec.ValidationError for one out of bounds."""
    return msgspec.convert(dict(values), SamplingOptions).chosen()
