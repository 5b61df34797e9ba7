"""Keeps the host's own processes off some CPUs, on kernels that cannot do it with a partition."""

import contextlib
import os
from collections.abc import Collection

from agent import files
from agent.cgroups import slices
from agent.cgroups.tree import CPUS, MEMS, Tree
from agent.host import attributes, threads
from agent.state.undo import Record, Undo
from agent.topology import cpulist
from agent.topology.cpulist import Mask

COVER = "/bayplan-host"
_COVER, _INIT = "cover", "init"
_ROUNDS = 5  # threads are born while others are being moved


def narrow(
    tree: Tree, undo: Undo, kind: attributes.Kind, online: Mask, private: Mask, spared: Collection[str]
) -> attributes.Outcome:
    """On cgroup v2: takes the CPUs from each cgroup at the top but `spared`, which hold the containers."""
    if not (private or undo.of(kind.name)):
        return attributes.Outcome({}, [])
    tops = [top for top in tree.children("/") if top not in spared and not top.endswith(".mount")]
    wanted = slices.wanted(undo, kind, (tree.file(top, CPUS) for top in tops), online, private)
    had = attributes.in_force(undo, kind)
    taken = cpulist.union(online & ~cpulist.parse(value) for value in had.values())
    with threads.affinities_kept((t for top in tops for t in tree.threads(top)), taken & ~private):
        return attributes.converge(undo, kind, wanted, thorough=True)


def cover(tree: Tree, undo: Undo, online: Mask, private: Mask) -> None:
    """On cgroup v1: keeps a cpuset of all other CPUs, with the root's threads in it. Raises OSError.

    The same cpuset keeps those CPUs balanced once the root's flag is cleared.
    """
    folder = tree.folder(COVER)
    if not (private or folder in undo.records):
        return
    undo.write({folder: Record(_COVER, "", cpulist.render(online & ~private))})
    _free_init(tree, undo)
    os.makedirs(folder, exist_ok=True)
    had = tree.mask(COVER, CPUS) or online
    with threads.affinities_kept(tree.threads(COVER), online & ~had):
        for name, mask in (MEMS, tree.mask("/", MEMS)), (CPUS, online & ~private):
            if tree.mask(COVER, name) != mask:
                files.set_attribute(tree.file(COVER, name), cpulist.render(mask))
    if private:
        _move(tree, "/", COVER, private)
        _bind_init(tree, undo, private)


def uncover(tree: Tree, undo: Undo) -> None:
    """Raises OSError."""
    if (folder := tree.folder(COVER)) in undo.records:
        _move(tree, COVER, "/", -1)
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(folder)
        undo.write({folder: None})


def _move(tree: Tree, source: str, target: str, cpus: Mask) -> None:
    """Moves the threads that may run on any of `cpus`."""
    seen = {1}
    for _ in range(_ROUNDS):
        fresh = set(tree.threads(source, below=False)) - seen
        seen |= fresh
        if not (movers := [thread for thread in fresh if threads.affinity(thread) & cpus]):
            return
        with threads.affinities_kept(movers, 0):
            for thread in movers:
                with contextlib.suppress(OSError):  # it has ended, or is one of the kernel's for a single CPU
                    files.set_attribute(f"{tree.folder(target)}/tasks", str(thread))


def _bind_init(tree: Tree, undo: Undo, private: Mask) -> None:
    """Process 1 must stay in the root: runc 1.1 with the systemd driver makes cpusets below that one's."""
    if 1 in tree.threads("/", below=False) and (had := threads.affinity(1)) & private and had & ~private:
        undo.write({_INIT: Record(_INIT, cpulist.render(had), cpulist.render(had & ~private))})
        threads.set_affinity(1, had & ~private)


def _free_init(tree: Tree, undo: Undo) -> None:
    """And the services that it has started meanwhile, which have inherited its affinity."""
    if record := undo.records.get(_INIT):
        for thread in tree.threads("/", below=False):
            if cpulist.render(threads.affinity(thread)) == record.value:
                threads.set_affinity(thread, cpulist.parse(record.before))
        undo.write({_INIT: None})
