"""The sets of a pool's devices that are worth comparing, found with a bounded amount of work.

A device is known by its index. Devices of one "kind" have the same cost to every other device, as those
behind one switch have. Costs are worked out for kinds, of which even a large pool has few.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from itertools import combinations
from math import ceil, comb, prod
from typing import NamedTuple

from agent.policy.request import DevicePoolRequest, PoolDevice
from agent.topology import costs, cpulist
from agent.topology.costs import Link, Site
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine

# Up to this many sets are compared, which covers any choice among twelve devices. Past it, sets are grown.
_MOST_SETS = 1000
_SEEDS = 16  # about how many devices a set is grown from, besides one on each node
# A step looks at one device, or at the cost between two kinds. No further set is begun after this many.
_MOST_STEPS = 80_000

Pool = tuple[int, tuple[int, ...]]  # how many devices are wanted, and the free ones


class Option(NamedTuple):
    """A set of devices that a container could take from its pools."""

    closeness: int  # under `far-devices`, the negative of the cost among themselves; otherwise zero
    cost: int  # among themselves and to the fixed devices
    chosen: tuple[int, ...]
    places: tuple[tuple[int, int], ...]  # their nodes, sorted, each with how many are on it


class CostTable:
    """The costs that do not depend on which devices are free.

    Containers ask for the same few pools again and again, so the tables are kept. They are filled as they are
    read, since a pool may have hundreds of devices.
    """

    def __init__(
        self,
        machine: Machine,
        requests: tuple[DevicePoolRequest, ...],
        fixed: tuple[Site, ...],
        links: tuple[Link, ...],
        far: bool = False,
    ) -> None:
        """`far` is for a container that prefers the highest cost between the devices that it picks."""
        self._machine, self._fixed, self.far = machine, fixed, far
        by_key = {device.key: device for wanted in requests for device in wanted.members}
        index = {key: i for i, key in enumerate(by_key)}
        self.keys = list(by_key)
        self._devices = list(by_key.values())
        self.pools = [[index[device.key] for device in wanted.members] for wanted in requests]
        self.nodes = [device.site.node for device in self._devices]
        self.places = frozenset([*self.nodes, *(site.node for site in fixed)])
        homes = {node: costs.home(machine, node) for node in self.places}
        self.home = {node: 0 if home == costs.UNKNOWN_NODE else 1 << home for node, home in homes.items()}
        self._link_costs = [link.cost for link in links]
        self._links_of: dict[str, frozenset[int]] = {}  # by the name of a site
        for number, link in enumerate(links):
            for name in link.between:
                self._links_of[name] = self._links_of.get(name, frozenset()) | {number}
        self.kinds = self._kinds()  # for each device, the first of its kind
        self._last_of_kind = {kind: i for i, kind in enumerate(self.kinds)}
        self.to_fixed, self.between = cache(self._to_fixed), cache(self._between)
        self.option, self.devices_at = lru_cache(1024)(self._option), lru_cache(1024)(self._devices_at)
        self.towards = lru_cache(1024)(self._towards)

    def _kinds(self) -> list[int]:
        sites = [device.site for device in self._devices]
        below = Counter(site.path[:n] for site in (*sites, *self._fixed) for n in range(len(site.path) + 1))
        first: dict[object, int] = {}
        kinds = []
        for i, site in enumerate(sites):
            # The last step of a path matters only if another device's path takes it too.
            path = site.path if below[site.path] > 1 else site.path[:-1]
            kind = path, len(site.path), site.node, self._links_of.get(site.name)
            kinds.append(first.setdefault(kind, i))
        return kinds

    def _devices_at(self, chosen: tuple[int, ...]) -> tuple[PoolDevice, ...]:
        return tuple(self._devices[i] for i in chosen)

    def _towards(self, nodes: Mask) -> Callable[[int], int]:
        """From a device's node to the nearest of these."""
        ids = cpulist.members(nodes)
        return {place: costs.to_nodes(self._machine, place, ids) for place in self.places}.__getitem__

    def _to_fixed(self, kind: int) -> int:
        return sum(self._between_sites(self._devices[kind].site, site) for site in self._fixed)

    def _between(self, kind: int, other: int) -> int:
        """Between two different devices of these kinds."""
        first, second = min(kind, other), self._last_of_kind[max(kind, other)]
        return self._between_sites(self._devices[first].site, self._devices[second].site)

    def _between_sites(self, one: Site, other: Site) -> int:
        links = []
        if one.name in self._links_of and other.name in self._links_of:
            common = self._links_of[one.name] & self._links_of[other.name]
            links = [Link((one.name, other.name), self._link_costs[number]) for number in common]
        return costs.between(self._machine, one, other, links)

    def _option(self, chosen: tuple[int, ...]) -> Option:
        counts = Counter(map(self.kinds.__getitem__, chosen)).items()
        among = to_fixed = 0
        for kind, number in counts:
            to_fixed += number * self.to_fixed(kind)
            among += comb(number, 2) * self.between(kind, kind)
        for (kind, number), (other, others) in combinations(counts, 2):
            among += number * others * self.between(kind, other)
        places = tuple(sorted(Counter(map(self.nodes.__getitem__, chosen)).items()))
        return Option(-among if self.far else 0, among + to_fixed, chosen, places)


cost_table = lru_cache(maxsize=8)(CostTable)


@lru_cache(maxsize=8)  # one decision asks several times
def best_options(table: CostTable, pools: tuple[Pool, ...]) -> tuple[Option, ...]:
    """The best set for each way to spread over nodes, the best of them first."""
    best: dict[object, Option] = {}
    for option in sorted(map(table.option, _sets(table, pools))):
        best.setdefault(option.places, option)
    return tuple(best.values())


def _sets(table: CostTable, pools: tuple[Pool, ...]) -> Iterable[tuple[int, ...]]:
    free = {i for _, members in pools for i in members}
    wanted, kinds = sum(number for number, _ in pools), len({table.kinds[i] for i in free})
    steps_to_rate = wanted + comb(min(wanted, kinds), 2)
    every = prod(comb(len(members), number) for number, members in pools)
    if every > _MOST_SETS or (every > 1 and every * steps_to_rate > _MOST_STEPS):
        steps_to_grow = len(free) + wanted * kinds
        grow = _grow if steps_to_grow <= _MOST_STEPS // 4 else _neighbours
        steps = steps_to_rate + (steps_to_grow if grow is _grow else len(free))
        return _grown(table, pools, grow, max(_MOST_STEPS // steps, 1))
    sets: list[tuple[int, ...]] = [()]
    for number, members in pools:
        sets = [chosen + more for chosen in sets for more in combinations(members, number)]
    if sum(len(members) for _, members in pools) > len(free):  # the pools overlap
        return [chosen for chosen in sets if len(set(chosen)) == len(chosen)]
    return sets


def _grown(
    table: CostTable,
    pools: Iterable[Pool],
    grow: Callable[[CostTable, list[Pool], int, bool, bool], tuple[int, ...]],
    most: int,
) -> Iterator[tuple[int, ...]]:
    # The pool with the least to spare goes first, in case pools overlap.
    in_order = sorted(pools, key=lambda pool: len(pool[1]) - pool[0])
    _, tightest = in_order[0]
    by_node = {table.nodes[i]: i for i in reversed(tightest)}
    # A strict policy needs a set on one node, so those come first, from the nodes that have the most.
    counts = Counter(table.nodes[i] for i in tightest)
    seeds = [by_node[node] for node, _ in counts.most_common()]
    seeds = list(dict.fromkeys([*seeds, *tightest[:: ceil(len(tightest) / _SEEDS)]]))
    starts = [(seed, local, False) for local in (True, False) for seed in seeds][:most]
    if table.far:  # the close sets stay, since a strict policy may allow no others
        starts += [(seed, local, True) for seed in seeds for local in (False, True)][:most]
    for start in starts:
        if grown := grow(table, in_order, *start):
            yield grown


def _grow(table: CostTable, pools: list[Pool], seed: int, local: bool, far: bool) -> tuple[int, ...]:
    """Adds the cheapest device again and again, or the farthest. `local` uses up the seed's node first."""
    nodes, kinds, sign = table.nodes, table.kinds, -1 if far else 1
    added = {kinds[i]: 0 if far else table.to_fixed(kinds[i]) for _, members in pools for i in members}
    away = {kind: local and nodes[kind] != nodes[seed] for kind in added}
    chosen: list[int] = []
    for number, members in pools:
        left: dict[int, list[int]] = {}  # by kind, with the lowest index last
        for i in sorted(set(members).difference(chosen), reverse=True):
            left.setdefault(kinds[i], []).append(i)
        for _ in range(number):
            offers = [(away[kind], added[kind], rest[-1]) for kind, rest in left.items() if rest]
            if not offers:
                return ()
            device = min(offers)[-1] if chosen else seed
            chosen.append(device)
            left[kinds[device]].remove(device)
            for kind in added:
                added[kind] += sign * table.between(kind, kinds[device])
    return tuple(chosen)


def _neighbours(table: CostTable, pools: list[Pool], seed: int, local: bool, far: bool) -> tuple[int, ...]:
    """Where even one set is too much to grow: those listed nearest to the seed, or at even intervals."""
    nodes = table.nodes
    chosen: list[int] = []
    for number, members in pools:
        left = set(members).difference(chosen)
        if len(left) < number:
            return ()
        ranked = sorted([(local and nodes[i] != nodes[seed], abs(i - seed), i) for i in left])
        if far:
            reach = max(sum(not away for away, _, _ in ranked), number)
            listed = sorted(i for _, _, i in ranked[:reach])
            chosen += [listed[n * reach // number] for n in range(number)]
        else:
            chosen += [i for _, _, i in ranked[:number]]
    return tuple(chosen)
