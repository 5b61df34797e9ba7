"""Fixtures for the engine on a made-up host."""

import tempfile

import pytest

from tests.fakes.cluster import Cluster
from tests.fakes.host import DirectRuntime, Host
from tests.fakes.kernel import CgroupCluster, Kernel
from tests.fakes.served import served  # noqa: F401


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths are too long for sockets
        yield Host(folder)


@pytest.fixture
def agent(host):
    runtime = DirectRuntime(host)
    yield runtime
    runtime.close()


@pytest.fixture
def cluster(agent):
    cluster = Cluster(agent)
    cluster.synchronize()
    return cluster


@pytest.fixture
def tunable(host, monkeypatch):
    """Makes a cluster on a host with cgroups, interrupts and cpufreq."""
    made = []

    def make(config="", runtime=("containerd", "2.1.0"), **kind):
        kernel = Kernel(host, monkeypatch, **kind)
        host.configure(config)
        made.append(DirectRuntime(host, *runtime))
        cluster = CgroupCluster(made[-1], kernel)
        cluster.synchronize()
        return cluster

    yield make
    for runtime in made:
        runtime.close()
