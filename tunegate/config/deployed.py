"""How a deployed run finds its pipeline: in the file that its machine names, or else in a copy that came along."""

import base64
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import yaml
from pydantic import BaseModel, ValidationError

from tunegate.config.loading import Config, home_of
from tunegate.config.schema import Pipeline
from tunegate.config.unattended import Notify
from tunegate.config.values import switch
from tunegate.errors import InputError
from tunegate.wording import flattened, redacted

FILE = "TUNEGATE_CONFIG"
_PAYLOAD, _TRACKING = "TUNEGATE_DEPLOYED", "MLFLOW_TRACKING_URI"


class _Payload(BaseModel):
    format: Literal[1] = 1
    path: Path
    text: str | None
    tracking_uri: str | None


def has_secret(config: Config, name: str) -> bool:
    chain = map(config.written, config.chain(name))
    sources = (pair for each in chain for pair in flattened({"data": each.get("data"), "gate": each.get("gate")}))
    return any(redacted(text) != text for key, text in sources if "source" in key or "checks" in key)


def packed(config: Config, name: str) -> dict[str, str]:
    """The environment for a worker's runs. Anyone who can see the deployment can read it, so it holds no secret."""
    uri, chain = os.environ[_TRACKING], {each: config.written(each) for each in config.chain(name)}
    payload = _Payload(
        path=config.path.absolute(),
        text=None if has_secret(config, name) else yaml.safe_dump({"pipelines": chain}),
        tracking_uri=uri if urlsplit(uri).scheme in ("http", "https") and redacted(uri) == uri else None,
    )
    # Encoded, because Prefect would fill in any {{ braces }} of a system prompt.
    return {_PAYLOAD: base64.b64encode(payload.model_dump_json().encode()).decode()}


def pipeline(name: str, overrides: Mapping[str, Any]) -> Pipeline:
    """The deployed pipeline under a form's overrides.

    Another model inherits neither `revision` nor `trust_remote_code`.
    """
    config = unpacked()
    if "model.id" in overrides and overrides["model.id"] != config.pipeline(name).model.id:
        overrides = {**overrides, "model.revision": None, "model.trust_remote_code": False}
    return config.pipeline(name, overrides, given_by="The run's form")


def state_folder() -> Path:
    """Where a deployed run keeps its state, also if its file has a mistake."""
    return home_of(Path(os.environ[FILE]) if os.environ.get(FILE) else unpacked().path)


def notify_settings(name: str) -> Notify | None:
    """Whom to tell about an invalid pipeline: its own `notify` if that can still be read, or else the default."""
    try:
        written = switch(unpacked().written(name).get("notify"))
        return None if written is None else Notify.model_validate(written)
    except (InputError, ValidationError):
        return Notify() if os.environ.get(Notify().url_env) else None


def unpacked() -> Config:
    """The configuration of a deployed run. The worker's own environment overrides what the deployment carries."""
    payload = _Payload.model_validate_json(base64.b64decode(os.environ[_PAYLOAD])) if _PAYLOAD in os.environ else None
    if payload and not os.environ.get(_TRACKING):
        if not payload.tracking_uri:  # an embedded registry would have no champion, and so promote anything
            raise InputError(f"Set {_TRACKING} where the worker runs.")
        os.environ[_TRACKING] = payload.tracking_uri
    if path := os.environ.get(FILE):
        return Config(path)
    if not (payload and payload.text):
        raise InputError(f"Set {FILE} to the path of pipelines.yaml where the worker runs.")
    os.environ.setdefault("TUNEGATE_HOME", "~/.tunegate")
    return Config(payload.path, payload.text.encode())
