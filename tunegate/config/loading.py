"""Builds a pipeline from pipelines.yaml: its defaults, then its own keys, then any overrides."""

import copy
import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tunegate.config.data import TRAFFIC, Data
from tunegate.config.document import Document, Key
from tunegate.config.methods import METHODS
from tunegate.config.paths import require_outside_inputs
from tunegate.config.problems import explain, problems
from tunegate.config.schema import OWN_STARTS, Pipeline, Settings
from tunegate.errors import InputError
from tunegate.wording import did_you_mean

logger = logging.getLogger(__name__)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_LORA = ("train", "lora")
_SECTIONS = {("model",), ("data",), ("split",), ("train",), _LORA, ("gate",), ("endpoint",), ("gc",)}
_OF_TRAINING = ("data", "split", "train", "gate", "gc", "schedule")
_INHERITED = (("model",), _LORA, ("data", "system_prompt"))


class Config:
    """A pipelines.yaml. A pipeline is validated when it is asked for, so a slip in one does not stop the others."""

    def __init__(self, path: str | os.PathLike[str], content: bytes | None = None) -> None:
        """`content` stands in for the file, on a machine that does not have it."""
        self.path = Path(path).expanduser()
        try:
            self._document = Document.parse(content or self.path.read_bytes(), str(self.path))
        except OSError as error:
            advice = "Go to the project's folder, name the file with --config, or start one: tunegate init"
            raise InputError(f"Cannot read {self.path}: {error.strerror}.\n{advice}") from None
        top = self._mapping(self._document.value, ())
        for key in top:
            if key not in ("defaults", "pipelines"):
                hint = did_you_mean(key, ("defaults", "pipelines")) or ' Pipelines go below "pipelines:".'
                raise InputError(f'{self._line((key,))}: unknown key "{key}".{hint}')
        self._checks_training = True
        self._defaults = self._mapping(top.get("defaults"), ("defaults",))
        self._pipelines = self._mapping(top.get("pipelines"), ("pipelines",))
        if not self._pipelines:
            raise InputError(f'{self.path} has no pipeline. Add one below "pipelines:".')

    @property
    def names(self) -> list[str]:
        return list(self._pipelines)

    def pipeline(self, name: str, overrides: Mapping[str, Any] | None = None, given_by: str = "--set") -> Pipeline:
        """`given_by` names the source of the overrides, in a message about one of them."""
        own: Key = ("pipelines", name)
        if name not in self._pipelines:
            hint = did_you_mean(name, self.names) or f" It has: {', '.join(self.names)}."
            raise InputError(f'{self.path} has no pipeline "{name}".{hint}')
        if not _NAME.fullmatch(name):
            raise InputError(f"{self._line(own)}: a pipeline's name is up to 64 letters, digits, - and _.")
        values = self.written(name)
        overridden = {tuple(dotted.split(".")): value for dotted, value in (overrides or {}).items()}
        for key, value in overridden.items():
            if key[:2] == _LORA and key[2:] and _trains_all_weights(values):
                logger.warning("%s makes this run train an adapter, where the file has all weights.", ".".join(key))
            values = _override(values, key, value)

        def where(key: Key) -> str:
            if any(key[: len(other)] == other[: len(key)] for other in overridden):
                return given_by
            written = (root + key[:end] for end in range(len(key), 0, -1) for root in (own, ("defaults",)))
            return self._line(next((found for found in written if found in self._document.lines), own))

        upstream = self._upstream(name, values.get("start_from"), where(("start_from",)))
        try:
            settings = Settings.model_validate({"data": {}} | values)
            settings = Settings.model_validate(_merge(settings.traits.defaults(settings), values)).with_guards()
        except ValidationError as error:
            raise InputError(explain(error, where, str(values.get("method", "sft")))) from None
        root, home = self.path.parent.resolve(), home_of(self.path)
        place = {"name": name, "root": root, "home": home, "upstream": upstream}
        # One run on other sources, or a mistake in the file, must not let training data expire.
        keeps_traffic = TRAFFIC in settings.data.source or not self._checks_training or ("data", "source") in overridden
        kept = {"keeps_scores": self._has_a_kto_pipeline(name), "keeps_traffic": keeps_traffic}
        pipeline = Pipeline(**place, **kept, **dict(settings))
        found = ((tuple(key.split(".")), text) for key, text in problems(pipeline, overridden))
        if lines := [f"{where(key)}: {text}." for key, text in found if self._checks_training or key[0] != "train"]:
            raise InputError("\n".join(lines))
        require_outside_inputs(
            pipeline, home, "Move that into a folder of its own, or set TUNEGATE_HOME to one outside."
        )
        return pipeline

    def for_use(self, name: str) -> Pipeline:
        """The pipeline without its training settings, so that a mistake in those cannot block serving or a rollback."""
        try:
            return self.pipeline(name)
        except InputError as error:
            bare = copy.copy(self)
            bare._checks_training = False
            bare._defaults = _without_training(self._defaults) | {"data": {"source": "unused"}}
            bare._pipelines = {each: _without_training(own) for each, own in self._pipelines.items()}
            pipeline = bare.pipeline(name)
            logger.warning("%s\nRuns fail until that is mended.", error)
            return pipeline.model_copy(update={"data": _for_serving(self.written(name).get("data"))})

    def written(self, name: str) -> dict[str, Any]:
        """A pipeline's own keys, over those that it inherits up its chain, over the defaults. Not yet validated."""
        values = _merge({}, self._defaults)
        for other in reversed(self.chain(name)[1:]):
            traits = METHODS.get(str((self._defaults | self._own(other)).get("method")))
            is_chat = not traits or traits.is_chat
            for key in _INHERITED if is_chat else ():
                if (value := _find(self._own(other), key)) is not None:
                    values = _override(values, key, value)
            if not is_chat or _trains_all_weights(values):  # its champion is the model
                values.pop("model", None)
        return _merge(values, self._own(name))

    def chain(self, name: str) -> list[str]:
        """This pipeline, the one that it starts from, and so on, as far as that goes without a cycle."""
        names = [name]
        while (start := self._start_of(names[-1])) in self.names and start not in (*names, *OWN_STARTS):
            names.append(start)
        return names

    def _upstream(self, name: str, start: Any, where: str) -> Pipeline | None:
        if not isinstance(start, str) or start in OWN_STARTS:
            return None
        if start not in self.names:
            hint = did_you_mean(start, [*OWN_STARTS, *self.names])
            raise InputError(f'{where}: start_from: "{start}" is neither base, champion nor a pipeline.{hint}')
        chain = self.chain(start)
        if name in chain:
            cycle = " → ".join([name, *chain[: chain.index(name) + 1]])
            hint = " To continue its own champion, write start_from: champion." if start == name else ""
            raise InputError(f"{where}: start_from: the pipelines form a cycle, {cycle}.{hint}")
        return self.pipeline(start)

    def _has_a_kto_pipeline(self, name: str) -> bool:
        """Whether this pipeline, or one that starts from it, learns from the scores of its answers."""
        for other in self.names:
            with suppress(InputError):
                traits = METHODS.get(str((self._defaults | self._own(other)).get("method")))
                if traits and traits.marks and name in self.chain(other):
                    return True
        return False

    def _start_of(self, name: str) -> Any:
        return (self._defaults | self._own(name)).get("start_from")

    def _own(self, name: str) -> dict[str, Any]:
        return self._mapping(self._pipelines.get(name), ("pipelines", name))

    def _mapping(self, value: Any, key: Key) -> dict[str, Any]:
        if value is not None and not isinstance(value, dict):
            raise InputError(f"{self._line(key)}: expected keys and values here, as in name: value")
        return value or {}

    def _line(self, key: Key) -> str:
        return f"{self.path}:{self._document.lines.get(key, 1)}"


def home_of(config: Path) -> Path:
    return Path(os.environ.get("TUNEGATE_HOME") or config.parent / ".tunegate").expanduser().resolve()


def parse_override(text: str) -> tuple[str, Any]:
    """KEY=VALUE. A value that looks like a list, a mapping, a quoted string or null is YAML. The rest is text."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError(f'--set takes KEY=VALUE, as in --set train.epochs=3, and got "{text}".')
    is_yaml = value.startswith(("[", "{", '"', "'")) or value in ("null", "~", "")
    return key.strip(), Document.parse(value, f"--set {key}").value if is_yaml else value


def _without_training(own: Any) -> Any:
    """The settings without the training sections. An unknown key stays, since it may be a misspelt `publish`."""
    return {key: value for key, value in own.items() if key not in _OF_TRAINING} if isinstance(own, dict) else own


def _for_serving(written: Any) -> Data:
    """Those keys of a faulty pipeline's `data` that answering goes by. If `redact` is at fault, all is masked."""
    own = written if isinstance(written, dict) else {}
    data = Data.model_validate({"source": "unused", "redact": bool(own.get("redact"))})
    for key in own.keys() & {"redact", "rename", "system_prompt"}:
        with suppress(ValidationError):
            data = Data.model_validate(dict(data) | {key: own[key]})
    return data


def _trains_all_weights(values: dict[str, Any]) -> bool:
    return str(_find(values, _LORA)).lower() == "false"


def _find(values: Any, key: tuple[str, ...]) -> Any:
    for name in key:
        values = values.get(name) if isinstance(values, dict) else None
    return values


def _merge(below: dict[str, Any], above: Mapping[str, Any], at: Key = ()) -> dict[str, Any]:
    """Merge `above` over `below`: sections key by key, and any other value, `data.columns` included, as a whole."""
    merged = dict(below)
    for name, value in above.items():
        key = (*at, name)
        value = {"id": os.fspath(value)} if key == ("model",) and isinstance(value, str | Path) else value
        if key in _SECTIONS and isinstance(value, Mapping | None) and isinstance(merged.get(name, {}), dict):
            value = _merge(merged.get(name, {}), value or {}, key)
        merged[name] = value
    return merged


def _override(values: dict[str, Any], key: tuple[str, ...], value: Any, at: Key = ()) -> dict[str, Any]:
    name, *rest = key
    if not rest:
        return _merge(values, {name: value}, at)
    inner = values[name] if isinstance(values.get(name), dict) else {}
    return values | {name: _override(inner, tuple(rest), value, (*at, name))}
