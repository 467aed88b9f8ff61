"""Builds a tokenizer from a GGUF's metadata."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from stages.errors import ModelError
from strata.text.tokenizer import Tokenizer

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)


class _Rule(NamedTuple):
    """What `tokenizer.ggml.pre` stands for."""

    splits: tuple[str, ...]  # applied in turn, before any merge
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    add_bos: bool = False


def _word_pattern(letters: str, number: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{number}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGITS_FIRST = _Rule((r"\p{N}", _GPT2_PATTERN))
_RULES = {
    "gpt-2": _Rule((_GPT2_PATTERN,)),
    "llama-bpe": _Rule((_word_pattern(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True, add_bos=True),
    "qwen2": _Rule((_word_pattern(r"\p{L}", r"\p{N}"),), nfc=True),
    "qwen35": _Rule((_word_pattern(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
    "refact": _DIGITS_FIRST,  # also the name in Granite 3's files
    "smollm": _DIGITS_FIRST,
}


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer | None:
    """None if the file holds no tokenizer."""
    prefix = "tokenizer.ggml."
    keys = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    kind = keys.get("model", "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind != "gpt2":
        raise ModelError(f"the tokenizer is of kind {kind!r}; Strata reads 'gpt2' (byte-level BPE)")
    if (name := keys.get("pre")) not in _RULES:
        raise ModelError(
            f"the tokenizer's split rule ({prefix}pre) is {name!r}; "
            f"Strata knows {', '.join(_RULES)}"
        )
    if missing := {"tokens", "merges"} - keys.keys():
        raise ModelError(f"the tokenizer lacks {prefix}{min(missing)}")
    return Tokenizer(_build(keys, _RULES[name]))


def _build(keys: Mapping[str, Any], rule: _Rule) -> tokenizers.Tokenizer:
    spellings = keys["tokens"]
    typed = list(zip(spellings, keys.get("token_type", [_NORMAL] * len(spellings)), strict=True))
    vocabulary = {text: token for token, (text, kind) in enumerate(typed) if kind != _UNUSED}
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.whole_words))
    if keys.get("normalizer.nfc", rule.nfc):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(split), "isolated") for split in rule.splits]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens(
        [
            tokenizers.AddedToken(text, special=bool(kind != _USER_DEFINED), normalized=False)
            for text, kind in typed
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    if keys.get("add_bos_token", rule.add_bos):
        backend.post_processor = processors.TemplateProcessing(
            single="bos $A", special_tokens=[("bos", keys["bos_token_id"])]
        )
    return backend
