"""Reads checkpoints back through outside decoders."""

import gguf
import numpy as np
import pytest

from stages.errors import ModelError
from stages.weights.checkpoint import open_checkpoint
from stages.weights.layout import model_tensors, mtp_tensors


def decode(packed):
    data = np.ascontiguousarray(packed.data)
    values = gguf.dequantize(data, gguf.GGMLQuantizationType(packed.format.type_id))
    assert values.shape == packed.shape
    return values


def all_values(checkpoint, listing=model_tensors):
    """Return every tensor as float32, by name."""
    readers = {
        "matrix": lambda name: decode(checkpoint.matrix(name)),
        "table": lambda _: np.concatenate([decode(part) for part in checkpoint.ngram_shards]),
    }
    tensors = listing(checkpoint.spec)
    return {t.name: readers.get(t.kind, checkpoint.vector)(t.name) for t in tensors}


def mtp_values(block):
    return all_values(block, mtp_tensors)


def write_tensors(path, architecture, tensors):
    """Write packed tensors, by name, as a GGUF that says nothing but its architecture."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType(tensor.format.type_id)
        writer.add_tensor(name, np.ascontiguousarray(tensor.data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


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
