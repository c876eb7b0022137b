"""Finds a version for a program that wants to use it."""

from pathlib import Path

from tunegate.champion.mirror import Mirror
from tunegate.champion.version import Version, VersionFolder
from tunegate.config.schema import Pipeline
from tunegate.errors import InputError
from tunegate.methods.jobs import Contender
from tunegate.models.base import folder_revision, locate


def find_version(mirror: Mirror, number: int | None) -> Version:
    version = mirror.champion() if number is None else mirror.registry.version(number)
    if version is None:
        raise InputError(f"{mirror.home.name} has no champion yet. Train one with: tunegate run {mirror.home.name}")
    return version


def resolve_folder(pipeline: Pipeline, number: int | None = None, expected_base: str | None = None) -> VersionFolder:
    """The champion's verified folder, or that of the version with this number."""
    mirror = Mirror(pipeline)
    version = find_version(mirror, number)
    folder = mirror.folder(version)
    base = folder.report().base
    if expected_base is not None and not _is_base(folder, locate(expected_base, pipeline.root)[0]):
        raise InputError(f"Version {version.number} of {pipeline.name} was trained on {base.id}, not {expected_base}.")
    return folder


def as_served(pipeline: Pipeline, folder: VersionFolder) -> Contender:
    """The version with the base that it was trained on. A base in a folder may have moved since, or changed."""
    base = folder.report().base
    if not base.is_local:
        return folder.contender()
    for place in dict.fromkeys([base.id, locate(pipeline.model.id, pipeline.root)[0]]):
        if _is_base(folder, place):
            return folder.contender(base.model_copy(update={"id": place}))
    raise InputError(
        f"The base model in {base.id} is gone, or has changed since {folder.path} was trained on it.\n"
        f"Restore it, or train on the new one: tunegate run {pipeline.name}"
    )


def _is_base(folder: VersionFolder, name: str) -> bool:
    base = folder.report().base
    return folder_revision(Path(name)) == base.revision if Path(name).is_absolute() else name == base.id
