"""The versions of the software that a result depends on."""

import platform
from importlib.metadata import version
from importlib.util import find_spec

_NAMES = "tunegate torch transformers tokenizers trl peft datasets accelerate bitsandbytes prefect mlflow"
_OPTIONAL = ("diffusers", "ftfy")


def library_versions() -> dict[str, str]:
    names = [*_NAMES.split(), *filter(find_spec, _OPTIONAL)]
    return {"python": platform.python_version()} | {name: version(name) for name in names}
