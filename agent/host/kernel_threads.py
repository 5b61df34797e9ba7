"""Keeps the kernel's movable threads off some CPUs, and gives those back.

Since Linux 6.2 the kernel remembers an affinity that was set from outside, and children inherit it. So the
threads that start later avoid the CPUs as their parent, kthreadd, does. They need them back too.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from agent import files
from agent.host import proc_stat, threads
from agent.host.proc_stat import PF_KTHREAD, PF_NO_SETAFFINITY
from agent.host.writer import HostWriter
from agent.state.undo import Record
from agent.topology import cpulist
from agent.topology.cpulist import Mask

KIND = "kernel threads"
_KTHREADD = 2
_ROUNDS = 2  # the second is for the threads that start before kthreadd has moved


class Thread(NamedTuple):
    id: int
    name: str
    start: str  # tells it from a later thread with the same id
    cpus: Mask

    @property
    def key(self) -> str:
        """Of its undo record."""
        return f"the affinity of kernel thread {self.id} ({self.name}, started at tick {self.start})"


class Cpus(NamedTuple):
    banned: Mask
    fallback: Mask  # for a thread that has no other CPU
    shared: Mask  # the shared pool
    offline: Mask
    withheld: Mask  # by partitions, or by the cpuset that the threads are in
    nodes: tuple[Mask, ...]  # by NUMA node

    @property
    def hidden(self) -> Mask:
        """The kernel leaves these out of an affinity that is set now."""
        return self.offline | self.withheld


def movable(root: str, thread_ids: Iterable[int]) -> Iterator[Thread]:
    for thread in thread_ids:
        name, fields = proc_stat.split(files.attribute(f"{root.rstrip('/')}/proc/{thread}/stat") or "")
        if not fields or int(fields[proc_stat.FLAGS]) & (PF_KTHREAD | PF_NO_SETAFFINITY) != PF_KTHREAD:
            continue
        if cpus := threads.affinity(thread):
            yield Thread(thread, name, fields[proc_stat.START_TIME], cpus)


def keep_off(writer: HostWriter, root: str, list_threads: Callable[[], list[int]], cpus: Cpus) -> list[str]:
    """Returns the keys of the threads that something else had moved back. Raises OSError."""
    earlier = writer.undo.of(KIND)
    kthreadd = next(movable(root, [_KTHREADD]), None) if cpus.banned or earlier else None
    if kthreadd is None:
        return []
    usual, taken = _of_kthreadd(kthreadd, earlier.get(kthreadd.key), cpus)
    seen: set[int] = set()
    living: set[str] = set()
    repaired = []
    for _ in range(_ROUNDS):
        fresh = sorted(set(list_threads()) - seen)
        seen.update(fresh)
        records, moves = {}, {}
        for thread in movable(root, fresh):
            old = earlier.get(thread.key)
            records[thread.key], moves[thread.id] = _decide(thread, old, usual, taken, cpus)
            if old and old.value and thread.cpus & cpus.banned & ~cpulist.parse(old.value):
                repaired.append(thread.key)
        writer.undo.write(records)
        for thread_id, affinity in moves.items():
            if affinity:
                writer.set_affinity(thread_id, affinity)
        living.update(records)
    # When a partition ends, Linux 7.2 does not add its CPUs to an affinity that was set meanwhile.
    kept = living if cpus.banned or cpus.withheld & usual else set()
    writer.undo.write(dict.fromkeys(writer.undo.of(KIND).keys() - kept))
    return repaired


def _of_kthreadd(kthreadd: Thread, record: Record | None, cpus: Cpus) -> tuple[Mask, Mask]:
    """What a new thread would get without bayplan, and the part that bayplan has taken from it."""
    taken = 0
    if record and record.value:
        before = cpulist.parse(record.before)
        taken = before & ~(cpulist.parse(record.value) & cpulist.parse(record.was))
        if _is_ours(kthreadd, record, cpus):
            return before, taken
    is_confined = cpus.shared & ~(kthreadd.cpus | cpus.hidden)  # by tuned, or by a boot parameter
    return kthreadd.cpus if is_confined else kthreadd.cpus | cpus.hidden, taken


def _decide(
    thread: Thread, record: Record | None, usual: Mask, taken: Mask, cpus: Cpus
) -> tuple[Record | None, Mask]:
    """Its undo record, and the affinity to set, if any.

    A thread that is elsewhere already gets its affinity set too, so that the kernel remembers it. At each
    change of a partition, Linux 6.12 would give it all CPUs.
    """
    ours = record if record and _is_ours(thread, record, cpus) else None
    missing = cpus.hidden if record else cpus.hidden | taken  # a new thread lacks what kthreadd does
    before = cpulist.parse(ours.before) if ours else _whole(thread.cpus, missing, usual, cpus)
    wanted = before
    if before & cpus.banned:
        wanted = cpulist.without(before, cpus.banned, cpus.fallback, ~cpus.hidden)
    original, value, was = map(cpulist.render, (before, wanted & ~cpus.withheld, thread.cpus))
    is_there = not (thread.cpus & cpus.banned or (wanted ^ thread.cpus) & ~cpus.hidden)
    if is_there and (ours.value == value if ours else not cpus.banned):
        return ours, 0
    return Record(KIND, original, value, was), wanted


def _is_ours(thread: Thread, record: Record, cpus: Cpus) -> bool:
    """If not, tuned or the kernel has chosen anew, and that is the affinity to put back."""
    before, value, was = (cpulist.parse(text or "") for text in (record.before, record.value, record.was))
    if not (thread.cpus ^ was) & ~cpus.hidden:  # an agent has died between the record and the change
        return True
    # The kernel may have added CPUs that were hidden then.
    return not (value & ~thread.cpus & ~cpus.hidden or thread.cpus & ~(value | before))


def _whole(now: Mask, missing: Mask, usual: Mask, cpus: Cpus) -> Mask:
    """A thread is for the machine or for one NUMA node, if it has all of that but the `missing` CPUs."""
    for whole in (usual, *(usual & node for node in cpus.nodes)):
        if now & ~missing and not (now ^ whole) & ~missing:
            return now | whole
    return now
