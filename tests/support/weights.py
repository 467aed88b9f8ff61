"""Reads checkpoints back through outside decoders."""

import gguf
import numpy as np
import pytest

from stages.errors import ModelError
from stages.weights.checkpoint import open_checkpoint
from stages.weights.layout import model_tensors


def decode(packed):
    data = np.ascontiguousarray(packed.data)
    values = gguf.dequantize(data, gguf.GGMLQuantizationType(packed.format.type_id))
    assert values.shape == packed.shape
    return values


def all_values(checkpoint):
    """Return every tensor as float32, by name."""
    readers = {
        "matrix": lambda name: decode(checkpoint.matrix(name)),
        "table": lambda _: np.concatenate([decode(part) for part in checkpoint.ngram_shards]),
    }
    tensors = model_tensors(checkpoint.spec)
    return {t.name: readers.get(t.kind, checkpoint.vector)(t.name) for t in tensors}


def assert_same_model(first, second):
    assert first.spec == second.spec
    expected = all_values(first)
    for name, values in all_values(second).items():
        np.testing.assert_array_equal(values, expected[name], name)


def refusal(path):
    """Return the message with which `path` is refused."""
    with pytest.raises(ModelError) as caught:
        open_checkpoint(path)
    return str(caught.value)
