"""The two APIs, through the official client."""

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from stages.messages import Sampling
from strata.text.model import TextModel
from tests.support.scripted import DIE, HANG
from tests.support.text import END_OF_TEXT, TURN_END, VOCAB

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
PLAIN = {"model": "any", "prompt": [5, 6, 7]}
THINK = {"chat_template_kwargs": {"enable_thinking": True}}


def test_a_chat_reply_with_usage_and_timings(server, client):
    tokens = server.say("Hello there")
    server.engine.totals = {"cached_tokens": 5, "drafted_tokens": 4, "accepted_tokens": 3}
    server.engine.totals |= {"guesses": 2, "held_guesses": 1}
    reply = client.chat.completions.create(**HELLO)
    ChatCompletion.model_validate(reply.to_dict())
    prompt = server.tokenizer.encode(
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    assert server.engine.jobs[0].prompt == prompt
    assert reply.model == "tiny"
    assert reply.choices[0].message.to_dict() == {"role": "assistant", "content": "Hello there"}
    assert reply.choices[0].finish_reason == "stop"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(tokens))
    assert reply.usage.prompt_tokens_details.cached_tokens == 5
    counts = {"cache_n": 5, "draft_n": 4, "draft_n_accepted": 3, "guess_n": 2, "guess_n_held": 1}
    assert reply.timings == pytest.approx(
        {
            "prompt_n": len(prompt) - 5,
            "prompt_ms": 500,
            "prompt_per_second": 2 * (len(prompt) - 5),
            "predicted_n": len(tokens),
            "predicted_ms": 10 * (len(tokens) - 1),
            "predicted_per_second": 100,
            **counts,
        }
    )


def test_usage_counts_a_cached_prompt_once(server, client):
    server.engine.totals = {"cached_tokens": 2}
    reply = client.completions.create(model="any", prompt=[5, 6, 7], n=3)
    assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (3, 2)
    assert (reply.timings["prompt_n"], reply.timings["cache_n"]) == (3, 6)


def test_the_cache_is_told_of_turns_and_of_a_refusal(server, client):
    client.chat.completions.create(**HELLO)
    client.completions.create(
        model="any", prompt=[1, 5, 1, 6, 1], extra_body={"cache_prompt": False}
    )
    first_turn = server.tokenizer.encode("<|im_start|>user\nHello<|im_end|>\n")
    hints = [(job.boundaries, job.cache_prompt) for job in server.engine.jobs]
    assert hints == [([len(first_turn)], True), ([2, 4], False)]


@pytest.mark.parametrize("window", [1, 3, 100])
def test_pitfall_1_a_stream_joins_to_the_whole_reply(server, client, window):
    tokens = server.say("Hm 🦩\n</think>\n\n𠮷 there")
    server.engine.window = window
    request = {**HELLO, "extra_body": {**THINK, "return_token_ids": True}}
    whole = client.chat.completions.create(**request)
    message = whole.choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm 🦩", "𠮷 there")
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    choices = [ChatCompletionChunk.model_validate(c.to_dict()).choices[0].to_dict() for c in chunks]
    assert choices[0]["delta"]["role"] == "assistant"
    assert "".join(c["delta"].get("reasoning_content", "") for c in choices) == "Hm 🦩"
    assert "".join(c["delta"].get("content", "") for c in choices) == "𠮷 there"
    assert [token for c in choices for token in c.get("token_ids", [])] == tokens
    assert [c["finish_reason"] for c in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert (last.choices, last.usage, last.timings) == ([], whole.usage, whole.timings)
    assert chunks[-1].timings == whole.timings


def test_pitfall_6_thinking_that_is_cut_off_stays_thinking(server, client):
    server.say("Hello there, 1")
    (choice,) = client.chat.completions.create(
        **HELLO, max_completion_tokens=2, extra_body=THINK
    ).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hello there", "")
    assert choice.finish_reason == "length"


def test_completions_leave_thinking_tags_alone(server, client):
    server.say("<think>\na</think>")
    reply = client.completions.create(model="any", prompt="<think>\n")
    assert Completion.model_validate(reply.to_dict()).choices[0].text == "<think>\na</think>"


@pytest.mark.parametrize("window", [1, 2, 3, 4, 7])
def test_pitfall_2_a_stop_string_ends_the_job(server, client, window):
    server.engine.script = [*server.tokenizer.encode("4, 5, 6, 7, 8, 9, 10"), HANG]
    server.engine.window = window
    reply = client.completions.create(
        **PLAIN, stop=["9", ", 6, 7"], extra_body={"return_token_ids": True}
    )
    assert reply.choices[0].token_ids == server.tokenizer.encode("4, 5, 6, 7")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("4, 5", "stop")
    assert reply.usage.completion_tokens == len(server.tokenizer.encode("4, 5, 6, 7"))
    assert server.engine.running == 0


def test_parts_roles_and_earlier_thinking_reach_the_template(server, client):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "reasoning_content": "c", "tool_calls": None},
    ]
    client.chat.completions.create(model="any", messages=messages)
    prompt = b"".join(map(server.tokenizer.bytes_of, server.engine.jobs[0].prompt))
    assert prompt.startswith(
        b"<|im_start|>system\nab<|im_end|>\n<|im_start|>assistant\nc<|im_end|>"
    )


def test_chat_logprobs(server, client):
    tokens = server.say("Hello é")
    request = {**HELLO, "logprobs": True, "top_logprobs": 2}
    reply = ChatCompletion.model_validate(client.chat.completions.create(**request).to_dict())
    entries = reply.choices[0].logprobs.content
    assert [e.token for e in entries] == ["Hello", " ", r"bytes:\xc3", r"bytes:\xa9", "<|im_end|>"]
    assert [bytes(e.bytes) for e in entries] == list(map(server.tokenizer.bytes_of, tokens))
    assert [other.logprob for other in entries[0].top_logprobs] == [-0.5, -1.5]
    with client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].logprobs.content == entries


def test_completion_logprobs(server, client):
    server.engine.script = [*server.tokenizer.encode("Hello there"), VOCAB - 1]
    reply = client.completions.create(**PLAIN, logprobs=0, max_tokens=3)
    labels = ["Hello", " there", f"token_id:{VOCAB - 1}"]
    assert reply.choices[0].text == "Hello there"
    assert reply.choices[0].logprobs.to_dict() == {
        "tokens": labels,
        "token_logprobs": [-0.5] * 3,
        "top_logprobs": [{label: -0.5} for label in labels],
        "text_offset": [0, 5, 11],
    }


def test_each_prompt_gets_n_choices(server, client):
    tokens = server.say("Hello there")
    request = {"model": "any", "prompt": [[5], [6, 7]], "n": 2, "seed": 7}
    reply = client.completions.create(**request)
    assert [(c.index, c.text) for c in reply.choices] == [(i, "Hello there") for i in range(4)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 4 * len(tokens))
    asked = [(job.prompt, job.sampling.seed, job.sampling.choice) for job in server.engine.jobs]
    assert asked == [([5], 7, 0), ([5], 7, 1), ([6, 7], 7, 0), ([6, 7], 7, 1)]
    texts = [""] * 4
    for chunk in client.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == ["Hello there"] * 4
    assert len({job.id for job in server.engine.jobs}) == 8


def test_sampling_fields_reach_the_engine(server, client):
    standard = {"top_p": 0.9, "presence_penalty": 1.5, "frequency_penalty": -1, "seed": 3}
    extra = {"top_k": 5, "min_p": 0.1, "repeat_penalty": 1.1, "cache_prompt": False}
    client.completions.create(**PLAIN, **standard, logit_bias={"9": -100}, extra_body=extra)
    (job,) = server.engine.jobs
    assert job.stop_tokens == {END_OF_TEXT, TURN_END}
    assert job.sampling == Sampling(
        temperature=0.7,  # the model's
        top_k=5,
        min_p=0.1,
        repetition_penalty=1.1,
        logit_bias=((9, -100.0),),
        **standard,
    )


@pytest.mark.parametrize(
    ("field", "value", "name", "effective"),
    [
        ("top_k", -1, "top_k", 0),
        ("top_k", 10**18, "top_k", 0),
        ("top_k", None, "top_k", 20),
        ("temperature", 1e-40, "temperature", 0),
        ("top_p", 0, "temperature", 0),
        ("seed", -2, "seed", 2**63 - 2),
        ("seed", 2**64 - 1, "seed", 2**63 - 1),
    ],
)
def test_edge_values_become_ones_that_the_sampler_takes(server, field, value, name, effective):
    assert server.ask("/v1/completions", {**PLAIN, field: value})[0] == 200
    assert getattr(server.engine.jobs[0].sampling, name) == effective


def test_pitfall_7_requests_without_a_seed_differ(server, client):
    for seed in (None, None, -1, -1):
        client.completions.create(**PLAIN, seed=seed)
    assert len({job.sampling.seed for job in server.engine.jobs}) == 4


def test_ignore_eos_runs_past_stop_tokens(server, client):
    server.engine.script = [TURN_END, *server.tokenizer.encode("Hello")]
    reply = client.completions.create(**PLAIN, max_tokens=2, extra_body={"ignore_eos": True})
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello", "length")


@pytest.mark.parametrize("stream", [False, True])
def test_pitfall_12_the_context_limit(server, client, stream):
    server.engine.script = [5] * 10
    request = {"model": "any", "max_tokens": 32000, "stream": stream}
    for prompt in ([5] * 256, [5] * 257, "é" * 200_000):
        with pytest.raises(openai.BadRequestError, match="prompt is too long") as refusal:
            client.completions.create(prompt=prompt, **request)
        assert refusal.value.code == "context_length_exceeded"
    for length in (250, 255):
        reply = client.completions.create(prompt=[5] * length, **request)
        last = list(reply)[-1] if stream else reply
        assert (last.choices[0].finish_reason, last.timings["predicted_n"]) == (
            "length",
            256 - length,
        )


@pytest.mark.parametrize("n", [1, 3])
def test_pitfall_14_a_lost_stage_is_an_error_in_either_mode(server, client, n):
    server.engine.script = [5, DIE]
    with pytest.raises(openai.InternalServerError, match="stage 1 was lost") as fault:
        client.completions.create(**PLAIN, n=n)
    assert fault.value.status_code == 503
    with pytest.raises(openai.APIError, match="stage 1 was lost"):
        list(client.completions.create(**PLAIN, n=n, stream=True))
    assert server.engine.running == 0


def test_a_model_without_a_tokenizer_serves_token_ids(start):
    server = start(text=TextModel(None, None, frozenset(), {}))
    server.engine.script = [8, 9]
    _, reply = server.ask("/v1/completions", {**PLAIN, "max_tokens": 2, "logprobs": 1})
    (choice,) = reply["choices"]
    assert (choice["text"], choice["token_ids"]) == ("", [8, 9])
    assert choice["logprobs"]["tokens"] == ["token_id:8", "token_id:9"]
    for path, body in [
        ("/v1/completions", {"prompt": "Hello"}),
        ("/v1/completions", {**PLAIN, "stop": "a"}),
        ("/v1/chat/completions", HELLO),
    ]:
        status, refusal = server.ask(path, body)
        assert status == 400
        assert "no tokenizer" in refusal["error"]["message"]


def test_the_model_is_listed(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 256)]
