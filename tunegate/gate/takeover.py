"""Proves a threshold of confidence above which a version may answer in the fallback's place, and watches that it holds.

**The proof.** A request *differs* if the version would answer it, and otherwise than the fallback. Lowering the
threshold can only add such requests. So the thresholds are tested from the highest down, each with an exact binomial
bound, and the last that passes is taken. That is fixed-sequence testing, as in "Learn then Test", and needs no
correction for the many thresholds. It spends half of the error rate, because the gate then favours the versions whose
sample was lucky.

Repeats can count against a version, and never for it. The number of observations is that of the distinct messages which
the version has not trained on. The rate is the higher of that among those messages and that among all requests.

**The watch.** While a version serves, each sampled request is a bet that the bound is broken. The stake is spread over
all the requests at which a change may have begun, so that a long good past does not hide one. While the bound holds,
the wealth is a supermartingale, and by Ville's inequality it ever grows k-fold with a chance of at most 1 in k.

That test is slow to be sure of a small excess. So the threshold is also proven anew on the latest requests alone, while
these are a third above the bound, or while clearly fewer of them reach it than did in the proof. The latter is what new
topics look like, and shows long before their mistakes do. This can only raise the threshold.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field
from scipy.special import betaincinv, logsumexp

from tunegate.config.servers import Fallback
from tunegate.gate.scores import TAKEOVER, RowScores, ScoredSet
from tunegate.store.files import Stored
from tunegate.store.tables import Keys, Mask, Values
from tunegate.wording import counted

PASSED_ON = -1.0
"""In place of the confidence, for a request that the version answers at no threshold."""
_FINEST = 1e-6  # a confidence depends on its batch by about this much
_EXCESSES = (1.5, 2.5, 5, 12)
"""The bets: by what factor the odds of a differing answer exceed the bound's."""
_USUAL_START = 500
"""Half of the stake is on a change within this many sampled requests."""
_RECENT_DIFFERENCES = 15
"""The latest requests are so many that the bound allows this many of them to differ."""
_TOO_MANY_DIFFERENCES = 20
_SHIFT = 2.3
"""In standard errors, which chance exceeds once in a hundred."""


class Proof(BaseModel):
    """What the random sample shows of a version."""

    fallback: str
    """The model that it was compared with."""
    max_disagreement: float
    confidence: float
    calls: list[int] = Field(default_factory=list)
    """The kinds of call that it holds for."""
    since: float = 0.0
    """Earlier requests are from before a change, and no evidence."""
    watched_from: float = 0.0
    """The end of the sample when the version first got a threshold, or first after a breach."""
    sample: str = ""
    """The digest of the sampled requests."""
    is_free_text: bool = False
    """If so, it gets no threshold."""
    requests: int = 0
    messages: int = 0
    """The distinct ones among the requests that the version has not trained on."""
    threshold: float | None = None
    share: float = 0.0
    """Of the requests, those that reach the threshold."""
    disagreement: float = 0.0
    """At the threshold. Without one, if the version answered all that it can."""
    at_most: float = 1.0

    def holds_for(self, settings: Fallback) -> bool:
        is_tight_enough = self.at_most <= settings.max_disagreement
        return self.threshold is not None and self.fallback == settings.model and is_tight_enough

    def __str__(self) -> str:
        bound, sample = percent(self.max_disagreement), counted(self.requests, "sampled request")
        if self.messages < self.requests:
            sample += f", with {counted(self.messages, 'distinct new message')}"
        if self.threshold is not None:
            return (
                f"from a confidence of {self.threshold:.3g} it answers {self.share:.0%} of the requests, and "
                f"{percent(self.disagreement)} of all differ from the fallback's: provably at most {bound}, on {sample}"
            )
        if self.messages < (needed := fewest_messages(self.max_disagreement, self.confidence)):
            return f"it takes over nothing yet: a bound of {bound} needs {needed:,} messages, and there are {sample}"
        return (
            f"it takes over nothing: on {sample}, {percent(self.disagreement)} of its answers differ from the "
            f"fallback's, and no threshold proves a bound of {bound}"
        )


class Takeover(Stored):
    """What a version may answer in the fallback's place, in a tag of the version."""

    proof: Proof | None = None
    is_approved: bool = False
    """Whether a person has let free text take over, with this version or with a champion before it."""


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


@dataclass(frozen=True)
class Sample:
    """A version's answers to sampled requests."""

    confidences: Values
    differs: Mask
    messages: Keys
    """The same for repeats and near-duplicates."""
    is_new: Mask
    """Whether the version has trained on nothing like it."""

    @classmethod
    def of_distinct(cls, confidences: Values, differs: Mask) -> Self:
        return cls(confidences, differs, np.arange(len(differs)), np.ones(len(differs), bool))

    def only(self, rows: Mask) -> "Sample":
        return Sample(*(each[rows] for each in vars(self).values()))

    def shares_answered(self, threshold: float | None) -> dict[int, float]:
        """For each new message, the share of its requests that reach the threshold."""
        new = self.only(self.is_new)
        messages, member_of, sizes = np.unique(new.messages, return_inverse=True, return_counts=True)
        answered = np.bincount(member_of, new.confidences >= (math.inf if threshold is None else threshold), len(sizes))
        return dict(zip(messages.tolist(), (answered / sizes).tolist(), strict=True))


def fewest_messages(bound: float, confidence: float) -> int:
    """How many it takes to prove the bound, if none differs."""
    return math.ceil(math.log((1 - confidence) / 2) / math.log(1 - bound))


def prove(sample: Sample, terms: Proof) -> Proof:
    """Fill in the lowest threshold at which the sample proves the bound of `terms`."""
    _, member_of, sizes = np.unique(sample.messages, return_inverse=True, return_counts=True)
    votes = sample.is_new / sizes[member_of]
    requests, messages = len(votes), round(votes.sum())
    order = np.argsort(-sample.confidences, kind="stable")[: (sample.confidences > PASSED_ON).sum()]
    descending, differs = sample.confidences[order], sample.differs[order]
    counts = {"requests": requests, "messages": messages}
    if not (messages and len(order)):
        return terms.model_copy(update=counts)

    rates = np.maximum((differs * votes[order]).cumsum() / messages, differs.cumsum() / requests)
    errors = np.ceil(rates * messages - 1e-9)
    bounds = np.where(errors < messages, betaincinv(errors + 1, messages - errors, (1 + terms.confidence) / 2), 1)
    is_cut = np.append(descending[:-1] - descending[1:] > _FINEST, True)  # no threshold parts equal confidences
    if not len(proven := np.flatnonzero(is_cut & (bounds <= terms.max_disagreement))):
        return terms.model_copy(update=counts | {"disagreement": float(rates[-1])})
    at = int(proven[-1])
    found = {"threshold": descending[at] - _FINEST / 2, "disagreement": rates[at], "at_most": bounds[at]}
    return terms.model_copy(update=counts | {"share": (at + 1) / requests} | {k: float(v) for k, v in found.items()})


class OnSample(BaseModel):
    """A version's proof, with what the gate compares two versions by."""

    proof: Proof
    answered: dict[int, float]
    """As `Sample.shares_answered`."""


def as_scores(versions: Mapping[str, OnSample]) -> ScoredSet:
    """The share that each version answers, on the messages that are new to all of them."""
    messages = sorted(set.intersection(*(set(each.answered) for each in versions.values())))
    scores = {
        (TAKEOVER, model): RowScores(np.array([own.answered[each] for each in messages]), np.ones(len(messages)))
        for model, own in versions.items()
    }
    return ScoredSet("sampled requests", np.array(messages, np.int64), scores)


class Breach(NamedTuple):
    since: float
    """The time of the request at which the change most likely began."""
    differing: int
    requests: int
    """From then until the test was sure."""

    def sentence(self, version: int) -> str:
        return (
            f"The bound of version {version} is broken: it differed from the fallback on {self.differing:,} of "
            f"{counted(self.requests, 'sampled request')}. The traffic or the large model has changed. The fallback "
            "answers every request, until a run has proven a new threshold."
        )


class Watch(NamedTuple):
    """What the sample has shown since a proof."""

    threshold: float | None = None
    """The one to answer by now. None if every request goes to the fallback."""
    proven: float | None = None
    """The proof's own, while that is in force."""
    breach: Breach | None = None
    requests: int = 0
    differing: int = 0


def watch(proof: Proof, times: Values, trials: Sample, thresholds: Values) -> Watch:
    """The `trials` are the sampled requests that the version has answered too, oldest first.

    The test holds each against the threshold that was proven before it came, since a later one was chosen by it.
    """
    assert proof.threshold is not None
    is_later = times > proof.watched_from
    was_wrong = (trials.differs & (trials.confidences >= thresholds))[is_later]
    found = Watch(requests=len(was_wrong), differing=int(was_wrong.sum()))
    if breach := _breach(proof, times[is_later], was_wrong):
        return found._replace(breach=breach)
    recent = trials.only(np.arange(len(times))[::-1] < _RECENT_DIFFERENCES / proof.max_disagreement)
    if not _has_shifted(proof, recent):
        return found._replace(threshold=proof.threshold, proven=proof.threshold)
    anew = prove(recent, proof.model_copy(update={"threshold": None})).threshold
    return found._replace(threshold=None if anew is None else max(anew, proof.threshold), proven=proof.threshold)


def _has_shifted(proof: Proof, recent: Sample) -> bool:
    assert proof.threshold is not None
    is_answered = recent.confidences >= proof.threshold
    if (recent.differs & is_answered).sum() > _TOO_MANY_DIFFERENCES:
        return True
    if len(is_answered) + 1 < _RECENT_DIFFERENCES / proof.max_disagreement:
        return False
    pooled = (proof.share + is_answered.mean()) / 2
    error = math.sqrt(pooled * (1 - pooled) * (1 / len(is_answered) + 1 / proof.requests))
    return bool(proof.share - is_answered.mean() > _SHIFT * error)


def _breach(proof: Proof, times: Values, is_wrong: Mask) -> Breach | None:
    factors = np.array(_EXCESSES)[:, None]
    steps = np.log(np.where(is_wrong, factors, 1) / (1 + (factors - 1) * proof.max_disagreement))
    after = steps.cumsum(axis=1)
    before = after - steps
    unstaked = _USUAL_START / (_USUAL_START + np.arange(len(times) + 1))
    by_start = np.logaddexp.accumulate(np.log(-np.diff(unstaked)) - before, axis=1)
    wealth = np.logaddexp(logsumexp(after + by_start, axis=0, b=1 / len(factors)), np.log(unstaked[1:]))
    if not len(alarms := np.flatnonzero(wealth >= -math.log(1 - proof.confidence))):
        return None
    end = int(alarms[0])
    start = int((after[:, [end]] - before[:, : end + 1]).max(axis=0).argmax())
    return Breach(float(times[start]), int(is_wrong[start : end + 1].sum()), end + 1 - start)
