"""What the gate will measure, read and checked before any training."""

import json
from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel

from tunegate.answers import KINDS
from tunegate.config.data import Source
from tunegate.config.gate import Gate
from tunegate.config.metrics import JUDGE, LIKELIHOODS, needs_expected_answer
from tunegate.config.schema import Pipeline
from tunegate.data.examples import Rendering
from tunegate.data.ingest import Records, ingest_check_data
from tunegate.errors import InputError
from tunegate.gate.judge import Judge
from tunegate.gate.metrics import calls_in, load_metric, scorer_file
from tunegate.gate.scores import CHOSEN_LOSS, LOSS
from tunegate.models.base import Base
from tunegate.records import is_unanswered, key, records_of
from tunegate.registry.pointer import mirrored_precedent
from tunegate.registry.version import Origin, VersionFolder
from tunegate.store import tables
from tunegate.store.files import digest, digest_file
from tunegate.wording import excerpt, redacted


class StartingPoint(BaseModel):
    """The model that a run trains from."""

    base: Base
    rendering: Rendering
    origin: Origin | None
    """The version of another pipeline whose weights training starts with."""
    foundation: Origin | None
    """The version of another pipeline that is the base model."""


class EvalPlan(BaseModel):
    records: Records
    check_sets: dict[int, Records]
    """The data of each check that has its own, by its place in `gate.checks`."""
    fingerprint: str
    """A digest of the gate's settings, the checks' data, the values that rows are sliced by, and the scorers' code."""

    @classmethod
    def of(cls, pipeline: Pipeline, records: Records) -> Self:
        policy = pipeline.gate
        require_measurable(pipeline, policy.metrics(), records)
        check_sets = read_check_data(pipeline)
        if reward := pipeline.train.reward_metric:
            require_measurable(pipeline, [reward], records)
        if records.are_marked:
            _require_both_marks(records)
        scorers = [found for metric in policy.all_metrics() if (found := digest_of_metric(pipeline, metric))]
        # Screening is no part of a verdict. Stored fingerprints have `wait` only where it differs from its default.
        unlisted = {"check_new_rows", "wait"} if policy.wait == Gate().wait else {"check_new_rows"}
        parts = [
            policy.model_dump(mode="json", exclude_none=True, exclude=unlisted),
            [own.fingerprint for own in check_sets.values()],
            [_digest_of_slices(own) for own in (records, *check_sets.values()) if own.slice_by],
            scorers,
        ]
        if pipeline.endpoint.system_prompt != "auto":
            parts.append([pipeline.endpoint.system_prompt])
        if (fallback := pipeline.endpoint.fallback) and records.traffic:
            parts.append([fallback.model, fallback.max_disagreement, records.traffic.sample.stem])
        return cls(records=records, check_sets=check_sets, fingerprint=digest(parts))


def read_check_data(pipeline: Pipeline) -> dict[int, Records]:
    """The data of each check that has its own, by its place in `gate.checks`."""
    found = {}
    for place, check in enumerate(pipeline.gate.checks):
        if check.data:
            slice_by = [check.by] if check.by else []
            found[place] = ingest_check_data(
                pipeline, check.data, check.columns, slice_by, mirrored_precedent(pipeline)
            )
            require_measurable(pipeline, [check.metric], found[place])
    return found


def digest_of_metric(pipeline: Pipeline, metric: str) -> str | None:
    """The digest of a scorer's code, or of the judge with its rubric. None for a built-in metric."""
    if metric == JUDGE:
        return Judge.of(pipeline).digest()
    file = scorer_file(metric, pipeline.root)
    return digest_file(file) if file else None


def _require_both_marks(records: Records) -> None:
    marks = {record["is_good"] for record in records_of(tables.read(records.table))}
    if len(marks) < 2:
        advice = "Add answers that are marked as " + ("bad, or set method: sft." if True in marks else "good.")
        raise InputError(f"Every answer has the same mark, so none can be told from another.\n{advice}")


def _digest_of_slices(records: Records) -> int:
    """A hash of the rows' values in the slice columns. It is a sum, so row order has no effect on it."""
    return sum(key(json.dumps(row)) for row in tables.rows(tables.read(records.table).select(["id", "labels"])))


def require_measurable(pipeline: Pipeline, metrics: Iterable[str], records: Records) -> None:
    """Refuse a metric that cannot be loaded, or that these rows give nothing to measure."""
    where = records.sheets[0].name + (" and the other sources" if len(records.sheets) > 1 else "")
    metrics = set(metrics)
    if pipeline.traits.pairs and not records.are_pairs and (of_pairs := metrics & set(LIKELIHOODS) - {CHOSEN_LOSS}):
        raise InputError(f"{where}: these rows are not pairs, which {min(of_pairs)} takes here. Use {CHOSEN_LOSS}.")
    decisive = (metric for metric in metrics if metric != LOSS or pipeline.gate.metric == LOSS)
    needy = pipeline.learns_without_answers and min(filter(needs_expected_answer, decisive), default=None)
    if needy and all(map(is_unanswered, records_of(tables.read(records.table)))):
        raise InputError(f"{where}: no row has an answer to measure {needy} against. Choose another metric.")
    for kind in KINDS:
        if unfit := metrics.intersection(KINDS[kind].own_metrics).difference(records.answers.own_metrics):
            raise InputError(
                f"{where}: the answers are not {kind}, which {min(unfit)} takes.\n"
                f"Use token_f1, or set data.answers: {kind}."
            )
    for metric in metrics - set(LIKELIHOODS):
        if metric == JUDGE:
            Judge.of(pipeline)
        else:
            load_metric(metric, pipeline.root)
        chats = (record["messages"] for record in records_of(tables.read(records.table)) if "messages" in record)
        answers = (message for messages in chats for message in messages if message["role"] == "assistant")
        if metric == "tool_call_match":
            if not any("tool_calls" in answer or calls_in(answer["content"]) for answer in answers):
                raise InputError(f"{where}: no answer calls a tool, so {metric} says nothing. Choose another metric.")
        elif not any(answers):
            raise InputError(f"{where}: plain text has no answers to measure {metric} on. Use loss.")


def title_of(sources: list[Source]) -> str:
    names = (source if isinstance(source, str) else getattr(source, "hub", "a query") for source in sources)
    return f"rows of {excerpt(', '.join(map(redacted, names)))}"


def require_comparable(base: Base, champion: VersionFolder) -> None:
    theirs = champion.report().base.scale
    if theirs != base.scale:
        raise InputError(
            f"The champion's loss is measured on {theirs or 'answers'}, and the candidate's on "
            f"{base.scale or 'answers'}, so they cannot be compared.\n"
            "Change the settings back, give this model a pipeline of its own, or remove the champion alias in MLflow."
        )
