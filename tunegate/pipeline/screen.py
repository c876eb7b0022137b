"""Refuses, before any training, new rows whose answers look broken."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tunegate.answers.base import Answers
from tunegate.answers.screening import FEWEST_ROWS, AnsweredRows, TextRows, diagnose_preferences
from tunegate.config.schema import Pipeline
from tunegate.data.accounting import place
from tunegate.data.ledger import Inventory
from tunegate.data.render import Examples
from tunegate.data.split import store_for_scoring
from tunegate.errors import InputError
from tunegate.evaluation.eval_set import EvalSet
from tunegate.evaluation.evaluator import Evaluator, StoredScores, scoring_worker
from tunegate.gate.findings import shown
from tunegate.gate.scores import ACCURACY, BASE, CHAMPION, LOSS, PREFERENCE_ACCURACY
from tunegate.pipeline.baseline import embeddings_of
from tunegate.records import Row, answer_of, has_expected_answer, prompt_of, record_of, records_of, sample_of
from tunegate.registry.history import GATE
from tunegate.registry.registry import Registry
from tunegate.registry.version import Version, VersionFolder
from tunegate.store import tables
from tunegate.store.files import atomic, remove
from tunegate.store.home import Home
from tunegate.store.tables import Keys, Mask
from tunegate.wording import excerpt, quoted
from tunegate.worker.parent import Worker

logger = logging.getLogger(__name__)
_SCORED_ROWS, _OLD_ROWS, _FILES = 300, 3000, 10
_QUOTED_ROWS = 5


@dataclass(frozen=True)
class BrokenRows:
    ids: Keys
    summary: str
    examples: list[str]


def screen_new_rows(pipeline: Pipeline, examples: Examples, champion: Version) -> None:
    """Raise if the new rows look broken. With `gate.check_new_rows` off, warn and close the undecided versions.

    Rows are new until a version has been trained on them, so a change that is meant is confirmed only once.
    """
    registry = Registry.of(pipeline)
    if not (pipeline.gate.check_new_rows or registry.snapshot().undecided):
        return
    folder = registry.folder(champion, repair=True)
    today = Inventory.of(examples.records, examples.usable_records())
    had = (registry.latest() or folder).inventory()
    new = today.ids[today.added_since(had) & today.added_since(folder.inventory())]
    new = np.setdiff1d(new, examples.records.hard_case_ids())
    if len(new) < FEWEST_ROWS or not _can_screen(pipeline, folder, examples):
        return
    with scoring_worker(pipeline) as worker:
        broken = find_broken_rows(pipeline, examples, new, folder, worker)
    if broken is None:
        remove(registry.home.refused)
    elif pipeline.gate.check_new_rows:
        _list_refused(registry.home, examples, broken.ids)
        advice = f"Mend them: all are listed in {registry.home.refused}\n"
        advice += "If the change is meant, run once with --set gate.check_new_rows=false"
        raise InputError("\n".join([broken.summary, *(f"  {line}" for line in broken.examples), advice]))
    else:
        logger.warning("%s The run goes on, since gate.check_new_rows is off.", broken.summary)
        with registry.writing() as writer:
            for number in writer.now.undecided:
                writer.close(number, "the new rows disagree with the old ones, so they are no evidence about it", GATE)


def find_broken_rows(
    pipeline: Pipeline, examples: Examples, new: Keys, champion: VersionFolder, worker: Worker
) -> BrokenRows | None:
    """The first batch of the new rows that looks broken: those refused before, those of one file, or all."""
    new = np.setdiff1d(new, examples.records.hard_case_ids())
    if not (len(new) and _can_screen(pipeline, champion, examples)):
        return None
    home = Home.of(pipeline)
    records = tables.read(examples.records.table)
    registry = Registry.of(pipeline)
    answers = examples.records.answers
    ids = tables.keys(records, "id")
    batches = list(_batches(records, np.isin(ids, new), _refused_before(home)))
    samples = [store_for_scoring(examples, ids[sample_of(ids, batch, _SCORED_ROWS)]) for batch in batches]
    specs, wanted = {CHAMPION: registry.spec(champion)}, {CHAMPION: list(answers.screening_metrics)}
    if pipeline.traits.has_relative_scores:
        specs[BASE], wanted[BASE] = registry.starting_spec(champion), []
    eval_sets = [_with_answers(table, wanted) for table in (champion.held_out, *samples)]
    evaluator = Evaluator(pipeline, specs, [], worker)
    (_, held_out), *scored = map(partial(_answered, answers), evaluator.score_sets(eval_sets))
    is_old = np.isin(ids, champion.ledger().trained.ids)
    trained = _rows(answers, list(records_of(records, sample_of(ids, is_old, _OLD_ROWS))))
    old = TextRows(np.append(trained.prompts, held_out.prompts), np.append(trained.expected, held_out.expected))
    if answers.has_classes:
        old = replace(old, embeddings=embeddings_of(pipeline, old.prompts.tolist(), worker))
    for batch, (rows, answered) in zip(batches, scored, strict=True):
        if old.embeddings is not None and len(rows):
            answered = replace(answered, embeddings=embeddings_of(pipeline, answered.prompts.tolist(), worker))
        if problem := _diagnose(answers, old, held_out, answered):
            files = excerpt(", ".join(dict.fromkeys(row["source"] for row in rows)), 120)
            summary = f"{batch.sum():,} new rows in {files} look broken: {problem}. {_figures(held_out, answered)}"
            return BrokenRows(ids[batch], summary, list(_examples(rows, answered)))
    return None


def _diagnose(answers: Answers, old: TextRows, held_out: AnsweredRows, new: AnsweredRows) -> str | None:
    if len(new.prompts) < FEWEST_ROWS or not len(held_out.prompts):
        return None
    return answers.diagnose(old, held_out, new) if new.prefers_chosen is None else diagnose_preferences(held_out, new)


def _can_screen(pipeline: Pipeline, champion: VersionFolder, examples: Examples) -> bool:
    """Whether the champion's scores can tell anything about these rows.

    A model that learns from a reward may word a right answer in its own way, so its loss on one says nothing.
    """
    is_imitating = pipeline.traits.reads != "prompts" or examples.records.answers.has_classes
    return pipeline.traits.is_chat and is_imitating and champion.report().method == pipeline.method


def _batches(records: pa.Table, new: Mask, refused: list[int]) -> Iterator[Mask]:
    """Yield the subsets of the new rows to test: those refused before, those of each large file, and then all.

    The narrower ones come first, since good rows would dilute the broken ones.
    """
    sources = records["source"].to_numpy()
    in_files = [new & (sources == source) for source, _ in Counter(sources[new]).most_common(_FILES)]
    narrower = (new & np.isin(tables.keys(records, "id"), refused), *in_files)
    yield from (batch for batch in narrower if FEWEST_ROWS <= batch.sum() < new.sum())
    yield new


def _with_answers(table: Path, wanted: dict[str, list[str]]) -> EvalSet:
    """A sample of the table's conversations that end in a written answer, for the champion to score."""
    found = EvalSet.of("rows", table, wanted)
    answered = (row for row in found.rows if answer_of(record := record_of(row)) and has_expected_answer(record))
    rows = sorted(answered, key=lambda row: row["id"])
    return found.model_copy(update={"rows": rows[:_SCORED_ROWS]})


def _rows(answers: Answers, records: list[Any]) -> TextRows:
    answered = [record for record in records if answer_of(record)]
    labels = [answers.normalise(answer_of(record)) for record in answered]
    return TextRows(np.array(list(map(prompt_of, answered)), object), np.array(labels, object))


def _answered(answers: Answers, stored: StoredScores) -> tuple[list[Row], AnsweredRows]:
    rows = list(tables.rows(tables.read(stored.rows)))
    scored = stored.scored()
    texts = _rows(answers, list(map(record_of, rows)))
    (totals, tokens) = scored.row_scores[LOSS, CHAMPION]
    given = scored.predictions.answers[CHAMPION] if scored.predictions else None
    preferences = scored.row_scores.get((PREFERENCE_ACCURACY, CHAMPION))
    prefers_chosen = None if preferences is None else preferences.totals > 0.5 * preferences.weights
    are_marked = any("is_good" in record_of(row) for row in rows)
    return rows, AnsweredRows(texts.prompts, texts.expected, totals / tokens, given, prefers_chosen, are_marked)


def _figures(held_out: AnsweredRows, new: AnsweredRows) -> str:
    if new.answers is None and new.prefers_chosen is None:
        before, now = (shown(LOSS, float(np.median(rows.losses))) for rows in (held_out, new))
        return f"The champion's median loss is {now} on them, and {before} on its held-out rows."
    before, now = (shown(ACCURACY, rows.right.mean()) for rows in (held_out, new))
    return f"The champion agrees with {now} of them, and with {before} of its held-out rows."


def _examples(rows: list[Row], answered: AnsweredRows) -> Iterator[str]:
    """The rows with the highest loss, in the order of their files."""
    worst = np.argsort(-answered.losses)[:_QUOTED_ROWS].tolist()
    for at in sorted(worst, key=lambda at: (rows[at]["source"], rows[at]["line"])):
        line = f"{place(rows[at]['source'], rows[at]['line'])}: {quoted(answered.prompts[at], 70)}"
        line += f" has {quoted(answered.expected[at], 60)}"
        if answered.answers is not None:
            line += f", and the champion says {quoted(answered.answers[at], 60)}"
        yield line


def _list_refused(home: Home, examples: Examples, ids: Keys) -> None:
    records = tables.read(examples.records.table).select(["source", "line", "id"])
    with atomic(home.refused) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(
            json.dumps(row) + "\n" for row in tables.rows(records, np.isin(tables.keys(records, "id"), ids))
        )


def _refused_before(home: Home) -> list[int]:
    lines = home.refused.read_text(encoding="utf-8").splitlines() if home.refused.exists() else []
    return [json.loads(line)["id"] for line in lines]
