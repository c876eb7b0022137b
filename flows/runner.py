"""The process that starts the deployments' runs, and keeps the deployments as pipelines.yaml has them."""

import asyncio
import os
import sys
import traceback
from threading import Event

import httpx
from prefect.runner import Runner

from tunegate import notify
from tunegate.config import deployed
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, explained
from tunegate.flows.deployments import QUEUES, ProjectDeployments, timetable
from tunegate.flows.recovery import mark_abandoned
from tunegate.wording import printable
from tunegate.worker.processes import READY, RUNNER, when_parent_lets_go

_POLL_SECONDS = 2
_SWEEP_SECONDS = 60


class _Supervisor:
    def __init__(self, own_deployments: ProjectDeployments) -> None:
        self._project = own_deployments
        self._pipelines: dict[str, Pipeline] = {}
        self._names: list[str] = []
        self._problems: set[str] = set()
        self.runners = {
            queue: Runner(queue, query_seconds=_POLL_SECONDS, prefetch_seconds=0, limit=1, pause_on_shutdown=False)
            for queue in set(QUEUES.values())
        }

    async def follow_file(self) -> None:
        """Sync the deployments with pipelines.yaml.

        An invalid pipeline keeps its deployments, so that its runs fail visibly in Prefect's UI.
        """
        problems = set()
        try:
            config = deployed.unpacked()
            for name in config.names:
                try:
                    await self._deploy(config.pipeline(name))
                except InputError as error:
                    problems.add(str(error))
                except httpx.HTTPStatusError as error:
                    problems.add(f"{name}: Prefect refuses its deployment. {explained(error)}")
            if config.names != self._names:
                for name in await asyncio.to_thread(self._project.retire, but=config.names):
                    _say(f"{name}: no longer scheduled.")
                self._names = config.names
                self._pipelines = {name: each for name, each in self._pipelines.items() if name in config.names}
        except InputError as error:
            problems.add(str(error))
        for problem in sorted(problems - self._problems):
            _say(problem)
        self._problems = problems

    async def keep_following(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self.follow_file()
            except httpx.HTTPError as error:
                print(f"The deployments were not updated. {explained(error)}", file=sys.stderr)

    async def keep_sweeping(self) -> None:
        while True:
            for pipeline in list(self._pipelines.values()):
                await asyncio.to_thread(mark_abandoned, pipeline)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _deploy(self, pipeline: Pipeline) -> None:
        """Each run reads the file itself, so a deployment changes only with its schedule."""
        before = self._pipelines.get(pipeline.name)
        if not before or before.schedule != pipeline.schedule:
            for deployment in (described := await asyncio.to_thread(self._project.describe, pipeline)):
                await self.runners[QUEUES[str(deployment.flow_name)]].aadd_deployment(deployment)
            _say(timetable(pipeline, described))
        self._pipelines[pipeline.name] = pipeline
        notify.check(pipeline.notify)


def _say(text: str) -> None:
    print(printable(text), flush=True)


async def _run(project: str) -> None:
    let_go = Event()
    supervisor = _Supervisor(ProjectDeployments(project))
    orders = when_parent_lets_go(let_go.set)
    print(READY, flush=True)
    await supervisor.follow_file()
    running = [asyncio.create_task(runner.start()) for runner in supervisor.runners.values()]
    tasks = [
        *running,
        asyncio.create_task(supervisor.keep_following()),
        asyncio.create_task(supervisor.keep_sweeping()),
    ]
    while not let_go.is_set():
        ended, _ = await asyncio.wait(tasks, timeout=0.2, return_when=asyncio.FIRST_COMPLETED)
        if ended:
            return ended.pop().result()
    if not orders.empty():  # told to stop. Otherwise the parent was killed, and the servers may be gone.
        await asyncio.gather(*(runner.astop() for runner in supervisor.runners.values() if runner.started))
        await asyncio.wait(running, timeout=10)
    return None


def main() -> None:
    os.environ[RUNNER] = str(os.getpid())
    try:
        asyncio.new_event_loop().run_until_complete(_run(os.environ["TUNEGATE_PROJECT"]))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)  # skip the cleanup of threads and tasks: runs end with this process


if __name__ == "__main__":
    main()
