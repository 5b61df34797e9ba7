import os
import tempfile
from argparse import Namespace

import pytest

from agent.cli import publish as command
from agent.cluster import kube, publisher
from testnode import host as machine
from testnode.wait import until
from tests.cluster.control_plane import NODE, NODE_OBJECTS, TOPOLOGIES, ControlPlane
from tests.fakes.host import Host
from tests.fakes.served import served  # noqa: F401


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths are too long for sockets
        yield Host(folder)


@pytest.fixture(scope="package")
def running_control_plane(tmp_path_factory):
    if (reason := machine.unsupported()) and os.environ.get("CI") != "true":
        pytest.skip(reason)
    machine.install_packages()
    control_plane = ControlPlane(tmp_path_factory.mktemp("control_plane"))
    try:
        control_plane.start()
        control_plane.apply(machine.CHECKOUT / "deploy")
        find = control_plane.api.find
        until(lambda: find(TOPOLOGIES) and find(NODE_OBJECTS), "the definitions to be served", 120, 0.1)
        yield control_plane
    finally:
        control_plane.stop()


@pytest.fixture
def control_plane(running_control_plane, monkeypatch):
    monkeypatch.setattr(publisher, "PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(publisher, "_KUBELET_WAIT_SECONDS", 0)  # there is no kubelet to wait for
    running_control_plane.reset()
    return running_control_plane


@pytest.fixture
def configure(control_plane, host):
    def configure(text="", token="own"):
        host.configure(
            f'[cluster]\nkubeconfig = "{control_plane.kubeconfig(token)}"\nnode_name = "{NODE}"\n{text}'
        )

    configure()
    return configure


@pytest.fixture
def publish(host, configure):
    return lambda: command.run(Namespace(config=str(host.config), withdraw=False, kubeconfig=None))


@pytest.fixture
def requests(monkeypatch):
    """The publisher's, each as its method and its path without the query."""
    made, call = [], kube.Api.call

    def counting(self, method, path, *arguments):
        made.append(f"{method} {path.partition('?')[0]}")
        return call(self, method, path, *arguments)

    monkeypatch.setattr(kube.Api, "call", counting)
    return made
