"""The mistakes that lie between sections, or between a pipeline and the one that it starts from."""

from collections.abc import Iterator

from tunegate.config.schema import Pipeline

Problem = tuple[str, str]
"""A dotted key, and what is wrong with it."""


def problems(pipeline: Pipeline) -> Iterator[Problem]:
    method, traits, gate = pipeline.method, pipeline.traits, pipeline.gate
    for dotted in traits.foreign_keys:
        name, key = dotted.split(".")
        section = getattr(pipeline, name)
        if section and getattr(section, key) != type(section).model_fields[key].default:
            yield dotted, f"{dotted} has no effect on the method {method}"
    try:
        traits.insist_on_metrics([gate.metric, *(check.metric for check in gate.checks)])
    except ValueError as error:
        yield "gate", f"gate: {error}"
    if traits.pairs and pipeline.train.beta is None:
        yield "train.beta", "train.beta should be a number"
    if pipeline.data.token_type and not pipeline.data.vocab_size:
        yield "data.token_type", "data.token_type applies to files of token ids, which need data.vocab_size too"
    if pipeline.data.vocab_size and pipeline.publish and pipeline.publish.gguf:
        yield "publish.gguf", "publish.gguf: a GGUF file is checked on held-out text, and the data is token ids"
    if pipeline.train.fsdp and pipeline.model.quantization != "none":
        yield "train.fsdp", "train: fsdp cannot shard 4-bit weights, so it needs model.quantization: none"
    if (upstream := pipeline.upstream) and not traits.can_follow(upstream.traits):
        yield "start_from", f"start_from: the method {method} cannot continue a model of the method {upstream.method}"
    else:
        yield from _model_problems(pipeline)


def _model_problems(pipeline: Pipeline) -> Iterator[Problem]:
    model, is_whole = pipeline.model, pipeline.traits.is_whole
    if whole := pipeline.maker_of_its_model():
        for key in [*["id"] * bool(model.id), *["revision"] * bool(model.revision), *model.design]:
            yield f"model.{key}", f"model.{key} has no effect, since the model is the champion of {whole.name}"
    elif not model.id and not (is_whole and model.design):
        yield "model", "model is required" + ". Name one, or build one as in model: {preset: tiny}" * is_whole
    elif model.id and model.design and is_whole:
        key = f"model.{model.design[0]}"
        yield key, f"{key} describes a model to build from scratch, and model.id names one that exists. Keep one"
    elif model.revision and not model.id:
        yield "model.revision", "model.revision applies to the model in model.id, and there is none"
