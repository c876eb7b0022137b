"""Retrain a model, and promote it only if it is provably better."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import State, flow
from prefect.states import Completed

from tunegate.champion.succession import Precedent
from tunegate.config.schema import Pipeline
from tunegate.outcome import Outcome
from tunegate.store import progress
from tunegate.store.home import Home
from tunegate.tasks.evaluate import evaluate
from tunegate.tasks.fingerprint import fingerprint
from tunegate.tasks.gate import gate
from tunegate.tasks.ingest import ingest
from tunegate.tasks.promote import promote
from tunegate.tasks.recall import recall
from tunegate.tasks.render import render
from tunegate.tasks.split import split
from tunegate.tasks.track import describe_data, tracked
from tunegate.tasks.train import train


@flow(persist_result=False)
def finetune(pipeline: Pipeline, force: bool = False) -> State[Any]:
    with _sole_run(pipeline):
        records = ingest(pipeline)
        identity = fingerprint(pipeline, records)
        precedent = Precedent() if force else recall(pipeline, identity)
        if precedent.skip:
            return _ended(pipeline, precedent.skip)
        with tracked(pipeline, identity) as run_id:
            candidate = precedent.candidate
            if candidate is None:
                examples = render(pipeline, records, identity)
                sides = split(pipeline, examples)
                describe_data(pipeline, identity, examples, sides, run_id)
                candidate = train(pipeline, identity, sides, examples.account.rows, run_id)
            verdict = gate(pipeline, evaluate(pipeline, identity, candidate), run_id)
            return _ended(pipeline, promote(pipeline, identity, candidate, verdict, run_id))


@contextmanager
def _sole_run(pipeline: Pipeline) -> Iterator[None]:
    home = Home.of(pipeline)
    with home.sole_run():
        progress.post(home, "preparing")
        home.log.unlink(missing_ok=True)
        try:
            yield
        except BaseException as error:
            progress.post(home, "failed" if isinstance(error, Exception) else "interrupted")
            raise


def _ended(pipeline: Pipeline, outcome: Outcome) -> State[Any]:
    """A rejection is the gate doing its job, so it completes the run as a promotion does."""
    progress.post(Home.of(pipeline), outcome.outcome)
    name = "Completed" if outcome.outcome == "promoted" else outcome.outcome.capitalize()
    return Completed(name=name, message=outcome.sentence(), data=outcome)
