"""`bayplan serve` with its real processes and sockets, behind a fake runtime."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.fakes.cluster import Cluster
from tests.fakes.runtime import FakeRuntime

BAYPLAN = [sys.executable, "-m", "agent"]


class Served(Cluster):
    def __init__(self, host, runtime, stderr=None):
        super().__init__(runtime)
        self.host = host
        self.relay = subprocess.Popen([*BAYPLAN, "serve", "--config", host.config], stderr=stderr)

    def agent(self):
        children = Path(f"/proc/{self.relay.pid}/task/{self.relay.pid}/children")
        if children.exists():
            return int(children.read_text() or 0)
        found = subprocess.run(["ps", "-o", "pid=", "--ppid", str(self.relay.pid)], capture_output=True)
        return int(found.stdout or 0)

    def command(self, *arguments):
        command = [*BAYPLAN, *arguments, "--config", self.host.config]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(params=[False])
def served(host, request):
    with FakeRuntime(host.nri, per_event=request.param, timeout=60) as runtime:
        served = Served(host, runtime)
        try:
            served.synchronize()
            yield served
        finally:
            served.relay.terminate()
            served.relay.wait(60)
