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
    offer: Candidate,
    keep: Mask,
    pod_set: RestartClaim | None,
    overflow: bool,
) -> str:
    """`pod_set` is the NUMA set of its pod, if that has one. With `overflow`, it may add nodes to that."""
    asks, goal, layout = offer.asks, offer.goal, offer.layout
    usable = offer.free | keep
    if pod_set and not overflow:
        asks += f" on its pod's NUMA {named('node', pod_set.nodes)}"
    if usable.bit_count() < goal.cpus:
        relax = f"numa={request.numa}" if pod_set else f"core-type={request.core_type}"
        return f"{asks}, but only {usable.bit_count()} can be had; request fewer, make room or relax {relax}"
    if goal.whole:
        usable = keep | FreeCores(machine, usable).whole
        if not search.best(machine, goal._replace(limit=None), offer.free, keep):
            relax = "cores=whole" if request.smt else "smt=off"
            return (
                f"{asks} in whole cores, but the free cores have {counted(usable.bit_count(), 'CPU')}; "
                f"request fewer, make room or relax {relax}"
            )
        asks += " in whole cores"
    if goal.limit and not search.best(machine, goal, offer.free, keep):
        why = _against_limit(machine, request, offer._replace(asks=asks), goal.limit, usable, keep)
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
    machine: Machine, request: Request, offer: Candidate, limit: NodeLimit, usable: Mask, keep: Mask
) -> str:
    goal, asks = offer.goal, offer.asks
    span = "" if limit.within != -1 else f" on {counted(limit.nodes, 'NUMA node')}"
    lax = goal._replace(limit=limit._replace(memory_nodes=0))
    if choice := search.best(machine, lax, offer.free, keep):
        chosen = goal.memory.home(choice.nodes)
        chosen = goal.memory.widened(choice.nodes)[: max(limit.memory_nodes, len(chosen))]
        for kind, need in goal.memory.needs.items():
            if (there := sum(goal.memory.free[kind][node] for node in chosen)) < need:
                span = span and f" on {counted(limit.memory_nodes, 'NUMA node')}"
                return (
                    f"{asks} and {memory.amount(kind, need)}{span}, but {named('node', cpulist.of(chosen))} "
                    f"{'has' if len(chosen) == 1 else 'have'} {there >> 20} MiB free"
                )
    bound, devices = machine.nodes_of(keep), goal.devices
    if devices and search.best(machine, lax._replace(devices=None), offer.free, keep):
        homes = {costs.home(machine, site.node): site.name for site in devices.sites}
        homes.pop(costs.UNKNOWN_NODE, None)
        facts = [f"{name} is on node {node}" for node, name in sorted(homes.items())[:_SHOWN]]
        if request.picks:
            pools = listed((pick.pool for pick in request.picks), "and")
            facts.append(f"what is left of {pools} is on {named('node', devices.pooled)}")
        facts.append(_room(machine, usable, bound | devices.nearby if limit.within == -1 else limit.within))
        return f"{asks}{span} with its devices, but {', '.join(facts)}"
    return f"{asks}{span}, but {_room(machine, usable, bound)}"


def _room(machine: Machine, usable: Mask, bound: Mask) -> str:
    nodes: Iterable[int] = cpulist.members(bound) or [n.id for n in machine.nodes.values() if n.cpus]
    sizes = sorted((-(machine.nodes[node].cpus & usable).bit_count(), node) for node in nodes)
    return ", ".join(f"node {node} has {-size}" for size, node in sizes[:_SHOWN]) + " free"
