"""What a frozen encoder makes of a pipeline's rows: their embeddings, and the accuracy of a simple classifier."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
from scipy.special import bdtrc

from tunegate.answers import AnyAnswers
from tunegate.answers.leave_one_out import Embeddings
from tunegate.config.schema import Pipeline
from tunegate.errors import explained
from tunegate.evaluation.evaluator import scoring_worker
from tunegate.gate.improvement import SimpleBaseline
from tunegate.methods.classify.encoders import encoder_of
from tunegate.methods.classify.jobs import BaselineJob, EmbeddingJob
from tunegate.records import RECORDS, Row
from tunegate.store import tables
from tunegate.store.files import scratch
from tunegate.store.home import Home
from tunegate.store.tables import Mask
from tunegate.worker.parent import Worker

logger = logging.getLogger(__name__)
_JOBS = "tunegate.methods.classify.jobs"
_SIGNIFICANCE = 0.05


def embeddings_of(pipeline: Pipeline, texts: Sequence[str], worker: Worker | None = None) -> Embeddings | None:
    """Unit vectors of shape (texts, width), or None if the pipeline has no encoder."""
    if not (encoder := encoder_of(pipeline)):
        return None
    home = Home.of(pipeline)
    with scratch(home.tables) as output, nullcontext(worker) if worker else scoring_worker(pipeline) as running:
        job = EmbeddingJob(encoder=encoder, cache=home.renderings, texts=texts, output=output)
        running.encode(f"{_JOBS}:embed", job)
        return np.asarray(np.load(output))


def simple_baseline(
    pipeline: Pipeline,
    answers: AnyAnswers,
    trained: Sequence[Row],
    held_out: Sequence[tuple[str, str]],
    right: Mask,
    worker: Worker,
) -> SimpleBaseline | None:
    """Fit a classifier to the candidate's training rows, and compare the two on these texts and their labels.

    `right` says which of them the candidate gets right. The verdict does not depend on this, so it fails no run.
    """
    home, encoder = Home.of(pipeline), encoder_of(pipeline)
    job = BaselineJob(
        encoder=encoder,
        cache=home.renderings,
        texts=[text for text, _ in held_out],
        answers=answers,
        training_rows=tables.store_rows(home.tables, RECORDS, trained),
    )
    try:
        given = worker.encode(f"{_JOBS}:baseline_answers", job)
    except Exception as error:
        logger.warning("The report will have no simple classifier to compare with. %s", explained(error))
        return None
    pairs = zip(given, held_out, strict=True)
    theirs = np.array([answers.normalise(answer) == answers.normalise(label) for answer, (_, label) in pairs])
    won, differing = int((theirs & ~right).sum()), int((theirs != right).sum())
    return SimpleBaseline(
        encoder=encoder and encoder[0].name,
        rows=len(right),
        accuracy=theirs.mean(),
        own_accuracy=right.mean(),
        is_clearly_better=won > 0 and bdtrc(won - 1, differing, 0.5) <= _SIGNIFICANCE,  # McNemar's exact test
    )
