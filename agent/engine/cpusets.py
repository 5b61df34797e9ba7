"""Containers' cpusets as the kernel has them. Under NRI, the runtime is the first to write them."""

import contextlib
import logging
import os
from collections.abc import Iterable

from agent import files
from agent.cgroups.tree import CPUS, MEMS, Tree
from agent.engine.updates import ContainerUpdate
from agent.host import attributes
from agent.placement import own_cpus
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import Grant
from agent.state.undo import Undo
from agent.topology import cpulist
from agent.workload import Container

log = logging.getLogger(__name__)


def observed(tree: Tree, container: Container) -> Container:
    """The container with the kernel's word for its cpuset. A runtime's can be out of date."""
    cpus = tree.mask(container.cgroup, CPUS)
    if not cpus or cpus == container.cpus:
        return container
    return container._replace(cpus=cpus, mems=tree.mask(container.cgroup, MEMS))


def in_effect(tree: Tree, ledger: Ledger, container: Container) -> Container:
    """Below a narrowed slice, a container runs on less than its cpuset lists."""
    if container.cpus and os.path.dirname(container.pod.cgroup) in ledger.node_state.slices:
        return container._replace(cpus=tree.effective(container.cgroup, CPUS) or container.cpus)
    return container


def difference(tree: Tree, grant: Grant, order: ContainerUpdate) -> str:
    """How a container's cgroups differ from its order, as the end of a sentence. Empty if they do not."""
    layers = tree.layers(grant.cgroup)
    for name, noun, wanted in (CPUS, "CPU", order.cpus), (MEMS, "memory node", order.mems):
        texts = [files.read(tree.file(layer, name)) for layer in layers] if wanted else []
        masks = [cpulist.parse(text) for text in texts if text is not None]
        # A layer with an empty list goes by the one above it.
        for mask in [mask for mask in masks if mask] or masks[:1]:
            if mask != wanted:
                has = cpulist.named(noun, mask) if mask else f"any {noun}"
                return f"its cpuset has {has} in place of {cpulist.render(wanted)}"
    return ""


def write(tree: Tree, undo: Undo, due: Iterable[tuple[Grant, ContainerUpdate]]) -> None:
    """Moves containers at once, without their runtime."""
    values = {
        tree.file(layer, name): cpulist.render(mask)
        for grant, order in due
        for layer in tree.layers(grant.cgroup)
        for name, mask in ((CPUS, order.cpus), (MEMS, order.mems))
        if mask and mask != tree.mask(layer, name)
    }
    if tree.version == 2:  # on v1, systemd leaves cpusets alone
        with contextlib.suppress(OSError):  # better moved until a reload than not at all
            attributes.announce(undo, values)
    for path, value in values.items():
        try:
            files.set_attribute(path, value)
        except OSError as error:
            if os.path.exists(path):
                log.error("cannot write %s to %s: %s", value, path, error.strerror)


def shortfall(tree: Tree, pools: Pools, grant: Grant) -> str:
    """The kernel takes a cpuset that the cgroups above cannot grant, and runs the container elsewhere."""
    effective = tree.effective(grant.cgroup, CPUS) if grant.placement.cpu_order else 0
    if effective and (missing := own_cpus.running(pools, grant) & ~effective):
        return (
            f"the kernel does not let it onto its {cpulist.named('CPU', missing)}; look for a cpuset above "
            f"{grant.cgroup} that lacks them, or a partition that has them"
        )
    return ""
