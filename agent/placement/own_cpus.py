"""Which of a pinned container's CPUs its tuning is about."""

from agent.placement import groups, pod_level
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import Grant
from agent.policy import tuning
from agent.topology import cpulist
from agent.topology.cpulist import Mask


def running(pools: Pools, grant: Grant) -> Mask:
    """Its own CPUs, less those that are offline or kept idle."""
    return groups.running(pools, grant.cpus, grant.placement.idle_siblings)


def housekeeping_core(pools: Pools, grant: Grant) -> Mask:
    """bayplan's is the oldest core, which no resize takes away. CRI-O's is the lowest."""
    machine, order = pools.machine, grant.placement.cpu_order
    if not order:
        return 0
    if grant.request.left_to_runtime.get("interrupts") == tuning.HOUSEKEEPING:
        return machine.with_siblings(1 << cpulist.lowest(grant.cpus)) & grant.cpus
    core = machine.with_siblings(1 << order[0]) & grant.cpus
    if core & machine.online or len(order) == 1:
        return core
    # The kernel does not name an offline CPU's sibling. It is the next CPU, if that core lacks a thread.
    following = machine.with_siblings(1 << order[1])
    is_sibling = following.bit_count() < max(each.bit_count() for each in machine.cores)
    return core | following & grant.cpus if is_sibling else core


def with_housekeeping_first(pools: Pools, before: Grant, moved: Grant) -> Grant:
    """If a move has taken its housekeeping core, a new core takes its place. The older ones may be busy."""
    asked = moved.request.tuned
    has_core = tuning.HOUSEKEEPING in (asked.interrupts, asked.exec_cpus)
    if not has_core or housekeeping_core(pools, before) & moved.cpus:
        return moved
    order = sorted(moved.placement.cpu_order, key=lambda cpu: before.cpus >> cpu & 1)
    return moved._replace(placement=moved.placement._replace(cpu_order=tuple(order)))


def free_of_interrupts(pools: Pools, grant: Grant) -> Mask:
    request = grant.request
    asked = request.left_to_runtime.get("interrupts", request.tuned.interrupts)
    if asked == tuning.HOUSEKEEPING:
        return grant.cpus & ~housekeeping_core(pools, grant)
    return 0 if asked == tuning.ON else grant.cpus


def free_of_exec(pools: Pools, ledger: Ledger, grant: Grant) -> Mask:
    """Those that probes and `exec` must avoid. A follower goes by the holder of its pod CPUs."""
    request = grant.request
    if request.tuned.exec_cpus == tuning.ANY:
        return 0
    holder = (grant.placement.pod_cpus and pod_level.holder(ledger.grants.in_pod(grant.uid))) or grant
    # In a resize it stays on its former CPUs until the runtime has moved it.
    cpus = holder.cpus | cpulist.of(holder.before_resize.placement.cpu_order if holder.before_resize else ())
    has_shared = request.plus_shared or "plus_shared" in request.left_to_runtime
    return cpus if has_shared else cpus & ~housekeeping_core(pools, holder)


def for_host_work(pools: Pools, ledger: Ledger) -> Mask:
    """Where interrupts and the kernel's work go if they have no other CPU left. Reserved ones come first."""
    return pools.reserved & ~ledger.taken or pools.shared(ledger.taken)
