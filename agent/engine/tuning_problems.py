"""Where the kernel does not have a running container's tuning, although no write for it has failed."""

import os
from collections.abc import Iterator, Mapping

from agent.cgroups import read_back
from agent.cgroups.tree import Tree
from agent.engine import exec_cpus, restored
from agent.engine.steps import Steps
from agent.errors import counted
from agent.host import interrupts, power
from agent.placement import own_cpus
from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant
from agent.policy import settings, tuning
from agent.policy.values import listed
from agent.problem import Problem, Reason
from agent.topology.cpulist import Mask

_MOST_NAMED = 8


def problems(steps: Steps) -> Iterator[Problem]:
    tree, pools, applier = steps.environment.tree, steps.environment.pools, steps.applier
    for grant in restored.running(tree, steps.ledger.grants.pinned.values(), steps.environment.now()):
        if read_back.asked(grant):
            message = "it runs without its tuning, since the runtime has not reported its start"
            yield Problem(Reason.TUNING_DRIFTED, message, "`bayplan reconcile` applies it", grant.label)
    yield from _exec_on_any_cpu(steps)
    for grant in steps.ledger.grants.pinned.values():
        if not grant.is_steady:
            continue
        yield from _not_in_effect(tree, pools, grant, has_failed=grant.id in applier.failures)
        yield from _shared_clock(tree, pools, grant)
        yield from _unmoved_interrupts(steps, _free_of_interrupts(pools, grant), "its CPUs", grant.label)
    for pool in steps.plan.tuned_pools():
        if pool.tuning.interrupts != tuning.ON:
            yield from _unmoved_interrupts(steps, pool.cpus, f"the CPUs of pool {pool.name}")


def _free_of_interrupts(pools: Pools, grant: Grant) -> Mask:
    """Without those that CRI-O keeps free."""
    return 0 if grant.request.tuned.interrupts == tuning.ON else own_cpus.free_of_interrupts(pools, grant)


def _unmoved_interrupts(steps: Steps, cpus: Mask, whose: str, container: str = "") -> Iterator[Problem]:
    tree, unmoved = steps.environment.tree, steps.applier.unmoved_interrupts
    if refused := _staying(tree, cpus, unmoved, by_kernel=False):
        causes = listed(sorted({os.strerror(unmoved[it]) for it in refused}), "and")
        yield Problem(
            Reason.INTERRUPT_NOT_MOVED,
            f"the kernel does not move {_named(tree, refused)} off {whose}: {causes}",
            "give the host more CPUs or the device fewer queues, or see the device's driver",
            container,
        )


def about_managed_interrupts(steps: Steps, grant: Grant) -> str:
    """A sentence on those that nobody may move. Most nodes have some, so they are not a problem."""
    tree, pools = steps.environment.tree, steps.environment.pools
    managed = _staying(
        tree, _free_of_interrupts(pools, grant), steps.applier.unmoved_interrupts, by_kernel=True
    )
    if not managed:
        return ""
    return (
        f"the kernel alone places {_named(tree, managed)}, which can still come to its CPUs; "
        "the boot parameter isolcpus=managed_irq,CPUS lessens that"
    )


def _not_in_effect(tree: Tree, pools: Pools, grant: Grant, *, has_failed: bool) -> Iterator[Problem]:
    for name, value in read_back.asked(grant).items():
        is_crios = name in grant.request.left_to_runtime
        if has_failed and not is_crios:
            continue
        found = read_back.difference(tree, pools, grant, name)
        if not found:
            continue
        setting = settings.public_name(name)
        if is_crios:
            message = f"{setting}={value} was left to CRI-O, but the kernel has it as {found}"
            remedy = f"see CRI-O's log, or ask with {setting}.bayplan in place of CRI-O's annotation"
            yield Problem(Reason.CRIO_DID_NOT_APPLY, message, remedy, grant.label)
        else:
            source = "an operator set" if name in grant.set_by_operator else "it asked for"
            message = f"{source} {setting}={value}, but the kernel has it as {found}"
            remedy = "`bayplan reconcile` repairs that; look for another program that tunes its CPUs"
            yield Problem(Reason.TUNING_DRIFTED, message, remedy, grant.label)


def _exec_on_any_cpu(steps: Steps) -> Iterator[Problem]:
    """Its runtime may have been replaced, or the wrapper taken out."""
    environment, under_crio = steps.environment, steps.ledger.node_state.runtime.is_crio
    for grant in filter(exec_cpus.asks, steps.ledger.grants.on_exclusive_cpus()):
        if grant.phase != STARTED or grant.id in steps.applier.failures:
            continue
        why = exec_cpus.obstacle(environment, grant, under_crio=under_crio)
        if not (why or exec_cpus.avoided(environment.run_dir, grant.id)):
            why = "the wrapper has not been told its CPUs; `bayplan reconcile` repairs that"
        if why:
            cause, _, remedy = why.rpartition("; ")
            message = f"its probes and exec can run on all its CPUs: {cause}"
            yield Problem(Reason.TUNING_DRIFTED, message, remedy, grant.label)


def _shared_clock(tree: Tree, pools: Pools, grant: Grant) -> Iterator[Problem]:
    """A CPU that came online after the grant may share a clock with the container's."""
    asked = grant.tuning
    if not (asked.governor or any(asked.frequency)):
        return
    if found := power.obstacle(tree.host_root, asked, grant.cpus & pools.machine.online):
        name, why = found
        message = f"{settings.public_name(name)} no longer fits the machine: {why}"
        yield Problem(Reason.LAYOUT_BROKEN, message, container=grant.label)


def _staying(tree: Tree, cpus: Mask, unmoved: Mapping[int, int], *, by_kernel: bool) -> list[int]:
    if not cpus:
        return []
    return [
        number
        for number, code in sorted(unmoved.items())
        if (code in interrupts.PLACED_BY_KERNEL) == by_kernel
        and interrupts.reaches(tree.host_root, number, cpus)
    ]


def _named(tree: Tree, numbers: list[int]) -> str:
    names = [interrupts.described(tree.host_root, number) for number in numbers[:_MOST_NAMED]]
    if len(numbers) > _MOST_NAMED:
        names.append(counted(len(numbers) - _MOST_NAMED, "other"))
    return f"{'interrupt' if len(numbers) == 1 else 'interrupts'} {listed(names, 'and')}"
