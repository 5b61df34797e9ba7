"""Fixtures for notifiers: the agent's loop, a CRI server and processes to signal."""

import json
import sys
import tempfile
from typing import NamedTuple

import pytest

from agent.cli.main import main
from agent.notify import subscriptions
from tests.fakes.host import Host
from tests.fakes.kernel import Kernel
from tests.notify.helpers import Agent, Cri, Kubelet, Listener


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def outcomes(self):
        return {f"{each['pod']}/{each['container']}": each["outcome"] for each in self.json["results"]}


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths are too long for sockets
        host = Host(folder)
        paths = f'[paths]\ncri_socket = "{folder}/cri.sock"\n'
        (host.folder / "conf.d/cri.toml").write_text(paths + "[agent]\nidle_seconds = 3600\n")
        yield host


@pytest.fixture
def cluster(host, monkeypatch, request):
    monkeypatch.setattr(subscriptions, "PAUSES", (0.01,) * 10_000)
    kernel = Kernel(host, monkeypatch, version=getattr(request, "param", 2))
    agent = Agent(host)
    cluster = Kubelet(agent, kernel)
    cluster.synchronize()
    yield cluster
    agent.close()


@pytest.fixture
def cri(host, cluster):
    server = Cri(host.folder / "cri.sock", cluster)
    yield server
    server.close()


@pytest.fixture
def listen():
    made = []

    def make():
        made.append(Listener())
        return made[-1]

    yield make
    for listener in made:
        listener.end()


@pytest.fixture
def bayplan(host, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["bayplan", *arguments, "--config", str(host.config)])
        capsys.readouterr()
        return Result(main(), *capsys.readouterr())

    return run
