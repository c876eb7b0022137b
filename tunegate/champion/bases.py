"""Finds the very base model that a version was trained on."""

from collections.abc import Iterator
from pathlib import Path

from tunegate.champion.mirror import folder_of
from tunegate.champion.version import VersionFolder
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError
from tunegate.methods.assignments import Contender
from tunegate.models.base import Base, folder_revision, locate


def as_served(pipeline: Pipeline, folder: VersionFolder, pinned: Base | None = None) -> Contender:
    """The version, with its base if it is an adapter.

    `pinned` is a base that has just been digested, which spares doing so again.
    """
    report = folder.report()
    return folder.contender(report.base.id if report.is_whole else _base_of(pipeline, folder, pinned))


def as_it_began(pipeline: Pipeline, folder: VersionFolder, pinned: Base | None = None) -> Contender:
    """The version's base, under the other pipeline's adapter that it was trained from, if any."""
    report = folder.report()
    start = folder_of(pipeline, report.origin).path if report.origin and report.origin != report.foundation else None
    return folder.contender(_base_of(pipeline, folder, pinned)).model_copy(update={"weights": start})


def is_base(folder: VersionFolder, name: str) -> bool:
    base = folder.report().base
    return folder_revision(Path(name)) == base.revision if Path(name).is_absolute() else name == base.id


def _base_of(pipeline: Pipeline, folder: VersionFolder, pinned: Base | None) -> str:
    """A base in a folder may have moved since, or changed."""
    report = folder.report()
    if pinned and pinned.revision == report.base.revision:
        return pinned.id
    if not report.base.is_local:
        return report.base.id

    def places() -> Iterator[str]:
        yield str(folder_of(pipeline, report.foundation).path) if report.foundation else report.base.id
        if pipeline.model.id:
            yield locate(pipeline.model.id, pipeline.root)[0]

    if place := next((place for place in places() if is_base(folder, place)), None):
        return place
    raise InputError(
        f"The base model in {report.base.id} is gone, or has changed since {folder.path} was trained on it.\n"
        "Restore it, and keep a new base in a folder of its own. If it is lost, remove the champion alias in MLflow."
    )
