"""The CPU time of an hour at rest: what each timer's unit runs, and the life of any agent that it starts.

A run that comes less than once an hour counts with its share. systemd's own work,
such as setting up a unit's sandbox, is not in the figures.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

from agent import files
from agent.cluster import heartbeat, rest
from agent.hooks import protocol
from bench.nri import processes
from bench.nri.load import Workload
from bench.nri.node import BenchNode, Subject, running_node
from testnode import host
from testnode.wait import until
from tests.cluster.control_plane import NODE_OBJECTS, PODS, TOPOLOGIES, ControlPlane
from tests.doctor import helpers as doctor
from tests.fakes import machines
from tests.fakes.kernel import cgroup_of

if TYPE_CHECKING:
    from bench.nri.rows import Effort

HOUR, HOUR_WITH_VIEW = "CPU time of an hour at rest, s", "The same with the cluster's view, s"
IDLE_SECONDS = 30  # the default
_CHECK, _PUBLISH = "bayplan-reconcile.service", "bayplan-publish.service"
_CHECKS, _HEARTBEATS, _DRY_RUNS = 12, 60, 1 / 24  # in an hour
_ROUNDS = 3600 / rest.LONGEST_SECONDS + _DRY_RUNS  # a round follows each dry run
_ONE_PINNED_IN = 16
_THREADS = "\n".join(map(str, range(5_000_000, 5_000_020)))  # above the highest id that a kernel gives
_SERIES_SECONDS = 20  # after which no further run of a series is started
_START = protocol.RUN_POD, protocol.CREATE, protocol.POST_CREATE, protocol.START, protocol.POST_START
_UNITS = (
    "import json, sys; from agent.install import templates; from agent.policy.config import Paths\n"
    "print(json.dumps(templates.units(sys.argv[1], Paths(run_dir=sys.argv[2], state_dir=sys.argv[3]))))"
)


class _Resting:
    """The nodes wait for their agents' idle exits together, and take turns at running a unit."""

    _turn = threading.Lock()

    def __init__(self, stack: contextlib.ExitStack, subject: Subject, running: int) -> None:
        pinned = max(running // _ONE_PINNED_IN, 1)
        node = self._node = stack.enter_context(running_node(subject, running - pinned, slices=True))
        self.workloads = [*node.running, *(node.workload(pinned=True) for _ in range(pinned))]
        for new in self.workloads[-pinned:]:
            for kind in _START:
                node.send((kind, new))
        for _, container in self.workloads:
            machines.put(node.folder, f"root/sys/fs/cgroup{cgroup_of(container)}/cgroup.threads", _THREADS)
        pods, containers = ({it.id: it for it in each} for each in zip(*self.workloads, strict=True))
        runtime = doctor.Cri(SimpleNamespace(pods=pods, containers=containers))
        stack.enter_context(doctor.serving(runtime, node.folder / "cri.sock"))
        self._units = _units(node)
        node.configure(idle_seconds=IDLE_SECONDS)
        machines.put(node.folder, "conf.d/cri.toml", f'[paths]\ncri_socket = "{node.folder}/cri.sock"')

    def publish_to(self, control_plane: ControlPlane, name: str) -> None:
        control_plane.api.request("POST", "/api/v1/nodes", {"metadata": {"name": name}})
        for workload in self.workloads:
            _add_pod(control_plane, name, workload)
        text = f'[cluster]\nkubeconfig = "{control_plane.folder}/admin"\nnode_name = "{name}"'
        machines.put(self._node.folder, "conf.d/cluster.toml", text)

    def settle(self, *units: str) -> None:
        """Lets the work that follows the last change pass, and does not wait for the idle exits."""
        self._node.command("reconcile")
        for unit in units * 3:
            self._start(unit)
            time.sleep(0.5)
            until(lambda: len(self._node.pids()) <= 2, "the dry run", 120, 0.1)
            for agent in self._node.pids()[1:]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(agent, signal.SIGTERM)
            self._node.wait_for_idle_exit()
        metrics = (self._node.folder / "run-metrics/bayplan.prom").read_text()
        if "\nbayplan_problems 0\n" not in metrics:
            raise SystemExit(f"{self._node.subject.name} has problems, so its node is not at rest")

    def usual_ms(self, unit: str, most: int) -> float:
        """The mean, since the kernel counts an agent that has exited in whole ticks."""
        taken, deadline = [], time.monotonic() + _SERIES_SECONDS
        while len(taken) < most and time.monotonic() < deadline:
            taken.append(self._cpu_ms(unit))
        return sum(taken) / len(taken)

    def rare_ms(self, unit: str, file: str) -> float:
        """Of a run that finds this file out of date. Nothing for a release whose runs are all alike."""
        try:
            (self._node.folder / "run" / file).unlink()
        except FileNotFoundError:
            return 0
        return self._cpu_ms(unit)

    def _cpu_ms(self, unit: str) -> float:
        before = self._served_ms()
        own = self._start(unit)
        until(lambda: not self._agent_runs(), "the agent to exit", 120, 0.1)
        return own + self._served_ms() - before

    def _agent_runs(self) -> bool:
        relay = self._node.process.pid
        children = files.read(f"/proc/{relay}/task/{relay}/children")
        return bool(self._node.pids()[1:] if children is None else children)

    def _served_ms(self) -> float:
        """Of the relay, and of all the agents that it has started and their children."""
        relay = self._node.process.pid
        ticks = Path(f"/proc/{relay}/stat").read_text().rpartition(")")[2].split()[13:15]
        return processes.cpu_ms([relay]) + 1000 * sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def _start(self, unit: str) -> float:
        spent, variables = 0.0, {"PATH": os.environ["PATH"], "SERVICE_RESULT": "success"}
        with self._turn:
            for line in re.findall(r"(?m)^Exec\w+=[-+]*(.*)", self._units[unit]):
                words = shlex.split(line.replace("$$", "$"))
                with subprocess.Popen(words, env=variables, stdout=subprocess.DEVNULL) as process:
                    _, status, usage = os.wait4(process.pid, 0)
                if status:
                    raise SystemExit(f"{unit} of {self._node.subject.name} has failed")
                spent += 1000 * (usage.ru_utime + usage.ru_stime)
        return spent


def _units(node: BenchNode) -> dict[str, str]:
    """As the subject's own `bayplan install` would write them."""
    python = Path(f"/proc/{node.process.pid}/cmdline").read_text().partition("\0")[0]
    places = node.folder / "config.toml", node.folder / "run", node.state
    return json.loads(subprocess.check_output([python, "-I", "-c", _UNITS, *places]))


def _add_pod(control_plane: ControlPlane, node: str, workload: Workload) -> None:
    """As the mirror of a static pod, which lets it have the uid that the runtime knows."""
    name, variables = f"{node}-{workload.pod.name}", (it.decode() for it in workload.container.variables)
    env = [dict(zip(("name", "value"), it.split("=", 1), strict=True)) for it in variables]
    metadata = {"name": name, "annotations": {"kubernetes.io/config.mirror": workload.pod.uid}}
    spec = {"nodeName": node, "containers": [{"name": "app", "image": "none", "env": env}]}
    control_plane.api.request("POST", PODS, {"metadata": metadata, "spec": spec})
    control_plane.api.request("PATCH", f"{PODS}/{name}/status", {"status": {"phase": "Running"}})


def _control_plane(stack: contextlib.ExitStack) -> ControlPlane:
    host.install_packages()
    control_plane = ControlPlane(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-"))))
    stack.callback(control_plane.stop)
    control_plane.start()
    control_plane.apply(host.CHECKOUT / "deploy")
    find = control_plane.api.find
    until(lambda: find(TOPOLOGIES) and find(NODE_OBJECTS), "the definitions to be served", 120, 0.1)
    return control_plane


def _alone(node: _Resting, most: int) -> dict[str, float]:
    check, dry_run = node.usual_ms(_CHECK, most), node.rare_ms(_CHECK, files.LAST_DRY_RUN)
    hour = (_CHECKS * check + _DRY_RUNS * dry_run) / 1000
    return {"A periodic check, CPU ms": check, "One with the dry run, CPU ms": dry_run, HOUR: hour}


def _with_view(node: _Resting, most: int) -> dict[str, float]:
    run = node.usual_ms(_PUBLISH, most)
    check = node.usual_ms(_CHECK, most)
    full = node.rare_ms(_PUBLISH, heartbeat.RECORD)
    hour = (_CHECKS * check + _HEARTBEATS * run + (_ROUNDS * (full - run) if full else 0)) / 1000
    return {
        "A timed run of the publisher, CPU ms": run,
        "One with a round, CPU ms": full,
        HOUR_WITH_VIEW: hour,
    }


def figures(subjects: list[Subject], effort: "Effort") -> Iterator[tuple[str, tuple[str, int, list[float]]]]:
    """A row. It needs a real API server for the cluster's view, which only root can set up."""
    ours = [subject for subject in subjects if subject.is_ours]
    with contextlib.ExitStack() as stack:
        alone = {it.name: _Resting(stack, it, effort.usual) for it in ours}
        viewed = {it.name: _Resting(stack, it, effort.usual) for it in ours if not host.unsupported()}
        control_plane = _control_plane(stack) if viewed else None
        for number, node in enumerate(viewed.values()):
            node.publish_to(control_plane, f"bench-{number}")
        pool = stack.enter_context(ThreadPoolExecutor(2 * len(ours)))
        settling = [pool.submit(it.settle, _CHECK) for it in alone.values()]
        settling += [pool.submit(it.settle, _CHECK, _PUBLISH) for it in viewed.values()]
        for each in settling:
            each.result()
        plain = {name: pool.submit(_alone, it, effort.starts) for name, it in alone.items()}
        with_view = {name: pool.submit(_with_view, it, effort.starts) for name, it in viewed.items()}
        for name, measuring in plain.items():
            found = measuring.result()
            if name in with_view:
                found |= with_view[name].result()
                found[HOUR_WITH_VIEW] += _DRY_RUNS * found["One with the dry run, CPU ms"] / 1000
            yield from ((name, (title, effort.usual, [value])) for title, value in found.items() if value)
