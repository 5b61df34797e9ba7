"""What the runtime has to be told, so that containers are where the ledger says. No I/O."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from agent.placement import lifecycle
from agent.placement.ledger import Grant, Ledger
from agent.placement.pools import Pools
from agent.topology.cpulist import Mask
from agent.workload import Container


class Order(NamedTuple):
    """The same settings for several containers. An empty set leaves theirs as it is."""

    ids: Sequence[str]
    cpus: Mask
    mems: Mask = 0
    unthrottle: bool = False


def for_one(pools: Pools, ledger: Ledger, grant: Grant, *, unbind: bool = False) -> Order:
    """`unbind` is for a container that may be on memory nodes that are not bayplan's choice."""
    cpus = lifecycle.cpuset(pools, ledger, grant)
    # To a runtime an empty list means "no change", so every node has to be named.
    every = pools.machine.memory_nodes
    mems = grant.placement.mems & every or (every if unbind and cpus else 0)
    return Order((grant.id,), cpus, mems, unthrottle=bool(grant.placement.order))


def is_met(order: Order, container: Container) -> bool:
    return (
        order.cpus in (0, container.cpus)
        and order.mems in (0, container.mems)
        and not (order.unthrottle and container.throttled)
    )


def summary(pools: Pools, ledger: Ledger) -> str:
    """Changes whenever the containers of some pool have to move."""
    held = ledger.grants.held
    return f"{pools.shared(held):x}/{pools.reserved & ~held:x}"


def for_pools(pools: Pools, ledger: Ledger, skip: Collection[str]) -> list[Order]:
    """For all containers whose cpuset follows a pool."""
    # Those with no placement are alike within a pool. Any other may have a cpuset of its own.
    alike: dict[str, list[Grant]] = {}
    for grant in ledger.grants.rows.values():
        if grant.id not in skip and lifecycle.follows_pool(grant):
            special = grant.placement.order or grant.placement.nodes
            alike.setdefault(grant.id if special else grant.request.pool, []).append(grant)
    return [
        Order([grant.id for grant in grants], lifecycle.cpuset(pools, ledger, grants[0]))
        for grants in alike.values()
    ]
