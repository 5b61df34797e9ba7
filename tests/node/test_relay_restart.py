"""The relay's restarts, the watchdog and bypass, with real systemd and runtime."""

import pytest

from testnode import probes
from testnode.pods import container, pod
from testnode.wait import until
from tests.node import common

pytestmark = pytest.mark.extended

STORED = "systemctl show --value -p NFileDescriptorStore bayplan-relay"


@pytest.fixture(scope="module", autouse=True)
def pods(node):
    yield
    node.sh("rm -f /run/bayplan/bypass /var/lib/bayplan/bypass; systemctl start bayplan-relay")
    node.delete("pinned", "passer")


def logged(node, unit, words):
    return int(node.sh(f"journalctl -q -b -u {unit} | grep -c '{words}' || true"))


def test_a_pod_is_pinned_while_the_relay_restarts(node):
    before = logged(node, "bayplan-relay", "synchronizing with")
    node.apply(pod("pinned", container("main", 2)))
    # Only once: without KVM, a few restarts in a row outlast the runtime's timeout for one request.
    node.sh("systemctl restart bayplan-relay")
    node.wait_running("pinned")
    assert len(probes.container(node, "pinned", "main").cpus) == 2
    assert not [event for event in node.events("pinned") if "bayplan" in event], "it was never refused"
    assert logged(node, "bayplan-relay", "synchronizing with") == before, "it never had to connect again"


def test_the_connection_outlives_a_kill_but_not_a_stop(node):
    before = logged(node, "bayplan-relay", "which was killed")
    node.sh("systemctl kill -s KILL bayplan-relay")
    until(lambda: logged(node, "bayplan-relay", "which was killed") > before, "a takeover", common.PATIENCE)
    stopped, started = node.sh(
        f"systemctl stop bayplan-relay; {STORED}; systemctl start bayplan-relay; {STORED}"
    ).split()
    assert (stopped, started) == ("0", "3")


def test_bypass_gets_a_pod_past_a_hung_agent_which_the_watchdog_then_replaces(node):
    common.ensure(node, pod("pinned", container("main", 2)))
    pinned = probes.container(node, "pinned", "main").cpus
    before = logged(node, "bayplan", "Watchdog timeout")
    node.sh("systemctl start bayplan; systemctl kill -s STOP bayplan; bayplan bypass on")
    node.apply(pod("passer", container("main", "1500m")))
    node.wait_running("passer")
    assert probes.container(node, "passer", "main").cpus > pinned

    until(lambda: logged(node, "bayplan", "Watchdog timeout") > before, "the watchdog", common.PATIENCE, 3)
    assert any("bypass is on" in problem for problem in common.status(node)["problems"])
    node.sh("bayplan bypass off")
    rest = common.ORDINARY - pinned
    until(lambda: probes.container(node, "passer", "main").cpus == rest, "the move", common.PATIENCE)
    assert probes.container(node, "pinned", "main").cpus == pinned
