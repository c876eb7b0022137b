"""The choice among `train.candidates`."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from tunegate import InputError
from tunegate.errors import OutOfMemoryError
from tunegate.pipeline import search
from tunegate.pipeline.search import pauses, survivors
from tunegate.training.job import MAX_OOM_RETRIES, TrainJob
from tunegate.worker import parent
from tunegate.worker.trainer import Trainer


@pytest.mark.parametrize(("count", "runs"), [(2, 1.5), (3, 1.75), (4, 2), (8, 2.5), (16, 3.5)])
def test_the_best_is_kept_and_the_search_costs_few_runs(count, runs):
    alive, cost, done = {number: 2.0**-number for number in range(count)}, 0, 0
    for share in pauses(count):
        cost, done = cost + len(alive) * (share - done), share
        alive = {number: alive[number] for number in survivors(alive, share)}
    assert (list(alive), cost) == ([count - 1], runs)


def test_a_close_runner_up_trains_to_the_end_and_a_failure_never_goes_on():
    assert survivors({1: 1.05, 2: 1.0}, 0.5) == [2, 1]
    assert survivors({1: -0.75, 2: -0.8}, 0.5) == [2, 1]
    assert survivors({1: math.inf, 2: 1.0, 3: math.nan}, 0.25) == [2]


def test_a_helper_that_runs_out_of_memory_keeps_the_device_with_its_job(project, tmp_path, monkeypatch):
    """Or the run could take the device and wait for the job, while the helper waits for the device."""
    pipeline, start, was_free = project.pipeline(), parent.Worker.start, []

    def watched_start(*arguments, **options):
        with ThreadPoolExecutor(1) as run:
            was_free.append(run.submit(parent.are_devices_free, project.home, pipeline.train).result())
        return start(*arguments, **options)

    def run_out_of_memory(*arguments):
        raise OutOfMemoryError("It was killed.")

    monkeypatch.setattr(parent, "child", lambda *arguments, **options: nullcontext())
    monkeypatch.setattr(parent.Worker, "start", watched_start)
    monkeypatch.setattr(parent.Worker, "train", run_out_of_memory)
    job = TrainJob.model_construct(output=tmp_path / "1" / "model", pause_at=0.5)
    with Trainer(pipeline) as trainer:
        assert search._train_unclaimed(trainer, [job], print, is_helper=True) == 0
    assert was_free[1:] == [False] * MAX_OOM_RETRIES


def test_a_candidate_is_merged_with_the_settings_whatever_its_spelling(project):
    def train(*candidates):
        return project.pipeline(train__lora={"alpha": 8}, train__candidates=list(candidates)).train

    own = train({"learning_rate": "1e-3"}, {"lora": {"rank": "4"}})
    assert own == train({"learning_rate": 0.001}, {"lora": {"rank": 4}})
    first, second = map(own.with_changes, own.candidates)
    assert (first.learning_rate, second.learning_rate, second.lora.rank, second.lora.alpha) == (0.001, 0.002, 4, 8)


@pytest.mark.parametrize(
    ("candidate", "problem"),
    [
        ({"learning_rat": 1}, 'Did you mean "learning_rate"'),
        ({"workers": 2}, 'cannot set "workers"'),
        ({"epochs": 0}, "should be greater than 0"),
        ({"beta": 1}, "no effect on this method"),
        ({"lora": False}, "adapter or all weights"),
        ({"epochs": 10}, "number 2 is the same as number 1"),
    ],
)
def test_a_wrong_candidate_is_refused(project, candidate, problem):
    with pytest.raises(InputError, match=problem):
        project.pipeline(train__candidates=[{}, candidate])


def test_an_adapter_that_is_continued_keeps_its_rank(project):
    with pytest.raises(InputError, match="takes start_from: base"):
        project.pipeline(start_from="champion", train__candidates=[{}, {"lora": {"rank": 4}}])
