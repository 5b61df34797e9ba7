"""Keeps pinned containers' layouts when CPUs go offline or come online.

An offline CPU that cannot be replaced stays in the grant.
"""

from agent.errors import Refusal
from agent.placement import own_cpus, placing, shortfalls
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import ADOPTED, REPAIRED, Grant
from agent.problem import Problem, Reason, Unmet
from agent.topology import cpulist
from agent.topology.cpulist import Mask


def is_due(pools: Pools, ledger: Ledger) -> bool:
    return bool(ledger.grants.held & ~pools.machine.online or ledger.grants.with_lost_cpus)


def affected(pools: Pools, ledger: Ledger) -> list[Grant]:
    """Those with CPUs that are offline or have been, or with new siblings, oldest first."""
    pinned = sorted(ledger.grants.pinned.values(), key=lambda grant: grant.since)
    return [
        grant
        for grant in pinned
        if grant.cpus & ~pools.machine.online or grant.placement.lost or _may_rejoin(pools, grant)
    ]


def has_split_cores(pools: Pools, ledger: Ledger) -> bool:
    """Apart from `is_due`, since it can only become true when the online CPUs change."""
    return any(_may_rejoin(pools, grant) for grant in ledger.grants.pinned.values())


def run(pools: Pools, ledger: Ledger) -> list[Grant]:
    """Returns the grants that changed."""
    changed = []
    for grant in affected(pools, ledger):
        lost = grant.cpus & ~pools.machine.online
        repaired = _repaired(pools, ledger, grant, lost) if lost or grant.placement.lost else grant
        if _may_rejoin(pools, repaired):
            repaired = _on_whole_cores(pools, ledger, repaired)
        if repaired.placement != grant.placement:
            changed.append(placing.record(ledger, repaired))
        else:
            ledger.grants.put(grant.id, repaired)
    return changed


def problems(pools: Pools, ledger: Ledger) -> list[Problem]:
    """What hotplug has left for the operator to repair."""
    remedy = "bring CPUs online or stop a pinned pod"
    found = [
        Problem(Reason.CPUS_OFFLINE, grant.why.hotplug_problem, remedy, grant.label)
        for grant in ledger.grants.pinned.values()
        if grant.why.hotplug_problem
    ]
    for grant in ledger.grants.pinned.values():
        found += [
            Problem(Reason.LAYOUT_BROKEN, each.message, each.remedy, grant.label)
            for each in _newly_split(pools, grant)
        ]
    if overlap := pools.shared(ledger.taken) & ledger.grants.held:
        message = f"every online CPU is pinned, so shared containers run on {cpulist.render(overlap)} too"
        found.append(Problem(Reason.NO_SHARED_CPUS, message, remedy))
    return found


def _repaired(pools: Pools, ledger: Ledger, grant: Grant, lost: Mask) -> Grant:
    placement = grant.placement._replace(lost=lost)
    if not lost:
        why = grant.why._replace(hotplug_problem="", notes=("its CPUs that were offline are back",))
        return grant._replace(placement=placement, why=why)
    if not lost & ~grant.placement.idle_siblings:
        note = f"{cpulist.named('CPU', lost)} went offline, which it was keeping idle anyway"
        why = grant.why._replace(hotplug_problem="", notes=(note,))
        return grant._replace(placement=placement, why=why)
    try:
        placed = own_cpus.with_housekeeping_first(pools, grant, placing.placed_again(pools, ledger, grant))
    except Refusal as refusal:
        problem = f"{cpulist.named('CPU', lost)} went offline and cannot be replaced: {refusal}"
        why = grant.why._replace(hotplug_problem=problem)
        return grant._replace(placement=placement, why=why)
    note = f"{cpulist.named('CPU', lost)} went offline, so it got {cpulist.render(placed.cpus & ~grant.cpus)}"
    why = placed.why._replace(basis=REPAIRED, notes=(*placed.why.notes, note))
    return placed._replace(why=why)


def _newly_split(pools: Pools, grant: Grant) -> list[Unmet]:
    """What it lacks of whole cores now, and did not when it was placed."""
    return [each for each in shortfalls.of_cores(pools.machine, grant) if each not in grant.unmet]


def _may_rejoin(pools: Pools, grant: Grant) -> bool:
    """CPUs that bayplan has not chosen, or that CRI-O has tuned, are not moved for this."""
    request = grant.request
    stays = grant.why.basis == ADOPTED or request.named_cpus or request.left_to_runtime
    # Where the setting is skipped, no whole cores add up to its request, and a move would gain nothing.
    return not stays and any(each.reason != Reason.SETTING_SKIPPED for each in _newly_split(pools, grant))


def _on_whole_cores(pools: Pools, ledger: Ledger, grant: Grant) -> Grant:
    """Siblings have come online. It takes those of its oldest cores, and gives up its newest cores."""
    machine, order = pools.machine, list[int]()
    usable = grant.cpus | (pools.pinnable(grant.request.pool) & ~ledger.taken & ~pools.fixed)
    for cpu in grant.placement.cpu_order:
        if cpu in order or not machine.online >> cpu & 1:
            continue
        core = machine.core_of[cpu]
        if not core & ~usable and len(order) + core.bit_count() <= grant.request.whole_cpus:
            order += cpulist.members(core)
    placement = grant.placement._replace(cpu_order=tuple(order))
    try:
        placed = placing.placed_again(pools, ledger, grant._replace(placement=placement))
    except Refusal:
        return grant
    if any(shortfalls.of_cores(machine, placed)):
        return grant
    note = f"sibling threads came online, so it moved from {cpulist.named('CPU', grant.cpus)} to whole cores"
    why = placed.why._replace(basis=REPAIRED, notes=(*placed.why.notes, note))
    return placed._replace(why=why)
