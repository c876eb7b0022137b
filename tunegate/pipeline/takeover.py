"""Keeps the champion's threshold up to date: by the watch between runs, and by a new proof in each run."""

import numpy as np

from tunegate.config.schema import Pipeline
from tunegate.data.ingest import Records
from tunegate.evaluation.evaluator import Evaluator
from tunegate.evaluation.sample import SampledRequests
from tunegate.gate.scores import CHAMPION
from tunegate.gate.takeover import PASSED_ON, Proof, Watch, watch
from tunegate.registry.registry import Registry
from tunegate.registry.version import Version
from tunegate.store.traffic import Traffic

_TERMS = {"fallback", "max_disagreement", "confidence", "since", "sample"}


def watched(pipeline: Pipeline, traffic: Traffic, version: int, proof: Proof | None) -> Watch:
    """Whether a version's proof still holds, by the log. The endpoint, a run and `status` all ask this."""
    if not (proof and pipeline.endpoint.fallback and proof.holds_for(pipeline.endpoint.fallback)):
        return Watch(None)
    trials = traffic.trials(version, proof.calls, proof.since)
    confidences = [PASSED_ON if each.out_of_scope or each.confidence is None else each.confidence for each in trials]
    differs = np.array([bool(each.differs) for each in trials], bool)
    return watch(proof, np.array([each.at for each in trials]), np.array(confidences), differs)


def renew_proof(pipeline: Pipeline, records: Records, champion: Version) -> Proof | None:
    """Prove the champion's threshold on today's sample. Returns the proof if it is news.

    After a breach, only the requests since the change are evidence. Otherwise the watch goes on, or frequent runs
    would never let it become sure.
    """
    registry, before = Registry.of(pipeline), champion.takeover.proof
    found = watched(pipeline, Traffic.of(pipeline), champion.number, before)
    since = found.breach.since if found.breach else before.since if before else 0
    sample = SampledRequests(pipeline, records, since)
    if before and not found.breach and before.model_dump(include=_TERMS) == sample.terms.model_dump(include=_TERMS):
        return None
    folder = registry.folder(champion, repair=True)
    with Evaluator.start(pipeline, {CHAMPION: registry.spec(folder)}) as evaluator:
        proof = sample.of_version(evaluator, CHAMPION, folder).proof
    if before and found.requests and not found.breach:
        proof.watched_from = before.watched_from
    with registry.writing() as writer:
        writer.note_proof(champion.number, proof)
    return None if proof.is_free_text else proof
