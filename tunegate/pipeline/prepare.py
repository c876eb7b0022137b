"""The data steps between ingest and training. The flow, `check`, `probe` and `evaluate` all run these."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tunegate.config.data import Data
from tunegate.config.schema import Pipeline
from tunegate.config.training import ClassifyTrain
from tunegate.data.accounting import Rows
from tunegate.data.examples import SHORT_TOKENS, Rendering
from tunegate.data.ingest import Records, ingest
from tunegate.data.ledger import Inventory, Ledger
from tunegate.data.render import Examples, render
from tunegate.data.split import Splits, split
from tunegate.data.summary import Summary, summarise
from tunegate.data.teacher import Unanswered
from tunegate.errors import InputError, brief
from tunegate.methods import method
from tunegate.methods.classify.encoders import misfits
from tunegate.pipeline.replay import NoReplay, ReplayPlan, plan_replay
from tunegate.records import prompt_of, records_of, sample_of
from tunegate.registry.pointer import mirrored_champion, mirrored_latest, mirrored_precedent
from tunegate.registry.version import VersionFolder
from tunegate.store import tables
from tunegate.store.home import Home
from tunegate.training.job import SizingJob
from tunegate.worker.parent import Worker

logger = logging.getLogger(__name__)
_INSPECTED_TEXTS = 1000
LongestFitting = Callable[[SizingJob], int]
"""Says how many tokens an example may have in some device's memory."""


def on_its_device(pipeline: Pipeline) -> LongestFitting:
    """Asks a worker where the pipeline trains."""

    def ask(job: SizingJob) -> int:
        with Worker.start(pipeline.method, Home.of(pipeline), parallel=pipeline.train) as worker:
            return worker.longest_fitting(job)

    return ask


def render_records(
    pipeline: Pipeline, records: Records, rendering: Rendering, longest_fitting: LongestFitting | None
) -> Examples:
    """Render the records. Unless data.max_length is set, they are cut only to the model's context and the memory."""
    make = method(pipeline.method).renderer
    examples = render(pipeline, records, rendering, make)
    if (
        not (longest_fitting and pipeline.traits.writes_answers)
        or pipeline.data.max_length
        or examples.longest() <= SHORT_TOKENS
    ):
        return examples
    fitting = longest_fitting(sizing_job(pipeline, rendering, examples))
    if not SHORT_TOKENS <= fitting < examples.longest():  # a model without room for short rows is refused as it loads
        return examples
    limit = fitting - fitting % SHORT_TOKENS  # in steps, so that the same rows stay while the free memory wavers
    cause = f"The memory holds examples of up to {limit:,} tokens, and the longest has {examples.longest():,}."
    try:
        examples = render(pipeline, records, rendering.model_copy(update={"max_length": limit}), make)
    except InputError as error:
        raise InputError(f"{cause} Choose a smaller model or a larger device, or shorten the rows.\n{error}") from None
    logger.warning("%s Longer rows are treated as those past data.max_length are.", cause)
    return examples


def sizing_job(pipeline: Pipeline, rendering: Rendering, examples: Examples) -> SizingJob:
    return SizingJob(
        base=method(pipeline.method).pin(pipeline, rendering),
        settings=pipeline.train,
        context=rendering.max_length,
        longest_answer=examples.longest_answer(),
        max_new_tokens=pipeline.gate.max_new_tokens,
    )


def split_examples(
    pipeline: Pipeline,
    examples: Examples,
    champion: VersionFolder | None,
    origin: VersionFolder | None,
    latest: VersionFolder | None,
) -> Splits:
    """Split the examples into training and held-out rows, consistently with earlier versions.

    Each group stays in the split where the champion, or the version that training starts from, had it.

    A newer group stays where the latest version had it, unless the settings of the split have changed since.
    """
    if latest and _split_settings(latest.report().settings) != _split_settings(pipeline.settings()):
        latest = None
    past, of_origin, of_latest = (folder.ledger() if folder else None for folder in (champion, origin, latest))
    return split(examples, past or Ledger(), pipeline, of_origin, of_latest)


def _split_settings(settings: dict[str, Any]) -> tuple[Any, bool]:
    return settings["split"], bool(settings["data"].get("validation_source"))


def summarise_data(pipeline: Pipeline, rendering: Rendering, examples: Examples, splits: Splits, show: int) -> Summary:
    summary = summarise(examples, splits, method(pipeline.method).renderer(rendering), show=show)
    if isinstance(pipeline.train, ClassifyTrain):
        table = tables.read(examples.records.table)
        sample = sample_of(tables.keys(table, "id"), examples.usable_records(), _INSPECTED_TEXTS)
        summary.notes += misfits(rendering, list(map(prompt_of, records_of(table, sample))))
        if keys := ", ".join(f"train.{key}" for key in pipeline.train.without_effect()):
            summary.notes.append(f"The encoder is frozen, so without train.lora: true these have no effect: {keys}.")
    return summary


def shrinkage(data: Data, rows: Rows, inventory: Inventory, champion: VersionFolder | None) -> str | None:
    """An error message if the data has lost many of the champion's rows, as from an export that was cut short."""
    if champion is None:
        return None
    before = champion.report().rows.offered
    is_mostly_new = inventory.absent_from(champion.inventory()).mean() > 0.5
    if is_mostly_new or rows.offered >= before * (1 - data.max_shrink):
        return None
    return (
        f"The data has shrunk from the champion's {before:,} rows to {rows.offered:,}, as if an export was cut short.\n"
        "Export it again. If the rows were removed on purpose, run once with --set data.max_shrink=1"
    )


@dataclass(frozen=True)
class Prepared:
    pipeline: Pipeline
    rendering: Rendering
    examples: Examples
    splits: Splits
    champion: VersionFolder | None

    def summary(self, show: int) -> Summary:
        return summarise_data(self.pipeline, self.rendering, self.examples, self.splits, show)

    def replay(self) -> ReplayPlan | NoReplay | None:
        return plan_replay(self.pipeline, self.rendering, self.splits, self.champion)


def prepare(
    pipeline: Pipeline,
    champion: VersionFolder | None = None,
    origin: VersionFolder | None = None,
    unanswered: Unanswered = "drop",
    longest_fitting: LongestFitting | None = None,
) -> Prepared:
    """The data steps in one call, with no server and no weights. Without `longest_fitting`, memory is no limit."""
    records = ingest(pipeline, unanswered=unanswered, precedent=mirrored_precedent(pipeline))
    pipeline = with_its_model(pipeline)
    rendering = method(pipeline.method).describe(pipeline)
    examples = render_records(pipeline, records, rendering, longest_fitting)
    splits = split_examples(pipeline, examples, champion, origin, mirrored_latest(Home.of(pipeline)))
    return Prepared(pipeline, rendering, examples, splits, champion)


def prepare_as_next_run(pipeline: Pipeline, longest_fitting: LongestFitting | None = None) -> Prepared:
    """Prepare the data as the next run would, by the champions that are mirrored on this disk."""
    origin = mirrored_champion(Home.of(pipeline.upstream)) if pipeline.upstream else None
    return prepare(pipeline, mirrored_champion(Home.of(pipeline)), origin, "keep", longest_fitting)


def with_its_model(pipeline: Pipeline) -> Pipeline:
    """The pipeline, with its model filled in if that is another pipeline's champion."""
    maker = pipeline.base_model_pipeline()
    if maker is None:
        return pipeline
    if (champion := mirrored_champion(Home.of(maker))) and champion.report().is_full_model:
        return pipeline.with_base_model(champion.path)
    raise InputError(
        f"The model is the champion of {maker.name}, and no full model of it is here. Try: tunegate run {maker.name}"
    )


def todays_records(pipeline: Pipeline, otherwise: str) -> Records | None:
    """Today's records, or None with a warning if they cannot be read. `otherwise` opens that warning."""
    try:
        return ingest(pipeline, precedent=mirrored_precedent(pipeline))
    except InputError as error:
        logger.warning("%s, since today's data cannot be read: %s", otherwise, brief(error))
        return None
