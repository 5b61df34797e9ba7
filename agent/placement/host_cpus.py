"""Pins the CPUs last that the host needs and nobody has reserved."""

from collections.abc import Callable

from agent.placement.search import Choice, Cost
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine

Attempts = list[tuple[Mask, Mask]]  # the free CPUs and those to keep, for each search


def avoid(
    machine: Machine,
    host: Mask,
    choice: Choice,
    attempts: Attempts,
    choose: Callable[[Attempts], Choice | None],
) -> Choice:
    """A choice with none or fewer of the `host` CPUs, if one fits the NUMA nodes as well. Else `choice`."""
    if not choice.cpus & host:
        return choice
    on_its_nodes = cpulist.union(free for free, _ in attempts) & machine.cpus_of(choice.nodes)
    spare = (on_its_nodes & ~choice.cpus).bit_count()
    as_many_as_can_be_spared = cpulist.of(cpulist.members(host & on_its_nodes)[:spare])
    for avoided in dict.fromkeys((host, as_many_as_can_be_spared)):
        other = choose([(free & ~avoided, keep) for free, keep in attempts]) if avoided else None
        if other and _fits_as_well(other.cost, choice.cost):
            return other
    return choice


def _fits_as_well(cost: Cost, best: Cost) -> bool:
    """Only caches and split cores may be worse. Where a setting demands those, the search holds to it."""
    return all(
        getattr(cost, name) <= getattr(best, name)
        for name in Cost._fields
        if name not in ("caches", "splits")
    )
