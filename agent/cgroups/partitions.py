"""Cpuset partitions, with which cgroup v2 takes CPUs from all other cgroups and can turn their balancing off.

A container's cgroup is deep in the tree, so its partition is a remote one: every ancestor must list its CPUs
in cpuset.cpus.exclusive. Those lists are shared with other containers, and with CRI-O, so only bayplan's own
CPUs are ever added or taken away.
"""

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from agent import files
from agent.cgroups import ancestors, paths
from agent.cgroups.tree import CPUS, EXCLUSIVE, Tree, read_mask
from agent.host import attributes, workqueues
from agent.host.attributes import Outcome, queue_for_systemd
from agent.host.writer import HostWriter
from agent.state.undo import Record, Undo
from agent.topology import cpulist
from agent.topology.cpulist import Mask

PARTITION = "cpuset.cpus.partition"
MEMBER, ROOT, ISOLATED = "member", "root", "isolated"
_KIND = "partitions"
UNAVAILABLE = f"this kernel has no {EXCLUSIVE}; use Linux 6.7 or later, cgroup v1, or isolcpus="


class Partition(NamedTuple):
    cpus: Mask
    state: str = ISOLATED


def available(tree: Tree, cgroup: str) -> bool:
    """Whether the kernel can make one at or below this cgroup, which takes Linux 6.7."""
    top = paths.lineage(cgroup)[0] if cgroup else ""
    return tree.version == 2 and (
        os.path.exists(tree.file(top, EXCLUSIVE)) or not os.path.exists(tree.file(top, CPUS))
    )


def converge(
    tree: Tree,
    writer: HostWriter,
    wanted: Mapping[str, Partition],
    fallback: Mask,
    crios: Mapping[str, Mask] = {},
    free_of_work: Mask = 0,
) -> Outcome:
    """Makes `wanted` the only partitions of bayplan's. The failures are by cgroup.

    `fallback` is for a sibling cgroup that has no CPUs but a partition's. `crios` are the partitions that
    CRI-O makes, which a list that bayplan has filled must not block. The workqueues stay off
    `free_of_work` whatever happens to the partitions.
    """
    isolated = cpulist.union(partition.cpus for partition in wanted.values() if partition.state == ISOLATED)
    if isolated and not workqueues.follow_partitions(tree.host_root):
        isolated = 0
    repaired = workqueues.keep_off(writer, tree.host_root, isolated | free_of_work, fallback)
    made = writer.undo.of(_KIND)
    broken = {}
    for cgroup, partition in wanted.items():
        path = tree.file(cgroup, PARTITION)
        if path in made and files.read(path) != partition.state:
            broken[cgroup] = path
    # Backports make the kernel's version say nothing, so the first failure is what shows the older rules.
    older_rules = bool(writer.undo.of(ancestors.KIND_NAME))
    outcome = _arrange(tree, writer, wanted, fallback, crios, older_rules=older_rules)
    failed = {cgroup: wanted[cgroup].cpus for cgroup in outcome.failures}
    if failed and not older_rules and ancestors.are_in_the_way(tree, failed):
        older_rules = True
        outcome = _arrange(tree, writer, wanted, fallback, crios, older_rules=older_rules)
    failures = outcome.failures
    if failures:
        # An invalid partition whose cgroup is removed takes its CPUs with it until the next reboot.
        valid = {cgroup: partition for cgroup, partition in wanted.items() if cgroup not in failures}
        _arrange(tree, writer, valid, fallback, crios, older_rules=older_rules)
    repaired += workqueues.keep_off(writer, tree.host_root, free_of_work, fallback)
    repaired += [path for cgroup, path in broken.items() if cgroup not in failures]
    return outcome._replace(repaired=repaired)


def _arrange(
    tree: Tree,
    writer: HostWriter,
    wanted: Mapping[str, Partition],
    fallback: Mask,
    crios: Mapping[str, Mask],
    *,
    older_rules: bool,
) -> Outcome:
    lists: dict[str, Mask] = {}
    for cgroup, partition in wanted.items():
        for step in paths.lineage(cgroup):
            path = tree.file(step, EXCLUSIVE)
            lists[path] = lists.get(path, 0) | partition.cpus
    records: dict[str, Record | None] = {
        tree.file(cgroup, PARTITION): Record(_KIND, MEMBER, partition.state)
        for cgroup, partition in wanted.items()
    }
    _withdraw(writer, lists, set(records))
    for path, cpus in lists.items():
        records[path] = Record(_KIND, "", cpulist.render(cpus | _our_cpus(writer.undo, path)))
    writer.undo.write(records)
    unwritten = _keep_ancestors(tree, writer, wanted, crios) if older_rules else {}
    failures = {
        cgroup: why
        for cgroup, partition in wanted.items()
        if (why := _establish(tree, writer, cgroup, partition, fallback))
    }
    return Outcome(failures, [], unwritten)


def _keep_ancestors(
    tree: Tree, writer: HostWriter, wanted: Mapping[str, Partition], crios: Mapping[str, Mask]
) -> dict[str, str]:
    """Returns the failures by file. Reading a partition back shows whether one has cost it anything."""
    kind = ancestors.kind(tree)
    cpus = {**crios, **{cgroup: partition.cpus for cgroup, partition in wanted.items()}}
    outcome = attributes.converge(writer, kind, ancestors.wanted(tree, writer.undo, kind, cpus), verify=True)
    return {**outcome.failures, **outcome.unrestored}


def _our_cpus(undo: Undo, path: str) -> Mask:
    record = undo.records.get(path)
    return cpulist.parse(record.value or "") if record else 0


def _withdraw(writer: HostWriter, lists: Mapping[str, Mask], leaves: set[str]) -> None:
    """From the bottom up, and a partition before its own list."""
    done: dict[str, Record | None] = {}
    ours = writer.undo.of(_KIND).keys() - leaves
    for path in sorted(ours, key=lambda path: (path.count("/"), path.endswith(PARTITION)), reverse=True):
        keep = _our_cpus(writer.undo, path) & lists.get(path, 0) if path.endswith(EXCLUSIVE) else 0
        try:
            if path.endswith(PARTITION):
                writer.set_attribute(path, MEMBER)
            elif surplus := _our_cpus(writer.undo, path) & ~keep:
                writer.set_attribute(path, cpulist.render(read_mask(path) & ~surplus))
        except OSError:
            if os.path.exists(path):
                continue  # the record stays, for the next run
        done[path] = Record(_KIND, "", cpulist.render(keep)) if keep else None
    writer.undo.write(done)


def _establish(tree: Tree, writer: HostWriter, cgroup: str, wanted: Partition, fallback: Mask) -> str:
    file, cpus = tree.file(cgroup, PARTITION), wanted.cpus
    if files.read(file) != wanted.state or tree.mask(cgroup, EXCLUSIVE) != cpus:
        _clear_siblings(tree, writer, cgroup, cpus, fallback)
    try:
        for step in paths.lineage(cgroup):
            path = tree.file(step, EXCLUSIVE)
            if cpus & ~(listed := read_mask(path)):
                writer.set_attribute(path, cpulist.render(listed | cpus))
        if (state := files.read(file)) != wanted.state:
            if state != MEMBER:
                writer.set_attribute(file, MEMBER)  # an invalid partition never becomes valid by itself
            writer.set_attribute(file, wanted.state)
    except OSError as error:
        return f"the kernel refuses a write to {error.filename}: {error.strerror}"
    # A write that succeeds says nothing: the kernel takes it and marks the partition invalid.
    if (state := files.read(file)) != wanted.state:
        return f"the kernel reports the partition as {state!r}"
    if (effective := tree.effective(cgroup, CPUS)) != cpus:
        return f"the kernel gave the partition CPUs {cpulist.render(effective)}, not {cpulist.render(cpus)}"
    return ""


def _clear_siblings(tree: Tree, writer: HostWriter, cgroup: str, cpus: Mask, fallback: Mask) -> None:
    """A sidecar that has missed its update would block a partition, as would a stopped one's cgroup."""
    for sibling in tree.children(os.path.dirname(cgroup)):
        if sibling != cgroup and (had := tree.mask(sibling, CPUS)) & cpus:
            with contextlib.suppress(OSError):  # reading the partition back shows a failure
                path = tree.file(sibling, CPUS)
                value = cpulist.render((had & ~cpus) or fallback)
                queue_for_systemd(writer.undo, {path: value})
                writer.set_attribute(path, value)
