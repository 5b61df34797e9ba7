"""Whether the CPU requests of the containers that share CPUs fit on them. The ledger is only read.

For any set of CPUs, the requests of the containers that are confined to it must not exceed its size. The plan
widens the groups that can be widened. That leaves the shared pool, from which pinning may not take too much.
"""

from collections.abc import Iterator

from agent.errors import counted
from agent.placement import groups
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.policy.settings import RESERVED, SHARED
from agent.problem import Problem, Reason
from agent.topology import cpulist


def of_shared_pool(pools: Pools, ledger: Ledger, without_pod: str = "", without_pool: str = "") -> int:
    """In millicpus, with what does not fit on the reserved CPUs or in a named pool.

    `without_pod` has pod-level resources.
    """
    grants = ledger.grants
    free_reserved = (pools.reserved & ~grants.held).bit_count() * 1000
    requested = grants.requested(SHARED, without_pod) + max(grants.requested(RESERVED) - free_reserved, 0)
    for name in grants.by_named_pool:
        if name != without_pool:
            size = ledger.named_pools.cpus(name).bit_count() * 1000
            requested += max(grants.requested(groups.named_key(name)) - size, 0)
    return requested


def fit(pools: Pools, ledger: Ledger) -> bool:
    return of_shared_pool(pools, ledger) <= ledger.plan(pools).cpusets[SHARED].bit_count() * 1000


def whole_cpus(millicpus: int) -> int:
    """How many CPUs it takes to meet a request."""
    return -(-millicpus // 1000)


def in_cpus(millicpus: int) -> str:
    return "1 CPU" if millicpus == 1000 else f"{millicpus / 1000:.3f}".rstrip("0").rstrip(".") + " CPUs"


def problems(pools: Pools, ledger: Ledger) -> Iterator[Problem]:
    plan, grants = ledger.plan(pools), ledger.grants
    shared, requested = plan.cpusets[SHARED], of_shared_pool(pools, ledger)
    if not fit(pools, ledger):
        yield Problem(
            Reason.REQUESTS_DO_NOT_FIT,
            f"the shared containers request {in_cpus(requested)}, but the shared pool has "
            f"{shared.bit_count()} ({cpulist.render(shared)})",
            "move pods off this node, and have the kubelet reserve every CPU that is isolated or reserved"
            + (", or make the named pools smaller" if plan.named else ""),
        )
    if pools.reserved and groups.is_reserved_pool_widened(pools, grants.held, grants.requested(RESERVED)):
        yield Problem(
            Reason.GROUP_WIDENED,
            f"the containers of the reserved pool request {in_cpus(grants.requested(RESERVED))}, but it has "
            f"{(pools.reserved & ~grants.held).bit_count()}, so they run on the shared pool too",
            "reserve more CPUs, or lower their requests",
        )
    for container_id, group in grants.container_groups.items():
        if group.key not in plan.widened:
            continue
        grant = grants.rows[container_id]
        if group.millicpus < 1000 and grants.any_pinned_in(grant.sandbox):
            continue  # a sidecar, whose pod may well have pinned all CPUs of these nodes
        nodes = group.location.within
        near = counted((shared & pools.machine.cpus_of(nodes)).bit_count(), "shared CPU")
        yield Problem(
            Reason.GROUP_WIDENED,
            f"it runs on the whole shared pool, since its pod's NUMA {cpulist.named('node', nodes)} "
            f"cannot meet all requests with {near}",
            "it returns when there is room; move pods off this node, or create its pod again",
            grant.label,
        )
