"""The named pools as `status`, `simulate` and the metrics show them. No I/O, and no gRPC."""

from typing import NamedTuple

from agent.placement import named_pools
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.policy.cpu_pools import CpuPool
from agent.topology.cpulist import Mask


class PoolSummary(NamedTuple):
    name: str
    cpus: Mask  # those that it has now
    configured: CpuPool
    members: int
    requested_millicpus: int
    widened: bool  # its members run on the shared pool too


def of(pools: Pools, ledger: Ledger) -> list[PoolSummary]:
    """By name. Under the bypass, a pool that has been removed from the configuration still has its CPUs."""
    cpus, rows = ledger.plan(pools).named, ledger.named_pools.rows
    return [
        PoolSummary(
            name,
            cpus.get(name, 0),
            pools.named.get(name, CpuPool()),
            len(ledger.grants.by_named_pool.get(name, ())),
            named_pools.requested(ledger, name),
            name in rows and rows[name].widened,
        )
        for name in sorted({*pools.named, *cpus})
    ]
