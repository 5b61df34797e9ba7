"""The shipped plugin under systemd, and another's changes as a real container finds them."""

import pytest

from testnode.image import VENVS
from testnode.pods import container, pod
from testnode.wait import until
from tests.node import common

pytestmark = pytest.mark.extended

COUNTED, EXTRAS = "bayplan-plugin-counted", "bayplan-plugin-extras"
CONFIG = """
[agent]
idle_seconds = 60
[plugins.counted]
timeout_seconds = 45
variables = ["SEATS"]
config.seats = { count = 3, variable = "SEATS" }
"""
FOR_EXTRAS = """
[plugins.extras]
timeout_seconds = 45
devices = ["/dev/fuse"]
mounts = ["/run/extras:/extras"]
rlimits = { memlock = "unlimited" }
"""
PROGRAM = """
from agent.kit import Plugin, serve, v1

class Extras(Plugin):
    def admit(self, candidate):
        return v1.Admission(preferred_nodes="1")

    def allocate(self, allocation):
        mounts = [v1.Mount("/run/extras", "/extras")]
        return v1.Changes(device_nodes=["/dev/fuse"], mounts=mounts, rlimits={"memlock": "unlimited"})

serve(Extras())
"""


@pytest.fixture
def plugins(node):
    node.put("/etc/bayplan/config.toml", CONFIG + FOR_EXTRAS)
    node.put("/run/extras/plugin.py", PROGRAM)
    python = f"{VENVS['make']}/bin/python"
    node.sh(f"systemd-run -u {EXTRAS} {python} /run/extras/plugin.py /run/bayplan/plugins/extras.sock")
    yield
    try:
        node.delete("first", "second")
    finally:
        node.sh(f"systemctl stop {EXTRAS}; rm -rf /run/extras /run/bayplan/plugins/extras.sock")
        node.put("/etc/bayplan/config.toml", "")


def main_pid(node):
    return int(node.sh(f"systemctl show -P MainPID {COUNTED}"))


def credentials(node):
    """It may have left when idle, and systemd's executor keeps some capabilities until it becomes Python."""
    node.sh(f"systemctl start {COUNTED}")
    fields = node.sh(f"awk '/^(Name|Uid|CapEff):/ {{print $2}}' /proc/{main_pid(node)}/status", check=False)
    return fields.split()[1:] if fields.startswith("python") else None


def test_the_shipped_plugin_is_activated_allocates_is_killed_and_loses_nothing(node, plugins):
    assert not main_pid(node)
    asks = {"plugins.bayplan": "counted/seats=2,extras"}
    node.apply(pod("first", container("main", 2), annotations=asks))
    node.wait_running("first")
    script = (
        "echo $SEATS $BAYPLAN_MEMORY_NODES; ulimit -l; exec 3<>/dev/fuse && ls /extras;"
        "touch /extras/new 2>/dev/null || echo read-only"
    )
    seen = node.exec("first", "main", script).split()
    assert seen == ["seats-0,seats-1", "1", "unlimited", "plugin.py", "read-only"]

    # systemd made the socket, but what counts is who answers on it.
    node.put("/etc/bayplan/config.toml", CONFIG + 'user = "root"')
    (problem,) = until(lambda: common.status(node)["problems"], "the next check", common.PATIENCE)
    uid, capabilities = until(lambda: credentials(node), "the plugin to run", common.PATIENCE)
    assert (int(uid) > 0, int(capabilities, 16)) == (True, 0)
    assert f"plugin counted is served by user {uid}, but plugins.counted.user is root" in problem
    node.put("/etc/bayplan/config.toml", CONFIG + FOR_EXTRAS)

    for unit in COUNTED, "bayplan":
        node.sh(f"systemctl start {unit}; systemctl kill -s KILL --kill-whom=main {unit}")
    node.apply(pod("second", container("main"), annotations={"plugins.bayplan": "counted/seats"}))
    node.wait_running("second")
    assert node.exec("second", "main", "echo $SEATS").strip() == "seats-2"
    status = common.status(node)
    held = {each["pod"]: each["devices"] for each in status["containers"]}
    assert held["first"] == ["/dev/fuse", "counted/seats-0", "counted/seats-1", "extras"]
    assert (held["second"], status["problems"]) == (["counted/seats-2"], [])
