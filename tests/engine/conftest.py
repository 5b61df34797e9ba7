import tempfile

import pytest

from tests.fakes.cluster import Cluster
from tests.fakes.host import DirectRuntime, Host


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
