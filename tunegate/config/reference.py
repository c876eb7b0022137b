"""The table of keys and the JSON Schema, both made from the models. Run as a module, it rewrites them in docs/."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import to_jsonable_python

from tunegate.config.data import kinds_to_redact
from tunegate.config.methods import METHODS
from tunegate.config.problems import sections_in
from tunegate.config.publishing import hub_of
from tunegate.config.schema import Settings
from tunegate.config.training import AnyTrain
from tunegate.config.values import listed, seconds, switch
from tunegate.wording import flattened

_TABLE = re.compile(r"(?<=<!-- keys -->\n).*(?=<!-- end of keys -->)", re.DOTALL)
_LIMITS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_TEXT, _SWITCH, _NULL = ({"type": kind} for kind in ("string", "boolean", "null"))


def json_schema() -> dict[str, Any]:
    """No key of a pipeline is required, since `defaults` may have it."""
    settings = Settings.model_json_schema(schema_generator=_WithShortForms)
    parts, keys = settings.pop("$defs"), settings["properties"]
    del settings["required"], parts["Data"]["required"]
    keys["method"]["enum"], keys["model"] = list(METHODS), {"anyOf": [_TEXT, {"$ref": "#/$defs/Model"}]}
    keys["train"] = {"$ref": "#/$defs/Train"}  # one section with every method's keys, since `defaults` has no method
    own = [parts.pop(kind.__name__) for kind in get_args(AnyTrain)]
    merged = {key: value for each in reversed(own) for key, value in each["properties"].items()}
    parts["Train"] = {"type": "object", "title": "Train", "properties": merged, "additionalProperties": False}
    pipeline = {"$ref": "#/$defs/Settings"}
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        "title": "tunegate's pipelines.yaml",
        "type": "object",
        "properties": {"defaults": pipeline, "pipelines": {"type": "object", "additionalProperties": pipeline}},
        "additionalProperties": False,
        "$defs": parts | {"Settings": settings},
    }


class _WithShortForms(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        full, function = super().function_before_schema(schema), schema["function"]["function"]
        short: dict[Any, list[Any]]
        short = {listed: [full.get("items"), _NULL], switch: [_SWITCH], hub_of: [_TEXT, _SWITCH], seconds: [_TEXT]}
        short[kinds_to_redact] = [*short[listed], _SWITCH]
        return {"anyOf": [full, *short[function]]} if function in short else full

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Rename the limits that pydantic lists under its own names, which no editor knows."""
        return {_LIMITS.get(key, key): value for key, value in super().generate_inner(schema).items()}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def key_table() -> str:
    by_key = dict[str, list[str]]()
    for cells in _rows(Settings, "", set()):
        by_key.setdefault(cells[0], cells)
    rows = (f"| {' | '.join(cells)} |\n" for cells in by_key.values())
    return "| Key | Default | Methods | Meaning |\n|---|---|---|---|\n" + "".join(rows)


def _rows(section: type[BaseModel], above: str, shown: set[type[BaseModel]]) -> Iterator[list[str]]:
    """A section that can stand in several places is listed in the first."""
    for name, field in section.model_fields.items():
        key = above + name
        own = [method for method, traits in METHODS.items() if traits.takes(*key.split(".")[:2])]
        if field.description:
            yield [f"`{key}`", _default(key, field), ", ".join(own) if own != list(METHODS) else "", field.description]
        for inner in sections_in(field.annotation):
            if inner not in shown:
                shown.add(inner)
                yield from _rows(inner, f"{key}.", shown)


def _default(key: str, field: FieldInfo) -> str:
    usual = None if field.is_required() else to_jsonable_python(field.default)
    text = (
        ""
        if usual in (None, [], {})
        else "on"
        if isinstance(usual, dict)
        else f"`{dict(flattened({key: usual}))[key]}`"
    )
    least = {"model": {"preset": "tiny"}, "data": {"source": "any"}}
    own_defaults = []
    for method, traits in METHODS.items():
        own = dict(flattened(traits.defaults(Settings.model_validate(least | {"method": method}))))
        declared = traits.train.model_fields.get(key.removeprefix("train."))  # a method may have its own default
        if key == "train.beta" and declared:
            text, own[key] = "", declared.default
        elif key.startswith("train.") and declared and declared.default != field.default:
            own[key] = "false" if declared.default is None else declared.default
        if key in own:
            own_defaults.append(f"{method}: `{own[key]}`")
        elif key.count(".") == 1 and any(each.startswith(f"{key}.") for each in own):
            own_defaults.append(f"{method}: on")
    return "; ".join(filter(None, [text, *own_defaults]))


def current(docs: Path) -> dict[Path, str]:
    page = docs / "configuration.md"
    return {
        page: _TABLE.sub(lambda _: key_table(), page.read_text(encoding="utf-8")),
        docs / "pipelines.schema.json": json.dumps(json_schema(), indent=2, ensure_ascii=False) + "\n",
    }


if __name__ == "__main__":
    for path, content in current(Path("docs")).items():
        path.write_text(content, encoding="utf-8")
