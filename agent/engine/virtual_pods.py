"""Virtual pods: those under gVisor or Kata, whose workload is not in their containers' cgroups.

All of such a pod runs in its sandbox. Only the pod's quota bounds that, and only the pod's cpuset places it.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from agent.cgroups.tree import CPUS, Tree, read_mask
from agent.environment import Environment
from agent.hooks import sandboxes
from agent.placement import gpu_nodes
from agent.placement.groups import Plan
from agent.placement.ledger import Ledger
from agent.placement.records import STARTED, Grant, Virtual
from agent.policy.settings import SHARED
from agent.problem import Problem, Reason
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Container

# What an ordinary pod runs outside its containers: the sandbox's idle process, and CRI-O's monitors.
_ORDINARY_PROGRAMS = (b"", b"pause", b"pod", b"catatonit", b"conmon", b"conmonrs")


# Which pods are virtual


def recognized(environment: Environment, ledger: Ledger, container: Container) -> Container:
    """The container, with `pod.virtual` set if its pod is."""
    pod = container.pod
    if pod.sandbox not in ledger.grants.virtual and not environment.is_virtual(pod):
        return container
    return container._replace(pod=pod._replace(virtual=True))


def note_listed(ledger: Ledger, containers: Iterable[Container]) -> None:
    """In a transaction, for `recognized` containers. An earlier release's grants do not record this."""
    for container in containers:
        if container.pod.virtual and (grant := ledger.grants.rows.get(container.id)):
            virtual = Virtual(container.throttled)
            ledger.grants.put(grant.id, grant._replace(virtual=virtual, overhead=container.pod.overhead))


def note_by_kernel(tree: Tree, ledger: Ledger, grants: Iterable[Grant]) -> None:
    """In a transaction: finds the virtual pods that nothing else has shown to be, by where they run."""
    for grant in list(grants):
        if grant.phase != STARTED or grant.virtual or tree.threads(grant.cgroup):
            continue
        of_pod = [each for each in ledger.grants.rows.values() if each.sandbox == grant.sandbox]
        if _runs_outside_containers(tree, grant, of_pod):
            for each in of_pod:
                ledger.grants.put(each.id, each._replace(virtual=each.virtual or Virtual()))


def _runs_outside_containers(tree: Tree, grant: Grant, of_pod: list[Grant]) -> bool:
    if not tree.exists(grant.pod_cgroup) or any(tree.threads(each.cgroup) for each in of_pod):
        return False
    programs = (sandboxes.program(tree.host_root, thread) for thread in tree.threads(grant.pod_cgroup))
    has_workload = any(name not in _ORDINARY_PROGRAMS for name in programs)
    return has_workload or sandboxes.is_virtual(tree.host_root, grant.sandbox, pid=0)


# Their cpusets


def wanted(tree: Tree, plan: Plan, ledger: Ledger, name: str, in_force: Mapping[str, str]) -> dict[str, Mask]:
    """Values for the files CPUS or MEMS, each cgroup before its children.

    A cgroup below the pod's that has a list of its own gets the pod's. On cgroup v1 the pod's could not be
    narrowed otherwise, and on v2 an old list there would keep the sandbox off its CPUs.
    """
    choose = _cpus if name == CPUS else _mems
    values = {}
    for cgroup, grants in _by_pod_cgroup(ledger).items():
        mask = choose(plan, grants)
        for each in tree.walk(cgroup) if mask else ():
            path = tree.file(each, name)
            # On cgroup v1 a list is empty once all its CPUs have gone offline.
            if each == cgroup or path in in_force or tree.mask(each, name):
                values[path] = mask
    # Cgroup v1 does not take the original list back once one of its CPUs has been offline.
    if name == CPUS and (plan.off_slices or plan.named or tree.version == 1):
        idle = _without_containers(tree, ledger, [path for path in in_force if path not in values])
        for path in sorted(idle, key=len):
            values[path] = _within_parent(tree, path, plan.cpusets[SHARED], values)
    return values


def _within_parent(tree: Tree, path: str, cpus: Mask, values: Mapping[str, Mask]) -> Mask:
    if tree.version != 1:
        return cpus
    above = f"{os.path.dirname(os.path.dirname(path))}/{CPUS}"
    allowed = values.get(above) or read_mask(above)
    return cpus & allowed or allowed


def _without_containers(tree: Tree, ledger: Ledger, paths: list[str]) -> list[str]:
    """A sandbox runs on while its containers restart, and must stay off pinned CPUs meanwhile."""
    if not paths:
        return []
    in_use = {f"{tree.folder(g.pod_cgroup)}/" for g in ledger.grants.rows.values() if g.pod_cgroup}
    return [path for path in paths if not path.startswith(tuple(in_use)) and os.path.exists(path)]


def with_present(values: Mapping[str, Mask]) -> dict[str, Mask]:
    """A step between for cgroup v1, where a child may never have anything that its parent lacks."""
    return {path: mask | read_mask(path) for path, mask in values.items()}


def _by_pod_cgroup(ledger: Ledger) -> dict[str, list[Grant]]:
    found = defaultdict(list)
    for grants in ledger.grants.virtual.values():
        for grant in grants.values():
            found[grant.pod_cgroup].append(grant)
    return found


def _cpus(plan: Plan, grants: list[Grant]) -> Mask:
    """Empty if one of its containers is not bayplan's to place."""
    cpusets = [plan.listed(grant) for grant in grants]
    if not all(cpusets):
        return 0
    # The sandbox's own work must not come out of the CPUs that its containers have requested.
    if any(grant.cpus and grant.overhead for grant in grants):
        cpusets.append(plan.cpusets[SHARED])
    return cpulist.union(cpusets)


def _mems(plan: Plan, grants: list[Grant]) -> Mask:
    """Empty unless all its memory is bound."""
    nodes = [gpu_nodes.cpuset_mems(plan.pools.machine, grant) for grant in grants]
    return cpulist.union(nodes) if all(nodes) else 0


# What is wrong with them


def problems(tree: Tree, plan: Plan, ledger: Ledger) -> Iterator[Problem]:
    for cgroup, grants in _by_pod_cgroup(ledger).items():
        planned, pod = _cpus(plan, grants), f"{grants[0].namespace}/{grants[0].pod}"
        started = [grant for grant in grants if grant.phase == STARTED]
        if not (planned and started and tree.exists(cgroup)):
            continue
        listed = tree.mask(cgroup, CPUS)
        if listed != planned:
            has = cpulist.named("CPU", listed) if listed else "any CPU"
            message = f"its pod's cpuset has {has} in place of {cpulist.render(planned)}"
            yield Problem(Reason.CPUSET_DRIFTED, message, "`bayplan reconcile` repairs that", pod)
        if (
            (plan.off_slices or any(plan.named.values()))
            and all(g.keeps_cpuset for g in grants)
            and not tree.threads(cgroup)
        ):
            yield Problem(
                Reason.SANDBOX_NOT_CONFINED,
                "its sandbox runs outside its pod's cgroup, so nothing keeps it off pinned CPUs",
                "set sandbox_cgroup_only in Kata's configuration, or give the pod a CPU limit",
                pod,
            )
        for grant in started:
            if grant.cpus:
                yield from _of_pinned(plan, grant, grants, planned)
            elif grant.request.named_pool and planned != plan.listed(grant):
                yield Problem(
                    Reason.SANDBOX_NOT_CONFINED,
                    f"it is a member of pool {grant.request.named_pool}, but it runs with its whole sandbox "
                    f"on {cpulist.render(planned)}",
                    "put all of its pod's containers in the pool",
                    grant.label,
                )


def _of_pinned(plan: Plan, grant: Grant, of_pod: list[Grant], pod_cpus: Mask) -> Iterator[Problem]:
    if pod_cpus != plan.cpuset(grant):
        yield Problem(
            Reason.SANDBOX_NOT_CONFINED,
            f"no other pod runs on its {cpulist.named('CPU', grant.cpus)}, but it runs with its whole "
            f"sandbox on {cpulist.render(pod_cpus)}",
            "run it as its pod's only container and without pod overhead, or ask for shared CPUs",
            grant.label,
        )
    if grant.keeps_cpuset and not all(each.keeps_cpuset for each in of_pod):
        yield Problem(
            Reason.SANDBOX_NOT_CONFINED,
            "its quota was removed, so Kata does not count its CPUs into the size of its machine",
            "create the pod again",
            grant.label,
        )
