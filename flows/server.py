"""The embedded Prefect server: the API alone, on a socket that its parent has bound."""

import os
import socket
import sys

import uvicorn
from prefect.server.api.server import create_app

from tunegate.worker.lifeline import when_parent_lets_go


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            print("ready", flush=True)
            os.dup2(2, 1)  # nobody reads the pipe from here on


def main() -> None:
    config = uvicorn.Config(create_app(ephemeral=True, final=True), lifespan="on", log_level="warning")
    server = _Server(config)
    when_parent_lets_go(lambda: setattr(server, "should_exit", True))
    server.run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
