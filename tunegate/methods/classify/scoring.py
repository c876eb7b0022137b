"""Scores classifiers: the loss of each record's answer, and the answer that the endpoint would give."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

from tunegate.answers.base import Answers
from tunegate.gate.metrics import Answer, Loss
from tunegate.methods.classify.embeddings import CachedEncoder
from tunegate.methods.classify.texts import unreadable
from tunegate.methods.classify.tunegate_classifier import Classifier, Floats, Prediction, text_of
from tunegate.methods.scoring import ModelSpec, ScoreJob
from tunegate.models.hardware import choose_device
from tunegate.records import answer_of, key

_UNKNOWN_LABEL_LOSS = -math.log(1e-6)
"""The loss of a label that the version does not have, and so the most that one label counts."""


def score_models(job: ScoreJob) -> None:
    assert job.cache
    encoders = dict[str, CachedEncoder]()
    for request in job.requests:
        spec = request.spec
        records = {id_: record for id_, record in request.read().items() if not unreadable(record)}
        texts = [text_of(record["messages"][:-1]) for record in records.values()]
        predictions = _predictions(spec, texts, job.cache, encoders) if texts else []
        results = _losses if request.kind == "loss" else _answers
        expected = list(map(answer_of, records.values()))
        request.store_results(dict(zip(records, results(spec.answers, expected, predictions), strict=True)))


def _predictions(
    spec: ModelSpec, texts: list[str], cache: Path, encoders: dict[str, CachedEncoder]
) -> list[Prediction]:
    """Their logits are at the steady temperature."""
    labels, are_sets = spec.answers.labels, spec.answers.are_sets
    if spec.weights is None:  # the baseline without training, which guesses
        guesses = ("[]" if are_sets else labels[key(text) % len(labels)] for text in texts)
        return [Prediction(guess, -math.inf, 0, np.zeros(len(labels), np.float32)) for guess in guesses]
    own = CachedEncoder(spec.base, spec.rendering.own["prefix"], cache, choose_device().kind, spec.weights)
    embed = encoders.setdefault(str(spec.weights), own)
    classifier = Classifier.read(spec.weights, labels, are_sets=are_sets)
    found = classifier.classify(texts, embed(texts))
    return [each._replace(logits=each.logits * classifier.head.steadying) for each in found]


def _answers(answers: Answers, expected: list[str], predictions: list[Prediction]) -> Iterator[Any]:
    for wanted, (text, log_probability, familiarity, _) in zip(expected, predictions, strict=True):
        found = Answer(text=text, expected=wanted.strip(), stopped=True)
        yield [found | {"log_probability": log_probability, "familiarity": familiarity}]


def _losses(answers: Answers, expected: list[str], predictions: list[Prediction]) -> Iterator[Any]:
    """An answer counts as one token. Its bytes are counted as for a chat model, so that the two can be compared."""
    columns = answers.columns()

    def loss(wanted: str, logits: Floats) -> float:
        members = answers.members(wanted)
        known = [columns[label] for label in members if label in columns]
        if answers.are_sets:
            losses = np.logaddexp(0, np.where(np.isin(np.arange(len(logits)), known), -logits, logits))
        else:
            losses = -log_softmax(logits)[known]
        return float(np.minimum(losses, _UNKNOWN_LABEL_LOSS).sum()) + _UNKNOWN_LABEL_LOSS * (len(members) - len(known))

    for wanted, prediction in zip(expected, predictions, strict=True):
        yield Loss(total=loss(wanted, prediction.logits), tokens=1, bytes=1 + len(wanted.strip().encode()))
