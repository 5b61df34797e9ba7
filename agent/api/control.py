"""The operator's gRPC API, as served by the agent."""

import socket
from collections.abc import Callable

import anyio
from grpclib.server import Server

from agent.api import report
from agent.engine.events import Engine
from agent.gen.rpc.bayplan import v1


class _Control(v1.ControlBase):
    def __init__(self, engine: Engine, on_call: Callable[[], None]) -> None:
        self._engine, self._on_call = engine, on_call

    async def get_status(self, message: v1.GetStatusRequest) -> v1.Status:
        self._on_call()
        self._engine.around.refresh()
        return report.status(self._engine)


async def serve(listener: socket.socket, engine: Engine, on_call: Callable[[], None]) -> None:
    server = Server([_Control(engine, on_call)])
    await server.start(sock=listener)
    try:
        await anyio.sleep_forever()
    finally:
        server.close()
