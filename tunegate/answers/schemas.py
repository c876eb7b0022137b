"""JSON Schema, in the one form that tunegate works on, and what is wrong with a value under it.

In that form a schema has no references and no annotations. It is a branch, or an `anyOf` of branches. A branch has a
single `type` and that type's constraints, or is empty and takes anything. An object with `properties` takes no others,
unless it says so.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from pydantic_core import SchemaError as PatternError
from pydantic_core import SchemaValidator, core_schema

from tunegate.answers.spelling import dotted
from tunegate.errors import InputError, brief
from tunegate.wording import excerpt, first_few, quoted

Schema = dict[str, Any]
COPIED = "x-copied"
"""Marks a branch whose values are all in the prompt: as whole "words", as any "characters", or as "numbers"."""
MOST_CHARACTERS, DEEPEST = 64_000, 10
_CHARACTERS_A_NODE = 32  # the least that one counts as, since references multiply the nodes
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_CONSTRAINTS = {
    "null": (),
    "boolean": (),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("minItems", "maxItems", "uniqueItems"),
    "object": ("minProperties", "maxProperties"),
}
_UNSUPPORTED = (
    *("not", "if", "allOf", "contains", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef"),
)
_NEVER: Schema = {"not": {}}  # zod's way of writing that a field may be absent
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]{1,9})?)?(Z|[+-][01][0-9]:[0-5][0-9])?"
_PATTERNS = {"time": f"^{_TIME}$", "date-time": f"^[0-9]{{4}}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])[T ]{_TIME}$"}
"""These formats demand a time zone, which pydantic does not, and a message seldom has one."""
_CHECKED_FORMATS = ("date", "email", "uuid", "ipv4", "ipv6")
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


class SchemaError(InputError):
    """Its text goes on from "The schema"."""


class JsonForm(NamedTuple):
    """What JSON answers are constrained to."""

    schema: Schema
    separators: tuple[str, str] = (", ", ": ")
    null_share: float = 0.0
    """Of the values that may be null. It only guides drafts, and changes no answer."""


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def has_type(value: Any, name: str | None) -> bool:
    """An integer is a number too."""
    return type_of(value) == name or (type_of(value), name) == ("integer", "number")


def branches(schema: Schema) -> list[Schema]:
    found: list[Schema] = schema.get("anyOf", [schema])
    return found


def either(options: Sequence[Schema]) -> Schema:
    if {} in options:
        return {}
    return options[0] if len(options) == 1 else {"anyOf": list(options)}


def takes_null(schema: Schema) -> bool:
    return any(branch.get("type", "null") == "null" for branch in branches(schema))


def mapped(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """The schema with `change` applied to each branch, the innermost first."""

    def changed(branch: Schema) -> Schema:
        inner = {key: mapped(own, change) for key in ("items", "additionalProperties") if (own := branch.get(key))}
        if "properties" in branch:
            inner["properties"] = {name: mapped(own, change) for name, own in branch["properties"].items()}
        return change(branch | inner)

    return either([each for branch in branches(schema) for each in branches(changed(branch))])


def without_marks(schema: Schema) -> Schema:
    return mapped(schema, lambda branch: {key: own for key, own in branch.items() if key != COPIED})


def schema_fields(schema: Schema, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Schema]]:
    """Each key's path with its schema, outer ones first. A list is one field."""
    for branch in branches(schema):
        for name, inner in branch.get("properties", {}).items():
            yield (*above, name), inner
            yield from schema_fields(inner, (*above, name))


def described(schema: Schema, *, with_fields: bool = False) -> str:
    """Its types and values, in words."""

    def of_branch(branch: Schema) -> str:
        if "enum" in branch:
            values = [excerpt(json.dumps(each, ensure_ascii=False), 40) for each in branch["enum"]]
            return f"one of {first_few(values, 12)}"
        if branch.get("items"):
            return f"list of ({described(branch['items'], with_fields=True)})"
        if with_fields and branch.get("properties"):
            fields = [
                f"{excerpt(name, 40)}: {described(own, with_fields=True)}" for name, own in branch["properties"].items()
            ]
            return "; ".join(fields[:12]) + ("; …" if fields[12:] else "")
        return str(branch.get("type", "anything")) + (" copied from the prompt" if COPIED in branch else "")

    return " or ".join(map(of_branch, branches(schema)))


def read_schema(path: Path) -> Schema:
    """The schema in the file that `data.schema` names."""
    try:
        schema = normal_form(json.loads(path.read_bytes()))
    except OSError as error:
        raise InputError(f"data.schema: cannot read {path}: {error.strerror}.") from None
    except SchemaError as error:
        raise InputError(f"data.schema: {path} {error}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"data.schema: {path} is not JSON: {brief(error)}") from None
    if any(branch.get("type") != "object" for branch in branches(schema)):
        raise InputError(f'data.schema: {path} must describe an object, with "type": "object" at its top.')
    return schema


def normal_form(given: Any) -> Schema:
    """Raises SchemaError for one that is too large, too deep or malformed, or has a keyword that cannot be enforced."""
    from llguidance import LLMatcher

    try:
        schema = _Normaliser(given).schema(given, 0)
    except RecursionError:
        raise SchemaError("refers to itself, which is not supported") from None
    except (TypeError, AttributeError, LookupError, ValueError):
        raise SchemaError("is no valid JSON Schema, or has a $ref to something outside it") from None
    if problem := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema, {"lenient": True})):
        raise SchemaError(f"cannot be enforced: {excerpt(problem, 200)}")
    return schema


class _Normaliser:
    def __init__(self, root: Any) -> None:
        self._root, self._characters = root, 0

    def schema(self, node: Any, depth: int) -> Schema:
        if depth > DEEPEST:
            raise SchemaError(f"is nested more than {DEEPEST} levels deep, which is the limit, or refers to itself")
        return either(list(self._branches(node, depth)))

    def _branches(self, node: Any, depth: int) -> Iterator[Schema]:
        node = {} if node is True else dict(node.items())
        self._count(_CHARACTERS_A_NODE + len(node))
        if node.pop("nullable", False):
            yield {"type": "null"}
        if "$ref" in node:
            options = [self._target(node.pop("$ref"))]
        elif len(node.get("allOf", ())) == 1:
            options = node.pop("allOf")
        else:
            options = node.pop("anyOf", None) or node.pop("oneOf", [])
        for option in (each for each in options if each != _NEVER):
            if "properties" in node and "properties" in option:
                raise SchemaError("has properties both beside and inside anyOf, allOf or $ref. List them in one place")
            yield from self._branches(node | option, depth)
        if not options:
            yield from self._typed(node, depth)

    def _typed(self, node: Schema, depth: int) -> Iterator[Schema]:
        unsupported = [keyword for keyword in _UNSUPPORTED if keyword in node]
        if node.get("propertyNames", {"type": "string"}) != {"type": "string"}:
            unsupported.append("propertyNames")
        if unsupported:
            raise SchemaError(f'has the keyword "{unsupported[0]}", which is not supported')
        values = [node["const"]] if "const" in node else node.get("enum")
        implied = [name for key, name in (("properties", "object"), ("items", "array")) if key in node]
        types = node.get("type") or list(dict.fromkeys(map(type_of, values or ()))) or implied
        if not types:
            yield {}
        for name in [types] if isinstance(types, str) else types:
            branch = {"type": name} | {key: node[key] for key in _CONSTRAINTS[name] if key in node}
            if branch.get("format") in _PATTERNS:
                branch.setdefault("pattern", _PATTERNS[branch.pop("format")])
            elif "format" in branch and _LOOKAROUND.search(branch.get("pattern", "")):  # as zod has for an address
                del branch["pattern"]
            if values is not None:
                own = [each for each in values if has_type(each, name)]
                if not own:
                    continue
                branch |= {} if name == "null" else {"enum": own}
            self._count(len(json.dumps(branch)))
            yield branch | self._inside(name, node, depth + 1)

    def _inside(self, name: str, node: Schema, depth: int) -> Schema:
        if name == "array":
            first = [self.schema(each, depth) for each in node.get("prefixItems", ())]
            rest = node.get("items", True)
            return ({"prefixItems": first} if first else {}) | {"items": rest and self.schema(rest, depth)}
        if name != "object":
            return {}
        required = node.get("required", [])
        named = node.get("properties", {})
        named = named | {key: True for key in required if key not in named}
        self._count(sum(map(len, named)))
        others = node.get("additionalProperties", not (named or "properties" in node))
        return {
            "properties": {key: self.schema(inner, depth) for key, inner in named.items()},
            "required": required,
            "additionalProperties": others is not False and self.schema(others, depth),
        }

    def _target(self, reference: str) -> Any:
        start, *steps = reference.split("/")
        node = {"#": self._root}[start]
        for step in steps:
            node = node[int(step) if isinstance(node, list) else unquote(step).replace("~1", "/").replace("~0", "~")]
        return node

    def _count(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MOST_CHARACTERS:
            raise SchemaError(f"is larger than {MOST_CHARACTERS:,} characters, which is the limit")


def fault_finder(schema: Schema) -> Callable[[Any], str | None]:
    """A function that says what is wrong with a value, if anything is. It names the field."""
    from jsonschema import FormatChecker
    from jsonschema.exceptions import best_match

    validator = _validator_class()(schema, format_checker=FormatChecker(_CHECKED_FORMATS))

    def fault(value: Any) -> str | None:
        return _explained(error) if (error := best_match(validator.iter_errors(value))) else None

    return fault


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def pattern(validator: Any, wanted: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
        if isinstance(value, str) and not _matcher(wanted).isinstance_python(value):
            yield ValidationError("does not match")

    def multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> Iterator[ValidationError]:
        """In decimals, since 19.99 is no multiple of 0.01 as a float."""
        times = Decimal(repr(value)) / Decimal(repr(step)) if has_type(value, "number") else Decimal()
        if times != times.to_integral():
            yield ValidationError("is no multiple")

    return validators.extend(Draft202012Validator, {"pattern": pattern, "multipleOf": multiple_of})


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> SchemaValidator:
    """Matches in linear time, which Python's own expressions do not."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    except PatternError:
        raise InputError(f"The schema's pattern {excerpt(pattern)} is not supported.") from None


def _explained(error: Any) -> str:
    path = [step for step in error.absolute_path if isinstance(step, str)]
    if error.validator == "required":
        missing = next(name for name in error.validator_value if name not in error.instance)
        return f"the key {quoted(dotted([*path, missing]))} is missing"
    if error.validator == "additionalProperties":
        stray = next(name for name in error.instance if name not in error.schema["properties"])
        return f"the schema has no key {quoted(dotted([*path, stray]))}"
    subject = f"the field {quoted(dotted(path))}" if path else "the answer"
    value = quoted(json.dumps(error.instance, ensure_ascii=False), 60)
    if error.validator in ("type", "enum", "anyOf"):
        return f"{subject} is {value}, and should be {described(error.schema)}"
    return f"{subject} is {value}, which breaks {error.validator}: {excerpt(json.dumps(error.validator_value), 60)}"
