"""What the relay's tests share: sample events, the agent's end of the channel and a relay process."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from agent.gen import nri_pb2
from agent.hooks import channel
from tests.fakes.runtime import PATIENCE, encode

ROOT = Path(__file__).parents[2]
RULES = {
    "shared": "2-15",
    "pin": "guaranteed",
    "essential": ["kube-*"],
    "keys": ["cpus.bayplan", "devices.nri.io"],
    "suffix": ".bayplan",
}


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


class Agent:
    """The agent's socket, as systemd would hold it. The test itself plays the agent."""

    def __init__(self, run_dir: Path) -> None:
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(run_dir / channel.SOCKET))
        self.listener.listen()
        self.listener.settimeout(PATIENCE)
        self.connection = None

    def accept(self) -> nri_pb2.Configure:
        self.hang_up()
        self.connection = self.listener.accept()[0]
        self.connection.settimeout(PATIENCE)
        self._reader, self._frames = channel.Reader(), []
        return nri_pb2.Configure.FromString(self.serve(channel.CONFIGURE))

    def expect(self, kind: int) -> bytes:
        while not self._frames:
            data = self.connection.recv(1 << 20)
            assert data, "the relay hung up"
            self._frames += self._reader.feed(data)
        found, body = self._frames.pop(0)
        assert found == kind
        return body

    def reply(self, status: int = channel.OK, body: bytes = b"") -> None:
        self.connection.sendall(channel.frame(status, body))

    def serve(self, kind: int, status: int = channel.OK, body: bytes = b"") -> bytes:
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

    def __init__(self, home: Path, log: Path, agent_command=None, run_dir=None, **environment: str) -> None:
        arguments = str(home / "nri.sock"), str(run_dir or home), str(home / "state"), agent_command
        script = f"from agent.hooks.nri.launch import exec_relay; exec_relay(*{arguments!r})"
        inherited = {key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"}
        self._log = log
        with log.open("wb") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-c", script], cwd=ROOT, stderr=stderr, env=inherited | environment
            )

    def log(self) -> str:
        return self._log.read_text()

    def status(self, key: str) -> str:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(line.split()[1] for line in lines if line.startswith(f"{key}:"))

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(PATIENCE)
