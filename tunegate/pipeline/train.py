"""Trains a candidate into a folder, in a way that can be interrupted and resumed."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tunegate.config.schema import Pipeline
from tunegate.data.accounting import Rows
from tunegate.data.split import Splits
from tunegate.errors import InputError, OutOfMemoryError, TunegateError, brief
from tunegate.evaluation.comparison import scoring_dry_run
from tunegate.export.portable import make_portable
from tunegate.libraries import library_versions
from tunegate.methods.scoring import ScoreJob
from tunegate.models.base import Base, context_length
from tunegate.pipeline.calibrate import calibrate
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.replay import plan_replay
from tunegate.registry.mirror import Mirror, folder_of
from tunegate.registry.version import (
    ATTACHMENTS,
    HELD_OUT,
    INVENTORY,
    LABELS,
    LEDGER,
    REPORT,
    TRAINED,
    Report,
    Version,
    VersionFolder,
)
from tunegate.store.files import atomic, digest, remove
from tunegate.store.home import Home
from tunegate.training.job import MAX_OOM_RETRIES, Step, Training, TrainJob
from tunegate.worker.parent import Worker

logger = logging.getLogger(__name__)


def train_candidate(
    pipeline: Pipeline,
    plan: RunPlan,
    splits: Splits,
    rows: Rows,
    parent: Version | None,
    on_step: Callable[[Step], None],
) -> VersionFolder:
    home = Home.of(pipeline)
    origin, champion = plan.origin, Mirror(pipeline).folder(parent, repair=True) if parent else None
    earlier = None if parent and parent.knows_erased_rows else champion
    if origin:  # an origin that is the base model has nothing more to continue
        earlier = None if origin == plan.foundation else folder_of(pipeline, origin)
    start = weights_to_continue(pipeline, plan.base, earlier)
    if replay := plan_replay(pipeline, plan.rendering, splits, earlier):
        logger.warning("%s", replay)
    # A checkpoint is never resumed on other rows.
    work = home.work / digest([plan.training_fingerprint, splits.sides, parent and parent.number])
    for stale in {*home.work.glob("*"), *work.glob(".partial-*")} - {work}:
        remove(stale)
    folder = work / "candidate"
    if folder.exists():
        return VersionFolder(folder)
    with atomic(folder) as partial:
        partial.mkdir()
        row_tables = {LEDGER: splits.ledger, HELD_OUT: splits.validation, INVENTORY: splits.inventory}
        for name, table in (row_tables | {TRAINED: splits.trained, ATTACHMENTS: splits.attachments}).items():
            if table:
                shutil.copyfile(table, partial / name)  # first, in case the disk fills up meanwhile
        job = TrainJob.of(pipeline, plan.base, plan.rendering, splits, work / "checkpoints", partial)
        job = replay.applied_to(job) if replay else job
        dry_run = scoring_dry_run(pipeline, plan.eval_plan, plan, splits.validation, champion)
        with trained(pipeline, job.model_copy(update={"start": start}), on_step, dry_run) as (training, worker):
            if labels := calibrate(pipeline, plan, partial, splits, worker):
                labels.write(partial / LABELS)
        make_portable(partial)
        Report(
            pipeline=pipeline.name,
            method=pipeline.method,
            parent=parent.number if parent else None,
            continues=start is not None and origin is None,
            origin=origin,
            foundation=plan.foundation,
            is_full_model=pipeline.traits.is_full_model,
            base=plan.base,
            context_length=plan.rendering.max_length
            if pipeline.traits.is_full_model
            else context_length(plan.rendering.tokenizer),
            system_prompt=plan.rendering.system_prompt,
            rendering=plan.rendering.digest(),
            own=plan.rendering.own,
            fingerprint=plan.training_fingerprint,
            data_fingerprint=plan.data_fingerprint,
            excluded=splits.records.excluded,
            rows=rows,
            split=splits.counts(),
            replay=replay.counts if replay else None,
            settings=pipeline.settings(),
            training=training,
            libraries=library_versions(),
        ).write(partial / REPORT)
    return VersionFolder(folder)


@contextmanager
def trained(
    pipeline: Pipeline, job: TrainJob, on_step: Callable[[Step], None], dry_run: ScoreJob | None = None
) -> Iterator[tuple[Training, Worker]]:
    """Train within the memory that there is, and keep the worker for the block.

    Each attempt goes on from the last checkpoint, with the same rows in a step and fewer of them at once.
    """
    for oom_retries in range(MAX_OOM_RETRIES + 1):
        if oom_retries:
            logger.warning(
                "Training ran out of memory, and goes on in smaller passes (%d of %d).", oom_retries, MAX_OOM_RETRIES
            )
        with Worker.start(pipeline.method, Home.of(pipeline), parallel=pipeline.train) as worker:
            try:
                if dry_run and not oom_retries:
                    worker.score(dry_run)
                training = worker.train(job.model_copy(update={"oom_retries": oom_retries}), on_step)
            except OutOfMemoryError as error:
                last = brief(error)
                continue
            yield training, worker
            return
    raise TunegateError(
        f"Training runs out of memory even with one example at a time. {last}\n"
        "Free some memory, choose a smaller model, or shorten the examples."
    )


def weights_to_continue(pipeline: Pipeline, base: Base, champion: VersionFolder | None) -> Path | None:
    """The version to continue, if any. `champion` is that of the pipeline in `start_from`, or else its own."""
    if pipeline.start_from == "base" or champion is None:
        return None
    report, lora = champion.report(), pipeline.train.lora
    earlier = report.settings["train"].get("lora")
    if report.base.revision != base.revision:
        problem = f"was trained on another base model ({report.base.id} at {report.base.revision[:12]})"
    elif earlier and (earlier["rank"], earlier["alpha"]) != (lora.rank, lora.alpha):
        problem = f"has the LoRA rank {earlier['rank']} and alpha {earlier['alpha']}, not {lora.rank} and {lora.alpha}"
    else:
        return champion.path
    whose = f" of {pipeline.upstream.name}" if pipeline.upstream else ""
    raise InputError(
        f"start_from: the champion{whose} cannot be continued, because it {problem}.\n"
        "Change that back, or run once with --set start_from=base"
    )
