"""Asks the agent for its inventory, and tells it how the publisher has fared."""

import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
from grpclib.client import Channel
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from agent.errors import SetupError
from agent.gen.rpc.bayplan.cluster import v1
from agent.hooks.protocol import CONTROL_SOCKET

# systemd keeps the socket open for an agent that cannot start, so only a timeout shows that it is down.
TIMEOUT = 30.0
_ATTEMPTS = 3  # a call can reach an agent that is just exiting

Reply = TypeVar("Reply")


async def inventory(run_dir: str, for_publisher: bool = False) -> v1.Inventory:
    return await _call(run_dir, lambda stub: stub.get_inventory(v1.GetInventoryRequest(for_publisher)))


async def report_run(run_dir: str, failure: str) -> None:
    await _call(run_dir, lambda stub: stub.report_run(v1.Run(failure)))


async def _call(run_dir: str, method: Callable[[v1.ClusterStub], Awaitable[Reply]]) -> Reply:
    path = os.path.join(run_dir, CONTROL_SOCKET)
    why = f"no answer in {TIMEOUT:g} s"
    with anyio.move_on_after(TIMEOUT):
        for _ in range(_ATTEMPTS):
            try:
                async with Channel(path=path) as channel:
                    return await method(v1.ClusterStub(channel))
            except GRPCError as error:
                why = error.message or error.status.name
            except (OSError, ProtocolError, StreamTerminatedError) as error:
                why = getattr(error, "strerror", None) or "it hung up"
    raise SetupError(f"the agent does not answer on {path} ({why}); see `journalctl -u bayplan.service`")
