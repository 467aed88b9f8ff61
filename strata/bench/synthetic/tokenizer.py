"""A made-up tokenizer, with which a synthetic model takes chats and follows schemas."""

from __future__ import annotations

import random
from string import ascii_lowercase

import gguf

_END = "<|endoftext|>"
_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
_SPACE = "\u0120"  # as byte-level BPE spells it
_CLOSING_SHARE = 0.02  # of the words end in a quote, so that a random reply leaves its JSON strings


def add_tokenizer(writer: gguf.GGUFWriter, vocab: int) -> None:
    """The bytes, then random words, which give a grammar as much to sort through as real ones."""
    from tokenizers.pre_tokenizers import ByteLevel

    rng = random.Random(0)
    tokens = dict.fromkeys([*sorted(ByteLevel.alphabet()), "th"])
    while len(tokens) < vocab - 1:
        word = "".join(rng.choices(ascii_lowercase, k=rng.randint(2, 9)))
        tokens[_SPACE * (rng.random() < 0.5) + word + '"' * (rng.random() < _CLOSING_SHARE)] = None
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list([*tokens, _END])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["t h"])  # a file cannot hold an empty list
    writer.add_eos_token_id(len(tokens))
    writer.add_chat_template(_TEMPLATE)
