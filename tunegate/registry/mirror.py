"""Keeps verified local copies of the registry's versions, and finds the very base model of each."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tunegate.answers.base import FreeText
from tunegate.config.endpoint import SystemPrompt
from tunegate.errors import InputError, TunegateError, brief
from tunegate.methods.scoring import ModelSpec
from tunegate.models.base import Base, folder_revision
from tunegate.registry.pointer import Pointer, pointer_path, read_pointer, require_inside
from tunegate.registry.store import Store
from tunegate.registry.version import Origin, Version, VersionFolder
from tunegate.store.files import atomic, digest_files, remove
from tunegate.store.home import Home

logger = logging.getLogger(__name__)


class Mirror:
    """The local copies of one pipeline's versions.

    A missing file is fetched, and an altered one refused or repaired.
    """

    def __init__(self, home: Home, configured_base: str | None = None, system_prompt: SystemPrompt = "auto") -> None:
        """`configured_base` is where pipelines.yaml has the base model now, in case that has moved."""
        self.home, self._configured_base, self._system_prompt = home, configured_base, system_prompt
        self._lock = home.lock(f"mirror-{home.name}")
        self._verified: dict[int, str] = {}
        """Each folder's digest. A mirror lasts for one step or command, so one check is enough."""

    @cached_property
    def _store(self) -> Store:
        """Connected only when it is needed, so that a local folder can be served while MLflow is down."""
        return Store(self.home)

    def champion(self, *, repair: bool = False) -> Version | None:
        """The version that has the alias, with its folder and the pointer brought up to date."""
        with self._lock:  # or a slow reader could point back at a champion that has just been replaced
            version = self._store.champion()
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
        with self._lock:
            if not (path.exists() or path.is_symlink()):
                self.fetch(version)
            elif version.number not in self._verified:
                try:
                    self._verify(path, version)
                except TunegateError:
                    if not repair:
                        raise
                    logger.warning("%s was altered. Fetching it from the registry again.", path)
                    self.fetch(version)
        return VersionFolder(path)

    def latest(self) -> VersionFolder | None:
        """The folder of the newest version, unless its files are gone. A run can do without it."""
        for version in self._store.versions()[-1:]:
            try:
                return self.folder(version, repair=True)
            except TunegateError as error:
                logger.warning("The latest version cannot be read, so the run goes by the champion. %s", brief(error))
        return None

    def renew_purged(self) -> None:
        """Fetch again the local copies that still have erased rows."""
        purged = [each for each in self._store.versions() if each.erasure.purged and not each.is_removed]
        for version in (each for each in purged if self.path(each).exists()):
            with suppress(TunegateError):  # a damaged version must not hold up the others
                self.folder(version, repair=True)
        if purged:
            self.champion(repair=True)  # the pointer has the folder's digest

    def path(self, version: Version) -> Path:
        return self.home.version(version.number)

    def folder_of(self, origin: Origin) -> VersionFolder:
        """The folder of another pipeline's version. pipelines.yaml may no longer have that pipeline."""
        theirs = Mirror(Home(self.home.root, origin.pipeline))
        version = theirs._store.version(origin.version)
        name = self.home.name
        if version.files != origin.files:  # MLflow numbers from 1 again once a model has been deleted
            raise InputError(
                f"In MLflow, {origin} is no longer the one that {name} was trained from.\n"
                f"Restore the registry, or remove the champion alias of {name} and run it again."
            )
        return theirs.folder(version, repair=True)

    def spec(self, folder: VersionFolder, pinned: Base | None = None) -> ModelSpec:
        """The version as it is served. `pinned` is a base that has just been digested, which spares doing so again."""
        report = folder.report()
        spec = folder.spec(report.base.id if report.is_full_model else self._base_of(folder, pinned))
        return spec.model_copy(update={"sets_aside_system_prompt": folder.profile().sets_aside(self._system_prompt)})

    def starting_spec(self, folder: VersionFolder, pinned: Base | None = None) -> ModelSpec:
        """What the version's line was trained from: its base, or another pipeline's version as it is served."""
        report = folder.report()
        origin = self.folder_of(report.origin) if report.origin else None
        own = {
            "weights": origin.path if origin and report.origin != report.foundation else None,
            "answers": origin.answers() if origin else FreeText(),
            "sets_aside_system_prompt": folder.profile().sets_aside(self._system_prompt),  # to read rows as it does
        }
        if report.traits.is_classifier:  # which guesses among the same labels
            del own["answers"]
        return folder.spec(self._base_of(folder, pinned)).model_copy(update=own)

    def _base_of(self, folder: VersionFolder, pinned: Base | None) -> str:
        """The id or current path of the version's base model. A local base may have moved or changed since training."""
        report = folder.report()
        if pinned and pinned.revision == report.base.revision:
            return pinned.id
        if not report.base.is_local:
            return report.base.id

        def places() -> Iterator[str]:
            if foundation := report.foundation:
                yield str(Home(self.home.root, foundation.pipeline).version(foundation.version))
            yield str(self.folder_of(foundation).path) if foundation else report.base.id
            if self._configured_base:
                yield self._configured_base

        if place := next((place for place in places() if is_base(folder, place)), None):
            return place
        raise InputError(
            f"The base model in {report.base.id} is gone, or has changed since {folder.path} was trained on it.\n"
            "Restore it, and keep a new base in a folder of its own. "
            "If it is lost, remove the champion alias in MLflow."
        )

    def _require_same_registry(self) -> None:
        """Refuse a registry that does not know the model.

        Runs there would promote whatever beats the base.
        """
        if not self._store.has_model():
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
            self.fetch(version)

    def fetch(self, version: Version) -> str:
        """Replace the local copy with the registry's, and return its digest."""
        path = self.path(version)
        with atomic(path) as partial:
            self._store.download(version, partial)
            if (found := digest_files(partial)) not in version.digests:
                raise TunegateError(
                    f"The registry's copy of {self.home.name} version {version.number} is incomplete or altered.\n"
                    "Restore MLflow's artifacts from a backup, or give the champion alias to another version."
                )
            remove(path)
        self._verified[version.number] = found
        return found

    def _pointer(self, version: Version, folder: VersionFolder, activated_at: int) -> Pointer:
        report = folder.report()
        needed = None if report.is_full_model else report.foundation
        return Pointer(
            version=version.number,
            base_model=str(self.folder_of(needed).path) if needed else report.base.id,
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
            takeover=version.takeover,
        )


def is_base(folder: VersionFolder, name: str) -> bool:
    base = folder.report().base
    return folder_revision(Path(name)) == base.revision if Path(name).is_absolute() else name == base.id
