"""A model's tokenizer and its chat template, unedited."""

import json
import re
from collections.abc import Sequence
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any, Self

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from tunegate.data.examples import Rendering
from tunegate.errors import InputError, brief

# For a model that has none. It adds no token to the vocabulary, and ends an answer with one that the model knows.
DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
# The fixed date for templates that print today's date, so that a record has the same tokens on every day.
TODAY = date(2025, 1, 1)
# transformers passes a template nothing but data, so its clock function is shadowed by a macro.
STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{TODAY.strftime(f'%{code}')}')" for code in [*"aAbBdeFHIjmMpSTyY", "-d", "-m"])
    + " }}{% endmacro %}\n"
)
_MOST_SPECIAL_TOKENS = 1024
_NOWHERE = re.compile("(?!)")


class RejectedError(Exception):
    """The template cannot lay out this conversation."""


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, declared_stops: Sequence[int] = ()) -> None:
        self.tokenizer: Any = tokenizer
        if not tokenizer.eos_token:
            raise InputError("model: its tokenizer has no end-of-sequence token, so it could not learn to stop.")
        self.eos = str(tokenizer.eos_token)
        self.adds_bos = tokenizer.bos_token_id is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self.is_default = not tokenizer.chat_template
        if self.is_default:
            bos = "{{ bos_token }}" if self.adds_bos else ""
            tokenizer.chat_template = bos + DEFAULT_TEMPLATE
        added = self.tokenizer.added_tokens_decoder
        self.declared_stops = [self.eos, *(added[stop].content for stop in declared_stops if stop in added)]
        self.added_tokens = {token.content for token in added.values()}
        self.special_tokens = {token.content for token in added.values() if token.special} | {self.eos}
        self._piece_start = _piece_start(tokenizer)
        self._variables: dict[str, Any] = dict(tokenizer.special_tokens_map)
        self._is_stock = type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template

    @classmethod
    def load(cls, rendering: Rendering) -> Self:
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                rendering.tokenizer, trust_remote_code=rendering.trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise InputError(f"model: cannot load the tokenizer in {rendering.tokenizer}: {brief(error)}") from error
        if not tokenizer.encode("a", add_special_tokens=False):  # transformers builds an empty one from a config
            raise InputError(f"model: {rendering.tokenizer} has no tokenizer. Save the model's own beside it.")
        require_embeddings(tokenizer, rendering.tokenizer)
        if rendering.template is not None:
            tokenizer.chat_template = rendering.template
        generation = rendering.tokenizer / "generation_config.json"
        stops = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
        return cls(tokenizer, [stops] if isinstance(stops, int) else stops or [])

    def __call__(self, messages: Sequence[Any], tools: Sequence[Any] | None = None, *, prompt: bool = False) -> str:
        """The conversation as text. With `prompt`, it ends where the model would start to answer."""
        try:
            source = self.tokenizer.get_chat_template(tools=tools)
            source = STOPPED_CLOCK + source if "strftime_now" in source else source
            if self._is_stock and messages and not tools and all(_is_plain(message) for message in messages):
                # A fast path: for plain messages, this equals apply_chat_template without its conversions.
                options: dict[str, Any] = self._variables | {"chat_template": source, "add_generation_prompt": prompt}
                return render_jinja_template([list(messages)], **options)[0][0]
            text: str = self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, add_generation_prompt=prompt, tokenize=False
            )
        except TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}"
            ) from error
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise RejectedError(brief(error)) from error
        return text

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenize without adding special tokens, since a template that wants a BOS writes it itself.

        A tokenizer first splits a text at its special tokens, so the same split is safe here. Pieces that several texts
        share, such as a system prompt, are then tokenized only once.
        """
        cut = list(map(self._piece_start.split, texts))
        pieces = list(dict.fromkeys(chain.from_iterable(cut)))
        if not pieces:
            return []
        encoded = self.tokenizer(pieces, add_special_tokens=False, return_attention_mask=False, verbose=False)
        tokens = dict(zip(pieces, encoded["input_ids"], strict=True))
        return [list(chain.from_iterable(map(tokens.__getitem__, own))) for own in cut]

    def decode(self, tokens: list[int]) -> str:
        text: str = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text


def _is_plain(message: dict[str, Any]) -> bool:
    return type(message["content"]) is str and "tool_calls" not in message


def _piece_start(tokenizer: Any) -> re.Pattern[str]:
    """Matches before each special token that is found as it is written, whatever stands around it."""
    if not tokenizer.is_fast or tokenizer.split_special_tokens:
        return _NOWHERE
    added = tokenizer.added_tokens_decoder.values()
    names = {token.content for token in added}
    literal = [
        token.content
        for token in added
        if token.special and not (token.lstrip or token.single_word or token.normalized)
    ]
    # A token that starts with "<" cannot begin inside another, unless that has a "<" further on.
    if any("<" in name[1:] for name in names) or len(literal) > _MOST_SPECIAL_TOKENS:
        return _NOWHERE
    starts = [
        re.escape(name)
        for name in literal
        if name.startswith("<") and not any(other != name and other.startswith(name) for other in names)
    ]
    return re.compile(f"(?=<)(?={'|'.join(starts)})") if starts else _NOWHERE


def require_embeddings(tokenizer: Any, folder: Path) -> None:
    """Refuse a tokenizer that has more tokens than its model has embeddings, but for placeholders of other media."""
    path = folder / "config.json"
    config = json.loads(path.read_bytes()) if path.exists() else {}
    size = (config.get("text_config") or config).get("vocab_size")
    if not size or len(tokenizer) <= size:
        return
    beyond = tokenizer.convert_ids_to_tokens(list(range(size, len(tokenizer))))
    if unknown := [token for token in beyond if token and not re.fullmatch(r"<.*(image|audio|video).*>", token)]:
        raise InputError(
            f"model: its tokenizer has {len(tokenizer):,} tokens, and the model has embeddings for {size:,}. "
            f"It has none for {unknown[0]}.\n"
            "Save the model's own tokenizer beside it, or call resize_token_embeddings and save the model again."
        )


def any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
