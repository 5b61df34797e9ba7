"""What a container's devices cost from a set of nodes, and which of its pools' members to take.

The total is each device's cost to the nodes, plus the cost between each picked device and every other one.
The second part is the same for any nodes, so it is minimised once for each way to spread over nodes.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, combinations, product
from math import comb, prod
from typing import NamedTuple

from agent.errors import Refusal, counted
from agent.placement.ledger import Grant, Ledger
from agent.policy.request import Member, Request
from agent.topology import costs, cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine

# Up to this many sets are compared, which covers any choice among twelve devices. Past it, sets are grown.
_LISTED = 1000
_SEEDS = 16

Number = tuple[str, int, int]


class Picked(NamedTuple):
    cost: int = 0
    members: tuple[Member, ...] = ()


def held(ledger: Ledger) -> set[Number]:
    pods = ledger.grants.placed.values()
    return {m.device.number for pod in pods for grant in pod.values() for m in grant.placement.devices}


def for_grant(machine: Machine, ledger: Ledger, grant: Grant) -> "Devices | None":
    """None if it has none. Raises Refusal if a pool has too few left."""
    request, own = grant.request, grant.placement.devices
    if not (request.sites or request.picks or own):
        return None
    return Devices(machine, request, own, held(ledger) if request.picks else ())


class Devices:
    def __init__(
        self, machine: Machine, request: Request, own: tuple[Member, ...], taken: Collection[Number]
    ) -> None:
        self._machine, self._request, self._own = machine, request, own
        self.sites = (*request.sites, *(member.site for member in own))
        self._draws = request.numa != "none"
        free = {m.device.number: m for p in request.picks for m in p.members if m.device.number not in taken}
        self._members = list(free.values())
        places = {site.node for site in self.sites} | {member.site.node for member in self._members}
        homes = {node: costs.home(machine, node) if self._draws else costs.UNKNOWN_NODE for node in places}
        self._home = {node: 0 if home == costs.UNKNOWN_NODE else 1 << home for node, home in homes.items()}
        self.homes = self._homes(site.node for site in self.sites)  # of the devices that are settled
        index = {number: i for i, number in enumerate(free)}
        self._pools = [
            (pick.number, [index[m.device.number] for m in pick.members if m.device.number in index])
            for pick in request.picks
        ]
        self._check()
        self._pairs: dict[tuple[int, int], int] = {}
        self._to_settled = [
            sum(costs.between(machine, member.site, site, request.links) for site in self.sites)
            for member in self._members
        ]
        self._options = self._cheapest()
        self.pooled = self._homes(member.site.node for member in self._members)
        self.nearby = self.homes | self.pooled

    def best(self, nodes: Mask, *, confined: bool = False) -> Picked | None:
        """`confined` takes only members on these nodes, and gives None if there are too few."""
        ids = cpulist.members(nodes) if self._draws else []
        cost_from = {node: costs.to_nodes(self._machine, node, ids) for node in self._home}.__getitem__
        settled = sum([cost_from(site.node) for site in self.sites])
        found = [
            (cost + sum(map(cost_from, places)), chosen)
            for places, homes, cost, chosen in self._options
            if not (confined and homes & ~nodes)
        ]
        if not found:
            return None
        cost, chosen = min(found)
        return Picked(settled + cost, (*self._own, *(self._members[i] for i in chosen)))

    def _homes(self, nodes: Iterable[int]) -> Mask:
        return cpulist.union(map(self._home.__getitem__, nodes))

    def _check(self) -> None:
        for pick, (number, free) in zip(self._request.picks, self._pools, strict=True):
            asks = f"it asks for {counted(number, 'device')} of pool {pick.pool}"
            if len(pick.members) < number:
                raise Refusal(
                    f"{asks}, but this node has {len(pick.members)}; ask for fewer, load their driver "
                    f"or correct device_pools.{pick.pool}.devices"
                )
            if len(free) < number:
                raise Refusal(
                    f"{asks}, but other containers hold {len(pick.members) - len(free)} of its "
                    f"{len(pick.members)}; ask for fewer or move those pods off this node"
                )

    def _pair(self, a: int, b: int) -> int:
        key = (a, b) if a < b else (b, a)
        if (cost := self._pairs.get(key)) is None:
            one, other = self._members[key[0]].site, self._members[key[1]].site
            cost = self._pairs[key] = costs.between(self._machine, one, other, self._request.links)
        return cost

    def _cheapest(self) -> list[tuple[tuple[int, ...], Mask, int, tuple[int, ...]]]:
        """For each way to spread: the devices' nodes, their homes, the lowest cost and its set."""
        best: dict[tuple[int, ...], tuple[int, tuple[int, ...]]] = {}
        for chosen in self._sets():
            cost = sum([self._to_settled[i] for i in chosen])
            cost += sum([self._pair(a, b) for a, b in combinations(chosen, 2)])
            places = tuple(sorted([self._members[i].site.node for i in chosen]))
            if places not in best or (cost, chosen) < best[places]:
                best[places] = cost, chosen
        if not best:
            pools = " and ".join(pick.pool for pick in self._request.picks)
            raise Refusal(f"pools {pools} share devices, and too few are free for all of them; ask for fewer")
        return [(places, self._homes(places), *found) for places, found in best.items()]

    def _sets(self) -> Iterator[tuple[int, ...]]:
        if prod(comb(len(free), number) for number, free in self._pools) <= _LISTED:
            for parts in product(*(combinations(free, number) for number, free in self._pools)):
                if len(set(chosen := tuple(chain(*parts)))) == len(chosen):
                    yield chosen
            return
        # The pool with the least to spare goes first, in case pools overlap.
        pools = sorted(self._pools, key=lambda pool: len(pool[1]) - pool[0])
        by_node = {self._members[i].site.node: i for i in reversed(pools[0][1])}
        spaced = pools[0][1][:: -(-len(pools[0][1]) // _SEEDS)]
        for seed in sorted({*by_node.values(), *spaced}):
            for local in False, True:
                if grown := self._grow(pools, seed, local):
                    yield grown

    def _grow(self, pools: list[tuple[int, list[int]]], seed: int, local: bool) -> tuple[int, ...]:
        """Adds the cheapest member again and again. `local` uses up the seed's node first."""
        node = self._members[seed].site.node
        away = [local and member.site.node != node for member in self._members]
        added = dict(enumerate(self._to_settled))
        chosen: list[int] = []
        for number, free in pools:
            for _ in range(number):
                if not (left := [(away[i], added[i], i) for i in free if i in added]):
                    return ()
                chosen.append(min(left)[-1] if chosen else seed)
                del added[chosen[-1]]
                for i in added:
                    added[i] += self._pair(i, chosen[-1])
        return tuple(chosen)
