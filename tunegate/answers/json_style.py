"""Writes a JSON object in one way: its keys in the schema's order, and the spacing that a version is trained on."""

import heapq
import json
from collections.abc import Sequence
from itertools import product
from typing import Any, Self

from pydantic import BaseModel

from tunegate.answers.schemas import Schema, branches, either
from tunegate.errors import InputError
from tunegate.records import key

_DEEPEST = 64


class _Number(str):
    """As it is written, so that 12.50 keeps its zero."""


class Style(BaseModel):
    """How objects are written. Only a version of an earlier release has been trained on indents or escapes."""

    is_compact: bool = False
    indent: int | None = None
    is_ascii: bool = False

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        options = product((False, True), (None, 2, 4), (False, True))
        styles = [cls(is_compact=compact, indent=indent, is_ascii=escapes) for compact, indent, escapes in options]
        some = heapq.nsmallest(200, texts, key=key)
        return max(styles, key=lambda style: sum(style.written(text, {}) == text.strip() for text in some))

    @property
    def separators(self) -> tuple[str, str]:
        return (",", ":") if self.is_compact else (", ", ": ")

    def written(self, text: str, schema: Schema) -> str:
        """A valid object in this style, with its keys in the schema's order."""
        line = self._written(json.loads(text, parse_float=_Number, parse_int=_Number), schema, 0)
        if self.indent:
            line = json.dumps(json.loads(line), indent=self.indent, ensure_ascii=self.is_ascii)
        return line.encode(errors="backslashreplace").decode()  # half of a surrogate pair stays an escape

    def _written(self, value: Any, schema: Schema, depth: int) -> str:
        comma, colon = self.separators
        if isinstance(value, dict) and depth < _DEEPEST:
            shapes = (branch.get("properties", {}) for branch in branches(schema))
            known = max(shapes, key=lambda own: len(own.keys() & value.keys()))
            names = [name for name in known | value if name in value]
            pairs = ((self._written(n, {}, 0), self._written(value[n], known.get(n, {}), depth + 1)) for n in names)
            return "{" + comma.join(map(colon.join, pairs)) + "}"
        if isinstance(value, list) and depth < _DEEPEST:
            items = either([branch["items"] for branch in branches(schema) if branch.get("items")] or [{}])
            return "[" + comma.join(self._written(item, items, depth + 1) for item in value) + "]"
        if isinstance(value, dict | list):
            raise InputError(f"A JSON answer is nested more than {_DEEPEST} levels deep, which is the limit.")
        return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=self.is_ascii)
