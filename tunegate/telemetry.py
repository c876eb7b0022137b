"""Switches off the calls that tunegate's dependencies make unasked."""

import logging
import os

_OFF = {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    # On a CPU with bf16, importing bitsandbytes would download this kernel and run it. tunegate has no use for it.
    "LOCAL_KERNELS": f"kernels-community/quantization-bitsandbytes={os.devnull}",
    "MLFLOW_DISABLE_TELEMETRY": "true",  # it ignores the usual DO_NOT_TRACK=1
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def switch_off() -> None:
    """Call before those libraries are imported. A variable that the user has set is left alone."""
    for name, value in _OFF.items():
        os.environ.setdefault(name, value)
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: os.devnull not in record.getMessage())
