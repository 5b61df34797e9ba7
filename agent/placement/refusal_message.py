"""Says why a search found nothing, by lifting its constraints one at a time."""

from collections.abc import Iterable

from agent.errors import counted
from agent.placement import memory, search
from agent.placement.cores import FreeCores
from agent.placement.layouts import Candidate
from agent.placement.records import RestartClaim
from agent.placement.search import NodeLimit
from agent.policy.request import Request
from agent.policy.values import listed
from agent.topology import costs, cpulist
from agent.topology.cpulist import Mask, named
from agent.topology.machine import Machine

_SHOWN = 4


def sentence(
    machine: Machine,
    request: Request,
    candidate: Candidate,
    keep: Mask,
    pod_set: RestartClaim | None,
    overflow: bool,
) -> str:
    """`pod_set` is the NUMA set of its pod, if that has one. With `overflow`, it may add nodes to that."""
    asks, goal, layout = candidate.asks, candidate.goal, candidate.layout
    usable = candidate.free | keep
    if pod_set and not overflow:
        asks += f" on its pod's NUMA {named('node', pod_set.nodes)}"
    if usable.bit_count() < goal.cpus:
        relax = f"numa={request.numa}" if pod_set else f"core-type={request.core_type}"
        count = usable.bit_count()
        verb = "is" if count == 1 else "are"
        return f"{asks}, but only {count} {verb} available; request fewer, make room or relax {relax}"
    if goal.whole:
        usable = keep | FreeCores(machine, usable).whole
        if not search.best(machine, goal._replace(limit=None), candidate.free, keep):
            relax = "cores=whole" if request.smt else "smt=off"
            return (
                f"{asks} in whole cores, but the free cores have {counted(usable.bit_count(), 'CPU')}; "
                f"request fewer, make room or relax {relax}"
            )
        asks += " in whole cores"
    if goal.limit and not search.best(machine, goal, candidate.free, keep):
        why = _against_limit(machine, request, candidate._replace(asks=asks), goal.limit, usable, keep)
        return f"{why}; request less, make room or relax numa={request.numa}"
    noun = "L3 cache" if request.align == "cache" else "socket"
    groups = [group for group in layout.groups if group & keep] or layout.groups
    sizes = sorted(((group & usable).bit_count() for group in groups), reverse=True)[: layout.most_groups]
    also = f" under numa={request.numa}" if goal.limit else ""
    return (
        f"{asks} within {counted(layout.most_groups, noun)}{also}, but at most {sum(sizes)} are free in so "
        f"few; request fewer, make room or relax align={request.align}"
    )


def _against_limit(
    machine: Machine, request: Request, candidate: Candidate, limit: NodeLimit, usable: Mask, keep: Mask
) -> str:
    goal, asks = candidate.goal, candidate.asks
    span = "" if limit.within != -1 else f" on {counted(limit.nodes, 'NUMA node')}"
    cpus_only = limit._replace(memory_nodes=0)
    any_memory = goal._replace(limit=cpus_only)
    if choice := search.best(machine, any_memory, candidate.free, keep):
        chosen = goal.memory.home(choice.nodes)
        chosen = goal.memory.widened(choice.nodes)[: max(limit.memory_nodes, len(chosen))]
        for kind, need in goal.memory.needs.items():
            if (free := sum(goal.memory.free[kind][node] for node in chosen)) < need:
                if span:
                    span = f" on {counted(limit.memory_nodes, 'NUMA node')}"
                return (
                    f"{asks} and {memory.amount(kind, need)}{span}, but {named('node', cpulist.of(chosen))} "
                    f"{'has' if len(chosen) == 1 else 'have'} {free >> 20} MiB free"
                )
    kept_nodes = machine.nodes_of(keep)
    devices = goal.devices
    if devices and search.best(machine, any_memory._replace(devices=None), candidate.free, keep):
        homes = {costs.home(machine, site.node): site.name for site in devices.sites if not site.hint}
        homes.pop(costs.UNKNOWN_NODE, None)
        facts = [f"{name} is on node {node}" for node, name in sorted(homes.items())[:_SHOWN]]
        if request.picks:
            pools = listed((wanted.pool for wanted in request.picks), "and")
            facts.append(f"what is left of {pools} is on {named('node', devices.pooled)}")
        relevant = (kept_nodes | devices.nearby) if limit.within == -1 else limit.within
        facts.append(_free_by_node(machine, usable, relevant))
        return f"{asks}{span} with its devices, but {', '.join(facts)}"
    return f"{asks}{span}, but {_free_by_node(machine, usable, kept_nodes)}"


def _free_by_node(machine: Machine, usable: Mask, nodes_shown: Mask) -> str:
    nodes: Iterable[int] = cpulist.members(nodes_shown) or [n.id for n in machine.nodes.values() if n.cpus]
    sizes = sorted((-(machine.nodes[node].cpus & usable).bit_count(), node) for node in nodes)
    return ", ".join(f"node {node} has {-size}" for size, node in sizes[:_SHOWN]) + " free"
