"""One plugin on a made-up node of 128 CPUs, and the runtime that drives it."""

import contextlib
import itertools
import os
import pstats
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from agent.cgroups import paths
from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.topology import cpulist
from bench.nri import load, processes, sysfs
from bench.nri.connection import Connection
from bench.nri.load import Sharing, Workload
from testnode.wait import until
from tests.fakes import machines
from tests.fakes.cluster import overlay
from tests.fakes.kernel import QOS, cgroup_of
from tests.fakes.runtime import Dropped, FakeRuntime, Refused

BAYPLAN, NOTHING = "bayplan", "nothing"
_LIFE = (
    protocol.RUN_POD,
    protocol.CREATE,
    protocol.POST_CREATE,
    protocol.START,
    protocol.POST_START,
    protocol.STOP,
    protocol.REMOVE,
    protocol.STOP_POD,
    protocol.REMOVE_POD,
)
EVENTS_PER_LIFE = len(_LIFE)


class Subject(NamedTuple):
    name: str
    command: str  # with {socket}, {host_root}, {state_dir} and {run_dir}, or for bayplan with {config}
    disk: str  # where its state directory goes
    profile: str = ""  # the folder for the agent's profiles

    @property
    def is_ours(self) -> bool:
        """Whether it is bayplan, of any release."""
        return "{config}" in self.command

    @property
    def is_peer(self) -> bool:
        return not self.is_ours and self.name != NOTHING


class Life(NamedTuple):
    create_ms: float
    all_ms: float


class BenchNode:
    def __init__(
        self, subject: Subject, stack: contextlib.ExitStack, running: int, slices: bool, sharing: Sharing
    ) -> None:
        """Only prepares the node."""
        self.subject, self.ours, self._slices = subject, subject.is_ours, slices
        self._sharing = sharing
        # A node has its run directory and the kernel's files in memory.
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm", prefix="bench-")))
        self.state = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=subject.disk, prefix="bench-")))
        self._root = sysfs.write(self.folder / "root")
        if slices:
            machines.put(self._root, "sys/fs/cgroup/cgroup.controllers", "cpuset cpu memory")
            for cgroup in QOS:
                self._write_cgroup(cgroup)
        self.configure(idle_seconds=3600)
        self._serial = itertools.count()
        self.running = [self._workload(False, sharing.of_running) for _ in range(running)]
        self._by_id = {container.id: container for _, container in self.running}
        for container in self._by_id.values():
            container.state = nri.Container.RUNNING

    def connect(self, stack: contextlib.ExitStack) -> None:
        self._runtime = stack.enter_context(FakeRuntime(self.folder / "nri.sock", timeout=300))
        self._runtime.known_events = -1  # a peer may want later ones
        self._plugin = stack.enter_context(contextlib.ExitStack())
        self.restart()
        for container in self._by_id.values():
            self._run(container)

    def restart(self) -> float:
        """A new process on the same state directory. Returns the milliseconds of its Synchronize."""
        self._plugin.close()
        self.process = self._start()
        self._plugin.callback(self.process.wait)
        self._plugin.callback(self.process.terminate)
        self.connection = self._plugin.enter_context(contextlib.closing(Connection(self._runtime.greet())))
        return self.synchronize()

    def configure(self, idle_seconds: float) -> None:
        text = (
            f'[paths]\nhost_root = "{self._root}"\nnri_socket = "{self.folder}/nri.sock"\n'
            f'state_dir = "{self.state}"\nrun_dir = "{self.folder}/run"\n'
            f'[agent]\nidle_seconds = {idle_seconds}\n[cpu]\nreserved = "0-1"\n{self._sharing.config}'
        )
        machines.put(self.folder, "config.new", text)
        (self.folder / "config.new").replace(self.folder / "config.toml")

    def command(self, name: str) -> None:
        words = shlex.split(self.subject.command)
        program = words[: words.index("serve")]
        subprocess.run(
            [*program, name, "--config", self.folder / "config.toml"], capture_output=True, check=True
        )

    def pids(self) -> list[int]:
        return processes.family(self.process.pid)

    def wait_for_idle_exit(self) -> None:
        until(lambda: len(self.pids()) == 1, "the agent to exit", 120, 0.02)

    def workload(self, *, pinned: bool) -> Workload:
        return self._workload(pinned, self._sharing.of_new)

    def _workload(self, pinned: bool, annotations: Mapping[str, str]) -> Workload:
        made = load.workload(next(self._serial), pinned=pinned, annotations=annotations)
        self._write_cgroup(paths.expand(made.pod.linux.cgroup_parent))
        return made

    def send(self, *events: tuple[int, Workload], pause: float = 0) -> list[float]:
        """Back to back, after the pause. Returns the milliseconds of each, and does what the replies say."""
        requests = [self.connection.event(*event) for event in events]
        time.sleep(pause)
        started, replies = self.connection.exchange(requests)
        for (kind, about), reply in zip(events, replies, strict=True):
            payload = reply.payload
            if kind == protocol.CREATE:
                self._created(about.container, nri.CreateReply.FromString(payload))
            elif kind == protocol.STOP:
                self._apply(nri.UpdatesReply.FromString(payload).updates)
            elif kind == protocol.REMOVE_POD and self._slices:
                shutil.rmtree(f"{self._root}/sys/fs/cgroup{paths.expand(about.pod.linux.cgroup_parent)}")
        times = [started, *(reply.at for reply in replies)]
        return [1000 * (end - start) for start, end in itertools.pairwise(times)]

    def synchronize(self) -> float:
        started, replies = self.connection.exchange(self.connection.snapshot(self.running))
        self._apply(nri.UpdatesReply.FromString(replies[-1].payload).updates)
        return 1000 * (replies[-1].at - started)

    def lives(self, *, pinned: bool, pause: float = 0) -> Iterator[Life]:
        """The runtime pauses before each event, as it does for its own work. Only its waits count."""
        while True:
            new, waits = self.workload(pinned=pinned), {}
            for kind in _LIFE:
                with self.reporting_failure():  # here, since several nodes may be running
                    (waits[kind],) = self.send((kind, new), pause=pause)
            yield Life(waits[protocol.CREATE], sum(waits.values()))

    @contextlib.contextmanager
    def reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (Dropped, Refused, TimeoutError) as error:
            said = (self.folder / "log").read_text(errors="replace")[-2000:]
            raise SystemExit(f"{self.subject.name} failed: {error}. Its last words:\n{said}") from None

    @contextlib.contextmanager
    def profiled(self, name: str) -> Iterator[None]:
        if not (self.ours and self.subject.profile):
            yield
            return
        agent, dump = self.pids()[1], self.folder / "profile"
        os.kill(agent, signal.SIGUSR1)
        yield
        os.kill(agent, signal.SIGUSR2)
        until(dump.exists, "the agent's profile", 60, 0.02)
        kept = shutil.move(dump, f"{self.subject.profile}/{name}.prof")
        print(kept, file=sys.stderr)
        pstats.Stats(kept, stream=sys.stderr).strip_dirs().sort_stats("cumulative").print_stats(35)

    def _start(self) -> subprocess.Popen[bytes]:
        places = {"socket": "nri.sock", "host_root": "root", "run_dir": "run", "config": "config.toml"}
        places = {key: self.folder / name for key, name in places.items()} | {"state_dir": self.state}
        command = [word.format(**places) for word in shlex.split(self.subject.command)]
        places["run_dir"].mkdir(0o700, exist_ok=True)
        ignored = "PYTHONDONTWRITEBYTECODE", "PYTHONPATH"  # which would have each release run the same code
        environment = {key: value for key, value in os.environ.items() if key not in ignored}
        if self.ours and self.subject.profile:
            environment["PYTHONPATH"] = str(Path(__file__).with_name("profiling"))
            environment["BENCH_PROFILE"] = str(self.folder / "profile")
        with open(self.folder / "log", "wb") as log:
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def _created(self, container: nri.Container, reply: nri.CreateReply) -> None:
        pinned = container.linux.resources.cpu.shares.value == 1024 * load.PINNED_CPUS
        overlay(container.linux.resources, reply.adjust.linux.resources, whole=True)
        self._apply(reply.updates)
        container.state = nri.Container.RUNNING
        self._run(container)
        if self.ours:  # a wrong answer would be timed for nothing
            cpus = cpulist.parse(container.linux.resources.cpu.cpus).bit_count()
            moves_others = not self._slices if pinned else self._sharing.moves_others
            expected = (load.PINNED_CPUS,) if pinned else self._sharing.cpus
            if cpus not in expected or len(reply.updates) != (len(self.running) if moves_others else 0):
                raise Dropped(f"a creation got {cpus} CPUs and {len(reply.updates)} updates")

    def _apply(self, updates: list[nri.Update]) -> None:
        for update in updates:
            if container := self._by_id.get(update.container_id):
                container.linux.resources.cpu.cpus = update.linux.resources.cpu.cpus

    def _run(self, container: nri.Container) -> None:
        cpu = container.linux.resources.cpu
        self._write_cgroup(cgroup_of(container), cpu.cpus, cpu.mems, max(cpu.quota.value, 0) or "max")
        if self._slices:  # the runtime's process, which waits for the start
            machines.put(self._root, f"sys/fs/cgroup{cgroup_of(container)}/cgroup.threads", os.getpid())

    def _write_cgroup(self, cgroup: str, cpus: str = "", mems: str = "", quota: object = 200_000) -> None:
        content = {"cpuset.cpus": cpus, "cpuset.mems": mems, "cpu.max": f"{quota} 100000"}
        for name, value in content.items() if self._slices else ():
            machines.put(self._root, f"sys/fs/cgroup{cgroup}/{name}", value)


@contextlib.contextmanager
def running_node(
    subject: Subject, running: int, *, slices: bool = False, sharing: Sharing = load.PLAIN
) -> Iterator[BenchNode]:
    """With `slices` the node has a cgroup v2 tree, and bayplan moves the pool there."""
    with contextlib.ExitStack() as stack:
        bench_node = BenchNode(subject, stack, running, slices, sharing)
        with bench_node.reporting_failure():
            bench_node.connect(stack)
            yield bench_node
