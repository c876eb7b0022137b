"""Trains a candidate into a folder, in a way that can be interrupted and resumed."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tunegate.answers import AnyAnswers
from tunegate.config.data import Data
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import Rows
from tunegate.data.examples import Rendering
from tunegate.data.profile import Profile
from tunegate.data.split import Splits
from tunegate.errors import InputError
from tunegate.evaluation.comparison import scoring_dry_run
from tunegate.export.portable import make_portable
from tunegate.libraries import library_versions
from tunegate.methods import method
from tunegate.methods.scoring import ModelSpec
from tunegate.models.base import Base, context_length
from tunegate.pipeline.calibrate import calibrate
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.recall import require_scorable
from tunegate.pipeline.replay import plan_replay
from tunegate.pipeline.requests import require_judge
from tunegate.pipeline.search import search
from tunegate.records import records_of
from tunegate.registry.registry import Registry
from tunegate.registry.version import (
    ATTACHMENTS,
    HELD_OUT,
    LEDGER,
    REPORT,
    SEARCH,
    Report,
    TeacherRows,
    Version,
    VersionFolder,
)
from tunegate.store import tables
from tunegate.store.files import Stored, atomic, digest, flush, remove
from tunegate.store.home import Home
from tunegate.training.job import Training, TrainJob
from tunegate.worker.trainer import OnStep, Trainer

logger = logging.getLogger(__name__)
_RESULT = "result.json"


class _Result(Stored):
    """What a version's report needs to know of a finished training."""

    training: Training
    settings: dict[str, Any]
    """The section `train`, as a search has chosen it."""


def train_candidate(
    pipeline: Pipeline,
    plan: RunPlan,
    splits: Splits,
    rows: Rows,
    parent: Version | None,
    on_step: OnStep,
    call_helpers: Callable[[int], None] = lambda count: None,
) -> VersionFolder:
    home, registry = Home.of(pipeline), Registry.of(pipeline)
    require_judge(pipeline, splits, has_champion=parent is not None)
    origin = plan.origin
    champion = registry.folder(parent, repair=True) if parent else None
    if origin:  # an upstream full model is the base, so it has no adapter to load
        earlier = None if origin == plan.foundation else registry.folder_of(origin)
    else:
        earlier = None if parent and parent.knows_erased_rows else champion
    start = weights_to_continue(pipeline, plan.base, earlier)
    if replay := plan_replay(pipeline, plan.rendering, splits, earlier):
        logger.info("%s", replay)
    # A checkpoint is never resumed on other rows.
    work = home.work / digest([plan.training_fingerprint, splits.sides, parent and parent.number])
    for stale in {*home.work.glob("*"), *work.glob(".partial-*")} - {work}:
        remove(stale)
    folder = work / "candidate"
    if folder.exists():
        return VersionFolder(folder)
    answers, profile = _learnt(splits, plan.rendering.system_prompt)
    trained = work / "trained"
    with Trainer(pipeline) as trainer:
        if not trained.exists():
            with atomic(trained) as partial:
                _store_rows(splits, partial)  # first, in case the disk fills up meanwhile
                job = TrainJob.of(pipeline, plan.base, plan.rendering, splits, work / "checkpoints", partial)
                job = (replay.applied_to(job) if replay else job).model_copy(update={"start": start})
                if dry_run := scoring_dry_run(pipeline, plan.eval_plan, plan, splits.validation, champion):
                    trainer.worker().score(dry_run)
                _train(trainer, job, work, on_step, call_helpers).write(work / _RESULT)
        # The weights are safe now. If what follows fails, the next run goes on from here.
        for stale in trained.glob(".partial-*"):
            remove(stale)
        result = _Result.read(work / _RESULT)
        base = plan.base.model_copy(update={"avoids_fp16": result.training.avoids_fp16})
        candidate = ModelSpec(base=base, rendering=plan.rendering, weights=trained, answers=answers)
        simple_baseline = calibrate(pipeline, candidate, splits, trainer.worker())
    make_portable(trained)
    context = context_length(plan.rendering.tokenizer) if pipeline.traits.writes_answers else plan.rendering.max_length
    Report(
        pipeline=pipeline.name,
        method=pipeline.method,
        parent=parent.number if parent else None,
        continues=start is not None and origin is None,
        origin=origin,
        foundation=plan.foundation,
        is_full_model=pipeline.is_full_model,
        base=plan.base,
        context_length=context,
        system_prompt=plan.rendering.system_prompt,
        profile=profile,
        layouts=splits.records.layouts,
        rendering=plan.rendering.digest(),
        own=plan.rendering.own,
        fingerprint=plan.training_fingerprint,
        data_fingerprint=plan.data_fingerprint,
        excluded=splits.records.excluded,
        rows=rows,
        split=splits.counts(),
        replay=replay.counts if replay else None,
        teacher=_teacher_rows(pipeline.data, splits),
        calls=traffic.calls if (traffic := splits.records.traffic) and splits.records.passed_on else [],
        simple_baseline=simple_baseline,
        settings=pipeline.settings() | {"train": result.settings},
        training=result.training,
        libraries=library_versions(),
    ).write(trained / REPORT)
    flush(trained)
    return VersionFolder(trained.replace(folder))


def _store_rows(splits: Splits, folder: Path) -> None:
    folder.mkdir()
    for name, table in {LEDGER: splits.ledger, HELD_OUT: splits.validation, ATTACHMENTS: splits.attachments}.items():
        if table:
            shutil.copyfile(table, folder / name)


def _train(
    trainer: Trainer, job: TrainJob, work: Path, on_step: OnStep, call_helpers: Callable[[int], None]
) -> _Result:
    """Train into the job's output folder, under the best of `train.candidates` if there are any."""
    pipeline, output = trainer.pipeline, job.output
    if pipeline.train.candidates:
        job, training, trials = search(trainer, job, work / "search", on_step, call_helpers)
        shutil.copytree(job.output, output, dirs_exist_ok=True)
        trials.write(output / SEARCH)
    else:
        training = trainer.train(job, on_step)
    return _Result(training=training, settings=pipeline.model_copy(update={"train": job.settings}).settings()["train"])


def _learnt(splits: Splits, system_prompt: str | None) -> tuple[AnyAnswers, Profile]:
    """What the version has to remember of its rows: their answers, and their system prompts.

    An application's own system prompt may be in corrections, so theirs count only if there are no other rows.
    """
    records = tables.read(splits.records.table)
    inventory = splits.inventory()
    ids = tables.keys(records, "id")
    trained = np.isin(ids, inventory.learnt)
    from_files = ~np.isin(ids, inventory.corrections)
    answers = splits.learnt_answers()
    profiled = trained & from_files if (trained & from_files).any() else trained
    return answers, Profile.of(records_of(records, profiled), answers, system_prompt)


def _teacher_rows(data: Data, splits: Splits) -> TeacherRows | None:
    if not splits.records.model_labelled:
        return None
    traffic = splits.records.traffic
    models = [*([data.teacher.model] if data.teacher else []), *(traffic.models if traffic else [])]
    trained, held_out = splits.model_labelled()
    return TeacherRows(model=" and ".join(dict.fromkeys(models)), trained=trained, held_out=held_out)


def require_can_follow(pipeline: Pipeline, rendering: Rendering, champion: VersionFolder) -> None:
    """Refuse, as a run would, a base model under which the champion cannot be scored or continued."""
    base = method(pipeline.method).pin(pipeline, rendering)
    require_scorable(Registry.of(pipeline), base, champion)
    if not pipeline.upstream:  # whose champion a run may replace first
        weights_to_continue(pipeline, base, champion)


def weights_to_continue(pipeline: Pipeline, base: Base, champion: VersionFolder | None) -> Path | None:
    """The folder of the weights to continue, or None to start from the base. Raises if they are incompatible.

    `champion` is that of the pipeline in `start_from`, or else this pipeline's own.
    """
    if pipeline.start_from == "base" or champion is None:
        return None
    report, lora = champion.report(), pipeline.train.adapter
    earlier = report.settings["train"].get("lora")
    if report.base.revision != base.revision:
        problem = f"was trained on another base model ({report.base.id} at {report.base.revision[:12]})"
    elif report.is_full_model != pipeline.is_full_model:
        problem = "is a full model, and no adapter" if report.is_full_model else "is an adapter, and no full model"
    elif earlier and lora and (earlier["rank"], earlier["alpha"]) != (lora.rank, lora.alpha):
        problem = f"has the LoRA rank {earlier['rank']} and alpha {earlier['alpha']}, not {lora.rank} and {lora.alpha}"
    else:
        return champion.path
    whose = f" of {pipeline.upstream.name}" if pipeline.upstream else ""
    raise InputError(
        f"start_from: the champion{whose} cannot be continued, because it {problem}.\n"
        "Change that back, or run once with --set start_from=base"
    )
