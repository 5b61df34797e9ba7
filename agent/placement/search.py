"""Finds the best CPUs among the free ones: fewest nodes, then fewest caches, then fewest split cores.

The least number of nodes is known at once, by taking the largest first; so is the least number of caches
within them. What is searched is which ones. Candidates are tried in order of preference, and the first
that reaches the known floor wins. Their number is bounded, so large machines get a greedy answer.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice
from math import comb
from typing import NamedTuple

from agent.placement.cores import FreeCores
from agent.placement.memory import FreeMemory
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine

# Up to this many CPUs the search is, in practice, exhaustive.
SMALL_MACHINE = 64


class Effort(NamedTuple):
    listed: int  # combinations of nodes or caches that may be written out
    tried: int  # of those, how many are looked into


class Cost(NamedTuple):
    nodes: int
    far_memory: int  # further nodes that its memory needs
    caches: int
    splits: int


class Choice(NamedTuple):
    cost: Cost
    nodes: Mask
    cpus: Mask


def fewest(sizes: Iterable[int], need: int) -> int:
    """How many of the groups it takes to hold `need`."""
    number = 0
    for size in sorted(sizes, reverse=True):
        if need <= 0:
            break
        number, need = number + 1, need - size
    return number


def best(machine: Machine, free: Mask, keep: Mask, count: int, memory: FreeMemory) -> Choice | None:
    """`count` CPUs: all of `keep` and the rest from `free`. None if there are too few."""
    free &= ~keep
    # Completing a core of its own can only lower the cost.
    siblings = cpulist.union(machine.core_of[cpu] for cpu in cpulist.members(keep)) & free
    keep |= cpulist.of(cpulist.members(siblings)[: count - keep.bit_count()])
    need = count - keep.bit_count()
    if need > (free & ~keep).bit_count():
        return None
    return _Search(machine, free & ~keep, keep, need, memory).run()


class _Search:
    def __init__(self, machine: Machine, free: Mask, keep: Mask, need: int, memory: FreeMemory) -> None:
        self.machine, self.free, self.keep, self.need, self.memory = machine, free, keep, need, memory
        self.cores = FreeCores(machine, free)
        self.effort = Effort(1000, 1000) if machine.online.bit_count() <= SMALL_MACHINE else Effort(30, 4)
        self.kept_caches = [cache for cache in machine.caches if cache & keep]
        self.new_caches = [cache & free for cache in machine.caches if cache & free and not cache & keep]
        self.near = cpulist.union(self.kept_caches) & free
        self.fewest_splits = self.cores.splits(free, need)

    def run(self) -> Choice:
        floor = fewest(map(int.bit_count, self.new_caches), self.need - self.near.bit_count())
        found = []
        for far_memory, nodes in islice(self.node_sets(), self.effort.tried):
            caches, splits, region = self.within(self.machine.cpus_of(nodes) & self.free)
            cost = Cost(nodes.bit_count(), far_memory, len(self.kept_caches) + caches, splits)
            found.append((cost, nodes, region))
            if (caches, splits) == (floor, self.fewest_splits):
                break
        cost, nodes, region = min(found, key=lambda entry: entry[0])
        return Choice(cost, nodes, self.keep | self.cores.take(region, self.need))

    def node_sets(self) -> Iterator[tuple[int, Mask]]:
        """The smallest sets of nodes that have room: with their memory at hand, close, and tightly filled."""
        machine, memory = self.machine, self.memory
        kept = [node for node in machine.nodes.values() if node.cpus & self.keep]
        nodes = [
            node for node in machine.nodes.values() if node.cpus & self.free and not node.cpus & self.keep
        ]
        sizes = [(node.cpus & self.free).bit_count() for node in nodes]
        need = self.need - sum((node.cpus & self.free).bit_count() for node in kept)

        def around_seeds() -> Iterator[list[int]]:
            seeds = kept[:1] or sorted(nodes, key=lambda node: -(node.cpus & self.free).bit_count())[:4]
            for seed in seeds:
                yield sorted(range(len(nodes)), key=lambda i: (seed.distances[nodes[i].id], sizes[i]))

        ranked = []
        for picks in _covers(sizes, need, around_seeds(), self.effort):
            group = [*kept, *(nodes[i] for i in picks)]
            spread = sum(a.distances[b.id] for a, b in combinations(group, 2))
            ranked.append((spread, sum(sizes[i] for i in picks), cpulist.of(node.id for node in group)))
        # Sets whose memory is elsewhere come last. Finding that out is the dear part, so it is lazy.
        later = []
        for _, _, ids in sorted(ranked):
            if far_memory := (cpulist.of(memory.widened(ids)) & ~ids).bit_count():
                later.append((far_memory, ids))
            else:
                yield 0, ids
        yield from sorted(later, key=lambda entry: entry[0])

    def within(self, region: Mask) -> tuple[int, int, Mask]:
        """The fewest new caches in a region, the fewest split cores with that many, and their free CPUs."""
        near = self.near & region
        caches = [cpus for cache in self.new_caches if (cpus := cache & region)]
        sizes = [cache.bit_count() for cache in caches]

        def orders() -> Iterator[list[int]]:
            yield sorted(range(len(caches)), key=lambda i: sizes[i])
            yield sorted(range(len(caches)), key=lambda i: -(caches[i] & self.cores.whole).bit_count())

        covers = _covers(sizes, self.need - near.bit_count(), orders(), self.effort)
        found = []
        # The tightest first, which leaves whole caches for those who need them.
        for picks in sorted(covers, key=lambda picks: sum(sizes[i] for i in picks)):
            cpus = near | cpulist.union(caches[i] for i in picks)
            found.append((len(picks), self.cores.splits(cpus, self.need), cpus))
            if found[-1][1] == self.fewest_splits:
                break
        return min(found, key=lambda entry: entry[1])


def _covers(sizes: list[int], need: int, orders: Iterable[list[int]], effort: Effort) -> list[Sequence[int]]:
    """Sets of as few groups as can hold `need`: all if they are few, else one for each order given."""
    number = fewest(sizes, need)
    if number == 1:
        return [(i,) for i, size in enumerate(sizes) if size >= need]
    if comb(len(sizes), number) <= effort.listed:
        every = zip(combinations(range(len(sizes)), number), combinations(sizes, number), strict=True)
        return [picks for picks, picked in every if sum(picked) >= need]
    return list(dict.fromkeys(_greedy(sizes, need, number, order) for order in orders))


def _greedy(sizes: list[int], need: int, number: int, order: list[int]) -> tuple[int, ...]:
    """Takes each group in turn if the largest of those left could still make up the difference."""
    left = sorted(sizes, reverse=True)
    picks: list[int] = []
    for i in order:
        left.remove(sizes[i])
        if len(picks) < number and sizes[i] + sum(left[: number - len(picks) - 1]) >= need:
            picks.append(i)
            need -= sizes[i]
    return tuple(sorted(picks))
