from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from stages.errors import ModelError
from strata.text.errors import RequestError
from strata.text.model import text_model_from_folder
from strata.text.template import ChatTemplate

CHAT = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "Héllo {{ 1 }}\r\n"},
    {"role": "assistant", "content": "Hi", "reasoning_content": "A greeting."},
    {"role": "user", "content": "🦩?"},
]
TOOLS = [{"type": "function", "function": {"name": "é", "description": "<a> & 'b'"}}]


def check_against_transformers(template, source):
    for messages in (CHAT, CHAT[1:2]):
        for variables in ({}, {"enable_thinking": False}, {"tools": TOOLS}):
            (expected,), _ = render_jinja_template(
                [messages], chat_template=source, add_generation_prompt=True, **variables
            )
            assert template.render(messages, variables) == expected


def test_the_qwen_templates_render_as_in_transformers(shared):
    paths = list(shared.glob("models/*/*.jinja"))
    assert len(paths) >= 3
    for path in paths:
        check_against_transformers(ChatTemplate(path.read_text(), {}), path.read_text())


@pytest.mark.hub
@pytest.mark.parametrize(
    "repo", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_the_small_real_templates_render_as_in_transformers(repo):
    folder = Path(snapshot_download(repo, allow_patterns="*.json"))
    model, oracle = text_model_from_folder(folder), AutoTokenizer.from_pretrained(folder)
    check_against_transformers(model.template, oracle.chat_template)
    expected = oracle.apply_chat_template(CHAT[1:], add_generation_prompt=True)["input_ids"]
    assert model.tokenizer.encode(model.template.render(CHAT[1:], {})) == expected
    assert model.stop_tokens == {oracle.eos_token_id}


def test_the_tags_that_transformers_adds_work():
    source = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ strftime_now('%Y') }}"
    )
    check_against_transformers(ChatTemplate(source, {}), source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('No user query.') }}", "No user query."),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_fault_while_rendering_refuses_the_request(source, cause):
    with pytest.raises(RequestError, match=cause):
        ChatTemplate(source, {}).render(CHAT, {})


def test_a_broken_template_fails_at_load():
    with pytest.raises(ModelError, match="line 2"):
        ChatTemplate("a\n{% if %}", {})
