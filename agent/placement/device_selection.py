"""Selects a container's devices from its pools, and says what they cost from a set of NUMA nodes.

The total is each device's cost to the nodes, plus the cost between each picked device and every other one.
The second part is the same for any nodes, so it is minimised once for each way to spread over nodes.
A "fixed" device is one that the container has whatever is selected: one that it names, or holds already.
Under `prefer: far-devices`, the highest cost among the picked devices comes before the lowest total.
"""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

from agent.errors import Refusal, counted
from agent.placement import device_sets
from agent.placement.ledger import Ledger
from agent.placement.records import Grant
from agent.policy import settings
from agent.policy.request import PoolDevice, Request
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine


class Picked(NamedTuple):
    """The devices that a container gets from pools, and the total cost of all its devices."""

    cost: int = 0
    devices: tuple[PoolDevice, ...] = ()
    fixed_cost: int = 0  # the part of the cost that is from its fixed devices to the nodes
    closeness: int = 0  # see `device_sets.Option`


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
        far = request.prefer == settings.FAR_DEVICES
        self._costs = device_sets.cost_table(machine, request.picks, self.sites, request.links, far)
        keys = self._costs.keys
        self._pools = tuple(
            (wanted.number, tuple(i for i in pool if keys[i] not in taken))
            for wanted, pool in zip(request.picks, self._costs.pools, strict=True)
        )
        self._check_counts()
        self._fixed_on = [site.node for site in self.sites]
        self._free_on = {self._costs.nodes[i] for _, free in self._pools for i in free}
        self._options = device_sets.best_options(self._costs, self._pools)
        if not self._options:
            pools = " and ".join(wanted.pool for wanted in request.picks)
            raise Refusal(f"pools {pools} share devices, and too few are free for all of them; ask for fewer")
        self._wanted = len(self._options[0].chosen)
        self._option_homes = [self._homes(node for node, _ in each.places) for each in self._options]
        self.steps = len(self._free_on) + len(self._options) // 2  # about what a call of `best` takes

    @property
    def homes(self) -> Mask:
        """The NUMA nodes of its fixed devices, to which a strict policy holds it. Hints do not count."""
        return self._homes(site.node for site in self.sites if not site.hint)

    @cached_property
    def fixed(self) -> Mask:
        """The NUMA nodes of all its fixed devices, hints included."""
        return self._homes(self._fixed_on)

    @property
    def pooled(self) -> Mask:
        """The NUMA nodes of the free devices in its pools."""
        return self._homes(self._free_on)

    @property
    def nearby(self) -> Mask:
        return self.fixed | self.pooled

    @cached_property
    def narrowest_homes(self) -> list[Mask]:
        """The NUMA nodes of a few of the sets that it could take, those with the fewest first."""
        return sorted(dict.fromkeys(filter(None, self._option_homes)), key=int.bit_count)[:4]

    def fewest_nodes_besides(self, nodes: Mask) -> int:
        """How many further NUMA nodes it takes to reach all of a set's devices."""
        return min((homes & ~nodes).bit_count() for homes in self._option_homes)

    def best(self, nodes: Mask, *, confined: bool = False) -> Picked | None:
        """`confined` takes only devices on these nodes, and gives None if there are too few."""
        cost_from = self._costs.towards(nodes if self._numa_matters else 0)
        least = self._wanted * min(map(cost_from, self._free_on)) if self._wanted else 0
        found: tuple[int, int, tuple[int, ...]] | None = None
        for (closeness, cost, chosen, places), homes in zip(self._options, self._option_homes, strict=True):
            if found and (closeness, cost + least, chosen) > found:
                break  # the rest cost no less among themselves, and cannot be nearer than the nearest
            if confined and homes & ~nodes:
                continue
            option = closeness, cost + sum([cost_from(node) * number for node, number in places]), chosen
            if not found or option < found:
                found = option
        if not found:
            return None
        closeness, cost, chosen = found
        fixed_cost = sum(map(cost_from, self._fixed_on))
        return Picked(cost + fixed_cost, self._own + self._costs.devices_at(chosen), fixed_cost, closeness)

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
