"""Fits a classifier's scope and head to rows whose features are given. Nothing here is random.

The head is a weighted sum of logistic regressions: two on the embeddings, with a weak and a strong penalty, and one on
the n-grams. The weights come from cross-validation, so they follow the data: few rows favour the encoder, a language
that it cannot read favours the n-grams, and noisy labels favour the strong penalty. They also set the temperature.
A sum of linear models is linear, so one model is stored.

Each label's name is one more training row. With four rows for each label of Banking77, that is worth two points.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import expit, log_softmax
from sklearn.preprocessing import normalize

from tunegate.answers.base import Answers
from tunegate.answers.spelling import as_words
from tunegate.errors import InputError
from tunegate.methods.classify.tunegate_classifier import (
    BUCKETS,
    Classifier,
    Floats,
    Head,
    Scope,
    Sparse,
    centred,
    count_ngrams,
    label_hashes,
    text_of,
)
from tunegate.records import Row, answer_of, record_of
from tunegate.store.tables import Keys, Mask, Values

Embed = Callable[[Sequence[str]], Floats]
_FOLDS, _ENOUGH_OUT_OF_FOLD = 5, 1500
_FEWEST_ROWS_WITH_AN_NGRAM = 2  # a rarer one may be a person's name
_MOST_NGRAMS, _MOST_NGRAM_WEIGHTS = 2**16, 2**23
_MOST_CELLS = 2 * 10**8
_ITERATIONS, _BIAS_SCALE = 200, 0.2
_PRIOR_SPREAD = 0.5
_STEADY_SPREAD = 0.7
"""Of the logits that the gate's loss is taken from, against that of the prior blend.

The fitted temperature changes each week, which changes no answer and moves the loss more than a week's rows do. At a
steady and somewhat high temperature, the loss follows the rows' margins, and a gain is proven sooner.
"""


class _Member(NamedTuple):
    """One of the head's regressions."""

    reads_ngrams: bool
    c: float
    """The inverse of its penalty, as in scikit-learn."""
    prior: float
    """Its weight until cross-validation says otherwise."""


_MEMBERS = (_Member(False, 50, 0.7), _Member(False, 2, 0.3), _Member(True, 50, 0.4))


class Blend(NamedTuple):
    weights: Values
    """One for each regression."""
    shift: float = 0
    """Of all logits."""
    steadying: float = 1
    """The factor that gives the logits their steady spread."""


def without_encoder(texts: Sequence[str]) -> Floats:
    return np.empty((len(texts), 0), np.float32)


@dataclass(frozen=True)
class TrainingSet:
    """The rows, followed by the labels' names."""

    labels: Sequence[str]
    are_sets: bool
    texts: list[str]
    targets: Mask
    """Of shape (rows, labels)."""
    folds: Keys
    """A group stays in one fold. The names are in none, which is -1."""
    counts: Sparse
    embeddings: Floats

    @classmethod
    def of(cls, rows: Sequence[Row], answers: Answers, embed: Embed) -> Self:
        """Rows whose one answer is no label are left out. The rows' order has no effect."""
        labels = answers.labels
        if len(rows) * len(labels) > _MOST_CELLS:
            raise InputError(
                f"With {len(labels):,} labels, a classifier takes at most {_MOST_CELLS // len(labels):,} rows.\n"
                "Set data.max_examples to that."
            )
        columns = answers.columns()
        texts, members, folds = [], [], []
        for row in sorted(rows, key=lambda row: row["id"]):
            record = record_of(row)
            own = [columns[label] for label in answers.members(answer_of(record)) if label in columns]
            if own or (answers.are_sets and answer_of(record)):
                texts.append(text_of(record["messages"][:-1]))
                members.append(own)
                folds.append(row["group"] % _FOLDS)
        texts += map(as_words, labels)
        members += [[at] for at in range(len(labels))]
        targets = np.zeros((len(texts), len(labels)), bool)
        for target, own in zip(targets, members, strict=True):
            target[own] = True
        all_folds = np.array(folds + [-1] * len(labels))
        return cls(labels, answers.are_sets, texts, targets, all_folds, count_ngrams(texts), embed(texts))

    def only(self, rows: Mask) -> Self:
        own = {name: getattr(self, name)[rows] for name in ("targets", "folds", "counts", "embeddings")}
        return replace(self, texts=[], **own)

    def cross_validation(self) -> Iterator[tuple[Self, Self]]:
        """The rows to fit on and the rows to score, for as many folds as give enough scored rows."""
        scored = 0
        for fold in np.unique(self.folds[self.folds >= 0]):
            if scored < _ENOUGH_OUT_OF_FOLD:
                yield self.only(self.folds != fold), self.only(self.folds == fold)
                scored += (self.folds == fold).sum()


def fit_classifier(rows: TrainingSet) -> Classifier:
    scope = fit_scope(rows)
    return Classifier(rows.labels, rows.are_sets, scope, fit_head(rows, scope, choose_blend(rows))[0])


def fit_scope(rows: TrainingSet) -> Scope:
    usual = []
    for fitted, scored in rows.cross_validation():
        scope = _scope(fitted)
        usual.append(scope.familiarity(scope.tfidf(scored.counts), scored.embeddings))
    return replace(_scope(rows), usual=np.sort(np.concatenate(usual)[:_ENOUGH_OUT_OF_FOLD]))


def _scope(rows: TrainingSet) -> Scope:
    frequencies = np.bincount(rows.counts.indices, minlength=BUCKETS)
    known = np.flatnonzero(frequencies >= _FEWEST_ROWS_WITH_AN_NGRAM)
    most = min(_MOST_NGRAMS, _MOST_NGRAM_WEIGHTS // len(rows.labels))
    known = np.sort(known[np.argsort(-frequencies[known], kind="stable")[:most]])
    idf = 1 + np.log((1 + len(rows.targets)) / (1 + np.append(frequencies[known], 0)))
    nothing = np.empty(0, np.float32)
    scope = Scope(known.astype(np.int32), idf.astype(np.float32), nothing, nothing, nothing)
    members = sparse.csr_array(np.column_stack([rows.targets, ~rows.targets.any(axis=1)]).T, dtype=np.float32)

    def centroids(sums: Floats) -> Floats:
        return np.ascontiguousarray(normalize(sums).T if sums.size else sums.T)

    return replace(
        scope,
        ngram_centroids=centroids((members @ scope.tfidf(rows.counts)).toarray()),
        embedding_centroids=centroids(members @ rows.embeddings),
    )


def choose_blend(rows: TrainingSet) -> Blend:
    """The blend with the least out-of-fold loss."""
    from scipy.optimize import minimize  # slow to import

    logits, targets = [], []
    for fitted, scored in rows.cross_validation():
        scope = _scope(fitted)
        tfidf = scope.tfidf(scored.counts)
        logits.append([head.logits(tfidf, scored.embeddings) for head, _ in _regressions(fitted, scope)])
        targets.append(scored.targets)
    members, wanted = np.concatenate(logits, axis=1), np.concatenate(targets)
    members = np.append(members, np.ones_like(members[:1]), axis=0).astype(float)
    prior = np.array([member.prior for member in _MEMBERS] + [0])

    def cost(blend: Values) -> tuple[float, Values]:
        loss, errors = _cross_entropy(np.tensordot(blend, members, 1), wanted, are_sets=rows.are_sets)
        distance = (blend - prior) / _PRIOR_SPREAD
        return loss + distance @ distance / 2, np.tensordot(members, errors) + distance / _PRIOR_SPREAD

    bounds = [*[(0.02, None)] * len(_MEMBERS), (None, None)]
    blend: Values = minimize(cost, prior, jac=True, bounds=bounds).x
    usual, own = (float(np.tensordot(each, members, 1).std(axis=1).mean()) for each in (prior, blend))
    return Blend(blend[:-1], blend[-1], 1 if rows.are_sets or not own else _STEADY_SPREAD * usual / own)


def fit_head(rows: TrainingSet, scope: Scope, blend: Blend) -> tuple[Head, list[float]]:
    """The head, and the mean loss at each step of the solver on the first regression that has features."""
    heads, curves = zip(*_regressions(rows, scope), strict=True)

    def blended(name: str) -> Floats:
        return np.tensordot(blend.weights.astype(np.float32), [getattr(head, name) for head in heads], 1)

    weights: dict[str, Any] = {name: blended(name) for name in ("embedding_weights", "ngram_weights")}
    bias = blended("bias") + np.float32(blend.shift)
    head = replace(heads[0], **weights, bias=bias, steadying=np.array([blend.steadying], np.float32))
    return head, curves[0 if rows.embeddings.size else -1]


def _regressions(rows: TrainingSet, scope: Scope) -> Iterator[tuple[Head, list[float]]]:
    mean, count = rows.embeddings.mean(axis=0), len(rows.labels)
    empty = Head(
        labels=label_hashes(rows.labels),
        mean=mean,
        embedding_weights=np.zeros((len(mean), count), np.float32),
        ngram_weights=np.zeros((len(scope.buckets), count), np.float32),
        bias=np.zeros(count, np.float32),
        steadying=np.ones(1, np.float32),
        probe=np.empty(0, np.float32),
    )
    for member in _MEMBERS:
        features = scope.tfidf(rows.counts) if member.reads_ngrams else centred(rows.embeddings, mean)
        if not features.shape[1]:
            yield empty, []
            continue
        weights, bias, losses = _logistic_regression(features, rows.targets, member.c, are_sets=rows.are_sets)
        own: dict[str, Any] = {"ngram_weights" if member.reads_ngrams else "embedding_weights": weights}
        yield replace(empty, bias=bias, **own), losses


def _logistic_regression(
    features: Any, targets: Mask, c: float, *, are_sets: bool
) -> tuple[Floats, Floats, list[float]]:
    """Weights, bias and the curve of the loss, by L-BFGS from zero.

    scikit-learn's solver fits sets one label at a time, and takes its steps in float64.
    """
    import torch

    parameters = torch.zeros(features.shape[1] + 1, targets.shape[1])
    weights, bias = parameters.numpy()[:-1], parameters.numpy()[-1]  # views, which follow the solver's steps
    transposed = features.T.tocsr() if sparse.issparse(features) else features.T
    losses = list[float]()

    def product(left: Any, right: Floats) -> Floats:
        """Dense products go through torch, since numpy's threads would compete with the solver's."""
        found: Floats = (
            left @ right if sparse.issparse(left) else (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()
        )
        return found

    def objective() -> float:
        loss, errors = _cross_entropy(product(features, weights) + _BIAS_SCALE * bias, targets, are_sets=are_sets)
        gradient = np.vstack([product(transposed, errors) + weights / c, _BIAS_SCALE * errors.sum(axis=0)])
        parameters.grad = torch.from_numpy(gradient).div_(len(targets))
        losses.append(loss / len(targets))
        return (loss + float(parameters[:-1].square().sum()) / (2 * c)) / len(targets)

    torch.optim.LBFGS(
        [parameters], max_iter=_ITERATIONS, history_size=8, line_search_fn="strong_wolfe", tolerance_change=1e-6
    ).step(objective)
    return weights, _BIAS_SCALE * bias, losses


def _cross_entropy(logits: Any, targets: Mask, *, are_sets: bool) -> tuple[float, Any]:
    """The summed loss, and its gradient with respect to the logits."""
    if are_sets:
        return float(np.logaddexp(0, np.where(targets, -logits, logits)).sum(dtype=float)), expit(logits) - targets
    log_probabilities = log_softmax(logits, axis=1)
    return -float(log_probabilities[targets].sum(dtype=float)), np.exp(log_probabilities) - targets
