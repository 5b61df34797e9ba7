"""The measurements. Each row takes one plugin, and yields its figures."""

import itertools
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from agent.hooks import protocol
from bench.nri import load, processes
from bench.nri.node import BAYPLAN, BenchNode, Subject, running_node

USUAL = 250  # running containers, at which the targets are stated
SANDBOX_SECONDS = 0.2
_PAUSE_SECONDS = 0.02
_WARM_UP = 10
_EVENTS_PER_LIFE = 9
# A peer may need minutes for what takes bayplan a second.
_PEERS_SECONDS = 15

Sample = TypeVar("Sample")


class Effort(NamedTuple):
    sizes: list[int]
    rounds: int
    starts: int
    events: int
    idle_seconds: float

    @property
    def usual(self) -> int:
        return USUAL if USUAL in self.sizes else self.sizes[-1]


class Figure(NamedTuple):
    title: str
    running: int
    samples: list[float]


def _sizes(subject: Subject, effort: Effort) -> list[int]:
    """A peer's first Synchronize may grow with the square of the containers, and outlast our patience."""
    return [size for size in effort.sizes if size <= USUAL or not subject.is_peer]


def _take(bench_node: BenchNode, samples: Iterable[Sample], count: int) -> list[Sample]:
    taken, deadline = [], time.monotonic() + _PEERS_SECONDS
    for sample in itertools.islice(samples, count):
        taken.append(sample)
        if not bench_node.ours and time.monotonic() > deadline:
            break
    return taken


def _lives(
    kind: str, *, pinned: bool, slices: bool, sharing: load.Sharing = load.PLAIN
) -> Callable[[Subject, Effort], Iterator[Figure]]:
    def row(subject: Subject, effort: Effort) -> Iterator[Figure]:
        if subject.is_peer and sharing is not load.PLAIN:  # it would not read these annotations
            return
        for running in _sizes(subject, effort):
            with running_node(subject, running, slices=slices, sharing=sharing) as bench_node:
                lives, pids = bench_node.lives(pinned=pinned), bench_node.pids()
                _take(bench_node, lives, _WARM_UP)
                with bench_node.profiled(f"{kind.replace(', ', '-')}-{running}"):
                    before = processes.cpu_ms(pids)
                    taken = _take(bench_node, lives, effort.rounds)
                    spent = processes.cpu_ms(pids) - before
            yield Figure(f"Create, {kind}, ms", running, [life.create_ms for life in taken])
            yield Figure(f"Life, {kind}, ms", running, [life.all_ms for life in taken])
            yield Figure(f"CPU time of a life, {kind}, ms", running, [spent / len(taken)])

    return row


def lone(subject: Subject, effort: Effort) -> Iterator[Figure]:
    """As on a quiet node, where the agent and the CPUs have gone to sleep since the last event."""
    for kind in "shared", "pinned":
        with running_node(subject, effort.usual, slices=True) as bench_node:
            lives = bench_node.lives(pinned=kind == "pinned", pause=_PAUSE_SECONDS)
            taken = _take(bench_node, lives, max(effort.rounds // 5, 2))
        yield Figure(f"Create, {kind}, after a pause, ms", effort.usual, [life.create_ms for life in taken])


def synchronize(subject: Subject, effort: Effort) -> Iterator[Figure]:
    for running in _sizes(subject, effort):
        with running_node(subject, running, slices=True) as bench_node:
            # A runtime sends one for each connection. A peer may take a second for a list of duplicates.
            again = bench_node.restart if subject.is_peer else bench_node.synchronize
            again()
            with bench_node.profiled(f"synchronize-{running}"):
                taken = _take(bench_node, iter(again, None), max(effort.rounds // 20, 2))
        yield Figure("Synchronize, ms", running, taken)


def idle(subject: Subject, effort: Effort) -> Iterator[Figure]:
    with running_node(subject, effort.usual) as bench_node:
        _take(bench_node, bench_node.lives(pinned=True), _WARM_UP)
        if bench_node.ours:
            bench_node.configure(idle_seconds=0.1)
            bench_node.synchronize()
            bench_node.wait_for_idle_exit()
        time.sleep(0.2)
        pids = bench_node.pids()
        before = processes.switches(pids)
        time.sleep(effort.idle_seconds)
        woken = processes.switches(pids) - before
        yield Figure("Idle memory, MiB", effort.usual, [processes.resident_mib(pids)])
        yield Figure("Idle wake-ups a second", effort.usual, [woken / effort.idle_seconds])


def busy(subject: Subject, effort: Effort) -> Iterator[Figure]:
    with running_node(subject, effort.usual, slices=True) as bench_node:
        lives, pids, sizes = bench_node.lives(pinned=True), bench_node.pids(), []
        tenth = -(-effort.events // (10 * _EVENTS_PER_LIFE))
        for _ in range(10):
            _take(bench_node, lives, tenth if bench_node.ours else min(tenth, 20))
            sizes.append(processes.resident_mib(pids))
        if bench_node.ours:
            bench_node.command("status")
            with_grpc = processes.resident_mib(pids)
    yield Figure("Busy memory, MiB", effort.usual, [max(sizes)])
    if bench_node.ours:
        yield Figure("Growth after a tenth of the events, MiB", effort.usual, [sizes[-1] - sizes[0]])
        yield Figure("Busy memory after a command, MiB", effort.usual, [with_grpc])


def _cold_start(
    bench_node: BenchNode, *, sandbox: bool = False, evicted: Iterable[str] = ()
) -> tuple[float, float]:
    """The milliseconds that the runtime waits for a pinned creation, and the MiB that the agent reads."""
    new = bench_node.workload(pinned=True)
    if not sandbox:
        bench_node.send((protocol.RUN_POD, new))
    bench_node.synchronize()  # so that nothing is left to wake the agent
    os.kill(bench_node.pids()[1], signal.SIGTERM)  # it exits as it does when idle
    bench_node.wait_for_idle_exit()
    processes.evict(evicted)
    time.sleep(0.1)  # `serve` spaces its starts
    waited = 0.0
    if sandbox:
        waited += sum(bench_node.send((protocol.RUN_POD, new)))
        time.sleep(SANDBOX_SECONDS)
    waited += sum(bench_node.send((protocol.CREATE, new)))
    read = processes.read_mib(bench_node.pids()[1:])
    bench_node.send(
        *((kind, new) for kind in (protocol.STOP, protocol.REMOVE, protocol.STOP_POD, protocol.REMOVE_POD))
    )
    return waited, read


def _agents_files(bench_node: BenchNode) -> set[str]:
    agent = bench_node.pids()[1]
    python = Path(f"/proc/{agent}/cmdline").read_text().partition("\0")[0]
    script = (
        "import sys, anyio, agent.daemon.main, agent.daemon.loop; anyio.run(anyio.sleep, 0)\n"
        "for m in list(sys.modules.values()): print(getattr(m, '__cached__', None))"
    )
    modules = subprocess.check_output([python, "-P", "-c", script], text=True).splitlines()
    return {*modules, *processes.mapped_files(agent), *map(str, bench_node.state.iterdir())}


def cold(subject: Subject, effort: Effort) -> Iterator[Figure]:
    if subject.name != BAYPLAN:
        return
    with running_node(subject, effort.usual, slices=True) as bench_node:
        for title, sandbox in ("Cold start, ms", False), ("Cold start behind a sandbox, ms", True):
            waits = [_cold_start(bench_node, sandbox=sandbox)[0] for _ in range(effort.starts)]
            yield Figure(title, effort.usual, waits)


def starved(subject: Subject, effort: Effort) -> Iterator[Figure]:
    if subject.name != BAYPLAN:
        return
    with running_node(subject, effort.usual, slices=True) as bench_node:
        evicted = _agents_files(bench_node)
        with processes.saturated():
            waits, reads = zip(
                *(_cold_start(bench_node, evicted=evicted) for _ in range(effort.starts)), strict=True
            )
    yield Figure("Cold start, starved, ms", effort.usual, list(waits))
    yield Figure("Read from disk in that start, MiB", effort.usual, list(reads))


ROWS = {
    "shared": _lives("shared", pinned=False, slices=True),
    "pinned": _lives("pinned, updates", pinned=True, slices=False),
    "slices": _lives("pinned, slices", pinned=True, slices=True),
    "member": _lives("member", pinned=False, slices=True, sharing=load.MEMBER),
    "growing": _lives("member, pool grows", pinned=False, slices=True, sharing=load.GROWING),
    "local": _lives("local", pinned=False, slices=True, sharing=load.LOCAL),
    "lone": lone,
    "synchronize": synchronize,
    "idle": idle,
    "busy": busy,
    "cold": cold,
    "starved": starved,
}
