"""Compares containers' cpusets, as the kernel has them, with the plan."""

import os

from agent import files
from agent.cgroups.tree import CPUS, MEMS, Tree
from agent.engine.pending_updates import ContainerUpdate
from agent.placement import own_cpus
from agent.placement.pools import Pools
from agent.placement.records import Grant
from agent.problem import Problem, Reason
from agent.topology import cpulist, sysfs
from agent.workload import Container


def in_effect(tree: Tree, slices: tuple[str, ...], container: Container) -> Container:
    """Below a narrowed slice, a container runs on less than its cgroup lists."""
    if container.pod.virtual:
        return _in_its_sandbox(tree, container)
    if container.cpus and os.path.dirname(container.pod.cgroup) in slices:
        return container._replace(cpus=tree.effective(container.cgroup, CPUS) or container.cpus)
    return container


def _in_its_sandbox(tree: Tree, container: Container) -> Container:
    """Its pod's cgroup has its memory nodes, and the CPUs of all the pod's containers.

    Its spec says which of those are its own. But without a quota it gets no updates, so that may be old.
    """
    pod, listed = container.pod, container.cpus
    if listed:
        container = container._replace(mems=tree.mask(pod.cgroup, MEMS))
    of_pod = tree.effective(pod.cgroup, CPUS) if listed or tree.mask(pod.cgroup, CPUS) else 0
    if not of_pod or (pod.guaranteed and (container.throttled or listed & of_pod == listed != 0)):
        return container
    return container._replace(cpus=(listed & of_pod if container.throttled else 0) or of_pod)


def difference(tree: Tree, grant: Grant, update: ContainerUpdate) -> str:
    """How a container's cgroups differ from its update, as the end of a sentence. Empty if they do not."""
    layers = [] if grant.virtual else tree.layers(grant.cgroup)
    for name, noun, wanted in (CPUS, "CPU", update.cpus), (MEMS, "memory node", update.mems):
        texts = [files.attribute(tree.file(layer, name)) for layer in layers] if wanted else []
        masks = [cpulist.parse(text) for text in texts if text is not None]
        # A layer with an empty list goes by the one above it.
        for mask in [mask for mask in masks if mask] or masks[:1]:
            means_all_cpus = not mask and name == CPUS and wanted == sysfs.online(tree.host_root)
            if mask != wanted and not means_all_cpus:
                has = cpulist.named(noun, mask) if mask else f"any {noun}"
                return f"its cpuset has {has} in place of {cpulist.render(wanted)}"
    return ""


def missing_cpus(tree: Tree, pools: Pools, grant: Grant) -> Problem | None:
    """The kernel takes a cpuset that the cgroups above cannot grant, and runs the container elsewhere."""
    effective = tree.effective(grant.workload_cgroup, CPUS) if grant.placement.cpu_order else 0
    missing = own_cpus.running(pools, grant) & ~effective if effective else 0
    if not missing:
        return None
    return Problem(
        Reason.CPUS_NOT_EFFECTIVE,
        f"the kernel does not let it onto its {cpulist.named('CPU', missing)}",
        f"look for a cpuset above {grant.cgroup} that lacks them, or a partition that has them",
        grant.label,
    )
