"""Reads from the kernel which of its tuning a running container has already."""

from agent import files
from agent.cgroups import partitions, rt_runtime, shield, v1
from agent.cgroups.tree import CPUS, Tree
from agent.engine import exec_cpus
from agent.environment import Environment
from agent.host import interrupts, kernel_work, power, threads
from agent.placement import own_cpus
from agent.placement.records import Grant
from agent.policy import settings, tuning
from agent.policy.tuning import Tuning
from agent.topology import cpulist
from agent.topology.cpulist import Mask

_HOST_CGROUP = "/system.slice"


def of(environment: Environment, grant: Grant) -> Tuning:
    """Its request's tuning, with the default for each setting that the kernel does not show."""
    asked = grant.request.tuning
    kept = {name: getattr(asked, name) for name in settings.shown(asked) if _is_set(environment, grant, name)}
    return Tuning(**kept)


def kept_from_interrupts(root: str, cpus: Mask) -> Mask:
    """Those of the CPUs that new interrupts do not come to."""
    default = interrupts.default(root)
    return cpus & ~default if default else 0


def _is_set(environment: Environment, grant: Grant, name: str) -> bool:
    tree, pools, asked = environment.tree, environment.pools, grant.request.tuning
    cpus = own_cpus.running(pools, grant)
    match name:
        case "load_balancing":
            return not cpus & ~pools.machine.isolated or _is_unbalanced(tree, grant)
        case "host_processes":
            return _is_private(tree, grant, cpus)
        case "interrupts":
            return bool(kept_from_interrupts(tree.host_root, cpus))
        case "kernel_work":  # by the masks, since a new thread may have come back
            return not kernel_work.reaching(tree.host_root, (), cpus)
        case "exec_cpus":
            return not exec_cpus.obstacle(environment, grant, under_crio=False)
        case "realtime":
            return str(asked.realtime) in map(threads.scheduling, tree.threads(grant.cgroup))
        case "realtime_budget":
            budget = rt_runtime.actual(tree, grant.cgroup)
            return budget is not None and budget >= asked.realtime_budget
        case "frequency":
            return _has_frequency(tree.host_root, asked.frequency, cpus)
    return power.actual(tree.host_root, name, cpus) == settings.show(name, getattr(asked, name))


def _partition(tree: Tree, grant: Grant) -> str:
    """Its kind. One that the kernel has marked invalid counts, and is repaired."""
    return (files.read(tree.file(grant.cgroup, partitions.PARTITION)) or "").partition(" ")[0]


def _is_unbalanced(tree: Tree, grant: Grant) -> bool:
    if tree.version == 1:
        return files.read(tree.file(grant.cgroup, v1.FLAG)) == "0"
    return _partition(tree, grant) == partitions.ISOLATED


def _is_private(tree: Tree, grant: Grant, cpus: Mask) -> bool:
    if _partition(tree, grant) in (partitions.ROOT, partitions.ISOLATED):
        return True
    host = tree.mask(shield.HOST_CPUSET if tree.version == 1 else _HOST_CGROUP, CPUS)
    return bool(host) and not host & cpus


def _has_frequency(root: str, asked: tuning.Frequency, cpus: Mask) -> bool:
    """A driver may round to a step of its own, which is taken to be within a twentieth."""
    for cpu in cpulist.members(cpus):
        for wanted, actual in zip(asked, power.frequency_of(root, cpu), strict=True):
            if wanted and abs(actual - wanted) > wanted / 20:
                return False
    return True
