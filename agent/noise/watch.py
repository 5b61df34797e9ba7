"""One run: finds the pod, leaves its CPUs, and follows the kernel until the time is up or the pod changes."""

import contextlib
import os
import resource
import time
from collections.abc import Callable
from typing import NamedTuple

from agent.cgroups.tree import Tree
from agent.errors import SetupError, counted
from agent.host import threads
from agent.noise import cleanup, ranking, tally, target, tracefs
from agent.noise.grants import Grants
from agent.noise.procfs import Counters, Proc, Stat
from agent.noise.tally import HandlerTimes, Lineage, Process, Runs
from agent.placement.pools import Pools
from agent.policy.config import Paths
from agent.topology import cpulist, sysfs
from agent.topology.cpulist import Mask

# Why a watch has ended early.
ENDED, CHANGED, INTERRUPTED = "pod-ended", "pod-changed", "interrupted"

_SECOND = 10**9
_STEP = _SECOND // 20  # between two readings of the trace, and two checks of the pod


class Report(NamedTuple):
    target: target.Target
    seconds: float
    stopped: str  # empty if the time was up
    traced: bool
    lost_events: int
    blind_spots: list[str]
    sources: list[ranking.Source]


class _Pod:
    """The pod to watch, and whether it still is as it was. Raises SetupError."""

    def __init__(self, tree: Tree, grants: Grants, namespace: str, name: str) -> None:
        self.grants, self.machine = grants, sysfs.read(tree.host_root)
        self._tree, self._pools = tree, Pools.of(self.machine, 0)
        grants.refresh()
        self.target = target.choose(grants.rows, self._pools, tree.exists, namespace, name)
        self._cgroups = [cgroup for _, cgroup in self.target.containers if tree.exists(cgroup)]

    def change(self) -> str:
        """The agent commits a change before it lets anything onto the CPUs, so nobody is accused for that."""
        old, exists = self.target, self._tree.exists
        if not all(map(exists, [old.cgroup, *self._cgroups])):
            return ENDED
        if old.cpus & ~sysfs.online(self._tree.host_root):
            return CHANGED
        if not self.grants.refresh():
            return ""
        try:
            new = target.choose(self.grants.rows, self._pools, exists, old.namespace, old.uid)
        except SetupError:
            return CHANGED if any(each.cgroup in self._cgroups for each in self.grants.rows) else ENDED
        return "" if new == old else CHANGED


class _Trace(NamedTuple):
    """Each instance has its own buffers, so a flood of one kind of event loses none of another."""

    lineage: tracefs.Instance  # on every CPU
    runs: tracefs.Instance
    interrupts: tracefs.Instance


def run(paths: Paths, namespace: str, name: str, seconds: int, progress: Callable[[int], None]) -> Report:
    """`progress` is told the seconds that have passed. Raises SetupError."""
    tree = Tree(paths.host_root)
    with contextlib.ExitStack() as stack:
        mount = stack.enter_context(tracefs.mounted(paths.host_root))
        space = stack.enter_context(cleanup.workspace(paths.run_dir, mount))
        pod = _Pod(tree, Grants(paths.run_dir, space.scratch), namespace, name)
        spare = _spare_cpus(pod)
        if paths.host_root == "/":  # another root's CPUs are not those that this process runs on
            _move_to(spare, space.cleaner, pod.target.cpus)
        progress(0)
        cleanup.remove_stale(space)
        trace, missing = None, mount.missing
        if space.instances:
            try:
                trace = _start_trace(stack, space.instances, tree, pod, spare)
            except (OSError, ValueError) as error:
                missing = getattr(error, "strerror", None) or str(error)
        watch = _Watch(tree, pod, trace)
        stopped = watch.follow(seconds, progress)
        sources = ranking.rank(watch.finish())
        lost = sum(instance.lost() for instance in trace or ())
    elapsed = (watch.end - watch.start) / _SECOND
    return Report(pod.target, elapsed, stopped, bool(trace), lost, _blind_spots(missing, lost), sources)


def _spare_cpus(pod: _Pod) -> Mask:
    """Those that no container has to itself, and if possible in no named pool and on no core of the pod's."""
    machine = pod.machine
    free = machine.online & ~cpulist.union(each.cpus for each in pod.grants.rows)
    ordinary = free & ~machine.isolated
    unpooled = ordinary & ~pod.grants.pooled
    return unpooled & ~machine.with_siblings(pod.target.cpus) or unpooled or ordinary or free


def _move_to(spare: Mask, cleaner: int, watched: Mask) -> None:
    cpus = threads.affinity(0) & spare or spare
    for process in 0, cleaner:
        threads.set_affinity(process, cpus)
    if threads.affinity(0) & watched:
        raise SetupError("this command cannot leave the pod's CPUs; run it on the host, outside the pod")


def _start_trace(stack: contextlib.ExitStack, prefix: str, tree: Tree, pod: _Pod, spare: Mask) -> _Trace:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each buffer of each CPU is a file
    with contextlib.ExitStack() as opened:
        trace = _Trace(
            tracefs.Instance(opened, f"{prefix}-lineage", pod.machine.online, spare),
            tracefs.Instance(opened, f"{prefix}-runs", pod.target.cpus, spare),
            tracefs.Instance(opened, f"{prefix}-interrupts", pod.target.cpus, spare),
        )
        trace.runs.ignore([0, *tree.threads(pod.target.cgroup)])  # 0 is the idle thread
        trace.runs.start(tally.RUN_EVENTS)
        trace.interrupts.start(tally.INTERRUPT_EVENTS, optional=("irq_vectors/",))
        trace.lineage.start(tally.LINEAGE_EVENTS, optional=(tally.POPULATED,))
        stack.enter_context(opened.pop_all())
    return trace


def _blind_spots(missing: str, lost: int) -> list[str]:
    if missing:
        return [
            f"tracefs cannot be used ({missing}), so threads were sampled once a second",
            "a thread that ended or moved to another CPU between two samples is not listed",
            "a thread's figures may include other CPUs, and interrupts and softirqs have no times",
        ]
    if lost:
        return [f"the trace lost {counted(lost, 'event')}, so threads may be missing and times too short"]
    return []


class _Watch:
    """Counts only what happened from `start` to `end`, the last time that the pod was found unchanged."""

    def __init__(self, tree: Tree, pod: _Pod, trace: _Trace | None) -> None:
        self._proc, self._pod, self._trace, self._cpus = Proc(tree), pod, trace, pod.target.cpus
        self._quotas = dict(pod.target.containers)
        if pod.target.cgroup not in self._quotas.values():
            self._quotas[""] = pod.target.cgroup
        self._lineage = Lineage(self._scan_processes(tree), time.monotonic_ns(), self._look_up)
        self._samples = self._sample()
        self._before = self._after = self._counters()
        self.start = self.end = time.monotonic_ns()
        self._runs, self._times = Runs(self._lineage, self.start), HandlerTimes(self.start)

    def follow(self, seconds: int, progress: Callable[[int], None]) -> str:
        """Returns why it has stopped early, if it has."""
        passed = 0
        try:
            while passed < seconds:
                self._wait(self.end + _STEP)
                now = time.monotonic_ns()
                is_due = now >= self.start + (passed + 1) * _SECOND
                counters = self._counters() if is_due else self._after
                samples = self._sample() if is_due and not self._trace else None
                if change := self._pod.change():
                    return change
                self.end, self._after = now, counters
                self._read_trace()
                if samples is not None:
                    tally.add_samples(self._runs.usages, self._samples, samples, self._cpus, self._lineage)
                    self._samples = samples
                if is_due:
                    passed = (now - self.start) // _SECOND
                    progress(min(passed, seconds))
        except KeyboardInterrupt:
            return INTERRUPTED
        return ""

    def finish(self) -> ranking.Seen:
        proc, usages, machine = self._proc, self._runs.usages, self._pod.machine
        if self._trace and self.end > self.start:
            self._finish_trace(self._trace)
        return ranking.Seen(
            self._pod.target,
            self._before,
            self._after,
            usages,
            self._times,
            self._pod.grants.owners,
            boot=proc.boot(machine.tickless, machine.online),
            fixed_interrupts=set(filter(proc.is_fixed, self._after.interrupts)),
            symbols=proc.symbols({address for usage in usages.values() for address in usage.functions}),
            own_cgroups=proc.cgroups(os.getpid()),
        )

    def _finish_trace(self, trace: _Trace) -> None:
        # Where there has been no switch at all, only samples show who has the CPU.
        silent = self._cpus & ~self._runs.switched
        stayed = {
            number: now
            for number, old in self._samples.items()
            if silent >> old.cpu & 1 and (now := self._proc.stat(number, silent)) and now.cpu == old.cpu
        }
        for instance in trace.runs, trace.interrupts:
            instance.stop()
        while self._read_trace(lineage_too=False):
            pass
        self._runs.finish(self.end, trace.runs.take(time.monotonic_ns()))
        silent &= ~self._runs.switched
        tally.add_samples(self._runs.usages, self._samples, stayed, silent, self._lineage)
        # A process that ran at the very end may have joined the pod since.
        trace.lineage.stop()
        while trace.lineage.read():
            pass
        self._lineage.add(trace.lineage.take(time.monotonic_ns()))

    def _wait(self, until: int) -> None:
        while (left := (until - time.monotonic_ns()) / _SECOND) > 0:
            if self._trace:
                self._lineage.preview(self._trace.lineage.wait(left))
            else:
                time.sleep(left)

    def _read_trace(self, lineage_too: bool = True) -> bool:
        """Whether there was anything to read."""
        if not (trace := self._trace):
            return False
        if lineage_too:
            self._lineage.preview(trace.lineage.read())
            self._lineage.add(trace.lineage.take(self.end))
        has_read = [bool(instance.read()) for instance in (trace.runs, trace.interrupts)]
        self._runs.add(trace.runs.take(self.end))
        self._times.add(trace.interrupts.take(self.end))
        return any(has_read)

    def _counters(self) -> Counters:
        return self._proc.counters(self._cpus, self._quotas)

    def _sample(self) -> dict[int, Stat]:
        numbers = (number for _, of_process in self._proc.processes() for number in of_process)
        return {number: stat for number in numbers if (stat := self._proc.stat(number, self._cpus))}

    def _scan_processes(self, tree: Tree) -> dict[int, Process]:
        """By thread. Without events nothing would keep this up to date, so each is looked up when it runs."""
        found: dict[int, Process] = {}
        for number, of_process in self._proc.processes() if self._trace else ():
            process = self._look_up(number)
            process.followed = process.origin = process.read
            if process.cgroups:
                found |= dict.fromkeys(of_process, process)
        # Kata may put only some threads of a process into the pod's cgroup.
        cgroup = self._pod.target.cgroup
        inside = Process(0, followed={0: cgroup}, origin={0: cgroup})
        return found | dict.fromkeys(tree.threads(cgroup), inside)

    def _look_up(self, thread: int) -> Process:
        cgroups, stat = self._proc.cgroups(thread), self._proc.stat(thread)
        return Process(thread, bool(stat and stat.is_kernel), read=cgroups)
