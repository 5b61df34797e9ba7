"""The devices that a request can choose among, and the costs that do not depend on which of them are free.

Containers ask for the same few pools again and again, so the tables are kept. They are filled as they are
read, since a pool may have hundreds of members.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from itertools import combinations, starmap
from typing import NamedTuple

from agent.policy.request import Member, Pick
from agent.topology import costs, cpulist
from agent.topology.costs import Link, Site
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine


class Option(NamedTuple):
    """A set of members."""

    cost: int  # among themselves and to the settled devices
    chosen: tuple[int, ...]
    places: tuple[int, ...]  # their nodes, sorted


class Stock:
    """A member is known by its index, which is the same in every pool that lists it."""

    def __init__(
        self, machine: Machine, picks: tuple[Pick, ...], settled: tuple[Site, ...], links: tuple[Link, ...]
    ) -> None:
        self._machine, self._settled, self._links = machine, settled, links
        by_key = {member.key: member for pick in picks for member in pick.members}
        index = {key: i for i, key in enumerate(by_key)}
        self.keys, self.members = list(by_key), list(by_key.values())
        self.pools = [[index[member.key] for member in pick.members] for pick in picks]
        self.nodes = [member.site.node for member in self.members]
        self.places = frozenset([*self.nodes, *(site.node for site in settled)])
        homes = {node: costs.home(machine, node) for node in self.places}
        self.home = {node: 0 if home == costs.UNKNOWN_NODE else 1 << home for node, home in homes.items()}
        self.to_settled, self.between = cache(self._to_settled), cache(self._between)
        self.option, self.named = lru_cache(1024)(self._option), lru_cache(1024)(self._named)
        self.towards = lru_cache(1024)(self._towards)

    def _named(self, chosen: tuple[int, ...]) -> tuple[Member, ...]:
        return tuple(self.members[i] for i in chosen)

    def _towards(self, nodes: Mask) -> Callable[[int], int]:
        """From a device's node to the nearest of these."""
        ids = cpulist.members(nodes)
        return {place: costs.to_nodes(self._machine, place, ids) for place in self.places}.__getitem__

    def _to_settled(self, i: int) -> int:
        ours = self.members[i].site
        return sum(costs.between(self._machine, ours, site, self._links) for site in self._settled)

    def _between(self, a: int, b: int) -> int:
        one, other = self.members[min(a, b)].site, self.members[max(a, b)].site
        return costs.between(self._machine, one, other, self._links)

    def _option(self, chosen: tuple[int, ...]) -> Option:
        cost = sum(map(self.to_settled, chosen)) + sum(starmap(self.between, combinations(chosen, 2)))
        return Option(cost, chosen, tuple(sorted([self.nodes[i] for i in chosen])))


of = lru_cache(maxsize=8)(Stock)
