import tempfile

import pytest

from tests.fakes.host import Host
from tests.fakes.served import served  # noqa: F401


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths are too long for sockets
        yield Host(folder)
