"""The endpoint's routes, and who may call them."""

import hmac
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.datastructures import URL
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tunegate.answers.base import FreeText
from tunegate.data.sources.feedback import reads_feedback
from tunegate.errors import InputError, TransientError
from tunegate.serving.access import API_KEY, bearer_token, is_loopback
from tunegate.serving.completions import ChatResponse
from tunegate.serving.follower import Follower
from tunegate.serving.incoming import Incoming
from tunegate.serving.intake import MAX_BODY_BYTES, MAX_PASSED_ON_BYTES, Intake, too_large
from tunegate.serving.metrics import Metrics
from tunegate.serving.protocol import ApiError, ChatRequest, Feedback, Json, as_api_error, parse, parse_object
from tunegate.serving.relay import ChatRelay, Relay, ResponsesRelay, own_id
from tunegate.serving.responses import read_request
from tunegate.serving.routing import RoutedResponse
from tunegate.wording import did_you_mean, excerpt, first_few

_MODEL = re.compile(r"([^@]+)(?:@(?:([0-9]{1,9})|(fallback)))?")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class EndpointApp:
    def __init__(self, followers: list[Follower], api_key: str | None) -> None:
        self._followers = {each.pipeline.name: each for each in followers}
        self._api_key = api_key
        self._metrics = Metrics()
        self._started = int(time.time())
        self._with_fallback = [each for each in followers if each.fallback]
        self._intake = Intake(MAX_PASSED_ON_BYTES if self._with_fallback else MAX_BODY_BYTES)

    def app(self) -> Starlette:
        routes = [
            Route("/v1/chat/completions", self._guarded(self._chat), methods=["POST"]),
            Route("/v1/responses", self._guarded(self._responses), methods=["POST"]),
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
            elif self._with_fallback and not is_loopback(
                URL(request.headers.get("origin", "//localhost")).hostname or ""
            ):
                raise ApiError(403, f"A web page could run up the fallback's bill, so it needs a key. Set {API_KEY}.")
            return await handle(request)

        return guarded

    async def _chat(self, request: Request) -> ChatResponse:
        return await self._answer(request, ChatRelay, partial(parse, ChatRequest))

    async def _responses(self, request: Request) -> ChatResponse:
        return await self._answer(request, ResponsesRelay, read_request)

    async def _answer(self, request: Request, kind: type[Relay], read: Callable[[bytes], ChatRequest]) -> ChatResponse:
        body = await self._intake.body(request)
        if self._with_fallback and (routed := await self._intake.prepare(len(body), lambda: self._routed(kind, body))):
            return routed
        wire = await self._intake.prepare(len(body), lambda: kind.wire(read(_within_limit(body))))
        prepare = partial(self._intake.prepare, len(body) * wire.asked.n)
        return ChatResponse(wire, prepare, *self._find(wire.asked.model), self._metrics)

    def _routed(self, kind: type[Relay], body: bytes) -> RoutedResponse | None:
        """None unless the request may go to a fallback. One that asks for a version by its number never does."""
        model = (given := parse_object(body)).get("model")
        if not isinstance(model, str):
            return None
        follower, number = self._find(model)
        if number is not None or not follower.fallback:
            return None
        incoming = Incoming.read(kind, given, len(body), follower.pipeline.name)
        prepare = partial(self._intake.prepare, len(body) * incoming.wire.asked.n)
        return RoutedResponse(incoming, prepare, follower, self._metrics, asks_fallback=model.endswith("@fallback"))

    async def _feedback(self, request: Request) -> Response:
        body = _within_limit(await self._intake.body(request))
        given = await self._intake.prepare(len(body), lambda: parse(Feedback, body))
        try:
            follower = await self._follower_with(id_ := own_id(given.id))
            correction, warning = None, ""
            if given.answer is not None:
                correction, warning = await self._intake.prepare(len(body), lambda: _checked(follower, given.answer))
            if not await follower.log.add_feedback(id_, correction, given.score):
                raise _not_logged(given.id)
        except TransientError as error:
            raise as_api_error(TransientError(f"The feedback was not recorded. {error}")) from error
        for kind in given.model_dump(exclude={"id"}, exclude_none=True):
            self._metrics.feedback.labels(follower.pipeline.name, kind).inc()
        reply = {"id": given.id, "recorded": True}
        return JSONResponse(reply | ({"warning": warning} if warning else {}))

    async def _follower_with(self, id_: str) -> Follower:
        """The follower whose log has this request. If none has it and a log is unreadable, that error is raised."""
        logged = [each for each in self._followers.values() if each.pipeline.endpoint.log]
        failure = None
        if not logged:
            raise ApiError(400, "Feedback needs a log of the requests. Set endpoint.log: true in pipelines.yaml.")
        for follower in logged:
            try:
                if await follower.log.has(id_):
                    return follower
            except TransientError as error:
                failure = error
        raise failure or _not_logged(id_)

    async def _models(self, request: Request) -> Response:
        names = []
        for name, each in self._followers.items():
            own = [each.champion.version.name] if each.champion else []
            own += [f"{name}@fallback"] if each.fallback else []
            names += [name, *own] if own else []
        return JSONResponse({"object": "list", "data": list(map(self._card, names))})

    async def _model(self, request: Request) -> Response:
        follower, number = self._find(request.path_params["model"])
        if number is not None or not follower.fallback:
            await follower.choose(number, "")
        return JSONResponse(self._card(request.path_params["model"]))

    async def _metrics_page(self, request: Request) -> Response:
        return Response(self._metrics.page(self._followers.values()), media_type=CONTENT_TYPE_LATEST)

    async def _health(self, request: Request) -> Response:
        followers = self._followers.values()
        if not all(each.has_started.is_set() for each in followers):
            return JSONResponse({"status": "starting"}, 503)
        can_answer = any(each.champion or each.fallback for each in followers)
        return JSONResponse({"status": "ok" if can_answer else "no champion"}, 200 if can_answer else 503)

    def _card(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started, "owned_by": "tunegate"}

    def _find(self, model: str) -> tuple[Follower, int | None]:
        """The fallback's own model stands for its pipeline, so that an application changes only its base URL."""
        found = _MODEL.fullmatch(model)
        if found and (follower := self._followers.get(found[1])) and (follower.fallback or not found[3]):
            return follower, int(found[2]) if found[2] else None
        alike = [each for each in self._with_fallback if each.fallback and each.fallback.settings.model == model]
        if len(alike) == 1:
            return alike[0], None
        names = ", ".join(each.pipeline.name for each in alike or self._followers.values())
        problem = (
            f'"{excerpt(model)}" is the fallback of several pipelines'
            if alike
            else f'There is no model "{excerpt(model)}"'
        )
        raise ApiError(404, f"{problem}. Ask for NAME or NAME@VERSION of: {names}.", "model_not_found", "model")


def _within_limit(body: bytes) -> bytes:
    if len(body) > MAX_BODY_BYTES:
        raise too_large(MAX_BODY_BYTES)
    return body


def _not_logged(id_: str) -> ApiError:
    problem = f'No logged request has the id "{excerpt(id_)}". It may have passed endpoint.log.retention.'
    return ApiError(404, problem, "request_not_found", "id")


def _checked(follower: Follower, answer: Any) -> tuple[str, str]:
    """What to record for a correction, and what to warn of."""
    version = follower.champion.version if follower.champion else None
    warnings = []
    try:
        correction = (version.answers if version else FreeText()).correction(answer)
    except InputError as error:
        raise ApiError(400, f"answer: {error}", param="answer") from None
    if version:
        version.refuse_control_tokens(correction.text, "answer")
        if correction.is_respelled:
            warnings.append(f'It was recorded as "{correction.text}", which is how {version.name} spells that label.')
        if correction.is_new_label:
            hint = did_you_mean(excerpt(correction.text), version.answers.choices)
            warnings.append(f"{version.name} has no such label. Once several messages have it, it is a new one.{hint}")
        if correction.new_keys:
            warnings.append(f"The answers of {version.name} do not have {first_few(correction.new_keys, 10)} yet.")
    if not reads_feedback(follower.pipeline):
        warnings.append("It will not be trained on, since data.source has {feedback: false}.")
    return correction.text, " ".join(warnings)


def _has_key(request: Request, key: str) -> bool:
    return hmac.compare_digest(bearer_token(request.headers.get("authorization", "")), key.encode())


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {excerpt(request.url.path)}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "The body is incomplete.")
    refusal = as_api_error(error)
    return JSONResponse(refusal.body(), refusal.status, _HEADERS.get(refusal.status))
