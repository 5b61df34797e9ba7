"""What a container has requested, what it was granted, and what the kernel says that it has."""

from collections.abc import Iterator

from agent import files
from agent.cgroups import read_back
from agent.cgroups.tree import CPUS, MEMS, Tree
from agent.gen.rpc.bayplan.v1 import Setting
from agent.host import kernel
from agent.placement import gpu_nodes
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import STARTED, Grant
from agent.policy import settings
from agent.topology.cpulist import render


def compare(tree: Tree, pools: Pools, ledger: Ledger, grant: Grant) -> Iterator[Setting]:
    request = grant.request
    layers = tree.layers(grant.workload_cgroup) if grant.phase == STARTED else []
    inner = layers[-1] if layers else ""
    whole, fraction = divmod(request.size.millicpus, 1000)
    yield Setting(
        "cpus",
        f"{request.size.millicpus}m" if fraction else str(whole),
        render(ledger.plan(pools).cpuset(grant)) or "any",
        render(tree.effective(inner, CPUS)),
    )
    if grant.placement.mems:
        mems = grant.placement.mems | gpu_nodes.of_grant(pools.machine, grant)
        yield Setting("memory-nodes", request.numa, render(mems), render(tree.effective(inner, MEMS)))
    own, by_operator = settings.shown(request.tuning), grant.set_by_operator
    for name, value in read_back.asked(grant).items():
        if name in request.left_to_runtime:
            in_effect = read_back.difference(tree, pools, grant, name) == ""
            granted = "by CRI-O" if in_effect else "left to CRI-O"
        elif request.pinned:
            granted = value
        else:
            granted = "skipped"
        requested = own.get(name, "") if name in by_operator else value
        actual = read_back.actual(tree, pools, grant, name)
        yield Setting(settings.public_name(name), requested, granted, actual, name in by_operator)
    for key, value in request.cgroup_keys.items():
        in_file = files.read(tree.file(inner, key)) if inner else None
        yield Setting(key, value, value, in_file or "")
    if request.rlimits:
        first = tree.threads(inner)[:1] if inner else []
        limits = kernel.rlimits(tree.host_root, first[0]) if first else {}
        for kind, limit in sorted(request.rlimits.items()):
            yield Setting(kind, str(limit), str(limit), limits.get(kind, ""))
