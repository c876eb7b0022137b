"""The commands that show the history of decisions, and those that add a person's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from tunegate import notify
from tunegate.cli.terminal import DEFAULT_CONFIG, AsJson, ConfigFile, Name, out, print_json, working
from tunegate.config.loading import Config
from tunegate.config.schema import Pipeline
from tunegate.wording import capitalised, printable

if TYPE_CHECKING:
    from tunegate.champion.history import Event
    from tunegate.champion.succession import Succession

Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why. It is kept in the history.")]
_COLOURS = {"promoted": "green", "rejected": "red", "passed": "yellow", "restored": "cyan", "withdrawn": "cyan"}


def history(name: Name, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show every decision, oldest first: who made it, when and why."""
    with _opened(name, config, as_json) as succession:
        events, targets = succession.history.events, succession.rollback_targets()
    if as_json:
        standing = {"champion": succession.champion, "challenger": succession.challenger, "rollback_targets": targets}
        print_json(standing | {"decisions": list(map(_as_json, events))})
        return
    for event in events:
        when = f"{event.at.astimezone():%Y-%m-%d %H:%M %Z}  "
        out.print(Text.assemble((when, "dim"), _headline(event), f" ({printable(event.who)})"))
        out.print(
            f"  {printable(' '.join((capitalised(event.reason) if event.mlflow_run_id else event.reason).split()))}"
        )
    out.print("\n" * bool(events) + succession.standing())


def promote(
    name: Name,
    version: Annotated[int, typer.Argument(min=1, metavar="V", help="The version.")],
    reason: Reason,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Make a version the champion: approve a challenger, or overrule the gate."""
    with _opened(name, config, as_json) as succession:
        before = succession.versions.get(version)
        event = succession.promote(version, reason)
    _follow_up(succession.pipeline, event, as_json)
    if before and before.verdict == "rejected" and before.decision and not as_json:
        out.print(f"  This overrules the gate, which found: {printable(before.decision.reasons[0])}.")


def rollback(name: Name, reason: Reason, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Restore the champion before this one. A second rollback goes further back."""
    with _opened(name, config, as_json) as succession:
        event = succession.roll_back(reason)
    _follow_up(succession.pipeline, event, as_json)
    if event.previous and not as_json:
        out.print(f"  Runs are skipped while the data and settings are those of version {event.previous}.")


@contextmanager
def _opened(name: str, config: Path, as_json: bool) -> Iterator["Succession"]:
    with working(as_json):
        pipeline = Config(config).for_use(name)
        from tunegate.champion.mirror import Mirror
        from tunegate.champion.succession import Succession

        with Succession.open(Mirror(pipeline)) as succession:
            yield succession


def _follow_up(pipeline: Pipeline, event: "Event", as_json: bool) -> None:
    notify.send(pipeline.notify, pipeline.name, event.news, event.sentence())
    if not as_json:
        out.print(_headline(event) + ".")
    with working(as_json):
        from tunegate.publishing.publish import publish_champion

        published = publish_champion(pipeline)
    if as_json:
        print_json({"champion": event.version} | _as_json(event) | {"published": published})
    else:
        for place in published:
            out.print(f"  Published: {place}")


def _headline(event: "Event") -> Text:
    return Text(event.headline(), f"bold {_COLOURS[event.action]}")


def _as_json(event: "Event") -> dict[str, object]:
    return event.model_dump(mode="json", exclude={"format", "sequence", "fingerprint"})
