import json
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.errors import ModelError
from stages.weights.checkpoint import open_checkpoint
from stages.weights.gguf_file import read_gguf
from strata.text.errors import RequestError
from strata.text.gguf_tokenizer import tokenizer_from_gguf
from strata.text.model import text_model_from_folder
from strata.text.tokenizer import Tokenizer

FRAGMENTS = [" ", "  ", "\n", "\r\n", "'S", "'ll", "12345", "e\u0301", "कि", "the", "!?", "<think>"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=12).map("".join)


def agree(ours, encode):
    @settings(derandomize=True, deadline=None, database=None)
    @given(TEXTS)
    def check(text):
        assert ours.encode(text + "<|im_end|>") == encode(text + "<|im_end|>")

    check()


def as_gguf(folder, rule, **more):
    """The metadata that llama.cpp's converter writes for a tokenizer.json."""
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    added = {token["content"]: token for token in saved["added_tokens"]}
    ids = saved["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    keys = {
        "model": "gpt2",
        "pre": rule,
        "tokens": tokens,
        "token_type": [(3 if added[t]["special"] else 4) if t in added else 1 for t in tokens],
        "merges": [m if isinstance(m, str) else " ".join(m) for m in saved["model"]["merges"]],
    }
    return {f"tokenizer.ggml.{k}": v for k, v in (keys | more).items() if v is not None}


def test_qwen35_passes_the_test_of_llama_cpp(shared):
    path = shared / "test-models/tokenizer/ggml-vocab-qwen35.gguf"
    # Its answers are those of a llama.cpp that does not normalize, though Qwen's tokenizer does.
    tokenizer = tokenizer_from_gguf(
        {**read_gguf(path).metadata, "tokenizer.ggml.normalizer.nfc": False}
    )
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text) == [int(word) for word in line.split()], text


@pytest.mark.parametrize("name", ["tiny-flash-next", "tiny-qwen3.6"])
def test_folder_and_gguf_give_the_expected_ids(shared, name):
    root = shared / "test-models" / name
    from_folder = text_model_from_folder(root / "hf").tokenizer
    from_gguf = tokenizer_from_gguf(open_checkpoint(root / f"gguf/{name}-BF16.gguf").metadata)
    for prompt in json.loads((root / "expected.json").read_bytes())["prompts"]:
        if "image" not in prompt:
            assert from_folder.encode(prompt["text"], add_bos=True) == prompt["ids"]
            assert from_gguf.encode(prompt["text"], add_bos=True) == prompt["ids"]
    assert all(from_gguf.bytes_of(token) == from_folder.bytes_of(token) for token in range(1024))
    assert from_gguf.bytes_of(1023) == b""
    agree(from_gguf, from_folder.encode)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("repo", "rule"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt-2"),
    ],
)
def test_split_rules_match_the_real_tokenizers(repo, rule):
    folder = Path(snapshot_download(repo, allow_patterns="*.json"))
    real = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    agree(tokenizer_from_gguf(as_gguf(folder, rule)), lambda text: real.encode(text).ids)


@pytest.mark.parametrize(
    ("rule", "text", "words"),
    [
        ("llama-bpe", "12345 a", ["123", "45", " a"]),
        ("gpt-2", "a  123", ["a", " ", " 123"]),
        ("refact", "a  123", ["a", "  ", "1", "2", "3"]),
        ("qwen2", "कि12", ["क", "ि", "1", "2"]),
        ("qwen35", "कि12", ["कि", "1", "2"]),
    ],
)
def test_split_rules_differ_where_they_should(rule, text, words):
    """With every merge inside `text` allowed, the tokens are the rule's words."""
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((spelled, _),) = spell.pre_tokenize_str(text)
    runs = sorted({spelled[a:b] for b in range(len(spelled) + 1) for a in range(b)}, key=len)
    merges = [f"{run[:at]} {run[at:]}" for run in runs for at in range(1, len(run))]
    keys = {"model": "gpt2", "pre": rule, "tokens": runs, "merges": merges, "add_bos_token": False}
    tokenizer = tokenizer_from_gguf({f"tokenizer.ggml.{k}": v for k, v in keys.items()})
    assert [tokenizer.bytes_of(token).decode() for token in tokenizer.encode(text)] == words


@pytest.mark.parametrize(
    ("rule", "text"), [("qwen35", "\u00e9"), ("qwen2", "\u00e9"), ("smollm", "e\u0301")]
)
def test_qwen_rules_compose_accents(folder, rule, text):
    tokenizer = tokenizer_from_gguf(as_gguf(folder, rule))
    assert b"".join(map(tokenizer.bytes_of, tokenizer.encode("e\u0301"))) == text.encode()


def test_bos_is_added_to_plain_text_only(folder):
    tokenizer = tokenizer_from_gguf(as_gguf(folder, "llama-bpe", bos_token_id=1))
    assert tokenizer.encode("Hello", add_bos=True) == [1, *tokenizer.encode("Hello")]


def test_the_bytes_of_the_tokens_are_the_text(folder):
    tokenizer = text_model_from_folder(folder).tokenizer
    text = "".join(map(chr, range(0x900))) + "🦩</think>"
    assert b"".join(map(tokenizer.bytes_of, tokenizer.encode(text))) == text.encode()


def test_sentencepiece_spellings_become_bytes():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"▁é": 0, "<0xF0>": 1}, []))
    steps = [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback()]
    backend.decoder = tokenizers.decoders.Sequence(steps)
    assert list(map(Tokenizer(backend).bytes_of, (0, 1))) == [" é".encode(), b"\xf0"]
    backend.decoder = tokenizers.decoders.WordPiece()
    with pytest.raises(ModelError, match="WordPiece"):
        Tokenizer(backend)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": "llama"}, "'llama'"),
        ({"pre": "tekken"}, "'tekken'"),
        ({"merges": None}, "merges"),
    ],
)
def test_unknown_kinds_are_refused_by_name(folder, change, named):
    with pytest.raises(ModelError, match=named):
        tokenizer_from_gguf(as_gguf(folder, "qwen2", **change))


def test_a_lone_surrogate_is_refused(folder):
    with pytest.raises(RequestError, match="character 1"):
        text_model_from_folder(folder).tokenizer.encode("a\udcff")
