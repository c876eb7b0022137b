"""The one rule by which cached work goes stale: its key covers its inputs, tunegate's source and the libraries."""

from functools import cache
from pathlib import Path
from typing import Any

from tunegate.libraries import library_versions
from tunegate.store.files import digest, digest_files


def cache_key(*inputs: Any) -> str:
    """The name of what is computed from these JSON values. After any upgrade, that is computed again."""
    return digest([inputs, _software()])


@cache
def _software() -> str:
    return digest([digest_files(Path(__file__).parents[1], ["**/*.py"]), library_versions()])
