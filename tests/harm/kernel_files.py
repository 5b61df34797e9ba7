"""Reads the made-up kernel's files by the kernel's rules. It shares no code with the agent."""

import math
import os

NODES = {0: frozenset(range(8)), 1: frozenset(range(8, 16))}
ALL_CPUS = NODES[0] | NODES[1]
# Each NUMA node is a socket. A machine with named pools has two L3 caches in each.
CACHES = [frozenset(range(first, first + 4)) for first in range(0, 16, 4)]


def parse(text):
    numbers = set()
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        numbers.update(range(int(first), int(last or first) + 1))
    return frozenset(numbers)


def render(numbers):
    return ",".join(map(str, sorted(numbers)))


class KernelFiles:
    def __init__(self, root, version):
        self.root, self.version = str(root), version

    def path(self, cgroup, name):
        controller = f"/{name.partition('.')[0]}" if self.version == 1 else ""
        return f"{self.root}/sys/fs/cgroup{controller}{cgroup.rstrip('/')}/{name}"

    def online(self):
        return parse(_read(f"{self.root}/sys/devices/system/cpu/online"))

    def listed(self, cgroup, name="cpuset.cpus"):
        return parse(_read(self.path(cgroup, name)))

    def cpus(self, cgroup):
        return self._effective(cgroup, "cpuset.cpus", self.online())

    def mems(self, cgroup):
        return self._effective(cgroup, "cpuset.mems", frozenset(NODES))

    def _effective(self, cgroup, name, everything):
        """A cgroup that has nothing in common with its parent gets all that the parent has."""
        if cgroup == "/":
            return everything
        above = self._effective(os.path.dirname(cgroup), name, everything)
        return above & self.listed(cgroup, name) or above

    def quota(self, cgroup):
        """In millicpus, and infinite if there is none."""
        if self.version == 1:
            quota, period = (_read(self.path(cgroup, f"cpu.cfs_{it}_us")) for it in ("quota", "period"))
        else:
            quota, _, period = _read(self.path(cgroup, "cpu.max")).partition(" ")
        return math.inf if quota in ("max", "-1") else int(quota) * 1000 // int(period or 100_000)

    def free_memory(self, node):
        rows = _read(f"{self.root}/sys/devices/system/node/node{node}/meminfo").splitlines()
        return next(int(row.split()[3]) << 10 for row in rows if "MemFree:" in row)

    def free_pages(self, node):
        folder = f"{self.root}/sys/devices/system/node/node{node}/hugepages/hugepages-2048kB"
        return int(_read(f"{folder}/free_hugepages"))


def _read(path):
    with open(path) as file:
        return file.read().strip()
