"""How a version is used where tunegate is not installed."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tunegate.models.base import Base


class Script(NamedTuple):
    path: Path
    """The module that serves it under MLflow."""
    libraries: tuple[str, ...]
    """Besides torch and transformers. The first, if there is any, is the one that loads it."""
    task: Literal["text-generation", "text-to-image"]
    usage: Callable[[str, Base, str | None], str]
    """The code on its model card, from its repository, its base and its system prompt."""

    def open(self, folder: Path) -> Any:
        """The version, as MLflow would load it."""
        inner = self.path.relative_to(Path(__file__).parents[2]).with_suffix("")
        return import_module(".".join(inner.parts))._load_pyfunc(str(folder))
