"""Finds and words the mistakes in a pipeline's settings."""

from collections.abc import Callable, Container, Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from tunegate.config.data import FEEDBACK
from tunegate.config.document import Key
from tunegate.config.endpoint import Endpoint
from tunegate.config.schema import Pipeline, Settings
from tunegate.wording import did_you_mean

Problem = tuple[str, str]
"""A dotted key, and what is wrong with it."""


def explain(error: ValidationError, where: Callable[[Key], str]) -> str:
    """One line for each key that is wrong."""
    valid = set(valid_keys(Settings))
    problems: dict[Key, str] = {}
    errors = error.errors()
    # A key that seems to be missing is usually the one that is misspelt.
    for found in [found for found in errors if found["type"] == "extra_forbidden"] or errors:
        key: Key = tuple(part for part in found["loc"] if isinstance(part, str))
        if found["type"] == "extra_forbidden":
            problems[key] = f'unknown key "{_dotted(key)}".{_suggestion(key, valid)}'
            if found["input"] is None:  # as YAML reads the rest of {cron: 0 3 * * 1,4}
                problems[key] += " If it is the end of a value that has a comma, put 'quotes' around that."
            continue
        while key and key not in valid:  # pydantic appends the alternative of a union that it tried
            key = key[:-1]
        if found["type"] == "missing":
            problems[key] = f"{_dotted(key)} is required."
        else:
            wanted = _section_wanted(key) if found["type"] == "model_type" else found["msg"]
            wanted = wanted.removeprefix("Value error, ").replace("Input should", "should").split(", unable")[0]
            is_secret = key[:1] in (("notify",), ("endpoint",)) and "://" in str(found["input"])
            given = "" if is_secret or isinstance(found["input"], dict) else f" (found {str(found['input'])[:60]!r})"
            problems.setdefault(key, f"{_dotted(key)}: {wanted}{given}.")
    return "\n".join(f"{where(key)}: {problem}" for key, problem in problems.items())


def valid_keys(section: type[BaseModel], above: Key = ()) -> Iterator[Key]:
    for name, field in section.model_fields.items():
        yield (*above, name)
        for inner in sections_in(field.annotation):
            yield from valid_keys(inner, (*above, name))


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def _section_wanted(key: Key) -> str:
    first = next((other[-1] for other in valid_keys(Settings) if other[:-1] == key), "name")
    return f"expected keys below it, as in {{{first}: …}}"


def _suggestion(key: Key, valid: set[Key]) -> str:
    siblings = sorted(str(other[-1]) for other in valid if other[:-1] == key[:-1])
    if elsewhere := sorted(_dotted(other) for other in valid if other[-1] == key[-1]):
        return f' Did you mean "{elsewhere[0]}"?'
    return did_you_mean(str(key[-1]).lower(), siblings) or f" The keys here are: {', '.join(siblings)}."


def _dotted(key: Key) -> str:
    return ".".join(map(str, key))


def problems(pipeline: Pipeline, overridden: Container[Key]) -> Iterator[Problem]:
    method, traits, gate = pipeline.method, pipeline.traits, pipeline.gate
    for dotted in traits.foreign_keys:
        name, key = dotted.split(".")
        section = getattr(pipeline, name)
        if section and getattr(section, key) != type(section).model_fields[key].default:
            yield dotted, f"{dotted} has no effect on the method {method}"
    try:
        traits.require_metrics([gate.metric, *(check.metric for check in gate.checks)])
    except ValueError as error:
        yield "gate", f"gate: {error}"
    if "train.beta" in traits.keys and pipeline.train.beta is None:
        yield "train.beta", "train.beta should be a number"
    # A pipeline that replays may still be run once from the base.
    if pipeline.train.replay is not None and pipeline.start_from != "champion" and ("start_from",) not in overridden:
        yield "train.replay", "train.replay continues the champion, so it needs start_from: champion"
    if pipeline.data.token_type and not pipeline.data.vocab_size:
        yield "data.token_type", "data.token_type applies to files of token ids, which need data.vocab_size too"
    if pipeline.data.vocab_size and pipeline.publish and pipeline.publish.gguf:
        yield "publish.gguf", "publish.gguf: a GGUF file is checked on held-out text, and the data is token ids"
    yield from _feedback_problems(pipeline)
    if pipeline.train.fsdp and pipeline.model.quantization != "none":
        yield "train.fsdp", "train: fsdp cannot shard 4-bit weights, so it needs model.quantization: none"
    if (upstream := pipeline.upstream) and not traits.can_follow(upstream.traits):
        yield "start_from", f"start_from: the method {method} cannot continue a model of the method {upstream.method}"
    else:
        yield from _model_problems(pipeline)


def _feedback_problems(pipeline: Pipeline) -> Iterator[Problem]:
    data, checked = pipeline.data, [source for check in pipeline.gate.checks for source in check.data or []]
    for key, sources in (("data.validation_source", data.validation_source or []), ("gate.checks", checked)):
        if FEEDBACK in sources:
            yield key, f"{key}: corrections are mostly the champion's mistakes, so no model is judged on them"
    if pipeline.traits.is_full_model and (FEEDBACK in data.source or pipeline.endpoint != Endpoint()):
        key = "data.source" if FEEDBACK in data.source else "endpoint"
        yield key, f"{key}: the endpoint serves chat models, and the method {pipeline.method} makes none"
    elif data.source == [FEEDBACK] and not data.validation_source:
        yield "data.source", "data.source: no model is judged on corrections, so it needs other rows beside them"


def _model_problems(pipeline: Pipeline) -> Iterator[Problem]:
    model, is_full_model = pipeline.model, pipeline.traits.is_full_model
    if whole := pipeline.base_model_pipeline():
        for key in [*["id"] * bool(model.id), *["revision"] * bool(model.revision), *model.design]:
            yield f"model.{key}", f"model.{key} has no effect, since the model is the champion of {whole.name}"
    elif not model.id and not (is_full_model and model.design):
        yield "model", "model is required" + ". Name one, or build one as in model: {preset: tiny}" * is_full_model
    elif model.id and model.design and is_full_model:
        key = f"model.{model.design[0]}"
        yield key, f"{key} describes a model to build from scratch, and model.id names one that exists. Keep one"
    elif model.revision and not model.id:
        yield "model.revision", "model.revision applies to the model in model.id, and there is none"
