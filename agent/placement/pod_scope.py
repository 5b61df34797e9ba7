"""Pod scope: a room of nodes is chosen for the pod's totals, and each container is placed in it.

NRI shows one container at a time, so a later one may bring devices or needs that the room did not allow for.
The room then moves, if it holds nothing but plain shared containers. If not, it grows, unless the policy is
strict. Container scope, `alone`, is also what a container gets when its pod can have no room.
"""

import contextlib

from agent.errors import Refusal
from agent.placement import allocate, device_selection, restart_claims
from agent.placement.allocate import Allocator, Scope
from agent.placement.ledger import Ledger
from agent.placement.memory import FreeMemory
from agent.placement.pools import Pools
from agent.placement.records import CHOSEN, NOWHERE, Grant, Placement, RestartClaim, Why, container_key
from agent.policy import settings
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import RAM
from agent.workload import Size


def place(pools: Pools, ledger: Ledger, grant: Grant, total: Size) -> Grant:
    """Enters the pod's room in the ledger, and the containers that move with it, but not the grant."""
    grant = _place(pools, ledger, grant, total)
    room, placement = ledger.claims.rows.get(container_key(grant.uid, "")), grant.placement
    if room and grant.request.unlisted_pages and placement.mems:
        return grant._replace(placement=placement._replace(mems=placement.mems | room.mems))
    return grant


def _place(pools: Pools, ledger: Ledger, grant: Grant, total: Size) -> Grant:
    request, key = grant.request, container_key(grant.uid, "")
    strict = request.numa in settings.STRICT
    room = ledger.claims.rows.get(key)
    members = [g for g in ledger.grants.of_pod(grant.uid) if g.placement.cpu_order or g.placement.nodes]
    scope = Scope(total, waiting=restart_claims.seen_by(ledger, grant.uid))
    # A native sidecar always comes first, and must not decide where its pod's devices have to be.
    movable = all(member.id != grant.id and _is_light(member) for member in members)
    brings_devices = (request.sites or request.picks) and grant.container_key not in ledger.claims.rows
    if room and movable and not brings_devices:
        with contextlib.suppress(Refusal):
            return _inside(pools, ledger, grant, scope, room)
    if not room or movable:
        try:
            room = _plan(pools, ledger, grant, scope)
        except Refusal:
            if not (room and members):
                # A debugging container, or a sidecar beside running containers, is not to be held up.
                if strict and (request.pinned or (not members and request.size.millicpus)):
                    raise
                return alone(pools, ledger, grant, total)
        ledger.claims.put(key, room)
        for member in members if movable else ():
            if member.placement.nodes != room.nodes:
                moved = _inside(pools, ledger, member, scope, room)
                ledger.grants.put(member.id, moved)
    try:
        return _inside(pools, ledger, grant, scope, room)
    except Refusal:
        if strict or not request.pinned:
            raise
    grant = allocate.place(pools, ledger, grant, scope._replace(room=room, overflow=True))
    nodes = room.nodes | pools.machine.nodes_of(grant.cpus)
    ledger.claims.put(key, room._replace(nodes=nodes, mems=room.mems | grant.placement.bound))
    if nodes == room.nodes:
        return grant
    note = f"it did not fit on its pod's NUMA nodes ({cpulist.render(room.nodes)}), so they were widened"
    return grant._replace(why=grant.why._replace(notes=(*grant.why.notes, note)))


def _is_light(grant: Grant) -> bool:
    """Whether it can be moved as freely as the shared pool moves it."""
    request, placement = grant.request, grant.placement
    pages = request.unlisted_pages or request.size.memory.keys() - {RAM}
    return not (placement.holds_any or request.sites or pages)


def alone(pools: Pools, ledger: Ledger, grant: Grant, total: Size) -> Grant:
    """Container scope."""
    if grant.request.pinned:
        return allocate.place(pools, ledger, grant, Scope(total))
    devices = device_selection.for_grant(pools.machine, ledger, grant)
    if devices and (picked := devices.best(0)) and picked.members:
        return grant._replace(placement=Placement(devices=picked.members), why=Why(device_cost=picked.cost))
    return grant._replace(placement=NOWHERE, why=Why())


def _inside(pools: Pools, ledger: Ledger, grant: Grant, scope: Scope, room: RestartClaim) -> Grant:
    request = grant.request
    if request.pinned:
        return allocate.place(pools, ledger, grant, Scope(scope.total, room, waiting=scope.waiting))
    nodes = room.nodes & cpulist.of(pools.machine.nodes)
    if not nodes:  # they have been unplugged
        return alone(pools, ledger, grant, scope.total)
    strict, earlier = request.numa in settings.STRICT, ledger.grants.rows.get(grant.id)
    where = f"its pod's NUMA {cpulist.named('node', nodes)}"
    picked: device_selection.Picked | None = device_selection.Picked()
    if devices := device_selection.for_grant(pools.machine, ledger, grant):
        if strict and not earlier and (away := devices.homes & ~nodes):
            raise Refusal(
                f"it has devices on {cpulist.named('node', away)}, away from {where}; list it before the "
                f"pod's pinned containers or relax numa={request.numa}"
            )
        picked = devices.best(nodes, confined=strict)
    if picked is None:
        raise Refusal(
            f"it asks for devices on its pod's NUMA nodes ({cpulist.render(nodes)}), but too few "
            f"are free there; ask for fewer, make room or relax numa={request.numa}"
        )
    memory = FreeMemory(pools, request, [ledger.grants.charged], [grant.placement.charges], room.mems)
    memory.check_types()
    had = earlier.request.size.memory if earlier else {}
    grows = any(need > had.get(kind, 0) for kind, need in memory.needs.items())
    if strict and grows and not memory.fits(nodes, room.mems.bit_count()):
        raise Refusal(
            f"it asks for more memory than is left on {where}; request less or relax numa={request.numa}"
        )
    placement = memory.bind(nodes, grant.placement)._replace(nodes=nodes, devices=picked.members)
    return grant._replace(placement=placement, why=Why(CHOSEN, device_cost=picked.cost))


def _plan(pools: Pools, ledger: Ledger, grant: Grant, scope: Scope) -> RestartClaim:
    """Room for all of a pod's containers, so that a small first one cannot trap the rest on a full node."""
    request, own, total = grant.request, grant.request.size, scope.total
    # In rising order, so the larger of a kind's two sizes stays.
    sizes = dict(sorted([*own.memory.items(), *total.memory.items()]))
    wants = request.wants if request.wants in settings.PINNED else settings.EXCLUSIVE
    align = "none" if request.align == "cache" else request.align  # that is for each container alone
    scope = Scope(total, whole_pod=True, waiting=scope.waiting)

    def room_for(count: int) -> tuple[RestartClaim, Mask]:
        """Also gives those of its CPUs that wait for other pods."""
        whole = request._replace(
            size=Size(count * 1000, sizes), wants=wants, align=align, container_scoped=()
        )
        choice, memory, why = Allocator(pools, ledger, grant._replace(request=whole), scope).choose()
        charged, order = memory.bind(choice.nodes), tuple(cpulist.members(choice.cpus))
        owner = grant.uid, "", grant.sandbox, grant.pod_cgroup
        claim = RestartClaim(
            *owner, order, grant.since, nodes=choice.nodes, mems=charged.bound, charges=charged.charges
        )
        return claim, choice.cpus & why.waiting

    count, fraction = divmod(max(total.millicpus, own.millicpus, 1000), 1000)
    if request.numa not in settings.STRICT:
        # The total may be mostly shared containers', so it is no ground for a refusal.
        ours = cpulist.union(map(ledger.grants.cpus, ledger.grants.placed.get(grant.uid, ())))
        pinnable = pools.pinnable(wants) | (pools.ordinary if request.or_exclusive else 0)
        count = min(count, (pinnable & (ours | ~ledger.grants.held)).bit_count()) or 1
    try:
        room, _ = room_for(count)
    except Refusal:
        if wants != settings.ISOLATED or not 0 < request.whole_cpus < count:
            raise
        room, _ = room_for(request.whole_cpus)  # the rest of the total need not be isolated
    if fraction and wants == settings.EXCLUSIVE:
        # One more leaves its shared containers a CPU on these nodes, but is not worth another node.
        with contextlib.suppress(Refusal):
            wider, theirs = room_for(count + 1)
            if wider.nodes.bit_count() <= room.nodes.bit_count() and not theirs:
                return wider
    return room
