"""Judges the undecided versions again, with the rows that have arrived since each was trained.

A version is undecided if there were too few held-out rows to prove its gain. When a run's own candidate does not pass,
up to `gate.wait` such versions get another look in their sequential test, newest first. Each is compared with the
champion on its unchanged held-out rows plus the rows that were added later, leaving out all that either model has
trained on. The gate accounts for the repeated looks by alpha spending.

Before a pass is accepted, the later rows are screened for broken answers. The first version that passes ends the
search. Nothing is recorded here: `promote.py` acts on the judgements.
"""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np
from pydantic import BaseModel

from tunegate.config.schema import Pipeline
from tunegate.data.render import Examples
from tunegate.data.split import UsableRows, store_for_scoring
from tunegate.errors import explained
from tunegate.evaluation.comparison import Comparison, compare_models
from tunegate.evaluation.evaluator import scoring_worker
from tunegate.gate.verdict import Verdict, decide
from tunegate.pipeline.fingerprint import RunPlan
from tunegate.pipeline.prepare import on_its_device, render_records
from tunegate.pipeline.screen import find_broken_rows
from tunegate.registry.registry import Registry
from tunegate.registry.version import Version, VersionFolder
from tunegate.store.tables import Mask
from tunegate.worker.parent import Worker

logger = logging.getLogger(__name__)
_MOST_LATER_GROUPS = 2000


class Judgement(BaseModel):
    comparison: Comparison
    verdict: Verdict

    @property
    def version(self) -> Version:
        return self.comparison.candidate


def revisit_undecided(pipeline: Pipeline, plan: RunPlan, candidate: Judgement) -> list[Judgement]:
    """The new judgements, newest version first, up to the first that passes.

    A version that cannot be scored stays undecided, so that it never holds up the candidate.
    """
    registry = Registry.of(pipeline)
    champion = candidate.comparison.champion
    now = registry.snapshot()
    numbers = [number for number in reversed(now.undecided) if number != candidate.version.number]
    numbers = numbers[: pipeline.gate.wait]
    if not (champion and numbers):
        return []
    examples = render_records(pipeline, plan.eval_plan.records, plan.rendering, on_its_device(pipeline))
    judgements = []
    with scoring_worker(pipeline) as worker:
        evidence = _LaterEvidence(
            pipeline, registry, plan, examples, UsableRows.of(examples, pipeline), champion, worker
        )
        for number in numbers:
            try:
                judgement = evidence.judge(now.versions[number])
            except Exception as error:
                logger.warning(
                    "Version %d could not be judged again, and stays undecided. %s", number, explained(error)
                )
                continue
            if judgement:
                judgements.append(judgement)
                if judgement.verdict.passed:
                    break
    return judgements


@dataclass(frozen=True)
class _LaterEvidence:
    """Today's rows, as evidence about earlier versions."""

    pipeline: Pipeline
    registry: Registry
    plan: RunPlan
    examples: Examples
    rows: UsableRows
    champion: Version
    worker: Worker

    def judge(self, version: Version) -> Judgement | None:
        """Run the gate on an undecided version with the later rows.

        Returns None if there is no new evidence, if the method or the champion has changed, or if the version would
        pass on rows that look broken.
        """
        pipeline = self.pipeline
        folder = self.registry.folder(version, repair=True)
        champion = self.registry.folder(self.champion)
        held_out, later = self._unseen(folder, champion)
        if not later.any() or folder.report().method != pipeline.method:
            return None
        table = store_for_scoring(self.examples, self.rows.keys.ids[held_out | later])
        compare = partial(
            compare_models, pipeline, self.plan.eval_plan, self.plan, version, self.worker, later_rows=table
        )
        comparison = compare(with_highlights=False)
        verdict = decide(comparison.policy, comparison.evidence())
        is_same_look = verdict.looks and verdict.looks == comparison.looks.get(version.number)
        if is_same_look or verdict.baseline != self.champion.number:
            return None
        if verdict.passed:
            if broken := find_broken_rows(pipeline, self.examples, self.rows.keys.ids[later], champion, self.worker):
                logger.warning("Version %d stays undecided. %s", version.number, broken.summary)
                return None
            comparison = compare(with_highlights=True)
        return Judgement(comparison=comparison, verdict=verdict)

    def _unseen(self, folder: VersionFolder, champion: VersionFolder) -> tuple[Mask, Mask]:
        """The version's held-out rows that are still as they were, and the rows that arrived after it.

        A relabelled row is neither, since a broken export changes old rows too.
        """
        rows, had = self.rows, folder.inventory()
        unseen = rows.unseen_by([folder.ledger(), champion.ledger()])
        later = unseen & rows.inventory.added_since(had)
        sampled = np.unique(rows.keys.clusters[later])[: self.pipeline.split.max_groups or _MOST_LATER_GROUPS]
        return unseen & ~rows.inventory.absent_from(had), later & np.isin(rows.keys.clusters, sampled)
