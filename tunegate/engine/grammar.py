"""Constrains an answer to a JSON schema, with llguidance.

The schema becomes a grammar for each prompt, since a field that is copied may hold only a span of that prompt. What the
chat template puts around the JSON, such as an empty thought or the end of the turn, is forced outside the grammar.
"""

import json
import re
from collections import deque
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tunegate.answers.base import FieldEvidence
from tunegate.answers.inferred_schemas import numbers_in, pieces
from tunegate.answers.schemas import COPIED, JsonForm, Schema, SchemaError, branches, without_marks
from tunegate.answers.spelling import field_ends, fields_of
from tunegate.answers.value_scores import is_null
from tunegate.engine.completion import Guess, Token, TokenIds
from tunegate.wording import excerpt

_LIMITS = LLParserLimits(initial_lexer_fuel=20_000_000, step_lexer_fuel=4_000_000, verbose_errors=False)
"""Above llguidance's own, which the spans of a long prompt exceed."""
_OPEN_STRING = re.compile(rb'(?:[^"]++|"(?:[^"\\]++|\\.)*+")*+"((?:[^"\\]++|\\.)*+)', re.DOTALL)
_VISIBLE = r'([^\s\\]|\\["\\])'  # one character of a JSON string
_TRIMMED = rf"{_VISIBLE}(([^\\]|\\.)*{_VISIBLE})?"
_CHANCE_OF_A_COPY, _CHANCE_OF_AN_END, _LOOKAHEAD = 0.6, 0.8, 24


class Frame(NamedTuple):
    """What a template writes around the JSON of an answer."""

    opening: list[int]
    lead: str
    trail: str
    """These two share a token with the JSON's first and last character."""
    closing: list[int]

    @classmethod
    def around(cls, text: str, tokens: list[int], vocabulary: LLTokenizer) -> Self | None:
        """From the tokens of an answer that has this text, if it has."""
        spelt = [vocabulary.decode_bytes([token]) for token in tokens]
        whole, edges = b"".join(spelt), np.cumsum([0, *map(len, spelt)])
        if (start := whole.find(text.encode())) < 0:
            return None
        end = start + len(text.encode())
        first, after = np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, end)
        return cls(
            tokens[:first], whole[edges[first] : start].decode(), whole[end : edges[after]].decode(), tokens[after:]
        )


@dataclass(frozen=True)
class Grammar:
    form: JsonForm
    source: str
    """The prompt's text, which copied fields are taken from."""
    frame: Frame
    vocabulary: LLTokenizer

    @cached_property
    def matcher(self) -> LLMatcher:
        matcher = LLMatcher(self.vocabulary, _Lark(self).text, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise SchemaError(f"The schema cannot be enforced on this prompt: {excerpt(matcher.get_error(), 200)}")
        return matcher

    def start(self) -> "_Parsing":
        return _Parsing(self)

    def text(self, tokens: Sequence[Token]) -> str:
        """An answer without its frame."""
        return self.vocabulary.decode_bytes([each.id for each in self._inside(tokens)]).decode(errors="replace").strip()

    def field_evidence(self, tokens: Sequence[Token]) -> dict[str, FieldEvidence]:
        """Each chosen token counts for the first field that is not complete where it starts."""
        tokens = self._inside(tokens)
        spelt = [self.vocabulary.decode_bytes([each.id]) for each in tokens]
        text = b"".join(spelt).decode(errors="replace")
        if not (values := fields_of(text)):
            return {}
        ends = {path: len(text[:end].encode()) for path, end in field_ends(text).items() if path in values}
        paths, starts = sorted(ends, key=ends.__getitem__), np.cumsum([0, *map(len, spelt)])[:-1]
        owners = np.searchsorted([ends[path] for path in paths], starts).clip(max=len(paths) - 1)
        sums = np.bincount(owners, [0 if each.is_forced else each.logprob or 0 for each in tokens], len(paths))
        return {path: FieldEvidence(is_null(values[path]), float(own)) for path, own in zip(paths, sums, strict=True)}

    def _inside(self, tokens: Sequence[Token]) -> Sequence[Token]:
        closing = self.frame.closing
        is_closed = [each.id for each in tokens[-len(closing) :]] == closing
        return tokens[len(self.frame.opening) : -len(closing) if is_closed else None]


class _Parsing:
    """If llguidance runs out of fuel, nothing is allowed any more, and the answer ends as one that is cut short."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._written = grammar, b""
        self._matcher: LLMatcher | None = grammar.matcher.deep_copy()
        self._forced = deque(grammar.frame.opening)
        self.allowed = self._next()

    def add(self, token: int) -> None:
        if self._forced:
            self._forced.popleft()
        elif self._matcher:
            self._consume(self._matcher, [token])
        self.allowed = self._next()

    @property
    def is_forced(self) -> bool:
        """A digit of the JSON never is. If the prompt has only a wrong number, the model's doubt must show."""
        if len(self.allowed) != 1:
            return False
        is_frame = not (self._matcher and self._written)
        return is_frame or not self._grammar.vocabulary.decode_bytes([self.allowed[0]]).strip().isdigit()

    def fork(self) -> Self:
        twin = copy(self)
        twin._matcher, twin._forced = self._matcher and self._matcher.deep_copy(), self._forced.copy()
        return twin

    def guess(self) -> Guess | None:
        """Null where a value starts. Inside a text that the prompt has, the prompt's next token or the text's end."""
        if len(self.allowed) == 1:
            return Guess(int(self.allowed[0]), 1)
        text, chance = b" null" if self._written.endswith(b":") else b"null", self._grammar.form.null_share
        if string := _OPEN_STRING.fullmatch(self._written):
            if not string[1] or not (found := self._grammar.source.encode().partition(string[1]))[1]:
                return None
            text, chance = found[2][:_LOOKAHEAD], _CHANCE_OF_A_COPY
            if not any(map(str.isalnum, text.decode(errors="ignore"))):
                text, chance = b'", "', _CHANCE_OF_AN_END
        token = self._grammar.vocabulary.tokenize_bytes(text)[0]
        return Guess(token, chance) if token in self.allowed else None

    def _consume(self, matcher: LLMatcher, tokens: list[int]) -> None:
        matcher.consume_tokens(tokens)
        self._written += self._grammar.vocabulary.decode_bytes(tokens)

    def _next(self) -> TokenIds:
        if (matcher := self._matcher) and not self._forced:
            if matcher.is_accepting():
                self._forced.extend(self._grammar.frame.closing)
                self._matcher = None
            elif forced := matcher.compute_ff_tokens():
                self._forced.extend(forced)
                self._consume(matcher, forced)
            else:
                allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
                return allowed[:0] if matcher.is_error() else allowed
        return np.array([self._forced[0]] if self._forced else [], np.int64)


class _Lark:
    """The grammar's text. llguidance compiles each part of the schema that has no copied field."""

    def __init__(self, grammar: Grammar) -> None:
        self._source, (self._comma, self._colon) = grammar.source, grammar.form.separators
        self._lines, self._spans = list[str](), dict[str, str]()
        value = self._value(grammar.form.schema) or self._compiled(grammar.form.schema)
        lead, trail = (_literal(each) if each else "" for each in (grammar.frame.lead, grammar.frame.trail))
        self.text = "\n".join([f"start: {lead} {value} {trail}", *self._lines])

    def _rule(self, body: str, prefix: str = "part") -> str:
        self._lines.append(f"{(name := f'{prefix}_{len(self._lines)}')}: {body}")
        return name

    def _compiled(self, schema: Schema) -> str:
        spacing = {"item_separator": self._comma, "key_separator": self._colon, "whitespace_flexible": False}
        return self._rule(f"%json {json.dumps(without_marks(schema) | {'x-guidance': spacing | {'lenient': True}})}")

    def _value(self, schema: Schema) -> str | None:
        """None if the prompt has nothing that it could hold."""
        if schema == without_marks(schema):
            return self._compiled(schema)
        options = [option for branch in branches(schema) if (option := self._branch(branch))]
        return self._rule(" | ".join(options)) if options else None

    def _branch(self, branch: Schema) -> str | None:
        if branch == without_marks(branch):
            return self._compiled(branch)
        if branch["type"] == "object":
            return self._object(branch)
        if branch["type"] == "array":
            return self._array(branch)
        return self._span(branch[COPIED]) if branch["type"] == "string" else self._number(branch["type"])

    def _object(self, branch: Schema) -> str:
        """Built from the last key back: the keys that may follow another one, and those that may come first."""
        later = first = ""
        for name, inner in reversed(branch["properties"].items()):
            is_required = name in branch["required"]
            if value := self._value(inner) or (is_required and self._empty(inner)):
                pair = f"{_literal(json.dumps(name, ensure_ascii=False) + self._colon)} {value}"
                first = self._rule(f"{pair} {later}" + ("" if is_required else f" | {first}"))
                later = self._rule(f"({_literal(self._comma)} {pair}){'' if is_required else '?'} {later}")
        return f'"{{" {first} "}}"'

    def _empty(self, schema: Schema) -> str:
        """For a required field that has nothing to copy. A number has no empty value, so the model chooses one."""
        return _literal('""') if branches(schema)[0]["type"] == "string" else self._compiled(schema)

    def _array(self, branch: Schema) -> str | None:
        fewest, most = branch.get("minItems", 0), branch.get("maxItems")
        if most == 0 or not (item := self._value(branch["items"])):
            return None if fewest else '"[]"'
        more = (
            "" if most == 1 else f"({_literal(self._comma)} {item}){{{max(fewest - 1, 0)},{most - 1 if most else ''}}}"
        )
        return f'"[" ({item} {more}){"" if fewest else "?"} "]"'

    def _span(self, unit: str) -> str | None:
        """A string that is a run of the prompt's pieces, without spaces at its ends."""
        if unit not in self._spans and self._source.strip():
            chunks = [json.dumps(piece, ensure_ascii=False)[1:-1] for piece in pieces(self._source, unit)]
            run = self._rule(f"%regex {json.dumps({'substring_chunks': chunks})}", "RUN")
            self._spans[unit] = self._rule(rf'"\"" ({run} & /{_TRIMMED}/) "\""', "SPAN")
        return self._spans.get(unit)

    def _number(self, kind: str) -> str | None:
        """A number in the prompt. Unless it must be an integer, it may have more zeros after its point."""
        spellings = []
        for number in sorted(numbers_in(self._source)):
            text, is_whole = f"{number.normalize():f}", number == number.to_integral()
            if kind == "number":
                spellings.append(_literal(text) + (r" /(\.0{1,6})?/" if is_whole else " /0{0,6}/"))
            elif is_whole:
                spellings.append(_literal(text))
        return self._rule(" | ".join(spellings), "NUMBER") if spellings else None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
