"""The Prefect settings that every step shares."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import State, Task
from prefect.cache_policies import NO_CACHE

from tunegate.errors import brief, explained, may_pass, without_quotes

logger = logging.getLogger(__name__)
P = ParamSpec("P")
R = TypeVar("R")
RETRY_DELAYS: list[float] = [2, 10, 30]
# The UI shows each step's state, and a line for each would bury what the steps have to say.
logging.getLogger("prefect.task_runs").addFilter(lambda record: record.msg != "Finished in state Completed()")


def step(function: Callable[P, R]) -> Task[P, R]:
    """A task that is retried, except after bad input. Steps keep their own results on disk, by content.

    Prefect copies an error into its states, logs and events, so it gets one that quotes no row.
    """

    @wraps(function)
    def discreetly(*arguments: P.args, **options: P.kwargs) -> R:
        try:
            return function(*arguments, **options)
        except Exception as error:
            raise without_quotes(error) from None

    return Task(
        discreetly,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=_may_pass,
        cache_policy=NO_CACHE,
        persist_result=False,
    )


def if_possible(task: Task[P, Any], *arguments: P.args, **options: P.kwargs) -> None:
    """Run a step that only informs people. Prefect shows its failure, and the run goes on."""
    try:
        task(*arguments, **options)
    except Exception as error:
        logger.warning("The %s step failed, and the run goes on without it. %s", task.name, explained(error))


def _may_pass(task: Task[..., Any], task_run: object, state: State[Any]) -> bool:
    """Prefect's retry condition: whether the task failed with a transient error."""
    error: Any = state.data
    if not may_pass(error):
        return False
    logger.warning("The %s step hit a transient error: %s", task.name, brief(error))
    return True
