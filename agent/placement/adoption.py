"""Adopts containers that exist without a grant. They keep their CPUs and are never moved."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agent.placement import (
    cores,
    device_selection,
    held_cpus,
    lifecycle,
    local_containers,
    named_pools,
    placing,
    pod_level,
    records,
    shortfalls,
)
from agent.placement.held_cpus import Found
from agent.placement.ledger import Ledger
from agent.placement.memory import FreeMemory
from agent.placement.pools import Pools
from agent.placement.records import (
    ADOPTED,
    CREATED,
    STARTED,
    Grant,
    Placement,
    RestartClaim,
    Why,
    container_key,
)
from agent.policy import settings
from agent.policy.request import PoolDevice, Request
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Container

_STARTED_SHARED = "it started without exclusive CPUs and stays shared"


class LastPools(NamedTuple):
    """As an earlier agent left them, if that is known."""

    shared: Mask = 0
    named: Mapping[str, tuple[int, ...]] = {}  # the CPUs of each, oldest first


UNKNOWN_POOLS = LastPools()


def is_superseded(ledger: Ledger, container: Container) -> bool:
    """Whether an event about an unknown container is a late one, from before it stopped."""
    key = container_key(container.pod.uid, container.name)
    claim = ledger.claims.rows.get(key)
    return key in ledger.grants.by_container_key or bool(claim and claim.stopped == container.id)


def is_bound(pools: Pools, found: Container) -> bool:
    """Whether its cpuset keeps it off some of the host's memory."""
    return bool(found.mems and pools.machine.host_memory_nodes & ~found.mems)


def adopt(
    pools: Pools,
    ledger: Ledger,
    found: Sequence[Found],
    shared_cpusets: set[Mask],
    now: float,
    last: LastPools = UNKNOWN_POOLS,
) -> None:
    """`shared_cpusets` holds the cpusets that containers known to be shared have now."""
    of_known = {*shared_cpusets, last.shared} - {0}
    never_pinned = (
        c for c, it in found if not it.guaranteed or (it.cpu_pool and it.wants == settings.SHARED)
    )
    pool = cpulist.union([*shared_cpusets, *(container.cpus for container in never_pinned)])
    if last.named:
        pool |= last.shared | cpulist.of(cpu for order in last.named.values() for cpu in order)
    on_pod_cpus = held_cpus.on_pod_cpus(pools, found, pool)
    found = _at_pod_level(ledger, _pinned_earlier(found, pool, on_pod_cpus), on_pod_cpus)
    shared_cpusets = shared_cpusets | {
        c.cpus for c, request in found if not request.whole_cpus or request.pool == settings.SHARED
    }
    cpusets = {container.id: container.cpus for container, _ in found}
    held = held_cpus.of(pools, found, {*shared_cpusets, last.shared}, ledger.grants.held)
    found = [(c._replace(cpus=held.get(c.id, c.cpus)), request) for c, request in found]
    has_quotas = any(container.throttled and not container.pod.standalone for container, _ in found)
    followers = []
    for container, request in sorted(found, key=_surest_first):
        grant = lifecycle.new_grant(container, request, now)
        grant = grant._replace(
            phase=STARTED if container.running else CREATED,
            had_quota=container.throttled,
            missed_create=not container.running,
        )
        shares = _may_share_few_cpus(pools, container, request, last, pool, has_quotas=has_quotas)
        shares |= request.pod_scoped and not ledger.node_state.synchronized and _was_shared(container, last)
        if not shares and _looks_pinned(pools, ledger, container, request, shared_cpusets):
            grant = _as_pinned(pools, ledger, grant, container, cpusets[container.id])
            _record(pools, ledger, grant, container, last)
        elif request.shares_pod_cpus:  # its place depends on its pod's holder, which may come after it
            followers.append((grant, container))
        else:
            _record(pools, ledger, _as_shared(pools, ledger, grant, container, last), container, last)
    for grant, container in followers:
        if not _follows_holder(ledger, container, pool):
            grant = _as_shared(pools, ledger, grant, container, last)
        _record(pools, ledger, grant, container, last)
    if pools.named:
        placed = {c.id: cpusets[c.id] | c.cpus for c, request in found if request.wants != settings.UNTOUCHED}
        named_pools.adopt(pools, ledger, placed, of_known, last.named)


def _record(pools: Pools, ledger: Ledger, grant: Grant, found: Container, last: LastPools) -> None:
    _restore_pod_set(pools, ledger, grant)
    grant = _with_devices(ledger, shortfalls.recorded(pools, grant), found)
    grant = _with_allocations(ledger, grant, found)
    # One that has yet to leave CPUs of its own is on no unit, and gets its pod's.
    if found.cpus & last.shared or not last.shared:
        grant = local_containers.adopted(pools, ledger, grant, found.cpus)
    placing.record(ledger, grant)


def _pinned_earlier(found: Sequence[Found], pool: Mask, on_pod_cpus: set[str]) -> Sequence[Found]:
    """Under an earlier cpu.pin. A virtual container, or one on pod CPUs, has a quota even so."""
    result = []
    for container, request in found:
        has_no_say = request.guaranteed and request.wants == settings.SHARED and "cpus" not in request.origins
        is_apart = pool and container.cpus and not container.cpus & pool
        is_known = container.pod.virtual or container.id in on_pod_cpus
        if has_no_say and is_apart and (is_known or _may_be_on_pod_cpus(container, found)):
            request = request._replace(wants=settings.EXCLUSIVE)
        result.append((container, request))
    return result


def _may_be_on_pod_cpus(container: Container, found: Sequence[Found]) -> bool:
    pod = container.pod
    sizes = [each.size for each, _ in found if each.pod.uid == pod.uid]
    return pod_level.is_shown_by(sizes, pod.total.millicpus, guaranteed=True)


def _at_pod_level(ledger: Ledger, found: Sequence[Found], on_pod_cpus: set[str]) -> list[Found]:
    """Where a pod has pod-level resources, its containers are to be looked for on the pod CPUs."""
    by_pod: dict[str, list[Found]] = {}
    for each in found:
        by_pod.setdefault(each[0].pod.uid, []).append(each)
    result = []
    for uid, members in by_pod.items():
        pod, requests = members[0][0].pod, [request for _, request in members]
        sizes = [request.size for request in (*requests, *(g.request for g in ledger.grants.in_pod(uid)))]
        shown = pod_level.is_shown_by(sizes, pod.total.millicpus, guaranteed=pod.guaranteed)
        if shown or uid in ledger.grants.pod_level or any(each.id in on_pod_cpus for each, _ in members):
            pod_level.note_total(ledger, uid, pod.total)
            requests = _with_pod_cpus(members, ledger.grants.in_pod(uid), on_pod_cpus)
        result += [(container, request) for (container, _), request in zip(members, requests, strict=True)]
    return result


def _with_pod_cpus(members: Sequence[Found], known: Sequence[Grant], on_pod_cpus: set[str]) -> list[Request]:
    """The pod CPUs are never counted as fewer than they are found, since the quotas go by that count."""
    requests, in_use = [], 0
    for container, asked in members:
        request = pod_level.with_total(asked, container.pod.total)
        if container.id in on_pod_cpus and request.wants in settings.PINNED:
            in_use = container.cpus.bit_count()
            request = pod_level.with_count(request, in_use)
        requests.append(request)
    count = max(pod_level.count([*requests, *(grant.request for grant in known)]), in_use)
    return [pod_level.sharing(it, count) if pod_level.can_share(it) else it for it in requests]


def _surest_first(found: Found) -> tuple[bool, bool, bool, bool, int, str]:
    """A sort key. If two containers are on the same CPUs, the one that looks more like pinned gets them.

    Memory is charged first to those with the fewest nodes. The order in which they were listed has no say.
    """
    container, request = found
    # On pod CPUs a quota says nothing, and the one whose memory is bound has to be the holder.
    throttled = container.throttled and not request.shares_pod_cpus
    doubts = not container.running, throttled, not _has_requested_count(container, request)
    return *doubts, not container.mems, container.mems.bit_count(), container.id


def _has_requested_count(container: Container, request: Request) -> bool:
    return container.cpus.bit_count() == request.whole_cpus


def _was_shared(found: Container, last: LastPools) -> bool:
    """Under pod scope, the shared CPUs of its NUMA nodes may be just as many as it requests."""
    return found.throttled and found.cpus & last.shared == found.cpus != 0


def _may_share_few_cpus(
    pools: Pools, found: Container, request: Request, last: LastPools, in_use: Mask, *, has_quotas: bool
) -> bool:
    """A named pool, a unit, or what named pools leave shared, can look like CPUs of its own.

    `in_use` are the CPUs of containers that are known not to be pinned. `has_quotas` says that the kubelet
    sets them, so that a container without one has been pinned.
    """
    if is_bound(pools, found) or (has_quotas and not found.throttled):
        return False
    if pools.named and found.cpus == last.shared:
        return True
    if not request.cpu_pool and request.locality == settings.MACHINE:
        return False
    if last.shared:
        return bool(found.cpus & (last.shared | cpulist.of(last.named.get(request.cpu_pool, ()))))
    return bool(found.cpus & in_use) or not (request.pinned and _has_requested_count(found, request))


def _looks_pinned(
    pools: Pools, ledger: Ledger, found: Container, request: Request, shared_cpusets: set[Mask]
) -> bool:
    """A cpuset of the right size may be a shared pool that happens to be as large."""
    cpus, held = found.cpus, ledger.grants.held
    if (
        not cpus
        or not request.whole_cpus
        or cpus & held
        or request.pool in (settings.RESERVED, settings.UNTOUCHED)
    ):
        return False
    if pools.shared(held | cpus) & cpus:
        return False
    if _has_requested_count(found, request) and not found.throttled:
        return True
    if cpus == pools.shared(held) or not request.pinned:
        return False
    if _has_requested_count(found, request):
        return cpus not in shared_cpusets
    # Of the wrong size and with a quota, it is more likely an old shared pool, unless the pool is elsewhere.
    return not cpus & cpulist.union(shared_cpusets) and (any(shared_cpusets) or not found.throttled)


def _follows_holder(ledger: Ledger, found: Container, pool: Mask) -> bool:
    """One that has been kept off the pod CPUs, on a pool, stays there."""
    holder = pod_level.holder(ledger.grants.in_pod(found.pod.uid))
    return holder is not None and bool(found.cpus & holder.cpus or not found.cpus & pool)


def _is_kept_on_nodes(pools: Pools, found: Container, last: LastPools) -> bool:
    """Its memory may have been widened since, or never have been bound."""
    of_its_nodes = pools.machine.cpus_of(pools.machine.nodes_of(found.cpus))
    return is_bound(pools, found) or bool(found.cpus & last.shared and last.shared & ~of_its_nodes)


def _with_pod_nodes(pools: Pools, ledger: Ledger, grant: Grant, found: Container) -> Grant:
    """For a shared one under pod scope. It runs on the whole pool while its nodes have too few CPUs."""
    machine = pools.machine
    nodes = machine.nodes_of(found.cpus)
    if found.mems:
        nodes = nodes & found.mems or machine.nodes_of(machine.cpus_of(found.mems)) or nodes
    placement = _memory_placement(pools, ledger, grant.request, found)._replace(nodes=nodes)
    return grant._replace(placement=placement)


def _restore_pod_set(pools: Pools, ledger: Ledger, grant: Grant) -> None:
    """Without it, the pod's next container could be placed on other nodes."""
    nodes = grant.placement.nodes | pools.machine.nodes_of(grant.cpus)
    if not (grant.request.pod_scoped and nodes):
        return
    key = container_key(grant.uid, "")
    empty = RestartClaim(grant.uid, "", grant.sandbox, grant.pod_cgroup, (), grant.since)
    pod_set = ledger.claims.rows.get(key, empty)
    ledger.claims.put(
        key, pod_set._replace(nodes=pod_set.nodes | nodes, mems=pod_set.mems | grant.placement.bound)
    )


def _as_shared(pools: Pools, ledger: Ledger, grant: Grant, found: Container, last: LastPools) -> Grant:
    request = grant.request
    if request.shares_pod_cpus or request.pinned:
        if request.shares_pod_cpus:
            grant = pod_level.outside(grant, _STARTED_SHARED)
        # Otherwise it would follow the holder onto the pod CPUs.
        if not request.shares_pod_cpus or pod_level.holder(ledger.grants.in_pod(grant.uid)):
            grant = grant._replace(request=grant.request.demoted(_STARTED_SHARED))
        has_pod_nodes = _is_kept_on_nodes(pools, found, last)
    else:
        has_pod_nodes = bool(found.mems) or not request.bind_memory
    if grant.request.pod_scoped and found.cpus and has_pod_nodes:
        return _with_pod_nodes(pools, ledger, grant, found)
    return grant


def _as_pinned(pools: Pools, ledger: Ledger, grant: Grant, found: Container, cpuset: Mask) -> Grant:
    request = grant.request
    if not request.pinned:  # the configuration has changed since it was pinned
        exclusive = request._replace(wants=settings.EXCLUSIVE)
        grant = grant._replace(request=exclusive)
    order = cores.in_order(pools.machine, found.cpus, over_nodes=request.numa_spread != "none")
    placement = _memory_placement(pools, ledger, request, found)._replace(
        cpu_order=order, idle_siblings=found.cpus & ~cpuset
    )
    return grant._replace(placement=placement, why=Why(ADOPTED))


def _memory_placement(pools: Pools, ledger: Ledger, request: Request, found: Container) -> Placement:
    machine = pools.machine
    if not request.bind_memory and found.mems == machine.memory_nodes:  # as an update says "not bound"
        return Placement()
    if not (mems := found.mems & machine.memory_nodes):
        return Placement(mems=found.mems)
    if request.memory_policy == "preferred":  # its cpuset has every node, and says nothing
        mems = machine.nodes_of(found.cpus) or mems
    memory = FreeMemory(pools, request._replace(memory_type=()), [ledger.grants.charged])
    bound = memory.bind(mems)
    return bound._replace(mems=found.mems, preferred=bound.preferred & found.mems)


def _with_devices(ledger: Ledger, grant: Grant, found: Container) -> Grant:
    """Its spec shows which devices of its pools it was given."""
    if not grant.request.picks:
        return grant
    present = {device[1:] for device in found.devices} - device_selection.held(ledger)
    devices: list[PoolDevice] = []
    for wanted in grant.request.picks:
        matching = [each for each in wanted.members if each.device.number in present and each not in devices]
        devices += matching[: wanted.number]
    request = grant.request._replace(picks=())
    placement = grant.placement._replace(devices=tuple(devices))
    return grant._replace(request=request, placement=placement)


def _with_allocations(ledger: Ledger, grant: Grant, found: Container) -> Grant:
    """A pod can write the variable itself, so it counts for no more than the pod could have asked for."""
    entries = [entry.partition("/") for entry in dict.fromkeys(found.listed_plugins)]
    for plugin, counts in grant.request.plugins.items():
        if not (named := [device for name, _, device in entries if name == plugin]):
            continue
        held = device_selection.held(ledger)
        listed = [records.plugin_device(plugin, device) for device in named if device]
        free = tuple(device for device in listed if device.key not in held)
        devices = free[: sum(counts.values())]
        allocation = records.Allocation(plugin, records.devices_of(plugin, devices))
        placement = grant.placement._replace(devices=grant.placement.devices + devices)
        grant = grant._replace(placement=placement, allocations=(*grant.allocations, allocation))
        lease = records.PluginLease(plugin, grant.id, grant.name, grant.namespace, grant.pod, grant.uid)
        ledger.leases.put(lease.key, lease._replace(devices=allocation.devices))
    return grant
