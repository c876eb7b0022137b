"""Where the endpoint may listen, and which pipelines it serves. Nothing here is slow to import."""

import ipaddress
import os

from tunegate.config.loading import Config
from tunegate.errors import InputError

API_KEY = "TUNEGATE_API_KEY"


def api_key() -> str | None:
    return os.environ.get(API_KEY, "").strip() or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_guarded(host: str) -> None:
    if not (api_key() or is_loopback(host)):
        raise InputError(f'On "{host}", others could reach it.\nSet {API_KEY}, or listen on 127.0.0.1.')


def served_names(config: Config, asked: list[str]) -> list[str]:
    """The pipelines that were asked for, or else all that make chat models."""
    names = list(dict.fromkeys(asked or config.names))
    others = [name for name in names if not config.for_use(name).traits.is_chat]
    if others and (asked or others == names):
        raise InputError(f"{others[0]} is not trained to answer messages. Serve it with: mlflow models serve")
    return [name for name in names if name not in others]


def bearer_token(authorization: str) -> bytes:
    """Empty if the header has another scheme."""
    scheme, _, given = authorization.partition(" ")
    return given.encode("latin-1") if scheme.lower() == "bearer" else b""
