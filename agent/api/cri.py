"""The agent as a client of the runtime."""

import anyio
from grpclib.client import Channel
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from agent.errors import SetupError
from agent.gen.rpc.runtime.v1 import Nothing, RuntimeServiceStub, Update
from agent.policy.config import Paths
from agent.workload import Runtime

_TIMEOUT = 60


def socket_path(paths: Paths, runtime: Runtime) -> str:
    return paths.cri_socket or (
        "/run/crio/crio.sock" if runtime.is_crio else "/run/containerd/containerd.sock"
    )


async def update_nothing(path: str, container_id: str) -> None:
    """Never call this from a handler: the runtime sends an event before it answers."""
    channel = Channel(path=path)
    try:
        with anyio.fail_after(_TIMEOUT):
            await RuntimeServiceStub(channel).update_container_resources(Update(container_id, Nothing()))
    except GRPCError as error:
        raise SetupError(f"the runtime refuses an empty update: {error.message}") from None
    except (OSError, ProtocolError, StreamTerminatedError) as error:
        raise SetupError(f"no answer from {path} ({error!r}); check paths.cri_socket") from None
    finally:
        channel.close()
