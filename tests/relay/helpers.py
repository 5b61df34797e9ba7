"""What the relay's tests share: sample events, a scripted end of the agent's socket and a relay process."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from agent.gen import nri_pb2
from agent.hooks import launch, protocol
from tests.fakes.runtime import PATIENCE, encode

ROOT = Path(__file__).parents[2]
RULES = {
    "shared": "2-15",
    "pin": "guaranteed",
    "essential": ["kube-*"],
    "keys": ["cpus.bayplan", "devices.nri.io"],
    "suffix": ".bayplan",
}
PINNED = nri_pb2.CreateReply(adjust={"linux": {"resources": {"cpu": {"cpus": "4-5"}}}}).SerializeToString()


def pod(qos="burstable", namespace="shop", annotations=None) -> nri_pb2.Pod:
    parent = "kubepods-pod1.slice" if qos == "guaranteed" else f"kubepods-{qos}-pod1.slice"
    linux = {"cgroup_parent": parent}
    return nri_pb2.Pod(id="p1", name="web", namespace=namespace, annotations=annotations, linux=linux)


def resources(cpus: float = 0, cpuset: str = "") -> nri_pb2.Resources:
    return nri_pb2.Resources(cpu={"shares": {"value": int(cpus * 1024)}, "cpus": cpuset})


def container(name="app", cpus: float = 2) -> nri_pb2.Container:
    return nri_pb2.Container(id=f"id-{name}", pod_id="p1", name=name, linux={"resources": resources(cpus)})


def event(*parts) -> bytes:
    return encode(enumerate(parts, 1))


def cpus_of(create_reply: bytes) -> str:
    return nri_pb2.CreateReply.FromString(create_reply).adjust.linux.resources.cpu.cpus


def write_rules(directory: Path, **changes) -> None:
    (directory / "fallback.json").write_text(json.dumps(RULES | changes))


def eventually(condition) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def synchronize(runtime, agent, in_background, *, new_agent=False):
    """`new_agent` is for a relay that has yet to connect to the agent."""
    handshake = in_background(runtime.accept)
    if new_agent:
        agent.accept()
    agent.serve(protocol.SYNCHRONIZE)
    handshake.result()


def assert_creates(runtime, agent, in_background, name="app"):
    reply = in_background(runtime.send, protocol.CREATE, pod(), container(name))
    assert agent.serve(protocol.CREATE, body=PINNED) == event(pod(), container(name))
    assert reply.result() == PINNED


class Systemd:
    """Its notification socket and its descriptor store."""

    def __init__(self, home: Path) -> None:
        self.address = str(home / "notify")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self.address)
        self._stored: list[tuple[str, int]] = []
        self._ready = 0
        self._lock, self._closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._listen)
        self._thread.start()

    def stored(self) -> list[tuple[str, int]]:
        self._catch_up()
        return list(self._stored)

    def times_ready(self) -> int:
        self._catch_up()
        return self._ready

    def close(self) -> None:
        self._closed = True
        self._socket.sendto(b"", self.address)
        self._thread.join()
        self._socket.close()
        self._drop(lambda *_: True)

    def _listen(self) -> None:
        while not self._closed:
            select.select([self._socket], [], [])
            self._catch_up()

    def _catch_up(self) -> None:
        with self._lock:
            while select.select([self._socket], [], [], 0)[0]:
                message, descriptors, *_ = socket.recv_fds(self._socket, 256, 8)
                fields = dict(line.split("=") for line in message.decode().split())
                self._ready += "READY" in fields
                if "FDSTOREREMOVE" in fields:
                    self._drop(lambda name, _, fields=fields: name == fields["FDNAME"])
                self._stored[:0] = [(fields["FDNAME"], each) for each in descriptors]
            poller = select.poll()
            for _, descriptor in self._stored:
                poller.register(descriptor, 0)
            hung_up = dict(poller.poll(0))
            self._drop(lambda _, descriptor: descriptor in hung_up)

    def _drop(self, condition) -> None:
        for entry in [entry for entry in self._stored if condition(*entry)]:
            self._stored.remove(entry)
            os.close(entry[1])


# Puts the descriptors where systemd would, and runs the relay with the test's changes.
_START_SCRIPT = """
import fcntl, os, sys
for target, source in enumerate([fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 500) for each in {descriptors}], 3):
    os.dup2(source, target)
os.closerange(3 + len({descriptors}), 1000)
os.environ["LISTEN_PID"] = str(os.getpid())
sys.path.append({root!r})
from agent.hooks.relay import connections, handover, main as relay, sockets, supervisor
{changes}
sys.exit(relay.main({arguments!r}))
"""


class Agent:
    """The agent's socket, as systemd would hold it. The test itself plays the agent."""

    def __init__(self, run_dir: Path) -> None:
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(run_dir / protocol.SOCKET))
        self.listener.listen()
        self.listener.settimeout(PATIENCE)
        self.connection = None

    def accept(self) -> nri_pb2.Configure:
        self.hang_up()
        self.connection = self.listener.accept()[0]
        self.connection.settimeout(PATIENCE)
        self._reader, self._frames = protocol.Reader(), []
        return nri_pb2.Configure.FromString(self.serve(protocol.CONFIGURE))

    def expect(self, kind: int) -> bytes:
        while not self._frames:
            data = self.connection.recv(1 << 20)
            assert data, "the relay hung up"
            self._frames += self._reader.feed(data)
        found, body = self._frames.pop(0)
        assert found == kind
        return body

    def reply(self, status: int = protocol.OK, body: bytes = b"") -> None:
        self.connection.sendall(protocol.frame(status, body))

    def serve(self, kind: int, status: int = protocol.OK, body: bytes = b"") -> bytes:
        request = self.expect(kind)
        self.reply(status, body)
        return request

    def hang_up(self) -> None:
        if self.connection:
            self.connection.close()

    def close(self) -> None:
        self.hang_up()
        self.listener.close()


class RelayProcess:
    """A relay whose sockets, directories and log are all in `home`."""

    def __init__(
        self, home: Path, log: Path, agent_command=None, run_dir=None, stored=None, changes="", **environment
    ) -> None:
        """`stored` has systemd's descriptors with their names, and `changes` is code that runs first."""
        arguments = str(home / "nri.sock"), str(run_dir or home), str(home / "state"), agent_command
        command = ["-c", f"from agent.hooks.launch import exec_relay; exec_relay(*{arguments!r})"]
        descriptors = [descriptor for _, descriptor in stored or ()]
        if stored is not None or changes:
            environment["LISTEN_FDNAMES"] = ":".join(name for name, _ in stored or ())
            words = [*arguments[:3], *(agent_command or ())]
            script = _START_SCRIPT.format(
                descriptors=descriptors, root=launch.ROOT, changes=changes, arguments=words
            )
            command = ["-I", "-S", "-c", script]
        environment = {
            key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"
        } | environment
        self._log = log
        with log.open("wb") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, *command], cwd=ROOT, stderr=stderr, env=environment, pass_fds=descriptors
            )

    def log(self) -> str:
        return self._log.read_text()

    def status(self, key: str) -> str:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(line.split()[1] for line in lines if line.startswith(f"{key}:"))

    def wait_until_asleep(self) -> None:
        eventually(lambda: self.status("State") == "S")

    def end(self, number: int) -> int:
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)

    def stop(self) -> int:
        return self.end(signal.SIGTERM)
