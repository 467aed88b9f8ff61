"""Compares the expert cache's hit rates with a fixed set's, on a real model's routing.

    python benchmarks/cache_hit_rates.py [--model MODEL] [--threads 1]

A CPU stage reads two streams that change topic, each as one context, and its routing is recorded.
The first chooses the fixed set and warms the cache. The second is replayed through the cache's own
policies, a token a window. The texts come with Python and Strata's dependencies, so the figures
vary a little with their versions.
"""

from __future__ import annotations

import argparse
import inspect
import json
import platform
import unicodedata
from dataclasses import replace
from importlib import import_module, metadata
from pydoc_data.topics import topics

import numpy as np
import tokenizers
import torch
from numpy.typing import NDArray

from stages.errors import StrataError
from stages.experts.arena import STACKS, Arena, expert_offsets
from stages.experts.cache import row_decay
from stages.experts.host import HostExperts
from stages.experts.routes import SWAP_WINDOWS
from stages.experts.swaps import Swapper
from stages.experts.tables import Tables
from stages.kernels.cpu import CpuKernels
from stages.kernels.cpu.jit import Floats, Ints
from stages.kernels.operands import Demand, MlpWeights, Transit
from stages.kernels.reference import Kernels
from stages.messages import PAGE_TOKENS, Admission, Capacity, Sampling, Segment, StagePlan, Window
from stages.runner import Runner
from stages.weights.checkpoint import Checkpoint, open_checkpoint
from strata.hub import locate_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOPIC_TOKENS = 10 * PAGE_TOKENS
SHARES = (0.25, 0.375, 0.5, 0.625, 0.75)
CPU = torch.device("cpu")

Uses = NDArray[np.int32]  # [tokens, layers, experts]: 1 where the token is routed to the expert


def source(module: str, name: str) -> str:
    return inspect.getsource(getattr(import_module(module), name))


def licence(package: str) -> str:
    files = [file for file in metadata.files(package) or () if file.stem == "LICENSE"]
    return max((file.read_text("utf-8") for file in files if "dist-info" in file.parts[0]), key=len)


def character_records(first: str) -> str:
    characters = [chr(ord(first) + offset) for offset in range(24)]
    records = [
        {"code": ord(each), "name": unicodedata.name(each), "category": unicodedata.category(each)}
        for each in characters
    ]
    return json.dumps(records, indent=2)


def number_table(seed: int) -> str:
    rows = np.random.default_rng(seed).lognormal(3, 1.5, (60, 5))
    return "\n".join(",".join(f"{value:.2f}" for value in row) for row in rows)


def texts() -> dict[str, tuple[str, str]]:
    """Return, for each topic, a text to learn from and one to test on."""
    return {
        "Python": (source("argparse", "HelpFormatter"), source("tarfile", "_Stream")),
        "licence": (licence("numpy"), licence("huggingface_hub")),
        "numbers": (number_table(0), number_table(1)),
        "manual": (topics["objects"], topics["naming"]),
        "JSON": (character_records("\N{LEFTWARDS ARROW}"), character_records("\u0410")),
    }


class RecordingKernels(CpuKernels):
    def __init__(self, threads: int) -> None:
        super().__init__(CPU, exact=False, threads=threads)
        self.chosen: list[Ints] = []  # [rows, experts used] for each layer that has run

    def _experts(self, x: Floats, chosen: Ints, shares: Floats, w: MlpWeights) -> Floats:
        self.chosen.append(chosen)
        return super()._experts(x, chosen, shares, w)


class Recorder:
    """Reads streams of texts through the whole model, a text a window."""

    def __init__(self, checkpoint: Checkpoint, context_tokens: int, threads: int) -> None:
        assert checkpoint.spec.moe
        capacity = Capacity(
            slots=1,
            pages=context_tokens // PAGE_TOKENS,
            context_tokens=context_tokens,
            window_rows=TOPIC_TOKENS,
        )
        plan = StagePlan(
            model_path=str(checkpoint.path),
            device="cpu",
            first_layer=0,
            end_layer=checkpoint.spec.layers,
            capacity=capacity,
            exact=False,
            threads=threads,
        )
        self._tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint.path / "tokenizer.json"))
        self._kernels, self._experts = RecordingKernels(threads), checkpoint.spec.moe.experts
        self._runner = Runner(plan, lambda *_: None, self._kernels)

    def record(self, stream: tuple[str, ...]) -> Uses:
        chosen = np.concatenate([self._read(text, index) for index, text in enumerate(stream)])
        uses = np.zeros((*chosen.shape[:2], self._experts), np.int32)
        np.put_along_axis(uses, chosen, 1, axis=2)
        return uses

    def _read(self, text: str, index: int) -> Ints:
        tokens = self._tokenizer.encode(text).ids[:TOPIC_TOKENS]
        assert len(tokens) == TOPIC_TOKENS, f"text {index} is too short"
        start, end = index * TOPIC_TOKENS, (index + 1) * TOPIC_TOKENS
        segment = Segment(
            slot=0,
            start=start,
            tokens=tokens,
            settled=end,
            pages=list(range(start // PAGE_TOKENS, end // PAGE_TOKENS)),
            outputs=1,
            admission=None if start else Admission(Sampling(), end),
        )
        self._kernels.chosen.clear()
        self._runner.run(Window(0, [segment]), None)
        return np.stack(self._kernels.chosen, axis=1)


class Replay:
    """The cache's bookkeeping for one stream. No expert is copied."""

    def __init__(self, checkpoint: Checkpoint, learned: Uses, tested: Uses) -> None:
        assert checkpoint.spec.moe
        layers = range(checkpoint.spec.layers)
        self._moe, self._kernels = checkpoint.spec.moe, Kernels(CPU, exact=False)
        self._decay = row_decay(self._moe)
        self._offsets = [expert_offsets(checkpoint, layer) for layer in layers]
        self._hosts = [
            HostExperts([checkpoint.matrix(f"blk.{layer}.{name}") for name in STACKS])
            for layer in layers
        ]
        # As a saved profile holds them: where scores settle under the learned frequencies.
        self._scores = (learned.mean(0) / (1 - self._decay)).astype(np.float32)
        self._tested = torch.from_numpy(tested)

    def fetching(self, slots: int) -> int:
        """Return the hits at a PCIe share of 1, where every miss is a fetch."""
        arena, tables = self._warm(slots)
        borrowed = arena.borrow((self._moe.experts_used,) * len(tables.layers))
        assert borrowed is not None
        transit = Transit(arena.granules - borrowed, arena.granules - borrowed, share=1.0, every=1)
        for token in self._tested:
            for layer, counts in zip(tables.layers, token, strict=True):
                self._kernels.assign(layer, Demand(None, counts, self._decay, 1.0), transit)
        return int(tables.counters[:, 0].sum())

    def swapping(self, slots: int) -> tuple[int, int]:
        """Return the hits and swaps at a share of 0. A swap leaves its slot empty for a window."""
        _, tables = self._warm(slots)
        swapper = Swapper(tables.scores, tables.homes, tables.filled, lambda _: None, frozen=False)
        # Windows only keep score here, which one call does for all layers.
        layers, hits = replace(tables.layers[0], scores=tables.scores), 0
        for windows, counts in enumerate(self._tested, 1):
            hits += int((counts * tables.filled).sum())
            self._kernels.assign(layers, Demand(None, counts, self._decay, 1.0), None)
            swapper.finish(wait=True)
            if windows % SWAP_WINDOWS == 0:
                swapper.start()
        return hits, swapper.count

    def _warm(self, slots: int) -> tuple[Arena, Tables]:
        sizes = [starts[-1] for starts in self._offsets]
        arena = Arena(sizes, self._moe.experts, slots * sum(sizes))
        tables = Tables(arena, self._hosts, self._offsets, CPU)
        tables.deal(self._scores)
        tables.filled.copy_(tables.homes >= 0)
        return arena, tables


def fixed_hits(learned: Uses, tested: Uses, slots: int) -> int:
    busiest = np.argsort(-learned.sum(0), kind="stable")[:, :slots]
    return int(np.take_along_axis(tested.sum(0), busiest, axis=1).sum())


@torch.inference_mode()
def report(checkpoint: Checkpoint, learned: Uses, tested: Uses) -> None:
    (tokens, layers, experts), uses = tested.shape, int(tested.sum())
    replay = Replay(checkpoint, learned, tested)
    print(
        f"A token uses {uses // tokens // layers} of {experts} experts in each of {layers} layers."
    )
    print("Hindsight is the best fixed set for the test stream itself. Counts are for one token.\n")
    print(f"{'':6}{'fixed set':>18}{'hindsight':>11}{'--pcie-frac 1':>19}{'--pcie-frac 0':>26}")
    print("cached      hits  misses       hits      hits  fetches      hits  misses   swaps")
    for share in SHARES:
        slots = round(share * experts)
        fixed, best = fixed_hits(learned, tested, slots), fixed_hits(tested, tested, slots)
        fetching, (swapping, swaps) = replay.fetching(slots), replay.swapping(slots)
        print(
            f"{slots / experts:6.1%}{fixed / uses:10.1%}{(uses - fixed) / tokens:8.1f}"
            f"{best / uses:11.1%}{fetching / uses:10.1%}{(uses - fetching) / tokens:9.1f}"
            f"{swapping / uses:10.1%}{(uses - swapping) / tokens:8.1f}{swaps / tokens:8.2f}",
            flush=True,
        )


def measure(checkpoint: Checkpoint, threads: int) -> None:
    if not checkpoint.spec.moe or not (checkpoint.path / "tokenizer.json").is_file():
        raise StrataError(f"{checkpoint.path} is not a folder with an MoE model and tokenizer.json")
    pairs = texts()
    print(f"{TOPIC_TOKENS} tokens each of: {', '.join(pairs)} (Python {platform.python_version()})")
    recorder = Recorder(checkpoint, len(pairs) * TOPIC_TOKENS, threads)
    report(checkpoint, *map(recorder.record, zip(*pairs.values(), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=GRANITE, help="a safetensors folder or repository")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    try:
        measure(open_checkpoint(locate_model(options.model)), options.threads)
    except StrataError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
