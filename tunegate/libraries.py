"""The versions of the software that a result depends on."""

import platform
from importlib.metadata import version

_NAMES = "tunegate torch transformers tokenizers trl peft datasets accelerate bitsandbytes prefect mlflow"


def library_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _NAMES.split()}
