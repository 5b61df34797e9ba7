"""CPU groups, and the plan that says where each runs. Every container's cpuset comes from that plan.

Each container is a member of one group, and the members of a group run on the same CPUs:

shared, reserved   the containers of that pool
untouched          those whose CPUs are not bayplan's to choose
container:ID       one container that has CPUs or NUMA nodes of its own, or that goes by its pod's resources
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant, PoolCpusets
from agent.policy import tuning
from agent.policy.settings import PINNED, RESERVED, SHARED, UNTOUCHED
from agent.policy.tuning import Tuning
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Size

_NO_SIZE = Size()


class Location(NamedTuple):
    """What placement has chosen for a group."""

    owned: Mask = 0  # the CPUs that no other group may run on
    idle: Mask = 0  # of those, the siblings that it keeps idle
    lost: Mask = 0  # of those, the ones that are offline and could not be replaced
    within: Mask = 0  # the NUMA nodes that it stays on, while they have enough CPUs of its pool
    mems: Mask = 0
    pod_cpus: Mask = 0  # the CPUs that it runs on, and that another group of its pod owns


class CpuGroup(NamedTuple):
    key: str
    pool: str  # where it runs unless it owns an online CPU: shared, reserved or untouched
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


def key_of(grant: Grant) -> str:
    placement = grant.placement
    goes_by_pod = grant.request.pod_level and grant.request.guaranteed
    if placement.cpu_order or placement.nodes or placement.mems or goes_by_pod:
        return own_key(grant.id)
    return pool_of(grant)


def group_of(grant: Grant) -> CpuGroup:
    key = key_of(grant)
    if key in POOL_GROUPS:
        return POOL_GROUPS[key]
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


def needs_of_pod(members: Sequence[Grant], pool: str, taking: int = 0) -> int:
    """The same for a pod with pod-level resources, each of whose containers may seem to request it all.

    `taking` is the number of CPUs that another of its containers is about to hold.
    """
    total = max(
        (grant.request.pod_level.millicpus for grant in members if grant.request.pod_level), default=0
    )
    held = taking + sum((grant.cpus & ~grant.placement.lost).bit_count() for grant in members)
    in_pool = [grant for grant in members if pool_of(grant) == pool]
    seeming = sum(needs_of_pool(grant) for grant in in_pool)
    # The pod CPUs do not provide for one that has opted out. Only a bare one seems to request the total.
    opted_out = (grant.request.size.millicpus for grant in in_pool if grant.request.wants not in PINNED)
    certain = min(sum(millicpus for millicpus in opted_out if millicpus < total), total)
    return min(seeming, max(total - 1000 * held, certain))


def pool_of(grant: Grant) -> str:
    wants = grant.request.wants
    return wants if wants in (RESERVED, UNTOUCHED) else SHARED


class Plan(NamedTuple):
    pools: Pools
    groups: Mapping[str, CpuGroup]
    cpusets: Mapping[str, Mask]  # where each group runs; empty for the untouched
    widened: frozenset[str]  # the groups that run on their whole pool, for want of CPUs on their NUMA nodes
    # On cgroup v2, one write to a QoS slice keeps all containers below it off some CPUs.
    slices: tuple[str, ...]
    off_slices: Mask  # those CPUs
    below_slices: Mapping[str, Mask]  # by pool, what the cgroup of such a container lists
    pool_cpusets: PoolCpusets  # to compare with what was last sent

    def group(self, grant: Grant) -> CpuGroup:
        return self.groups.get(key_of(grant)) or POOL_GROUPS[pool_of(grant)]

    def cpuset(self, grant: Grant) -> Mask:
        """Where a container should be running. Empty if that is not bayplan's to say."""
        return self.cpusets[self.group(grant).key]

    def listed(self, grant: Grant) -> Mask:
        """What a cgroup has to list for that. A slice above it may take the pinned CPUs out."""
        group = self.group(grant)
        if grant.slice in self.slices and group.follows_pool:
            return self.below_slices[group.pool]
        return self.cpusets[group.key]

    def asks_other_host_writes(self, earlier: "Plan") -> bool:
        """A change of the online CPUs needs more than this: the whole host is checked after one."""
        same_reserved = self.pools.reserved == earlier.pools.reserved  # where interrupts are sent
        return self.groups != earlier.groups or self.slices != earlier.slices or not same_reserved


def plan(
    pools: Pools, container_groups: Iterable[CpuGroup], slices: tuple[str, ...], reserved_millicpus: int = 0
) -> Plan:
    """`reserved_millicpus` is what the members of the reserved pool request together."""
    groups = POOL_GROUPS | {group.key: group for group in container_groups}
    owned = cpulist.union(group.location.owned for group in groups.values())
    wide = is_reserved_pool_widened(pools, owned, reserved_millicpus)
    left, whole = _left_of_pools(pools, owned, wide), _left_of_pools(pools, 0, wide)
    widened = _widened(pools, groups.values(), left[SHARED])
    cpusets = {key: _cpuset(pools, group, left, key in widened) for key, group in groups.items()}
    below_slices = {pool: _below_slice(whole[pool], left[pool], owned) for pool in left} if slices else {}
    pool_cpusets = PoolCpusets("/".join(_hex(left)), "/".join([*_hex(below_slices), *slices]))
    return Plan(pools, groups, cpusets, widened, slices, owned, below_slices, pool_cpusets)


def changed_pools(old: PoolCpusets, new: PoolCpusets, *, below_slices: bool) -> list[str]:
    """The pools whose containers list other CPUs now: those below the slices, or those elsewhere."""
    pools = SHARED, RESERVED
    old_below, new_below = old.below_slices.split("/"), new.below_slices.split("/")
    if old_below[len(pools) :] != new_below[len(pools) :]:  # the slices themselves are others
        return list(pools)
    if below_slices:
        before, after = old_below, new_below
    else:
        before, after = old.direct.split("/"), new.direct.split("/")
    return [pool for place, pool in enumerate(pools) if before[place : place + 1] != after[place : place + 1]]


def _hex(cpusets: Mapping[str, Mask]) -> list[str]:
    return [f"{cpus:x}" for cpus in cpusets.values()]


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
    return left[group.pool]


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


def _left_of_pools(pools: Pools, owned: Mask, reserved_is_widened: bool) -> dict[str, Mask]:
    shared, reserved = pools.shared(owned), pools.reserved & ~owned
    return {SHARED: shared, RESERVED: reserved | shared if reserved_is_widened or not reserved else reserved}


def _below_slice(whole: Mask, left: Mask, owned: Mask) -> Mask:
    """The pool as if nothing were pinned, unless pinning has driven it to other CPUs altogether."""
    return whole if whole & ~owned == left else left
