"""Mirrors a run's metrics to TensorBoard's files."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tunegate.config.schema import Pipeline
from tunegate.store.home import Home

Log = Callable[[int, Mapping[str, float]], None]


@contextmanager
def board(pipeline: Pipeline, run_id: str) -> Iterator[Log]:
    """A function that logs a step's values, if `train.tensorboard` asks for that."""
    if not pipeline.train.tensorboard:
        yield lambda step, values: None
        return
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(Home.of(pipeline).tensorboard / run_id), flush_secs=10) as writer:

        def log(step: int, values: Mapping[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield log
