"""Scores a large model's answers beside a version's, on people's labels and on the same rows."""

import json
import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from tunegate.answers.renaming import Renaming
from tunegate.chat_server import ChatServer, Request, wire_messages
from tunegate.config.metrics import JUDGE, LIKELIHOODS
from tunegate.config.schema import Pipeline
from tunegate.config.servers import Server
from tunegate.data.profile import without_system_prompt
from tunegate.data.sources.traffic import form_of
from tunegate.errors import InputError
from tunegate.evaluation.confidences import evidenced, usable_confidence
from tunegate.evaluation.eval_set import EvalSet
from tunegate.evaluation.evaluator import Evaluator, StoredScores
from tunegate.gate.findings import figures, on_rows, spoken
from tunegate.gate.metrics import Answer, load_metric, turns_of
from tunegate.gate.scores import CANDIDATE, RowScores, ScoredSet
from tunegate.gate.statistics import Estimate, compare
from tunegate.records import Row, answer_of, record_of, trained_turns, with_system_prompt
from tunegate.registry.version import Version, VersionFolder
from tunegate.store import tables
from tunegate.store.home import Home
from tunegate.store.tables import Mask
from tunegate.store.traffic import Traffic

logger = logging.getLogger(__name__)
AGAINST, THE_FALLBACK = "against", "fallback"


class Against(BaseModel):
    name: str
    """The column, or the fallback's model."""
    unanswered: int
    """The rows that it has no answer to, which are left out for all."""
    gain: Estimate
    """The version's over it."""
    passed_on: Estimate | None = None
    """The same on the rows that the version would pass on."""
    findings: list[str]


class Rival(NamedTuple):
    name: str
    answers: dict[int, str]
    """By the row's id."""

    @classmethod
    def of(
        cls, pipeline: Pipeline, against: str, eval_set: EvalSet, version: Version, folder: VersionFolder
    ) -> "Rival":
        """It answers once, so a row with several answers has none of its."""
        rows = [row for row in eval_set.rows if len(trained_turns(record_of(row))) == 1]
        if against == THE_FALLBACK:
            name, texts = _ask_fallback(pipeline, rows, version, folder)
        else:
            name, texts = against, [row["labels"][eval_set.slice_by.index(against)] for row in rows]
        rename = Renaming(pipeline.data.rename)
        spelt = folder.answers().respellings(filter(None, texts), (), is_declared=True)
        answers = {row["id"]: rename(spelt.get(text, text)) for row, text in zip(rows, texts, strict=True) if text}
        if not answers:
            raise InputError(f"--against: {name} has no answer to any of the {eval_set.title}.")
        return cls(name, answers)


def _ask_fallback(
    pipeline: Pipeline, rows: list[Row], version: Version, folder: VersionFolder
) -> tuple[str, list[str]]:
    """It is called as the application calls it, with the system prompt and the schema of a logged request."""
    if not (fallback := pipeline.endpoint.fallback):
        raise InputError(f"--against fallback: {pipeline.name} has no endpoint.fallback. Set that, or name a column.")
    traffic, proof = Traffic.of(pipeline), version.takeover.proof
    calls = (proof.calls if proof else []) or folder.report().calls or list(traffic.commonest_calls(1))
    logged = list(traffic.passed_on(1, calls, only_usable=True))
    if not (logged or folder.profile().system_prompt):
        logger.warning("No request is logged yet, so the fallback is asked without your application's system prompt.")
    chat = logged[0].chat if logged else {"messages": []}
    system = [each for each in chat["messages"] if each["role"] == "system"]
    form = form_of(json.dumps(chat.get("options", {})))

    def request(row: Row) -> Request:
        record = without_system_prompt(record_of(row)) if system else record_of(row)
        messages = with_system_prompt([*system, *record["messages"][:-1]], folder.profile().system_prompt)
        tools = {"tools": record["tools"]} if "tools" in record else {}
        return {"messages": wire_messages(messages)} | tools | dict(form.options)

    settings = Server(**fallback.model_dump(include=set(Server.model_fields)))
    replies = ChatServer(settings, "endpoint.fallback", Home.of(pipeline).replies).ask(list(map(request, rows)))
    texts = [form.content({"content": each.text, "tool_calls": each.tool_calls}) for each in replies]
    return fallback.model, [
        text if answer_of(record_of(row)).startswith("{") else form.bare(text)
        for row, text in zip(rows, texts, strict=True)
    ]


def with_rival(pipeline: Pipeline, stored: StoredScores, rival: Rival) -> ScoredSet:
    """The scores with the rival's, in each metric of answers that the version has."""
    scored, rows, answers = stored.scored(), list(tables.rows(tables.read(stored.rows))), stored.answers

    def given(row: Row) -> Answer:
        expected = answer_of(record_of(row)).strip()
        return Answer(
            text=answers.as_judged(rival.answers[row["id"]], expected, Renaming({})), expected=expected, stopped=True
        )

    turns = [turns_of(record_of(row), [given(row)], answers.normalise)[0] for row in rows]
    row_scores = dict(scored.row_scores)
    for metric, model in scored.row_scores:
        if model == CANDIDATE and metric not in (*LIKELIHOODS, *pipeline.traits.row_scores, JUDGE):
            totals = np.fromiter(map(load_metric(metric, pipeline.root), turns), float)
            row_scores[metric, AGAINST] = RowScores(totals, scored.row_scores[metric, model].weights)
    assert scored.predictions
    texts = np.array([answers.normalise(turn.text) for turn in turns], object)
    predictions = replace(scored.predictions, answers=scored.predictions.answers | {AGAINST: texts})
    return replace(scored, row_scores=row_scores, predictions=predictions)


def passed_on_rows(evaluator: Evaluator, stored: StoredScores, version: Version, folder: VersionFolder) -> Mask | None:
    """The rows that the version would leave to the fallback. None if it has no threshold."""
    threshold = version.takeover.proof.threshold if version.takeover.proof else None
    if threshold is None:
        return None
    rows, answers = list(tables.rows(tables.read(stored.rows))), folder.answers()
    results = evaluator.results({(CANDIDATE, "confidences"): rows})[CANDIDATE, "confidences"]
    read: dict[int, Any] = {at: (record_of(row), own[-1]) for at, row in enumerate(rows) if (own := results[row["id"]])}
    found = np.ones(len(rows), bool)
    found[list(read)] = [
        usable_confidence(answers, each) < threshold for each in evidenced(folder.path, [*read.values()])
    ]
    return found


def compare_with_rival(
    scored: ScoredSet, metric: str, rival: Rival, passed_on: Mask | None, confidence: float, unanswered: int
) -> Against:
    def compared(own: ScoredSet, title: str) -> tuple[Estimate, str]:
        found = compare(own.scores(metric, CANDIDATE, AGAINST), AGAINST, confidence)
        ours, theirs = figures(metric, found.candidate, found.baseline or 0)
        verdict = "provably better than" if found.at_least > 0 else "provably worse than" if found.at_most < 0 else None
        relation = f"is {verdict} {rival.name}" if verdict else f"cannot be told from {rival.name}"
        return (
            found,
            f"The version {relation} {on_rows(found.rows, title)}: {spoken(metric)} is {ours} against {theirs}.",
        )

    gain, sentence = compared(scored, "rows")
    found = Against(name=rival.name, unanswered=unanswered, gain=gain, findings=[sentence])
    if passed_on is not None and passed_on.any():
        found.passed_on, sentence = compared(scored.only(passed_on), "rows that it would pass on")
        advice = " Passing them on makes the answers worse, so consider a higher endpoint.fallback.max_disagreement."
        found.findings.append(sentence + (advice if found.passed_on.at_least > 0 else ""))
    return found
