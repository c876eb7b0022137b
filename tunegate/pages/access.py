"""Who may open the pages. They change things and show customers' text."""

import base64
import binascii
import hmac
from contextlib import suppress

from starlette.datastructures import URL, MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunegate.registry.history import this_user
from tunegate.serving.access import API_KEY, api_key, bearer_token, is_loopback
from tunegate.wording import excerpt, printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'self'"
_HEADERS = {
    "Content-Security-Policy": f"{_POLICY}; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # under no-referrer, a form's Origin would be null
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._key = app, api_key()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, with_headers)

    def _refusal(self, request: Request) -> Response | None:
        if not self._key and not is_loopback(request.url.hostname or ""):  # a web page may point its own name here
            return PlainTextResponse(f"Open this as 127.0.0.1 or localhost, or start it with {API_KEY} set.", 400)
        if _is_from_another_site(request):
            return PlainTextResponse("This request comes from another site, so it is refused.", 403)
        if self._key and not hmac.compare_digest(_credentials(request)[1], self._key.encode()):
            asking = {"WWW-Authenticate": 'Basic realm="tunegate", charset="UTF-8"'}
            return PlainTextResponse(f"Give your name as the user, and {API_KEY} as the password.", 401, asking)
        return None


def visitor(request: Request) -> str:
    """The name for the history. Under a key it is what the person has typed, which nothing checks."""
    name = printable(excerpt(_credentials(request)[0].decode(errors="replace"), 60)) if api_key() else this_user()
    return f"{name or 'someone'}, in a browser"


def _is_from_another_site(request: Request) -> bool:
    """Another site may link to a page, and nothing more. A program that is no browser sends none of these headers."""
    headers = request.headers
    if request.method in ("GET", "HEAD") and headers.get("sec-fetch-dest", "document") == "document":
        return False
    if headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        return True
    source = headers.get("origin") or headers.get("referer")
    is_vouched_for = headers.get("sec-fetch-site") == "same-origin"  # also behind a proxy that changes the Host
    return source is not None and not is_vouched_for and URL(source).netloc != headers.get("host")


def _credentials(request: Request) -> tuple[bytes, bytes]:
    """The name and the key."""
    authorization = request.headers.get("authorization", "")
    scheme, _, given = authorization.partition(" ")
    with suppress(binascii.Error, ValueError):
        if scheme.lower() == "basic":
            name, _, key = base64.b64decode(given).partition(b":")
            return name, key
    return b"", bearer_token(authorization)
