"""An immutable description of the machine's online CPUs and memory."""

from collections.abc import Mapping
from functools import cached_property
from math import gcd
from typing import Final, NamedTuple

from agent.topology import cpulist
from agent.topology.cpulist import Mask

RAM = "memory"

DRAM = "dram"
MEMORY_TYPES = (DRAM, "hbm", "pmem", "cxl")
GPU = "gpu"  # no container can ask for this type: it comes with the GPU
NVIDIA_MAJOR = 195  # of its GPUs' device nodes


def huge_pages(page_bytes: int) -> str:
    """The name of a kind of memory, spelled as Kubernetes spells the resource."""
    for unit, shift in ("Gi", 30), ("Mi", 20):
        if page_bytes >= 1 << shift and page_bytes % (1 << shift) == 0:
            return f"hugepages-{page_bytes >> shift}{unit}"
    return f"hugepages-{page_bytes >> 10}Ki"


def page_bytes(kind: str) -> int:
    """The reverse of `huge_pages`."""
    return int(kind[len("hugepages-") : -2]) << {"Ki": 10, "Mi": 20, "Gi": 30}[kind[-2:]]


class Node(NamedTuple):
    id: int
    cpus: Mask
    memory: Mapping[str, int]  # bytes by kind; empty for a node without memory
    distances: Mapping[int, int]
    memory_type: str = DRAM


class Gpu(NamedTuple):
    """One of NVIDIA's. A `Machine` lists only those whose memory the kernel shows as NUMA nodes."""

    address: str  # on the PCI bus
    nodes: Mask
    minor: int | None = None  # of its device node
    uuid: str = ""


class CoreShape(NamedTuple):
    """All cores whose threads are numbered alike, so that one shift tests them all at once."""

    offsets: tuple[int, ...]  # of each thread from the core's first
    firsts: Mask


class Machine:
    """Sockets, nodes, caches and cores each divide the online CPUs among them.

    A core lies within one node and one cache. A cache may span nodes, as with sub-NUMA clusters.
    """

    def __init__(
        self,
        online: Mask,
        isolated: Mask,
        nodes: Mapping[int, Node],
        caches: tuple[Mask, ...],
        cores: tuple[Mask, ...],
        warnings: tuple[str, ...] = (),
        *,
        sockets: tuple[Mask, ...] = (),
        efficient: Mask = 0,
        gpus: tuple[Gpu, ...] = (),
        tickless: Mask = 0,
    ) -> None:
        self.online: Final = online
        self.isolated: Final = isolated
        self.nodes: Final = nodes
        self.caches: Final = caches
        self.cores: Final = cores
        self.warnings: Final = warnings
        self.gpus: Final = gpus
        self.sockets: Final = sockets or (online,)
        self.efficient: Final = efficient  # the CPUs of efficiency cores; empty where all cores are alike
        self.tickless: Final = tickless  # those in nohz_full=
        self._all = online, isolated, nodes, caches, cores, warnings, gpus, sockets, efficient, tickless

    def __eq__(self, other: object) -> bool:
        """So a check that reads the same machine again has found no change."""
        return isinstance(other, Machine) and self._all == other._all

    def __hash__(self) -> int:
        return hash(self.online)

    @cached_property
    def memory_nodes(self) -> Mask:
        return cpulist.of(node.id for node in self.nodes.values() if node.memory)

    @cached_property
    def host_memory_nodes(self) -> Mask:
        """Those whose memory is for any container, and not a GPU's."""
        return cpulist.of(node.id for node in self.nodes.values() if node.memory and node.memory_type != GPU)

    @cached_property
    def possible_gpu_nodes(self) -> Mask:
        """With the empty nodes, since a GPU's has no memory until its driver has started."""
        empty = cpulist.of(node.id for node in self.nodes.values() if not (node.cpus or node.memory))
        return empty | cpulist.union(gpu.nodes for gpu in self.gpus)

    @cached_property
    def capacity(self) -> Mapping[str, Mapping[int, int]]:
        """Bytes by kind and node. Only kinds that some node has, but every node that has any memory."""
        nodes = [node for node in self.nodes.values() if node.memory]
        kinds = {kind for node in nodes for kind, size in node.memory.items() if size}
        return {kind: {node.id: node.memory.get(kind, 0) for node in nodes} for kind in sorted(kinds)}

    @cached_property
    def core_of(self) -> Mapping[int, Mask]:
        return {cpu: core for core, cpus in self.threads.items() for cpu in cpus}

    @cached_property
    def threads(self) -> Mapping[Mask, list[int]]:
        """By core."""
        return {core: cpulist.members(core) for core in self.cores}

    @cached_property
    def core_shapes(self) -> tuple[CoreShape, ...]:
        """Widest first, and performance cores before efficiency cores as wide."""
        firsts: dict[tuple[bool, Mask], Mask] = {}
        for core in self.cores:
            first = cpulist.lowest(core)
            key = bool(core & self.efficient), core >> first
            firsts[key] = firsts.get(key, 0) | 1 << first
        ranked = sorted(firsts, key=lambda key: (-key[1].bit_count(), key[0]))
        return tuple(CoreShape(tuple(cpulist.members(key[1])), firsts[key]) for key in ranked)

    @cached_property
    def core_unit(self) -> int:
        """Whole cores add up only to multiples of this."""
        return gcd(*(len(shape.offsets) for shape in self.core_shapes))

    @cached_property
    def caches_on(self) -> Mapping[int, tuple[Mask, ...]]:
        """By node, those that have any of its CPUs."""
        return {node.id: tuple(c for c in self.caches if c & node.cpus) for node in self.nodes.values()}

    def nodes_of(self, cpus: Mask) -> Mask:
        nodes = 0
        for node in self.nodes.values():
            if node.cpus & cpus:
                nodes |= 1 << node.id
        return nodes

    def cpus_of(self, nodes: Mask) -> Mask:
        cpus = 0
        for node in cpulist.members(nodes):
            if node in self.nodes:
                cpus |= self.nodes[node].cpus
        return cpus

    def cores_of(self, cpus: Mask) -> list[Mask]:
        """The online ones among `cpus`, grouped by core."""
        groups, left = [], cpus & self.online
        while left:
            groups.append(self.core_of[(left & -left).bit_length() - 1] & left)
            left ^= groups[-1]
        return groups

    def with_siblings(self, cpus: Mask) -> Mask:
        found = 0
        for offsets, firsts in self.core_shapes:
            touched = firsts & cpulist.union([cpus >> offset for offset in offsets])
            found |= cpulist.union([touched << offset for offset in offsets])
        return found
