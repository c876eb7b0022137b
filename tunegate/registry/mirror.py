"""Keeps verified local copies of the registry's versions, and finds the very base model of each."""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tunegate.config.schema import Pipeline
from tunegate.errors import InputError, TunegateError, brief
from tunegate.methods.scoring import ModelSpec
from tunegate.models.base import Base, folder_revision, locate
from tunegate.registry.pointer import Pointer, pointer_path, read_pointer, require_inside
from tunegate.registry.registry import Registry
from tunegate.registry.version import Origin, Version, VersionFolder
from tunegate.store.files import atomic, digest_files, remove, scratch
from tunegate.store.home import Home

logger = logging.getLogger(__name__)
_REMEMBERED_DIGESTS = 100  # which fit in a tag


class Mirror:
    """The local copies of one pipeline's versions.

    A missing file is fetched, and an altered one refused or repaired.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.home = pipeline, Home.of(pipeline)
        self.registry = Registry(self.home)
        self.lock = self.home.lock(f"mirror-{pipeline.name}")
        self._verified: dict[int, str] = {}
        """Each folder's digest. A mirror lasts for one step or command, so one check is enough."""

    def champion(self, *, repair: bool = False) -> Version | None:
        """The version that has the alias, with its folder and the pointer brought up to date."""
        with self.lock:  # or a slow reader could point back at a champion that has just been replaced
            version = self.registry.champion()
            if version is None:
                if pointer_path(self.home).exists():
                    self._require_same_registry()
                    logger.warning("The registry has no champion, so %s was removed.", pointer_path(self.home))
                    remove(pointer_path(self.home))
                return None
            folder = self.folder(version, repair=repair)
            previous = read_pointer(self.home, ignore_damaged=repair)
            since = previous.activated_at if previous and previous.version == version.number else int(time.time())
            pointer = self._pointer(version, folder, since)
            if pointer != previous:
                pointer.write(pointer_path(self.home))
            return version

    def folder(self, version: Version, *, repair: bool = False) -> VersionFolder:
        """The version's folder, checked against the digest that was registered with it."""
        path = self.path(version)
        with self.lock:
            if not (path.exists() or path.is_symlink()):
                self._fetch(version, path)
            elif version.number not in self._verified:
                try:
                    self._verify(path, version)
                except TunegateError:
                    if not repair:
                        raise
                    logger.warning("%s was altered. Fetching it from the registry again.", path)
                    self._fetch(version, path)
        return VersionFolder(path)

    def latest(self) -> VersionFolder | None:
        """The folder of the newest version, unless its files are gone. A run can do without it."""
        for version in self.registry.versions()[-1:]:
            try:
                return self.folder(version, repair=True)
            except TunegateError as error:
                logger.warning("The latest version cannot be read, so the run goes by the champion. %s", brief(error))
        return None

    def replace_rows(self, version: Version, replacements: dict[str, Path]) -> Version:
        """Replace files that have the text of rows, here and in the registry.

        Each new digest is recorded before its file is sent, so the registry's copy is valid wherever this stops.
        """
        with self.lock, scratch(self.path(version).parent) as copy:
            shutil.copytree(self.folder(version, repair=True).path, copy)
            for name, content in replacements.items():
                shutil.copyfile(content, copy / name)
                purged = [*version.erasure.purged, digest_files(copy)][-_REMEMBERED_DIGESTS:]
                version = self.registry.note_erasure(version, purged=purged)
                self.registry.replace_rows(version, copy / name)
            self._fetch(version, self.path(version))
        if self._verified[version.number] != version.digests[-1]:
            raise TunegateError(
                f"MLflow still has the erased rows of version {version.number}. It must let them be overwritten."
            )
        return version

    def renew_purged(self) -> None:
        """Fetch again the local copies that still have erased rows."""
        purged = [each for each in self.registry.versions() if each.erasure.purged and not each.is_removed]
        for version in (each for each in purged if self.path(each).exists()):
            with suppress(TunegateError):  # a damaged version must not hold up the others
                self.folder(version, repair=True)
        if purged:
            self.champion(repair=True)  # the pointer has the folder's digest

    def path(self, version: Version) -> Path:
        return self.home.version(version.number)

    def _require_same_registry(self) -> None:
        """Refuse a registry that does not know the model.

        Runs there would promote whatever beats the base.
        """
        if not self.registry.has_model():
            raise InputError(
                f'MLflow has no model "{self.home.name}", although that has had a champion here.\n'
                f"Check MLFLOW_TRACKING_URI, or undo its renaming. To start afresh, delete {self.home.models}"
            )

    def _verify(self, path: Path, version: Version) -> None:
        require_inside(self.home, path, culprit=path)
        if (found := digest_files(path)) not in version.digests:
            raise TunegateError(
                f"{path}: files of version {version.number} are missing, added or altered.\n"
                "Delete that folder, and it is fetched from the registry again."
            )
        self._verified[version.number] = found
        if found != version.digests[-1]:  # it has rows that were erased from another machine
            self._fetch(version, path)

    def _fetch(self, version: Version, path: Path) -> None:
        with atomic(path) as partial:
            self.registry.download(version, partial)
            if (found := digest_files(partial)) not in version.digests:
                raise TunegateError(
                    f"The registry's copy of {self.home.name} version {version.number} is incomplete or altered.\n"
                    "Restore MLflow's artifacts from a backup, or give the champion alias to another version."
                )
            remove(path)
        self._verified[version.number] = found

    def _pointer(self, version: Version, folder: VersionFolder, activated_at: int) -> Pointer:
        report = folder.report()
        needed = None if report.is_full_model else report.foundation
        return Pointer(
            version=version.number,
            base_model=str(folder_of(self.pipeline, needed).path) if needed else report.base.id,
            base_revision=report.base.revision,
            quantization=report.training.quantization,
            adapter_path=folder.path.relative_to(self.home.models).as_posix(),
            is_whole_model=report.is_full_model,
            training_mode=report.method,
            system_prompt=folder.profile().system_prompt,
            dataset_fingerprint=report.data_fingerprint,
            validation_loss=version.gate_result.metrics["candidate"]["loss"] if version.gate_result else None,
            activated_at=activated_at,
            files=self._verified[version.number],
        )


def mirror_of(pipeline: Pipeline, origin: Origin) -> Mirror:
    """The mirror of the origin's pipeline, by name alone, since pipelines.yaml may no longer have that pipeline."""
    return Mirror(pipeline.model_copy(update={"name": origin.pipeline}))


def folder_of(pipeline: Pipeline, origin: Origin) -> VersionFolder:
    mirror = mirror_of(pipeline, origin)
    version = mirror.registry.version(origin.version)
    if version.files != origin.files:  # MLflow numbers from 1 again once a model has been deleted
        raise InputError(
            f"In MLflow, {origin} is no longer the one that {pipeline.name} was trained from.\n"
            f"Restore the registry, or remove the champion alias of {pipeline.name} and run it again."
        )
    return mirror.folder(version, repair=True)


def model_spec(pipeline: Pipeline, folder: VersionFolder, pinned: Base | None = None) -> ModelSpec:
    """The version with its base model. `pinned` is a base that has just been digested, which spares doing so again."""
    report = folder.report()
    return folder.spec(report.base.id if report.is_full_model else _base_of(pipeline, folder, pinned))


def starting_model(pipeline: Pipeline, folder: VersionFolder, pinned: Base | None = None) -> ModelSpec:
    """The version's base, under the other pipeline's adapter that it was trained from, if any."""
    report = folder.report()
    start = folder_of(pipeline, report.origin).path if report.origin and report.origin != report.foundation else None
    return folder.spec(_base_of(pipeline, folder, pinned)).model_copy(update={"weights": start})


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
        if foundation := report.foundation:
            yield str(Home(pipeline.home, foundation.pipeline).version(foundation.version))
        yield str(folder_of(pipeline, foundation).path) if foundation else report.base.id
        if pipeline.model.id:
            yield locate(pipeline.model.id, pipeline.root)[0]

    if place := next((place for place in places() if is_base(folder, place)), None):
        return place
    raise InputError(
        f"The base model in {report.base.id} is gone, or has changed since {folder.path} was trained on it.\n"
        "Restore it, and keep a new base in a folder of its own. If it is lost, remove the champion alias in MLflow."
    )
