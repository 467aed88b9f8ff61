"""Times a CPU stage and transformers on the same model and cores, with no server around either.

    python benchmarks/cpu_against_transformers.py [--model MODEL | --random] [--threads 16]

Each side runs in a process of its own, one after the other, on the same random tokens. Every
figure is the best of the repeats, and a repeat's decode speed is that of its median step.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers

from stages.errors import StrataError
from stages.messages import PAGE_TOKENS, Admission, Capacity, Sampling, Segment, StagePlan, Window
from stages.runner import Runner
from stages.weights.checkpoint import open_checkpoint
from strata.cluster.devices import host_cores, usable_cores
from strata.hub import locate_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_SHAPE = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}

# Reads tokens from a position on, and chooses the next one greedily.
Feed = Callable[[list[int], int], object]


def write_random_granite(folder: Path) -> None:
    config = transformers.AutoConfig.for_model("granitemoe", **GRANITE_SHAPE)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def load_strata(folder: Path, threads: int, context: int) -> Feed:
    capacity = Capacity(
        slots=1, pages=-(-context // PAGE_TOKENS), context_tokens=context, window_rows=context
    )
    plan = StagePlan(
        model_path=str(folder),
        device="cpu",
        first_layer=0,
        end_layer=open_checkpoint(folder).spec.layers,
        capacity=capacity,
        exact=False,
        threads=threads,
    )
    runner = Runner(plan, lambda *_: None)

    def feed(tokens: list[int], start: int) -> object:
        end = start + len(tokens)
        segment = Segment(
            slot=0,
            start=start,
            tokens=tokens,
            settled=end,
            pages=list(range(start // PAGE_TOKENS, -(-end // PAGE_TOKENS))),
            outputs=1,
            admission=None if start else Admission(Sampling(), end),
        )
        return runner.run(Window(0, [segment]), None)

    return feed


def load_transformers(folder: Path, dtype: str) -> Feed:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    cache = None

    @torch.inference_mode()
    def feed(tokens: list[int], start: int) -> object:
        nonlocal cache
        past = cache if start else None
        out = model(torch.tensor([tokens]), past_key_values=past, use_cache=True, logits_to_keep=1)
        cache = out.past_key_values
        return out.logits.argmax()

    return feed


def measure(dtype: str | None, folder: Path, options: argparse.Namespace) -> tuple[float, float]:
    """Return tokens a second on the prompt and in decoding: Strata's, or transformers' in dtype."""
    torch.set_num_threads(options.threads)
    prompt, context = options.prompt_tokens, options.prompt_tokens + options.steps
    vocab = open_checkpoint(folder).spec.vocab
    tokens = np.random.default_rng(0).integers(vocab, size=context).tolist()
    feed = (
        load_transformers(folder, dtype) if dtype else load_strata(folder, options.threads, context)
    )

    def seconds(start: int, end: int) -> float:
        before = time.perf_counter()
        feed(tokens[start:end], start)
        return time.perf_counter() - before

    runs = [
        (seconds(0, prompt), median(seconds(at, at + 1) for at in range(prompt, context)))
        for _ in range(options.repeats)
    ]
    prompt_seconds, step_seconds = map(min, zip(*runs, strict=True))
    return prompt / prompt_seconds, 1 / step_seconds


def in_own_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def compare(folder: Path, options: argparse.Namespace) -> None:
    print(f"Tokens a second on {options.threads} threads, transformers {transformers.__version__}")
    print(f"{'':24}{'prompt':>10}{'decode':>10}")
    speeds = []
    for dtype in (None, "bfloat16", "float32"):
        speeds.append(in_own_process(measure, dtype, folder, options))
        name = f"transformers {dtype}" if dtype else "Strata"
        print(f"{name:24}{speeds[-1][0]:10.1f}{speeds[-1][1]:10.1f}", flush=True)
    prompt, decode = np.divide(speeds[0], np.max(speeds[1:], axis=0))
    print(f"{'Strata / their best':24}{prompt:10.2f}{decode:10.2f}")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=GRANITE, help="a safetensors folder or repository")
    source.add_argument("--random", action="store_true", help="Granite's shape, with no download")
    parser.add_argument("--threads", type=positive, default=usable_cores(host_cores()))
    parser.add_argument("--prompt-tokens", type=positive, default=256)
    parser.add_argument("--steps", type=positive, default=32)
    parser.add_argument("--repeats", type=positive, default=3)
    options = parser.parse_args()
    try:
        with TemporaryDirectory() as scratch:
            if options.random:
                in_own_process(write_random_granite, Path(scratch))
            compare(Path(scratch) if options.random else locate_model(options.model), options)
    except StrataError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
