"""The commands that show and manage versions: history, promote, close, rollback and gc."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from rich.text import Text

from tunegate.cli.terminal import DEFAULT_CONFIG, AsJson, ConfigFile, Name, NameOrAll, out, print_json, working
from tunegate.config.loading import Config
from tunegate.config.schema import Pipeline
from tunegate.wording import capitalised, printable, versions_listed

if TYPE_CHECKING:
    from tunegate.pipeline.by_hand import Wish
    from tunegate.registry.history import Decision
    from tunegate.registry.snapshot import Snapshot

Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why. It is kept in the history.")]
_COLOURS = {"promoted": "green", "rejected": "red", "passed": "yellow", "restored": "cyan", "withdrawn": "cyan"}


def history(name: Name, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show every decision, oldest first: who made it, when and why."""
    from tunegate.registry.history import GATE

    with working(as_json):
        pipeline = Config(config).for_use(name)
        from tunegate.registry.registry import Registry

        now = Registry.of(pipeline).snapshot()
    decisions, targets = now.history.decisions, now.rollback_targets()
    if as_json:
        statuses = {number: now.status(number) for number in now.versions}
        standing = {"champion": now.champion, "challenger": now.challenger, "rollback_targets": targets}
        print_json(
            standing | {"undecided": now.undecided, "statuses": statuses, "decisions": list(map(_as_json, decisions))}
        )
        return
    for decision in decisions:
        when = f"{decision.at.astimezone():%Y-%m-%d %H:%M %Z}  "
        out.print(Text.assemble((when, "dim"), _headline(decision), f" ({printable(decision.who)})"))
        reason = capitalised(decision.reason) if decision.who == GATE else decision.reason
        out.print(f"  {printable(' '.join(reason.split()))}")
        if decision.occasion:
            out.print(f"  {printable(' '.join(decision.occasion.split()))}")
    out.print(f"\n{now.standing()}" if decisions else now.standing())


def promote(
    name: Name,
    version: Annotated[int, typer.Argument(min=1, metavar="V", help="The version.")],
    reason: Reason,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Make a version the champion: approve a challenger, overrule the gate, or let free text take over."""
    pipeline, decision, now = _decided(name, config, "promote", version, reason, as_json)
    _follow_up(pipeline, decision, as_json)
    if decision.overrules and (found := now.versions[version].gate_result) and not as_json:
        out.print(f"  The gate had found: {printable(found.reasons[0])}.")


def close(
    name: Name,
    version: Annotated[int, typer.Argument(min=1, metavar="V", help="A version that waits.")],
    reason: Reason,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Decline a version that is undecided or awaits approval, so that nothing promotes it."""
    _, decision, now = _decided(name, config, "close", version, reason, as_json)
    if as_json:
        print_json({"champion": now.champion} | _as_json(decision) | {"undecided": now.undecided})
    else:
        out.print(_headline(decision) + ".", now.standing())


def rollback(name: Name, reason: Reason, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Restore the champion before this one. A second rollback goes further back."""
    pipeline, decision, _ = _decided(name, config, "rollback", None, reason, as_json)
    _follow_up(pipeline, decision, as_json)
    if decision.previous and not as_json:
        out.print(f"  Runs are skipped while the data and settings are those of version {decision.previous}.")


def _decided(
    name: str, config: Path, wish: "Wish", version: int | None, reason: str, as_json: bool
) -> tuple[Pipeline, "Decision", "Snapshot"]:
    with working(as_json):
        pipeline = Config(config).for_use(name)
        from tunegate.pipeline.by_hand import announce, carry_out
        from tunegate.registry.registry import Registry

        with Registry.of(pipeline).writing() as writer:
            decision = carry_out(pipeline, writer, wish, version, reason)
    announce(pipeline, decision)
    return pipeline, decision, writer.now


def _follow_up(pipeline: Pipeline, decision: "Decision", as_json: bool) -> None:
    if not as_json:
        out.print(_headline(decision) + ".")
    with working(as_json):
        from tunegate.export.publish import publish_champion

        published = publish_champion(pipeline)
    if as_json:
        print_json({"champion": decision.version} | _as_json(decision) | {"published": published})
    else:
        for place in published:
            out.print(f"  Published: {place}")


def _headline(decision: "Decision") -> Text:
    return Text(decision.headline(), f"bold {'yellow' if decision.undecided else _COLOURS[decision.action]}")


def _as_json(decision: "Decision") -> dict[str, object]:
    return decision.model_dump(mode="json", exclude={"format", "sequence", "fingerprint"})


def gc(
    name: NameOrAll = None,
    keep: Annotated[int | None, typer.Option(min=0, metavar="N", help="Instead of gc.keep.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Free the disk of caches and of unneeded versions.

    The champion, the last gc.rollbacks champions before it (all unless set), any version that has an alias or that
    another pipeline started from, the undecided ones and the latest always stay. Of the rest, the newest gc.keep stay.
    """
    with working(as_json):
        file = Config(config)
        pipelines = [file.pipeline(each) for each in ([name] if name else file.names)]
        from tunegate.pipeline.cleanup import clean_up
        from tunegate.store.home import Home

        with ExitStack() as locks:  # all first, so that nothing is removed if one of them is running
            for pipeline in pipelines:
                locks.enter_context(Home.of(pipeline).sole_run())
            freed = {
                each.name: clean_up(
                    each,
                    keep=each.gc.keep if keep is None else keep,
                    whole_cache=True,
                    dry_run=dry_run,
                )
                for each in pipelines
            }
    if as_json:
        documents = {each: found.model_dump() for each, found in freed.items()}
        print_json(documents[name] if name else documents)
        return
    for each, found in freed.items():
        what = f"the cache and the files of {versions_listed(found.versions)}" if found.versions else "the cache"
        out.print(f"{each}: {'would remove' if dry_run else 'removed'} {what} ({decimal(found.bytes)}).")
