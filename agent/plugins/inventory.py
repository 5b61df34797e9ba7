"""A plugin's devices as pools, which placement treats like those of the configuration. No I/O."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from agent.errors import NoRoom, Refusal, counted
from agent.placement import device_selection, records
from agent.placement.ledger import Ledger
from agent.policy.request import DevicePoolRequest
from agent.policy.values import listed
from agent.topology.costs import Link, Site

_SHOWN = 8


class Item(NamedTuple):
    pool: str
    fault: str
    address: str
    node: int


class Inventory(NamedTuple):
    items: Mapping[str, Item]  # by id
    links: tuple[Link, ...]  # between ids

    @property
    def unhealthy_devices(self) -> tuple[str, ...]:
        found = [f"device {name} is unhealthy: {it.fault}" for name, it in self.items.items() if it.fault]
        more = len(found) - _SHOWN
        if more > 0:
            return (*found[:_SHOWN], f"{more} more of its devices are unhealthy")
        return tuple(found)


class PluginPools:
    """What one container may choose from. Raises Refusal if that is too little.

    Call it after the releases: a device that is still leased is not free, even if its container has gone.
    """

    def __init__(
        self, plugin: str, inventory: Inventory, counts: Mapping[str, int], ledger: Ledger, uid: str
    ) -> None:
        self._plugin, self._inventory, self._counts, self._ledger = plugin, inventory, counts, ledger
        self._held = device_selection.held(ledger)
        self._leased = {
            name for lease in ledger.leases.rows.values() if lease.plugin == plugin for name in lease.devices
        }
        own = {device.key for grant in ledger.grants.placed_in_pod(uid) for device in grant.placement.devices}
        others = self._held - own
        without_other_pods = Counter(
            item.pool
            for name, item in inventory.items.items()
            if not item.fault
            and (name not in self._leased or records.plugin_device_name(plugin, name) in others)
        )
        # Whether it could have all that it asks for without the other pods.
        self._shortage = NoRoom if without_other_pods >= Counter(counts) else Refusal
        self.free = [name for pool, number in counts.items() for name in self._free_in(pool, number)]

    def _is_held(self, name: str) -> bool:
        return records.plugin_device_name(self._plugin, name) in self._held

    def _free_in(self, pool: str, number: int) -> list[str]:
        items = {name: item for name, item in self._inventory.items.items() if item.pool == pool}
        unheld = [name for name in items if not self._is_held(name)]
        unhealthy = [name for name in unheld if items[name].fault]
        free = [name for name in unheld if not items[name].fault and name not in self._leased]
        if len(free) >= number:
            return free
        asks = f"it asks for {counted(number, 'device')} of pool {self._plugin}/{pool}"
        if not items:
            pools = sorted({item.pool for item in self._inventory.items.values()})[:_SHOWN]
            remedy = f"use {listed(pools)}" if pools else f"check plugins.{self._plugin}.config"
            raise Refusal(f"{asks}, but the plugin has no such pool on this node; {remedy}")
        parts = {
            "held by other containers": len(items) - len(unheld),
            f"unhealthy ({items[unhealthy[0]].fault if unhealthy else ''})": len(unhealthy),
            "yet to be released by the plugin": len(unheld) - len(unhealthy) - len(free),
        }
        taken = [f"{n} {'is' if n == 1 else 'are'} {why}" for why, n in parts.items() if n]
        of_which = f", of which {listed(taken, 'and')}" if taken else ""
        raise self._shortage(f"{asks}, but this node has {len(items)}{of_which}; ask for fewer or make room")

    @property
    def links(self) -> tuple[Link, ...]:
        return tuple(
            link._replace(
                between=tuple(records.plugin_device_name(self._plugin, name) for name in link.between)
            )
            for link in self._inventory.links
        )

    def pool_requests(
        self, preferred: Collection[str], locate: Callable[[str], Site | None]
    ) -> list[DevicePoolRequest]:
        """Of devices that differ only in name, a few stand for all, which keeps a large pool quick."""
        free = set(self.free)
        found = []
        claimed_by = {path: key for key, claim in self._ledger.claims.rows.items() for path in claim.devices}
        linked: dict[str, list[int]] = {}
        for index, link in enumerate(self._inventory.links):
            for name in link.between:
                linked.setdefault(name, []).append(index)
        for pool, number in self._counts.items():
            devices = []
            preferred_paths = []
            seen = Counter[object]()
            for name, item in self._inventory.items.items():
                # Those that are held show what a strict policy could expect of an empty machine.
                if item.pool != pool or not (name in free or self._is_held(name)):
                    continue
                site = (locate(item.address) if item.address else None) or Site("", item.node)
                device = records.plugin_device(self._plugin, name, site)
                state = name in free, name in preferred, claimed_by.get(device.device.path)
                kind = site.node, site.path[:-1], tuple(linked.get(name, ())), state
                seen[kind] += 1
                if seen[kind] <= number:
                    devices.append(device)
                    if name in preferred:
                        preferred_paths.append(device.device.path)
            found.append(
                DevicePoolRequest(f"{self._plugin}/{pool}", number, tuple(devices), tuple(preferred_paths))
            )
        return found
