"""The content of the NodeResourceTopology object."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xxhash import xxh64_hexdigest, xxh64_intdigest

from agent.cluster.pods import PENDING, RUNNING, ApiPod
from agent.gen.rpc.bayplan.cluster.v1 import CpuPool, Inventory, Zone
from agent.policy import quantities
from agent.policy.cluster import DEDICATED
from agent.topology import cpulist
from agent.topology.cpulist import Mask

_ASSUMED_ZONES = 8  # by the scheduler, unless it is told of more


def fingerprint(pods: Iterable[tuple[str, str]]) -> str:
    """Of namespaces and names. When the scheduler's own list gives the same, it trusts the object again."""
    hashes = sorted(
        xxh64_intdigest(name.encode(), xxh64_intdigest(namespace.encode())) for namespace, name in pods
    )
    return "pfp0v001" + xxh64_hexdigest(struct.pack(f"<{len(hashes)}Q", *hashes))


def content(inventory: Inventory, pods: Sequence[ApiPod], informer_mode: str) -> dict[str, Any]:
    """`pods` must be older than `inventory`, or the fingerprint could include a pod that is not counted."""
    if informer_mode == DEDICATED:
        listed = [pod for pod in pods if pod.phase != PENDING]
    else:
        listed = [pod for pod in pods if pod.phase == RUNNING]
    attributes = {
        "topologyManagerPolicy": inventory.numa,
        "topologyManagerScope": inventory.numa_scope,
        "nodeTopologyPodsFingerprint": fingerprint((pod.namespace, pod.name) for pod in listed),
        "nodeTopologyPodsFingerprintMethod": "all",
    }
    if (count := max(zone.id for zone in inventory.zones) + 1) > _ASSUMED_ZONES:
        attributes["topologyManagerMaxNUMANodes"] = str(count)
    pinnable = cpulist.parse(inventory.pinnable)
    free = pinnable & ~cpulist.parse(inventory.held) & ~_needed_by_pools(inventory)
    max_available = max(free.bit_count() - inventory.kept_shared, 0)
    free &= ~_claimed(inventory, pods)
    zones = [_zone(zone, pinnable, free, max_available) for zone in inventory.zones]
    return {"attributes": _listed(attributes), "zones": [*zones, *map(_pool_zone, inventory.cpu_pools)]}


def _listed(attributes: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in attributes.items()]


def _needed_by_pools(inventory: Inventory) -> Mask:
    return cpulist.union(cpulist.parse(it.cpus) & ~cpulist.parse(it.surplus) for it in inventory.cpu_pools)


def _claimed(inventory: Inventory, pods: Sequence[ApiPod]) -> Mask:
    """The CPUs that are kept for containers that will restart."""
    container_keys = {(pod.uid, name) for pod in pods if pod.alive for name in pod.restarting}
    return cpulist.union(
        cpulist.parse(it.cpus) for it in inventory.claims if (it.uid, it.container) in container_keys
    )


def _zone(zone: Zone, pinnable: Mask, free: Mask, max_available: int) -> dict[str, Any]:
    cpus = cpulist.parse(zone.cpus)
    available = min((cpus & free).bit_count(), max_available)
    rows = [("cpu", cpus.bit_count(), (cpus & pinnable).bit_count(), available)]
    rows += [
        (it.kind, it.capacity, it.allocatable, max(it.allocatable - it.charged, 0)) for it in zone.memory
    ]
    keys = "name", "capacity", "allocatable", "available"
    return {
        "name": f"node-{zone.id}",
        "type": "Node",
        "costs": [{"name": f"node-{other}", "value": cost} for other, cost in sorted(zone.distances.items())],
        "resources": [dict(zip(keys, map(str, row), strict=True)) for row in rows],
    }


def _pool_zone(pool: CpuPool) -> dict[str, Any]:
    """The scheduler reads only zones of type Node. This one has no resources, so no CPU is counted twice."""
    attributes = {
        "cpus": pool.cpus,
        "requested": quantities.show(pool.requested_millicpus),
        "min": str(pool.min),
    }
    if pool.max:
        attributes["max"] = str(pool.max)
    return {"name": f"pool-{pool.name}", "type": "CpuPool", "attributes": _listed(attributes)}
