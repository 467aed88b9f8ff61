import json
from pathlib import Path

import pytest

from stages.errors import ModelError
from stages.weights.checkpoint import open_checkpoint
from strata.text.model import text_model_from_folder, text_model_from_gguf
from tests.support.text import END_OF_TEXT, TURN_END

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("name", ["tiny-flash-next", "tiny-qwen3.6"])
def test_folder_and_gguf_say_the_same(shared, name):
    root = shared / "test-models" / name
    expected = json.loads((root / "expected.json").read_bytes())
    gguf = open_checkpoint(root / f"gguf/{name}-mixed-00002-of-00003.gguf")
    for model in (
        text_model_from_folder(root / "hf"),
        text_model_from_gguf(gguf.path, gguf.metadata),
    ):
        assert model.stop_tokens == set(expected["stop_ids"])
        assert model.sampling == pytest.approx({"temperature": 1.0, "top_k": 20, "top_p": 0.95})
        for chat in (prompt for prompt in expected["prompts"] if "messages" in prompt):
            variables = {"tools": chat.get("tools"), **chat.get("template_args", {})}
            assert model.template.render(chat["messages"], variables) == chat["text"]


def test_the_last_boundary_outlasts_dropped_thinking(shared):
    model = text_model_from_folder(shared / "test-models" / "tiny-qwen3.6" / "hf")
    reply = {"role": "assistant", "reasoning_content": "Hm", "content": "Hi"}
    first, second = (
        model.tokenizer.encode(model.template.render(messages, {"enable_thinking": True}))
        for messages in (HELLO, [*HELLO, reply, *HELLO])
    )
    (boundary,) = model.turn_boundaries(first)
    assert first[:boundary] == second[:boundary] and first != second[: len(first)]
    assert model.turn_boundaries(second)[0] == boundary


@pytest.mark.parametrize("template", ["{{ messages[0].content }}", "{{ raise_exception('no') }}"])
def test_a_template_without_a_turn_token_gives_no_boundaries(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    assert text_model_from_folder(folder).turn_boundaries([5, 0, 1, 2]) == []


def test_stop_tokens_come_from_every_file(folder):
    (folder / "config.json").write_text('{"text_config": {"eos_token_id": [7, 8]}}')
    assert text_model_from_folder(folder).stop_tokens == {END_OF_TEXT, TURN_END, 7, 8}


def test_a_model_that_does_not_sample_is_greedy(folder):
    (folder / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.6}')
    assert text_model_from_folder(folder).sampling == {"temperature": 0}


def test_a_model_without_a_tokenizer_has_no_text(tmp_path):
    gguf = text_model_from_gguf(Path("a.gguf"), {"tokenizer.ggml.model": "none"})
    for model in (gguf, text_model_from_folder(tmp_path)):
        assert (model.tokenizer, model.template, model.stop_tokens) == (None, None, frozenset())


def test_named_templates_and_token_objects_are_read(folder):
    templates = [{"name": "rag", "template": "x"}, {"name": "default", "template": "{{bos_token}}"}]
    config = {"bos_token": {"content": "<s>"}, "add_bos_token": True, "chat_template": templates}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert text_model_from_folder(folder).template.render(HELLO, {}) == "<s>"


def test_files_saved_on_windows_work(folder):
    (folder / "chat_template.jinja").write_text("a\n{{ messages[0].content }}\n")
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert text_model_from_folder(folder).template.render(HELLO, {}) == "a\nHello"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", '{"model": '),
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", '{"chat_template": "{% if %}"}'),
        ("chat_template.jinja", "{{"),
        ("generation_config.json", '{"temperature": NaN}'),
        ("generation_config.json", '{"eos_token_id": "two"}'),
    ],
)
def test_a_damaged_file_is_named(folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(ModelError, match=name):
        text_model_from_folder(folder)


@pytest.mark.parametrize(
    "change",
    [
        {"merges": ["a c"]},
        {"merges": ["b a"]},
        {"merges": ["ab"]},
        {"token_type": [1]},
        {"tokens": 3},
    ],
)
def test_a_damaged_gguf_tokenizer_is_named(change):
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": ["a", "b", "ab"], "merges": ["a b"]} | change
    with pytest.raises(ModelError, match=r"a\.gguf is damaged"):
        text_model_from_gguf(Path("a.gguf"), {f"tokenizer.ggml.{k}": v for k, v in keys.items()})
