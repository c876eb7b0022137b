"""Keeps the champion's threshold up to date: by the watch between runs, and by a new proof in each run."""

import numpy as np

from tunegate import notify
from tunegate.config.schema import Pipeline
from tunegate.data.ingest import Records
from tunegate.evaluation.evaluator import Evaluator
from tunegate.evaluation.sample import SampledRequests
from tunegate.gate.scores import CHAMPION
from tunegate.gate.takeover import PASSED_ON, Breach, Proof, Sample, Watch, watch
from tunegate.registry.registry import Registry
from tunegate.registry.version import Version
from tunegate.store.files import atomic
from tunegate.store.home import Home
from tunegate.store.traffic import Traffic

_TERMS = {"fallback", "max_disagreement", "confidence", "since", "sample"}


def watched(pipeline: Pipeline, traffic: Traffic, version: int, proof: Proof | None) -> Watch:
    """Whether a version's proof still holds, by the log. The endpoint, a run and `status` all ask this."""
    fallback = pipeline.endpoint.fallback
    if not (proof and fallback and proof.holds_for(fallback)):
        return Watch()
    trials = traffic.trials(version, proof.calls, proof.since)
    confidences = [PASSED_ON if each.out_of_scope or each.confidence is None else each.confidence for each in trials]
    sample = Sample.of_distinct(np.array(confidences), np.array([bool(each.differs) for each in trials], bool))
    todays = proof.model_copy(update={"max_disagreement": fallback.max_disagreement})
    return watch(todays, np.array([each.at for each in trials]), sample, np.array([each.threshold for each in trials]))


def tell_of_breach(pipeline: Pipeline, version: int, breach: Breach) -> bool:
    """Send a notification, unless one has been delivered already. Returns whether one has been by now."""
    path, mark = Home.of(pipeline).breach, f"{version} {breach.since}"
    if path.exists() and path.read_text() == mark:
        return True
    if is_delivered := notify.send(pipeline.notify, pipeline.name, "bound_broken", breach.sentence(version)):
        with atomic(path) as partial:
            partial.write_text(mark)
    return is_delivered


def _last_change(pipeline: Pipeline, traffic: Traffic, versions: list[Version]) -> float:
    """When any version's bound last broke. A rollback does not make the requests before that evidence again."""
    proofs = {each.number: each.takeover.proof for each in versions if each.takeover.proof}
    breaches = [watched(pipeline, traffic, *each).breach for each in proofs.items()]
    return max([0, *(each.since for each in proofs.values()), *(each.since for each in breaches if each)])


def renew_proof(pipeline: Pipeline, records: Records, champion: Version) -> Proof | None:
    """Prove the champion's threshold on today's sample. Returns the proof if it is news.

    After a breach, only the requests since the change are evidence. Otherwise the watch goes on, or frequent runs
    would never let it become sure.
    """
    registry, before = Registry.of(pipeline), champion.takeover.proof
    found = watched(pipeline, traffic := Traffic.of(pipeline), champion.number, before)
    if found.breach:
        tell_of_breach(pipeline, champion.number, found.breach)
    sample = SampledRequests(pipeline, records, _last_change(pipeline, traffic, [*registry.peek().versions.values()]))
    if before and not found.breach and before.model_dump(include=_TERMS) == sample.terms.model_dump(include=_TERMS):
        return None
    folder = registry.folder(champion, repair=True)
    with Evaluator.start(pipeline, {CHAMPION: registry.spec(folder)}) as evaluator:
        proof = sample.of_version(evaluator, CHAMPION, folder).proof
    if before and found.requests and not found.breach:
        proof.watched_from = before.watched_from
    with registry.writing() as writer:
        writer.note_takeover(champion.number, proof=proof)
    return None if proof.is_free_text else proof
