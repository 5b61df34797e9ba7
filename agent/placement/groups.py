"""CPU groups, and the plan that says where each runs. Every container's cpuset comes from that plan.

Each container is a member of one group, and the members of a group run on the same CPUs:

shared, reserved   the containers of that pool
pool:NAME          the members of a named pool
unit:CPUS          the local containers that run on the shared CPUs of one socket, cache or set of nodes
untouched          those whose CPUs are not bayplan's to choose
container:ID       one container that has CPUs or NUMA nodes of its own, or that goes by its pod's resources
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant, NamedPool, PoolCpusets
from agent.policy import tuning
from agent.policy.settings import PINNED, RESERVED, SHARED, UNTOUCHED
from agent.policy.tuning import Tuning
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Size

_NO_SIZE = Size()
_NAMED, _UNIT = "pool:", "unit:"
# What a container without a CPU request counts for where requests are balanced, as in the scheduler.
_UNREQUESTED_MILLICPUS = 100


class Location(NamedTuple):
    """What placement has chosen for a group."""

    owned: Mask = 0  # the CPUs that no other group may run on
    idle: Mask = 0  # of those, the siblings that it keeps idle
    lost: Mask = 0  # of those, the ones that are offline and could not be replaced
    within: Mask = 0  # the NUMA nodes that it stays on, while they have enough CPUs of its pool
    mems: Mask = 0
    pod_cpus: Mask = 0  # the CPUs that it runs on, and that another group of its pod owns
    unit: Mask = 0  # of its pool, it runs only on these CPUs


class CpuGroup(NamedTuple):
    key: str
    pool: str  # where it runs unless it owns an online CPU: shared, reserved, untouched or pool:NAME
    location: Location = Location()
    plus_shared: bool = False  # it runs on the shared pool besides its own CPUs
    millicpus: int = 0  # what it needs of its pool
    since: float = 0  # where not all fit on their NUMA nodes, the oldest stay
    # These do not change its cpuset, but they do change what is written to the host for it.
    tuning: Tuning = tuning.NONE
    size: Size = _NO_SIZE  # under pod-level resources, where it decides on the quotas
    pod_millicpus: int = 0
    started: bool = False
    resizing: bool = False
    moving: bool = False  # its own update has yet to be sent

    @property
    def follows_pool(self) -> bool:
        """Whether its cpuset changes when its pool does."""
        if self.location.owned:
            return self.plus_shared or self.location.lost == self.location.owned
        return self.plus_shared if self.location.pod_cpus else self.pool != UNTOUCHED


POOL_GROUPS = {pool: CpuGroup(pool, pool) for pool in (SHARED, RESERVED, UNTOUCHED)}


def own_key(container_id: str) -> str:
    return f"container:{container_id}"


def named_key(name: str) -> str:
    return _NAMED + name


def unit_key(unit: Mask) -> str:
    return f"{_UNIT}{unit:x}"


def is_own(key: str) -> bool:
    """Whether such a group has only one container."""
    return key.startswith("container:")


def key_of(grant: Grant) -> str:
    placement = grant.placement
    goes_by_pod = grant.request.pod_level and grant.request.guaranteed
    if placement.cpu_order or placement.nodes or placement.mems or goes_by_pod:
        return own_key(grant.id)
    return unit_key(unit) if (unit := unit_of(grant)) else pool_of(grant)


@lru_cache(maxsize=1024)
def _of_several(key: str, pool: str, unit: Mask) -> CpuGroup:
    return CpuGroup(key, pool, Location(unit=unit))


def group_of(grant: Grant) -> CpuGroup:
    key = key_of(grant)
    if key in POOL_GROUPS:
        return POOL_GROUPS[key]
    if not is_own(key):
        return _of_several(key, pool_of(grant), unit_of(grant))
    placement, request = grant.placement, grant.request
    return CpuGroup(
        key,
        pool_of(grant),
        Location(
            grant.cpus,
            placement.idle_siblings,
            placement.lost,
            placement.nodes,
            placement.mems,
            placement.pod_cpus,
            unit_of(grant),
        ),
        plus_shared=request.plus_shared,
        millicpus=needs_of_pool(grant),
        since=grant.since,
        tuning=grant.tuning,
        size=request.size if request.pod_level else _NO_SIZE,
        pod_millicpus=request.pod_level.millicpus if request.pod_level else 0,
        started=grant.phase == STARTED,
        resizing=grant.before_resize is not None,
        moving=grant.needs_update,
    )


def needs_of_pool(grant: Grant) -> int:
    """The millicpus of its request that it has to get from its pool."""
    placement, request = grant.placement, grant.request
    if not placement.is_exclusive:
        if request.pod_level and request.size.cpu_limit:  # its pod's request is there for it, up to its limit
            return request.size.cpu_limit
        return 0 if grant.standalone else request.size.millicpus  # outside Kubernetes that is only a limit
    return request.size.millicpus % 1000 if request.plus_shared else 0


def weight(grant: Grant) -> int:
    """In millicpus, for the balance between units."""
    return needs_of_pool(grant) or _UNREQUESTED_MILLICPUS


def needs_of_pod(members: Sequence[Grant], pool: str, taking: int = 0) -> int:
    """The same for a pod with pod-level resources, each of whose containers may seem to request it all.

    `taking` is the number of CPUs that another of its containers is about to hold.
    """
    total = max(
        (grant.request.pod_level.millicpus for grant in members if grant.request.pod_level), default=0
    )
    held = taking + sum((grant.cpus & ~grant.placement.lost).bit_count() for grant in members)
    in_pool = [grant for grant in members if pool in requests_on(grant)]
    seeming = sum(needs_of_pool(grant) for grant in in_pool)
    # The pod CPUs do not provide for one that has opted out. Only a bare one seems to request the total.
    opted_out = (grant.request.size.millicpus for grant in in_pool if grant.request.wants not in PINNED)
    certain = min(sum(millicpus for millicpus in opted_out if millicpus < total), total)
    return min(seeming, max(total - 1000 * held, certain))


def pool_of(grant: Grant) -> str:
    request = grant.request
    if request.cpu_pool and request.named_pool:
        return named_key(request.cpu_pool)
    return request.wants if request.wants in (RESERVED, UNTOUCHED) else SHARED


def unit_of(grant: Grant) -> Mask:
    """Empty unless it is kept on its unit now."""
    return grant.unit if grant.unit and not grant.widened and grant.request.is_local else 0


def requests_on(grant: Grant) -> tuple[str, ...]:
    """The keys of the pool and the unit that have to meet its request."""
    return (SHARED, unit_key(unit)) if (unit := unit_of(grant)) else (pool_of(grant),)


class TunedPool(NamedTuple):
    """A named pool that has host settings, and members."""

    name: str
    cpus: Mask
    tuning: Tuning


class Plan(NamedTuple):
    """It lists no group for a unit, since the shared pool and the unit say where that runs."""

    pools: Pools
    groups: Mapping[str, CpuGroup]
    cpusets: Mapping[str, Mask]  # where each group runs; empty for the untouched
    widened: frozenset[str]  # the groups that run on their whole pool, for want of CPUs on their NUMA nodes
    # On cgroup v2, one write to a QoS slice keeps all containers below it off some CPUs.
    slices: tuple[str, ...]
    off_slices: Mask  # those CPUs
    below_slices: Mapping[str, Mask]  # by pool, what the cgroup of such a container lists
    pool_cpusets: PoolCpusets  # to compare with what was last sent
    named: Mapping[str, Mask]  # by name, the CPUs that each named pool has to itself

    def group(self, grant: Grant) -> CpuGroup:
        if found := self.groups.get(key_of(grant)):
            return found
        pool, unit = pool_of(grant), unit_of(grant)
        return _of_several(unit_key(unit) if unit else pool, pool, unit)

    def cpuset(self, grant: Grant) -> Mask:
        """Where a container should be running. Empty if that is not bayplan's to say."""
        return self._cpuset(self.group(grant))

    def _cpuset(self, group: CpuGroup) -> Mask:
        return self.cpusets[group.key] if group.key in self.cpusets else _of_pool(self.cpusets, group)

    def listed(self, grant: Grant) -> Mask:
        """What a cgroup has to list for that. A slice above it may take the pinned CPUs out."""
        group = self.group(grant)
        if grant.slice in self.slices and group.follows_pool:
            return _of_pool(self.below_slices, group)
        return self._cpuset(group)

    def tuned_pools(self) -> list[TunedPool]:
        found = (
            TunedPool(name, cpus, self.groups[named_key(name)].tuning) for name, cpus in self.named.items()
        )
        return [pool for pool in found if pool.tuning != tuning.NONE]

    def asks_other_host_writes(self, earlier: "Plan") -> bool:
        """A change of the online CPUs needs more than this: the whole host is checked after one."""
        same_reserved = self.pools.reserved == earlier.pools.reserved  # where interrupts are sent
        same_groups = self.groups == earlier.groups and self.named == earlier.named
        return not (same_groups and same_reserved and self.slices == earlier.slices)


def plan(
    pools: Pools,
    container_groups: Iterable[CpuGroup],
    slices: tuple[str, ...],
    reserved_millicpus: int = 0,
    named_pools: Mapping[str, NamedPool] = {},
) -> Plan:
    """`reserved_millicpus` is what the members of the reserved pool request together."""
    groups = POOL_GROUPS | {group.key: group for group in container_groups}
    owned = cpulist.union(group.location.owned for group in groups.values())
    named = {
        name: cpulist.of(row.cpu_order) & pools.ordinary & ~owned for name, row in sorted(named_pools.items())
    }
    pooled = cpulist.union(named.values())
    wide = is_reserved_pool_widened(pools, owned, reserved_millicpus)
    left, whole = _left_of_pools(pools, owned | pooled, wide), _left_of_pools(pools, pooled, wide)
    below_slices = {pool: _below_slice(whole[pool], left[pool], owned) for pool in left} if slices else {}
    for name, cpus in named.items():
        key, row = named_key(name), named_pools[name]
        groups[key] = CpuGroup(key, key, tuning=row.tuning)
        for by_pool in filter(None, (left, below_slices)):
            by_pool[key] = cpus | by_pool[SHARED] if row.widened or not cpus else cpus
    widened = _widened(pools, groups.values(), left[SHARED])
    cpusets = {key: _cpuset(pools, group, left, key in widened) for key, group in groups.items()}
    pool_cpusets = PoolCpusets(_as_text(left), _as_text(below_slices, slices))
    return Plan(pools, groups, cpusets, widened, slices, owned, below_slices, pool_cpusets, named)


def _as_text(cpusets: Mapping[str, Mask], slices: tuple[str, ...] = ()) -> str:
    """SHARED/RESERVED/SLICES, and ;KEY=CPUS for each named pool. It is stored, so the form has to stay."""
    first, named = [], ""
    for key, cpus in cpusets.items():
        if key in POOL_GROUPS:
            first.append(f"{cpus:x}")
        else:
            named += f";{key}={cpus:x}"
    return "/".join((*first, *slices)) + named


@lru_cache(maxsize=8)  # one event compares the same few several times
def _from_text(text: str) -> tuple[Mapping[str, str], Sequence[str]]:
    """The cpuset of each pool, and the parts of the slices' names."""
    head, *named = text.split(";")
    first = head.split("/")
    cpusets = dict(zip((SHARED, RESERVED), first, strict=False))
    cpusets.update(each.partition("=")[::2] for each in named)
    return cpusets, first[2:]


def changed_pools(old: PoolCpusets, new: PoolCpusets, *, below_slices: bool) -> set[str]:
    """The pools whose containers list other CPUs now: those below the slices, or those elsewhere."""
    if old == new:
        return set()
    (before, old_slices), (after, new_slices) = _from_text(old.below_slices), _from_text(new.below_slices)
    if not below_slices:
        before, after = _from_text(old.direct)[0], _from_text(new.direct)[0]
    pools = {SHARED, RESERVED, *before, *after}
    return pools if old_slices != new_slices else {it for it in pools if before.get(it) != after.get(it)}


def _of_pool(by_pool: Mapping[str, Mask], group: CpuGroup) -> Mask:
    """The members of a named pool that has been removed run on the shared pool."""
    cpus = by_pool.get(group.pool) or by_pool[SHARED]
    return cpus & group.location.unit or cpus


def running(pools: Pools, owned: Mask, idle: Mask) -> Mask:
    """Of a container's own CPUs, those that it runs on. The idle ones serve if no other is online."""
    online = owned & pools.machine.online
    return (online & ~idle) or online


def _cpuset(pools: Pools, group: CpuGroup, left: Mapping[str, Mask], widened: bool) -> Mask:
    if group.pool == UNTOUCHED:
        return 0
    location = group.location
    if own := running(pools, location.owned | location.pod_cpus, location.idle):
        return own | left[SHARED] if group.plus_shared else own
    if location.within and not widened:
        return left[group.pool] & pools.machine.cpus_of(location.within)
    return _of_pool(left, group)


def _widened(pools: Pools, groups: Iterable[CpuGroup], shared: Mask) -> frozenset[str]:
    """Too few CPUs would cost a group more than distant ones do.

    Each group that stays is given its request out of the shared CPUs of its nodes. So the requests fit on
    every set of nodes, however the groups' sets overlap.
    """
    confined = [group for group in groups if group.location.within]
    if not confined:
        return frozenset()
    room = {node.id: (node.cpus & shared).bit_count() * 1000 for node in pools.machine.nodes.values()}
    widened = set()
    for group in sorted(confined, key=lambda it: (it.location.within.bit_count(), it.since, it.key)):
        nodes = [node for node in cpulist.members(group.location.within) if node in room]
        has_cpus = shared & pools.machine.cpus_of(group.location.within)
        needed = group.millicpus
        if not has_cpus or needed > sum(room[node] for node in nodes):
            widened.add(group.key)
            continue
        for node in nodes:
            taken = min(needed, room[node])
            room[node] -= taken
            needed -= taken
    return frozenset(widened)


def is_reserved_pool_widened(pools: Pools, owned: Mask, millicpus: int) -> bool:
    return millicpus > (pools.reserved & ~owned).bit_count() * 1000


def _left_of_pools(pools: Pools, taken: Mask, reserved_is_widened: bool) -> dict[str, Mask]:
    shared, reserved = pools.shared(taken), pools.reserved & ~taken
    return {SHARED: shared, RESERVED: reserved | shared if reserved_is_widened or not reserved else reserved}


def _below_slice(whole: Mask, left: Mask, owned: Mask) -> Mask:
    """The pool as if nothing were pinned, unless pinning has driven it to other CPUs altogether."""
    return whole if whole & ~owned == left else left
