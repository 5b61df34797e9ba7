"""Restarting the runtime, and making sure that it is back."""

import time

from agent.errors import SetupError
from agent.install import runtimes, systemctl
from agent.policy.config import Paths
from agent.workload import Runtime

START_SECONDS = 120  # containerd answers once it has found all its containers again
_CALL_SECONDS = 10


def check_containers_survive(unit: str) -> None:
    """containerd's shims live in its own cgroup."""
    if unit != runtimes.CONTAINERD:
        return
    mode = systemctl.show(unit, "KillMode")
    if mode in ("control-group", "mixed"):
        raise SetupError(f"a restart of {unit} would end its containers; change KillMode={mode} to process")


class Restart:
    """Made before the configuration changes. A runtime that serves CRI now has to do so afterwards."""

    def __init__(self, unit: str, paths: Paths) -> None:
        from agent import cri

        self.unit, self._tried = unit, False
        self._socket = cri.socket_path(paths, Runtime("cri-o" if unit == runtimes.CRIO else "containerd"))
        self._served = not _cri_error(self._socket)  # Docker's containerd does not

    def run(self) -> None:
        self._tried = True
        systemctl.run("restart", self.unit)
        # containerd tells systemd that it is ready even if its CRI plugin has failed.
        deadline = time.monotonic() + START_SECONDS
        while self._served and (why := _cri_error(self._socket)):
            if time.monotonic() > deadline:
                raise SetupError(f"{self.unit} has started but does not serve CRI: {why}")
            time.sleep(0.2)

    def again(self) -> None:
        """Restarts once more, after the old configuration is back in place."""
        if self._tried:
            systemctl.run("reset-failed", self.unit)  # or its start limit may refuse the next try
            self.run()


def _cri_error(socket: str) -> str:
    """The error of a CRI call for the runtime's version. Empty if the runtime answers."""
    from agent import cri

    try:
        cri.call(socket, cri.Client.version, _CALL_SECONDS)
    except SetupError as error:
        return str(error)
    return ""
