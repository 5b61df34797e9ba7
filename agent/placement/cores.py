"""Chooses threads within a region so that as few cores as possible are split."""

from collections.abc import Iterable
from itertools import chain, zip_longest

from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine


class FreeCores:
    def __init__(self, machine: Machine, free: Mask) -> None:
        self._machine = machine
        # A width, the offsets of a shape's threads, and the first threads of such free cores.
        self._whole: list[tuple[int, tuple[int, ...], Mask]] = []
        self.whole: Mask = 0
        for offsets, firsts in machine.core_shapes:
            for offset in offsets:
                firsts &= free >> offset
            if firsts:
                self._whole.append((len(offsets), offsets, firsts))
                for offset in offsets:
                    self.whole |= firsts << offset
        self._partly_free = free & ~self.whole

    def splits(self, region: Mask, count: int) -> int:
        """How many cores `take` would use only part of."""
        spare = False
        for width, _, firsts in self._whole:
            free_cores = (firsts & region).bit_count()
            used = min(free_cores, count // width)
            count -= used * width
            spare |= used < free_cores
        if spare or not count:
            return min(count, 1)
        if len(self._machine.core_shapes[0].offsets) <= 2:
            return count
        splits = 0
        for piece in sorted(map(int.bit_count, self._pieces(region)), reverse=True):
            if count > 0:
                splits += 1
            count -= piece
        return splits

    def take(self, region: Mask, count: int) -> Mask:
        """Whole cores, widest first, which is exact while widths divide each other. Then pieces."""
        taken, spare = 0, []
        for width, offsets, firsts in self._whole:
            left = firsts = firsts & region
            while left and count >= width:
                left &= left - 1
                count -= width
            for offset in offsets:
                taken |= (firsts ^ left) << offset
            if left and count:
                spare.append(self._machine.core_of[cpulist.lowest(left)])
        # A core that is split already goes before a whole one.
        pieces = [*self._pieces(region), *reversed(spare)] if count else []
        while count:
            piece = next((p for p in pieces if p.bit_count() >= count), 0) or max(pieces, key=int.bit_count)
            pieces.remove(piece)
            cpus = cpulist.members(piece)[:count]
            taken |= cpulist.of(cpus)
            count -= len(cpus)
        return taken

    def _pieces(self, region: Mask) -> list[Mask]:
        return self._machine.cores_of(self._partly_free & region)


def in_order(machine: Machine, cpus: Mask, *, over_nodes: bool = False) -> tuple[int, ...]:
    """Listed so that giving CPUs back from the end empties nodes, caches and cores one at a time.

    With `over_nodes` it is a core from each node in turn, so that shrinking keeps the balance.
    """
    if over_nodes:
        cores_by_node = [machine.cores_of(node.cpus & cpus) for node in machine.nodes.values()]
        in_turn = chain(*zip_longest(*cores_by_node, fillvalue=0), [cpus & ~machine.online])
        return tuple(cpu for core in in_turn for cpu in cpulist.members(core))
    order: list[int] = []
    for part, node in _largest_first({node.cpus & cpus: node.id for node in machine.nodes.values()}):
        for cached, _ in _largest_first({cache & part: 0 for cache in machine.caches_on[node]}):
            for core in sorted(machine.cores_of(cached), key=int.bit_count, reverse=True):
                order += machine.threads.get(core) or cpulist.members(core)
    return (*order, *cpulist.members(cpus & ~machine.online))


def _largest_first(groups: dict[Mask, int]) -> Iterable[tuple[Mask, int]]:
    groups.pop(0, None)
    return (
        groups.items() if len(groups) < 2 else sorted(groups.items(), key=lambda each: -each[0].bit_count())
    )


def first_cores(machine: Machine, order: tuple[int, ...], count: int) -> tuple[int, ...]:
    """The first `count` of these online CPUs, and those that follow on the same core."""
    while 0 < count < len(order) and machine.core_of[order[count]] == machine.core_of[order[count - 1]]:
        count += 1
    return order[:count]


def without_last_cores(machine: Machine, order: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Without the last `count` of these online CPUs, and without those before them on the same core."""
    return order[: len(order) - len(first_cores(machine, order[::-1], count))]


def nearest(machine: Machine, *, own: Mask, free: Mask, count: int, room: int, last: Mask) -> tuple[int, ...]:
    """Free CPUs to add to `own`, core by core until there are `count`. Whole cores go before split ones.

    With none of its own it begins where it could grow to `room` CPUs. Those in `last` are taken last.
    """
    order = cpulist.members(machine.with_siblings(own) & free) if count > 0 else []
    free &= ~cpulist.of(order)
    whole, regions = FreeCores(machine, free).whole, _nearest_caches(machine, own, free, room)
    for part in whole & ~machine.with_siblings(last), whole, free:
        for core in (core for region in regions for core in machine.cores_of(part & region & free)):
            if len(order) >= count:
                return tuple(order)
            order += cpulist.members(core)
            free &= ~core
    return tuple(order)


def _nearest_caches(machine: Machine, own: Mask, free: Mask, room: int) -> list[Mask]:
    """The CPUs of each cache of each node, in the order in which to take from them."""

    def tightest(cpus: Mask) -> tuple[bool, bool, int]:
        """A sort key. If nothing says how much room it needs, the most is best."""
        size = (cpus & free).bit_count()
        fits = 0 < room <= size
        return not cpus & own, not fits, size if fits else -size

    nodes = sorted(machine.nodes.values(), key=lambda node: tightest(node.cpus))
    distances = nodes[0].distances
    nodes.sort(key=lambda node: (not node.cpus & own, distances.get(node.id, 0)))
    caches = ([cache & node.cpus for cache in machine.caches_on[node.id]] for node in nodes)
    return [cache for of_node in caches for cache in sorted(of_node, key=tightest)]
