import codecs
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.text.model import text_model_from_folder
from strata.text.reasoning import Phase, phase_after
from strata.text.reply import ReplyDecoder
from tests.support.text import TURN_END, TURN_START, VOCAB, write_text_files

PIECES = ["a", "b", "ab", " ", "\n", "é", "🦩", "<", "</", "think", ">", "<think>", "</think>"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return text_model_from_folder(write_text_files(tmp_path_factory.mktemp("text"))).tokenizer


def decode(tokenizer, tokens, stops=(), phase=Phase.ANSWER, cuts=()):
    """The thinking, the answer, and the number of tokens used."""
    decoder = ReplyDecoder(tokenizer, frozenset({TURN_END}), stops, phase)
    pieces = []
    for start, end in pairwise(sorted({0, *cuts, len(tokens)})):
        pieces.append(decoder.feed(tokens[start:end], last=end == len(tokens)))
        if decoder.stopped:
            break
    parts = [part for piece in pieces for part in piece.parts]
    texts = ["".join(p.text for p in parts if p.kind == kind) for kind in ("reasoning", "content")]
    return *texts, sum(len(piece.offsets) for piece in pieces)


def decode_at_once(tokenizer, tokens, stops, phase):
    """The same rules, stated on whole strings."""
    for used in range(1, len(tokens) + 1):
        data = b"".join(tokenizer.bytes_of(t) for t in tokens[:used] if t > TURN_END)
        text = codecs.utf_8_decode(data, "replace", False)[0]
        if found := [(text.index(s) + len(s), text.index(s)) for s in stops if s in text]:
            text = text[: min(found)[1]]
            break
    if phase is Phase.UNDECIDED and (opened := re.match(r"\s*<think>", text)):
        text, phase = text[opened.end() :], Phase.THINKING
    if phase is not Phase.THINKING:
        return "", text, used
    thought, closed, answer = text.lstrip("\n").partition("</think>")
    return thought.rstrip("\n") if closed else thought, answer.lstrip("\n"), used


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    parts=st.lists(st.sampled_from(PIECES * 4) | st.integers(0, VOCAB - 1), min_size=1, max_size=9),
    stops=st.lists(
        st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join), max_size=3
    ),
    phase=st.sampled_from(Phase),
)
def test_text_is_the_same_under_every_cutting(tokenizer, parts, stops, phase):
    tokens = [t for p in parts for t in (tokenizer.encode(p) if isinstance(p, str) else [p])][:8]
    expected = decode_at_once(tokenizer, tokens, stops, phase)
    for mask in range(2 ** (len(tokens) - 1)):
        cuts = [at + 1 for at in range(len(tokens)) if mask >> at & 1]
        assert decode(tokenizer, tokens, stops, phase, cuts) == expected


def test_a_character_split_across_tokens_is_whole_or_absent(tokenizer):
    tokens = tokenizer.encode("🦩𠮷🫠")
    assert len(tokens) == 12
    for count in range(1, 13):
        _, text, _ = decode(tokenizer, tokens[:count], cuts=range(count))
        assert text == "🦩𠮷🫠"[: count // 4]


def test_text_order_beats_the_order_of_stop_strings(tokenizer):
    tokens = tokenizer.encode(", ".join(map(str, range(1, 31))))
    used = len(tokenizer.encode("1, 2, 3, 4, 5, 6, 7"))
    assert decode(tokenizer, tokens, ["9", ", 6, 7"]) == ("", "1, 2, 3, 4, 5", used)


@pytest.mark.parametrize("text", ["5, 6, 7", "5, 6, "])
def test_a_stop_string_that_never_completes_loses_no_text(tokenizer, text):
    tokens = tokenizer.encode(text)
    assert decode(tokenizer, tokens, [", 6, X"], cuts=range(len(tokens)))[1] == text


def test_control_and_padding_tokens_have_no_text(tokenizer):
    tokens = [TURN_START, *tokenizer.encode("a"), VOCAB - 1, TURN_END]
    assert decode(tokenizer, tokens) == ("", "a", 4)


@pytest.mark.parametrize(
    ("prompt_end", "reply", "thinking", "answer"),
    [
        ("<think>\n", "One.\n\nTwo.\n</think>\n\n  Three\n", "One.\n\nTwo.", "  Three\n"),
        ("<think>\n", "Cut off\n</thi", "Cut off\n</thi", ""),
        ("<think>\n", "a</think>b</think>c", "a", "b</think>c"),
        ("<think>\n\n</think>\n\n", "<think> is a tag", "", "<think> is a tag"),
        ("assistant\n", "\n<think>\nHm\n</think>\n\nYes", "Hm", "Yes"),
        ("assistant\n", "\n<thing> or <think>", "", "\n<thing> or <think>"),
    ],
)
def test_the_prompt_sets_the_first_phase(tokenizer, prompt_end, reply, thinking, answer):
    # A character at a time, so that the tags arrive in pieces too.
    tokens = [token for character in reply for token in tokenizer.encode(character)]
    result = decode(tokenizer, tokens, phase=phase_after(prompt_end), cuts=range(len(tokens)))
    assert result[:2] == (thinking, answer)
