"""The agent's service, a CRI server on a socket of the test's own, and real processes to signal."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading

import anyio
from anyio.from_thread import start_blocking_portal
from grpclib import GRPCError, Status
from grpclib.server import Server

from agent.config_files import Source
from agent.daemon.loop import ServeLoop
from agent.daemon.server import EventServer
from agent.engine.core import Engine
from agent.environment import Environment
from agent.gen.rpc.runtime import v1
from agent.hooks import protocol
from testnode.wait import until
from tests.fakes.host import DirectRuntime
from tests.fakes.kernel import CgroupCluster, cgroup_of
from tests.fakes.machines import put
from tests.fakes.runtime import Refused

KEY = "notifiers.bayplan"
BAYPLAN = [sys.executable, "-m", "agent"]
# Says which signals reach it. Anything on its input makes it answer with those that are still waiting.
LISTENER = """
import signal, sys
wanted = {signal.SIGHUP, signal.SIGWINCH, 37}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("[]", flush=True)
for line in sys.stdin:
    print([it.si_signo for it in iter(lambda: signal.sigtimedwait(wanted, 0), None)], flush=True)
"""


def eventually(condition, what):
    return until(condition, what, 120, 0.02)


class Listener:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-ISc", LISTENER], text=True, **pipes)
        self.pid = self.process.pid
        self.process.stdout.readline()

    def received(self):
        """The signals since the last call."""
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def end(self):
        if self.process.returncode is None:
            self.process.communicate()


class Agent(DirectRuntime):
    """The service on a loop of its own, behind its two sockets. A restart cancels whatever it was doing."""

    _stack = None

    def restart_agent(self):
        self.close()
        stack = self._stack = contextlib.ExitStack()
        self.host.run.mkdir(exist_ok=True)
        events, control = (stack.enter_context(self._listen(name)) for name in ("e", protocol.CONTROL_SOCKET))
        self._door = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._door.connect(events.getsockname())
        self._door.settimeout(120)
        portal = self._portal = stack.enter_context(start_blocking_portal())
        self.environment = Environment(Source(str(self.host.config)))
        self.engine = portal.call(lambda: Engine(self.environment))
        stack.callback(portal.call, self.engine.close)
        service = self._loop = ServeLoop(EventServer(self.engine, events), control)
        self.serving = portal.start_task_soon(service.run)
        stack.callback(self.serving.result, 120)
        stack.callback(portal.call, service.stop)
        self.call(protocol.CONFIGURE, self.greeting)

    def _listen(self, name):
        (self.host.run / name).unlink(missing_ok=True)
        listener = socket.create_server(str(self.host.run / name), family=socket.AF_UNIX)
        listener.setblocking(False)
        return listener

    def close(self):
        if self._stack:
            self._stack.close()

    def call(self, kind, message):
        self._door.sendall(protocol.frame(kind, message.SerializeToString()))
        reader = protocol.Reader()
        while not (frames := reader.feed(data := self._door.recv(1 << 16))):
            assert data, "the agent has hung up"
        if frames[0][0] != protocol.OK:
            raise Refused(frames[0][0], frames[0][1].decode())
        return frames[0][1]

    def pass_time(self, seconds):
        """On the agent's own clock, so that whatever it meant to do sooner has had its turn."""
        self._portal.call(anyio.sleep, seconds)

    def finish(self):
        """Waits until no notifier runs or is about to."""
        self._portal.call(anyio.wait_all_tasks_blocked)
        eventually(lambda: not self._portal.call(lambda: self._loop.notifying), "the notifiers to finish")


class Kubelet(CgroupCluster):
    """Its kernel also works out each container's effective CPUs, unless that is `frozen`."""

    frozen = False

    def start(self, container):
        super().start(container)
        self.write_effective_cpus()
        return container

    def _apply(self, updates):
        super()._apply(updates)
        self.write_effective_cpus()

    def update(self, container, **changes):
        super().update(container, **changes)
        self._write_cpuset(container)
        self.write_effective_cpus()

    def write_effective_cpus(self):
        for container in () if self.frozen else self.containers.values():
            if (folder := self.kernel.folder(cgroup_of(container))).exists():
                put(folder, "new", ",".join(map(str, self.kernel.runs_on(container))))
                os.replace(folder / "new", folder / "cpuset.cpus.effective")

    def file(self, container):
        (mount,) = self.adjustments[container.id].mounts
        with open(f"{mount.source}/placement.json") as file:
            return json.load(file)


class Cri(v1.RuntimeServiceBase):
    """Serves a cluster's pods. It runs no command: it notes each in `ran`, and answers as `answer` does."""

    def __init__(self, path, cluster):
        self.cluster, self.ran, self.pids, self.cgroups = cluster, [], {}, {}
        self.created = {}  # seconds since 1970, by container id
        self.answer = lambda command: v1.Outcome(b"done\n")
        self.gate, self.away, self.failed_calls = threading.Event(), False, 0
        self.gate.set()
        ready = threading.Event()

        async def serve():
            self._loop, self._end, server = asyncio.get_running_loop(), asyncio.Event(), Server([self])
            await server.start(path=str(path))
            ready.set()
            await self._end.wait()
            server.close()

        self._thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
        self._thread.start()
        assert ready.wait(120)

    def close(self):
        self._loop.call_soon_threadsafe(self._end.set)
        self._thread.join()

    def _fail_if_away(self):
        if self.away:
            self.failed_calls += 1
            raise GRPCError(Status.UNAVAILABLE, "starting")

    async def list_pod_sandbox(self, message):
        self._fail_if_away()
        return v1.ListedSandboxes(
            [
                v1.ListedSandbox(
                    pod.id,
                    v1.PodName(pod.name, pod.uid, pod.namespace),
                    labels=dict(pod.labels),
                    annotations=dict(pod.annotations),
                    runtime_handler=pod.runtime_handler,
                )
                for pod in list(self.cluster.pods.values())
            ]
        )

    async def pod_sandbox_status(self, message):
        self._fail_if_away()
        pod = self.cluster.pods[message.sandbox_id]
        return v1.SandboxReply(v1.Sandbox(dict(pod.labels), dict(pod.annotations), pod.runtime_handler))

    async def list_containers(self, message):
        return v1.ListedContainers(
            [
                v1.ListedContainer(
                    each.id,
                    each.pod_id,
                    v1.ContainerName(each.name),
                    self._state(each),
                    int(self.created.get(each.id, 1) * 1e9),
                )
                for each in list(self.cluster.containers.values())
            ]
        )

    async def container_status(self, message):
        each = self.cluster.containers[message.container_id]
        spec = {"linux": {"cgroupsPath": self.cgroups.get(each.id, each.linux.cgroups_path)}}
        info = json.dumps({"pid": self.pids.get(each.id, 0), "runtimeSpec": spec})
        return v1.ContainerReply(v1.ContainerStatus(self._state(each)), {"info": info})

    async def exec_sync(self, message):
        outcome = self.answer(message)
        self.ran.append(message)
        while not self.gate.is_set():
            await asyncio.sleep(0.01)
        return outcome

    @staticmethod
    def _state(container):
        running = container.state == container.RUNNING
        return v1.ContainerState.RUNNING if running else v1.ContainerState.CREATED
