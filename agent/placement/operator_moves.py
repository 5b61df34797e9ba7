"""Takes CPUs from a running container, which only an operator may ask for."""

import copy
import math

from agent.errors import Refusal
from agent.placement import own_cpus, placing, pod_level
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import Grant, Placement, Why
from agent.problem import Problem, Reason
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine


def on_reserved(pools: Pools, grant: Grant) -> Mask:
    """Those of its own CPUs that the configuration has reserved since."""
    return grant.cpus & pools.reserved


def problems(pools: Pools, ledger: Ledger) -> list[Problem]:
    return [
        Problem(
            Reason.PINNED_ON_RESERVED,
            f"it is pinned on reserved {cpulist.named('CPU', cpus)}, and stays there until it restarts",
            f"`bayplan repin {grant.label}` moves it now",
            grant.label,
        )
        for grant in ledger.grants.pinned.values()
        if (cpus := on_reserved(pools, grant))
    ]


def move(pools: Pools, ledger: Ledger, grant: Grant) -> Grant:
    """It keeps every core that has no reserved CPU, unless it fits on fewer NUMA nodes without them."""
    cpus = on_reserved(pools, grant)
    kept = grant.cpus & ~pools.machine.with_siblings(cpus)
    if _nodes_if_moved(pools, ledger, grant, 0) < _nodes_if_moved(pools, ledger, grant, kept):
        kept = 0
    moved = own_cpus.with_housekeeping_first(pools, grant, _placed_keeping(pools, ledger, grant, kept))
    note = f"an operator moved it off reserved {cpulist.named('CPU', cpus)}"
    why = moved.why._replace(notes=(*moved.why.notes, note))
    return placing.record(ledger, moved._replace(before_resize=None, why=why))


def outcome(machine: Machine, old: Grant, new: Grant) -> str:
    text = f"{old.label}: moved from CPUs {cpulist.render(old.cpus)} to {cpulist.render(new.cpus)}"
    nodes = machine.nodes_of(new.cpus)
    if nodes.bit_count() > machine.nodes_of(old.cpus).bit_count():
        return f"{text}, which are spread over NUMA {cpulist.named('node', nodes)}"
    return text


def _nodes_if_moved(pools: Pools, ledger: Ledger, grant: Grant, kept: Mask) -> float:
    """How many NUMA nodes its CPUs and memory would be on. Huge pages stay where they are, and count."""
    try:
        moved = _placed_keeping(pools, copy.deepcopy(ledger), grant, kept)
    except Refusal:
        return math.inf
    return (pools.machine.nodes_of(moved.cpus) | moved.placement.bound).bit_count()


def _placed_keeping(pools: Pools, ledger: Ledger, grant: Grant, kept: Mask) -> Grant:
    order = tuple(cpu for cpu in grant.placement.cpu_order if kept >> cpu & 1)
    placement = grant.placement._replace(cpu_order=order)
    remaining = grant._replace(placement=placement)
    ledger.grants.put(grant.id, remaining)  # so that the others of its CPUs can be chosen again
    return placing.placed_again(pools, ledger, remaining)


def share(ledger: Ledger, grant: Grant) -> Grant:
    """Its devices stay, since they are in the container."""
    request = grant.request.demoted("an operator released its exclusive CPUs")
    if request.shares_pod_cpus:
        request = pod_level.with_count(request, 0)
    placement = Placement(devices=grant.placement.devices)
    before = grant.before_resize and grant.before_resize._replace(
        placement=placement, why=Why(), request=None
    )
    return placing.record(
        ledger,
        grant._replace(request=request, placement=placement, before_resize=before, why=Why()),
    )
