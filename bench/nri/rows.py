"""The measurements. Each row takes the plugins, bayplan first, and yields each figure with its plugin."""

import contextlib
import itertools
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from agent.hooks import protocol
from bench.nri import load, processes, rest
from bench.nri.node import BAYPLAN, EVENTS_PER_LIFE, BenchNode, Subject, running_node

USUAL = 250  # running containers, at which the targets are stated
SANDBOX_SECONDS = 0.2
_WARM_UP = 10
_LIVES_IN_A_TURN = 5
# A peer may need minutes for what takes bayplan a second.
_PEERS_SECONDS = 15

Sample = TypeVar("Sample")


class Effort(NamedTuple):
    sizes: list[int]
    rounds: int
    starts: int
    events: int
    idle_seconds: float
    pause: float  # in seconds, before each event of a life

    @property
    def usual(self) -> int:
        return USUAL if USUAL in self.sizes else self.sizes[-1]


class Figure(NamedTuple):
    title: str
    running: int
    samples: list[float]


Row = Callable[[list[Subject], Effort], Iterator[tuple[str, Figure]]]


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


def _in_turns(series: dict[str, Iterator[Sample]], count: int, turn: int) -> dict[str, list[Sample]]:
    """A machine's speed drifts by more than most differences, so each plugin gets some of every minute."""
    taken: dict[str, list[Sample]] = {name: [] for name in series}
    for done in range(0, count, turn):
        for name, samples in series.items():
            taken[name] += itertools.islice(samples, min(turn, count - done))
    return taken


def _lives(kind: str, *, pinned: bool, slices: bool, sharing: load.Sharing = load.PLAIN) -> Row:
    def at_size(subjects: list[Subject], running: int, effort: Effort) -> Iterator[tuple[str, Figure]]:
        with contextlib.ExitStack() as stack:
            nodes = {
                subject.name: stack.enter_context(
                    running_node(subject, running, slices=slices, sharing=sharing)
                )
                for subject in subjects
            }
            for bench_node in nodes.values():
                _take(bench_node, bench_node.lives(pinned=pinned), _WARM_UP)
            stack.enter_context(nodes[BAYPLAN].profiled(f"{kind.replace(', ', '-')}-{running}"))
            before = {name: processes.cpu_ms(it.pids()) for name, it in nodes.items()}
            series = {name: it.lives(pinned=pinned, pause=effort.pause) for name, it in nodes.items()}
            for name, lives in _in_turns(series, effort.rounds, _LIVES_IN_A_TURN).items():
                spent = processes.cpu_ms(nodes[name].pids()) - before[name]
                yield name, Figure(f"Create, {kind}, ms", running, [life.create_ms for life in lives])
                yield name, Figure(f"Life, {kind}, ms", running, [life.all_ms for life in lives])
                yield name, Figure(f"CPU time of a life, {kind}, ms", running, [spent / len(lives)])

    def row(subjects: list[Subject], effort: Effort) -> Iterator[tuple[str, Figure]]:
        if sharing is not load.PLAIN:  # no other plugin reads these annotations
            yield from at_size(subjects[:1], effort.usual, effort)
            return
        for running in effort.sizes:
            yield from at_size([it for it in subjects if running in _sizes(it, effort)], running, effort)

    return row


def _one_by_one(measure: Callable[[Subject, Effort], Iterator[Figure]]) -> Row:
    return lambda subjects, effort: ((it.name, each) for it in subjects for each in measure(it, effort))


def synchronize(subject: Subject, effort: Effort) -> Iterator[Figure]:
    for running in _sizes(subject, effort):
        with running_node(subject, running, slices=True) as bench_node:
            # A runtime sends one for each connection. A peer may take a second for a list of duplicates.
            again = bench_node.restart if subject.is_peer else bench_node.synchronize
            again()
            with bench_node.profiled(f"synchronize-{running}"):
                taken = _take(bench_node, iter(again, None), effort.starts)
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
        tenth = -(-effort.events // (10 * EVENTS_PER_LIFE))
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


def _cold_starts(bench_node: BenchNode, *, sandbox: bool) -> Iterator[float]:
    while True:
        yield _cold_start(bench_node, sandbox=sandbox)[0]


def cold(subjects: list[Subject], effort: Effort) -> Iterator[tuple[str, Figure]]:
    with contextlib.ExitStack() as stack:
        ours = [subject for subject in subjects if subject.is_ours]
        nodes = {it.name: stack.enter_context(running_node(it, effort.usual, slices=True)) for it in ours}
        for title, sandbox in ("Cold start, ms", False), ("Cold start behind a sandbox, ms", True):
            series = {name: _cold_starts(it, sandbox=sandbox) for name, it in nodes.items()}
            for name, waits in _in_turns(series, effort.starts, 1).items():
                yield name, Figure(title, effort.usual, waits)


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
    "synchronize": _one_by_one(synchronize),
    "idle": _one_by_one(idle),
    "busy": _one_by_one(busy),
    "rest": rest.figures,
    "cold": cold,
    "starved": _one_by_one(starved),
}
