"""active_adapter.json: the champion, for programs that know nothing of MLflow."""

from pathlib import Path

from pydantic import Field

from tunegate.config.schema import Pipeline
from tunegate.data.columns.layouts import NO_PRECEDENT, Precedent
from tunegate.errors import TunegateError
from tunegate.gate.takeover import Takeover
from tunegate.registry.version import REPORT, VersionFolder
from tunegate.store.files import Stored
from tunegate.store.home import Home


class Pointer(Stored):
    version: int
    base_model: str
    base_revision: str
    quantization: str = "none"
    """The quantization to load the base model with, to get the model that was judged."""
    adapter_path: str
    is_whole_model: bool
    training_mode: str
    system_prompt: str | None
    dataset_fingerprint: str
    validation_loss: float | None
    activated_at: int
    files: str | None = None
    """The digest of the folder, by which it can be verified without MLflow."""
    takeover: Takeover = Field(Takeover(), exclude_if=lambda own: own == Takeover())


def pointer_path(home: Home) -> Path:
    return home.models / "active_adapter.json"


def read_pointer(home: Home, *, ignore_damaged: bool = False) -> Pointer | None:
    path = pointer_path(home)
    if not path.exists():
        return None
    try:
        pointer = Pointer.read(path)
        require_inside(home, home.models / pointer.adapter_path, culprit=path)
    except TunegateError:
        if ignore_damaged:
            return None
        raise
    return pointer


def require_inside(home: Home, folder: Path, *, culprit: Path) -> None:
    if home.models.resolve() not in folder.resolve().parents:
        raise TunegateError(
            f"{culprit} leads to {folder.resolve()}, which is outside the store.\n"
            "Delete it, and it is rebuilt from the registry."
        )


def mirrored_champion(home: Home) -> VersionFolder | None:
    """The champion as far as local files tell, for use without a server."""
    pointer = read_pointer(home)
    folder = home.models / pointer.adapter_path if pointer else None
    return VersionFolder(folder) if folder and folder.exists() else None


def mirrored_latest(home: Home) -> VersionFolder | None:
    """The newest version on this disk."""
    folders = [path.parent for path in home.models.glob(f"versions/*/{REPORT}") if path.parent.name.isdecimal()]
    return VersionFolder(max(folders, key=lambda folder: int(folder.name))) if folders else None


def mirrored_precedent(pipeline: Pipeline) -> Precedent:
    """How the champion on this disk read its data."""
    champion, pointer = mirrored_champion(Home.of(pipeline)), read_pointer(Home.of(pipeline))
    if not (champion and pointer):
        return NO_PRECEDENT
    proof = pointer.takeover.proof
    return champion.precedent(pipeline.method)._replace(changed_at=proof.since if proof else 0)
