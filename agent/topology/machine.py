"""An immutable description of the machine's online CPUs and memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from agent.topology import cpulist
from agent.topology.cpulist import Mask

RAM = "memory"


def huge_pages(page_bytes: int) -> str:
    """The name of a kind of memory, spelled as Kubernetes spells the resource."""
    for unit, shift in ("Gi", 30), ("Mi", 20):
        if page_bytes >= 1 << shift and page_bytes % (1 << shift) == 0:
            return f"hugepages-{page_bytes >> shift}{unit}"
    return f"hugepages-{page_bytes >> 10}Ki"


class Node(NamedTuple):
    id: int
    cpus: Mask
    memory: Mapping[str, int]  # bytes by kind; empty for a node without memory
    distances: Mapping[int, int]


class CoreShape(NamedTuple):
    """All cores whose threads are numbered alike, so that one shift tests them all at once."""

    offsets: tuple[int, ...]  # of each thread from the core's first
    firsts: Mask


@dataclass(frozen=True)
class Machine:
    """Nodes, caches and cores each divide the online CPUs among them.

    A core lies within one node and one cache. A cache may span nodes, as with sub-NUMA clusters.
    """

    online: Mask
    isolated: Mask
    nodes: Mapping[int, Node]
    caches: tuple[Mask, ...]
    cores: tuple[Mask, ...]
    warnings: tuple[str, ...] = ()

    @cached_property
    def memory_nodes(self) -> Mask:
        return cpulist.of(node.id for node in self.nodes.values() if node.memory)

    @cached_property
    def core_of(self) -> Mapping[int, Mask]:
        return {cpu: core for core in self.cores for cpu in cpulist.members(core)}

    @cached_property
    def core_shapes(self) -> tuple[CoreShape, ...]:
        """Widest first."""
        firsts: dict[Mask, Mask] = {}
        for core in self.cores:
            first = cpulist.lowest(core)
            firsts[core >> first] = firsts.get(core >> first, 0) | 1 << first
        shapes = (CoreShape(tuple(cpulist.members(pattern)), mask) for pattern, mask in firsts.items())
        return tuple(sorted(shapes, key=lambda shape: -len(shape.offsets)))

    def nodes_of(self, cpus: Mask) -> Mask:
        return cpulist.of(node.id for node in self.nodes.values() if node.cpus & cpus)

    def cpus_of(self, nodes: Mask) -> Mask:
        return cpulist.union(node.cpus for node in self.nodes.values() if nodes >> node.id & 1)
