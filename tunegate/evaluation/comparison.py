"""Scores the candidate, the champion and the base model on rows that none of them trained on."""

import logging
from pathlib import Path

from pydantic import BaseModel

from tunegate.answers import AnyAnswers
from tunegate.config.gate import Check, Gate
from tunegate.config.metrics import JUDGE, needs_generation
from tunegate.config.schema import Pipeline
from tunegate.data.ingest import Records
from tunegate.data.ledger import Ledger
from tunegate.errors import explained
from tunegate.evaluation.corrections import CorrectionScores, score_corrections
from tunegate.evaluation.eval_set import FEWEST_ROWS_LEFT, EvalSet
from tunegate.evaluation.evaluator import Evaluator, StoredScores
from tunegate.evaluation.highlights import Highlights, pick_forgotten, pick_highlights
from tunegate.evaluation.plan import EvalPlan, StartingPoint, require_comparable, title_of
from tunegate.evaluation.sample import SampledRequests
from tunegate.gate.improvement import Evidence, SimpleBaseline
from tunegate.gate.judge import JudgeSummary
from tunegate.gate.scores import ACCURACY, BASE, CANDIDATE, CHAMPION, LOSS
from tunegate.gate.sequential import Looks
from tunegate.gate.takeover import OnSample, Takeover
from tunegate.methods import method
from tunegate.methods.scoring import ModelSpec, ScoreJob, ScoreKind, ScoreRequest
from tunegate.models.base import context_length
from tunegate.records import is_unanswered, records_of
from tunegate.registry.registry import Registry
from tunegate.registry.version import Version, VersionFolder
from tunegate.store import tables
from tunegate.store.home import Home
from tunegate.worker.parent import Worker

logger = logging.getLogger(__name__)


class Comparison(BaseModel):
    candidate: Version
    champion: Version | None
    policy: Gate
    """The pipeline's, with the metric that applies to these two versions."""
    today: StoredScores
    retained: StoredScores | None
    check_sets: dict[int, StoredScores]
    highlights: Highlights | None = None
    forgotten: Highlights | None = None
    corrections: CorrectionScores | None = None
    base_name: str
    rolled_back_parent: str | None
    """The version whose weights the candidate continues, if that has been rolled back."""
    answers: AnyAnswers
    simple_baseline: SimpleBaseline | None
    growth: float
    is_undecided: bool
    looks: dict[int, Looks]
    """The looks that the gate has taken so far, by version."""
    sampled: dict[str, OnSample] = {}
    """If there is a fallback: the candidate and the champion on the random sample."""
    against_fallback: JudgeSummary | None = None
    about_takeover: str | None = None

    def evidence(self) -> Evidence:
        return Evidence(
            today=self.today.scored(),
            champion=self.champion.number if self.champion else None,
            retained=self.retained.scored() if self.retained else None,
            check_sets={place: stored.scored() for place, stored in self.check_sets.items()},
            base_name=self.base_name,
            rolled_back_parent=self.rolled_back_parent,
            answers=self.answers,
            judge=self.today.judge,
            simple_baseline=self.simple_baseline,
            growth=self.growth,
            is_undecided=self.is_undecided,
            replaces_erased=bool(self.champion and self.champion.knows_erased_rows),
            looks=self.looks.get(self.candidate.number),
            other_looks=[looks for number, looks in self.looks.items() if number != self.candidate.number],
            sampled=self.sampled,
            about_takeover=self.about_takeover,
        )


def compare_models(
    pipeline: Pipeline,
    eval_plan: EvalPlan,
    start: StartingPoint,
    candidate: Version,
    worker: Worker,
    *,
    later_rows: Path | None = None,
    with_highlights: bool = True,
) -> Comparison:
    """Score a version on its own held-out rows, or on `later_rows`, which include those.

    The champion is looked up now, since it may have changed while the candidate trained.
    """
    registry = Registry.of(pipeline)
    now = registry.snapshot()
    champion = registry.champion(repair=True)
    rolled_back_parent = f"version {candidate.parent}" if now.continues_rolled_back(candidate) else None
    folders = {CANDIDATE: registry.folder(candidate, repair=True)}
    report, growth = folders[CANDIDATE].report(), 0.0
    if report.origin and registry.is_rolled_back(report.origin):
        rolled_back_parent = str(report.origin)
    if champion:
        folders[CHAMPION] = registry.folder(champion)
        require_comparable(report.base, folders[CHAMPION])
        growth = report.rows.kept / folders[CHAMPION].report().rows.kept - 1

    policy = _policy(pipeline.gate, eval_plan.records.answers, folders)
    eval_sets = _eval_sets(pipeline.model_copy(update={"gate": policy}), eval_plan, folders, later_rows)
    holders: list[VersionFolder | Records] = [*folders.values(), *eval_plan.check_sets.values()]
    if later_rows:
        holders.append(eval_plan.records)
    attachments = [path for each in holders for path in each.attachments]
    evaluator = Evaluator(pipeline, _specs(pipeline, start, folders), attachments, worker)
    stored = dict(zip(eval_sets, evaluator.score_sets(list(eval_sets.values())), strict=True))
    found = Comparison(
        candidate=candidate,
        champion=champion,
        policy=policy,
        today=stored["today"],
        retained=stored.get("retained"),
        check_sets={place: stored[str(place)] for place in eval_plan.check_sets},
        base_name=report.base_name,
        rolled_back_parent=rolled_back_parent,
        answers=eval_plan.records.answers,
        simple_baseline=report.simple_baseline,
        growth=growth,
        is_undecided=candidate.number in now.undecided,
        looks=now.looks(),
    )
    if pipeline.endpoint.fallback:
        _add_sample(found, pipeline, eval_plan.records, evaluator, folders)
    if with_highlights:
        training_method = method(pipeline.method)
        baseline = CHAMPION if champion else BASE
        try:
            found.highlights = pick_highlights(evaluator, training_method, found.today, policy.metric, baseline)
            found.corrections = score_corrections(evaluator, eval_plan.records, list(folders))
            if found.retained:
                found.forgotten = pick_forgotten(evaluator, training_method, found.retained, policy.retention or 0)
        except Exception as error:  # the verdict does not depend on them
            logger.warning("The report will show no rows, since they could not be answered. %s", explained(error))
    return found


def _add_sample(
    found: Comparison, pipeline: Pipeline, records: Records, evaluator: Evaluator, folders: dict[str, VersionFolder]
) -> None:
    """Prove both versions' thresholds on the same sample. Free text has none, and is compared by the judge."""
    takeover = found.champion.takeover if found.champion else Takeover()
    sample = SampledRequests(pipeline, records, takeover.proof.since if takeover.proof else 0)
    found.sampled = {model: sample.of_version(evaluator, model, folder) for model, folder in folders.items()}
    if not found.sampled[CANDIDATE].proof.is_free_text:
        found.about_takeover = str(found.sampled[CANDIDATE].proof)
        return
    said = ["free text has no threshold. To have it compared with the fallback's, set gate.judge"]
    if pipeline.gate.judge:
        found.against_fallback = judge = sample.judged(evaluator, CANDIDATE, folders[CANDIDATE])
        said = [judge.beside_the_fallback() if judge else "no sampled request could be put to the judge"]
    if not takeover.is_approved:
        command = f"tunegate promote {pipeline.name} {found.candidate.number} --reason TEXT"
        said.append(f"It answers in the fallback's place only once a person says so, with: {command}")
    found.about_takeover = ". ".join(said)


def _policy(gate: Gate, answers: AnyAnswers, folders: dict[str, VersionFolder]) -> Gate:
    """A language model's loss also pays for spelling the label, so it says nothing beside a classifier's."""
    if answers.gate_metric and "metric" not in gate.model_fields_set:
        return gate.model_copy(update={"metric": answers.gate_metric})
    if gate.metric == LOSS and len({folder.report().traits.is_classifier for folder in folders.values()}) > 1:
        return gate.model_copy(update={"metric": ACCURACY, "min_improvement": 0.0})  # that margin is in nats
    return gate


def _specs(pipeline: Pipeline, start: StartingPoint, folders: dict[str, VersionFolder]) -> dict[str, ModelSpec]:
    registry = Registry.of(pipeline)
    base = registry.starting_spec(folders[CANDIDATE], start.base)
    report = folders[CANDIDATE].report()
    theirs = report.base.revision, report.system_prompt, report.settings["model"]
    is_todays = theirs == (start.base.revision, start.rendering.system_prompt, pipeline.settings()["model"])
    if is_todays and report.traits.writes_answers:  # through its own tokenizer's folder, so versions share its results
        uncut = start.rendering.model_copy(update={"max_length": base.rendering.max_length})
        base = base.model_copy(update={"rendering": uncut})
    return {name: registry.spec(folder, start.base) for name, folder in folders.items()} | {BASE: base}


def _eval_sets(
    pipeline: Pipeline, eval_plan: EvalPlan, folders: dict[str, VersionFolder], later_rows: Path | None
) -> dict[str, EvalSet]:
    policy = pipeline.gate
    records = eval_plan.records
    champion = folders.get(CHAMPION)
    ledgers = [folder.ledger() for folder in folders.values()]
    wanted = dict.fromkeys(folders, policy.metrics() + list(records.answers.reported_metrics)) | {
        BASE: _asked_of_base(policy)
    }
    title = "held-out and later rows" if later_rows else "held-out rows"
    rows = later_rows or folders[CANDIDATE].held_out
    if (teacher := folders[CANDIDATE].report().teacher) and teacher.held_out:
        title = f"model-labelled {title}"
    eval_sets = {"today": EvalSet.of(title, rows, wanted, unseen_by=ledgers, sliced_from=records)}
    if champion and _has_rows_to_retain(pipeline, champion):
        eval_sets["retained"] = _retention_set(champion, ledgers, with_base=pipeline.traits.has_relative_scores)
    own_sets = check_sets(pipeline, eval_plan.check_sets, [*folders, BASE], ledgers, records)
    return eval_sets | {str(place): each for place, each in own_sets.items()}


def check_sets(
    pipeline: Pipeline,
    data: dict[int, Records],
    models: list[str],
    ledgers: list[Ledger],
    training_data: Records | None,
) -> dict[int, EvalSet]:
    """The rows of each check that has its own, by its place in `gate.checks`."""
    found = {}
    for place, own in data.items():
        check = pipeline.gate.checks[place]
        wanted = {model: [check.metric] if model == CANDIDATE or _needs_baselines(check) else [] for model in models}
        found[place] = EvalSet.of_other_data(
            title_of(check.data or []), own, wanted, unseen_by=ledgers, pipeline=pipeline, training_data=training_data
        )
    return found


def _has_rows_to_retain(pipeline: Pipeline, champion: VersionFolder) -> bool:
    """Whether the retention check applies to the champion's held-out rows.

    After a change of method, the champion's own rows are of another kind. They may also all have been erased. The
    fallback's earlier answers are nothing to hold on to, since the sample has those of today.
    """
    report = champion.report()
    are_the_fallbacks = pipeline.endpoint.fallback and report.calls and report.teacher and report.teacher.held_out
    is_asked = pipeline.gate.retention is not None and report.method == pipeline.method and not are_the_fallbacks
    return is_asked and not all(map(is_unanswered, records_of(tables.read(champion.held_out))))


def _retention_set(champion: VersionFolder, ledgers: list[Ledger], *, with_base: bool) -> EvalSet:
    """The rows that the champion was judged on, to check that the candidate has not forgotten them.

    If data.validation_source moves on, the candidate trains on these rows and scores too well on them. They are used
    all the same, since retention can only reject, and they still catch a broken export.

    A classifier is held to its accuracy, since its loss on these rows rises with each label that it adds.
    """
    title = "rows that the champion was judged on"
    metrics = [ACCURACY] if champion.report().traits.is_classifier else []
    wanted = dict.fromkeys((CANDIDATE, CHAMPION, BASE) if with_base else (CANDIDATE, CHAMPION), metrics)
    unseen = EvalSet.of(title, champion.held_out, wanted, unseen_by=ledgers)
    if len(unseen.rows) >= FEWEST_ROWS_LEFT:
        return unseen
    return EvalSet.of(title, champion.held_out, wanted, unseen_by=[champion.ledger()])


def _asked_of_base(policy: Gate) -> list[str]:
    """The metrics to compute for the base model: only those on which it is a baseline.

    An untuned model generates long answers, which is slow.
    """
    return [policy.metric, *(c.metric for c in policy.checks if not c.data and _needs_baselines(c))]


def _needs_baselines(check: Check) -> bool:
    return check.max_regression is not None or check.metric == JUDGE


def scoring_dry_run(
    pipeline: Pipeline, eval_plan: EvalPlan, start: StartingPoint, held_out: Path, champion: VersionFolder | None
) -> ScoreJob | None:
    """A job that only checks whether the gate's scoring will fit in memory. The base stands in for the candidate.

    Scoring cuts no row short, so it may meet longer rows than training does. A pretrained model needs no check, since
    it is scored in windows of its training length.
    """
    if not pipeline.traits.writes_answers:
        return None
    policy = pipeline.gate
    context = context_length(start.rendering.tokenizer) or 2**31 - 1
    uncut = start.rendering.model_copy(update={"max_length": context})
    models = [ModelSpec(base=start.base, rendering=uncut, weights=None)]
    metrics = [(held_out, policy.metrics() + list(eval_plan.records.answers.reported_metrics))]
    metrics += [(records.table, [policy.checks[place].metric]) for place, records in eval_plan.check_sets.items()]
    if champion and champion.report().traits.writes_answers:
        models.append(Registry.of(pipeline).spec(champion, start.base))
        if _has_rows_to_retain(pipeline, champion):
            metrics.append((champion.held_out, []))

    def kind(names: list[str]) -> ScoreKind:
        return "answers" if needs_generation(names) else "loss"

    requests = [
        ScoreRequest(spec=model, kind=kind(names), records=records, output=Home.of(pipeline).results)
        for model in models
        for records, names in metrics
    ]
    return ScoreJob(
        requests=requests, max_new_tokens=policy.max_new_tokens, may_shard=pipeline.train.is_sharded, dry_run=True
    )
