"""Frees the disk of versions and cached work that nothing needs. A version's entry and history always stay."""

import time
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from tunegate.config.schema import Pipeline
from tunegate.registry.registry import Registry
from tunegate.registry.snapshot import Snapshot
from tunegate.store.files import remove, size_of
from tunegate.store.home import Home

_DAY = 24 * 3600
_UNUSED_DAYS = 35  # a monthly schedule keeps its cache


class Freed(BaseModel):
    versions: list[int]
    bytes: int


def clean_up(pipeline: Pipeline, *, keep: int | None, whole_cache: bool = False, dry_run: bool = False) -> Freed:
    """Delete the files of unneeded versions, and stale caches.

    `keep` is how many unneeded versions keep their files.
    """
    registry = Registry.of(pipeline)
    rollbacks = pipeline.gc.rollbacks
    with registry.home.sole_run(), registry.writing() as writer:
        registry.champion(repair=True)  # the pointer must have left a version before that is removed
        needed = _needed(writer.now, None if rollbacks == "all" else rollbacks, are_full_models=pipeline.is_full_model)
        needed |= registry.started_from()
        unneeded = [version for number, version in reversed(writer.now.versions.items()) if number not in needed]
        removable = [] if keep is None else [version for version in unneeded if not version.is_removed][keep:]
        gone = removable + [version for version in unneeded if version.is_removed]
        paths = [*map(registry.path, gone), *_stale(registry.home, whole_cache)]
        size = sum(map(size_of, paths)) + sum(map(registry.size, removable))
        if not dry_run:
            for path in paths:
                remove(path)
            for version in removable:
                writer.remove_files(version)
    return Freed(versions=sorted(version.number for version in removable), bytes=size)


def _needed(now: Snapshot, rollbacks: int | None, *, are_full_models: bool) -> set[int]:
    """The numbers of the versions whose files must stay.

    The latest version and the undecided ones are needed to judge them again. Any alias protects its version.

    `rollbacks` bounds the champions that rollbacks restore, and likewise those that were rolled back and still stay.
    """
    versions, history = now.versions, now.history
    needed = {*now.aliases.values(), *now.undecided, *now.rollback_targets()[:rollbacks]}
    needed.add(max(versions, default=0))
    lineage = needed | (history.rolled_back if are_full_models else set())
    for version in reversed(versions.values()):
        if version.number in lineage and version.continues and version.parent:
            lineage.add(version.parent)
    return needed.union(sorted(lineage - needed - set(history.champions), reverse=True)[:rollbacks])


def _stale(home: Home, whole_cache: bool) -> Iterator[Path]:
    """Yield the cache entries, checkpoints and partial files that can be deleted.

    Checkpoints are not cache: an interrupted run resumes from them, so they go only when they are old.
    """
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
