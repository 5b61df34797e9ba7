"""Finds the best CPUs among the free ones: fewest nodes, nearest to its devices, fewest caches and splits.

The least number of nodes is known at once, by taking the largest first; so is the least number of caches
within them. What is searched is which ones. Candidates are tried in order of preference, and the first
that reaches the known floor wins. Their number is bounded, so large machines get a greedy answer.
"""

from collections.abc import Iterable, Iterator
from itertools import combinations, count
from typing import NamedTuple

from agent.placement import subsets
from agent.placement.cores import FreeCores
from agent.placement.device_selection import DeviceSelector, Picked
from agent.placement.memory import FreeMemory
from agent.policy import settings
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine

# In place of a container's preference: nothing comes ahead of the caches, not even its devices.
ONLY_CACHES = "only-caches"


class NodeLimit(NamedTuple):
    """A strict policy: CPUs and devices lie on one set of nodes, and memory is on or near them."""

    nodes: int
    memory_nodes: int  # zero: memory may be anywhere
    within: Mask = -1


class Goal(NamedTuple):
    cpus: int
    memory: FreeMemory
    work: subsets.Work
    devices: DeviceSelector | None = None
    prefer: str = "caches"
    whole: bool = False  # no core may be split
    limit: NodeLimit | None = None
    anchors: Mask = 0  # nodes that are part of any choice, and so cost nothing to use
    # Under `empty-nodes`, the free CPUs by which nodes are compared. One search may be given fewer.
    room: Mask = 0

    def fullness(self, machine: Machine, nodes: Mask) -> int:
        """Lower for emptier nodes. Zero unless it prefers those."""
        return -(machine.cpus_of(nodes) & self.room).bit_count() if self.room else 0


class Cost(NamedTuple):
    nodes: int
    far_memory: int  # further nodes that its memory needs
    caches: int
    splits: int
    devices: int
    distance: int
    fixed_devices: int = 0  # the part of `devices` that is from those that it has already to the CPUs
    # Only for those that prefer far devices or empty nodes:
    closeness: int = 0
    fullness: int = 0
    # Only for those that ask to be spread:
    uneven: int = 0
    crowded: int = 0

    def rank(self, prefer: str) -> tuple[int, ...]:
        """A sort key: the lowest is the best."""
        picked = Picked(self.devices, (), self.fixed_devices, self.closeness)
        first = _ahead_of_caches(prefer, picked, self.distance, self.fullness)
        # The slice is caches, splits, devices and distance.
        return self.uneven, self.nodes, self.far_memory, *first, self.crowded, *self[2:6]


def _ahead_of_caches(prefer: str, picked: Picked, distance: int, fullness: int) -> tuple[int, ...]:
    """Pool devices can be picked to suit the CPUs. The devices that a container has already cannot."""
    if prefer == "caches":
        return (picked.fixed_cost,)
    if prefer == "devices":
        return (picked.cost,)
    if prefer == "close-nodes":
        return picked.fixed_cost, distance
    if prefer == settings.EMPTY_NODES:
        return picked.fixed_cost, picked.cost, fullness
    if prefer == settings.FAR_DEVICES:
        return picked.fixed_cost, picked.closeness
    return ()


class Choice(NamedTuple):
    cost: Cost
    nodes: Mask  # those of its CPUs, and any that anchors or a limit add
    cpus: Mask
    picked: Picked


class _NodeSet(NamedTuple):
    """A set of nodes to choose CPUs from. They sort best first."""

    first: tuple[int, ...]  # what comes ahead of the caches
    has_only_small_caches: bool
    devices: int
    distance: int
    size: int
    nodes: Mask
    free: Mask
    picked: Picked


_NO_DEVICES = Picked()


def best(machine: Machine, goal: Goal, free: Mask, keep: Mask = 0) -> Choice | None:
    """All of `keep` and the rest from `free`. None if the goal cannot be met."""
    free &= ~keep
    if keep and (need := goal.cpus - keep.bit_count()):
        # Completing a core of its own can only lower the cost.
        keep |= cpulist.of(cpulist.members(machine.with_siblings(keep) & free)[:need])
        free &= ~keep
    if goal.cpus > (free | keep).bit_count():
        return None
    if 0 < goal.cpus == free.bit_count() and not (keep or goal.limit or goal.anchors):
        return _all_of(machine, goal, free)
    choice = _Search(machine, goal, free, keep).run()
    if choice and (goal.limit or goal.anchors) and machine.nodes_of(choice.cpus).bit_count() > 1:
        # The set may be wider than the CPUs need, which is no reason to scatter them.
        inner = goal._replace(limit=None, anchors=0)
        if tight := _Search(machine, inner, free & machine.cpus_of(choice.nodes), keep).run():
            cost = choice.cost._replace(caches=tight.cost.caches, splits=tight.cost.splits)
            return choice._replace(cost=cost, cpus=tight.cpus)
    return choice


def is_unbeatable(machine: Machine, goal: Goal, choice: Choice, free: Mask) -> bool:
    """Whether it is plain, without a search, that nothing in `free` ranks higher. Neither keeps any CPUs."""
    # Another choice that needs all the same nodes can differ only in its caches and cores.
    for node in cpulist.members(choice.nodes):
        if (free & ~machine.nodes[node].cpus).bit_count() >= goal.cpus:
            return False
    if choice.cost.splits > min(goal.cpus % machine.core_unit, 1):
        return False
    if choice.cost.caches == 1:
        return True
    sizes = [cpus.bit_count() for cache in machine.caches if (cpus := cache & free)]
    return choice.cost.caches <= subsets.fewest(sizes, goal.cpus)


def _all_of(machine: Machine, goal: Goal, cpus: Mask) -> Choice | None:
    """With none to spare there is nothing to search for, only a cost to work out."""
    splits = FreeCores(machine, cpus).splits(cpus, goal.cpus)
    group = [node.id for node in machine.nodes.values() if node.cpus & cpus]
    nodes = cpulist.of(group)
    picked = goal.devices.best(nodes) if goal.devices else _NO_DEVICES
    if picked is None or (goal.whole and splits):
        return None
    caches = len({cache for node in group for cache in machine.caches_on[node] if cache & cpus})
    distance = goal.memory.distance(nodes) + _spread(machine, group)
    cost = Cost(len(group), goal.memory.far(nodes), caches, splits, picked.cost, distance)
    return Choice(_with_preferences(machine, goal, cost, nodes, picked), nodes, cpus, picked)


def _with_preferences(machine: Machine, goal: Goal, cost: Cost, nodes: Mask, picked: Picked) -> Cost:
    if not (goal.devices or goal.room):
        return cost
    fullness = goal.fullness(machine, nodes)
    return cost._replace(fixed_devices=picked.fixed_cost, closeness=picked.closeness, fullness=fullness)


def _spread(machine: Machine, group: list[int]) -> int:
    """The distances between each two of these nodes."""
    distance = 0
    for a, b in combinations(group, 2):
        distance += machine.nodes[a].distances[b]
    return distance


class _Search:
    def __init__(self, machine: Machine, goal: Goal, free: Mask, keep: Mask) -> None:
        self.machine, self.goal, self.keep = machine, goal, keep
        self.need = goal.cpus - keep.bit_count()
        self.cores = FreeCores(machine, free)
        self.free = free = self.cores.whole if goal.whole else free
        self.work = goal.work
        self.work.spend(len(machine.nodes) + len(machine.caches))
        kept_caches = [cache for cache in machine.caches if cache & keep] if keep else []
        self.kept_caches = len(kept_caches)
        near = cpulist.union(kept_caches)
        self.near, elsewhere = free & near, free & ~near
        self.new_caches = [cpus for cache in machine.caches if (cpus := cache & elsewhere)]
        self.beyond_near = self.need - self.near.bit_count()
        self.fewest_caches = subsets.fewest(map(int.bit_count, self.new_caches), self.beyond_near)
        self.fewest_splits = self.cores.splits(free, self.need)

    def run(self) -> Choice | None:
        machine, goal, limit = self.machine, self.goal, self.goal.limit
        if self.need > self.free.bit_count() or (goal.whole and self.fewest_splits):
            return None
        anchors = goal.anchors | (machine.nodes_of(self.keep) if self.keep else 0)
        near_devices = 0
        within = limit.within if limit else -1
        if limit and goal.devices:
            anchors |= goal.devices.homes
            near_devices = goal.devices.nearby
        if anchors & ~within:
            return None
        selectable = within & ~anchors
        others = {
            node.id: cpus
            for node in machine.nodes.values()
            if ((cpus := node.cpus & self.free) or near_devices >> node.id & 1) and selectable >> node.id & 1
        }
        most = min(len(others), limit.nodes - anchors.bit_count()) if limit else len(others)
        for candidates in self.node_sets(anchors, others, most):
            if choice := self.best_of(candidates):
                return choice
        return None

    def node_sets(self, anchors: Mask, others: dict[int, Mask], most: int) -> Iterator[Iterable[_NodeSet]]:
        """Those with enough free CPUs, the smallest first. Only a constraint calls for larger ones."""
        goal = self.goal
        on_anchors = self.machine.cpus_of(anchors) & self.free if anchors else 0
        need = self.need - on_anchors.bit_count()
        # Where one cache would do, only nodes that have such a cache can be the best.
        large_caches = self.free
        if self.fewest_caches == 1:
            large_caches = cpulist.union([c for c in self.new_caches if c.bit_count() >= self.beyond_near])
        fewest = subsets.fewest(map(int.bit_count, others.values()), need)
        if goal.limit and goal.devices:
            fewest = max(fewest, goal.devices.fewest_nodes_besides(anchors))
        for number in range(fewest, most + 1):
            if self.work.is_used_up and fewest < number < most:
                continue
            candidates = []
            for mask, cpus, distance in self.groups(anchors, others, need, number):
                picked = goal.devices.best(mask, confined=bool(goal.limit)) if goal.devices else _NO_DEVICES
                self.work.spend(number + (goal.devices.steps if goal.devices else 0))
                if picked is None:
                    continue
                free = on_anchors | cpus
                distance += goal.memory.distance(mask)
                fullness = goal.fullness(self.machine, mask) if goal.room else 0
                first = _ahead_of_caches(goal.prefer, picked, distance, fullness)
                if goal.prefer == ONLY_CACHES:  # on a large machine, only the first few are looked into
                    first = (self.fewest_caches_in(free),)
                small = not free & large_caches
                # The tightest of equals, which leaves whole nodes for those who need them.
                candidates.append((first, small, picked.cost, distance, free.bit_count(), mask, free, picked))
            yield map(_NodeSet._make, sorted(candidates))

    def fewest_caches_in(self, region: Mask) -> int:
        self.work.spend(len(self.new_caches))
        sizes = [(cache & region).bit_count() for cache in self.new_caches]
        return subsets.fewest(sizes, self.need - (self.near & region).bit_count())

    def groups(
        self, anchors: Mask, others: dict[int, Mask], need: int, number: int
    ) -> list[tuple[Mask, Mask, int]]:
        """The anchors and `number` others that hold `need`: the nodes, the others' CPUs, the distances."""
        if number == 1 and not anchors:
            return [(1 << node, cpus, 0) for node, cpus in others.items() if cpus.bit_count() >= need]
        nodes, devices, anchored = self.machine.nodes, self.goal.devices, cpulist.members(anchors)
        ids, sizes = list(others), [cpus.bit_count() for cpus in others.values()]

        def around_seeds() -> Iterator[list[int]]:
            seeds = anchored[:1] or sorted(ids, key=lambda node: -others[node].bit_count())[:4]
            for seed in {*seeds, *(cpulist.members(devices.nearby)[:4] if devices else ())}:
                row = nodes[seed].distances
                yield [i for _, _, i in sorted(zip(map(row.__getitem__, ids), sizes, count()))]
            fixed = devices.fixed if devices else 0
            if fixed:
                yield sorted(range(len(ids)), key=lambda i: (not fixed >> ids[i] & 1, -sizes[i]))
            if self.goal.room:  # the emptiest, after the nodes of its devices
                emptiest = sorted(
                    range(len(ids)), key=lambda i: self.goal.fullness(self.machine, 1 << ids[i])
                )
                for homes in 0, *(devices.narrowest_homes if devices else ()):
                    yield sorted(emptiest, key=lambda i: not (fixed | homes) >> ids[i] & 1)
            if devices and self.goal.limit:  # then only the nodes of a whole set of devices will do
                for homes in devices.narrowest_homes:
                    yield sorted(range(len(ids)), key=lambda i: (not homes >> ids[i] & 1, -sizes[i]))

        found = []
        for indexes in subsets.of(sizes, need, number, around_seeds(), self.work.effort.listed):
            group, mask, cpus = anchored.copy(), anchors, 0
            for i in indexes:
                group.append(ids[i])
                mask |= 1 << ids[i]
                cpus |= others[ids[i]]
            found.append((mask, cpus, _spread(self.machine, group)))
        return found

    def by_memory(self, candidates: Iterable[_NodeSet]) -> Iterator[tuple[int, _NodeSet]]:
        """Sets whose memory is elsewhere come last. Finding out where is the slow part, so it is lazy."""
        memory = self.goal.memory
        most = self.goal.limit.memory_nodes if self.goal.limit else 0
        later = []
        for candidate in candidates:
            if (
                shortfall := memory.shortfall(memory.home(candidate.nodes))
            ) or candidate.nodes & memory.memoryless:
                later.append((shortfall, candidate))
            else:
                yield 0, candidate
        ranked = []
        for _, candidate in sorted(later):
            if not most or memory.fits(candidate.nodes, most):
                ranked.append((memory.far(candidate.nodes), candidate))
            if len(ranked) >= self.work.effort.tried:
                yield from sorted(ranked)
                ranked = []
        yield from sorted(ranked)

    def best_of(self, candidates: Iterable[_NodeSet]) -> Choice | None:
        found: list[tuple[Cost, _NodeSet, Mask]] = []
        for far, candidate in self.by_memory(candidates):
            if found and far > found[0][0].far_memory:
                break
            if (inside := self.within(candidate.free)) is None:
                continue
            caches, splits, region = inside
            nodes, devices = candidate.nodes.bit_count(), candidate.devices
            cost = Cost(nodes, far, self.kept_caches + caches, splits, devices, candidate.distance)
            cost = _with_preferences(self.machine, self.goal, cost, candidate.nodes, candidate.picked)
            found.append((cost, candidate, region))
            if (caches, splits) == (self.fewest_caches, self.fewest_splits):
                break
            if len(found) >= self.work.effort.tried:
                break
        if not found:
            return None
        if len(found) > 1:
            found.sort(key=lambda entry: entry[0].rank(self.goal.prefer))
        cost, candidate, region = found[0]
        return Choice(cost, candidate.nodes, self.keep | self.cores.take(region, self.need), candidate.picked)

    def within(self, region: Mask) -> tuple[int, int, Mask] | None:
        """The fewest new caches in a region, the fewest split cores with that many, and their free CPUs."""
        floor = self.cores.splits(region, self.need)
        if self.goal.whole and floor:
            return None
        near = self.near & region
        caches = [cpus for cache in self.new_caches if (cpus := cache & region)]
        need = self.need - near.bit_count()
        for number in range(subsets.fewest(map(int.bit_count, caches), need), len(caches) + 1):
            found: tuple[int, int, Mask] | None = None
            # The tightest first, which leaves whole caches for those who need them.
            for cpus in sorted(self.cache_sets(caches, need, number), key=int.bit_count):
                splits = self.cores.splits(near | cpus, self.need)
                if splits == floor:
                    return number, splits, near | cpus
                if not found or splits < found[1]:
                    found = number, splits, near | cpus
            if not self.goal.whole:
                return found
        return None

    def cache_sets(self, caches: list[Mask], need: int, number: int) -> list[Mask]:
        """The CPUs of `number` caches that hold `need`."""
        if number == 1:
            return [cache for cache in caches if cache.bit_count() >= need]
        sizes = [cache.bit_count() for cache in caches]

        def orders() -> Iterator[list[int]]:
            yield sorted(range(len(caches)), key=sizes.__getitem__)
            yield sorted(range(len(caches)), key=lambda i: -(caches[i] & self.cores.whole).bit_count())

        sets = subsets.of(sizes, need, number, orders(), self.work.effort.listed)
        self.work.spend(number * len(sets) + len(caches))
        return [cpulist.union(map(caches.__getitem__, indexes)) for indexes in sets]
