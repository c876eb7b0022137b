"""Has the candidate, the champion and the base model scored on rows that none of them trained on."""

import logging
from itertools import chain
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from tunegate.champion.mirror import Mirror
from tunegate.champion.version import Version, VersionFolder
from tunegate.config.schema import Gate, Pipeline
from tunegate.data.records import RECORDS
from tunegate.gate.scores import BASE, CANDIDATE, CHAMPION, Scores
from tunegate.gate.verdict import Verdict, decide
from tunegate.identity import Identity
from tunegate.methods.jobs import Contender, ScoreJob
from tunegate.store import tables
from tunegate.wording import counted
from tunegate.worker import parent as worker

logger = logging.getLogger(__name__)


class Contest(BaseModel):
    scores: Path
    champion: int | None
    held_out: Path
    retained: Path | None
    """The rows that the champion was judged on."""

    def verdict(self, policy: Gate) -> Verdict:
        rivals = [] if self.champion is None else [CHAMPION]
        today = Scores.read(self.scores, self.held_out, [CANDIDATE, *rivals, BASE])
        if left_out := len(tables.read(self.held_out)) - len(today):
            logger.warning(
                "The champion cannot read %s, which no model is judged on.", counted(left_out, "held-out row")
            )
        retained = Scores.read(self.scores, self.retained, [CANDIDATE, CHAMPION]) if self.retained else None
        return decide(policy, today, champion=self.champion, retained=retained)


def hold_contest(pipeline: Pipeline, identity: Identity, candidate: Version) -> Contest:
    """The champion is looked up now, since it may have changed while the candidate trained."""
    mirror = Mirror(pipeline)
    champion = mirror.champion(repair=True)
    folders = {CANDIDATE: mirror.folder(candidate, repair=True)}
    if champion:
        folders[CHAMPION] = mirror.folder(champion)
    tuned, place = list(folders.values()), mirror.home.tables
    held_out = _unseen(folders[CANDIDATE].held_out, tuned, place)
    checks_retention = champion and pipeline.gate.retention is not None
    retained = _unseen(folders[CHAMPION].held_out, tuned, place) if checks_retention else None

    contenders = {name: folder.contender(identity.base) for name, folder in folders.items()}
    contenders[BASE] = Contender(base=identity.base, rendering=identity.rendering, adapter=None)
    job = ScoreJob(contenders=contenders, records=_union(held_out, retained, place), output=place)
    scores = worker.score(pipeline.method, job, mirror.home.log)
    return Contest(scores=scores, champion=champion.number if champion else None, held_out=held_out, retained=retained)


def _unseen(records: Path, models: list[VersionFolder], place: Path) -> Path:
    table = tables.read(records)
    ids, groups = tables.keys(table, "id"), tables.keys(table, "group")
    seen = np.any([model.ledger().saw(ids, groups) for model in models], axis=0)
    return tables.store(place, RECORDS, tables.select(table, ~seen))


def _union(first: Path, second: Path | None, place: Path) -> Path:
    if second is None:
        return first
    one, other = tables.read(first), tables.read(second)
    new = ~np.isin(tables.keys(other, "id"), tables.keys(one, "id"))
    return tables.store(place, RECORDS, chain(one.to_batches(), tables.select(other, new)))
