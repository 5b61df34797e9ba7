"""The publisher's timed run: at rest it only renews the heartbeat, and any change makes it a round."""

import contextlib
import os
import signal
import socket
import sys
import time

import pytest

from agent.cluster import events, heartbeat, rest
from agent.hooks import protocol
from testnode.wait import until
from tests.cluster.control_plane import NODE, NODE_OBJECTS, TOPOLOGIES
from tests.cluster.publishing import sandbox
from tests.fakes import units
from tests.fakes.machines import put
from tests.fakes.runtime import PATIENCE

UNIT = "bayplan-publish.service"
OLD = "2020-01-01T00:00:00Z"


@pytest.fixture
def renew(host, monkeypatch):
    monkeypatch.setattr(heartbeat, "_PAUSES", ())
    return lambda: heartbeat.renew(str(host.run), str(host.state))


@pytest.fixture
def settle(host, served, publish, renew):
    def rests():
        publish()
        # Or the next agent would take the kubeconfig for new, and ask for a round.
        until((host.state / "publishing").exists, "the agent to enable the timer", PATIENCE, 0.02)
        os.kill(served.agent(), signal.SIGTERM)
        until(lambda: not served.agent(), "the agent to exit", PATIENCE, 0.02)
        return renew()

    return lambda: any(rests() for _ in range(4))


def patch_status(control_plane, status):
    control_plane.api.request("PATCH", f"/api/v1/nodes/{NODE}/status", {"status": status})


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_at_rest_only_the_heartbeat_moves_with_no_agent_and_no_library(
    host, served, control_plane, configure, settle, identity
):
    configure(token=identity)
    served.run(sandbox(served, control_plane, "db"), 2)
    assert settle()
    before = control_plane.conditions()["BayplanReady"]
    patch_status(control_plane, {"conditions": [before | {"lastHeartbeatTime": OLD}]})
    assert units.start(host, "bayplan-reconcile.service").returncode == 0  # which is no change
    until(lambda: not served.agent(), "the agent to exit", PATIENCE, 0.02)
    done = units.start(host, UNIT)
    loaded = {name.partition(".")[0] for name in units.imports(done.stderr)}
    assert (done.returncode, loaded - sys.stdlib_module_names, served.agent()) == (0, {"agent"}, 0)
    after = control_plane.conditions()["BayplanReady"]
    assert after["lastHeartbeatTime"] >= before["lastHeartbeatTime"] > OLD
    assert after | {"lastHeartbeatTime": ""} == before | {"lastHeartbeatTime": ""}
    assert (host.run / heartbeat.RECORD).stat().st_mode & 0o777 == 0o600


def test_each_change_on_the_server_calls_for_a_round(served, control_plane, settle, renew):
    request = control_plane.api.request
    taint = {"spec": {"taints": [{"key": "not-ready.bayplan", "effect": "NoSchedule"}]}}
    for change in (
        lambda: control_plane.add_pod("rejected", "Failed"),
        lambda: control_plane.remove_pod("rejected"),
        lambda: request("DELETE", f"{TOPOLOGIES}/{NODE}"),
        lambda: request("DELETE", f"{NODE_OBJECTS}/{NODE}"),
        lambda: request("PATCH", f"/api/v1/nodes/{NODE}", taint),
        lambda: patch_status(control_plane, {"capacity": {"device-pools.bayplan/a": "1"}}),
        control_plane.reset,
    ):
        assert settle()
        control_plane.add_pod(f"elsewhere-{time.monotonic_ns()}", node="other")
        assert renew()
        change()
        assert not renew()


def test_each_change_on_the_node_calls_for_a_round(host, served, control_plane, settle, renew):
    def unreported_creation():
        served.run("db", 2)
        os.kill(served.agent(), signal.SIGKILL)
        until(lambda: not served.agent(), "the agent's end", PATIENCE, 0.02)
        (host.run / heartbeat.DUE).unlink(missing_ok=True)

    for change in (
        (host.run / heartbeat.DUE).touch,
        lambda: put(host.folder, "conf.d/new.toml", "# new"),
        lambda: control_plane.kubeconfig("kubelet", "own"),
        lambda: put(host.run, "problems.json", "{}"),
        lambda: put(host.run, heartbeat.RECORD, "damaged"),
        unreported_creation,
    ):
        assert settle()
        change()
        assert not renew()


@pytest.mark.parametrize("reason", ["Bypassed", "RelayDown"])
def test_the_unit_becomes_the_publisher_and_an_unready_node_never_rests(
    host, served, control_plane, settle, renew, reason
):
    assert settle()
    if reason == "Bypassed":
        (host.run / "bypass").touch()
    else:
        served.runtime.close()
        until(lambda: not renew(), "the relay to notice", PATIENCE, 0.02)
    assert units.start(host, UNIT).returncode == 0
    assert control_plane.readiness() == ("False", reason)
    assert not (host.run / heartbeat.RECORD).exists()


def test_a_request_that_no_agent_takes_calls_for_a_round(host, served, settle, renew):
    assert settle()
    served.relay.send_signal(signal.SIGSTOP)  # so it starts none
    try:
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(host.run / protocol.SOCKET))
        assert not renew(), "even after the client has given up"
    finally:
        served.relay.send_signal(signal.SIGCONT)


def test_a_round_comes_after_some_hours_and_in_time_to_renew_an_event(served, control_plane, settle, renew):
    def renews_after(seconds):
        then = time.time() + seconds
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "time", lambda: then)
            return renew()

    assert settle()
    assert [*map(renews_after, (-600, events.RENEW_SECONDS, rest.LONGEST_SECONDS))] == [False, True, False]
    served.refusal(sandbox(served, control_plane, "large"), 99)
    assert settle()
    assert not renews_after(events.RENEW_SECONDS)


def test_a_node_with_a_plugin_never_rests_and_a_failed_round_leaves_no_record(
    host, control_plane, configure, publish, settle
):
    assert settle()
    control_plane.api.request("DELETE", f"/api/v1/nodes/{NODE}")
    with contextlib.suppress(Exception):
        publish()
    assert not (host.run / heartbeat.RECORD).exists()
    control_plane.reset()
    configure("[plugins.absent]\nrequired = false")
    assert not settle()
