"""Adds up who ran on the CPUs and for how long, from events or from samples. No I/O."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent.noise import ring
from agent.noise.procfs import Cgroups, Stat
from agent.noise.ring import LOST, Event
from agent.topology.cpulist import Mask

_CLONE_THREAD, _CLONE_INTO_CGROUP = 1 << 16, 1 << 33
_IDLE, _KTHREADD = 0, 2
_UNIFIED = 0  # the number of cgroup v2's hierarchy

# The events that each part below takes, with their fields in the order of `Event.values`.
BIRTH = "task/task_newtask"
MOVE = "cgroup/cgroup_attach_task"
POPULATED = "cgroup/cgroup_notify_populated"
LINEAGE_EVENTS = {
    BIRTH: ("common_pid", "pid", "clone_flags"),
    MOVE: ("common_pid", "pid", "dst_root", "dst_path"),
    POPULATED: ("common_pid", "root", "path", "val"),
}
SWITCH = "sched/sched_switch"
WORK = "workqueue/workqueue_execute_start"
RUN_EVENTS = {SWITCH: ("prev_pid", "prev_comm", "next_pid", "next_comm"), WORK: ("function",)}

# The interrupts that x86 handles without a driver, and their rows in /proc/interrupts.
_VECTORS = {
    "irq_vectors/local_timer": "LOC",
    "irq_vectors/reschedule": "RES",
    "irq_vectors/call_function": "CAL",
    "irq_vectors/call_function_single": "CAL",
    "irq_vectors/irq_work": "IWI",
}
_HANDLER, _SOFTIRQ = "irq/irq_handler", "irq/softirq"
INTERRUPT_EVENTS = {
    f"{name}_{edge}": (number,)
    for name, number in {_HANDLER: "irq", _SOFTIRQ: "vec", **dict.fromkeys(_VECTORS, "vector")}.items()
    for edge in ("entry", "exit")
}


@dataclass(eq=False)
class Process:
    """Its id may be used again, so it is equal only to itself."""

    id: int
    is_kernel: bool = False
    followed: Cgroups | None = None  # from the first scan and the events since
    read: Cgroups | None = None  # from /proc, for when the events do not tell
    origin: Cgroups | None = None  # those of its ancestor in the first scan
    is_new: bool = False

    @property
    def cgroups(self) -> Cgroups | None:
        return self.followed or self.read


class Thread(NamedTuple):
    id: int
    process: Process


@dataclass
class Usage:
    """Of one CPU by one thread."""

    name: str = ""
    runs: int = 0
    nanoseconds: int | None = None
    functions: Counter[int] = field(default_factory=Counter)  # the addresses of a worker's jobs

    def add_time(self, nanoseconds: int) -> None:
        self.nanoseconds = (self.nanoseconds or 0) + nanoseconds


Usages = dict[tuple[Thread, int], Usage]


class Lineage:
    """The process of each thread on the machine. It outlasts the thread, so an ended one still has an owner.

    `look_up` reads a thread's process from /proc, as far as that is still possible.
    """

    def __init__(self, scanned: dict[int, Process], scan_end: int, look_up: Callable[[int], Process]) -> None:
        self._processes, self._scan_end, self._look_up = scanned, scan_end, look_up
        self._populated: dict[int, str] = {}  # by thread, the cgroup to which it has just given a process
        self._read_early: dict[int, Cgroups | None] = {}
        self._seen: set[Process] = set()

    def thread(self, number: int) -> Thread:
        if (process := self._processes.get(number)) is None:
            process = self._processes[number] = self._look_up(number)
        elif process.is_new and not process.read and process not in self._seen:
            self._seen.add(process)
            process.read = self._look_up(number).read
        return Thread(number, process)

    def sampled(self, number: int, is_new: bool) -> Thread:
        """As `thread`, where no event tells that an id has been used again, or that a process has moved."""
        if is_new:
            self._processes.pop(number, None)
        thread = self.thread(number)
        thread.process.read = self._look_up(number).read or thread.process.read
        return thread

    def preview(self, events: Iterable[Event]) -> None:
        """For events as they arrive, in any order: no event names the cgroup that clone3 was given."""
        for event in events:
            if event.name == BIRTH and event.values[2] & _CLONE_INTO_CGROUP:
                self._read_early[event.values[1]] = self._look_up(event.values[1]).read

    def add(self, events: Iterable[Event]) -> None:
        """In the order of their times."""
        for event in events:
            if event.name == BIRTH:
                self._add_birth(event.time, *event.values)
            elif event.name == MOVE:
                actor, moved, hierarchy, path = event.values
                self._populated.pop(actor, None)
                if (process := self._processes.get(moved)) and process.id == moved:
                    process.followed = {**(process.cgroups or {}), hierarchy: ring.text(path)}
            elif event.name == POPULATED:
                actor, hierarchy, path, is_populated = event.values
                if is_populated and hierarchy == _UNIFIED:  # the cgroup itself comes before its ancestors
                    self._populated.setdefault(actor, ring.text(path))
            elif event.name == LOST:  # any new process may have moved unseen
                self._populated.clear()
                for process in self._processes.values():
                    if process.is_new:
                        process.followed = None

    def _add_birth(self, time: int, parent_id: int, child_id: int, flags: int) -> None:
        populated, read = self._populated.pop(parent_id, None), self._read_early.pop(child_id, None)
        if time < self._scan_end and child_id in self._processes:
            return
        parent = self._processes.get(parent_id) or self.thread(parent_id).process
        if flags & _CLONE_THREAD:
            self._processes[child_id] = parent
            return
        child = Process(child_id, parent_id == _KTHREADD, parent.cgroups, read, parent.origin, is_new=True)
        if flags & _CLONE_INTO_CGROUP:
            child.followed = {_UNIFIED: populated} if populated else None
        if not child.cgroups:
            child.read = self._look_up(child_id).read
        self._processes[child_id] = child


class Runs:
    """The threads' time between two switches, from `start` on."""

    def __init__(self, lineage: Lineage, start: int) -> None:
        self.usages: Usages = {}
        self.switched: Mask = 0  # the CPUs that have had an event
        self._lineage, self._start = lineage, start
        self._current: dict[int, tuple[Usage, int]] = {}  # by CPU, with the time at which it began
        self._at_start: dict[int, Sequence[Any]] = {}  # by CPU, the id and name of the thread that had it

    def add(self, events: Iterable[Event]) -> None:
        for time, cpu, name, values in events:
            if time < self._start:
                if name == SWITCH:
                    self._at_start[cpu] = values[2:]
            elif name == SWITCH:
                self._switch(time, cpu, *values)
            elif name == WORK and cpu in self._current:
                self._current[cpu][0].functions[values[0]] += 1
            elif name == LOST:
                self._current.pop(cpu, None)
                self.switched |= 1 << cpu

    def finish(self, end: int, later: Iterable[Event] = ()) -> None:
        """A thread that has had a CPU all the time shows only in a switch before or after the watch."""
        for _, cpu, name, values in later:
            if name != WORK:
                self._at_start.setdefault(cpu, values[:2] if name == SWITCH else (_IDLE, b""))
        for cpu, (thread, thread_name) in self._at_start.items():
            if not self.switched >> cpu & 1:
                self._switch(self._start, cpu, _IDLE, b"", thread, thread_name)
        for usage, since in self._current.values():
            usage.add_time(end - since)
        self._current.clear()

    def _switch(self, time: int, cpu: int, old: int, old_name: bytes, new: int, new_name: bytes) -> None:
        current = self._current.pop(cpu, None)
        if old != _IDLE:
            usage = self._usage(old, cpu, old_name)  # an exec may have changed its name
            if current and current[0] is usage:
                usage.add_time(time - current[1])
            else:
                usage.runs += 1
                if not self.switched >> cpu & 1:
                    usage.add_time(time - self._start)
        self.switched |= 1 << cpu
        if new != _IDLE:
            usage = self._usage(new, cpu, new_name)
            usage.runs += 1
            self._current[cpu] = usage, time

    def _usage(self, thread: int, cpu: int, name: bytes) -> Usage:
        key = self._lineage.thread(thread), cpu
        if (usage := self.usages.get(key)) is None:
            usage = self.usages[key] = Usage()
        usage.name = ring.text(name)
        return usage


class HandlerTimes:
    """The nanoseconds in each interrupt and softirq, from `start` on."""

    def __init__(self, start: int) -> None:
        self.interrupts: Counter[tuple[str, int]] = Counter()  # by row of /proc/interrupts, and CPU
        self.softirqs: Counter[tuple[int, int]] = Counter()  # by number and CPU
        self._start = start
        self._entered: dict[tuple[int, str, int], int] = {}

    def add(self, events: Iterable[Event]) -> None:
        for time, cpu, name, values in events:
            if name == LOST:
                self._entered = {key: since for key, since in self._entered.items() if key[0] != cpu}
                continue
            kind, _, edge = name.rpartition("_")
            key = cpu, kind, values[0]
            if edge == "entry":
                self._entered[key] = time
            elif (since := self._entered.pop(key, -1)) >= self._start:
                if kind == _SOFTIRQ:
                    self.softirqs[values[0], cpu] += time - since
                else:
                    self.interrupts[_VECTORS.get(kind, str(values[0])), cpu] += time - since


def add_samples(
    usages: Usages, before: Mapping[int, Stat], after: Mapping[int, Stat], cpus: Mask, lineage: Lineage
) -> None:
    """Adds the threads that two scans show to have run on the CPUs in between. A last CPU alone does not."""
    for number, now in after.items():
        if not cpus >> now.cpu & 1:
            continue
        old = before.get(number)
        is_new = old is None or old.started != now.started
        if is_new or (old and old.cpu != now.cpu):
            old = None  # it has come to this CPU since, and some of its time was spent elsewhere
        if old and (old.runs, old.nanoseconds) == (now.runs, now.nanoseconds):
            continue
        usage = usages.setdefault((lineage.sampled(number, is_new), now.cpu), Usage())
        usage.name = now.name
        usage.runs = max(usage.runs + (now.runs - old.runs if old else 1), 1)
        if old:
            usage.add_time(now.nanoseconds - old.nanoseconds)
