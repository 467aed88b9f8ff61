"""Text to token ids, and each id to its bytes."""

from __future__ import annotations

import os
import re
from functools import cache

import tokenizers

from stages.errors import ModelError
from strata.text.errors import RequestError
from strata.text.reasoning import THINK_CLOSE, THINK_OPEN

# Texts are encoded one at a time, so the library's thread pool would only warn at each fork.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_LATIN1_OF_LETTER = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE_BYTES)}


def _byte_level_bytes(spelling: str) -> bytes:
    return spelling.translate(_LATIN1_OF_LETTER).encode("latin-1", "replace")


def _sentencepiece_bytes(spelling: str) -> bytes:
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
        return bytes.fromhex(byte[1])
    return spelling.replace("▁", " ").encode()


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        decoder = repr(backend.decoder)
        if "ByteLevel" in decoder:
            self._unspell = _byte_level_bytes
        elif "ByteFallback" in decoder:
            self._unspell = _sentencepiece_bytes
        else:
            raise ModelError(
                f"the tokenizer's decoder is {decoder}; Strata reads ByteLevel and ByteFallback"
            )
        # A tokenizer.json saved after training can still hold both.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        # They mark structure, so a reply's text leaves them out.
        self.control_tokens = frozenset(
            token
            for token, added in self._added.items()
            if added.special and added.content not in (THINK_OPEN, THINK_CLOSE)
        )
        self.bytes_of = cache(self._bytes_of)

    def encode(self, text: str, *, add_bos: bool = False) -> list[int]:
        """`add_bos` adds what the model puts around plain text. A chat template writes its own."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        # The batch call is the one that releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_bos)[0].ids

    def token_named(self, name: str) -> int | None:
        return self._backend.token_to_id(name)

    def added_token(self, text: str) -> int | None:
        """The id of a marker, if it is a token that no merge can produce."""
        token = self.token_named(text)
        return token if token in self._added else None

    def to_json(self) -> str:
        return self._backend.to_str()

    def _bytes_of(self, token: int) -> bytes:
        """Empty for the ids that only pad the model's vocabulary."""
        if token in self._added:
            return self._added[token].content.encode()
        return self._unspell(self._backend.id_to_token(token) or "")
