"""Brings what is published up to date with the champion.

Each place says which version it holds. So a publish that failed, a rollback and an alias moved in MLflow all come to
the same thing: a place that is behind.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from tunegate.config.endpoint import Endpoint
from tunegate.config.publishing import Exports, Hub
from tunegate.config.schema import Pipeline
from tunegate.errors import TransientError, TunegateError, explained, may_pass
from tunegate.export.card import model_card
from tunegate.export.files import make_exports, model_files
from tunegate.export.hub import Manifest, Repository
from tunegate.export.job import MERGED, Exported
from tunegate.libraries import library_versions
from tunegate.registry.registry import Registry
from tunegate.registry.version import Version
from tunegate.store.cache import cache_key
from tunegate.store.files import Stored, atomic, digest, remove, scratch
from tunegate.store.home import Home

logger = logging.getLogger(__name__)
CURRENT, _CONTENTS = "current", "exports.json"


class _Contents(Stored):
    version: int
    exports: list[Exported]


def publish_champion(pipeline: Pipeline) -> list[str]:
    """Bring the exports and the Hub up to date. Returns the places that were out of date."""
    if not (settings := pipeline.publish):
        return []
    registry = Registry.of(pipeline)
    places = list[str]()
    done = None
    with _publish_lock(registry.home):
        while (champion := registry.champion(repair=True)) and champion.files != done:  # may change meanwhile
            try:
                places += _update_current_link(pipeline, champion, settings)
                if settings.hub:
                    places += _push(pipeline, champion, settings, Repository(settings.hub, pipeline.name))
            except Exception as error:
                raise (TransientError if may_pass(error) else TunegateError)(
                    f"Version {champion.number} is the champion, but was not published. The next run tries again.\n"
                    + explained(error)
                ) from error
            done = champion.files
        if not (champion and settings.are_wanted):  # or the link would go on leading to an old champion
            remove(registry.home.exports)
    return list(dict.fromkeys(places))


def push_version(pipeline: Pipeline, version: Version, settings: Hub) -> tuple[Repository, bool]:
    """Push a version with the pipeline's exports. Returns the repository, and whether it was out of date."""
    repository = Repository(settings, pipeline.name)
    with _publish_lock(Home.of(pipeline)):
        return repository, any(_push(pipeline, version, pipeline.publish or Exports(), repository))


def _publish_lock(home: Home) -> AbstractContextManager[None]:
    return home.in_turn(f"publish-{home.name}", "Another process is publishing. This one waits for it.")


def _update_current_link(pipeline: Pipeline, version: Version, settings: Exports) -> Iterator[str]:
    if not settings.are_wanted:
        return
    link = Home.of(pipeline).exports / CURRENT
    folder = _folder(pipeline, version, settings)
    if link.resolve() != folder.resolve() or not _is_complete(folder):
        exports = _exports(pipeline, version, settings)
        with scratch(link.parent) as new:
            new.symlink_to(folder.name)
            new.replace(link)
        yield from (str(link / each.name) for each in exports)
    for other in set(link.parent.iterdir()) - {link, folder}:
        remove(other)


def _push(pipeline: Pipeline, version: Version, settings: Exports, repository: Repository) -> Iterator[str]:
    manifest = Manifest(
        pipeline=pipeline.name, version=version.number, digest=_digest(pipeline.endpoint, version, settings)
    )
    if (there := repository.look()) and there.digest == manifest.digest:
        return
    folder = Registry.of(pipeline).folder(version, repair=True)
    made = _folder(pipeline, version, settings)
    exports = _exports(pipeline, version, settings) if settings.are_wanted else []
    if not folder.report().is_chat:  # its merged export is only a copy
        exports = [each for each in exports if each.name != MERGED]
    paths = (path for each in exports for path in (made / each.name, *(made / each.name).rglob("*")))
    files = model_files(pipeline, folder)
    files |= {path.relative_to(made).as_posix(): path for path in paths if path.is_file()}
    card = model_card(repository.id, version, folder.report(), exports)
    repository.push(manifest, {**files, "README.md": card.encode()})
    yield repository.url


def _exports(pipeline: Pipeline, version: Version, settings: Exports) -> list[Exported]:
    folder = _folder(pipeline, version, settings)
    if not _is_complete(folder):
        with atomic(folder) as partial:
            exports = make_exports(pipeline, Registry.of(pipeline).folder(version, repair=True), settings, partial)
            _Contents(version=version.number, exports=exports).write(partial / _CONTENTS)
            remove(folder)
    return _Contents.read(folder / _CONTENTS).exports


def _is_complete(folder: Path) -> bool:
    listing = folder / _CONTENTS
    return listing.exists() and all((folder / each.name).exists() for each in _Contents.read(listing).exports)


def _folder(pipeline: Pipeline, version: Version, settings: Exports) -> Path:
    return (
        Home.of(pipeline).exports / f"{version.number}-{cache_key(_digest(pipeline.endpoint, version, settings))[:8]}"
    )


def _digest(endpoint: Endpoint, version: Version, settings: Exports) -> str:
    """A digest of what is published. It covers tunegate's release, which may correct an export or its card."""
    formats = settings.model_dump(include={"merged", "gguf", "tolerance"})
    return digest([library_versions().get("tunegate"), version.files, formats, endpoint.system_prompt])
