"""All that a model's files say about text: tokenizer, template, stop tokens, sampling."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from stages.errors import ModelError
from strata.text.errors import RequestError
from strata.text.gguf_tokenizer import tokenizer_from_gguf
from strata.text.sampling import check_sampling
from strata.text.template import ChatTemplate
from strata.text.tokenizer import Tokenizer

# A GGUF keeps only one of a model's end tokens under `eos_token_id`.
_END_TOKEN_NAMES = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>")
_PROBE = "Where does this turn end?"
_GGUF_ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "pad_token": "padding",
    "unk_token": "unknown",
}
_GGUF_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


@dataclass(frozen=True)
class TextModel:
    tokenizer: Tokenizer | None  # None: the model serves token ids only
    template: ChatTemplate | None
    stop_tokens: frozenset[int]
    sampling: Mapping[str, Any]

    def turn_boundaries(self, tokens: list[int]) -> list[int]:
        """Return the lengths of the prefixes that end where a turn starts.

        The last one leaves out the opening of the reply, which a template may write differently
        once the reply is history, as when it drops the thinking.
        """
        start = self._turn_start
        return [offset for offset, token in enumerate(tokens) if token == start and offset]

    @cached_property
    def _turn_start(self) -> int | None:
        """The first control token after a user's words that is not there to end them."""
        if not (self.tokenizer and self.template):
            return None
        try:
            text = self.template.render([{"role": "user", "content": _PROBE}], {})
        except RequestError:
            return None
        openers = self.tokenizer.control_tokens - self.stop_tokens
        tail = self.tokenizer.encode(text.rpartition(_PROBE)[2])
        return next((token for token in tail if token in openers), None)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Names the file in any fault. `tokenizers` raises plain Exception for a damaged one."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    except Exception as error:
        raise ModelError(f"{path} is damaged: {error}") from None


def text_model_from_gguf(path: Path, metadata: Mapping[str, Any]) -> TextModel:
    def token(role: str) -> int | None:
        return metadata.get(f"tokenizer.ggml.{role}_token_id")

    with _reading(path):
        tokenizer, template = tokenizer_from_gguf(metadata), None
        stops = {token("eos"), token("eot"), token("eom")}
        if tokenizer:
            stops |= set(map(tokenizer.token_named, _END_TOKEN_NAMES)) & tokenizer.control_tokens
        if tokenizer and (source := metadata.get("tokenizer.chat_template")):
            names = {
                name: tokenizer.bytes_of(found).decode(errors="replace")
                for name, role in _GGUF_ROLES.items()
                if (found := token(role)) is not None
            }
            template = ChatTemplate(source, names)
        sampling = check_sampling(
            {name: metadata.get(f"general.sampling.{key}") for key, name in _GGUF_SAMPLING.items()}
        )
        return TextModel(tokenizer, template, _token_set(list(stops)), sampling)


def text_model_from_folder(folder: Path) -> TextModel:
    with _reading(path := folder / "config.json"):
        config = _read_json(path)
        stops = _token_set(config.get("eos_token_id"))
        stops |= _token_set((config.get("text_config") or {}).get("eos_token_id"))
    with _reading(path := folder / "generation_config.json"):
        generation = _read_json(path)
        stops |= _token_set(generation.get("eos_token_id"))
        sampling = check_sampling(generation)
        if generation.get("do_sample") is False:
            sampling["temperature"] = 0.0
    with _reading(path := folder / "tokenizer.json"):
        if not path.exists():
            return TextModel(None, None, stops, sampling)
        tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")))
    template, eos_name = _read_tokenizer_config(folder)
    stops |= _token_set(tokenizer.token_named(eos_name))
    return TextModel(tokenizer, template, stops, sampling)


def _read_tokenizer_config(folder: Path) -> tuple[ChatTemplate | None, str]:
    """The template, and the text of the end token."""
    with _reading(path := folder / "tokenizer_config.json"):
        config = _read_json(path)
        names = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        source = config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
    own_file = folder / "chat_template.jinja"
    with _reading(own_file if own_file.exists() else path):
        if own_file.exists():
            source = own_file.read_text("utf-8-sig")
        return ChatTemplate(source, names) if source else None, names.get("eos_token", "")


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is not there."""
    return msgspec.convert(json.loads(path.read_bytes()), dict) if path.exists() else {}


def _token_set(ids: Any) -> frozenset[int]:
    """Files give one id, a list of them, or null."""
    listed = msgspec.convert(ids if isinstance(ids, list) else [ids], list[int | None])
    return frozenset(token for token in listed if token is not None)
