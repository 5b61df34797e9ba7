"""The layouts that a container can ask for instead of the tightest. Each is built from plain searches."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from agent.placement import search, subsets
from agent.placement.cores import FreeCores
from agent.placement.search import Choice, Goal
from agent.policy import settings
from agent.policy.request import Request
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine


class Layout(NamedTuple):
    groups: tuple[Mask, ...] = ()  # caches or sockets to align with
    most_groups: int = 0
    over_nodes: str = "none"
    over_cores: bool = False


TIGHTEST = Layout()
_FEWEST_REGIONS = 4  # that are looked at before an aligned request is refused


class Candidate(NamedTuple):
    """One pool and type of core, and what the request means there."""

    asks: str  # how a refusal begins
    free: Mask
    goal: Goal
    layout: Layout


def aligned_with(machine: Machine, request: Request) -> tuple[Mask, ...]:
    return {"cache": machine.caches, "socket": machine.sockets}.get(request.align, ())


def of(machine: Machine, request: Request, goal: Goal, pinnable: Mask) -> Layout:
    """Alignment allows as few groups as the request would need with the machine to itself."""
    if request.align == request.numa_spread == "none" and request.cores != settings.SPREAD:
        return TIGHTEST
    groups = aligned_with(machine, request)
    most = subsets.fewest([(group & pinnable).bit_count() for group in groups], goal.cpus)
    layout = Layout(groups, most, request.numa_spread, request.cores == settings.SPREAD)
    if goal.whole and len(machine.core_shapes) > 1:  # enough CPUs may still not add up in whole cores
        plain = Goal(goal.cpus, goal.memory, goal.work, whole=True)
        while layout.most_groups < len(groups) and not best(machine, plain, layout, pinnable, 0):
            layout = layout._replace(most_groups=layout.most_groups + 1)
    return layout


def best(machine: Machine, goal: Goal, layout: Layout, free: Mask, keep: Mask) -> Choice | None:
    if layout == TIGHTEST:
        return search.best(machine, goal, free, keep)
    if not layout.groups:
        return _over_nodes(machine, goal, layout, free, keep)
    if layout.most_groups == 1:
        free &= cpulist.union(g for g in layout.groups if (g & (free | keep)).bit_count() >= goal.cpus)
    choice = _over_nodes(machine, goal, layout, free, keep)
    if not choice or _is_aligned(layout, choice):
        return choice
    choices = []
    if goal.devices or goal.room:  # which may have drawn it to nodes where it cannot be aligned
        plain = _over_nodes(machine, goal._replace(prefer=search.ONLY_CACHES), layout, free, keep)
        if plain and _is_aligned(layout, plain):
            choices.append(plain)
    for looked_at, region in enumerate(_aligned_regions(machine, goal, layout, free, keep), 1):
        if choice := _over_nodes(machine, goal, layout, region, keep):
            choices.append(choice)
        if len(choices) >= goal.work.effort.tried or (goal.work.is_used_up and looked_at >= _FEWEST_REGIONS):
            break
    return min(choices, key=lambda choice: choice.cost.rank(goal.prefer), default=None)


def _is_aligned(layout: Layout, choice: Choice) -> bool:
    return sum(1 for group in layout.groups if group & choice.cpus) <= layout.most_groups


def _aligned_regions(machine: Machine, goal: Goal, layout: Layout, free: Mask, keep: Mask) -> Iterator[Mask]:
    kept = [group for group in layout.groups if group & keep]
    if (number := layout.most_groups - len(kept)) < 0:
        return
    usable = FreeCores(machine, free).whole if goal.whole else free
    near = cpulist.union(kept) & free
    others = [group & usable for group in layout.groups if group & usable and not group & keep]
    sizes = [group.bit_count() for group in others]
    need = goal.cpus - (keep | near).bit_count()
    # Neighbours in the list tend to share a node.
    ids = list(range(len(others)))
    orders = (ids[start:] + ids[:start] for start in ids[:: len(ids) // 16 + 1])
    for indexes in subsets.of(sizes, need, min(number, len(others)), orders, goal.work.effort.listed):
        yield near | cpulist.union(others[i] for i in indexes)


def _over_nodes(machine: Machine, goal: Goal, layout: Layout, free: Mask, keep: Mask) -> Choice | None:
    choice = _over_cores(machine, goal, layout, free, keep)
    if not choice or layout.over_nodes == "none" or (layout.over_nodes == "even" and choice.cost.nodes == 1):
        return choice
    usable = keep | (FreeCores(machine, free).whole if goal.whole else free)
    usable_on = {node.id: cpus for node in machine.nodes.values() if (cpus := node.cpus & usable)}
    nodes = [node for node in usable_on if layout.over_nodes == "all" or choice.nodes >> node & 1]
    step = step_of(machine, goal.cpus, len(nodes), whole=goal.whole)
    shares = _shares({node: usable_on[node] for node in nodes}, keep, goal.cpus, step)
    if layout.over_nodes == "even" and not is_even(shares, step):
        shares = _even_shares(machine, goal, usable_on, keep, step, len(nodes)) or shares

    cpus = 0
    for node, share in shares.items():
        part = Goal(share, goal.memory, goal.work, whole=goal.whole)
        piece = (
            _over_cores(machine, part, layout, free & usable_on[node], keep & usable_on[node])
            if share
            else None
        )
        cpus |= piece.cpus if piece else 0
    if cpus.bit_count() == goal.cpus:  # else cores of mixed widths did not add up
        choice = search.best(machine, goal, 0, cpus) or choice
    got = {node: (usable_on[node] & choice.cpus).bit_count() for node in shares}
    if layout.over_nodes == "all":
        uneven = sum(n * n for n in got.values())  # least when the shares are equal
    else:
        uneven = 0 if is_even(got, step) else 1
    cost = choice.cost._replace(uneven=uneven)
    return choice._replace(cost=cost)


def _even_shares(
    machine: Machine, goal: Goal, usable_on: dict[int, Mask], keep: Mask, step: int, fewest: int
) -> dict[int, int] | None:
    """On the fewest nodes that allow it. The search is given no more of each than its share."""
    cores, steps = FreeCores(machine, cpulist.union(usable_on.values())), goal.cpus // step
    for number in range(fewest, min(len(usable_on), steps) + 1):
        if goal.work.is_used_up and number > fewest:
            break
        least = steps // number * step
        most = ceil(steps / number) * step
        large_enough = [cpus for cpus in usable_on.values() if cpus.bit_count() >= least]
        if len(large_enough) < number:
            continue
        allowed = cpulist.union(cores.take(cpus, min(most, cpus.bit_count())) for cpus in large_enough)
        if choice := search.best(machine, goal, allowed, keep):
            chosen = {node: cpus for node, cpus in usable_on.items() if cpus & choice.cpus}
            if is_even(shares := _shares(chosen, keep, goal.cpus, step), step):
                return shares
    return None


def _shares(usable_on: dict[int, Mask], keep: Mask, count: int, step: int) -> dict[int, int]:
    """Deals out `step` CPUs at a time, always to the node that has the fewest and is not full."""
    shares = {node: (cpus & keep).bit_count() for node, cpus in usable_on.items()}
    sizes = {node: cpus.bit_count() for node, cpus in usable_on.items()}
    count -= sum(shares.values())
    while count > 0 and (not_full := [node for node in usable_on if shares[node] < sizes[node]]):
        lowest = min(shares[node] for node in not_full)
        for node in not_full:
            if shares[node] == lowest:
                dealt = min(step, count, sizes[node] - lowest)
                shares[node] += dealt
                count -= dealt
    return shares


def step_of(machine: Machine, cpus: int, nodes: int, *, whole: bool) -> int:
    """How many CPUs go to a node at a time: a core, if there is one for each node."""
    width = len(machine.core_shapes[0].offsets)
    return width if whole or (cpus % width == 0 and cpus >= width * nodes) else 1


def is_even(shares: dict[int, int], step: int) -> bool:
    return max(shares.values()) - min(shares.values()) <= step


def _over_cores(machine: Machine, goal: Goal, layout: Layout, free: Mask, keep: Mask) -> Choice | None:
    """As many cores as its nodes allow, idle ones first. It never takes another node for the sake of this."""
    packed = search.best(machine, goal, free, keep)
    if not packed or not layout.over_cores or goal.cpus == keep.bit_count():
        return packed
    singles = cpulist.of(map(cpulist.lowest, machine.cores_of(free & ~machine.with_siblings(keep))))
    idle = singles & FreeCores(machine, free).whole
    tiers = [idle & ~machine.efficient, idle, singles]
    choices = []
    for threads in dict.fromkeys(tiers):
        if choice := search.best(machine, goal, threads, keep):
            cost = choice.cost._replace(crowded=tiers.index(threads))
            choices.append(choice._replace(cost=cost))
    region = machine.cpus_of(packed.nodes)
    one_per_core = keep | (singles & region)
    if one_per_core.bit_count() < goal.cpus:
        choice = search.best(machine, goal, free & region, one_per_core) or packed
        cost = choice.cost._replace(crowded=len(tiers))
        choices.append(choice._replace(cost=cost))
    return min(choices, key=lambda choice: choice.cost.rank(goal.prefer), default=packed)
