"""Finds a version for a program that wants to use it: the champion, or one by its number."""

import logging

from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, brief
from tunegate.models.base import locate
from tunegate.registry.mirror import Mirror, is_base
from tunegate.registry.pointer import read_pointer
from tunegate.registry.promotion import Promoter
from tunegate.registry.registry import CHAMPION
from tunegate.registry.version import Version, VersionFolder

logger = logging.getLogger(__name__)


def find_version(mirror: Mirror, number: int | None) -> Version:
    version = current_champion(mirror) if number is None else mirror.registry.version(number)
    if version is None:
        raise InputError(f"{mirror.home.name} has no champion yet. Train one with: tunegate run {mirror.home.name}")
    return version


def resolve_folder(pipeline: Pipeline, number: int | None = None, expected_base: str | None = None) -> VersionFolder:
    """The champion's verified folder, or that of the version with this number."""
    mirror = Mirror(pipeline)
    version = find_version(mirror, number)
    folder = mirror.folder(version)
    base = folder.report().base
    if expected_base is not None and not is_base(folder, locate(expected_base, pipeline.root)[0]):
        raise InputError(f"Version {version.number} of {pipeline.name} was trained on {base.id}, not {expected_base}.")
    return folder


def current_champion(mirror: Mirror, *, repair: bool = False) -> Version | None:
    """The champion, mirrored. If the alias has been moved, that enters the history before anything is served."""
    pointer = read_pointer(mirror.home, ignore_damaged=repair)
    if (pointer and pointer.version) != mirror.registry.aliases().get(CHAMPION):
        try:
            with Promoter.open(mirror):
                pass
        except Exception as error:  # a server may be allowed to read the registry and nothing more
            logger.warning("The change of champion could not be recorded: %s", brief(error))
    return mirror.champion(repair=repair)
