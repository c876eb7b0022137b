"""What a run would ask of its teacher and its judge, for `check`."""

from tunegate.config.methods import JUDGE
from tunegate.data.chat_server import ChatServer
from tunegate.data.summary import Summary
from tunegate.errors import InputError
from tunegate.pipeline.prepare import Prepared
from tunegate.store.home import Home
from tunegate.training.job import most_judge_requests
from tunegate.wording import counted


def add_requests(summary: Summary, prepared: Prepared) -> None:
    pipeline, splits, requests = prepared.pipeline, prepared.splits, prepared.examples.records.teacher_requests
    train, gate = pipeline.train, pipeline.gate
    if pipeline.data.teacher:
        summary.teacher_requests = requests
        note = f"A run would make {counted(requests, 'request')} of the teacher."
        summary.notes.append(note + " Until then, those rows are shown without an answer." * bool(requests))
    if JUDGE in gate.metrics():
        count = 2 * splits.validation_rows * (2 if prepared.champion else 1)
        summary.notes.append(f"The gate would make up to {counted(count, 'request')} of the judge.")
    if train.reward == JUDGE:
        count = most_judge_requests(train, splits.train_rows)
        summary.notes.append(f"Training would make up to {counted(count, 'request')} of the judge.")
    for name, settings in (("data.teacher", pipeline.data.teacher), ("gate.judge", gate.judge)):
        try:
            if settings:
                ChatServer(settings, name, Home.of(pipeline).replies).api_key()
        except InputError as error:
            summary.notes.append(f"A run from this shell would be refused. {error}")
