"""All that programs may rely on, as one line for each thing."""

import inspect
from typing import get_args

from pydantic import BaseModel
from typer.main import get_command

import tunegate
from tunegate.cli.main import app
from tunegate.config import reference
from tunegate.config.methods import METHODS
from tunegate.config.metrics import METRICS
from tunegate.config.problems import valid_keys
from tunegate.config.schema import Settings
from tunegate.data.summary import Summary
from tunegate.flows import deployed
from tunegate.inspection.assess import Assessment
from tunegate.inspection.probe import Probe
from tunegate.registry.pointer import Pointer
from tunegate.serving.app import EndpointApp
from tunegate.store.progress import Progress


def lines():
    return sorted({*_python(), *_commands(), *_settings(), *_documents(), *_deployments(), *_routes()})


def _python():
    for name in tunegate.__all__:
        thing = getattr(tunegate, name)
        yield f"python {name}"
        if inspect.isfunction(thing):
            for place, each in enumerate(inspect.signature(thing).parameters.values()):
                how = "by name" if each.kind == each.KEYWORD_ONLY else f"at {place}"
                yield f"python {name} takes {each.name} {how}" + f", or {each.default!r}" * (each.default != each.empty)
        elif issubclass(thing, Exception):
            yield f"python {name} exits with {thing.exit_code}"


def _commands():
    for name, command in get_command(app).commands.items():
        arguments = [each for each in command.params if not each.opts[0].startswith("-")]
        yield f"command {name}"
        yield from (f"command {name} {each.metavar} at {place}" for place, each in enumerate(arguments))
        yield from (f"command {name} {flag}" for each in command.params if each not in arguments for flag in each.opts)


def _settings():
    yield from (f"key {'.'.join(key)}" for key in valid_keys(Settings))
    yield from (f"method {name}" for name in METHODS)
    yield from (f"metric {name}" for name in METRICS)
    for section, described in reference.json_schema()["$defs"].items():
        for key, values in described["properties"].items():
            yield from (f"value {section.lower()}.{key}: {value}" for value in _choices(values))


def _choices(schema):
    if isinstance(schema, dict):
        yield from schema.get("enum", [])
        for inner in [schema.get("items"), *schema.get("anyOf", [])]:
            yield from _choices(inner)


def _documents():
    printed = {"run": tunegate.Outcome, "check": Summary, "evaluate": Assessment, "probe": Probe, "progress": Progress}
    for name, model in (printed | {"active_adapter.json": Pointer}).items():
        yield from (f"json {name} {key}" for key in _keys(model))


def _keys(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            if not field.exclude:
                yield from [name, *(f"{name}.{inner}" for inner in _keys(field.annotation))]
    for inner in get_args(annotation):
        yield from _keys(inner)


def _deployments():
    """A Prefect server keeps these module paths."""
    for flow in (deployed.finetune, deployed.promote, deployed.rollback, deployed.sweep):
        path = f"{flow.fn.__module__}.{flow.fn.__name__}"
        yield from [f"flow {path}", *(f"flow {path} {field}" for field in flow.parameters.properties)]


def _routes():
    for route in EndpointApp([], None).app().routes:
        yield from (f"route {verb} {route.path}" for verb in route.methods)
