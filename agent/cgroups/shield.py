"""Keeps the host's own processes off some CPUs, where no partition does it."""

import contextlib
from collections.abc import Collection, Iterable, Iterator

from agent.cgroups import own_slice, paths, slices
from agent.cgroups.tree import CPUS, MEMS, Tree
from agent.host import attributes, threads
from agent.host.writer import HostWriter
from agent.state.undo import Record
from agent.topology import cpulist
from agent.topology.cpulist import Mask

HOST_CPUSET = "/bayplan-host"  # on cgroup v1, for the threads of the root cgroup
# Kinds of undo records. The texts are stored.
_HOST_CPUSET_KIND = "cover"
_INIT = "init"
_CHOICES = "affinities"
_ROUNDS = 5  # threads are created while others are being moved


def narrow(
    tree: Tree,
    writer: HostWriter,
    kind: attributes.Kind,
    online: Mask,
    private: Mask,
    excepted: Collection[str],
) -> attributes.Outcome:
    """Takes the CPUs from all cgroups but `excepted`, which hold the containers, and their ancestors."""
    if not (private or writer.undo.of(kind.name)):
        return attributes.Outcome({}, [])
    ancestors = {above for cgroup in excepted for above in paths.lineage(cgroup)[:-1]}
    tops = [
        top
        for parent in ("/", *sorted(ancestors.difference(excepted)))
        for top in tree.children(parent)
        if top not in (*excepted, *ancestors, HOST_CPUSET) and not top.endswith(".mount")
    ]
    # On v1 a cpuset cannot lose a CPU that a child has.
    cgroups = tops if tree.version == 2 else [each for top in tops for each in tree.walk(top)][::-1]
    if tree.version == 1:
        cgroups = [
            c for c in cgroups if tree.mask(c, CPUS) & private or tree.file(c, CPUS) in writer.undo.records
        ]
    wanted = slices.wanted(
        writer.undo, kind, (tree.file(cgroup, CPUS) for cgroup in cgroups), online, private
    )
    with _affinities_kept(tree, writer, kind.name, (t for top in tops for t in tree.threads(top)), private):
        return attributes.converge(writer, kind, wanted, verify=True)


def root_threads(tree: Tree) -> list[int]:
    """Those of the root cgroup, where the kernel's own are, and those that were moved out of it here."""
    return tree.threads("/", below=False) + tree.threads(HOST_CPUSET, below=False)


def kept_from_root_threads(tree: Tree, online: Mask) -> Mask:
    """By partitions, or by the host's cpuset."""
    return online & ~(tree.mask(HOST_CPUSET, CPUS) or tree.effective("/", CPUS) or online)


def keep_host_cpuset(tree: Tree, writer: HostWriter, online: Mask, private: Mask) -> None:
    """On cgroup v1: keeps a cpuset of all other CPUs, with the root's threads in it. Raises OSError.

    The same cpuset keeps those CPUs balanced once the root's flag is cleared.
    """
    folder = tree.folder(HOST_CPUSET)
    if not (private or folder in writer.undo.records):
        return
    writer.undo.write({folder: Record(_HOST_CPUSET_KIND, "", cpulist.render(online & ~private))})
    _restore_init(tree, writer)
    writer.make_cgroup(folder)
    with _affinities_kept(tree, writer, _HOST_CPUSET_KIND, tree.threads(HOST_CPUSET), private):
        for name, mask in (MEMS, tree.mask("/", MEMS)), (CPUS, online & ~private):
            if tree.mask(HOST_CPUSET, name) != mask:
                writer.set_attribute(tree.file(HOST_CPUSET, name), cpulist.render(mask))
    seen = {1}
    for _ in range(_ROUNDS):
        fresh = set(tree.threads("/", below=False)) - seen
        seen |= fresh
        if to_move := [thread for thread in fresh if threads.affinity(thread) & private]:
            with _affinities_kept(tree, writer, _HOST_CPUSET_KIND, to_move, private):
                _move(tree, writer, HOST_CPUSET, to_move)
    _narrow_init(tree, writer, private)


def remove_host_cpuset(tree: Tree, writer: HostWriter) -> None:
    """Raises OSError."""
    if (folder := tree.folder(HOST_CPUSET)) in writer.undo.records:
        for _ in range(_ROUNDS):
            to_move = tree.threads(HOST_CPUSET)
            with _affinities_kept(tree, writer, _HOST_CPUSET_KIND, to_move, 0):
                _move(tree, writer, "/", to_move)
        writer.remove_cgroup(folder)
        writer.undo.write({folder: None})


def _move(tree: Tree, writer: HostWriter, target: str, to_move: Iterable[int]) -> None:
    for thread in to_move:
        with contextlib.suppress(OSError):  # it has ended, or is one of the kernel's for a single CPU
            writer.set_attribute(f"{tree.folder(target)}/tasks", str(thread))


@contextlib.contextmanager
def _affinities_kept(
    tree: Tree, writer: HostWriter, group: str, thread_ids: Iterable[int], taken: Mask
) -> Iterator[None]:
    """Before Linux 6.2, a change of cpuset frees its threads to run anywhere in it, whatever they had chosen.

    Threads come and go, so the record holds the few distinct choices, and a thread is known by what is left.
    bayplan's own threads have chosen nothing: on record, their CPUs would be taken for others' choice.
    """
    key = f"{_CHOICES} of {group}"
    record = writer.undo.records.get(key) or Record(_CHOICES, "", "")
    known = sorted(map(cpulist.parse, record.before.split()), key=int.bit_count, reverse=True)
    by_remainder = {choice & ~cpulist.parse(record.value or ""): choice for choice in known}
    listed, chosen = list(thread_ids), {}
    own = set(own_slice.threads(tree)).intersection(listed)
    for thread in listed:
        if thread not in own:
            now = threads.affinity(thread)
            chosen[thread] = by_remainder.get(now, now)
    choices = " ".join(map(cpulist.render, sorted({*known, *chosen.values()})))
    if tree.version == 1:  # on v2 their slice's cpuset confines them
        chosen |= {thread: threads.affinity(thread) for thread in own}
    writer.undo.write({key: record._replace(before=choices)} if taken else {})
    try:
        yield
    finally:
        for thread, choice in chosen.items():
            if choice & ~taken and threads.affinity(thread) != choice & ~taken:
                writer.set_affinity(thread, choice & ~taken)
        writer.undo.write({key: Record(_CHOICES, choices, cpulist.render(taken)) if taken else None})


def _narrow_init(tree: Tree, writer: HostWriter, private: Mask) -> None:
    """Process 1 must stay in the root: runc 1.1 with the systemd driver makes cpusets below that one's."""
    if 1 not in tree.threads("/", below=False):
        return
    had = threads.affinity(1)
    left = had & ~private
    if had & private and left:
        writer.undo.write({_INIT: Record(_INIT, cpulist.render(had), cpulist.render(left))})
        writer.set_affinity(1, left)


def _restore_init(tree: Tree, writer: HostWriter) -> None:
    """And the services that it has started meanwhile, which have inherited its affinity."""
    if record := writer.undo.records.get(_INIT):
        for thread in tree.threads("/", below=False):
            if cpulist.render(threads.affinity(thread)) == record.value:
                writer.set_affinity(thread, cpulist.parse(record.before))
        writer.undo.write({_INIT: None})
