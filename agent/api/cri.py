"""The agent as a client of the runtime."""

import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import anyio
from grpclib.client import Channel
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from agent.errors import SetupError
from agent.gen.rpc.runtime.v1 import Nothing, RuntimeServiceStub, Sandbox, Update, Which
from agent.policy.config import Paths
from agent.workload import Runtime

_TIMEOUT, _SHORT_TIMEOUT = 60, 5


def socket_path(paths: Paths, runtime: Runtime) -> str:
    return paths.cri_socket or (
        "/run/crio/crio.sock" if runtime.is_crio else "/run/containerd/containerd.sock"
    )


async def update_nothing(path: str, container_id: str) -> None:
    """Never call this from a handler: the runtime sends an event before it answers."""
    async with _runtime(path, "an empty update", _TIMEOUT) as stub:
        await stub.update_container_resources(Update(container_id, Nothing()))


def sandbox(path: str, sandbox_id: str) -> Sandbox:
    """For a handler, which must not let other events in. So this blocks, and has a loop of its own."""

    async def ask() -> Sandbox:
        async with _runtime(path, "a sandbox's status", _SHORT_TIMEOUT) as stub:
            return (await stub.pod_sandbox_status(Which(sandbox_id))).sandbox or Sandbox()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(anyio.run, ask).result()


@contextlib.asynccontextmanager
async def _runtime(path: str, what: str, seconds: float) -> AsyncIterator[RuntimeServiceStub]:
    channel = Channel(path=path)
    try:
        with anyio.fail_after(seconds):
            yield RuntimeServiceStub(channel)
    except GRPCError as error:
        raise SetupError(f"the runtime refuses {what}: {error.message}") from None
    except (OSError, ProtocolError, StreamTerminatedError) as error:
        raise SetupError(f"no answer from {path} ({error!r}); check paths.cri_socket") from None
    finally:
        channel.close()
