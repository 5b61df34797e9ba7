"""Refuses the settings that this machine cannot honour, before anything is changed."""

import os

from agent.cgroups import partitions, rt_runtime
from agent.cgroups.tree import Tree
from agent.engine import exec_cpus
from agent.environment import Environment
from agent.errors import Refusal
from agent.host import device_nodes, interrupts, power
from agent.placement import own_cpus
from agent.placement.ledger import Ledger
from agent.placement.records import STARTED, Grant
from agent.policy import settings, tuning
from agent.policy.tuning import Tuning

_VIRTUAL = "its runtime handler is virtual, so its workload is not in its cgroup; drop the setting"
_ONE_CORE = "housekeeping takes one core, and it has no other; request more CPUs"


def check(environment: Environment, ledger: Ledger, grant: Grant) -> None:
    if not environment.has_host:
        return
    found = _for_keys(environment.tree, grant) if grant.request.cgroup_keys else None
    if not found and grant.cpus and grant.tuning != tuning.NONE:
        found = _for_tuning(environment, ledger, grant)
    if not found and grant.request.named_pool:
        found = _for_pool(environment, ledger, grant.request.named_pool)
    if not found and exec_cpus.asks(grant) and (why := _for_exec(environment, ledger, grant)):
        found = "exec_cpus", why
    if found:
        name, why = found
        pool = grant.request.named_pool
        origin = grant.request.origins.get(name, f"pool {pool}" if pool else "its request")
        origin = "`bayplan tune`" if name in grant.set_by_operator else origin
        raise Refusal(f"{settings.public_name(name)} ({origin}) is not possible: {why}")


def check_user_namespace(environment: Environment, grant: Grant) -> None:
    """No device node can be made there. So the runtime binds the host's node of the same path, as it is."""
    for device in grant.devices if environment.has_host else ():
        on_host = environment.device(device.path)
        if on_host is None or on_host.number != device.number:
            why = "it can only have the path that it has on the node; ask for it under that path"
        elif not device_nodes.is_open_to_all(environment.root, on_host.path):
            why = "it keeps the node's owner and mode; give it mode 0666 on the node, with a udev rule"
        else:
            continue
        raise Refusal(
            f"device {device.path} is not possible in a user namespace (hostUsers: false), where {why}"
        )


def _for_keys(tree: Tree, grant: Grant) -> tuple[str, str] | None:
    if tree.version == 1:
        return "cgroup", "this node runs cgroup v1; drop the setting, or boot the node with cgroup v2"
    for key in grant.request.cgroup_keys if tree.exists(grant.pod_cgroup) else ():
        if not os.path.exists(tree.file(grant.pod_cgroup, key)):
            return "cgroup", f"this node's cgroups have no {key}; correct the name, or enable its controller"
    return None


def _for_pool(environment: Environment, ledger: Ledger, name: str) -> tuple[str, str] | None:
    """Only where the member changes its pool: as the first, or since the pool grows for it."""
    row = ledger.named_pools.rows.get(name)
    if row is None or name not in ledger.named_pools.before:
        return None
    root, cpus = environment.tree.host_root, ledger.named_pools.cpus(name)
    return _for_interrupts(root, row.tuning) or power.obstacle(root, row.tuning, cpus, is_pool=True)


def _for_interrupts(root: str, asked: Tuning) -> tuple[str, str] | None:
    if asked.interrupts != tuning.ON and not os.path.exists(path := interrupts.default_file(root)):
        return "interrupts", f"this node has no {path}; drop the setting"
    return None


def _for_exec(environment: Environment, ledger: Ledger, grant: Grant) -> str:
    if grant.virtual:
        return _VIRTUAL
    if not own_cpus.free_of_exec(environment.pools, ledger, grant._replace(before_resize=None)):
        return f"{_ONE_CORE}, or add plus-shared"
    if grant.phase != STARTED:
        return exec_cpus.obstacle_to_creation(environment, grant)
    # For one that is pinned already, a refusal would mend nothing.
    if environment.applies and grant.before_resize and not grant.before_resize.placement.is_exclusive:
        return exec_cpus.obstacle(environment, grant, under_crio=ledger.node_state.runtime.is_crio)
    return ""


def _for_tuning(environment: Environment, ledger: Ledger, grant: Grant) -> tuple[str, str] | None:
    tree, pools, asked = environment.tree, environment.pools, grant.tuning
    if grant.virtual and (asked.private or asked.realtime.policy):
        name = "host_processes" if asked.load_balancing else "load_balancing"
        return name if asked.private else "realtime", _VIRTUAL
    unbalanced = 0 if asked.load_balancing else own_cpus.running(pools, grant) & ~pools.machine.isolated
    if unbalanced and tree.version == 2 and not partitions.available(tree, grant.cgroup):
        return "load_balancing", partitions.UNAVAILABLE
    if found := _for_interrupts(tree.host_root, asked):
        return found
    if asked.interrupts == tuning.HOUSEKEEPING and not own_cpus.free_of_interrupts(pools, grant):
        return "interrupts", _ONE_CORE
    if found := power.obstacle(tree.host_root, asked, grant.cpus & pools.machine.online):
        return found
    others = sum(g.request.tuned.realtime_budget for g in ledger.grants.pinned.values() if g.id != grant.id)
    return rt_runtime.obstacle(tree, environment.undo, asked, others) if tree.version else None
