"""A version as the registry shows it: tags and a description for people, and tags in JSON for tunegate."""

import re
from datetime import UTC, datetime

from mlflow.entities.model_registry import ModelVersion

from tunegate.errors import TunegateError
from tunegate.gate.takeover import Takeover
from tunegate.registry.version import Erasure, GateResult, Report, Version
from tunegate.store.files import Stored
from tunegate.wording import counted, duration, escaped

REMOVED, ROWS_APART = {"files": "removed"}, {"tunegate.rows": "apart"}
FLOW_RUN_URL = "prefect_url"
ABOUT_THE_MODEL = (
    "Trained and judged by tunegate. The version with the alias `champion` is in production, "
    "and one with the alias `challenger` has passed the gate and awaits approval."
)
_FACTS, _GATE_RESULT, _ERASURE = "tunegate.facts", "tunegate.decision", "tunegate.erasure"
_TAKEOVER, REPORT_RUN = "tunegate.takeover", "tunegate.report"
_NO_LINK = "The source run has the report, as report.html."
_LINKS = re.compile(rf"\[The (report|run in Prefect)\]\(|{re.escape(_NO_LINK)}")
_DESCRIPTION_CHARACTERS = 5000  # the width of MLflow's column


class _Facts(Stored):
    """The facts that tunegate reads back. Some are also shown in tags of their own, which people may edit."""

    fingerprint: str
    files: str
    parent: int | None
    continues: bool


def version_tags(report: Report, digest: str, flow_run_url: str | None) -> dict[str, str]:
    facts = _Facts(fingerprint=report.fingerprint, files=digest, parent=report.parent, continues=report.continues)
    origin = {"origin": report.origin.uri} if report.origin else {}
    upstream_or_base = report.origin.pipeline if report.origin else "base"
    erasure = erasure_tags(Erasure(checked=report.excluded, is_thorough=True)) if report.excluded else {}
    return {
        **ROWS_APART,
        **origin,
        **erasure,
        **({FLOW_RUN_URL: flow_run_url} if flow_run_url else {}),
        "method": report.method,
        "verdict": "pending",
        "parent": str(report.parent or "none"),
        "start_from": "champion" if report.continues else upstream_or_base,
        "base_model": report.base.id,
        "data_fingerprint": report.data_fingerprint,
        "fingerprint": report.fingerprint,
        _FACTS: facts.model_dump_json(),
    }


def gate_result_tags(gate_result: GateResult) -> dict[str, str]:
    own = gate_result.metrics.get("candidate", {})
    shown = {f"metric.{metric_key(name)}": "none" if value is None else f"{value:.6g}" for name, value in own.items()}
    return shown | {_GATE_RESULT: gate_result.model_dump_json()}


def erasure_tags(erasure: Erasure) -> dict[str, str]:
    return {"trained_on_erased_rows": erasure.was_trained, _ERASURE: erasure.model_dump_json()}


def takeover_tags(takeover: Takeover) -> dict[str, str]:
    threshold = takeover.proof.threshold if takeover.proof else None
    return {"threshold": "none" if threshold is None else f"{threshold:.4g}", _TAKEOVER: takeover.model_dump_json()}


def metric_key(name: str) -> str:
    """A scorer's name, less the folders and the characters that MLflow refuses in a key."""
    return re.sub(r"[^\w.-]", "_", name.rpartition("/")[2].replace(".py:", "."))


def description(report: Report, flow_run_url: str | None) -> str:
    training, base = report.training, escaped(report.base.id)
    start = escaped(report.start or "") or base
    if not report.is_full_model and (report.continues or report.origin != report.foundation):
        start = f"the adapter of {escaped(report.start or '')}, on {base}"
    teacher = f"{escaped(str(report.teacher))} " if report.teacher else ""
    kept = f", of which step {training.best_step:,} was kept" if training.best_step else ""
    return (
        "Not judged yet.\n\n"
        f"Trained from {start} on {report.trained_on}, with {report.split['validation']:,} held "
        f"out. That took {counted(training.steps, 'step')} in {duration(training.seconds)}{kept}. "
        f"{teacher}\n\n{_links(None, flow_run_url)}"
    ).strip()


def with_links(old: str, report_url: str | None, flow_run_url: str | None) -> str:
    """The description with the links of the run that has judged the version last."""
    paragraphs = old.split("\n\n")
    at = next((at for at, each in enumerate(paragraphs) if _LINKS.match(each)), None)
    new = _links(report_url, flow_run_url) if report_url else f"{_NO_LINK} {_links(None, flow_run_url)}".strip()
    changed = [*paragraphs, new] if at is None else [*paragraphs[:at], new, *paragraphs[at + 1 :]]
    return text if len(text := "\n\n".join(changed)) <= _DESCRIPTION_CHARACTERS else old


def _links(report_url: str | None, flow_run_url: str | None) -> str:
    urls = {"The report": report_url, "The run in Prefect": flow_run_url}
    return " · ".join(f"[{text}]({url})" for text, url in urls.items() if url)


def with_headline(old: str, headline: str) -> str:
    """The description with its first paragraph replaced. What people have added below that stays."""
    below = old[len(old.partition("\n\n")[0]) :]
    return headline[: max(0, _DESCRIPTION_CHARACTERS - len(below))] + below


def is_ours(found: ModelVersion) -> bool:
    return _FACTS in found.tags


def is_removed(found: ModelVersion) -> bool:
    return REMOVED.items() <= found.tags.items()


def parse_version(found: ModelVersion) -> Version:
    own = found.tags
    name = f"Version {found.version} of the registered model {found.name}"
    if not is_ours(found):
        raise TunegateError(f"{name} was made by something other than tunegate.")
    return Version(
        number=found.version,
        run_id=found.run_id,
        description=found.description or "",
        is_removed=is_removed(found),
        has_rows_apart=ROWS_APART.items() <= own.items(),
        gate_result=GateResult.parse(own[_GATE_RESULT], name) if _GATE_RESULT in own else None,
        origin=own.get("origin"),
        created=datetime.fromtimestamp(found.creation_timestamp / 1000, UTC),
        report_run=own.get(REPORT_RUN),
        flow_run_url=own.get(FLOW_RUN_URL),
        erasure=Erasure.parse(own[_ERASURE], name) if _ERASURE in own else Erasure(),
        takeover=Takeover.parse(own[_TAKEOVER], name) if _TAKEOVER in own else Takeover(),
        **_Facts.parse(own[_FACTS], name).model_dump(exclude={"format"}),
    )
