"""A real relay and real agents, between a made-up runtime and a made-up kernel."""

import contextlib
import fcntl
import os
import socket
import subprocess
import sys
import time

from agent.hooks import launch, protocol
from agent.state import checkpoint
from agent.state.database import Database
from testnode.wait import until
from tests.fakes import runtime
from tests.fakes.kernel import SharedKernel
from tests.fakes.runtime import PATIENCE, FakeRuntime
from tests.faults.supervisor import FaultControls


def wait_for(condition, what):
    return until(condition, what, PATIENCE, 0.0005)


class Runtime(FakeRuntime):
    """Carries on without its plugin, as a real one does."""

    def __init__(self, path):
        super().__init__(path, timeout=PATIENCE)
        self.cut = None  # the number of events before it, and the function that ends the connection
        self.missed = []  # kinds of event and container ids
        self.slowest = 0.0

    def send(self, event, pod, container=None, wanted=None):
        if self.cut and self.cut[0] == 0:
            request = runtime.encode([(1, pod), (2, container), (3, wanted)])
            if event in runtime.OWN_CALLS:
                self.plugins[0].begin(runtime.OWN_CALLS[event], request, self.timeout)
            else:
                change = runtime.encode([(1, event), (2, pod), (3, container)])
                self.plugins[0].begin("StateChange", change, self.timeout)
            self.cut[1]()
            self.cut, self.plugins = None, []
        elif self.cut:
            self.cut = self.cut[0] - 1, self.cut[1]
        if not self.plugins:
            self.missed.append((event, container and container.id))
            return b""
        started = time.monotonic()
        try:
            return super().send(event, pod, container, wanted)
        finally:
            self.slowest = max(self.slowest, time.monotonic() - started)


class Node:
    def __init__(self, host, stack, own_disk):
        self.host, self.controls = host, FaultControls.of(host.folder)
        self.kernel = SharedKernel(host.root)
        self.runtime = stack.enter_context(Runtime(host.nri))
        self._log = stack.enter_context(open(host.folder / "log", "ab"))  # noqa: SIM115
        host.run.mkdir(0o700)
        host.state.mkdir(0o700)
        with socket.create_server(str(host.run / protocol.SOCKET), family=socket.AF_UNIX) as listener:
            passed = fcntl.fcntl(listener, fcntl.F_DUPFD_CLOEXEC, 10)
        command = [sys.executable, "-m", "tests.faults.supervisor", host.folder, str(passed)]
        if own_disk:
            script = 'mount -t tmpfs -o size=8m disk "$0" && exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", script, host.state, *command]
        self._supervisor = subprocess.Popen(
            command, cwd=launch.ROOT, pass_fds=[passed], stdin=subprocess.PIPE, stderr=self._log
        )
        os.close(passed)
        stack.enter_context(self._supervisor)
        stack.callback(self._supervisor.kill)
        stack.callback(self.end_agent, 9)
        wait_for(lambda: self.controls.ready or self._supervisor.poll(), "the supervisor")
        assert self.controls.ready
        self.start_relay()
        stack.callback(self.kill_relay)

    def start_relay(self):
        command = launch.command(str(self.host.nri), str(self.host.run), str(self.host.state), None)
        self._relay = subprocess.Popen(command, stderr=self._log)

    def kill_relay(self):
        self._relay.kill()
        self._relay.wait()

    def end_agent(self, signal):
        if pid := self.controls.agent:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal)
            wait_for(lambda: self.controls.agent != pid or self._supervisor.poll(), "the agent's end")

    @contextlib.contextmanager
    def without_agent(self, signal):
        """Ends the agent and makes its successor wait. The relay starts one at once after a kill."""
        self.controls.paused = True
        try:
            self.end_agent(signal)
            yield
        finally:
            self.controls.paused = False

    def on_disk(self, script):
        """Runs where the state directory, $0, is a small file system that nobody else sees."""
        enter = ["nsenter", "--mount", "--target", str(self._supervisor.pid)]
        done = subprocess.run([*enter, "sh", "-c", script, self.host.state], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def ledger(self):
        with contextlib.closing(Database(str(self.host.run / checkpoint.FILE))) as copy:
            return checkpoint.decode(copy.read()[1])[0]

    def log(self):
        return (self.host.folder / "log").read_text()


@contextlib.contextmanager
def running(host, *, own_disk=False):
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: print((host.folder / "log").read_text()[-5000:]))
        node = Node(host, stack, own_disk)
        yield node
        assert "Traceback" not in node.log()
