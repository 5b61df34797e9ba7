"""Restarting the runtime, and making sure that it is back."""

import contextlib
import time
from collections.abc import Iterator

from agent.errors import SetupError
from agent.install import runtimes, systemctl
from agent.policy.config import Paths
from agent.workload import Runtime

PATIENCE = 120  # containerd answers once it has found all its containers again
_CALL_SECONDS = 10


def check_harmless(unit: str) -> None:
    """containerd's shims live in its own cgroup."""
    if unit == runtimes.CONTAINERD and (mode := systemctl.show(unit, "KillMode")) in (
        "control-group",
        "mixed",
    ):
        raise SetupError(f"a restart of {unit} would end its containers; change KillMode={mode} to process")


class Restart:
    """Made before the configuration changes. A runtime that serves CRI now has to do so afterwards."""

    def __init__(self, unit: str, paths: Paths) -> None:
        from agent.api import cri

        self.unit, self._tried = unit, False
        self._socket = cri.socket_path(paths, Runtime("cri-o" if unit == runtimes.CRIO else "containerd"))
        self._served = not silence(self._socket)  # Docker's containerd does not

    def run(self) -> None:
        self._tried = True
        systemctl.run("restart", self.unit)
        # containerd tells systemd that it is ready even if its CRI plugin has failed.
        deadline = time.monotonic() + PATIENCE
        while self._served and (why := silence(self._socket)):
            if time.monotonic() > deadline:
                raise SetupError(f"{self.unit} has started but does not answer on {self._socket}: {why}")
            time.sleep(0.2)

    def again(self) -> None:
        """With the old configuration back."""
        if self._tried:
            systemctl.run("reset-failed", self.unit)  # or its start limit may refuse the next try
            self.run()


@contextlib.contextmanager
def or_else(undo: contextlib.ExitStack) -> Iterator[None]:
    """Unwinds the stack if the block fails or is interrupted. A step that fails stops no other."""
    try:
        yield
    except BaseException as error:
        try:
            undo.close()
        except (SetupError, OSError) as second:
            raise SetupError(f"{error}\nTaking the changes back has failed as well: {second}") from None
        if isinstance(error, SetupError | OSError):
            raise SetupError(f"{error}\nEverything is as it was. `journalctl -e` has the reason.") from None
        raise


def silence(socket: str) -> str:
    """Why the runtime does not say its version. Empty if it does."""
    import anyio
    from grpclib.client import Channel, UnaryUnaryMethod
    from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

    from agent.gen.rpc.runtime.v1 import Nothing

    async def ask() -> None:
        with anyio.fail_after(_CALL_SECONDS):
            async with Channel(path=socket) as channel:
                await UnaryUnaryMethod(channel, "/runtime.v1.RuntimeService/Version", Nothing, Nothing)(
                    Nothing()
                )

    try:
        anyio.run(ask)
    except GRPCError as error:
        return error.message or error.status.name
    except (OSError, ProtocolError, StreamTerminatedError) as error:
        return str(error) or "no reply"
    return ""
