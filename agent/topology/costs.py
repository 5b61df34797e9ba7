"""One graph of costs over devices and NUMA nodes: a PCIe link costs 1, and crossing nodes their distance."""

from collections.abc import Iterable
from typing import NamedTuple

from agent.topology.machine import Machine

UNKNOWN_NODE = -1
_LOCAL = 10  # a node's distance to itself, by ACPI's definition


class Site(NamedTuple):
    """Where a device is."""

    name: str
    node: int = UNKNOWN_NODE
    path: tuple[str, ...] = ()  # from its PCI root complex down to its own function
    source: str = ""  # how it was found, in words for `explain`
    hint: bool = False  # it draws the CPUs, but a strict policy does not refuse a container for it


class Link(NamedTuple):
    """A connection that sysfs does not show, such as NVLink, between each two of these devices."""

    between: tuple[str, ...] = ()
    cost: int = 1


def to_nodes(machine: Machine, node: int, nodes: list[int]) -> int:
    """From a device on `node` to the nearest of `nodes`."""
    if node not in machine.nodes or not nodes:
        return _LOCAL
    row = machine.nodes[node].distances
    return min([row.get(other, _LOCAL) for other in nodes])


def between(machine: Machine, a: Site, b: Site, links: Iterable[Link] = ()) -> int:
    common = 0
    for ours, theirs in zip(a.path, b.path, strict=False):
        if ours != theirs:
            break
        common += 1
    cost = len(a.path) + len(b.path) - 2 * common
    if not common:
        cost += to_nodes(machine, a.node, [b.node])
    for link in links:
        if a.name in link.between and b.name in link.between:
            cost = min(cost, link.cost)
    return cost


def home(machine: Machine, node: int) -> int:
    """The node whose CPUs are next to a device. The device's own may have none."""
    if node not in machine.nodes:
        return UNKNOWN_NODE
    if machine.nodes[node].cpus:
        return node
    with_cpus = (other.id for other in machine.nodes.values() if other.cpus)
    return min(with_cpus, key=machine.nodes[node].distances.__getitem__)
