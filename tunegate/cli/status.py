from datetime import datetime
from typing import Annotated, Any

import typer
from rich.text import Text

from tunegate.cli.terminal import DEFAULT_CONFIG, AsJson, ConfigFile, out, print_json, working
from tunegate.config.loading import Config
from tunegate.config.schema import Pipeline


def status(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A pipeline. Default: all of them.")] = None,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Show the champion, and what a run is doing."""
    with working(as_json):
        file = Config(config)
        found = {each: _status(file.for_use(each)) for each in ([name] if name else file.names)}
    if as_json:
        print_json(found[name][0] if name else {each: document for each, (document, _) in found.items()})
        return
    for each, (_, lines) in found.items():
        out.print(Text.assemble((each, "bold"), *(f"\n  {line}" for line in lines)))


def _status(pipeline: Pipeline) -> tuple[dict[str, Any], list[str]]:
    from tunegate.champion.chain import staleness
    from tunegate.champion.mirror import Mirror
    from tunegate.champion.serving import reigning
    from tunegate.store import progress
    from tunegate.tracking.registry import CHALLENGER

    mirror = Mirror(pipeline)
    champion = reigning(mirror)
    path = str(mirror.folder(champion).path) if champion else None
    now = progress.current(mirror.home)
    lines = [f"Champion: version {champion.number}, in {path}" if champion else "Champion: none yet"]
    if stale := champion and staleness(pipeline, mirror.folder(champion)):
        lines.append(f"Stale: {stale}")
    if challenger := mirror.registry.aliases().get(CHALLENGER):
        lines.append(f"Awaiting approval: version {challenger}")
    if now.is_active:
        lines.append(f"Running: {now}")
    elif now.status != "idle":
        ended = datetime.fromtimestamp(mirror.home.progress.stat().st_mtime)
        lines.append(f"Last run: {now.status}, {ended:%Y-%m-%d %H:%M}")
    if pipeline.schedule:
        lines.append(f"Schedule: {pipeline.schedule}")
    number = champion.number if champion else None
    standing = {"champion": number, "path": path, "challenger": challenger, "stale": bool(stale)}
    return standing | {"progress": now.model_dump()}, lines
