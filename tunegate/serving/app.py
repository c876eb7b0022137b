"""The endpoint's routes, and who may call them."""

import hmac
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tunegate.errors import TransientError, explained
from tunegate.registry.version import Labels
from tunegate.serving.access import API_KEY, is_loopback
from tunegate.serving.completions import Reply
from tunegate.serving.follower import Follower
from tunegate.serving.loaded import in_thread
from tunegate.serving.metrics import Metrics
from tunegate.serving.protocol import ApiError, ChatRequest, Feedback, Json, as_api_error, parse
from tunegate.wording import did_you_mean, excerpt

MAX_BODY_BYTES = 2**20
_MODEL = re.compile(r"([^@]+)(?:@([0-9]{1,9}))?")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Endpoint:
    def __init__(self, followers: list[Follower], api_key: str | None) -> None:
        self._followers = {each.pipeline.name: each for each in followers}
        self._api_key, self._metrics, self._started = api_key, Metrics(), int(time.time())

    def app(self) -> Starlette:
        routes = [
            Route("/v1/chat/completions", self._guarded(self._chat), methods=["POST"]),
            Route("/v1/feedback", self._guarded(self._feedback), methods=["POST"]),
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/models/{model}", self._guarded(self._model)),
            Route("/metrics", self._guarded(self._metrics_page)),
            Route("/health", self._health),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _refusal)
        return Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    @asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for follower in self._followers.values():
                await stack.enter_async_context(follower.following())
            yield

    def _guarded(self, handle: Callable[[Request], Awaitable[Any]]) -> Callable[[Request], Awaitable[Any]]:
        async def guarded(request: Request) -> Any:
            if self._api_key:
                if not _has_key(request, self._api_key):
                    raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
            elif not is_loopback(request.url.hostname or ""):  # or a web page could reach it under a name of its own
                raise ApiError(403, f"Call the endpoint as 127.0.0.1 or localhost, or start it with {API_KEY} set.")
            return await handle(request)

        return guarded

    async def _chat(self, request: Request) -> Reply:
        asked = parse(ChatRequest, body := await _body(request))
        return Reply(asked, len(body), *self._find(asked.model), self._metrics)

    async def _feedback(self, request: Request) -> Response:
        given = parse(Feedback, await _body(request))
        logged = [each for each in self._followers.values() if each.pipeline.endpoint.log]
        if not logged:
            raise ApiError(400, "Feedback needs a log of the requests. Set endpoint.log: true in pipelines.yaml.")
        try:
            follower = await in_thread(lambda: next((each for each in logged if each.traffic.has(given.id)), None))
            if follower is None:
                problem = (
                    f'No logged request has the id "{excerpt(given.id)}". It may have passed endpoint.log.retention.'
                )
                raise ApiError(404, problem, "request_not_found", "id")
            reply: Json = {"id": given.id, "recorded": True}
            if follower.champion and given.answer:
                version = follower.champion.version
                version.refuse_control_tokens(given.answer, "answer")
                if version.labels and given.answer.strip() not in version.labels.answers:
                    given.answer, reply["warning"] = _unknown_label(version.labels, given.answer, version.name)
            await in_thread(follower.traffic.add_feedback, {given.id: (given.answer, given.score)})
        except ApiError:
            raise
        except Exception as error:
            raise as_api_error(TransientError(f"The feedback was not recorded. {explained(error)}")) from error
        for kind in given.model_dump(exclude={"id"}, exclude_none=True):
            self._metrics.feedback.labels(follower.pipeline.name, kind).inc()
        return JSONResponse(reply)

    async def _models(self, request: Request) -> Response:
        served = [(name, each.champion.version) for name, each in self._followers.items() if each.champion]
        cards = [self._card(each) for name, version in served for each in (name, version.name)]
        return JSONResponse({"object": "list", "data": cards})

    async def _model(self, request: Request) -> Response:
        follower, number = self._find(request.path_params["model"])
        await follower.choose(number, "")
        return JSONResponse(self._card(request.path_params["model"]))

    async def _metrics_page(self, request: Request) -> Response:
        return Response(self._metrics.page(self._followers.values()), media_type=CONTENT_TYPE_LATEST)

    async def _health(self, request: Request) -> Response:
        followers = self._followers.values()
        if not all(each.has_started.is_set() for each in followers):
            return JSONResponse({"status": "starting"}, 503)
        can_answer = any(each.champion for each in followers)
        return JSONResponse({"status": "ok" if can_answer else "no champion"}, 200 if can_answer else 503)

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "tunegate"}

    def _find(self, model: str) -> tuple[Follower, int | None]:
        if not (found := _MODEL.fullmatch(model)) or found[1] not in self._followers:
            problem = (
                f'There is no model "{excerpt(model)}". Ask for NAME or NAME@VERSION of: {", ".join(self._followers)}.'
            )
            raise ApiError(404, problem, "model_not_found", "model")
        return self._followers[found[1]], int(found[2]) if found[2] else None


def _unknown_label(labels: Labels, correction: str, model: str) -> tuple[str, str]:
    """What to record for a correction that is none of the labels, and a warning that says so."""
    if label := labels.respelled(correction):
        return label, f'It was recorded as "{label}", which is how {model} spells that label.'
    hint = did_you_mean(correction, labels.answers)
    return correction, f"{model} has no such label, so it will be trained as a new one.{hint}"


def _has_key(request: Request, key: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode())


async def _body(request: Request) -> bytes:
    too_large = ApiError(413, f"The body is larger than {MAX_BODY_BYTES:,} bytes, which is the limit.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {excerpt(request.url.path)}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "The body is incomplete.")
    refusal = as_api_error(error)
    return JSONResponse(refusal.body(), refusal.status, _HEADERS.get(refusal.status))
