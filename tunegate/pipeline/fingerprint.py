"""What makes one run the same as another: its data, its settings, and the versions that it starts from."""

from typing import Any, Self

import pyarrow.compute as pc

from tunegate.config.schema import Pipeline
from tunegate.data.examples import SHORT_TOKENS, Rendering
from tunegate.data.ingest import Records
from tunegate.errors import InputError, TunegateError
from tunegate.evaluation.plan import EvalPlan, StartingPoint, digest_of_metric
from tunegate.methods import method
from tunegate.registry.registry import Registry
from tunegate.registry.version import Origin, VersionFolder
from tunegate.store import tables
from tunegate.store.files import digest


class RunPlan(StartingPoint):
    """What is settled before training: where it starts, its fingerprints, and what the gate will measure."""

    data_fingerprint: str
    training_fingerprint: str
    """The fingerprint of all that shapes the candidate's weights.

    The pipeline's own champion is no part of it, even if continued, or each promotion would call for another run.
    """
    eval_plan: EvalPlan

    @classmethod
    def of(cls, pipeline: Pipeline, records: Records) -> Self:
        eval_plan = EvalPlan.of(pipeline, records)
        chosen = method(pipeline.method)
        origin = current_origin(pipeline.upstream)
        registry = Registry.of(pipeline)
        if foundation := _foundation_of(registry, origin):
            pipeline = pipeline.with_base_model(registry.folder_of(foundation).path)
        elif maker := pipeline.base_model_pipeline():
            raise InputError(
                f"start_from: {maker.name} trains all weights now, and its champion is still an adapter.\n"
                f"See why no full model has replaced it with: tunegate history {maker.name}"
            )
        rendering = chosen.describe(pipeline)
        base = chosen.pin(pipeline, rendering)
        training: dict[str, Any] = {
            "method": pipeline.method,
            "start_from": origin.files if origin else pipeline.start_from,
            "data": records.fingerprint,
            "base": [base.revision, base.quantization],  # the revision covers the tokenizer and its template
            "rendering": rendering.model_dump(include={"template", "system_prompt", "own"})
            | {"max_length": _effective_length(pipeline, rendering, records)},
            "held_out": None if pipeline.data.validation_source else pipeline.split.model_dump(exclude={"group_by"}),
            "train": pipeline.train.fingerprinted(),
        }
        if pipeline.data.answers != "auto":
            training["answers"] = pipeline.data.answers
        if pipeline.data.schema:
            training["schema"] = records.answers.model_dump_json(include={"json_schema"})
        if pipeline.train.reward_metric:
            training["reward"] = digest_of_metric(pipeline, pipeline.train.reward_metric)
        return cls(
            base=base,
            rendering=rendering,
            origin=origin,
            foundation=foundation,
            data_fingerprint=records.fingerprint,
            training_fingerprint=digest(training),
            eval_plan=eval_plan,
        )


def _effective_length(pipeline: Pipeline, rendering: Rendering, records: Records) -> int:
    """The limit of an example's length. Where every row is short, the default counts as a short limit.

    A token has at least a byte, so such rows give the same examples under either.
    """
    if pipeline.data.max_length or not pipeline.traits.writes_answers:
        return rendering.max_length
    longest_bytes = pc.max(pc.binary_length(tables.read(records.table)["record"])).as_py()
    is_short = longest_bytes + len((rendering.system_prompt or "").encode()) < SHORT_TOKENS
    return min(rendering.max_length, SHORT_TOKENS) if is_short else rendering.max_length


def current_origin(upstream: Pipeline | None) -> Origin | None:
    """The version that a run would start from now."""
    if upstream is None:
        return None
    name = upstream.name
    champion = Registry.of(upstream).champion(repair=True)
    if champion is None:
        raise TunegateError(f"start_from: {name} has no champion to start from. See why with: tunegate history {name}")
    if champion.knows_erased_rows:
        raise TunegateError(
            f"start_from: the champion of {name} was trained on erased rows, so it is not continued.\n"
            f"See why no clean version has replaced it with: tunegate history {name}"
        )
    return Origin(pipeline=name, version=champion.number, files=champion.files)


def _foundation_of(registry: Registry, origin: Origin | None) -> Origin | None:
    """The version that is the base model of a run from this origin, if a pipeline made that base model."""
    if origin is None:
        return None
    report = registry.folder_of(origin).report()
    return origin if report.is_full_model else report.foundation


def staleness(upstream: Pipeline | None, champion: VersionFolder) -> str | None:
    """How the champion lags behind the pipeline that it starts from, if it does."""
    if upstream is None:
        return None
    name = upstream.name
    now = Registry.of(upstream).serving(with_canary=False)[0]
    origin = champion.report().origin
    if now is None or (origin and origin.files == now.files):
        return None
    return f"it was trained from {origin or 'another model'}, and the champion of {name} is now version {now.number}"
