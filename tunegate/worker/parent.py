"""Hands a job to a child process. Its memory goes back to the system afterwards, and its crash is survivable."""

import json
import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE
from typing import Any

from tunegate.errors import InputError, TransientError, TunegateError
from tunegate.methods.jobs import ScoreJob, Step, Training, TrainJob
from tunegate.worker.lifeline import child

logger = logging.getLogger(__name__)


def train(method: str, job: TrainJob, log: Path, report: Callable[[Step], None]) -> Training:
    return Training.model_validate(_call(method, "train", job, log, report))


def score(method: str, job: ScoreJob, log: Path) -> Path:
    return Path(_call(method, "score", job, log, lambda step: None))


def _call(method: str, verb: str, job: TrainJob | ScoreJob, log: Path, report: Callable[[Step], None]) -> Any:
    env = {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],  # TRL refuses several
        "DISABLE_SAFETENSORS_CONVERSION": "true",  # or transformers asks the Hub to convert the user's model
    }
    request = {"method": method, "verb": verb, "job": job.model_dump(mode="json")}
    with child("tunegate.worker.child", log=log, env=env, stdout=PIPE) as process:
        assert process.stdin
        assert process.stdout
        print(json.dumps(request), file=process.stdin, flush=True)
        for line in process.stdout:
            if not line.endswith("\n"):
                break
            match json.loads(line):
                case {"step": step}:
                    report(Step.model_validate(step))
                case {"warning": message}:
                    logger.warning("%s", message)
                case {"result": result}:
                    return result
                case {"refusal": message, "bad_input": bad_input}:
                    raise InputError(message) if bad_input else TunegateError(message)
                case {"crash": message}:
                    raise TransientError(f"The process that was to {verb} failed: {message}\nDetails: {log}")
        code = process.wait()
    ending = "was killed, perhaps for lack of memory" if code == -signal.SIGKILL else f"ended with status {code}"
    raise TransientError(f"The process that was to {verb} {ending}.\nDetails: {log}")
