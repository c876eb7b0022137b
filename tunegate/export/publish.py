"""Brings what is published up to date with the champion.

Each place says which version it holds. So a publish that failed, a rollback and an alias moved in MLflow all come to
the same thing: a place that is behind.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from tunegate.config.publishing import Exports, Hub
from tunegate.config.schema import Pipeline
from tunegate.errors import TransientError, TunegateError, explained, may_pass
from tunegate.export.card import model_card
from tunegate.export.files import make_exports, model_files
from tunegate.export.hub import Manifest, Repository
from tunegate.export.job import MERGED, Exported
from tunegate.registry.mirror import Mirror
from tunegate.registry.version import Version
from tunegate.store.files import Stored, atomic, digest, remove, scratch

logger = logging.getLogger(__name__)
CURRENT, _CONTENTS = "current", "exports.json"
_LAYOUT = 3  # raise this when a change to tunegate corrects exports or cards, so that they are made again


class _Contents(Stored):
    version: int
    exports: list[Exported]


def publish_champion(pipeline: Pipeline) -> list[str]:
    """Bring the exports and the Hub up to date. Returns the places that were out of date."""
    if not (settings := pipeline.publish):
        return []
    mirror, places, done = Mirror(pipeline), list[str](), None
    with _publish_lock(mirror):
        while (champion := mirror.champion(repair=True)) and champion.files != done:  # may change meanwhile
            try:
                places += _update_current_link(mirror, champion, settings)
                if settings.hub:
                    places += _push(mirror, champion, settings, Repository(settings.hub, pipeline.name))
            except Exception as error:
                raise (TransientError if may_pass(error) else TunegateError)(
                    f"Version {champion.number} is the champion, but was not published. The next run tries again.\n"
                    + explained(error)
                ) from error
            done = champion.files
        if not (champion and settings.are_wanted):  # or the link would go on leading to an old champion
            remove(mirror.home.exports)
    return list(dict.fromkeys(places))


def push_version(mirror: Mirror, version: Version, settings: Hub) -> tuple[Repository, bool]:
    """Push a version with the pipeline's exports. Returns the repository, and whether it was out of date."""
    repository = Repository(settings, mirror.pipeline.name)
    with _publish_lock(mirror):
        return repository, any(_push(mirror, version, mirror.pipeline.publish or Exports(), repository))


def _publish_lock(mirror: Mirror) -> AbstractContextManager[None]:
    return mirror.home.in_turn(f"publish-{mirror.home.name}", "Another process is publishing. This one waits for it.")


def _update_current_link(mirror: Mirror, version: Version, settings: Exports) -> Iterator[str]:
    if not settings.are_wanted:
        return
    link, folder = mirror.home.exports / CURRENT, _folder(mirror, version, settings)
    if link.resolve() != folder.resolve() or not _is_complete(folder):
        exports = _exports(mirror, version, settings)
        with scratch(link.parent) as new:
            new.symlink_to(folder.name)
            new.replace(link)
        yield from (str(link / each.name) for each in exports)
    for other in set(link.parent.iterdir()) - {link, folder}:
        remove(other)


def _push(mirror: Mirror, version: Version, settings: Exports, repository: Repository) -> Iterator[str]:
    manifest = Manifest(
        pipeline=mirror.pipeline.name, version=version.number, digest=_digest(mirror, version, settings)
    )
    if (there := repository.look()) and there.digest == manifest.digest:
        return
    folder, made = mirror.folder(version, repair=True), _folder(mirror, version, settings)
    exports = _exports(mirror, version, settings) if settings.are_wanted else []
    if not folder.report().is_chat:  # its merged export is only a copy
        exports = [each for each in exports if each.name != MERGED]
    paths = (path for each in exports for path in (made / each.name, *(made / each.name).rglob("*")))
    files = model_files(mirror.pipeline, folder)
    files |= {path.relative_to(made).as_posix(): path for path in paths if path.is_file()}
    card = model_card(repository.id, version, folder.report(), exports)
    repository.push(manifest, {**files, "README.md": card.encode()})
    yield repository.url


def _exports(mirror: Mirror, version: Version, settings: Exports) -> list[Exported]:
    folder = _folder(mirror, version, settings)
    if not _is_complete(folder):
        with atomic(folder) as partial:
            exports = make_exports(mirror.pipeline, mirror.folder(version, repair=True), settings, partial)
            _Contents(version=version.number, exports=exports).write(partial / _CONTENTS)
            remove(folder)
    return _Contents.read(folder / _CONTENTS).exports


def _is_complete(folder: Path) -> bool:
    listing = folder / _CONTENTS
    return listing.exists() and all((folder / each.name).exists() for each in _Contents.read(listing).exports)


def _folder(mirror: Mirror, version: Version, settings: Exports) -> Path:
    return mirror.home.exports / f"{version.number}-{_digest(mirror, version, settings)[:8]}"


def _digest(mirror: Mirror, version: Version, settings: Exports) -> str:
    formats = settings.model_dump(include={"merged", "gguf", "tolerance"})
    return digest([_LAYOUT, version.files, formats, mirror.pipeline.endpoint.system_prompt])
