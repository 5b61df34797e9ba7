"""The only way to change the host. Code that is not handed a `HostWriter` cannot write to it.

In observe mode, in a simulation and in a dry run, none is ever made. `tests/test_layout.py` holds that
nothing else calls these primitives.
"""

import contextlib
import os
from collections.abc import Iterable

from agent import files
from agent.halt import halt
from agent.host import systemd, threads
from agent.policy.tuning import Realtime
from agent.state.undo import Undo
from agent.topology.cpulist import Mask


class HostWriter:
    """The methods raise OSError, unless they say otherwise."""

    def __init__(self, undo: Undo, host_root: str) -> None:
        self.undo = undo
        self._has_systemd = host_root == "/"  # below another root, the running system is left alone

    def set_attribute(self, path: str, value: str) -> None:
        files.set_attribute(path, value)

    def make_cgroup(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)

    def remove_cgroup(self, folder: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(folder)

    def set_affinity(self, thread: int, cpus: Mask) -> None:
        """Never fails."""
        threads.set_affinity(thread, cpus)

    def set_realtime(self, thread_ids: Iterable[int], realtime: Realtime) -> None:
        threads.schedule(thread_ids, realtime)

    def kill(self, process_lists: list[str]) -> str:
        """Returns what went wrong, if anything."""
        return halt(process_lists)

    def call_systemd(self, call: systemd.MethodCall) -> None:
        """Blocks while systemd is busy."""
        if self._has_systemd:
            systemd.send(call)
