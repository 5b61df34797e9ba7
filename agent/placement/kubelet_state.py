"""The grants as the kubelet's static CPU policy would have them on record."""

from typing import Any

from agent.errors import Refusal
from agent.placement import operator_moves, own_cpus
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.topology import cpulist


def kubelet_state(pools: Pools, ledger: Ledger, *, strict: bool) -> dict[str, Any]:
    """The content of cpu_manager_state. `strict` is the kubelet's option strict-cpu-reservation."""
    entries: dict[str, dict[str, str]] = {}
    taken = 0
    for grant in ledger.grants.pinned.values():
        if grant.standalone:
            continue
        if operator_moves.on_reserved(pools, grant) or grant.placement.lost:
            raise Refusal(
                f"{grant.label} holds CPUs that are reserved or offline, and the kubelet would not start; "
                "run `bayplan repin`, or bring them online"
            )
        cpus = own_cpus.running(pools, grant)
        taken |= cpus
        entries.setdefault(grant.uid, {})[grant.name] = cpulist.render(cpus)
    # A starting kubelet admits each pod again, and would look for new CPUs for a finished init container.
    for claim in ledger.claims.rows.values():
        cpus = claim.cpus & pools.machine.online & ~pools.reserved
        if claim.name and claim.sandbox and cpus:
            taken |= cpus
            entries.setdefault(claim.uid, {})[claim.name] = cpulist.render(cpus)
    default = pools.machine.online & ~taken & ~(pools.reserved if strict else 0)
    # The kubelet's checksum is over a dump of a Go value. It takes zero for "not to be checked".
    return {
        "policyName": "static",
        "defaultCpuSet": cpulist.render(default),
        "entries": entries,
        "checksum": 0,
    }
