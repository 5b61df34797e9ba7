import tempfile

import pytest

from tests.fakes.host import Host
from tests.fakes.runtime import FakeRuntime
from tests.fakes.served import Served


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths are too long for sockets
        yield Host(folder)


@pytest.fixture
def served(host):
    with FakeRuntime(host.nri, timeout=60) as runtime:
        served = Served(host, runtime)
        try:
            served.synchronize()
            yield served
        finally:
            served.relay.terminate()
            served.relay.wait(60)
