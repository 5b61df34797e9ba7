"""The share of a CPU's time that real-time threads may take.

Only cgroup v1 on a kernel with CONFIG_RT_GROUP_SCHED has one for each cgroup, and there no thread can be
real-time without it. Other kernels have one for the whole machine, which can be raised but not made a
container's own.
"""

import os
from collections.abc import Mapping

from agent import files
from agent.cgroups import paths
from agent.cgroups.tree import Tree
from agent.host import attributes
from agent.policy.tuning import Tuning
from agent.state.undo import Undo

KIND = attributes.Kind("budgets")
_RUNTIME = "cpu.rt_runtime_us"


def _is_per_cgroup(tree: Tree) -> bool:
    return tree.version == 1 and os.path.exists(tree.file("/", _RUNTIME))


def _machine_wide_file(tree: Tree) -> str:
    return os.path.join(tree.host_root, "proc/sys/kernel/sched_rt_runtime_us")


def _period(path: str) -> int:
    return int(files.read(path.removesuffix("runtime_us") + "period_us") or 1_000_000)


def _percent(path: str, runtime: str | None) -> int | None:
    if not runtime:
        return None
    return 100 if runtime == "-1" else 100 * int(runtime) // _period(path)


def obstacle(tree: Tree, undo: Undo, asked: Tuning, others: int) -> tuple[str, str] | None:
    """The setting that is not possible, and why. `others` is the sum of the other containers' budgets."""
    budget = asked.realtime_budget
    if _is_per_cgroup(tree) and asked.realtime.policy and not budget:
        return "realtime", "this kernel gives a cgroup no real time without a budget; set realtime-budget"
    if not budget:
        return None
    path = tree.file("/", _RUNTIME) if _is_per_cgroup(tree) else _machine_wide_file(tree)
    if (limit := _percent(path, attributes.original(undo, KIND, path))) is None:
        return "realtime_budget", f"this node has no {path}; drop the setting"
    if _is_per_cgroup(tree) and budget > limit - others:
        return "realtime_budget", f"the node's containers share {limit}% and have {others}%; ask for less"
    if not _is_per_cgroup(tree) and budget < limit:
        return "realtime_budget", f"this kernel has one budget of {limit}% for all; ask for that or more"
    return None


def wanted(tree: Tree, undo: Undo, budgets: Mapping[str, int]) -> dict[str, str]:
    """`budgets` are by cgroup. A parent's has to cover the sum of its children's, whatever their CPUs."""
    shares: dict[str, int] = {}
    if budgets and not _is_per_cgroup(tree):
        shares[_machine_wide_file(tree)] = max(budgets.values())
    else:
        for cgroup, budget in budgets.items():
            for path in (tree.file(step, _RUNTIME) for step in paths.lineage(cgroup)):
                shares[path] = shares.get(path, 0) + budget
    return {
        path: "-1" if share == 100 else str(_period(path) * share // 100)
        for path, share in shares.items()
        if (had := _percent(path, attributes.original(undo, KIND, path))) is not None and had < share
    }


def actual(tree: Tree, cgroup: str) -> int | None:
    path = tree.file(cgroup, _RUNTIME) if _is_per_cgroup(tree) else _machine_wide_file(tree)
    return _percent(path, files.read(path))
