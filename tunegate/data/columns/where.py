"""`data.where`: a JMESPath condition on a row.

A CSV file has only text, so values are compared by what they spell. `4` equals "4.0", `true` equals "TRUE" and "yes",
and case and surrounding spaces do not count. One condition then selects the same rows in every format.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.visitor import TreeInterpreter

from tunegate.answers.spelling import label_key
from tunegate.data.accounting import RowError, malformed
from tunegate.data.columns.paths import Cells, find, opened
from tunegate.data.shapes.dialects import plain
from tunegate.data.shapes.values import as_switch
from tunegate.errors import InputError

SYNTAX = "Text stands in single quotes, and a number or true in backticks: status == 'approved' && rating >= `4`"
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d{0,14})([.,]\d+)?")  # 007 and a long id are text
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_READS_ITS_LEFT_SIDE = ("subexpression", "index_expression", "pipe", "flatten")


class Where:
    def __init__(self, expression: str) -> None:
        try:
            self._tree = jmespath.compile(expression).parsed
        except (JMESPathError, RecursionError):
            raise InputError(f"data.where is not valid JMESPath.\n{SYNTAX}") from None
        self.names = list(dict.fromkeys(_columns(self._tree)))
        """The columns that it reads, as it spells them."""
        self._keys = set(map(plain, _keys(self._tree)))
        self._interpreter = _LooseInterpreter()

    def columns(self, names: Collection[str]) -> dict[str, str]:
        """The column among these for each of its names that has one."""
        return {own: found for own in self.names if (found := find(own, names)) is not None}

    def mentions(self, keys: Iterable[str]) -> bool:
        """Whether it names each of these keys, as of a column and of a key inside it."""
        return self._keys.issuperset(map(plain, keys))

    def holds(self, cells: Cells, columns: dict[str, str]) -> bool:
        try:
            row = {own: _value(cells[name]) for own, name in columns.items()}
            return not self._interpreter._is_false(self._interpreter.visit(self._tree, row))
        except (JMESPathError, TypeError) as error:
            raise malformed(f"data.where fails on it: {str(error).partition(',')[0]}") from None


class _LooseInterpreter(TreeInterpreter):  # type: ignore[misc]
    def visit_comparator(self, node: dict[str, Any], value: Any) -> bool | None:
        left, right = (self.visit(child, value) for child in node["children"])
        if node["value"] in ("eq", "ne"):
            return _are_equal(left, right) is bool(node["value"] == "eq")
        left, right = _spelt(left), _spelt(right)
        is_ordered = type(left) is type(right) and isinstance(left, float | str)
        return bool(self.COMPARATOR_FUNC[node["value"]](left, right)) if is_ordered else None

    def visit_function_expression(self, node: dict[str, Any], value: Any) -> Any:
        if node["value"] == "contains" and len(node["children"]) == 2:
            whole, part = (self.visit(child, value) for child in node["children"])
            if isinstance(whole, list):
                return any(_are_equal(each, part) for each in whole)
            return whole is not None and str(part).casefold() in str(whole).casefold()
        return super().visit_function_expression(node, value)

    def visit_not_expression(self, node: dict[str, Any], value: Any) -> bool:
        return self._is_false(self.visit(node["children"][0], value))

    def _is_false(self, value: Any) -> bool:
        return not _spelt(value)


def _value(cell: Any) -> Any:
    try:
        return opened(cell)
    except RowError:
        if isinstance(cell, RowError):
            raise
        return cell  # text that only starts with a bracket


def _are_equal(left: Any, right: Any) -> bool:
    """Two texts are equal as labels are, so version 1.1 is not 1.10."""
    are_texts = all(isinstance(each, str) and _spelt(each) and as_switch(each) is None for each in (left, right))
    return label_key(left) == label_key(right) if are_texts else bool(_spelt(left) == _spelt(right))


def _spelt(value: Any) -> Any:
    """A value as it is compared: a flag or a number is a float, and a blank cell is null."""
    if (flag := as_switch(value)) is not None:
        return float(flag)
    if value is None or isinstance(value, list | dict):
        return value
    text = str(value).strip().casefold()
    if _GROUPED.fullmatch(text):
        return float(text.replace(",", ""))
    if _NUMBER.fullmatch(text):
        return float(text.replace(",", "."))
    return None if text in ("", "nan", "null", "n/a") else text


def _keys(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        yield from [node["value"]] if node["type"] == "field" else chain.from_iterable(map(_keys, node["children"]))


def _columns(node: Any) -> Iterator[str]:
    """The names that an expression looks up in the row itself."""
    if not isinstance(node, dict) or node["type"] == "expref":
        return
    if node["type"] == "field":
        yield node["value"]
    is_chained = node["type"] in _READS_ITS_LEFT_SIDE or node["type"].endswith("projection")
    for child in node["children"][: 1 if is_chained else None]:
        yield from _columns(child)
