import numpy as np
import pytest
import torch

from stages.weights.checkpoint import open_checkpoint
from stages.weights.formats import Packed
from stages.weights.ngrams import NgramTable
from tests.support.models import END_OF_TEXT, VOCAB, random_model, write_random_checkpoint
from tests.support.weights import decode


def lookup(table, spec, tokens, start, stop):
    padded = np.concatenate([[spec.reset_token] * (spec.size - 1), tokens])
    out = np.empty((stop - start, table.format.row_bytes(spec.width)), np.uint8)
    table.gather([padded[start : stop + spec.size - 1]], out)
    return decode(Packed(table.format, (stop - start, spec.width), out))


@pytest.mark.parametrize("shape", [{}, {"ngram_size": 5, "split_ngram_parts": 1}])
def test_rows_match_transformers_however_they_are_asked_for(tmp_path, shape):
    checkpoint = open_checkpoint(write_random_checkpoint(tmp_path, "qwen4_exp", **shape))
    spec, rng = checkpoint.spec.ngram, np.random.default_rng(0)
    tokens = np.where(rng.random(1500) < 0.15, END_OF_TEXT, rng.integers(0, VOCAB, 1500))
    embedding = random_model("qwen4_exp", **shape).model.layers[spec.layer].ple.ple_embedding
    expected = embedding(torch.tensor(tokens)[None], None)[0].detach().numpy()
    for cache_rows, threads in [(0, 1), (0, 3), (3, 2), (50, 16), (10**12, 2)]:
        table = NgramTable(checkpoint, cache_rows, threads)
        for start, stop in [(0, 1), (1, 2), (2, 70), (0, 1500), (700, 701), (100, 1400)]:
            rows = lookup(table, spec, tokens, start, stop)
            np.testing.assert_array_equal(rows, expected[start:stop])


def test_counters(saved):
    checkpoint = open_checkpoint(saved("qwen4_exp"))
    off, on = NgramTable(checkpoint, 0, 1), NgramTable(checkpoint, 40, 1)
    for table in (off, on) * 3:
        lookup(table, checkpoint.spec.ngram, [7], 0, 1)
    assert off.counters() == {"hits": 0, "misses": 12, "cached_bytes": 0}
    assert on.counters() == {"hits": 8, "misses": 4, "cached_bytes": 40 * (64 + 8)}
