"""Gives a version's own answer in the form that a request demands: a part of its fields, its label wrapped, or a call.

The model is prompted and constrained as the gate has judged it, whatever the request's schema. So a schema that its
answers cannot fill is refused, and nothing is made up to fit it.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from tunegate.answers.base import Answers
from tunegate.answers.label_sets import LabelSets
from tunegate.answers.labels import Labels
from tunegate.answers.schemas import Schema, branches, described, fault_finder, takes_null, type_of
from tunegate.answers.spelling import dotted, json_object, parse_answer
from tunegate.serving.protocol import ApiError, Output, Parts, tool_call
from tunegate.wording import excerpt, first_few, quoted

Conversion = Callable[[str], Parts]
_Reading = Callable[[str], Any]


class _UnfillableError(Exception):
    pass


def fills_schemas(answers: Answers) -> bool:
    """False for free text, which is decoded under the request's schema instead."""
    return bool(answers.form or answers.labels)


def own_conversion(answers: Answers, output: Output, version: str) -> Conversion:
    readings, problems = dict[str | None, _Reading](), list[str]()
    for name, schema in output.schemas.items():
        try:
            readings[name] = _reading(answers, schema)
        except _UnfillableError as error:
            problems.append(f"{excerpt(name)}: {error}" if name else str(error))
    if len(readings) > 1:
        problem = f"its answer fits {first_few([excerpt(str(each)) for each in readings], 5)}. Name one in tool_choice"
        raise ApiError(400, f"{version} cannot choose a function: {problem}.", param="tool_choice")
    if not readings:
        problem = f"{version} cannot fill this schema: {'; '.join(problems[:3])}."
        raise ApiError(400, problem, "unfillable_schema", output.param)
    [(name, read)] = readings.items()
    return lambda text: _checked(output, name, read(text))


def conversion_by_label(answers: Answers, output: Output, version: str) -> Conversion:
    def convert(text: str) -> Parts:
        given = {text, *answers.members(text)}
        return own_conversion(answers.without(lambda label: label not in given), output, version)(text)

    return convert


def converted_correction(text: str, answers: Answers, output: Output, version: str, is_same_call: bool) -> Parts:
    """A person's answer may have a label that the version lacks.

    Where answers are free text, one that is no object fills a field only in the kind of call that it was given for.
    """
    if answers.form and json_object(text) is not None:
        return own_conversion(answers, output, version)(text)
    if answers.labels:
        own = LabelSets(answers=list(answers.members(text))) if answers.are_sets else Labels(answers=[text])
        return own_conversion(own, output, version)(text)
    if (value := json_object(text)) is None and is_same_call:
        return own_conversion(Labels(answers=[text]), output, version)(text)
    if value is None or len(output.schemas) > 1:
        raise ApiError(400, "The correction is no answer to this schema.", "unfillable_schema", output.param)
    return _checked(output, next(iter(output.schemas)), value)


def checked_conversion(output: Output) -> Conversion:
    """For an answer that was decoded under the request's own schema. A call has its name, and then its arguments."""

    def convert(text: str) -> Parts:
        name, value = json.loads(text).values() if output.is_call else (None, json.loads(text))
        return _checked(output, name, value)

    return convert


def _checked(output: Output, name: str | None, value: Any) -> Parts:
    """Bounds and patterns can only be held against each answer."""
    if fault := fault_finder(output.schemas[name])(value):
        raise ApiError(422, f"The model's answer does not fit the schema: {fault}.", "schema_violation", output.param)
    return Parts(calls=[tool_call(name, value)]) if name else Parts(json.dumps(value, ensure_ascii=False))


def _reading(answers: Answers, asked: Schema) -> _Reading:
    """The answer fills the schema itself, or else its only field."""
    fields = asked.get("properties", {})
    try:
        return _direct_reading(answers, asked, [])
    except _UnfillableError:
        is_open = asked.get("type") == "object" and not fields and asked["additionalProperties"] is not False
        if is_open and not answers.form:
            fields = {"labels" if answers.are_sets else "label": asked["additionalProperties"]}
        elif len(fields) > 1 and answers.labels and json_object(answers.labels[0]) is None:
            names = first_few([f'"{excerpt(name)}"' for name in fields], 10)
            raise _UnfillableError(f"it answers with a label, which fills one field, and not {names}") from None
        elif len(fields) != 1 or (answers.form and not _wraps(asked, answers.form.schema)):
            raise
    [(name, inner)] = fields.items()
    read = _direct_reading(answers, inner, [name])
    return lambda text: {name: read(text)}


def _wraps(asked: Schema, own: Schema) -> bool:
    """Whether its one key stands around all of the version's fields. Around fewer, it may mean something else."""
    [(name, inner)] = asked["properties"].items()
    return name not in _keys(own) and bool(_keys(own)) and _keys(own) <= _keys(inner)


def _keys(schema: Schema) -> set[str]:
    return {name for branch in branches(schema) for name in branch.get("properties", ())}


def _direct_reading(answers: Answers, asked: Schema, path: list[str]) -> _Reading:
    if form := answers.form:
        if asked.get("additionalProperties") is False and not asked["properties"]:
            raise _UnfillableError("it has no field to fill")
        for problem in _misfits(form.schema, asked, path):
            raise _UnfillableError(problem)
        return lambda text: _projected(json.loads(text), asked)
    if not answers.are_sets:
        values = _label_values(answers.labels, asked, path)
        return lambda text: values.get(text, text)
    lists = [branch for branch in branches(asked) if branch.get("type", "array") == "array"]
    if not lists:
        raise _UnfillableError(f"{_named(path)} should be {described(asked)}, and it answers with a list of labels")
    values = _label_values(answers.labels, lists[0].get("items") or {}, path)
    return lambda text: [values.get(label, label) for label in answers.members(text)]


def _label_values(labels: list[str], asked: Schema, path: list[str]) -> dict[str, Any]:
    """Each label as text, or as the number, truth value or object that it spells, whichever the schema takes."""
    fault_of, found = fault_finder(asked), {}
    for label in labels:
        options = [label]
        with suppress(ValueError):
            options.append(_projected(parse_answer(label.lower() if label in ("True", "False") else label), asked))
        if not (fitting := [each for each in options if not fault_of(each)]):
            raise _UnfillableError(
                f"{_named(path)} should be {described(asked)}, and one of its labels is {quoted(label)}"
            )
        found[label] = fitting[0]
    return found


def _misfits(own: Schema, asked: Schema, path: list[str], *, may_leave_out: bool = False) -> Iterator[str]:
    """What the version may write, and the request does not take."""
    for branch in branches(own):
        name = branch.get("type")
        wider = (name, None, "number" if name == "integer" else name)
        options = [each for each in branches(asked) if each.get("type") in wider]
        if name is None or {} in options or (name == "null" and may_leave_out):
            continue
        if not options:
            yield f"{_named(path)} should be {described(asked)}, and in its answers it is {described(own)}"
        elif "enum" in branch:
            strays = filter(fault_finder(asked), branch["enum"])
            yield from (f"{_named(path)} does not take its value {quoted(str(each))}" for each in strays)
        elif name in ("object", "array"):
            yield from min((list(_inner_misfits(branch, each, path)) for each in options), key=len)


def _inner_misfits(own: Schema, asked: Schema, path: list[str]) -> Iterator[str]:
    if own["type"] == "array":
        yield from _misfits(own.get("items") or {}, asked.get("items") or {}, path)
        return
    for name, inner in asked["properties"].items():
        is_optional = name not in asked["required"]
        if name in own["properties"]:
            yield from _misfits(own["properties"][name], inner, [*path, name], may_leave_out=is_optional)
            if not (name in own["required"] or is_optional or takes_null(inner)):
                yield f"{_named([*path, name])} is required, and some of its answers have none"
        elif own["additionalProperties"] is False:
            known = first_few([excerpt(each) for each in own["properties"]], 20)
            yield f'it has no field "{excerpt(dotted([*path, name]))}". Its fields are {known}'
    if others := asked["additionalProperties"]:
        for name in (each for each in own["properties"] if each not in asked["properties"]):
            yield from _misfits(own["properties"][name], others, [*path, name])


def _projected(value: Any, asked: Schema) -> Any:
    """The value with only the keys that are asked for. Null and an absent key stand in for each other."""
    options = [branch for branch in branches(asked) if branch.get("type") == type_of(value)]
    if isinstance(value, list) and options:
        return [_projected(item, options[0].get("items") or {}) for item in value]
    if not (isinstance(value, dict) and options):
        return value
    shaped = [_projected_object(value, each) for each in options]
    return shaped[0] if len(shaped) == 1 else max(shaped, key=lambda own: (not fault_finder(asked)(own), len(own)))


def _projected_object(value: dict[str, Any], asked: Schema) -> dict[str, Any]:
    fields, found = asked["properties"], {}
    for name, inner in fields.items():
        if value.get(name) is not None:
            found[name] = _projected(value[name], inner)
        elif name in asked["required"] or (name in value and takes_null(inner)):
            found[name] = None
    others = {name: own for name, own in value.items() if name not in fields}
    return found | (others if asked["additionalProperties"] is not False else {})


def _named(path: list[str]) -> str:
    return f'the field "{excerpt(dotted(path))}"' if path else "the answer"
