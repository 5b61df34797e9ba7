"""From what a watch has seen to a ranked list of sources, each with its remedy. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from agent.noise import remedies, target
from agent.noise.procfs import Boot, Cgroups, Counters, Row, Throttling
from agent.noise.remedies import Remedy
from agent.noise.tally import HandlerTimes, Process, Usages
from agent.noise.target import Owner, Target
from agent.topology import cpulist
from agent.topology.cpulist import Mask

# The kinds of sources.
FOREIGN, UNKNOWN, EXEC, KERNEL = "foreign-thread", "unknown-thread", "exec", "kernel-thread"
INTERRUPT, SOFTIRQ, TICK, STEAL, THROTTLING = "interrupt", "softirq", "tick", "steal", "throttling"

_TIMERS = "LOC", "arch_timer", "riscv-timer"  # a row's label, or its device
_COUNTER_RANGE = 1 << 32
_FUNCTIONS_SHOWN = 3


class Seen(NamedTuple):
    target: Target
    before: Counters
    after: Counters
    usages: Usages
    times: HandlerTimes
    owners: dict[str, Owner]
    boot: Boot = Boot()
    fixed_interrupts: Collection[str] = ()  # those that only the kernel may place
    symbols: Mapping[int, str] = {}
    own_cgroups: Cgroups | None = None  # this command's


class Source(NamedTuple):
    kind: str
    name: str
    owner: str  # a thread's container, pod or unit; an interrupt's number
    remedy: Remedy
    cpus: Mask
    times: int | None
    nanoseconds: int | None
    detail: str = ""
    threads: tuple[int, ...] = ()
    functions: Mapping[str, int] = {}  # how often a worker has run each


def rank(seen: Seen) -> list[Source]:
    """The longest first. Those with no measured time follow, the most frequent first."""
    groups = defaultdict(list)
    for each in (*_threads(seen), *_interrupts(seen), *_softirqs(seen), *_lost_time(seen)):
        groups[each.kind, each.name, each.owner, each.remedy, each.detail].append(each)
    sources = map(_merged, groups.values())
    return sorted(sources, key=lambda it: (-(it.nanoseconds or 0), -(it.times or 0), it.kind, it.name))


def _merged(parts: list[Source]) -> Source:
    functions: Counter[str] = Counter()
    for part in parts:
        functions.update(part.functions)
    return parts[0]._replace(
        cpus=cpulist.union(part.cpus for part in parts),
        times=_total(part.times for part in parts),
        nanoseconds=_total(part.nanoseconds for part in parts),
        detail=parts[0].detail or ", ".join(name for name, _ in functions.most_common(_FUNCTIONS_SHOWN)),
        threads=tuple(sorted({thread for part in parts for thread in part.threads})),
        functions=functions,
    )


def _total(figures: Iterable[int | None]) -> int | None:
    known = [each for each in figures if each is not None]
    return sum(known) if known else None


def _threads(seen: Seen) -> Iterator[Source]:
    for (thread, cpu), usage in seen.usages.items():
        if verdict := _judge(seen, thread.process, usage.name, cpu):
            kind, owner, remedy, detail = verdict
            functions = {seen.symbols[at]: runs for at, runs in usage.functions.items() if at in seen.symbols}
            figures = 1 << cpu, usage.runs, usage.nanoseconds
            yield Source(kind, usage.name, owner, remedy, *figures, detail, (thread.id,), functions)


def _judge(seen: Seen, process: Process, name: str, cpu: int) -> tuple[str, str, Remedy, str] | None:
    """The kind, owner, remedy and detail. None for the pod's workload."""
    pod, container = seen.target, seen.target.pinned_on(cpu)
    cgroups, origin = (process.cgroups or {}).values(), (process.origin or {}).values()
    if target.is_within(cgroups, pod.cgroup):
        came_from_outside = origin and not target.is_within(origin, pod.cgroup)
        if came_from_outside and any(target.is_within(cgroups, cgroup) for _, cgroup in pod.containers):
            return EXEC, str(target.owner(cgroups, seen.owners)), remedies.probe(container, cpu), ""
        return None
    if process.is_kernel:
        return KERNEL, "kernel", remedies.kernel_thread(container, name, cpu, seen.boot), ""
    if not cgroups:
        detail = f"started from {target.owner(origin, seen.owners)}" if origin else ""
        return UNKNOWN, "unknown", remedies.UNKNOWN, detail
    owner = target.owner(cgroups, seen.owners)
    detail = "in this command's own cgroup" if process.cgroups == seen.own_cgroups else ""
    return FOREIGN, str(owner), remedies.foreign_thread(container, owner), detail


def _increases(before: Row | None, after: Row) -> Iterator[tuple[int, int]]:
    """By CPU. A counter has 32 bits, and starts again when a driver requests its interrupt anew."""
    for cpu, count in after.counts.items():
        old = before.counts.get(cpu, count) if before else 0
        if count < old:
            old = old - _COUNTER_RANGE if old > _COUNTER_RANGE // 2 else 0
        if count > old:
            yield cpu, count - old


def _interrupts(seen: Seen) -> Iterator[Source]:
    for label, row in seen.after.interrupts.items():
        for cpu, count in _increases(seen.before.interrupts.get(label), row):
            kind, container = INTERRUPT, seen.target.pinned_on(cpu)
            if label in _TIMERS or row.name in _TIMERS:
                kind, remedy = TICK, remedies.tick(cpu, seen.boot)
            elif label.isdecimal():
                remedy = remedies.device_interrupt(container, cpu, seen.boot, label in seen.fixed_interrupts)
            else:
                remedy = remedies.cpu_interrupt(container, label)
            time = seen.times.interrupts.get((label, cpu))
            yield Source(kind, row.name, f"irq {label}", remedy, 1 << cpu, count, time, row.chip)


def _softirqs(seen: Seen) -> Iterator[Source]:
    for number, (name, row) in enumerate(seen.after.softirqs.items()):
        for cpu, count in _increases(seen.before.softirqs.get(name), row):
            remedy = remedies.softirq(seen.target.pinned_on(cpu), name, cpu, seen.boot)
            time = seen.times.softirqs.get((number, cpu))
            yield Source(SOFTIRQ, name, "kernel", remedy, 1 << cpu, count, time)


def _lost_time(seen: Seen) -> Iterator[Source]:
    pod = seen.target
    for cpu, total in seen.after.steal.items():
        if (stolen := total - seen.before.steal.get(cpu, total)) > 0:
            yield Source(STEAL, "steal time", "hypervisor", remedies.STEAL, 1 << cpu, None, stolen)
    for name, now in seen.after.throttling.items():
        old = seen.before.throttling.get(name, Throttling())
        if (periods := now.periods - old.periods) > 0:
            label = f"{pod.namespace}/{pod.pod}"
            owner = Owner("container", f"{label}/{name}") if name else Owner("pod", label)
            cpus = next((each.cpus for each in pod.pinned if each.name == name), pod.cpus)
            time = now.nanoseconds - old.nanoseconds
            yield Source(THROTTLING, "CPU quota", str(owner), remedies.THROTTLING, cpus, periods, time)
