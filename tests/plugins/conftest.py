"""Fixtures for a cluster with plugin processes."""

import os
import tempfile

import pytest

from agent.host import device_nodes
from agent.plugins import manager
from tests.engine.conftest import (
    agent,  # noqa: F401
    host,  # noqa: F401
    tunable,  # noqa: F401
)
from tests.plugins.helpers import SCRIPTED, Activated, PluginCluster


@pytest.fixture(scope="session")
def scripted():
    with tempfile.TemporaryDirectory() as folder:
        plugin = Activated(f"{folder}/scripted.sock", SCRIPTED)
        yield plugin
        plugin.close()


@pytest.fixture
def cluster(host, agent, scripted, monkeypatch):  # noqa: F811
    """With the scripted plugin as x, and the devices that every machine has."""
    lookup = device_nodes.lookup
    monkeypatch.setattr(device_nodes, "lookup", lambda _, path: lookup("/", path))
    monkeypatch.setattr(manager, "BACKGROUND_CHECK_SECONDS", 0)  # which leaves it to timeout_seconds
    made = PluginCluster(host, agent)
    made.plug("x", scripted.path)
    made.script()
    made.synchronize()
    return made


@pytest.fixture
def start(host):  # noqa: F811
    """Puts a plugin of the test's own in the drop-in directory."""
    started = []

    def start(name, *arguments):
        os.makedirs(host.run / "plugins", exist_ok=True)
        started.append(Activated(host.run / f"plugins/{name}.sock", list(map(str, arguments))))
        return started[-1]

    yield start
    for each in started:
        each.close()
