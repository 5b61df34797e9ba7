"""Asks the agent for its inventory."""

import os

import anyio
from grpclib.client import Channel
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from agent.errors import SetupError
from agent.gen.rpc.bayplan.cluster import v1
from agent.hooks.protocol import CONTROL_SOCKET

# systemd keeps the socket open for an agent that cannot start, so only a timeout shows that it is down.
TIMEOUT = 30.0
_ATTEMPTS = 3  # a call can reach an agent that is just exiting


async def inventory(run_dir: str) -> v1.Inventory:
    path = os.path.join(run_dir, CONTROL_SOCKET)
    why = f"no answer in {TIMEOUT:g} s"
    with anyio.move_on_after(TIMEOUT):
        for _ in range(_ATTEMPTS):
            try:
                async with Channel(path=path) as channel:
                    return await v1.ClusterStub(channel).get_inventory(v1.GetInventoryRequest())
            except GRPCError as error:
                why = error.message or error.status.name
            except (OSError, ProtocolError, StreamTerminatedError) as error:
                why = getattr(error, "strerror", None) or "it hung up"
    raise SetupError(f"the agent does not answer on {path} ({why}); see `journalctl -u bayplan.service`")
