"""The worker process. It does its parent's requests, itself or through several workers, and reports in JSON lines."""

import logging
import os

from tunegate.worker.group import WorkerGroup
from tunegate.worker.processes import when_parent_lets_go
from tunegate.worker.protocol import WorkerRequest, perform, reporting, to_standard_output


def main() -> None:
    send, lines = to_standard_output(), when_parent_lets_go(lambda: os._exit(1))
    group = WorkerGroup()
    logging.getLogger("tunegate").setLevel(logging.INFO)
    while line := lines.get():
        with reporting(send):
            request = WorkerRequest.model_validate_json(line)
            send({"result": group.perform(request, send) if request.rendezvous else perform(request, send)})


if __name__ == "__main__":
    main()
