"""Where the host's cgroup files are."""

import os
from collections.abc import Iterator

from agent import files
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Container

CPUS, MEMS = "cpuset.cpus", "cpuset.mems"
EXCLUSIVE = "cpuset.cpus.exclusive"


class Tree:
    def __init__(self, host_root: str) -> None:
        self.host_root = host_root
        self._mount = os.path.join(host_root, "sys/fs/cgroup")
        self.version = 0  # a host root that only describes a machine has no cgroups
        if os.path.exists(f"{self._mount}/cgroup.controllers"):
            self.version = 2
        elif os.path.exists(f"{self._mount}/cpuset/{CPUS}"):
            self.version = 1
        self.quota_file = "cpu.cfs_quota_us" if self.version == 1 else "cpu.max"

    def folder(self, cgroup: str, controller: str = "cpuset") -> str:
        mount = f"{self._mount}/{controller}" if self.version == 1 else self._mount
        return mount + cgroup.rstrip("/")

    def file(self, cgroup: str, name: str) -> str:
        return f"{self.folder(cgroup, name.partition('.')[0])}/{name}"

    def exists(self, cgroup: str) -> bool:
        return bool(self.version and cgroup) and os.path.isdir(self.folder(cgroup))

    def mask(self, cgroup: str, name: str) -> Mask:
        """Empty if the file is, or if there is no such cgroup."""
        return read_mask(self.file(cgroup, name)) if self.version and cgroup else 0

    def effective(self, cgroup: str, name: str) -> Mask:
        """What is left of CPUS or MEMS after ancestors, partitions and hotplug."""
        return read_mask(self.effective_file(cgroup, name)) if self.version and cgroup else 0

    def effective_file(self, cgroup: str, name: str) -> str:
        effective = name.replace(".", ".effective_") if self.version == 1 else f"{name}.effective"
        return self.file(cgroup, effective)

    def as_listed(self, container: Container) -> Container:
        """The container with what its cgroup lists. A runtime's word for that can be out of date."""
        cpus = self.mask(container.cgroup, CPUS)
        if not cpus or cpus == container.cpus or container.pod.virtual:
            return container
        return container._replace(cpus=cpus, mems=self.mask(container.cgroup, MEMS))

    def layers(self, cgroup: str) -> list[str]:
        """The cgroups that the runtime made for a container, from the outside. crun may make two."""
        return [each for each in (cgroup, f"{cgroup}/container") if cgroup and self.exists(each)]

    def innermost(self, cgroup: str) -> str:
        """The layer that has its processes. Empty if it has no cgroup."""
        return (self.layers(cgroup) or [""])[-1]

    def children(self, cgroup: str) -> list[str]:
        try:
            with os.scandir(self.folder(cgroup)) as entries:
                return sorted(f"{cgroup.rstrip('/')}/{entry.name}" for entry in entries if entry.is_dir())
        except OSError:
            return []

    def walk(self, cgroup: str) -> Iterator[str]:
        """The cgroup and all below it, each before its children."""
        yield cgroup
        for child in self.children(cgroup):
            yield from self.walk(child)

    def threads(self, cgroup: str, *, below: bool = True) -> list[int]:
        if not (self.version and cgroup):
            return []
        name = "tasks" if self.version == 1 else "cgroup.threads"
        texts = (
            files.read(f"{self.folder(each)}/{name}") for each in (self.walk(cgroup) if below else [cgroup])
        )
        # One in another namespace is listed as 0, which to the kernel means the caller.
        return [int(word) for text in texts for word in (text or "").split() if word != "0"]

    def process_lists(self, cgroup: str) -> list[str]:
        """The files that list a container's processes, whichever of its layers come to exist."""
        return [f"{self.folder(cgroup)}{layer}/cgroup.procs" for layer in ("", "/container")]


def read_mask(path: str) -> Mask:
    return cpulist.parse(files.attribute(path) or "")
