"""The trained test models through `strata serve`: HTTP, Ray actors, links and kernels."""

import numpy as np
import pytest

from tests.support.engine import serve
from tests.support.trained import GGUF_FILES, text_prompts


def complete(engine, prompt, max_tokens, **options):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    reply = engine.post("/v1/completions", body | {"return_token_ids": True} | options)
    return reply["choices"][0]


def forced_logprobs(engine, prompt, tokens):
    """Decode while the model follows `tokens`; where it parts from them, force one and go on."""
    logprobs = []
    while rest := tokens[len(logprobs) :]:
        known = prompt + tokens[: len(logprobs)]
        choice = complete(engine, known, len(rest), logprobs=0)
        same = np.cumprod(np.equal(choice["token_ids"], rest)).sum()
        if not same:
            choice, same = complete(engine, known, 1, logprobs=0, logit_bias={rest[0]: 100}), 1
        logprobs += choice["logprobs"]["token_logprobs"][:same]
    return logprobs


def gaps_to_exact(engine, file, prompts):
    """Return how far our log-probabilities, and llama.cpp's, are from those in float32."""
    ours, peers = [], []
    for prompt in prompts:
        exact, peer = (prompt["llama_cpp"][file][run]["logprobs"] for run in ("f32", "native"))
        got = forced_logprobs(engine, prompt["ids"], prompt["tokens"])
        ours += list(np.abs(np.subtract(got, exact)))
        peers += list(np.abs(np.subtract(peer, exact)))
    print(f"GAP {file}: {np.mean(ours):.5f} / {max(ours):.3f}", end=" ")
    print(f"against {np.mean(peers):.5f} / {max(peers):.3f}")
    return np.mean(ours), np.mean(peers)


def expert_uses(report, name):
    caches = (stage["expert_cache"] for stage in report["stages"])
    return [sum(layer[name] for layer in cache["layers"]) for cache in caches]


def check_with_the_smallest_cache(shared, *flags):
    """Run two stages on one card with CPU misses, swaps, drafts and guesses. Return the report."""
    model, file = GGUF_FILES[4]
    stages = "--devices 0,0 --layer-split 4 --spec-policy always --pool-workers 2"
    sizes = "--expert-cache 1 --expert-profile off --max-context 1024 --prompt-cache 0"
    path = shared / "test-models" / model / "gguf" / file
    with serve(path, *stages.split(), *sizes.split(), *flags) as engine:
        prompts = [
            p for p in text_prompts(shared, model) if p["name"] in ("short-code", "chat-copy")
        ]
        ours, peers = gaps_to_exact(engine, file, prompts)
        report = engine.get("/v1/stages")
    print(report)
    assert ours <= 2 * peers and report["restarts"] == 0
    assert report["driver"]["accepted_tokens"] and report["driver"]["held_guesses"]
    assert all(stage["expert_cache"]["swaps"] for stage in report["stages"])
    assert all(expert_uses(report, "cpu_misses"))
    assert all(
        stage["kernels"] == "triton" and stage["graph_windows"] for stage in report["stages"]
    )
    return report


@pytest.mark.parametrize(
    ("model", "devices"), [("tiny-flash-next", "cpu,cpu,cpu"), ("tiny-qwen3.6", "cpu,cpu")]
)
def test_cpu_stages_give_the_expected_tokens(shared, model, devices):
    folder = shared / "test-models" / model / "hf"
    with serve(folder, "--devices", devices, "--dtype", "float32", "--prefill", "96") as engine:
        for prompt in text_prompts(shared, model):
            assert complete(engine, prompt["ids"], 48)["token_ids"] == prompt["tokens"]
            if "messages" in prompt and "tools" not in prompt:
                body = {"messages": prompt["messages"], "temperature": 0, "max_tokens": 48}
                body |= {"chat_template_kwargs": prompt.get("template_args", {})}
                reply = engine.post("/v1/chat/completions", body | {"return_token_ids": True})
                stop = 47 if prompt["first_stop"] is None else prompt["first_stop"]
                assert reply["choices"][0]["token_ids"] == prompt["tokens"][: stop + 1]


@pytest.mark.gpu
@pytest.mark.parametrize("devices", ["cuda:0", "cuda:0,cuda:0"])
@pytest.mark.parametrize(("model", "file"), GGUF_FILES)
def test_gpu_stages_stay_as_close_to_the_exact_answers_as_llama_cpp(shared, model, file, devices):
    path = shared / "test-models" / model / "gguf" / file
    with serve(path, "--devices", devices, "--max-context", "1024") as engine:
        ours, peers = gaps_to_exact(engine, file, text_prompts(shared, model))
        stages = engine.get("/v1/stages")["stages"]
    assert all(stage["kernels"] == "triton" and stage["graph_windows"] > 50 for stage in stages)
    assert ours <= peers


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "file"), [GGUF_FILES[3], GGUF_FILES[4]])
def test_drafts_guesses_and_the_expert_cache_change_no_token_on_the_gpu(shared, model, file):
    path, texts = shared / "test-models" / model / "gguf" / file, []
    two = ["--devices", "cuda:0,cuda:0", "--spec-policy", "always"]
    arms = [
        ["--devices", "cuda:0", "--spec", "0"],
        two,
        [*two, "--expert-cache", "1", "--pcie-frac", "1"],
    ]
    for flags in arms:
        with serve(path, *flags, "--max-context", "1024", "--prompt-cache", "0") as engine:
            texts.append(
                [
                    complete(engine, prompt["ids"], 64, **sampling)["token_ids"]
                    for prompt in text_prompts(shared, model)
                    for sampling in ({}, {"temperature": 1, "seed": 7, "presence_penalty": 1.5})
                ]
            )
            report = engine.get("/v1/stages")
        driver, cache = report["driver"], report["stages"][0]["expert_cache"]
        assert bool(cache and cache["layers"][0]["fetches"]) == ("--expert-cache" in flags)
        assert (driver["accepted_tokens"] > 0 and driver["held_guesses"] > 0) == ("always" in flags)
    assert texts[0] == texts[1] == texts[2]


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["pinned", "resident", "mapped"])
def test_cpu_misses_keep_the_answers_in_each_ram_mode(shared, home):
    flags = {
        "pinned": "--pcie-frac 0",
        "resident": "--resident-experts",
        "mapped": "--mmap-experts",
    }
    report = check_with_the_smallest_cache(shared, *flags[home].split())
    assert {stage["expert_cache"]["home"] for stage in report["stages"]} == {home}
