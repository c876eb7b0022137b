"""The commands that show where each pipeline stands: status and overview."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from tunegate.cli.terminal import DEFAULT_CONFIG, AsJson, ConfigFile, NameOrAll, out, print_json, working
from tunegate.config.loading import Config, home_of
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, TunegateError, explained
from tunegate.store import progress
from tunegate.store.endpoint import EndpointStatus, RecentScope
from tunegate.store.files import atomic
from tunegate.store.home import Home
from tunegate.wording import counted, printable, versions_listed

if TYPE_CHECKING:
    from tunegate.registry.version import Version

Part = tuple[dict[str, Any], list[str]]
"""Some of the status, as JSON and as lines."""


def status(
    name: NameOrAll = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Show the champion, what the endpoint serves, and what a run is doing."""
    with working(as_json):
        file = Config(config)
        found = {each: _status(file.for_use(each)) for each in ([name] if name else file.names)}
    if as_json:
        print_json(found[name][0] if name else {each: document for each, (document, _) in found.items()})
        return
    for each, (_, lines) in found.items():
        out.print(Text.assemble((each, "bold"), *(f"\n  {printable(line)}" for line in lines)))


def overview(
    out_path: Annotated[
        Path | None, typer.Option("--out", metavar="FILE", help="Default: overview.html in the state folder.")
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Write one page that shows how all the models are doing, and what needs a person."""
    with working():
        file = Config(config)
        target = out_path.expanduser() if out_path else Home.at(home_of(file.path)).overview
        if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
            raise InputError(f"--out takes the name of an .html file, which it replaces, and got {target}.")
        from tunegate.report.overview.page import as_html
        from tunegate.report.overview.standing import Reader

        page = as_html(Reader().read(file))
        with atomic(target) as partial:
            partial.write_text(page, encoding="utf-8")
    out.print(printable(f"Wrote {target}"))


def _status(pipeline: Pipeline) -> Part:
    from tunegate.registry.registry import Registry

    endpoint = EndpointStatus.of(Home.of(pipeline))
    document, lines = _champion(pipeline, endpoint)
    now = Registry.of(pipeline).peek()
    versions, challenger = list(now.versions.values()), now.challenger
    if challenger:
        lines.append(f"Awaiting approval: version {challenger}")
    if undecided := now.undecided:
        lines.append(f"Undecided, and scored on later rows: {versions_listed(undecided)}")
    served = _endpoint(endpoint), _takeover(pipeline, now.versions.get(now.champion or 0))
    for more, more_lines in (
        _erasure(pipeline, versions),
        *served,
        _scope(pipeline, document["champion"]),
        _runs(pipeline),
    ):
        document, lines = document | more, lines + more_lines
    return document | {"challenger": challenger, "undecided": undecided}, lines


def _champion(pipeline: Pipeline, endpoint: EndpointStatus | None) -> Part:
    from tunegate.gate.findings import shown, spoken
    from tunegate.pipeline.fingerprint import staleness
    from tunegate.registry.registry import Registry

    registry = Registry.of(pipeline)
    try:
        champion = registry.current_champion()
    except TunegateError as error:
        if not (
            endpoint and (champion := registry.serving(with_canary=False)[0])
        ):  # with one, what it serves matters most
            raise
        unusable: dict[str, Any] = {"champion": champion.number, "path": None, "stale": False, "metrics": {}}
        return unusable, [f"Champion: version {champion.number}, which cannot be used.", *str(error).splitlines()]
    path = str(registry.folder(champion).path) if champion else None
    lines = [f"Champion: version {champion.number}, in {path}" if champion else "Champion: none yet"]
    metrics = champion.gate_result.metrics.get("candidate", {}) if champion and champion.gate_result else {}
    if scores := [f"{spoken(metric)} {shown(metric, value)}" for metric, value in metrics.items() if value is not None]:
        lines.append(f"Scores when it was judged: {', '.join(scores)}")
    if stale := champion and staleness(pipeline.upstream, registry.folder(champion)):
        lines.append(f"Stale: {stale}")
    return {"champion": champion and champion.number, "path": path, "stale": bool(stale), "metrics": metrics}, lines


def _erasure(pipeline: Pipeline, versions: list["Version"]) -> Part:
    from tunegate.data.exclusion import Exclusion

    sure, unsure = ([each.number for each in versions if each.erasure.was_trained == how] for how in ("yes", "maybe"))
    lines = []
    if sure:
        lines.append(f"Trained on erased rows: {versions_listed(sure)}")
    if unsure:
        lines.append(f"Trained on rows that have changed or gone, and may be erased: {versions_listed(unsure)}")
    try:
        listed = Exclusion.of(pipeline).digest
        if listed and not all(version.erasure.is_done(listed) for version in versions):
            lines.append("data.exclude has changed, and the next run applies it.")
    except InputError as error:
        lines.append(str(error))
    return {"trained_on_erased": sure, "maybe_trained_on_erased": unsure}, lines


def _endpoint(endpoint: EndpointStatus | None) -> Part:
    if endpoint is None:
        return {"endpoint": None}, []
    problems = [
        f"  {line}"
        for problem in (*endpoint.problems, *endpoint.about_system_prompts())
        for line in problem.splitlines()
    ]
    document = endpoint.model_dump(exclude={"format", "process"})
    return {"endpoint": document}, [f"Endpoint: {endpoint.url} {endpoint.standing()}", *problems]


def _takeover(pipeline: Pipeline, champion: "Version | None") -> Part:
    if not pipeline.endpoint.fallback:
        return {}, []
    from tunegate.inspection.savings import Savings, recent_flows

    try:
        found = Savings.of(pipeline, champion, recent_flows(pipeline))
    except Exception as error:  # the rest of the status may say why
        return {"takeover": None}, [f"Fallback: the log cannot be read. {explained(error)}"]
    lines = [found.standing, *(f"{title}: {figure} ({basis})" for title, (figure, basis) in found.figures().items())]
    lines += [f"Passed on: {found.reasons()}"] if found.passed_on else []
    return {"takeover": found.model_dump()}, [f"Fallback: {found.fallback}", *(f"  {line}" for line in lines)]


def _scope(pipeline: Pipeline, champion: int | None) -> Part:
    recent = RecentScope.of(Home.of(pipeline))
    if recent is None or recent.version != champion:
        return {"out_of_scope": None}, []
    flagged, requests = recent.flags.count("1"), len(recent.flags)
    line = str(recent) if recent.has_risen else f"Out of scope: {flagged} of the last {counted(requests, 'request')}"
    return {"out_of_scope": {"flagged": flagged, "requests": requests, "has_risen": recent.has_risen}}, [line]


def _runs(pipeline: Pipeline) -> Part:
    last, lines = progress.last_run(Home.of(pipeline)), []
    if (now := last.progress if last else progress.Progress()).is_active:
        lines.append(f"Running: {now}")
    elif last:
        ending = "cancelled" if last.was_cancelled else "unknown" if now.status == "idle" else now.status
        lines.append(f"Last run: {ending}, {last.at.astimezone():%Y-%m-%d %H:%M}")
        lines += [f"  {line}" for line in (last.error or "").splitlines()]
    if pipeline.schedule:
        lines.append(f"Schedule: {pipeline.schedule}")
    return {"progress": now.model_dump(), "last_error": last and last.error}, lines
