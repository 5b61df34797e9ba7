"""Compares the CPUs and nodes that a container has with the layout that it asked for.

It goes by the result, so it holds for CPUs that were chosen, kept through a resize, or adopted.
"""

from collections.abc import Iterator

from agent.errors import counted
from agent.placement import layouts, subsets
from agent.placement.pools import Pools
from agent.placement.records import ADOPTED, Grant
from agent.policy import settings, skipped
from agent.policy.values import listed
from agent.problem import Reason, Unmet
from agent.topology import cpulist
from agent.topology.machine import Machine

_RESTART = "restart it to have its CPUs chosen anew"


def recorded(pools: Pools, grant: Grant) -> Grant:
    """For a grant that has just been placed or adopted."""
    if not (grant.request.origins or grant.why.basis == ADOPTED):
        return grant
    found = tuple(_of_own_cpus(pools, grant) if grant.placement.cpu_order else _of_pod_scope(grant))
    why = grant.why._replace(unmet=(*grant.why.unmet, *found))
    return grant._replace(why=why)


def _of_pod_scope(grant: Grant) -> Iterator[Unmet]:
    request = grant.request
    # One without a request is an ephemeral container. One that is kept shared is a problem already.
    if request.pod_scoped and request.size.millicpus and not (grant.placement.nodes or request.pinnable):
        yield Unmet(
            Reason.SETTING_SKIPPED,
            f"{skipped.named(request, ['numa_scope'])} is not met: it is not kept on its pod's NUMA nodes",
            "restart it when some NUMA nodes have room for the whole pod",
        )


def _of_own_cpus(pools: Pools, grant: Grant) -> Iterator[Unmet]:
    request, held = grant.request, grant.cpus.bit_count()
    if held < request.whole_cpus:
        yield Unmet(
            Reason.NEEDS_RESTART,
            f"it holds {held} of the {request.whole_cpus} CPUs that it requests",
            _RESTART,
        )
    yield from of_cores(pools.machine, grant)
    for name, fact in _lacks_of_spread(pools, grant):
        message = f"{skipped.named(request, [name])} is not met: {fact}"
        yield Unmet(Reason.SETTING_SKIPPED, message, "request fewer CPUs, or restart it when more are free")
    for name, fact in _misplacements(pools, grant):
        yield Unmet(Reason.NEEDS_RESTART, f"{skipped.named(request, [name])} is not met: {fact}", _RESTART)


def of_cores(machine: Machine, grant: Grant) -> Iterator[Unmet]:
    request, cpus = grant.request, grant.cpus & machine.online
    names = ["cores"] if request.cores == settings.WHOLE else []
    if not request.smt:
        names.append("smt")
    if not names:
        return
    width = max((core.bit_count() for core in machine.cores_of(machine.with_siblings(cpus))), default=1)
    running = cpus & ~grant.placement.idle_siblings
    if others := machine.with_siblings(cpus) & ~cpus:
        fact = f"it is sharing a core with {cpulist.named('CPU', others)}"
    elif not request.smt and running.bit_count() > len(machine.cores_of(running)):
        names, fact = ["smt"], "it runs on more than one thread of a core"
    else:
        return
    message = f"{skipped.named(request, names)} is not met: {fact}"
    if request.whole_cpus % width:
        yield Unmet(Reason.SETTING_SKIPPED, message, f"request a multiple of {width} CPUs")
    else:
        yield Unmet(Reason.NEEDS_RESTART, message, _RESTART)


def _lacks_of_spread(pools: Pools, grant: Grant) -> Iterator[tuple[str, str]]:
    """Placement spreads CPUs as far as the free ones allow, and refuses nobody for it."""
    machine, request, cpus = pools.machine, grant.request, grant.cpus & pools.machine.online
    if request.cores == settings.SPREAD and (cores := len(machine.cores_of(cpus))) < cpus.bit_count():
        yield "cores", f"its {cpus.bit_count()} CPUs are on {counted(cores, 'core')}"
    if request.numa_spread == "none" or not cpus:
        return
    pinnable = pools.pinnable(settings.ISOLATED if cpus & pools.isolated else settings.EXCLUSIVE)
    region = pinnable | cpus if request.numa_spread == "all" else cpus
    shares = {
        node.id: (node.cpus & cpus).bit_count() for node in machine.nodes.values() if node.cpus & region
    }
    whole = request.needs_whole_cores
    if not layouts.is_even(shares, layouts.step_of(machine, cpus.bit_count(), len(shares), whole=whole)):
        counts = listed((f"{count} on node {node}" for node, count in shares.items()), "and")
        yield "numa_spread", f"of its CPUs, it has {counts}"


def _misplacements(pools: Pools, grant: Grant) -> Iterator[tuple[str, str]]:
    """The settings that would have refused these CPUs for a new container, each with what is so instead."""
    machine, request, cpus = pools.machine, grant.request, grant.cpus & pools.machine.online
    if (
        request.wants == settings.ISOLATED
        and not request.or_exclusive
        and (others := cpus & ~machine.isolated)
    ):
        yield "cpus", f"isolcpus= does not list its {cpulist.named('CPU', others)}"
    if request.numa == settings.SINGLE_NODE and (nodes := machine.nodes_of(cpus)).bit_count() > 1:
        yield "numa", f"its CPUs are on NUMA {cpulist.named('node', nodes)}"
    other_type = {settings.PERFORMANCE: machine.efficient, settings.EFFICIENCY: ~machine.efficient}
    if others := cpus & other_type.get(request.core_type, 0):
        yield "core_type", f"it has {cpulist.named('CPU', others)} of the other type"
    if grant.why.basis == ADOPTED:
        yield from _of_adopted(pools, grant)


def _of_adopted(pools: Pools, grant: Grant) -> Iterator[tuple[str, str]]:
    machine, request, mems = pools.machine, grant.request, grant.placement.mems
    groups = layouts.aligned_with(machine, request)
    if groups and len(machine.core_shapes) == 1:  # cores of mixed widths may need more groups
        pinnable = pools.pinnable(request.pool)
        fewest = subsets.fewest([(group & pinnable).bit_count() for group in groups], request.whole_cpus)
        if (used := sum(1 for group in groups if group & grant.cpus)) > fewest:
            yield "align", f"its CPUs are in {used} {request.align}s"
    usable = [node for node in machine.nodes.values() if (mems or machine.memory_nodes) >> node.id & 1]
    if request.memory_type and any(node.memory_type not in request.memory_type for node in usable):
        yield "memory_type", "it may use memory of other types"
    if request.numa in settings.STRICT and request.bind_memory and not mems and len(usable) > 1:
        yield "numa", "its memory is not bound"
