"""Makes up a machine from a description such as "2 sockets, 32 cores, SMT"."""

import re
from typing import NamedTuple

from agent.errors import SetupError, counted, quoted
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import RAM, Machine, Node

_MOST_CPUS = 8192  # the kernel's largest NR_CPUS
_MOST_NODES = 1024  # and its largest MAX_NUMNODES
_EXAMPLE = '"2 sockets, 32 cores, SMT, 2 nodes, 4 caches, 8 efficiency cores, 64Gi"'

_COUNTS = {
    "sockets": "sockets?|packages?",
    "cores": "(?:performance |p-)?cores?",
    "efficient": "(?:efficiency |e-)cores?",
    "threads": "threads?(?: per core)?",
    "nodes": "(?:numa )?nodes?",
    "caches": "l3s?|(?:l3 )?caches?",
}


class Shape(NamedTuple):
    """As in lscpu, cores are counted for each socket. So are nodes and caches."""

    sockets: int = 1
    cores: int = 4
    threads: int = 1
    nodes: int = 1
    caches: int = 1
    efficient: int = 0  # further cores, of one thread each
    memory: int = 64 << 30  # of each node
    adjacent: bool = False  # a core's threads have consecutive numbers, as under QEMU


def machine(text: str) -> Machine:
    """Raises SetupError for a description that cannot be read or built."""
    return build(parse(text))


def parse(text: str) -> Shape:
    found: dict[str, int] = {}
    for part in filter(None, (" ".join(part.split()) for part in re.split("[,;]", text.lower()))):
        field, number = _part(part)
        if field in found:
            raise SetupError(f"the shape gives its {field} twice, again in {quoted(part)}; keep one")
        found[field] = number
    if "cores" not in found:
        raise SetupError(f"the shape {quoted(text)} has no number of cores; write one such as {_EXAMPLE}")
    return Shape(**found, adjacent=False)


def _part(part: str) -> tuple[str, int]:
    if match := re.fullmatch(r"(no )?(?:smt|ht|hyper-?threading)[ -]?([1-8])?", part):
        return "threads", 1 if match[1] else int(match[2] or 2)
    if match := re.fullmatch(
        r"([0-9]{1,6}) ?([mgt])(?:ib?|b)?(?: (?:of )?(?:memory|ram))?(?: per node)?", part
    ):
        shift = {"m": 20, "g": 30, "t": 40}[match[2]]
        return "memory", int(match[1]) << shift
    for field, noun in _COUNTS.items():
        if match := re.fullmatch(rf"([0-9]{{1,6}}) ?(?:{noun})(?: per socket| each)?", part):
            return field, int(match[1])
    raise SetupError(f"{quoted(part)} is no part of a shape; write one such as {_EXAMPLE}")


def build(shape: Shape) -> Machine:
    _check(shape)
    each = shape.cores + shape.efficient
    widths = ([shape.threads] * shape.cores + [1] * shape.efficient) * shape.sockets
    threads = [(core, thread) for core, width in enumerate(widths) for thread in range(width)]
    cores = [0] * len(widths)
    for cpu, (core, _) in enumerate(threads if shape.adjacent else sorted(threads, key=lambda t: t[1])):
        cores[core] |= 1 << cpu

    def divided(parts: int) -> tuple[Mask, ...]:
        groups = [0] * (shape.sockets * parts)
        for number, core in enumerate(cores):
            groups[number * parts // each] |= core
        return tuple(groups)

    def distance(a: int, b: int) -> int:
        if a == b:
            return 10
        return 12 if a // shape.nodes == b // shape.nodes else 21

    ids = range(shape.sockets * shape.nodes)
    nodes = {
        node: Node(node, cpus, {RAM: shape.memory}, {other: distance(node, other) for other in ids})
        for node, cpus in zip(ids, divided(shape.nodes), strict=True)
    }
    return Machine(
        online=(1 << len(threads)) - 1,
        isolated=0,
        nodes=nodes,
        caches=divided(shape.caches),
        cores=tuple(cores),
        sockets=divided(1),
        efficient=cpulist.union(core for number, core in enumerate(cores) if number % each >= shape.cores),
    )


def _check(shape: Shape) -> None:
    for field in ("sockets", "cores", "threads", "nodes", "caches", "memory"):
        if getattr(shape, field) < 1:
            raise SetupError(f"the shape has no {field}; give it some")
    cpus = shape.sockets * (shape.cores * shape.threads + shape.efficient)
    if cpus > _MOST_CPUS or shape.sockets * shape.nodes > _MOST_NODES:
        raise SetupError(
            f"the shape has {cpus} CPUs on {counted(shape.sockets * shape.nodes, 'node')}, but Linux takes "
            f"{_MOST_CPUS} on {_MOST_NODES}; note that cores and nodes are counted for each socket"
        )
    cores = shape.cores + shape.efficient
    if max(shape.nodes, shape.caches) > cores:
        raise SetupError(
            f"the shape has more nodes or caches than its {counted(cores, 'core')}; "
            "count all three for each socket"
        )
