"""Takes in containers that exist without a grant. They are adopted as they stand, never moved."""

from collections.abc import Sequence

from agent.placement import cores, device_selection, lifecycle, records
from agent.placement.ledger import Ledger
from agent.placement.memory import FreeMemory
from agent.placement.pools import Pools
from agent.placement.records import ADOPTED, CREATED, STARTED, Grant, Placement, Why, container_key
from agent.policy import settings
from agent.policy.request import PoolDevice, Request
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Container

Found = tuple[Container, Request]


def is_superseded(ledger: Ledger, container: Container) -> bool:
    """Whether an event about an unknown container is a late one, from before it stopped."""
    place = container_key(container.pod.uid, container.name)
    claim = ledger.claims.rows.get(place)
    return place in ledger.grants.by_container_key or bool(claim and claim.stopped == container.id)


def adopt(pools: Pools, ledger: Ledger, found: Sequence[Found], sharing: set[Mask], now: float) -> None:
    """`sharing` holds the cpusets that containers known to be shared have now."""
    sharing = sharing | {
        c.cpus for c, request in found if not request.whole_cpus or request.pool == settings.SHARED
    }
    cpusets = {container.id: container.cpus for container, _ in found}
    found = [(_with_own_cpus(pools, c, request, sharing), request) for c, request in found]
    # The surest cases go first, so that they win if two containers are on the same CPUs.
    for container, request in sorted(
        found, key=lambda f: (not f[0].running, f[0].throttled, not _is_exact(*f))
    ):
        grant = lifecycle.new_grant(container, request, now)
        grant = grant._replace(
            phase=STARTED if container.running else CREATED,
            had_quota=container.throttled,
            missed_create=not container.running,
        )
        if _looks_pinned(pools, ledger, container, request, sharing):
            grant = _pinned(pools, ledger, grant, container, cpusets[container.id])
        elif request.pinned:
            note = "it started without exclusive CPUs and stays shared; restart it to pin it"
            grant = grant._replace(request=request.demoted(note))
        elif request.pod_scoped and container.cpus and container.mems:
            nodes = pools.machine.nodes_of(container.cpus)
            grant = grant._replace(placement=_memory(pools, ledger, request, container)._replace(nodes=nodes))
        grant = _with_devices(ledger, grant, container)
        lifecycle.record(ledger, _with_allocations(ledger, grant, container))


def _is_exact(container: Container, request: Request) -> bool:
    return container.cpus.bit_count() == request.whole_cpus


def _looks_pinned(
    pools: Pools, ledger: Ledger, found: Container, request: Request, sharing: set[Mask]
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
    if _is_exact(found, request) and not found.throttled:
        return True
    if cpus == pools.shared(held) or not request.pinned:
        return False
    if _is_exact(found, request):
        return cpus not in sharing
    # Of the wrong size and with a quota, it is more likely an old shared pool, unless the pool is elsewhere.
    return not cpus & cpulist.union(sharing) and (any(sharing) or not found.throttled)


def _with_own_cpus(pools: Pools, found: Container, request: Request, sharing: set[Mask]) -> Container:
    """With the CPUs that it would hold, where its settings make those differ from its cpuset."""
    cpus = found.cpus
    if request.plus_shared:
        cpus &= ~cpulist.union(sharing)
    if not request.smt:
        cpus = pools.machine.with_siblings(cpus)
    return found._replace(cpus=cpus) if cpus.bit_count() == request.whole_cpus else found


def _pinned(pools: Pools, ledger: Ledger, grant: Grant, found: Container, cpuset: Mask) -> Grant:
    request = grant.request
    if not request.pinned:  # the configuration has changed since it was pinned
        grant = grant._replace(request=request._replace(wants=settings.EXCLUSIVE))
    placement = _memory(pools, ledger, request, found)._replace(
        cpu_order=cores.in_order(pools.machine, found.cpus), hidden=found.cpus & ~cpuset
    )
    return grant._replace(placement=placement, why=Why(ADOPTED))


def _memory(pools: Pools, ledger: Ledger, request: Request, found: Container) -> Placement:
    machine = pools.machine
    if not (mems := found.mems & machine.memory_nodes):
        return Placement(mems=found.mems)
    if request.memory_policy == "preferred":  # its cpuset has every node, and says nothing
        mems = machine.nodes_of(found.cpus) or mems
    memory = FreeMemory(pools, request._replace(memory_type=()), [ledger.grants.charged])
    bound = memory.bind(mems)
    return bound._replace(mems=found.mems, preferred=bound.preferred & found.mems)


def _with_devices(ledger: Ledger, grant: Grant, found: Container) -> Grant:
    """Its spec shows which members of its pools it was given."""
    if not grant.request.picks:
        return grant
    has = {device[1:] for device in found.devices} - device_selection.held(ledger)
    members: list[PoolDevice] = []
    for pick in grant.request.picks:
        members += [m for m in pick.members if m.device.number in has and m not in members][: pick.number]
    return grant._replace(
        request=grant.request._replace(picks=()), placement=grant.placement._replace(devices=tuple(members))
    )


def _with_allocations(ledger: Ledger, grant: Grant, found: Container) -> Grant:
    """A pod can write the variable itself, so it counts for no more than the pod could have asked for."""
    told = [entry.partition("/") for entry in dict.fromkeys(found.told_plugins)]
    for plugin, counts in grant.request.plugins.items():
        if not (named := [device for name, _, device in told if name == plugin]):
            continue
        held = device_selection.held(ledger)
        free = (
            m for device in named if device and (m := records.plugin_device(plugin, device)).key not in held
        )
        members = tuple(free)[: sum(counts.values())]
        allocation = records.Allocation(plugin, records.devices_of(plugin, members))
        grant = grant._replace(
            placement=grant.placement._replace(devices=grant.placement.devices + members),
            allocations=(*grant.allocations, allocation),
        )
        lease = records.PluginLease(plugin, grant.id, grant.name, grant.namespace, grant.pod, grant.uid)
        ledger.leases.put(lease.key, lease._replace(devices=allocation.devices))
    return grant
