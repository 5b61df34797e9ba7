"""Pods, containers and runtimes as the engine sees them, whichever door they came through."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from agent.topology.cpulist import Mask


class Size(NamedTuple):
    millicpus: int = 0
    # Bytes by kind of memory: machine.RAM, or a size of huge page.
    memory: Mapping[str, int] = {}


class Pod(NamedTuple):
    sandbox: str  # changes when the runtime rebuilds the pod; the uid does not
    uid: str
    namespace: str
    name: str
    annotations: Mapping[str, str] = {}
    cgroup: str = ""
    guaranteed: bool = False
    total: Size = Size()  # the most that its containers use at once; zero when the runtime does not say


class Container(NamedTuple):
    id: str
    name: str
    pod: Pod
    size: Size = Size()
    cgroup: str = ""
    # What it has now. An empty set means that nobody has restricted it.
    cpus: Mask = 0
    mems: Mask = 0
    throttled: bool = True
    running: bool = False


class Runtime(NamedTuple):
    name: str = ""
    version: str = ""

    @property
    def is_crio(self) -> bool:
        return self.name == "cri-o"

    @property
    def takes_rlimits(self) -> bool:
        """Runtimes built on NRI 0.3 drop an adjustment's rlimits without a word."""
        release = tuple(int(number) for number in re.findall(r"\d+", self.version)[:3])
        if self.is_crio:
            return not (1, 26) <= release < (1, 29)
        return not (1, 7) <= release < (1, 7, 7)
