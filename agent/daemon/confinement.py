"""Keeps the processes of bayplan's own units off the CPUs of pinned containers and of named pools.

The units are in one slice. On cgroup v2 systemd gives that a cpuset, which holds from a process's first
instruction. If none of its CPUs is left, the kernel uses the parent's, so a unit can always start.
On cgroup v1 the agent moves the slice's threads, and a new process moves itself (`agent/affinity.py`).
"""

import logging
import os
from collections.abc import Callable
from functools import partial

from agent import affinity, files
from agent.cgroups import own_slice
from agent.cgroups.tree import CPUS
from agent.engine.view import View
from agent.host import systemd, threads
from agent.topology import cpulist
from agent.topology.cpulist import Mask

log = logging.getLogger(__name__)


class Confinement:
    def __init__(self, view: View) -> None:
        self._view, self._tree = view, view.tree
        self._file = os.path.join(view.paths.run_dir, affinity.FILE)
        # Not under `bayplan serve`, or under the units of an earlier release.
        own = files.read(os.path.join(view.paths.host_root, "proc/self/cgroup")) or ""
        self._is_in_slice = bool(self._tree.version) and f":{own_slice.CGROUP}/" in own
        self._in_force: Mask = 0  # empty if they are not confined
        self.look()

    def look(self) -> None:
        if not self._is_in_slice:
            return
        if self._tree.version == 2:
            self._in_force = self._tree.mask(own_slice.CGROUP, CPUS)
        else:
            self._in_force = cpulist.parse(",".join((files.read(self._file) or "").split()))

    def needed(self) -> bool:
        return self._is_in_slice and self._wanted() != self._in_force

    def change(self) -> Callable[[], None]:
        """What makes it so. That blocks, and reads nothing of the engine's, so it can run in a thread."""
        return partial(self._confine, self._wanted())

    def _wanted(self) -> Mask:
        """A cpuset with processes cannot be emptied, so after the last pin it lists all CPUs."""
        view = self._view
        taken = 0 if view.observing else view.ledger.taken
        if not (taken or self._in_force):
            return 0
        machine = view.pools.machine
        left = machine.online & ~taken or machine.online
        return left & ~machine.isolated or left

    def _confine(self, cpus: Mask) -> None:
        try:
            if self._tree.version == 1:
                self._move_threads(cpus)
            elif call := systemd.call_for(self._tree.file(own_slice.CGROUP, CPUS), cpulist.render(cpus)):
                systemd.send(call)
            self._in_force = cpus
        except OSError as error:
            log.warning("bayplan's own processes may run on pinned CPUs until the next check: %s", error)

    def _move_threads(self, cpus: Mask) -> None:
        files.replace(self._file, " ".join(map(str, cpulist.members(cpus))))
        for thread in own_slice.threads(self._tree):
            threads.set_affinity(thread, cpus)
