"""The BayplanNode object, on a real API server."""

from importlib import metadata

import pytest

from agent.cluster import health, kube, node_object, publisher
from agent.gen.rpc.bayplan.cluster.v1 import Inventory
from agent.hooks import bypass
from agent.install import uninstaller
from testnode.wait import until
from tests.cluster.control_plane import NODE, NODE_OBJECTS, OTHER, TOPOLOGIES
from tests.cluster.publishing import denial, sandbox

OURS = f"{NODE_OBJECTS}/{NODE}"


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_the_status_follows_the_agent_and_keeps_the_charts_fields(
    served, control_plane, host, configure, publish, identity
):
    configure(token=identity)
    publish()
    found = control_plane.api.find(OURS)
    assert found["metadata"]["ownerReferences"][0]["uid"] == control_plane.node()["metadata"]["uid"]
    assert found["status"] == {
        "version": metadata.version("bayplan"),
        "configuration": "config.toml, test.toml",
        "problems": "none",
        "problemList": [],
    }

    rollout = {"rollout": {"summary": "applied"}}
    node_object.patch(kube.Api(control_plane.kubeconfig(identity)), control_plane.node(), rollout)
    (chart := host.config.parent / "conf.d/chart.toml").write_text("# revision 7\n")
    served.refusal(sandbox(served, control_plane, "large"), 99)
    chart.write_text("# revision 8\nwrong")
    publish()
    status = control_plane.api.find(OURS)["status"]
    assert status["configuration"] == "config.toml, chart.toml (7), test.toml"
    assert status["problems"] == "1 bad_configuration, 1 refusal_loop"
    assert status["problemList"][1].startswith("default/large/main: its creation is being refused")
    assert rollout.items() <= status.items()

    (host.run / bypass.ON).touch()
    publish()
    bypassed = {"problems": "unknown: Bypassed", "problemList": [health.BYPASSED.message]}
    assert control_plane.api.find(OURS)["status"] == status | bypassed

    assert uninstaller._withdraw(str(host.config)) == ""
    assert control_plane.api.find(OURS) is None


def test_a_node_without_files_or_package_metadata_still_has_a_status(monkeypatch):
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    status = node_object.status_of(Inventory(), health.BYPASSED)
    assert (status["configuration"], status["version"]) == ("defaults", "unknown")


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_a_node_writes_no_other_nodes_object(control_plane, identity):
    api = kube.Api(control_plane.kubeconfig(identity))
    other = control_plane.api.request("GET", f"/api/v1/nodes/{OTHER}")
    new = {"apiVersion": "cluster.bayplan/v1alpha1", "kind": "BayplanNode", "metadata": {"name": OTHER}}

    denied = denial(api, "only the BayplanNode of its own name")

    until(lambda: denied("POST", f"{NODE_OBJECTS}?dryRun=All", new), "the policy", 60, 0.1)
    control_plane.api.request("POST", NODE_OBJECTS, new)
    with pytest.raises(kube.ApiError, match="its own name"):
        node_object.patch(api, other, {"version": "1"})
    assert denied("DELETE", f"{NODE_OBJECTS}/{OTHER}")


def test_a_cluster_without_the_role_or_the_definition_costs_one_request(control_plane, requests, monkeypatch):
    node = control_plane.node()
    node_object.update(kube.Api(control_plane.kubeconfig("nobody")), node, {"version": "1"})
    monkeypatch.setattr(node_object, "_OBJECTS", NODE_OBJECTS.replace("v1alpha1", "v0"))
    node_object.update(kube.Api(control_plane.kubeconfig("own")), node, {"version": "1"})
    assert [each.split()[0] for each in requests] == ["GET", "GET"]
    assert control_plane.api.find(OURS) is None


def test_a_node_at_rest_makes_five_requests_in_a_run(
    served, control_plane, host, publish, requests, monkeypatch
):
    monkeypatch.setattr(health, "_HEARTBEAT_SECONDS", 0)  # as when the timer starts the run
    served.run(sandbox(served, control_plane, "pinned"), 2)
    served.refusal(sandbox(served, control_plane, "large", phase="Pending"), 99)
    publish()
    requests.clear()
    monkeypatch.setattr(publisher, "_MAX_RUN_SECONDS", 0)  # the agent's trigger may come late
    publish()
    assert requests == [
        f"GET /api/v1/nodes/{NODE}",
        "GET /api/v1/pods",
        f"PATCH /api/v1/nodes/{NODE}/status",
        f"GET {OURS}",
        f"GET {TOPOLOGIES}/{NODE}",
    ]
