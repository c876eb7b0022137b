"""Finds and words the mistakes in a pipeline's settings."""

from collections.abc import Callable, Container, Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from tunegate.config.data import FEEDBACK, TRAFFIC, FeedbackSource, TrafficSource
from tunegate.config.document import Key
from tunegate.config.endpoint import Endpoint, Vllm
from tunegate.config.metrics import JUDGE, LIKELIHOODS
from tunegate.config.schema import FULL_MODEL_KEYS, Pipeline, Settings
from tunegate.config.training import GrpoTrain, Lora, Train
from tunegate.wording import did_you_mean

Problem = tuple[str, str]
"""A dotted key, and what is wrong with it."""


def explain(error: ValidationError, where: Callable[[Key], str], method: str) -> str:
    """One line for each key that is wrong."""
    valid = set(valid_keys(Settings))
    problems: dict[Key, str] = {}
    errors = error.errors()
    # A key that seems to be missing is usually the one that is misspelt.
    for found in [found for found in errors if found["type"] == "extra_forbidden"] or errors:
        key: Key = tuple(part for part in found["loc"] if isinstance(part, str))
        if found["type"] == "extra_forbidden" and key in valid and key[0] == "train":
            problems[key] = f"{_dotted(key)} has no effect on the method {method}."
            continue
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
            has_servers = key[:1] in (("notify",), ("endpoint",)) or key[1:2] in (("teacher",), ("judge",))
            is_secret = key[-1:] == ("key_env",) or (has_servers and "://" in str(found["input"]))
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
    for dotted in _changed(pipeline, traits.foreign_keys):
        yield dotted, f"{dotted} has no effect on the method {method}"
    try:
        traits.require_metrics(gate.all_metrics())
    except ValueError as error:
        yield "gate", f"gate: {error}"
    # A pipeline that replays may still be run once from the base.
    if (
        pipeline.train.replay_ratio is not None
        and pipeline.start_from != "champion"
        and ("start_from",) not in overridden
    ):
        yield "train.replay", "train.replay continues the champion, so it needs start_from: champion"
    if pipeline.data.token_type and not pipeline.data.vocab_size:
        yield "data.token_type", "data.token_type applies to files of token ids, which need data.vocab_size too"
    if pipeline.data.vocab_size and pipeline.publish and pipeline.publish.gguf:
        yield "publish.gguf", "publish.gguf: a GGUF file is checked on held-out text, and the data is token ids"
    if traits.is_classifier and pipeline.data.answers in ("json", "text"):
        yield "data.answers", f"data.answers: the method {method} gives labels or label_sets. Set method: sft"
    for name in ("merged", "gguf") if traits.is_classifier and pipeline.publish else ():
        if getattr(pipeline.publish, name):
            yield f"publish.{name}", f"publish.{name}: a classifier is shipped as it is. Leave that out"
    if traits.is_classifier and pipeline.start_from == "champion":
        yield "start_from", f"start_from: the method {method} is fitted to all rows each time. Leave it out"
    yield from _feedback_problems(pipeline)
    yield from _reward_problems(pipeline)
    yield from _candidate_problems(pipeline)
    yield from _weights_problems(pipeline)
    if (upstream := pipeline.upstream) and not traits.can_follow(upstream.traits):
        yield "start_from", f"start_from: the method {method} cannot continue a model of the method {upstream.method}"
    else:
        yield from _model_problems(pipeline)


def _changed(pipeline: Pipeline, keys: list[str]) -> Iterator[str]:
    """Those of the dotted keys that are not at their defaults."""
    for dotted in keys:
        name, key = dotted.split(".")
        section = getattr(pipeline, name)
        if section and getattr(section, key) != type(section).model_fields[key].default:
            yield dotted


def _weights_problems(pipeline: Pipeline) -> Iterator[Problem]:
    train, upstream = pipeline.train, pipeline.upstream
    if not pipeline.is_full_model:
        for dotted in _changed(pipeline, FULL_MODEL_KEYS):
            yield dotted, f"{dotted} has no effect on an adapter. It applies with train.lora: false"
        if train.is_sharded and pipeline.model.quantization != "none":
            yield "train.fsdp", "train: fsdp cannot shard 4-bit weights, so it needs model.quantization: none"
    elif pipeline.traits.is_chat:
        if train.is_sharded:
            yield "train.fsdp", "train.fsdp shards frozen weights, and with train.lora: false there are none"
        if pipeline.model.quantization == "nf4":
            yield "model.quantization", "model.quantization: 4-bit weights cannot be trained, as train.lora: false asks"
        if isinstance(pipeline.endpoint.engine, Vllm):
            yield "endpoint.engine", "endpoint.engine: a running vLLM loads only adapters. Choose builtin or llama.cpp"
        if upstream and not upstream.is_full_model:
            yield "train.lora", f"train.lora: false needs a full model, and {upstream.name} trains an adapter"


def _reward_problems(pipeline: Pipeline) -> Iterator[Problem]:
    """Mistakes in the settings of a reward, a judge, the answer columns or KTO's batches."""
    data, train, gate = pipeline.data, pipeline.train, pipeline.gate
    if isinstance(train, GrpoTrain) and (train.reward or "loss") in LIKELIHOODS:
        yield "train.reward", "train.reward should be a metric of answers such as accuracy, a scorer, or judge"
    if JUDGE in (train.reward_metric, *gate.all_metrics()) and not gate.judge:
        yield "gate", "the metric judge needs a server, as in gate.judge: {url: URL, model: NAME, rubric: FILE}"
    if data.columns and data.columns.lacks_answer and not (data.teacher or pipeline.learns_without_answers):
        problem = "data.columns: name either prompt and completion, or messages, or text"
        if data.columns.label:
            problem += ". Name the column of the answers under completion: label marks an answer as good or bad"
        yield "data.columns", problem


def _candidate_problems(pipeline: Pipeline) -> Iterator[Problem]:
    train = pipeline.train
    seen = list[Train]()
    upstream = pipeline.upstream
    continues = not upstream.is_full_model if upstream else pipeline.start_from == "champion"
    for number, own in enumerate(train.candidates or [], 1):
        settings = train.with_changes(own)
        name = f"train.candidates: number {number}"
        if bool(settings.adapter) != bool(train.adapter):
            yield "train.candidates", f"{name} and train.lora disagree on whether to train an adapter or all weights"
        elif continues and settings.adapter and train.adapter and _shape(settings.adapter) != _shape(train.adapter):
            yield "train.candidates", f"{name} changes the adapter's rank or alpha, which takes start_from: base"
        elif settings in seen:
            yield "train.candidates", f"{name} is the same as number {seen.index(settings) + 1}"
        seen.append(settings)


def _shape(lora: Lora) -> tuple[int, int]:
    return lora.rank, lora.alpha


def _feedback_problems(pipeline: Pipeline) -> Iterator[Problem]:
    data = pipeline.data
    checked = [source for check in pipeline.gate.checks for source in check.data or []]
    for key, sources in (("data.validation_source", data.validation_source or []), ("gate.checks", checked)):
        if any(isinstance(source, FeedbackSource) for source in sources):
            yield key, f"{key}: corrections are mostly the champion's mistakes, so no model is judged on them"
        if any(isinstance(source, TrafficSource) for source in sources):
            yield key, f"{key}: the traffic is mostly the champion's hard cases, so it belongs in data.source"
    is_logged = FEEDBACK in data.source or TRAFFIC in data.source
    others = [each for each in data.source if each == TRAFFIC or not isinstance(each, FeedbackSource | TrafficSource)]
    if not pipeline.traits.is_chat and (is_logged or pipeline.endpoint != Endpoint()):
        key = "data.source" if is_logged else "endpoint"
        yield key, f"{key}: the endpoint serves chat models, and the method {pipeline.method} makes none"
    elif TRAFFIC in data.source and (pipeline.traits.pairs or pipeline.traits.marks):
        yield "data.source", f"data.source: the traffic has no bad answers, which the method {pipeline.method} needs"
    elif not others and not (FEEDBACK in data.source and (data.validation_source or pipeline.traits.marks)):
        yield "data.source", "data.source: no model is judged on corrections, so it needs other rows beside them"


def _model_problems(pipeline: Pipeline) -> Iterator[Problem]:
    model = pipeline.model
    can_build = not pipeline.traits.is_chat
    if whole := pipeline.base_model_pipeline():
        for key in [*(key for key in ("id", "revision") if getattr(model, key)), *model.design]:
            yield f"model.{key}", f"model.{key} has no effect, since the model is the champion of {whole.name}"
    elif not model.id and not (can_build and model.design):
        yield (
            "model",
            "model is required" + (". Name one, or build one as in model: {preset: tiny}" if can_build else ""),
        )
    elif model.id and model.design and can_build:
        key = f"model.{model.design[0]}"
        yield key, f"{key} describes a model to build from scratch, and model.id names one that exists. Keep one"
    elif model.revision and not model.id:
        yield "model.revision", "model.revision applies to the model in model.id, and there is none"
