"""Frees the disk of versions and cached work that nothing needs. A version's entry and history always stay."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tunegate.registry.mirror import Mirror
from tunegate.registry.promotion import Promoter
from tunegate.store.files import remove, size_of
from tunegate.store.home import Home

_DAY = 24 * 3600
_UNUSED_DAYS = 35  # a monthly schedule keeps its cache


class Freed(BaseModel):
    versions: list[int]
    bytes: int


def clean_up(
    mirror: Mirror,
    *,
    keep: int | None,
    rollbacks: int | Literal["all"] | None = None,
    whole_cache: bool = False,
    dry_run: bool = False,
) -> Freed:
    with mirror.home.sole_run(), Promoter.open(mirror) as promoter:
        mirror.champion(repair=True)  # the pointer must have left a version before that is removed
        needed = _needed(promoter, rollbacks if isinstance(rollbacks, int) else None) | mirror.registry.started_from()
        unneeded = [version for number, version in reversed(promoter.versions.items()) if number not in needed]
        removable = [] if keep is None else [version for version in unneeded if not version.is_removed][keep:]
        gone = removable + [version for version in unneeded if version.is_removed]
        paths = [*map(mirror.path, gone), *_stale(mirror.home, whole_cache)]
        size = sum(map(size_of, paths)) + sum(map(mirror.registry.size, removable))
        if not dry_run:
            for path in paths:
                remove(path)
            for version in removable:
                mirror.registry.remove_files(version)
    return Freed(versions=sorted(version.number for version in removable), bytes=size)


def _needed(promoter: Promoter, rollbacks: int | None) -> set[int]:
    """The latest version and the undecided ones are needed to judge them again. Any alias protects its version.

    `rollbacks` bounds the champions that rollbacks restore, and likewise those that were rolled back and still stay.
    """
    versions, history = promoter.versions, promoter.history
    needed = {*promoter.aliases.values(), *promoter.undecided, *promoter.rollback_targets()[:rollbacks]}
    needed.add(max(versions, default=0))
    lineage = needed | (history.rolled_back if promoter.pipeline.is_full_model else set())
    for version in reversed(versions.values()):
        if version.number in lineage and version.continues and version.parent:
            lineage.add(version.parent)
    return needed.union(sorted(lineage - needed - set(history.champions), reverse=True)[:rollbacks])


def _stale(home: Home, whole_cache: bool) -> Iterator[Path]:
    """Checkpoints are not cache: an interrupted run resumes from them, so they go only when they are old."""
    cache = {
        home.tables: 1,
        home.renderings: _UNUSED_DAYS,
        **dict.fromkeys((home.results, home.predictions), _UNUSED_DAYS),
    }
    for folder, days in (cache | {home.work: _UNUSED_DAYS}).items():
        for path in folder.glob("*"):
            if (whole_cache and folder in cache) or time.time() - path.lstat().st_mtime > days * _DAY:
                yield path
    yield from home.models.glob("**/.partial-*")  # left by a crash, since every writer there holds the mirror's lock
