"""The hashed n-gram table (PLE), which stays on disk behind a cache of rows."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numba import carray, njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from stages.weights.checkpoint import Checkpoint

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]

_PAGE_BYTES, _RANDOM, _WILL_NEED = mmap.PAGESIZE, mmap.MADV_RANDOM, mmap.MADV_WILLNEED
_BATCH_TOKENS = 64  # tokens whose rows a thread asks of the disk at once
_THREAD_ROWS = 512  # the fewest table rows that pay for waking a thread
_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


@intrinsic
def _byte_pointer(context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.uint8)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address), generate


@njit(nogil=True, cache=True)
def _advise(address: int, nbytes: int, advice: int) -> None:
    slack = address % _PAGE_BYTES
    _madvise(address - slack, nbytes + slack, advice)


@njit(nogil=True, cache=True, inline="always")
def _copy(target: Bytes, source: Bytes) -> None:
    for index in range(len(target)):  # a slice assignment would divide for every byte
        target[index] = source[index]


@njit(nogil=True, cache=True)
def _hash(tokens: Integers, last: int, multipliers: Integers, length: int, reset: int) -> int:
    """Hash the n-gram that ends at `last`. Tokens before a reset token count as reset tokens."""
    value, token = tokens[last] * multipliers[0], -1
    for back in range(1, length):
        if token != reset:
            token = tokens[last - back]
        value ^= token * multipliers[back]
    return value


@njit(nogil=True, cache=True)
def _gather(
    tokens: Integers,
    lasts: Integers,  # [rows]: where each row's own token lies among them
    out: Bytes,  # [rows, all heads * row_bytes]
    heads: Integers,  # [some heads, 6]: index, n-gram length, first row, rows, first slot, slots
    multipliers: Integers,
    reset: int,
    shards: Integers,  # [2, shards]: first row, address
    tags: Integers,  # [slots]: one more than the row that is held, so that 0 is empty
    cache: Bytes,  # [slots, row_bytes]
) -> int:
    """Fill some heads' columns of `out`, and return the number of rows read from the file."""
    row_bytes, read = cache.shape[1], 0
    pending = np.empty((min(len(out), _BATCH_TOKENS) * len(heads), 5), np.int64)
    for batch in range(0, len(out), _BATCH_TOKENS):
        count = 0
        for token in range(batch, min(batch + _BATCH_TOKENS, len(out))):
            for head, length, first_row, rows, first_slot, slots in heads:
                last, column = lasts[token], head * row_bytes
                row = first_row + _hash(tokens, last, multipliers, length, reset) % rows
                slot = first_slot + row % slots if slots else -1
                if slots and tags[slot] == row + 1:
                    _copy(out[token, column : column + row_bytes], cache[slot])
                    continue
                shard = np.searchsorted(shards[0], row, side="right") - 1
                address = shards[1, shard] + (row - shards[0, shard]) * row_bytes
                # This starts the read and does not wait, so the disk sees the whole batch at once.
                _advise(address, row_bytes, _WILL_NEED)
                pending[count] = token, column, row, slot, address
                count += 1
        for token, column, row, slot, address in pending[:count]:
            source = carray(_byte_pointer(address), row_bytes)
            _copy(out[token, column : column + row_bytes], source)
            if slot >= 0:
                _copy(cache[slot], source)
                tags[slot] = row + 1
        read += count
    return read


class NgramTable:
    """Looks up the packed rows of each token's n-grams. One call at a time.

    The cache is direct-mapped. Each head has its own part of it and threads share out the heads,
    so there are no locks.
    """

    def __init__(self, checkpoint: Checkpoint, cache_rows: int, threads: int) -> None:
        spec = checkpoint.spec.ngram
        assert spec is not None
        self._spec, self._parts = spec, checkpoint.ngram_shards  # keeps the addresses mapped
        self.format = self._parts[0].format
        self._row_bytes = self.format.row_bytes(spec.row_width)
        self._multipliers = np.array(spec.multipliers, np.int64)
        first_rows = np.cumsum([0, *(part.shape[0] for part in self._parts[:-1])])
        self._shards = np.array([first_rows, [part.data.ctypes.data for part in self._parts]])
        for part in self._parts:
            _advise(part.data.ctypes.data, part.data.nbytes, _RANDOM)

        sizes, index = np.array(spec.head_sizes), np.arange(len(spec.head_sizes))
        cache_rows = min(cache_rows, len(sizes) * max(spec.head_sizes))
        slots = np.minimum((cache_rows + index) // len(sizes), sizes)
        lengths = 2 + index // (len(sizes) // (spec.size - 1))
        columns = index, lengths, spec.head_offsets, sizes, slots.cumsum() - slots, slots
        self._heads = np.stack(columns, axis=1)
        self._tags = np.zeros(slots.sum(), np.int64)
        self._cache = np.empty((slots.sum(), self._row_bytes), np.uint8)

        self._threads = min(threads, len(sizes))
        self._pool = ThreadPoolExecutor(self._threads, "ngrams")
        self._lookups = self._misses = 0
        no_rows = np.empty((0, len(sizes) * self._row_bytes), np.uint8)
        self.gather([np.zeros(spec.size - 1, np.int64)], no_rows)  # compiles

    def gather(self, runs: Sequence[Integers], out: Bytes) -> None:
        """Fill `out` [rows, heads * row_bytes] for some runs of tokens.

        A run starts with its size - 1 predecessors: reset tokens, at the start of a sequence.
        """
        tokens, history = np.concatenate(runs), self._spec.size - 1
        bounds = pairwise(accumulate(map(len, runs), initial=0))
        lasts = np.concatenate([np.arange(start + history, end) for start, end in bounds])
        rows, heads = len(lasts), len(self._heads)
        assert out.shape == (rows, heads * self._row_bytes), "the kernel checks no bounds"
        rest = self._multipliers, self._spec.reset_token, self._shards, self._tags, self._cache
        threads = min(self._threads, rows * heads // _THREAD_ROWS)
        if threads < 2:
            self._misses += _gather(tokens, lasts, out, self._heads, *rest)
        else:
            bounds = pairwise(heads * thread // threads for thread in range(threads + 1))
            jobs = [
                self._pool.submit(_gather, tokens, lasts, out, self._heads[first:stop], *rest)
                for first, stop in bounds
            ]
            self._misses += sum(job.result() for job in jobs)
        self._lookups += rows * heads

    def counters(self) -> dict[str, int]:
        """Count table rows found in the cache and read from the file, and the cache's size."""
        misses = self._misses
        return {
            "hits": max(0, self._lookups - misses),
            "misses": misses,
            "cached_bytes": self._cache.nbytes + self._tags.nbytes,
        }
