"""The plugin API's calls in the agent's types. A reply is checked for its form here, not for permission."""

import re
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from agent.errors import quoted
from agent.gen.rpc.bayplan.plugin import v1
from agent.placement.pools import Pools
from agent.placement.records import Grant, PluginLease
from agent.plugins.client import PluginClient
from agent.plugins.errors import Failed, shortened
from agent.plugins.inventory import Inventory, Item
from agent.plugins.validate import Changes
from agent.policy import plugins, rlimits
from agent.policy.plugins import Mount, Plugin
from agent.policy.request import Request
from agent.topology import cpulist
from agent.topology.costs import UNKNOWN_NODE, Link
from agent.topology.cpulist import Mask, render
from agent.workload import Container

VERSIONS = [1]
_MOST_DEVICES, _MOST_LINKS = 1024, 256
# For all the releases of one check. A device that stays busy must leave time for the others.
_BUSY_SECONDS = 0.1
_ID = "[A-Za-z0-9_.:-]{1,63}"
_ADDRESS = r"([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])?"

Kind = TypeVar("Kind")


class Admission(NamedTuple):
    refusal: str
    devices: tuple[str, ...]
    nodes: Mask


class CheckResult(NamedTuple):
    inventory: Inventory
    release_error: str  # why a release has failed, if one has


def new_client(
    path: str, name: str, rules: Plugin, pools: Pools, root: str, held: Iterable[PluginLease]
) -> PluginClient:
    machine = pools.machine
    described = v1.Machine(
        online_cpus=render(machine.online),
        isolated_cpus=render(machine.isolated),
        nodes=[v1.Node(n.id, render(n.cpus), {**n.memory}, {**n.distances}) for n in machine.nodes.values()],
        sockets=list(map(render, machine.sockets)),
        caches=list(map(render, machine.caches)),
        cores=list(map(render, machine.cores)),
    )
    allocations = list(map(_as_allocation, held))
    setup = v1.Setup(VERSIONS, name, rules.config, described, render(pools.reserved), allocations, root)
    return PluginClient(path, rules, setup)


def check(
    client: PluginClient, pending_releases: Iterable[PluginLease], released: list[PluginLease]
) -> CheckResult:
    """Adds to `released` as it goes, so that those count even if the plugin fails later."""
    release_error = ""
    retry_until = time.monotonic() + _BUSY_SECONDS
    for lease in pending_releases:
        try:
            _release(client, lease, retry_until)
            released.append(lease)
        except Failed as failure:
            release_error = str(failure)
    listing = v1.ListDevicesRequest()
    return CheckResult(
        client.call("ListDevices", lambda stub: stub.list_devices(listing), _inventory), release_error
    )


def admit(
    client: PluginClient, container: Container, request: Request, counts: Mapping[str, int], free: list[str]
) -> Admission:
    candidate = v1.Candidate(_container(container, request), {**counts}, free)
    return client.call("Admit", lambda stub: stub.admit(candidate), _admission)


def allocate(client: PluginClient, container: Container, grant: Grant, devices: tuple[str, ...]) -> Changes:
    allocation = v1.Allocation(
        _container(container, grant.request), list(devices), render(grant.cpus), render(grant.placement.mems)
    )
    return client.call("Allocate", lambda stub: stub.allocate(allocation), _changes)


def _release(client: PluginClient, lease: PluginLease, retry_until: float) -> None:
    client.call("Release", lambda stub: stub.release(_as_allocation(lease)), lambda _: None, retry_until)


def _as_allocation(lease: PluginLease) -> v1.Allocation:
    return v1.Allocation(
        v1.Container(lease.id, lease.name, lease.namespace, lease.pod, lease.uid), [*lease.devices]
    )


def _container(container: Container, request: Request) -> v1.Container:
    pod = container.pod
    names = container.id, container.name, pod.namespace, pod.name, pod.uid
    return v1.Container(*names, {**pod.labels}, {**pod.annotations}, request.size.millicpus, request.pinned)


def _of_type(kind: type[Kind], value: object) -> Kind:
    """The decoder goes by the type on the wire, and not by the field's."""
    if not isinstance(value, kind):
        raise ValueError(f"{quoted(value)} is no {kind.__name__}")
    return value


def _matching(pattern: str, what: str, value: object) -> str:
    if not re.fullmatch(pattern, text := _of_type(str, value)):
        raise ValueError(f"{quoted(value)} is no {what}")
    return text


def _inventory(reply: v1.Inventory | None) -> Inventory:
    reply = reply or v1.Inventory()
    if len(reply.devices) > _MOST_DEVICES or len(reply.links) > _MOST_LINKS:
        raise ValueError(f"more than {_MOST_DEVICES} devices or {_MOST_LINKS} links")
    items = {}
    for device in reply.devices:
        if (name := _matching(_ID, "device id", device.id)) in items:
            raise ValueError(f"device {name} is listed twice")
        items[name] = Item(
            _matching(plugins.NAME, "name for a pool", device.pool),
            _reason(device.fault),
            _matching(_ADDRESS, "PCI address", device.pci_address),
            UNKNOWN_NODE if device.numa_node is None else _of_type(int, device.numa_node),
        )
    links = (
        Link(tuple(_of_type(str, each) for each in link.devices), _of_type(int, link.cost))
        for link in reply.links
    )
    return Inventory(items, tuple(links))


def _reason(text: object) -> str:
    return shortened(_of_type(str, text)) or ("it gives no reason" if text else "")


def _admission(reply: v1.Admission | None) -> Admission:
    reply = reply or v1.Admission()
    devices = tuple(_of_type(str, each) for each in reply.preferred_devices)
    return Admission(_reason(reply.refusal), devices, cpulist.parse(_of_type(str, reply.preferred_nodes)))


def _changes(reply: v1.Changes | None) -> Changes:
    reply = reply or v1.Changes()
    return Changes(
        _reason(reply.refusal),
        tuple(_of_type(str, path) for path in reply.device_nodes),
        {_of_type(str, name): _of_type(str, value) for name, value in reply.variables.items()},
        tuple(
            Mount(
                _of_type(str, each.source),
                _of_type(str, each.destination or each.source),
                _of_type(bool, each.writable),
            )
            for each in reply.mounts
        ),
        rlimits.collect(
            [(_of_type(str, kind), _of_type(str, limit)) for kind, limit in reply.rlimits.items()]
        ),
    )
