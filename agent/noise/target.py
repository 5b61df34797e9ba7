"""The pod to watch, and whom a cgroup belongs to. No I/O."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from agent.cgroups import paths
from agent.errors import SetupError, quoted
from agent.placement import groups, local_containers, own_cpus
from agent.placement.pools import Pools
from agent.placement.records import Grant
from agent.policy import settings
from agent.topology import cpulist
from agent.topology.cpulist import Mask


class Pinned(NamedTuple):
    """A container that holds CPUs. Of those that share pod CPUs, it is the holder."""

    name: str
    cpus: Mask  # the online ones, with its idle siblings
    settings: frozenset[str] = frozenset()  # the names of those that are not at their defaults
    housekeeping: Mask = 0  # the core that its interrupts are kept to
    virtual: bool = False
    beyond_first_core: Mask = 0


class Target(NamedTuple):
    namespace: str
    pod: str
    uid: str
    cgroup: str  # every thread in it or below it is the pod's own
    pinned: tuple[Pinned, ...]
    containers: tuple[tuple[str, str], ...]  # the name and the cgroup of each that runs on those CPUs

    @property
    def cpus(self) -> Mask:
        return cpulist.union(each.cpus for each in self.pinned)

    def pinned_on(self, cpu: int) -> Pinned:
        return next(each for each in self.pinned if each.cpus >> cpu & 1)


class Owner(NamedTuple):
    kind: str  # container, pod, unit or cgroup
    name: str
    untouched: bool = False

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


def choose(
    grants: Collection[Grant], pools: Pools, exists: Callable[[str], bool], namespace: str, pod: str
) -> Target:
    """`pod` is a name or a uid. `exists` says whether a cgroup does. Raises SetupError."""
    asked = quoted(f"{namespace}/{pod}".lstrip("/"))
    found = [each for each in grants if pod in (each.pod, each.uid) and namespace in ("", each.namespace)]
    if not found:
        raise SetupError(f"pod {asked} has no container here; `bayplan status` lists those that run")
    if len(namespaces := sorted({each.namespace for each in found})) > 1:
        raise SetupError(f"pod {asked} is in the namespaces {', '.join(namespaces)}; name one with -n")
    newest = max(found, key=lambda each: each.since)  # a pod may have been deleted and made anew
    exclusive = [each for each in found if each.uid == newest.uid and each.placement.is_exclusive]
    if not exclusive:
        raise SetupError(
            f"pod {asked} is not pinned, so it has no CPUs to watch{_what_it_shares(pools, newest)}"
        )
    running = sorted((each for each in exclusive if exists(each.workload_cgroup)), key=lambda each: each.name)
    owning = (
        _pinned(pools, each) for each in exclusive if any(each.cpus & it.exclusive_cpus for it in running)
    )
    pinned = tuple(sorted((each for each in owning if each.cpus), key=lambda each: each.name))
    if not pinned:
        raise SetupError(f"no pinned container of pod {asked} is running; try again when one has started")
    containers = tuple((each.name, each.cgroup) for each in running)
    cgroup = newest.pod_cgroup or running[0].cgroup  # a standalone container has no pod
    return Target(newest.namespace, newest.pod, newest.uid, cgroup, pinned, containers)


def _what_it_shares(pools: Pools, grant: Grant) -> str:
    """The end of a sentence, with its remedy."""
    if name := grant.request.named_pool:
        return (
            f": it is in pool {name}, whose CPUs are for all its members; `bayplan status` lists those, "
            "and cpus.bayplan: exclusive asks for CPUs of its own"
        )
    if groups.unit_of(grant):
        return (
            f": locality keeps it on {local_containers.described(pools.machine, grant)}, where all shared "
            "containers may run too; `bayplan explain` shows its settings"
        )
    return "; `bayplan explain` says why"


def _pinned(pools: Pools, grant: Grant) -> Pinned:
    request, cpus = grant.request, grant.cpus & pools.machine.online
    if grant.before_resize:  # other pods may still be on the new CPUs
        cpus &= cpulist.of(grant.before_resize.placement.cpu_order)
    names = [*settings.shown(request), *settings.shown(request.tuning), *request.left_to_runtime]
    has = frozenset(map(settings.public_name, names))
    free = own_cpus.free_of_interrupts(pools, grant)
    housekeeping, others = grant.cpus & ~free if free else 0, cpus & ~own_cpus.housekeeping_core(pools, grant)
    return Pinned(grant.name, cpus, has, housekeeping, grant.virtual is not None, others)


def is_within(cgroups: Iterable[str], ancestor: str) -> bool:
    return bool(ancestor) and any(f"{each}/".startswith(f"{ancestor}/") for each in cgroups)


def owners(grants: Iterable[Grant]) -> dict[str, Owner]:
    """By cgroup."""
    found = {}
    for grant in grants:
        found[grant.pod_cgroup] = Owner("pod", f"{grant.namespace}/{grant.pod}")
        found[grant.cgroup] = Owner("container", grant.label, grant.request.pool == settings.UNTOUCHED)
    found.pop("", None)
    return found


def owner(cgroups: Collection[str], known: dict[str, Owner]) -> Owner:
    """On cgroup v1, a process has a cgroup in each hierarchy. Only some of those name its pod or unit."""
    steps = sorted({step for each in cgroups for step in paths.lineage(each)}, key=lambda it: (-len(it), it))
    for step in steps:
        if step in known:
            return known[step]
    for step in steps:
        if paths.kubepods(step) and (uid := paths.pod_uid(step)):
            return Owner("pod", uid)
    for step in steps:
        if step.endswith((".service", ".scope", ".socket", ".mount", ".swap")):
            return Owner("unit", step.rpartition("/")[2])
    return Owner("cgroup", steps[0] if steps else "/")
