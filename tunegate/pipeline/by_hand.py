"""A person's decisions, whether they come from a command, from Prefect's form or from a page."""

from typing import Literal

from tunegate import notify
from tunegate.config.schema import Pipeline
from tunegate.registry.history import Decision
from tunegate.registry.writer import Writer

Wish = Literal["promote", "close", "rollback"]


def carry_out(
    pipeline: Pipeline, writer: Writer, wish: Wish, version: int | None, reason: str, who: str | None = None
) -> Decision:
    """A rollback takes no `version`. Without `who`, it is the user of this process."""
    if version is None:
        return writer.roll_back(reason, who)
    if wish == "close":
        return writer.close(version, reason, who)
    return writer.promote(version, reason, who, has_fallback=bool(pipeline.endpoint.fallback))


def announce(pipeline: Pipeline, decision: Decision, link: str | None = None) -> None:
    notify.send(pipeline.notify, pipeline.name, decision.news, decision.sentence(), link)
