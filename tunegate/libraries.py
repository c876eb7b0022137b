"""The versions of the software that a result depends on."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

_NAMES = """tunegate torch transformers tokenizers trl peft datasets accelerate bitsandbytes prefect mlflow
sentence-transformers scikit-learn diffusers ftfy jinja2 pyarrow pillow openpyxl"""


def library_versions() -> dict[str, str]:
    """Of those that are installed. Some are optional, and a machine that only trains may lack Prefect and MLflow."""
    found = {"python": platform.python_version()}
    for name in _NAMES.split():
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
