"""The setting `locality`: each local container has a unit, and runs on the shared CPUs of that.

A unit is a socket, a NUMA node, an L3 cache, or the nodes of some devices. A container keeps its unit, since
its memory is there. While the requests do not fit, the newest containers run on the whole shared pool.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from agent.errors import counted
from agent.placement import groups
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import Grant
from agent.policy import settings
from agent.problem import Problem, Reason
from agent.topology import costs, cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine

Loads = Mapping[Mask, int]  # the millicpus that are confined to each set of shared CPUs


def _units(machine: Machine, locality: str) -> Sequence[Mask]:
    if locality == settings.SOCKET:
        return machine.sockets
    if locality == settings.CACHE:
        return machine.caches
    return [node.cpus for node in machine.nodes.values() if node.cpus]


def settle(pools: Pools, ledger: Ledger) -> list[str]:
    """Gives new local containers a unit, and widens or narrows any. Returns the ids of those that move."""
    grants = ledger.grants
    if not grants.by_unit:
        return []
    before: dict[str, Mask] = {}

    def put(grant: Grant) -> None:
        before.setdefault(grant.id, groups.unit_of(grants.rows[grant.id]))
        grants.put(grant.id, grant)

    # Each step reads the ledger anew for each container, so it sees what has been put so far.
    for step in _with_returned_cpus, _with_first_unit, _widened, _narrowed:
        for grant in step(pools, ledger):
            put(grant)
    return [key for key, unit in before.items() if groups.unit_of(grants.rows[key]) != unit]


def _with_returned_cpus(pools: Pools, ledger: Ledger) -> Iterator[Grant]:
    """A unit that was chosen while some of its CPUs were offline does not have those."""
    for (locality, unit), members in list(ledger.grants.by_unit.items()):
        units = _units(pools.machine, locality)
        if unit and unit not in units and (now := unit | _overlapping(units, unit)) != unit:
            yield from [grant._replace(unit=now) for grant in members.values()]


def _overlapping(units: Iterable[Mask], cpus: Mask) -> Mask:
    return cpulist.union(unit for unit in units if unit & cpus)


# Choosing a unit


def _with_first_unit(pools: Pools, ledger: Ledger) -> Iterator[Grant]:
    """Only in the pods that this event has touched, since a container without devices may never get one."""
    grants = ledger.grants
    pods = {grant.uid for key in grants.before if (grant := grants.rows.get(key))}
    waiting = [
        grant for uid in pods for grant in grants.in_pod(uid) if grant.request.is_local and not grant.unit
    ]
    for grant in sorted(waiting, key=lambda it: (it.widened, it.request.size.millicpus, it.since, it.label)):
        if unit := _choose(pools, ledger, grant):
            yield grant._replace(unit=unit)


def _choose(pools: Pools, ledger: Ledger, grant: Grant) -> Mask:
    machine, locality, pod = pools.machine, grant.request.locality, ledger.grants.in_pod(grant.uid)
    near_devices = _near_devices(machine, [grant]) or _near_devices(machine, pod)
    if locality == settings.DEVICES:
        return near_devices
    for other in pod:
        if other.unit and other.request.locality == locality:
            return other.unit
    shared, units, loads = pools.shared(ledger.taken), _units(machine, locality), _loads(pools, ledger)
    need = _added_need(ledger, _together(ledger, grant), machine.online)
    if grant.widened:  # it was found on the whole shared pool, and is not to move if it may belong there
        usable = (unit for unit in units if unit & pools.ordinary)
        if full := next((unit for unit in usable if not _fits(unit & shared, need, loads, shared)), 0):
            return full
    near = near_devices or cpulist.union(other.exclusive_cpus for other in pod)
    weights = _by_unit(units, shared, _weights(pools, ledger))

    def rank(unit: Mask) -> tuple[bool, float]:
        return not unit & near, (weights[unit] + groups.weight(grant)) / (unit & shared).bit_count()

    ranked = sorted((unit for unit in units if unit & shared), key=rank)
    return next((unit for unit in ranked if _fits(unit & shared, need, loads, shared)), ranked[0])


def _near_devices(machine: Machine, grants: Iterable[Grant]) -> Mask:
    """The CPUs of the NUMA nodes that these containers' devices are on."""
    homes = {
        costs.home(machine, site.node)
        for grant in grants
        for site in (*grant.request.sites, *(device.site for device in grant.placement.devices))
    }
    return machine.cpus_of(cpulist.of(homes - {costs.UNKNOWN_NODE}))


def _weights(pools: Pools, ledger: Ledger) -> Loads:
    weights = Counter(ledger.grants.unit_weights)
    weights.update(_of_pod_scope(pools, ledger))
    return weights


def _by_unit(units: Sequence[Mask], shared: Mask, weights: Loads) -> dict[Mask, float]:
    """What is confined to other sets of CPUs counts for the part of them that a unit has."""
    found = {unit: float(weights.get(unit, 0)) for unit in units}
    for cpus in weights.keys() - found.keys():
        for unit in units if cpus & shared else ():
            found[unit] += weights[cpus] * (cpus & unit & shared).bit_count() / (cpus & shared).bit_count()
    return found


# Whether the requests fit


def _of_pod_scope(pools: Pools, ledger: Ledger) -> Loads:
    """The plan has seen to these, and they go first."""
    loads: Counter[Mask] = Counter()
    if not ledger.grants.placed:
        return loads
    plan, of_pods = ledger.plan(pools), Counter[str]()
    for key, group in ledger.grants.container_groups.items():
        if group.location.within and group.key not in plan.widened:
            uid, need = ledger.grants.rows[key].uid, group.millicpus
            if group.pod_millicpus:  # each of its containers may seem to request it all
                need = min(need, group.pod_millicpus - of_pods[uid])
            of_pods[uid] += need
            loads[plan.cpusets[group.key]] += need
    return loads


def _loads(pools: Pools, ledger: Ledger) -> Loads:
    shared, loads = pools.shared(ledger.taken), Counter(_of_pod_scope(pools, ledger))
    for unit in ledger.grants.unit_weights:
        loads[unit & shared] += ledger.grants.requested(groups.unit_key(unit))
    loads.pop(shared, None)  # whether all requests fit on the whole pool is not a matter of locality
    return loads


def _counts_on(confined: Mask, cpus: Mask) -> bool:
    """Whether a request counts against `cpus`: it overlaps them, and has not all of them and more.

    If no set of CPUs is too small for those that count against it, the requests fit on every union of sets.
    """
    return bool(confined & cpus) and (confined == cpus or bool(cpus & ~confined))


def _room(cpus: Mask, loads: Loads) -> int:
    return 1000 * cpus.bit_count() - sum(
        load for confined, load in loads.items() if _counts_on(confined, cpus)
    )


def _too_small(loads: Loads) -> list[Mask]:
    """The smallest first. Most sets overlap no other, which matters on a machine with hundreds of caches."""
    once = twice = 0
    for cpus in loads:
        once, twice = once | cpus, twice | once & cpus
    found = (
        cpus for cpus in loads if not cpus or _room(cpus, loads if cpus & twice else {cpus: loads[cpus]}) < 0
    )
    return sorted(found, key=int.bit_count)


def _most_that_fits(cpus: Mask, loads: Loads) -> int:
    """In millicpus, for one more container on these CPUs."""
    return min(_room(each, loads) for each in (cpus, *loads) if _counts_on(cpus, each))


def _fits(cpus: Mask, need: int, loads: Loads, shared: Mask) -> bool:
    return bool(cpus) and (not need or cpus == shared or need <= _most_that_fits(cpus, loads))


def _widened(pools: Pools, ledger: Ledger) -> Iterator[Grant]:
    shared = pools.shared(ledger.taken)
    for grant in [grant for grant in ledger.grants.widened.values() if grant.virtual]:
        yield from (each._replace(widened=True) for each in _together(ledger, grant) if each.unit)
    loads = _loads(pools, ledger)
    for cpus in _too_small(loads):
        for grant in _confined_to(ledger, cpus, shared):
            if cpus and _room(cpus, loads) >= 0:
                break
            if groups.needs_of_pool(grant) or not cpus:
                yield from (each._replace(widened=True) for each in _together(ledger, grant))
                loads = _loads(pools, ledger)


def _confined_to(ledger: Ledger, cpus: Mask, shared: Mask) -> list[Grant]:
    """Those whose requests count against these shared CPUs, the newest first."""
    found = [
        grant
        for (_, unit), members in ledger.grants.by_unit.items()
        if unit and (unit & shared == cpus or _counts_on(unit & shared, cpus))
        for grant in members.values()
        if not grant.widened
    ]
    return sorted(found, key=lambda grant: (grant.since, grant.id), reverse=True)


def _narrowed(pools: Pools, ledger: Ledger) -> Iterator[Grant]:
    """The oldest first."""
    shared, most = pools.shared(ledger.taken), dict[Mask, int]()
    for grant in sorted(ledger.grants.widened.values(), key=lambda grant: (grant.since, grant.id)):
        cpus = grant.unit & shared
        if not cpus or grant.id not in ledger.grants.widened:
            continue
        if cpus not in most:
            most[cpus] = _most_that_fits(cpus, _loads(pools, ledger))
        together = _together(ledger, grant)
        need = _added_need(ledger, together, grant.unit)
        if not need or cpus == shared or need <= most[cpus]:
            yield from (each._replace(widened=False) for each in together)
            most.clear()


def _together(ledger: Ledger, grant: Grant) -> list[Grant]:
    """Those that are widened and narrowed as one. A virtual pod has one cpuset for all its containers."""
    if not grant.virtual:
        return [grant]
    return [each for each in ledger.grants.in_pod(grant.uid) if each.request.is_local]


def _added_need(ledger: Ledger, grants: Sequence[Grant], unit: Mask) -> int:
    """The millicpus that these containers of one pod would add to a unit. A pod's own request counts once."""
    uid, key = grants[0].uid, groups.unit_key(unit)
    if uid not in ledger.grants.pod_level:
        return sum(map(groups.needs_of_pool, grants))
    now, moved = ledger.grants.in_pod(uid), {grant.id for grant in grants}
    after = [each._replace(unit=unit, widened=False) if each.id in moved else each for each in now]
    return groups.needs_of_pod(after, key) - groups.needs_of_pod(now, key)


# Adoption


def adopted(pools: Pools, ledger: Ledger, grant: Grant, cpus: Mask) -> Grant:
    """With the unit that it is found on.

    One on the whole shared pool has started without the agent. If the checkpoint is lost, it may have been
    widened instead.
    """
    if not (grant.request.is_local and cpus):
        return grant
    if grant.request.locality == settings.DEVICES:
        unit = _near_devices(pools.machine, [grant])
        return grant._replace(widened=bool(cpus & ~unit))
    unit = next((unit for unit in _units(pools.machine, grant.request.locality) if not cpus & ~unit), 0)
    return grant._replace(unit=unit, widened=not unit and not ledger.node_state.synchronized)


# In words


def described(machine: Machine, grant: Grant) -> str:
    """Its unit, such as "NUMA node 1"."""
    locality = grant.request.locality
    if locality in (settings.NUMA_NODE, settings.DEVICES):
        return f"NUMA {cpulist.named('node', machine.nodes_of(grant.unit))}"
    return (
        f"the {'socket' if locality == settings.SOCKET else 'L3 cache'} of {cpulist.named('CPU', grant.unit)}"
    )


def reasons(pools: Pools, ledger: Ledger, grant: Grant) -> Iterator[str]:
    """For `explain` of a local container."""
    cpus, locality = cpulist.render(ledger.plan(pools).cpuset(grant)), grant.request.locality
    unit = described(pools.machine, grant)
    if not grant.unit:
        yield f"it runs on all shared CPUs, now {cpus}, since its pod has no device on a known NUMA node"
    elif grant.widened:
        yield f"it runs on all shared CPUs, now {cpus}, until there is room on {unit}"
    else:
        yield f"it runs on the shared CPUs of {unit}, now {cpus}"
        if locality != settings.DEVICES:
            yield "that was chosen for its pod by its devices, its pinned CPUs and the requests on each"
    yield "its memory is not bound, so the kernel uses the nearest node first"


def problems(pools: Pools, ledger: Ledger) -> Iterator[Problem]:
    shared = pools.shared(ledger.taken)
    for grant in ledger.grants.widened.values():
        if grant.request.is_sidecar and ledger.grants.any_pinned_in(grant.sandbox):
            continue  # its pod may well have pinned all CPUs of the unit
        yield Problem(
            Reason.GROUP_WIDENED,
            f"it runs on the whole shared pool, since {described(pools.machine, grant)} cannot meet all "
            f"requests with {counted((grant.unit & shared).bit_count(), 'shared CPU')}",
            "it returns when there is room; move pods off this node, or create its pod again",
            grant.label,
        )
