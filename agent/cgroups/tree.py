"""Where the host's cgroup files are."""

import os

from agent import files
from agent.topology import cpulist
from agent.topology.cpulist import Mask


class Tree:
    def __init__(self, host_root: str) -> None:
        self._mount = os.path.join(host_root, "sys/fs/cgroup")
        self.version = 0  # a host root that only describes a machine has no cgroups
        if os.path.exists(f"{self._mount}/cgroup.controllers"):
            self.version = 2
        elif os.path.exists(f"{self._mount}/cpuset/cpuset.cpus"):
            self.version = 1

    def file(self, cgroup: str, name: str) -> str:
        controller = f"/{name.partition('.')[0]}" if self.version == 1 else ""
        return f"{self._mount}{controller}{cgroup.rstrip('/')}/{name}"

    def exists(self, cgroup: str) -> bool:
        return bool(self.version and cgroup) and os.path.isdir(os.path.dirname(self.file(cgroup, "cpuset")))

    def mask(self, cgroup: str, name: str) -> Mask:
        """Empty if the file is, or if there is no such cgroup."""
        return read_mask(self.file(cgroup, name)) if self.version and cgroup else 0


def read_mask(path: str) -> Mask:
    return cpulist.parse(files.read(path) or "")
