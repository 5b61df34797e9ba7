"""CPU groups, and the plan that says where each runs. Every container's cpuset comes from that plan.

Each container is a member of one group, and the members of a group run on the same CPUs:

shared, reserved   the containers of that pool
untouched          those whose CPUs are not bayplan's to choose
container:ID       one container that has CPUs or NUMA nodes of its own
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant, PoolCpusets
from agent.policy import tuning
from agent.policy.settings import RESERVED, SHARED, UNTOUCHED
from agent.policy.tuning import Tuning
from agent.topology import cpulist
from agent.topology.cpulist import Mask


class Location(NamedTuple):
    """What placement has chosen for a group."""

    owned: Mask = 0  # the CPUs that no other group may run on
    idle: Mask = 0  # of those, the siblings that it keeps idle
    lost: Mask = 0  # of those, the ones that are offline and could not be replaced
    within: Mask = 0  # the NUMA nodes that it stays on, while they have enough CPUs of its pool
    mems: Mask = 0


class CpuGroup(NamedTuple):
    key: str
    pool: str  # where it runs unless it owns an online CPU: shared, reserved or untouched
    location: Location = Location()
    plus_shared: bool = False  # it runs on the shared pool besides its own CPUs
    millicpus: int = 0  # what it needs of its pool
    # These do not change its cpuset, but they do change what is written to the host for it.
    tuning: Tuning = tuning.NONE
    started: bool = False
    resizing: bool = False
    moving: bool = False  # its own update has yet to be sent

    @property
    def follows_pool(self) -> bool:
        """Whether its cpuset changes when its pool does."""
        if self.location.owned:
            return self.plus_shared or self.location.lost == self.location.owned
        return self.pool != UNTOUCHED


POOL_GROUPS = {pool: CpuGroup(pool, pool) for pool in (SHARED, RESERVED, UNTOUCHED)}


def own_key(container_id: str) -> str:
    return f"container:{container_id}"


def key_of(grant: Grant) -> str:
    placement = grant.placement
    if placement.cpu_order or placement.nodes or placement.mems:
        return own_key(grant.id)
    return _pool_of(grant)


def group_of(grant: Grant) -> CpuGroup:
    key = key_of(grant)
    if key in POOL_GROUPS:
        return POOL_GROUPS[key]
    placement, request = grant.placement, grant.request
    return CpuGroup(
        key,
        _pool_of(grant),
        Location(grant.cpus, placement.idle_siblings, placement.lost, placement.nodes, placement.mems),
        plus_shared=request.plus_shared,
        millicpus=request.size.millicpus,
        tuning=request.tuned,
        started=grant.phase == STARTED,
        resizing=grant.before_resize is not None,
        moving=grant.needs_update,
    )


def _pool_of(grant: Grant) -> str:
    wants = grant.request.wants
    return wants if wants in (RESERVED, UNTOUCHED) else SHARED


class Plan(NamedTuple):
    pools: Pools
    groups: Mapping[str, CpuGroup]
    cpusets: Mapping[str, Mask]  # where each group runs; empty for the untouched
    # On cgroup v2, one write to a QoS slice keeps all containers below it off some CPUs.
    slices: tuple[str, ...]
    off_slices: Mask  # those CPUs
    below_slices: Mapping[str, Mask]  # by pool, what the cgroup of such a container lists
    pool_cpusets: PoolCpusets  # to compare with what was last sent

    def group(self, grant: Grant) -> CpuGroup:
        return self.groups.get(key_of(grant)) or POOL_GROUPS[_pool_of(grant)]

    def cpuset(self, grant: Grant) -> Mask:
        """Where a container should be running. Empty if that is not bayplan's to say."""
        return self.cpusets[self.group(grant).key]

    def asks_other_host_writes(self, earlier: "Plan") -> bool:
        """A change of the machine alone does not count: the drift check that follows hotplug sees to it."""
        return self.groups != earlier.groups or self.slices != earlier.slices


def plan(pools: Pools, container_groups: Iterable[CpuGroup], slices: tuple[str, ...]) -> Plan:
    groups = POOL_GROUPS | {group.key: group for group in container_groups}
    owned = cpulist.union(group.location.owned for group in groups.values())
    left = {pool: _left_of(pools, pool, owned) for pool in (SHARED, RESERVED)}
    cpusets = {key: _cpuset(pools, group, left) for key, group in groups.items()}
    below_slices = {pool: _below_slice(pools, pool, owned) for pool in left} if slices else {}
    pool_cpusets = PoolCpusets("/".join(_hex(left)), "/".join([*_hex(below_slices), *slices]))
    return Plan(pools, groups, cpusets, slices, owned, below_slices, pool_cpusets)


def _hex(cpusets: Mapping[str, Mask]) -> list[str]:
    return [f"{cpus:x}" for cpus in cpusets.values()]


def running(pools: Pools, owned: Mask, idle: Mask) -> Mask:
    """Of a container's own CPUs, those that it runs on. The idle ones serve if no other is online."""
    online = owned & pools.machine.online
    return (online & ~idle) or online


def _cpuset(pools: Pools, group: CpuGroup, left: Mapping[str, Mask]) -> Mask:
    if group.pool == UNTOUCHED:
        return 0
    location = group.location
    if own := running(pools, location.owned, location.idle):
        return own | left[SHARED] if group.plus_shared else own
    whole_pool = left[group.pool]
    near = whole_pool & pools.machine.cpus_of(location.within)
    # Too few CPUs would cost it more than distant ones do.
    enough = near.bit_count() * 1000 >= max(group.millicpus, 1)
    return near if enough else whole_pool


def _left_of(pools: Pools, pool: str, owned: Mask) -> Mask:
    free_reserved = pools.reserved & ~owned
    return free_reserved if pool == RESERVED and free_reserved else pools.shared(owned)


def _below_slice(pools: Pools, pool: str, owned: Mask) -> Mask:
    """The pool as if nothing were pinned, unless pinning has driven it to other CPUs altogether."""
    whole, left = _left_of(pools, pool, 0), _left_of(pools, pool, owned)
    return whole if whole & ~owned == left else left
