"""A form with a field for each of a schema's, in which a person corrects a JSON answer without writing JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tunegate.answers.base import Input
from tunegate.answers.schemas import Schema, branches, described, takes_null, type_of
from tunegate.answers.spelling import dotted, parse_answer
from tunegate.errors import InputError


def inputs_of(schema: Schema, value: Any, above: tuple[str, ...] = ()) -> Iterator[Input]:
    for name, inner in _fields(schema).items():
        path, own = (*above, name), value.get(name) if isinstance(value, dict) else None
        if _fields(inner):
            yield from inputs_of(inner, own, path)
        elif _is_list_of_texts(inner):
            yield Input(
                _name(path),
                f"{dotted(path)}, one on each line",
                "\n".join(map(_shown, own if isinstance(own, list) else ())),
                "long",
            )
        else:
            options = [
                _shown(each) for branch in branches(inner) for each in branch.get("enum", ()) if each is not None
            ]
            options += ["true", "false"] if "boolean" in _types(inner) else []
            is_long = "\n" in _shown(own) or bool(_types(inner) & {"array", "object"})
            yield Input(_name(path), dotted(path), _shown(own), "long" if is_long else "line", options)


def value_of(
    schema: Schema, form: Mapping[str, Sequence[str]], given: Any, above: tuple[str, ...] = ()
) -> dict[str, Any]:
    """A field that reads as in the `given` answer keeps its value. An empty one is null, or else absent."""
    found, required = {}, {name for branch in branches(schema) for name in branch.get("required", ())}
    before = given if isinstance(given, dict) else {}
    for name, inner in _fields(schema).items():
        path, shown = (*above, name), list(inputs_of({"properties": {name: inner}}, before, above))
        if any(each.name not in form for each in shown):
            raise InputError("The answers' fields have changed since this page was opened. Reload it.")
        typed = ["".join(form[each.name]).strip() for each in shown]
        if name in before and typed == [str(each.value).strip() for each in shown]:
            found[name] = before[name]
            continue
        if not _fields(inner):
            own = _read(typed[0], inner, path, is_required=name in required)
        elif any(typed) or (name in required and not takes_null(inner)):
            own = value_of(inner, form, before.get(name), path)
        else:
            own = None
        if own is not None or name in required:
            found[name] = own
    return found


def _read(text: str, schema: Schema, path: tuple[str, ...], *, is_required: bool) -> Any:
    types = _types(schema)
    if not text:
        is_needed = is_required and not takes_null(schema)
        return [] if is_needed and "array" in types else "" if is_needed and "string" in types else None
    if _is_list_of_texts(schema):
        return [line.strip() for line in text.split("\n") if line.strip()]
    if types - {"null"} != {"string"}:
        with suppress(ValueError):
            value = parse_answer(text)
            if "string" not in types or type_of(value) in types:
                return value
    if types <= {"null", None} or "string" in types:
        return text
    raise InputError(f"{dotted(path)} should be {described(schema)}.")


def _fields(schema: Schema) -> dict[str, Schema]:
    return {name: inner for branch in branches(schema) for name, inner in branch.get("properties", {}).items()}


def _types(schema: Schema) -> set[str | None]:
    return {branch.get("type") for branch in branches(schema)}


def _is_list_of_texts(schema: Schema) -> bool:
    lists = [branch for branch in branches(schema) if branch.get("type") != "null"]
    return bool(lists) and all(
        each.get("type") == "array" and _types(each.get("items") or {}) == {"string"} for each in lists
    )


def _name(path: tuple[str, ...]) -> str:
    return json.dumps(path)


def _shown(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
