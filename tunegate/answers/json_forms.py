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


def value_of(schema: Schema, form: Mapping[str, Sequence[str]], above: tuple[str, ...] = ()) -> dict[str, Any]:
    """An empty field is null, or absent if the schema allows only that."""
    found, required = {}, {name for branch in branches(schema) for name in branch.get("required", ())}
    for name, inner in _fields(schema).items():
        path = (*above, name)
        if _fields(inner):
            is_filled = any("".join(form.get(each.name, ())).strip() for each in inputs_of(inner, None, path))
            own = value_of(inner, form, path) if is_filled or (name in required and not takes_null(inner)) else None
        elif _name(path) not in form:
            raise InputError("The answers' fields have changed since this page was opened. Reload it.")
        else:
            own = _read(
                "".join(form[_name(path)]).replace("\r\n", "\n").strip(), inner, path, is_required=name in required
            )
        if own is not None or name in required:
            found[name] = own
    return found


def _read(text: str, schema: Schema, path: tuple[str, ...], *, is_required: bool) -> Any:
    types = _types(schema)
    if not text:
        return (
            None
            if takes_null(schema) or not is_required
            else []
            if "array" in types
            else ""
            if "string" in types
            else None
        )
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
