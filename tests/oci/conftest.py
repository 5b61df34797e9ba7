import os

import pytest

from agent.host import device_nodes
from tests.engine.conftest import (
    host,  # noqa: F401
    tunable,  # noqa: F401
)
from tests.oci.helpers import Door

CONFIG = """
[rlimits.default]
core = 7
[rlimits.max]
memlock = "unlimited"
msgqueue = 4096
nproc = 99
[devices]
allow = ["/dev/null"]
[tuning]
allow = ["load-balancing"]
cgroup_keys = ["memory.high"]
"""


@pytest.fixture
def open_door(host, tunable, monkeypatch):  # noqa: F811
    # Making a device node would take root.
    lookup = device_nodes.lookup
    monkeypatch.setattr(
        device_nodes, "lookup", lambda _, path: lookup("/", path) if path == os.devnull else None
    )
    doors = []

    def make(config="", **kind):
        (host.root / "dev").mkdir(exist_ok=True)
        doors.append(Door(host, tunable(CONFIG + config, **kind)))
        return doors[0]

    yield make
    doors[0].listener.close()


@pytest.fixture
def door(open_door):
    return open_door()


@pytest.fixture
def v1_door(open_door):
    return open_door(version=1)
