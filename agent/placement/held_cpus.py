"""Works out which CPUs a running container holds, where that is not simply its cpuset.

With `plus_shared` the cpuset has the shared pool too. With `smt` off it lacks the idle siblings. Under
pod-level resources it may be the whole pod's.
"""

import functools
import operator
from collections.abc import Collection, Sequence

from agent.placement.pools import Pools
from agent.policy.request import Request
from agent.policy.settings import RESERVED
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine
from agent.workload import Container

Found = tuple[Container, Request]


def of(pools: Pools, found: Sequence[Found], shared_cpusets: Collection[Mask], held: Mask) -> dict[str, Mask]:
    """By id, for those whose cpuset fits their request. `held` are the CPUs of containers with a grant."""
    special = [(c, it) for c, it in found if c.cpus and it.whole_cpus and (it.plus_shared or not it.smt)]
    guesses = _possible_pools(special, shared_cpusets)
    running = {c.id: _running(pools.machine, c.cpus, request, guesses) for c, request in special}
    in_use = [pools.reserved, held, *shared_cpusets, *(container.cpus for container, _ in found)]
    first_threads = cpulist.union(running[c.id] for c, request in special if not request.smt)
    return {
        container.id: _with_idle(pools.machine, own, request.whole_cpus, in_use, first_threads)
        for container, request in special
        if (own := running[container.id])
    }


def on_pod_cpus(pools: Pools, found: Sequence[Found], pool: Mask) -> set[str]:
    """The ids of those whose cpuset shows them to be on pod CPUs. `pool` is where shared containers run.

    Sizes alone may not: in a resize a container still has its pod's old limit, and a sibling may be down.
    """
    by_cpuset: dict[Mask, list[Found]] = {}
    for container, request in found if pool & ~pools.reserved else ():
        # Pod CPUs may have been reserved since. The containers of that pool run on all of it.
        on_reserved = container.cpus & pools.reserved and (
            request.wants == RESERVED or not pools.reserved & ~container.cpus
        )
        if container.running and container.cpus and not (container.cpus & pool or on_reserved):
            by_cpuset.setdefault(container.cpus, []).append((container, request))
    return {each.id for members in by_cpuset.values() if _are_pod_cpus(members) for each, _ in members}


def _are_pod_cpus(members: Sequence[Found]) -> bool:
    """For all containers that have one cpuset: it fits their pod's total, and not their own requests."""
    first = members[0][0]
    pod, millicpus = first.pod, 1000 * first.cpus.bit_count()
    total = pod.total.millicpus
    if any(each.pod.uid != pod.uid for each, _ in members) or total % 1000 or millicpus > total:
        return False
    # On pod CPUs, only a container that is smaller than they are has a quota. CPUs of its own that do not
    # match its size come from a resize that was discarded or unseen, and there it is the other way round.
    if any(request.size.millicpus < millicpus and each.throttled for each, request in members):
        return True
    is_too_large = sum(request.size.millicpus for _, request in members) > total
    return is_too_large and (len(members) > 1 or not first.throttled or pod.virtual)


def _possible_pools(found: Sequence[Found], shared_cpusets: Collection[Mask]) -> list[Mask]:
    """The largest first, since a shared container under pod scope has only a part of the pool."""
    guesses = {*shared_cpusets, cpulist.union(shared_cpusets)}
    cpusets = [container.cpus for container, request in found if request.plus_shared]
    if len(cpusets) > 1:
        guesses.add(functools.reduce(operator.and_, cpusets))
    return sorted(guesses, key=lambda cpus: (-cpus.bit_count(), cpus))


def _running(machine: Machine, cpuset: Mask, request: Request, possible_pools: list[Mask]) -> Mask:
    """The CPUs of its own that it runs on. Empty if no part of its cpuset fits its request."""
    for pool in possible_pools if request.plus_shared else [0]:
        own = cpuset & ~pool
        count = own.bit_count()
        if count == request.whole_cpus:
            return own
        one_on_each_core = not request.smt and count == len(machine.cores_of(own))
        if one_on_each_core and count < request.whole_cpus <= machine.with_siblings(own).bit_count():
            return own
    return 0


def _with_idle(machine: Machine, running: Mask, count: int, in_use: list[Mask], first_threads: Mask) -> Mask:
    """It may hold only a part of one core. The threads that it keeps idle are in nobody's cpuset."""

    def doubt(sibling: int) -> tuple[int, bool, int]:
        users = sum(1 for cpus in in_use if cpus >> sibling & 1)
        # Of the threads that a container holds of a core, it runs on the lowest.
        lower = machine.core_of[sibling] & first_threads & ((1 << sibling) - 1)
        follows_own = bool(lower and running >> (lower.bit_length() - 1) & 1)
        return users, not follows_own, sibling

    siblings = sorted(cpulist.members(machine.with_siblings(running) & ~running), key=doubt)
    return running | cpulist.of(siblings[: count - running.bit_count()])
