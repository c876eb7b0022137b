"""How a version is used where tunegate is not installed."""

from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple


class Script(NamedTuple):
    """What serves a version under MLflow, where tunegate may not be installed."""

    path: Path
    libraries: tuple[str, ...]
    """Besides torch and transformers."""
    usage: str = ""
    """For a whole model's card: how to load it from `{repo}` without the script."""

    def open(self, folder: Path) -> Any:
        """The version, as MLflow would load it."""
        inner = self.path.relative_to(Path(__file__).parents[2]).with_suffix("")
        return import_module(".".join(inner.parts))._load_pyfunc(str(folder))
