"""Answers a message with the champion and with another version, as the endpoint would. Nothing is logged."""

from contextlib import ExitStack
from threading import Lock, Timer
from typing import TYPE_CHECKING, NamedTuple

from starlette.responses import Response

from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, explained
from tunegate.pages.visit import Visit
from tunegate.records import Message
from tunegate.registry.registry import Registry
from tunegate.registry.version import Version

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

    from tunegate.serving.version import ServedVersion

_MOST_TOKENS, _IDLE_SECONDS = 512, 600


class Tried(NamedTuple):
    number: int
    text: str
    remarks: list[str]


class _Loaded:
    """The versions that were tried last, which stay in memory for a while."""

    def __init__(self) -> None:
        self._turn, self._unloading = Lock(), Timer(0, lambda: None)
        self._versions = dict[str, tuple[ExitStack, "ServedVersion", "BlockingPortal"]]()

    def answers(self, pipeline: Pipeline, versions: list[Version], message: str) -> list[Tried]:
        with self._turn:
            self._unloading.cancel()
            self._keep([f"{pipeline.name} {each.digests[-1]}" for each in versions])
            found = [self._answer(pipeline, each, message) for each in versions]
            self._unloading = Timer(_IDLE_SECONDS, self._unload)
            self._unloading.daemon = True
            self._unloading.start()
        return found

    def _answer(self, pipeline: Pipeline, version: Version, message: str) -> Tried:
        from tunegate.serving.loaded import serving_here  # slow to import
        from tunegate.serving.protocol import Sampling

        try:
            if (name := f"{pipeline.name} {version.digests[-1]}") not in self._versions:
                stack, folder = ExitStack(), Registry.of(pipeline).folder(version, repair=True)
                self._versions[name] = stack, *stack.enter_context(serving_here(pipeline, version.number, folder))
            _, served, portal = self._versions[name]
            reply = served.answer(
                {"messages": [Message(role="user", content=message)]}, Sampling(max_tokens=_MOST_TOKENS)
            )
            portal.call(reply.complete)
        except Exception as error:
            return Tried(version.number, "", [f"It gives no answer. {explained(error)}"])
        remarks = [] if reply.confidence is None else [f"confidence {reply.confidence:.0%}"]
        remarks += ["out of scope"] if reply.out_of_scope else []
        remarks += ["cut short"] if reply.finish_reason == "length" else []
        calls = "".join(f"{each['function']['name']}({each['function']['arguments']})\n" for each in reply.sent.calls)
        return Tried(version.number, calls + reply.sent.content, remarks)

    def _unload(self) -> None:
        with self._turn:
            self._keep([])

    def _keep(self, names: list[str]) -> None:
        for name in self._versions.keys() - names:
            self._versions.pop(name)[0].close()


_loaded = _Loaded()


def show(visit: Visit, message: str = "") -> Response:
    now = Registry.of(visit.pipeline).peek()
    usable = {
        number: each
        for number, each in reversed(now.versions.items())
        if number == now.champion or not (each.is_removed or each.knows_erased_rows)
    }
    others = {number: now.status(number).replace("_", " ") for number in usable if number != now.champion}
    other = visit.number("version", next(iter(others), 0))
    versions = [usable[number] for number in dict.fromkeys([now.champion, other]) if number and number in usable]
    tried = _loaded.answers(visit.pipeline, versions, message) if message else []
    return visit.render(champion=now.champion, others=others, other=other, tried=tried)


def act(visit: Visit) -> Response:
    if not (message := visit.field("message").strip()):
        raise InputError("The message is empty.")
    return show(visit, message)
