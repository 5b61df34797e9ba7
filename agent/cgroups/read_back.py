"""A running container's tuning as the kernel has it, whether bayplan or CRI-O was to apply it."""

import re

from agent import files
from agent.cgroups import partitions, rt_runtime, shield, v1
from agent.cgroups.tree import CPUS, Tree
from agent.host import interrupts, kernel, kernel_work, power, threads
from agent.placement import own_cpus
from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant
from agent.policy import settings, tuning
from agent.policy.values import listed
from agent.topology.cpulist import Mask, parse_hex, render, union

# A driver rounds a frequency, a budget may be the machine's, and a workload may choose another policy.
_NOT_COMPARABLE = ("frequency", "realtime", "realtime_budget")


def asked(grant: Grant) -> dict[str, str]:
    """Each tuning setting that it or an operator has asked for, as an annotation would spell the value."""
    return settings.shown(grant.request.tuning) | grant.set_by_operator | dict(grant.request.left_to_runtime)


def actual(tree: Tree, pools: Pools, grant: Grant, name: str) -> str:
    """Empty if the kernel does not say, or if the container does not run on CPUs of its own."""
    root, cpus = tree.host_root, _cpus_to_read(tree, pools, grant)
    if not cpus:
        return ""
    match name:
        case "load_balancing":
            return _off_unless(_balanced(tree, pools, grant, cpus))
        case "host_processes":
            status = files.read(f"{root.rstrip('/')}/proc/1/status") or ""
            match = re.search(r"^Cpus_allowed:\s*(\S+)", status, re.MULTILINE)
            return _off_unless(parse_hex(match[1]) & cpus) if match else ""
        case "interrupts":
            free = own_cpus.free_of_interrupts(pools, grant)
            if left := interrupts.reaching(root, free):
                return f"{len(left)} left"
            return tuning.OFF if free == grant.cpus else tuning.HOUSEKEEPING
        case "kernel_work":
            work = kernel_work.reaching(root, shield.root_threads(tree), grant.cpus)
            return f"on for {listed(work, 'and')}" if work else tuning.OFF
        case "plus_shared":
            return tuning.ON if tree.mask(grant.cgroup, CPUS) & ~grant.cpus else tuning.OFF
        case "realtime":
            policies = map(threads.scheduling, tree.threads(tree.innermost(grant.cgroup)))
            return ", ".join(dict.fromkeys(filter(None, policies)))
        case "realtime_budget":
            budget = rt_runtime.actual(tree, grant.cgroup)
            return "" if budget is None else settings.show(name, budget)
        case "wake_latency" | "governor" | "frequency":
            return power.actual(root, name, cpus)
    return ""


def difference(tree: Tree, pools: Pools, grant: Grant, name: str) -> str | None:
    """What the kernel has in place of a setting. Empty if the setting is in effect, None if nothing tells."""
    if name in _NOT_COMPARABLE or not _cpus_to_read(tree, pools, grant):
        return None
    if name == "interrupts":  # by the default, since some interrupts cannot move and CRI-O moves none
        default = interrupts.default(tree.host_root) & pools.machine.online
        cpus = default & own_cpus.free_of_interrupts(pools, grant)
        return _off_unless(cpus) if cpus else ""
    found = actual(tree, pools, grant, name)
    if not found:
        return None
    return "" if found == asked(grant)[name] else found


def is_balanced(tree: Tree, pools: Pools, grant: Grant) -> bool | None:
    """Whether the scheduler balances any of its own CPUs. None unless it runs on any."""
    cpus = _cpus_to_read(tree, pools, grant)
    return bool(_balanced(tree, pools, grant, cpus)) if cpus else None


def _cpus_to_read(tree: Tree, pools: Pools, grant: Grant) -> Mask:
    runs = grant.cpus and grant.phase == STARTED and tree.exists(grant.cgroup)
    return own_cpus.running(pools, grant) if runs else 0


def _balanced(tree: Tree, pools: Pools, grant: Grant, cpus: Mask) -> Mask:
    """By the scheduler's domains, or on a kernel that does not show them, by the cpusets."""
    if (in_domains := kernel.balanced(tree.host_root)) is not None:
        return cpus & in_domains
    cpus &= ~pools.machine.isolated
    if cpus and tree.version == 1:
        with_flag = (it for it in tree.walk("/") if files.read(tree.file(it, v1.FLAG)) == "1")
        return cpus & union(tree.mask(cgroup, CPUS) for cgroup in with_flag)
    for cgroup in tree.walk(grant.cgroup):  # CRI-O's partition may be below the container's cgroup
        if files.read(tree.file(cgroup, partitions.PARTITION)) == partitions.ISOLATED:
            cpus &= ~tree.mask(cgroup, CPUS)
    return cpus


def _off_unless(cpus: Mask) -> str:
    return f"on for {render(cpus)}" if cpus else tuning.OFF
