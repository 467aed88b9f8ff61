import json
from collections import Counter

import psutil
import pytest

from tests.support.cli import strata
from tests.support.scripted import DIE


def test_the_default_workload(server):
    engine, flags = server
    code, out, _ = strata("bench", *flags, "--json")
    assert code == 0 and "hunter2" not in out
    result = json.loads(out)
    shapes = Counter((len(job.prompt), job.max_tokens) for job in engine.jobs)
    assert shapes == {(2, 1): 1, (2, 129): 6, (511, 1): 6}
    assert len({tuple(job.prompt) for job in engine.jobs[-6:]}) == 6
    for job in engine.jobs:
        assert (job.sampling.temperature, job.sampling.top_k, job.sampling.top_p) == (1, 20, 0.95)
    assert not any(job.cache_prompt for job in engine.jobs)
    decode, prompt = result["cases"]
    assert len(decode["runs"]) == 5
    assert decode["median"]["stages_ms"] == pytest.approx(2)
    assert decode["median"]["window_rows"] == 4
    assert decode["median"]["server_tokens_per_second"] == pytest.approx(100)
    speeds = sorted(run["tokens_per_second"] for run in prompt["runs"])
    assert prompt["median"]["tokens_per_second"] == speeds[2]
    assert "4,096 is cut to prompt of 511" in result["notices"][0]


def test_chosen_cases_in_a_table(server):
    engine, flags = server
    options = "--depth 0,600 --prompt-tokens 8,16 --decode-tokens 100 --repeats 1 --greedy"
    code, out, _ = strata("bench", *flags, *options.split())
    assert code == 0 and "m on [red]Chip (cpu), [red]Chip (cpu)" in out
    assert all(case in out for case in ("at depth 411", "prompt of 8", "prompt of 16"))
    assert {job.sampling.temperature for job in engine.jobs} == {0}


def only(options, flags):
    return strata("bench", *flags, "--prompt-tokens", 0, "--repeats", 1, *options.split())


def test_streams_are_lengthened_until_they_decode_together(server):
    engine, flags = server
    engine.pause_seconds, engine.lead = 0.002, 12
    options = "--decode-tokens 0 --streams 5,2 --stream-prompt 20 --stream-decode 12 --json"
    code, out, err = only(options, flags)
    assert code == 1 and "5 streams 20+12: it needs --batch 5" in err
    result = json.loads(out)
    (streams,) = result["cases"]
    assert [(len(job.prompt), job.max_tokens) for job in engine.jobs[1:5]] == [
        *[(20, 13)] * 2,
        *[(20, 25)] * 2,
    ]
    assert "2 streams 20+12 decode" in result["notices"][0]
    assert (streams["median"]["accepted_drafts"], streams["median"]["drafts"]) == (10, 12)


def test_streams_that_take_turns_are_a_fault(server):
    engine, flags = server
    engine.pause_seconds, engine.lead = 0.001, 512
    code, _, err = only(
        "--decode-tokens 0 --streams 4 --stream-prompt 503 --stream-decode 4", flags
    )
    assert code == 1 and "in replies of 8 tokens they did not decode 2 side by side" in err


def test_a_stream_beside_a_prompt_is_hung_up_on(server):
    engine, flags = server
    engine.pause_seconds = 0.02
    code, out, _ = only("--decode-tokens 0 --stall-prompt 300", flags)
    assert code == 0 and "stream beside a prompt of 300: longest gap" in out
    assert [(len(job.prompt), job.max_tokens) for job in engine.jobs[1:]] == [
        (2, 510),
        (300, 1),
    ] * 2
    engine.wait_until_running(0)


def test_a_repeated_token_and_agents(server):
    engine, flags = server
    code, out, _ = only("--decode-tokens 0 --repeat-token --agents 2", flags)
    assert code == 0 and "repeat 128" in out and "5/6" in out
    assert "2 agents up to 480 tokens: 0.0% of the tokens sent before" in out
    _, _, repeat, *turns = engine.jobs
    assert repeat.prompt[-24:] == [repeat.prompt[-1]] * 24
    assert repeat.sampling.logit_bias == ((repeat.prompt[-1], 100),)
    assert all(job.cache_prompt for job in turns) and not repeat.cache_prompt


def test_modes_and_a_cached_depth(server):
    engine, flags = server
    code, out, _ = only("--depth 40 --cache-depth --modes greedy,penalties,logprobs", flags)
    assert code == 0 and "decode 128, penalties" in out
    _, warm_up, deep, _, greedy, _, penalised, _, with_logprobs = engine.jobs
    assert deep.prompt == warm_up.prompt and deep.cache_prompt and not greedy.cache_prompt
    assert (greedy.sampling.temperature, penalised.sampling.presence_penalty) == (0, 1.5)
    assert (with_logprobs.sampling.logprobs, penalised.sampling.logprobs) == (5, None)


def test_faults_of_the_server_are_named(server):
    engine, flags = server
    assert "answered 401" in strata("bench", *flags[:2]).err
    engine.script = [1, 1, DIE]
    code, _, err = strata("bench", *flags)
    assert code == 1 and "after 2 of 129 tokens" in err and "stage 1 was lost" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m --prompt-tokens 4,096", "needs whole numbers"),
        ("m --depth -1", "needs whole numbers"),
        ("m --prompt-tokens 0 --decode-tokens 0", "nothing to time"),
        ("m --streams 8,257", "at most 256"),
        ("m --tiny", "need --synthetic"),
        ("m --modes fast", "--modes needs a list out of greedy,"),
        ("m --rows A", "--rows needs --table"),
        ("m --peer /no/such/build", "has no llama-bench"),
        ("m.gguf --synthetic x --write-only --depth 9", "--depth would do nothing"),
        ("--table d --streams 8", "--streams would do nothing"),
        ("--table d --rows A,L", "letters from A to K"),
        ("m --table d", "takes no MODEL"),
        ("m.gguf --synthetic huge", "needs one of qwen"),
        ("--url ftp://127.0.0.1", "--url needs an address"),
        ("--url http://127.0.0.1:0 --prefill 8", "--prefill cannot change the running server"),
    ],
)
def test_wrong_options(words, message):
    code, _, err = strata("bench", *words.split())
    assert code == 2 and message in err


def test_a_synthetic_model_on_the_real_engine(tmp_path):
    children = set(psutil.Process().children(recursive=True))
    options = (
        "--synthetic qwen3.6-35b-a3b --tiny --devices cpu --pool-workers 1 --max-context 32 --json "
        # Flags that users of the C++ engine bring, none of which may stop the server.
        "--spec 4 --mtp --resident-experts --vram-reserve-mib 700 --kv int8 --pipeline-windows 3 "
        "--adapt-async 1 --remote-expert-opt --batch 4 --batch-groups 2 --batch-mtp --prefill 4096 "
        "--modes schema"
    )
    code, out, err = strata(
        "bench", tmp_path / "m.gguf", *options.split(), "--decode-tokens", "4", "--repeats", "1"
    )
    assert code == 0, err
    result = json.loads(out)
    assert [entry["case"]["prompt_tokens"] for entry in result["cases"]] == [2, 2, 31]
    assert result["cases"][1]["case"]["mode"] == "schema"
    assert result["launch_to_first_token_seconds"] > 0 < result["cases"][0]["median"]["stages_ms"]
    assert result["config"]["settings"]["pipeline-windows"]["reason"]
    assert set(psutil.Process().children(recursive=True)) <= children
