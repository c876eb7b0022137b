"""Prefect's server over the embedded store. With its UI, it also runs the scheduler."""

import asyncio
from http import HTTPStatus

from prefect.server.api.server import create_app
from prefect.settings import get_current_settings
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunegate.worker.processes import serve

_PAUSES = (0.05, 0.1, 0.2, 0.5, 1, 1, 2, 2, 4)


def patient(app: ASGIApp) -> ASGIApp:
    """Middleware that retries on 503, which Prefect returns when two SQLite writes collide.

    Prefect's Python client retries by itself, but its UI does not.
    """
    one_at_a_time = asyncio.Lock()

    async def attempt(scope: Scope, body: bytes, receive: Receive, send: Send, *, is_last: bool) -> bool:
        unread: list[Message] = [{"type": "http.request", "body": body}]
        is_answered = True

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def pass_on(message: Message) -> None:
            nonlocal is_answered
            if message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE and not is_last:
                is_answered = False
            if is_answered:
                await send(message)

        try:
            await app(dict(scope), replay, pass_on)
        except Exception:  # Prefect raises once the 503 has been sent
            if is_answered:
                raise
        return is_answered

    async def retrying(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        body = await Request(scope, receive).body()
        if await attempt(scope, body, receive, send, is_last=False):
            return None
        async with one_at_a_time:  # retries are serialized, so that they do not collide again
            for pause in (*_PAUSES, 0):
                if await attempt(scope, body, receive, send, is_last=not pause):
                    break
                await asyncio.sleep(pause)
        return None

    return retrying


if __name__ == "__main__":
    serve(lambda: patient(create_app(ephemeral=not get_current_settings().server.ui.enabled, final=True)))
