"""What the runtime has to be told, so that containers are where the ledger says. No I/O."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from agent.placement import lifecycle
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import PROVISIONAL, Grant
from agent.policy import settings
from agent.topology.cpulist import Mask
from agent.workload import Container


class ContainerUpdate(NamedTuple):
    """The same settings for several containers. An empty set leaves theirs as it is."""

    ids: Sequence[str]
    cpus: Mask
    mems: Mask = 0
    unthrottle: bool = False
    cgroup_keys: Mapping[str, str] = {}
    # What stands for no quota. Zero cannot replace one, but crun before 1.8.4 fails at -1 on cgroup v1.
    no_quota: int = 0


def cpuset(pools: Pools, ledger: Ledger, grant: Grant) -> Mask:
    """What its own cgroup should list. Its slice may take the pinned CPUs out of that."""
    if grant.slice in ledger.node_state.slices and lifecycle.follows_pool(grant):
        return _below_slice(pools, grant.request.pool, ledger.grants.held)
    # CRI-O has added shared CPUs of its own choice, which any list from here would take away.
    if grant.phase != PROVISIONAL and "plus_shared" in grant.request.left_to_runtime:
        return 0
    return lifecycle.cpuset(pools, ledger, grant)


def _below_slice(pools: Pools, pool: str, held: Mask) -> Mask:
    """The pool with nothing pinned, unless pinning has driven it to other CPUs altogether."""
    whole, now = lifecycle.pool_cpus(pools, pool, 0), lifecycle.pool_cpus(pools, pool, held)
    return whole if whole & ~held == now else now


def for_one(pools: Pools, ledger: Ledger, grant: Grant, *, unbind: bool = False) -> ContainerUpdate:
    """`unbind` is for a container that may be on memory nodes that are not bayplan's choice."""
    cpus = cpuset(pools, ledger, grant)
    # To a runtime an empty list means "no change", so every node has to be named.
    every = pools.machine.memory_nodes
    mems = grant.placement.mems & every or grant.request.named_mems or (every if unbind and cpus else 0)
    return ContainerUpdate(
        (grant.id,), cpus, mems, bool(grant.placement.cpu_order), no_quota=-1 if grant.had_quota else 0
    )


def is_met(order: ContainerUpdate, container: Container) -> bool:
    return (
        order.cpus in (0, container.cpus)
        and order.mems in (0, container.mems)
        and not (order.unthrottle and container.throttled)
    )


def summary(pools: Pools, ledger: Ledger) -> str:
    """Changes whenever the containers of some pool have to move. After the space, those below a slice."""
    held, both = ledger.grants.held, (settings.SHARED, settings.RESERVED)
    plain = (f"{lifecycle.pool_cpus(pools, pool, held):x}" for pool in both)
    below = (f"{_below_slice(pools, pool, held):x}" for pool in both) if ledger.node_state.slices else ()
    return f"{'/'.join(plain)} {'/'.join((*below, *ledger.node_state.slices))}"


def slices_moved(pools: Pools, ledger: Ledger) -> bool:
    return ledger.node_state.sent.partition(" ")[2] != summary(pools, ledger).partition(" ")[2]


def for_pools(pools: Pools, ledger: Ledger, skip: Collection[str]) -> list[ContainerUpdate]:
    """For the containers whose cpuset follows a pool, but those below a slice only if theirs has changed."""
    settled = not slices_moved(pools, ledger)
    # Those with no placement are alike within a pool. Any other may have a cpuset of its own.
    alike: defaultdict[object, list[str]] = defaultdict(list)
    rows, plain = ledger.grants.rows, ledger.grants.plain
    for name, grants in ledger.grants.in_slice.items():
        under_slice = name in ledger.node_state.slices
        for key in () if under_slice and settled else grants:
            if key in skip:
                continue
            if key in plain:  # as nearly all are, so this makes no call to find out
                if plain[key] != settings.UNTOUCHED:
                    alike[plain[key], under_slice, False].append(key)
            elif lifecycle.follows_pool(grant := rows[key]):
                special = grant.placement.cpu_order or grant.placement.nodes
                alike[key if special else (grant.request.pool, under_slice, grant.standalone)].append(key)
    return [ContainerUpdate(ids, cpuset(pools, ledger, rows[ids[0]])) for ids in alike.values()]
