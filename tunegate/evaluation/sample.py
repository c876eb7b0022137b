"""Scores versions on the random sample of the requests, beside the fallback's answers to them."""

import re
from collections import Counter
from functools import cached_property

import numpy as np
import pyarrow as pa

from tunegate.answers.base import Answers
from tunegate.answers.renaming import Renaming
from tunegate.config.schema import Pipeline
from tunegate.data.ingest import Records
from tunegate.data.ledger import RowKeys, seen_by
from tunegate.data.near_duplicates import near_duplicates
from tunegate.data.sources.traffic import form_of
from tunegate.evaluation.confidences import evidenced, usable_confidence
from tunegate.evaluation.eval_set import keys_beside
from tunegate.evaluation.evaluator import Evaluator
from tunegate.gate.judge import JudgeSummary, Pair
from tunegate.gate.takeover import PASSED_ON, OnSample, Proof, Sample, prove
from tunegate.records import Chat, Message, Row, answer_of, key, opening, prompt_of, record_of, serialize, with_masks
from tunegate.registry.version import VersionFolder
from tunegate.store import tables
from tunegate.store.tables import Keys, Mask

_FEWEST_OF_A_CALL = 10
MOST_JUDGED = 200
_WITH_A_DIGIT = re.compile(r"\b\w*?\d\w*")


class SampledRequests:
    def __init__(self, pipeline: Pipeline, records: Records, since: float) -> None:
        """Requests before `since` are from before a change."""
        assert records.traffic
        fallback = pipeline.endpoint.fallback
        assert fallback
        self._pipeline, self._records, data = pipeline, records, pipeline.data
        table = tables.read(records.traffic.sample)
        self._table = table.filter(table["at"].to_numpy() >= since)
        own = (row | {"source": "traffic", "line": 0, "labels": []} for row in tables.rows(self._table))
        self._rows = [with_masks(row, data.redact, data.system_prompt) for row in own]
        self.terms = Proof(
            fallback=fallback.model,
            max_disagreement=fallback.max_disagreement,
            confidence=pipeline.gate.confidence or 0.95,
            since=since,
            watched_from=self._rows[-1]["at"] if self._rows else since,
            sample=records.traffic.sample.stem,
        )

    def of_version(self, evaluator: Evaluator, model: str, folder: VersionFolder) -> OnSample:
        """`model` is the version's name in the evaluator."""
        is_covered = self._covered_by(folder)
        calls = sorted({row["call"] for row, own in zip(self._rows, is_covered, strict=True) if own})
        terms = self.terms.model_copy(update={"calls": calls, "is_free_text": not folder.answers().has_confidence})
        confidences, differs = np.full(len(self._rows), PASSED_ON), np.zeros(len(self._rows), bool)
        if calls and not terms.is_free_text:
            confidences, differs = self._answered(evaluator, model, folder, is_covered)
        sample = Sample(confidences, differs, self.messages, self._new_to(folder))
        proof = prove(sample.only(is_covered), terms)
        return OnSample(proof=proof, answered=sample.shares_answered(proof.threshold))

    def judged(self, evaluator: Evaluator, model: str, folder: VersionFolder) -> JudgeSummary | None:
        """What the judge makes of the version's free text beside the fallback's."""
        is_fair = self._new_to(folder) & self._covered_by(folder)
        fair = {own: row for own, row, fits in zip(self.messages, self._rows, is_fair, strict=True) if fits}
        rows = [row for row in fair.values() if row["is_usable"]][-MOST_JUDGED:]
        results = evaluator.results({(model, "answers"): rows})[model, "answers"]
        pairs = [
            Pair(record_of(row)["messages"][:-1], given[-1]["text"], answer_of(record_of(row)))
            for row in rows
            if (given := results[row["id"]])
        ]
        judge, server = evaluator.judge
        return JudgeSummary.of(judge.compare(pairs, server)) if pairs else None

    def _covered_by(self, folder: VersionFolder) -> Mask:
        """The requests of the calls that are common enough to judge. If it learnt from traffic, only of its own."""
        sizes, own = Counter(row["call"] for row in self._rows), folder.report().calls
        calls = [call for call, size in sizes.items() if size >= _FEWEST_OF_A_CALL and (call in own or not own)]
        return np.isin(np.array([row["call"] for row in self._rows], np.int64), calls)

    def _answered(
        self, evaluator: Evaluator, model: str, folder: VersionFolder, is_covered: Mask
    ) -> tuple[tables.Values, Mask]:
        """Each request's confidence, and whether its answer differs from the fallback's."""
        places, answers = np.flatnonzero(is_covered).tolist(), folder.answers()
        rows = [self._rows[at] for at in places]
        results = evaluator.results({(model, "confidences"): rows})[model, "confidences"]
        read = {at: given[-1] for at, row in zip(places, rows, strict=True) if (given := results[row["id"]])}
        found = evidenced(folder.path, [(record_of(self._rows[at]), answer) for at, answer in read.items()])
        wanted, rename = self._wanted(answers), Renaming(self._pipeline.data.rename)
        confidences, differs = np.full(len(self._rows), PASSED_ON), np.zeros(len(self._rows), bool)
        for (at, answer), given in zip(read.items(), found, strict=True):
            ours = rename(form_of(self._rows[at]["options"]).bare(given.text))
            differs[at] = not self._rows[at]["is_usable"] or answers.normalise(ours) != answers.normalise(wanted[at])
            # The endpoint allows more tokens, so it may well give an answer that was cut short here.
            confidences[at] = usable_confidence(answers, given) if answer["stopped"] else 1
        return confidences, differs

    def _wanted(self, answers: Answers) -> list[str]:
        """The fallback's answers. A label is in its own usual spelling, since the application is used to that."""
        rename = Renaming(self._pipeline.data.rename)
        wanted = [rename(form_of(row["options"]).bare(answer_of(record_of(row)))) for row in self._rows]
        usual = answers.respellings(wanted, (), is_declared=True) if answers.has_classes else {}
        return [usual.get(each, each) for each in wanted]

    def _new_to(self, folder: VersionFolder) -> Mask:
        seen = seen_by([folder.ledger()], self._keys)[: len(self._rows)]
        return ~np.isin(self.messages, self.messages[seen])

    @cached_property
    def _keys(self) -> RowKeys:
        return keys_beside(self._pipeline, self._table, [], self._records if self._records.grouped_by_prompt else None)

    @cached_property
    def messages(self) -> Keys:
        """One key for the requests whose prompts are near-duplicates, but for their numbers."""
        rows = list(map(_without_numbers, self._rows))
        if not rows:
            return np.empty(0, np.int64)
        return near_duplicates(pa.Table.from_pylist(rows), np.ones(len(rows), bool), merges_templates=True).clusters


def _without_numbers(row: Row) -> Row:
    chat = Chat(messages=[Message(role="user", content=_WITH_A_DIGIT.sub("0", prompt_of(record_of(row))))])
    return {"id": key(text := serialize(chat)), "group": key(opening(chat)), "record": text}
