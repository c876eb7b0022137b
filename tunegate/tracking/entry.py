"""A version as the registry shows it: tags and a description for people, and tags in JSON for tunegate."""

import re

from mlflow.entities.model_registry import ModelVersion

from tunegate.champion.version import Decision, Report, Version
from tunegate.errors import TunegateError
from tunegate.wording import counted, duration, escaped

FILES = "files"
ABOUT_THE_MODEL = (
    "Trained and judged by tunegate. The version with the alias `champion` is in production, "
    "and one with the alias `challenger` has passed the gate and awaits approval."
)
_FORMAT, _DIGEST, _DECISION = "tunegate.format", "tunegate.digest", "tunegate.decision"


def tags(report: Report, digest: str) -> dict[str, str]:
    return ({"origin": report.origin.uri} if report.origin else {}) | {
        "method": report.method,
        "verdict": "pending",
        "parent": str(report.parent or "none"),
        "start_from": "champion" if report.continues else report.origin.pipeline if report.origin else "base",
        "base_model": report.base.id,
        "data_fingerprint": report.data_fingerprint,
        "fingerprint": report.fingerprint,
        _FORMAT: "1",
        _DIGEST: digest,
    }


def decision_tags(decision: Decision) -> dict[str, str]:
    own = decision.metrics.get("candidate", {})
    shown = {f"metric.{metric_key(name)}": "none" if value is None else f"{value:.6g}" for name, value in own.items()}
    return shown | {_DECISION: decision.model_dump_json()}


def metric_key(name: str) -> str:
    """A scorer's name, less the folders and the characters that MLflow refuses in a key."""
    return re.sub(r"[^\w.-]", "_", name.rpartition("/")[2].replace(".py:", "."))


def description(report: Report) -> str:
    training, base = report.training, escaped(report.base.id)
    is_on_base = not report.is_whole and (report.continues or report.origin != report.foundation)
    start = (
        f"the adapter of {escaped(report.start or '')}, on {base}"
        if is_on_base
        else escaped(report.start or "") or base
    )
    kept = f", of which step {training.best_step:,} was kept" if training.best_step else ""
    return (
        "Not judged yet.\n\n"
        f"Trained from {start} on {counted(report.split['train'], 'row')}, with {report.split['validation']:,} held "
        f"out. That took {counted(training.steps, 'step')} in {duration(training.seconds)}{kept}. "
        "The source run has the full report, as report.html."
    )


def with_headline(old: str, headline: str) -> str:
    """Only the first paragraph is replaced, so what people have added below it stays."""
    return "\n\n".join([headline, *old.split("\n\n")[1:]])


def is_ours(found: ModelVersion) -> bool:
    return _FORMAT in found.tags


def read(found: ModelVersion) -> Version:
    own = found.tags
    if own.get(_FORMAT) != "1":
        maker = "a newer tunegate" if is_ours(found) else "something other than tunegate"
        raise TunegateError(f"Version {found.version} of the registered model {found.name} was made by {maker}.")
    return Version(
        number=found.version,
        run_id=found.run_id,
        description=found.description or "",
        fingerprint=own["fingerprint"],
        files=own[_DIGEST],
        is_removed=own.get(FILES) == "removed",
        parent=None if own["parent"] == "none" else own["parent"],
        continues=own["start_from"] == "champion",
        verdict=own["verdict"],
        decision=Decision.model_validate_json(own[_DECISION]) if _DECISION in own else None,
    )
