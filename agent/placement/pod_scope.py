"""Pod scope: a set of NUMA nodes is chosen for the pod's totals, and each container is placed within it.

NRI shows one container at a time, so a later one may bring devices or needs that the set did not allow for.
The set then moves, if it holds only plain shared containers. If not, it grows, unless the policy is strict.
Container scope, `alone`, is also what a container gets when no set can be found for its pod.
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
    """Puts the pod's NUMA set in the ledger, and the containers that move with it, but not the grant."""
    has_hints = any(site.hint for site in grant.request.sites)
    grant = (_place_with_hints if has_hints else _place)(pools, ledger, grant, total)
    pod_set = ledger.claims.rows.get(container_key(grant.uid, ""))
    if pod_set and grant.request.unlisted_pages and grant.placement.mems:
        placement = grant.placement._replace(mems=grant.placement.mems | pod_set.mems)
        return grant._replace(placement=placement)
    return grant


def _place_with_hints(pools: Pools, ledger: Ledger, grant: Grant, total: Size) -> Grant:
    """A hint makes the pod look for a new set. If that fails, the container may still fit in the old one."""
    request = grant.request
    with contextlib.suppress(Refusal), ledger.attempt():
        return _place(pools, ledger, grant, total)
    without = request._replace(sites=tuple(site for site in request.sites if not site.hint))
    return _place(pools, ledger, grant._replace(request=without), total)._replace(request=request)


def _place(pools: Pools, ledger: Ledger, grant: Grant, total: Size) -> Grant:
    request = grant.request
    key = container_key(grant.uid, "")
    strict = request.numa in settings.STRICT
    pod_set = ledger.claims.rows.get(key)
    placed = [g for g in ledger.grants.placed_in_pod(grant.uid) if g.placement.cpu_order or g.placement.nodes]
    scope = Scope(total, claims=restart_claims.seen_by(ledger, grant.uid))
    # A native sidecar always comes first, and must not decide where its pod's devices have to be.
    movable = all(other.id != grant.id and _is_movable(other) for other in placed)
    brings_devices = (request.sites or request.picks) and grant.container_key not in ledger.claims.rows
    if pod_set and movable and not brings_devices:
        with contextlib.suppress(Refusal):
            return _inside(pools, ledger, grant, scope, pod_set)
    if not pod_set or movable:
        try:
            pod_set = _choose_set(pools, ledger, grant, scope)
        except Refusal:
            if not (pod_set and placed):
                # A debugging container, or a sidecar beside running containers, is not to be held up.
                if strict and (request.pinned or (not placed and request.size.millicpus)):
                    raise
                return alone(pools, ledger, grant, total)
        ledger.claims.put(key, pod_set)
        for other in placed if movable else ():
            if other.placement.nodes != pod_set.nodes:
                moved = _inside(pools, ledger, other, scope, pod_set)
                ledger.grants.put(other.id, moved)
    try:
        return _inside(pools, ledger, grant, scope, pod_set)
    except Refusal:
        if strict or not request.pinned:
            raise
    grant = allocate.place(pools, ledger, grant, scope._replace(pod_set=pod_set, overflow=True))
    nodes = pod_set.nodes | pools.machine.nodes_of(grant.cpus)
    ledger.claims.put(key, pod_set._replace(nodes=nodes, mems=pod_set.mems | grant.placement.bound))
    if nodes == pod_set.nodes:
        return grant
    note = f"it did not fit on its pod's NUMA nodes ({cpulist.render(pod_set.nodes)}), so they were widened"
    why = grant.why._replace(notes=(*grant.why.notes, note))
    return grant._replace(why=why)


def _is_movable(grant: Grant) -> bool:
    """Whether it can be moved as freely as the shared pool moves it."""
    request, placement = grant.request, grant.placement
    pages = request.unlisted_pages or request.size.memory.keys() - {RAM}
    # Under a strict policy, a set that a mere hint holds in place could refuse a later container.
    has_devices = any(not (site.hint and request.numa in settings.STRICT) for site in request.sites)
    return not (placement.holds_any or has_devices or pages)


def alone(pools: Pools, ledger: Ledger, grant: Grant, total: Size) -> Grant:
    """Container scope."""
    if grant.request.pinned:
        return allocate.place(pools, ledger, grant, Scope(total))
    devices = device_selection.for_grant(pools.machine, ledger, grant)
    picked = devices.best(0) if devices else None
    if picked and picked.devices:
        return grant._replace(placement=Placement(devices=picked.devices), why=Why(device_cost=picked.cost))
    return grant._replace(placement=NOWHERE, why=Why())


def _inside(pools: Pools, ledger: Ledger, grant: Grant, scope: Scope, pod_set: RestartClaim) -> Grant:
    request = grant.request
    if request.pinned:
        return allocate.place(pools, ledger, grant, Scope(scope.total, pod_set, claims=scope.claims))
    nodes = pod_set.nodes & cpulist.of(pools.machine.nodes)
    if not nodes:  # they have been unplugged
        return alone(pools, ledger, grant, scope.total)
    strict = request.numa in settings.STRICT
    earlier = ledger.grants.rows.get(grant.id)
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
    memory = FreeMemory(pools, request, [ledger.grants.charged], [grant.placement.charges], pod_set.mems)
    memory.check_types()
    had = earlier.request.size.memory if earlier else {}
    grows = any(need > had.get(kind, 0) for kind, need in memory.needs.items())
    if strict and grows and not memory.fits(nodes, pod_set.mems.bit_count()):
        raise Refusal(
            f"it asks for more memory than is left on {where}; request less or relax numa={request.numa}"
        )
    placement = memory.bind(nodes, grant.placement)._replace(nodes=nodes, devices=picked.devices)
    return grant._replace(placement=placement, why=Why(CHOSEN, device_cost=picked.cost))


def _choose_set(pools: Pools, ledger: Ledger, grant: Grant, scope: Scope) -> RestartClaim:
    """For all of a pod's containers, so that a small first one cannot tie the rest to a full node."""
    request, own, total = grant.request, grant.request.size, scope.total
    # In rising order, so the larger of a kind's two sizes stays.
    sizes = dict(sorted([*own.memory.items(), *total.memory.items()]))
    wants = request.wants if request.wants in settings.PINNED else settings.EXCLUSIVE
    align = "none" if request.align == "cache" else request.align  # that is for each container alone
    scope = Scope(total, whole_pod=True, claims=scope.claims)

    def set_for(count: int) -> tuple[RestartClaim, Mask]:
        """Also gives those of its CPUs that are claimed for other pods."""
        whole = request._replace(
            size=Size(count * 1000, sizes), wants=wants, align=align, container_scoped=(), pod_level=None
        )
        choice, memory, why = Allocator(pools, ledger, grant._replace(request=whole), scope).choose()
        charged = memory.bind(choice.nodes)
        order = tuple(cpulist.members(choice.cpus))
        owner = grant.uid, "", grant.sandbox, grant.pod_cgroup
        claim = RestartClaim(
            *owner, order, grant.since, nodes=choice.nodes, mems=charged.bound, charges=charged.charges
        )
        return claim, choice.cpus & why.claimed_by_others

    count, fraction = divmod(max(total.millicpus, own.millicpus, 1000), 1000)
    if request.numa not in settings.STRICT:
        # The total may be mostly shared containers', so it is no ground for a refusal.
        ours = cpulist.union(map(ledger.grants.cpus, ledger.grants.placed.get(grant.uid, ())))
        pinnable = pools.pinnable(wants) | (pools.ordinary if request.or_exclusive else 0)
        count = min(count, (pinnable & (ours | ~ledger.taken)).bit_count()) or 1
    try:
        pod_set, _ = set_for(count)
    except Refusal:
        if wants != settings.ISOLATED or not 0 < request.whole_cpus < count:
            raise
        pod_set, _ = set_for(request.whole_cpus)  # the rest of the total need not be isolated
    if fraction and wants == settings.EXCLUSIVE:
        # One more leaves its shared containers a CPU on these nodes, but is not worth another node.
        with contextlib.suppress(Refusal):
            wider, claimed_by_others = set_for(count + 1)
            if wider.nodes.bit_count() <= pod_set.nodes.bit_count() and not claimed_by_others:
                return wider
    return pod_set
