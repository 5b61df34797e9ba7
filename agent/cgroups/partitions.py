"""Isolated cpuset partitions, which is how cgroup v2 turns load balancing off.

A container's cgroup is deep in the tree, so its partition is a remote one: every ancestor must list its CPUs
in cpuset.cpus.exclusive. Those lists are shared with other containers, and with CRI-O, so only bayplan's own
CPUs are ever added or taken away.
"""

import os
from collections.abc import Mapping

from agent import files
from agent.cgroups import paths
from agent.cgroups.tree import Tree, read_mask
from agent.state.undo import Record, Undo
from agent.topology import cpulist
from agent.topology.cpulist import Mask

EXCLUSIVE = "cpuset.cpus.exclusive"
PARTITION = "cpuset.cpus.partition"
FILES = (EXCLUSIVE, PARTITION)
MEMBER, ISOLATED = "member", "isolated"


def obstacle(tree: Tree, pod_cgroup: str) -> str:
    """Why this host cannot make a partition for a pod, as the end of a sentence."""
    if tree.version != 2:
        return "this node runs cgroup v1; boot it with cgroup v2"
    top = paths.lineage(pod_cgroup)[0] if pod_cgroup else ""
    if os.path.exists(tree.file(top, "cpuset.cpus")) and not os.path.exists(tree.file(top, EXCLUSIVE)):
        return f"this node's kernel has no {EXCLUSIVE}; use Linux 6.7 or later"
    return ""


def converge(tree: Tree, undo: Undo, wanted: Mapping[str, Mask]) -> dict[str, str]:
    """Makes `wanted` (CPUs by cgroup) the only partitions of bayplan's. Returns the failures by cgroup."""
    failures = _arrange(tree, undo, wanted)
    if failures:
        # An invalid partition whose cgroup is removed takes its CPUs with it until the next reboot.
        _arrange(tree, undo, {cgroup: cpus for cgroup, cpus in wanted.items() if cgroup not in failures})
    return failures


def _arrange(tree: Tree, undo: Undo, wanted: Mapping[str, Mask]) -> dict[str, str]:
    lists: dict[str, Mask] = {}
    for cgroup, cpus in wanted.items():
        for step in paths.lineage(cgroup):
            path = tree.file(step, EXCLUSIVE)
            lists[path] = lists.get(path, 0) | cpus
    leaves = {tree.file(cgroup, PARTITION) for cgroup in wanted}
    _withdraw(undo, lists, leaves)

    records: dict[str, Record | None] = dict.fromkeys(leaves, Record(MEMBER, ISOLATED))
    for path, cpus in lists.items():
        records[path] = Record("", cpulist.render(cpus | _ours(undo, path)))
    undo.write(records)
    return {cgroup: why for cgroup, cpus in wanted.items() if (why := _establish(tree, cgroup, cpus))}


def _ours(undo: Undo, path: str) -> Mask:
    record = undo.records.get(path)
    return cpulist.parse(record.value or "") if record else 0


def _withdraw(undo: Undo, lists: Mapping[str, Mask], leaves: set[str]) -> None:
    """From the bottom up, and a partition before its own list."""
    done: dict[str, Record | None] = {}
    ours = [path for path in undo.records if path.endswith(FILES) and path not in leaves]
    for path in sorted(ours, key=lambda path: (path.count("/"), path.endswith(PARTITION)), reverse=True):
        keep = _ours(undo, path) & lists.get(path, 0) if path.endswith(EXCLUSIVE) else 0
        try:
            if path.endswith(PARTITION):
                files.set_attribute(path, MEMBER)
            elif surplus := _ours(undo, path) & ~keep:
                files.set_attribute(path, cpulist.render(read_mask(path) & ~surplus))
        except OSError:
            if os.path.exists(path):
                continue  # the record stays, for the next run
        done[path] = Record("", cpulist.render(keep)) if keep else None
    undo.write(done)


def _establish(tree: Tree, cgroup: str, cpus: Mask) -> str:
    partition = tree.file(cgroup, PARTITION)
    try:
        for step in paths.lineage(cgroup):
            path = tree.file(step, EXCLUSIVE)
            if cpus & ~(listed := read_mask(path)):
                files.set_attribute(path, cpulist.render(listed | cpus))
        if (state := files.read(partition)) != ISOLATED:
            if state != MEMBER:
                files.set_attribute(partition, MEMBER)  # an invalid partition never heals by itself
            files.set_attribute(partition, ISOLATED)
    except OSError as error:
        return f"the kernel refuses a write to {error.filename}: {error.strerror}"
    # A write that succeeds says nothing: the kernel takes it and marks the partition invalid.
    if (state := files.read(partition)) != ISOLATED:
        return f"the kernel reports the partition as {state!r}"
    if (effective := tree.mask(cgroup, "cpuset.cpus.effective")) != cpus:
        return f"the kernel gave the partition CPUs {cpulist.render(effective)}, not {cpulist.render(cpus)}"
    return ""
