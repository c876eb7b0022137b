"""Launches several workers on this machine, through torchrun. Run as a module, this is one of those workers."""

import json
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import PIPE

from tunegate.worker.group import run_worker
from tunegate.worker.processes import child, when_parent_lets_go
from tunegate.worker.protocol import Event, Rendezvous, to_standard_output

_RENDEZVOUS = "TUNEGATE_RENDEZVOUS"


@contextmanager
def launch(rendezvous: Rendezvous) -> Iterator[Iterator[Event]]:
    """Yields the workers' events."""
    workers = rendezvous.workers
    folder = rendezvous.folder
    loopback = socket.if_indextoname(1)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    env = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cores // workers))),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # the shared store would listen on every interface
        "PYTHONSAFEPATH": "1",
        _RENDEZVOUS: rendezvous.model_dump_json(),
    }
    arguments = [
        *(f"--nproc-per-node={workers}", "--local-addr=127.0.0.1", f"--log-dir={folder}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'rendezvous'}"),
        *("--module", __name__),
    ]
    with child("torch.distributed.run", log=rendezvous.log, env=env, arguments=arguments, stdout=PIPE) as torchrun:
        assert torchrun.stdout
        yield (json.loads(line) for line in torchrun.stdout if line.endswith("\n"))


def main() -> None:
    send = to_standard_output()
    rank = int(os.environ["RANK"])
    when_parent_lets_go(lambda: os._exit(1))  # workers inherit torchrun's pipe from the parent, and exit when it closes
    os.environ["CUDA_VISIBLE_DEVICES"] = "".join(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[rank : rank + 1])
    run_worker(Rendezvous.model_validate_json(os.environ[_RENDEZVOUS]), rank, send)


if __name__ == "__main__":
    main()
