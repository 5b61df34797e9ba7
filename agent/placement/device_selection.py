"""Selects a container's devices from its pools, and says what they cost from a set of NUMA nodes.

The total is each device's cost to the nodes, plus the cost between each picked device and every other one.
The second part is the same for any nodes, so it is minimised once for each way to spread over nodes.
A "fixed" device is one that the container has whatever is selected: one that it names, or holds already.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, lru_cache
from itertools import combinations, starmap
from math import ceil, comb, prod
from typing import NamedTuple

from agent.errors import Refusal, counted
from agent.placement.ledger import Ledger
from agent.placement.records import Grant
from agent.policy.request import DevicePoolRequest, PoolDevice, Request
from agent.topology import costs, cpulist
from agent.topology.costs import Link, Site
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine

# Up to this many sets are compared, which covers any choice among twelve devices. Past it, sets are grown.
_MOST_SETS = 1000
_SEEDS = 16  # about how many devices a set is grown from, besides one on each node


class Option(NamedTuple):
    """A set of devices that a container could take from its pools."""

    cost: int  # among themselves and to the fixed devices
    chosen: tuple[int, ...]
    places: tuple[int, ...]  # their nodes, sorted


class Picked(NamedTuple):
    """The devices that a container gets from pools, and the total cost of all its devices."""

    cost: int = 0
    devices: tuple[PoolDevice, ...] = ()


def held(ledger: Ledger) -> set[object]:
    """The keys of the pool devices that containers hold."""
    pods = ledger.grants.placed.values()
    return {device.key for pod in pods for grant in pod.values() for device in grant.placement.devices}


def for_grant(machine: Machine, ledger: Ledger, grant: Grant) -> "DeviceSelector | None":
    """None if it has none. Raises Refusal if a pool has too few left."""
    request, own = grant.request, grant.placement.devices
    if not (request.sites or request.picks or own):
        return None
    return DeviceSelector(machine, request, own, held(ledger) if request.picks else ())


class DeviceSelector:
    def __init__(
        self, machine: Machine, request: Request, own: tuple[PoolDevice, ...], taken: Collection[object]
    ) -> None:
        self._machine, self._request, self._own = machine, request, own
        self.sites = (*request.sites, *(device.site for device in own))
        self._numa_matters = request.numa != "none"
        self._costs = cost_table(machine, request.picks, self.sites, request.links)
        keys = self._costs.keys
        self._pools = [
            (wanted.number, [i for i in pool if keys[i] not in taken])
            for wanted, pool in zip(request.picks, self._costs.pools, strict=True)
        ]
        self._check_counts()
        self._free = {i for _, free in self._pools for i in free}
        self._fixed_on = [site.node for site in self.sites]
        self._free_on = {self._costs.nodes[i] for i in self._free}
        self._options = self._cheapest()
        self._wanted = len(self._options[0].chosen)

    @property
    def homes(self) -> Mask:
        """The NUMA nodes of its fixed devices."""
        return self._homes(self._fixed_on)

    @property
    def pooled(self) -> Mask:
        """The NUMA nodes of the free devices in its pools."""
        return self._homes(self._free_on)

    @property
    def nearby(self) -> Mask:
        return self.homes | self.pooled

    def best(self, nodes: Mask, *, confined: bool = False) -> Picked | None:
        """`confined` takes only devices on these nodes, and gives None if there are too few."""
        cost_from = self._costs.towards(nodes if self._numa_matters else 0)
        least = self._wanted * min(map(cost_from, self._free_on)) if self._wanted else 0
        found: tuple[int, tuple[int, ...]] | None = None
        for cost, chosen, places in self._options:
            if found and (cost + least, chosen) > found:
                break  # the rest cost no less among themselves, and cannot be nearer than the nearest
            if confined and self._homes(places) & ~nodes:
                continue
            option = cost + sum(map(cost_from, places)), chosen
            if not found or option < found:
                found = option
        if not found:
            return None
        cost, chosen = found
        if self._fixed_on:
            cost += sum(map(cost_from, self._fixed_on))
        return Picked(cost, self._own + self._costs.devices_at(chosen))

    def _homes(self, nodes: Iterable[int]) -> Mask:
        return cpulist.union(map(self._costs.home.__getitem__, nodes)) if self._numa_matters else 0

    def _check_counts(self) -> None:
        for wanted, (number, free) in zip(self._request.picks, self._pools, strict=True):
            if len(free) >= number:
                continue
            asks = f"it asks for {counted(number, 'device')} of pool {wanted.pool}"
            if len(wanted.members) < number:
                raise Refusal(
                    f"{asks}, but this node has {len(wanted.members)}; ask for fewer, load their driver "
                    f"or correct device_pools.{wanted.pool}.devices"
                )
            raise Refusal(
                f"{asks}, but other containers hold {len(wanted.members) - len(free)} of its "
                f"{len(wanted.members)}; ask for fewer or move those pods off this node"
            )

    def _cheapest(self) -> list[Option]:
        """The best set for each way to spread over nodes, the cheapest first."""
        best: dict[tuple[int, ...], Option] = {}
        for option in sorted(map(self._costs.option, self._sets())):
            best.setdefault(option.places, option)
        if not best:
            pools = " and ".join(wanted.pool for wanted in self._request.picks)
            raise Refusal(f"pools {pools} share devices, and too few are free for all of them; ask for fewer")
        return list(best.values())

    def _sets(self) -> Iterable[tuple[int, ...]]:
        if prod(comb(len(free), number) for number, free in self._pools) > _MOST_SETS:
            return self._grown()
        sets: list[tuple[int, ...]] = [()]
        for number, free in self._pools:
            sets = [chosen + more for chosen in sets for more in combinations(free, number)]
        if sum(len(free) for _, free in self._pools) > len(self._free):  # the pools overlap
            return [chosen for chosen in sets if len(set(chosen)) == len(chosen)]
        return sets

    def _grown(self) -> Iterator[tuple[int, ...]]:
        # The pool with the least to spare goes first, in case pools overlap.
        pools = sorted(self._pools, key=lambda pool: len(pool[1]) - pool[0])
        _, tightest = pools[0]
        by_node = {self._costs.nodes[i]: i for i in reversed(tightest)}
        spaced = tightest[:: ceil(len(tightest) / _SEEDS)]
        for seed in sorted({*by_node.values(), *spaced}):
            for local in False, True:
                if grown := self._grow(pools, seed, local):
                    yield grown

    def _grow(self, pools: list[tuple[int, list[int]]], seed: int, local: bool) -> tuple[int, ...]:
        """Adds the cheapest device again and again. `local` uses up the seed's node first."""
        nodes = self._costs.nodes
        away = [local and node != nodes[seed] for node in nodes]
        added = {i: self._costs.to_fixed(i) for i in self._free}
        chosen: list[int] = []
        for number, free in pools:
            for _ in range(number):
                left = [(away[i], added[i], i) for i in free if i in added]
                if not left:
                    return ()
                chosen.append(min(left)[-1] if chosen else seed)
                del added[chosen[-1]]
                for i in added:
                    added[i] += self._costs.between(i, chosen[-1])
        return tuple(chosen)


class CostTable:
    """The costs that do not depend on which devices are free. A device is known by its index.

    Containers ask for the same few pools again and again, so the tables are kept. They are filled as they are
    read, since a pool may have hundreds of devices.
    """

    def __init__(
        self,
        machine: Machine,
        requests: tuple[DevicePoolRequest, ...],
        fixed: tuple[Site, ...],
        links: tuple[Link, ...],
    ) -> None:
        self._machine, self._fixed, self._links = machine, fixed, links
        by_key = {device.key: device for wanted in requests for device in wanted.members}
        index = {key: i for i, key in enumerate(by_key)}
        self.keys = list(by_key)
        self._devices = list(by_key.values())
        self.pools = [[index[device.key] for device in wanted.members] for wanted in requests]
        self.nodes = [device.site.node for device in self._devices]
        self.places = frozenset([*self.nodes, *(site.node for site in fixed)])
        homes = {node: costs.home(machine, node) for node in self.places}
        self.home = {node: 0 if home == costs.UNKNOWN_NODE else 1 << home for node, home in homes.items()}
        self.to_fixed, self.between = cache(self._to_fixed), cache(self._between)
        self.option, self.devices_at = lru_cache(1024)(self._option), lru_cache(1024)(self._devices_at)
        self.towards = lru_cache(1024)(self._towards)

    def _devices_at(self, chosen: tuple[int, ...]) -> tuple[PoolDevice, ...]:
        return tuple(self._devices[i] for i in chosen)

    def _towards(self, nodes: Mask) -> Callable[[int], int]:
        """From a device's node to the nearest of these."""
        ids = cpulist.members(nodes)
        return {place: costs.to_nodes(self._machine, place, ids) for place in self.places}.__getitem__

    def _to_fixed(self, i: int) -> int:
        ours = self._devices[i].site
        return sum(costs.between(self._machine, ours, site, self._links) for site in self._fixed)

    def _between(self, a: int, b: int) -> int:
        one, other = self._devices[min(a, b)].site, self._devices[max(a, b)].site
        return costs.between(self._machine, one, other, self._links)

    def _option(self, chosen: tuple[int, ...]) -> Option:
        cost = sum(map(self.to_fixed, chosen)) + sum(starmap(self.between, combinations(chosen, 2)))
        return Option(cost, chosen, tuple(sorted([self.nodes[i] for i in chosen])))


cost_table = lru_cache(maxsize=8)(CostTable)
