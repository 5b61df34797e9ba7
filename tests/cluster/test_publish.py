"""`bayplan publish` between a real `bayplan serve` and a real API server."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from agent.cluster import client, kube, publisher
from agent.cluster.objects import Objects
from agent.cluster.pods import ApiPod
from agent.cluster.topology import fingerprint
from agent.errors import SetupError
from agent.hooks import bypass
from agent.install import uninstaller
from testnode.wait import until
from tests.cluster.control_plane import NODE, OTHER, PODS, TOPOLOGIES, amounts, attributes
from tests.cluster.publishing import denial, sandbox
from tests.fakes.cluster import cpus, mems
from tests.fakes.served import BAYPLAN

FINGERPRINT = "nodeTopologyPodsFingerprint"
THEIRS, OURS = "theirs:NoSchedule", "not-ready.bayplan:NoSchedule"


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_the_object_and_the_condition_follow_the_grants(served, control_plane, configure, publish, identity):
    configure('[memory]\nreserved = "1Gi"', identity)
    control_plane.add_pod("elsewhere", node=OTHER)
    publish()
    empty = control_plane.topology()
    assert control_plane.readiness() == ("True", "Ready")
    assert control_plane.conditions()["Ready"]["status"] == "True"
    assert empty["metadata"]["ownerReferences"][0]["uid"] == control_plane.node()["metadata"]["uid"]
    assert attributes(empty) == {
        "topologyManagerPolicy": "best-effort",
        "topologyManagerScope": "container",
        FINGERPRINT: "pfp0v001ef46db3751d8e999",
        "nodeTopologyPodsFingerprintMethod": "all",
    }
    assert (amounts(empty, column="capacity"), amounts(empty)) == ([8, 8], [6, 8])
    assert amounts(empty, "memory") == [size - (1 << 30) for size in amounts(empty, "memory", "capacity")]
    assert empty["zones"][1]["costs"] == [{"name": "node-0", "value": 21}, {"name": "node-1", "value": 10}]

    pinned = served.run(sandbox(served, control_plane, "a"), 4)
    publish()
    now = control_plane.topology()
    assert amounts(now) == [len(zone - cpus(pinned)) for zone in (set(range(2, 8)), set(range(8, 16)))]
    assert attributes(now)[FINGERPRINT] == "pfp0v00173ac1f6debaedf3d"
    zone = int(mems(pinned))
    assert amounts(empty, "memory")[zone] - amounts(now, "memory")[zone] == 64 << 20
    publish()
    assert control_plane.topology() == now, "no write without a change"

    served.stop(pinned)
    publish()
    assert amounts(control_plane.topology()) == amounts(now), "it is about to restart"
    served.delete(pinned)
    control_plane.remove_pod("a")
    publish()
    assert control_plane.topology()["zones"] == empty["zones"]

    if identity == "own":
        assert uninstaller._withdraw(str(served.host.config)) == ""
    else:
        served.host.configure(f'[cluster]\nnode_name = "{NODE}"')
        served.command("publish", "--withdraw", "--kubeconfig", control_plane.kubeconfig(identity))
    assert (control_plane.topology(), list(control_plane.conditions())) == (None, ["Ready"])


def test_problems_are_in_the_condition_while_they_last_and_taint_nothing(
    served, control_plane, configure, publish
):
    configure("taint = true", "nobody")
    with pytest.raises(SetupError):
        publish()
    configure("taint = true")
    taints = control_plane.node()["spec"].get("taints")
    pod = sandbox(served, control_plane, "large")
    served.refusal(pod, 99)
    publish()
    assert control_plane.readiness() == ("True", "Degraded")
    message = control_plane.conditions()["BayplanReady"]["message"]
    assert "(1 publisher_failed, 1 refusal_loop)" in message and "default/large/main" in message
    assert control_plane.node()["spec"].get("taints") == taints
    served.run(pod, 2)
    publish()
    assert control_plane.readiness() == ("True", "Ready")


def test_a_run_after_a_change_waits_for_the_kubelets_report(
    served, control_plane, host, publish, monkeypatch
):
    monkeypatch.setattr(publisher, "_KUBELET_WAIT_SECONDS", 120)
    served.run(sandbox(served, control_plane, "a", phase="Pending"), 4)
    until((host.run / "publish/due").exists, "the agent's trigger file", 60, 0.05)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(publish)
        assert attributes(until(control_plane.topology, "the object", 60, 0.05))[FINGERPRINT] == fingerprint(
            []
        )
        control_plane.set_phase("a", "Running")
        run.result()
    assert attributes(control_plane.topology())[FINGERPRINT] == fingerprint([("default", "a")])


def test_the_heartbeat_moves_and_the_transition_stays(served, control_plane, publish):
    publish()
    past = "2020-01-01T00:00:00Z"
    aged = {"type": "BayplanReady", "lastHeartbeatTime": past, "lastTransitionTime": past}
    control_plane.api.request("PATCH", f"/api/v1/nodes/{NODE}/status", {"status": {"conditions": [aged]}})
    publish()
    condition = control_plane.conditions()["BayplanReady"]
    assert condition["lastHeartbeatTime"] > past == condition["lastTransitionTime"]


def test_the_taint_comes_and_goes_with_each_problem(
    served, control_plane, host, configure, publish, monkeypatch
):
    configure("taint = true")
    publish()
    before = control_plane.topology()
    assert control_plane.taints() == [THEIRS]

    agent = served.agent()
    os.kill(agent, signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(client, "TIMEOUT", 0.2)
            publish()
    finally:
        os.kill(agent, signal.SIGCONT)
    assert (control_plane.readiness(), control_plane.taints()) == (("False", "AgentDown"), [THEIRS, OURS])
    assert control_plane.topology() == before
    publish()
    assert (control_plane.readiness(), control_plane.taints()) == (("True", "Ready"), [THEIRS])

    (host.run / bypass.ON).touch()
    publish()
    assert (control_plane.readiness(), control_plane.taints()) == (("False", "Bypassed"), [THEIRS, OURS])
    (host.run / bypass.ON).unlink()

    served.runtime.close()
    until(
        lambda: publish() or control_plane.readiness() == ("False", "RelayDown"),
        "the relay to notice",
        60,
        0.05,
    )
    assert control_plane.taints() == [THEIRS, OURS]
    configure("taint = false")
    publish()
    assert (control_plane.readiness(), control_plane.taints()) == (("False", "RelayDown"), [THEIRS])


def test_a_brief_problem_is_not_reported(served, control_plane, host, publish, monkeypatch):
    publish()
    (switch := host.run / bypass.ON).touch()
    monkeypatch.setattr(
        publisher, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: switch.unlink(True)})
    )
    publish()
    assert control_plane.readiness() == ("True", "Ready")


def test_a_disruption_budget_delays_an_eviction(served, control_plane, configure, publish, capsys):
    served.run(sandbox(served, control_plane, "holder"), 10)
    crowded = sandbox(served, control_plane, "crowded", owner="ReplicaSet")
    served.refusal(crowded, 6), served.refusal(crowded, 6)
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    control_plane.api.request(
        "POST", budgets, {"metadata": {"name": "all"}, "spec": {"minAvailable": 2, "selector": {}}}
    )
    configure("evict_after_seconds = 1e-6")
    try:
        publish()
    finally:
        control_plane.api.request("DELETE", budgets)
    assert "default/crowded is not evicted yet" in capsys.readouterr().out
    assert control_plane.terminating() == set()
    publish()
    assert control_plane.terminating() == {"crowded"}


def test_a_taint_that_comes_meanwhile_is_kept(control_plane):
    objects = Objects(kube.Api(control_plane.kubeconfig("own")), NODE)
    stale = objects.node()
    late = {"spec": {"taints": [{"key": "late", "effect": "NoExecute"}]}}
    control_plane.api.request("PATCH", f"/api/v1/nodes/{NODE}", late)
    objects.set_taint(stale, True)
    assert control_plane.taints() == ["late:NoExecute", OURS]


def test_a_step_that_is_forbidden_does_not_stop_the_others(control_plane, configure, publish):
    configure("taint = true", "kubelet")
    with pytest.raises(SetupError, match=r"403.*taints.*roles in deploy/"):
        publish()
    assert (control_plane.readiness(), control_plane.taints()) == (("False", "AgentDown"), [THEIRS])


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_only_a_movable_pod_that_lacks_room_is_evicted(served, control_plane, configure, publish, identity):
    served.run(sandbox(served, control_plane, "holder", owner="ReplicaSet"), 10)
    pending = {"phase": "Pending", "owner": "ReplicaSet"}
    refused = [
        (sandbox(served, control_plane, "crowded", **pending), 6),
        (sandbox(served, control_plane, "huge", **pending), 14),
        (sandbox(served, control_plane, "wrong", {"numa.bayplan": "nonsense"}, **pending), 6),
        (sandbox(served, control_plane, "daemon", phase="Pending", owner="DaemonSet"), 6),
        (sandbox(served, control_plane, "ownerless", phase="Pending"), 6),
    ]
    for pod, cpu in refused * 2:
        served.refusal(pod, cpu)
    for text in "", "evict_after_seconds = 3600":
        configure(text, identity)
        publish()
        assert control_plane.terminating() == set()
    configure("evict_after_seconds = 1e-6", identity)
    publish()
    assert control_plane.terminating() == {"crowded"}


def test_another_pod_of_the_same_name_is_not_evicted(control_plane):
    control_plane.add_pod("a")
    assert not Objects(kube.Api(control_plane.kubeconfig("own")), NODE).evict(
        ApiPod("earlier", "default", "a")
    )
    assert control_plane.terminating() == set()


def test_only_its_own_object_is_removed_when_turned_off(served, control_plane, configure, publish):
    publish()
    configure("topology = false")
    publish()
    assert control_plane.topology() is None
    theirs = {"apiVersion": "topology.node.k8s.io/v1alpha2", "kind": "NodeResourceTopology", "zones": []}
    theirs = control_plane.api.request("POST", TOPOLOGIES, theirs | {"metadata": {"name": NODE}})
    publish()
    assert control_plane.topology() == theirs


def test_an_observer_states_its_condition_and_nothing_else(
    served, control_plane, configure, publish, monkeypatch
):
    configure("taint = true\nevict_after_seconds = 1e-6")
    publish()
    served.run(sandbox(served, control_plane, "holder"), 10)
    crowded = sandbox(served, control_plane, "crowded", phase="Pending", owner="ReplicaSet")
    served.refusal(crowded, 6), served.refusal(crowded, 6)
    real, changes = client.inventory, {"observing": True}

    async def observed(run_dir, **_):
        inventory = await real(run_dir)
        vars(inventory).update(changes)
        return inventory

    monkeypatch.setattr(client, "inventory", observed)
    publish()
    assert (control_plane.readiness(), control_plane.topology(), control_plane.terminating()) == (
        ("True", "Observing"),
        None,
        set(),
    )
    changes["unhealthy_plugins"] = ["plugin gpu does not answer"]
    publish()
    assert (control_plane.readiness(), control_plane.taints()) == (("False", "PluginUnhealthy"), [THEIRS])


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_a_wrong_node_name_changes_no_other_node(control_plane, identity):
    uid = control_plane.add_pod("elsewhere", node=OTHER)
    node = control_plane.api.request("GET", f"/api/v1/nodes/{OTHER}")
    objects = Objects(kube.Api(control_plane.kubeconfig(identity)), OTHER)
    _await_policies(control_plane)
    for step in (
        lambda: objects.set_topology(node, {"zones": []}),
        lambda: objects.set_condition({"type": "BayplanReady", "status": "False"}),
        lambda: objects.set_taint(node, True),
        lambda: objects.evict(ApiPod(uid, "default", "elsewhere")),
    ):
        with pytest.raises(kube.ApiError, match="403"):
            step()


def test_its_own_identity_changes_nothing_else_of_its_node(control_plane):
    _await_policies(control_plane)
    api, path = kube.Api(control_plane.kubeconfig("own")), f"/api/v1/nodes/{NODE}"
    for where, patch in [
        ("", {"metadata": {"labels": {"a": "b"}}}),
        ("", {"spec": {"unschedulable": True}}),
        ("", {"spec": {"taints": None}}),
        ("/status", {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
        ("/status", {"status": {"capacity": {"cpu": "1"}}}),
        ("/status", {"status": {"allocatable": {"example.com/gpu": "1"}}}),
    ]:
        with pytest.raises(kube.ApiError, match="only its own condition, taint and extended resources"):
            api.call("PATCH", path + where, patch, kube.STRATEGIC)


def _await_policies(control_plane):
    """The server takes a moment to put new ones in force."""
    control_plane.add_pod("probe", node=OTHER)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "probe"}}
    api, dry = kube.Api(control_plane.kubeconfig("own")), "?dryRun=All"

    denied = denial(api, "bayplan may")

    until(lambda: denied("POST", f"{PODS}/probe/eviction{dry}", eviction), "the policies", 60, 0.1)
    patch = {"spec": {"unschedulable": True}}
    until(lambda: denied("PATCH", f"/api/v1/nodes/{OTHER}{dry}", patch, kube.MERGE), "the policies", 60, 0.1)


def test_mistakes_in_the_set_up_are_named(control_plane, host, configure, publish):
    configure(token="nobody")
    with pytest.raises(SetupError, match="roles in deploy/"):
        publish()
    host.configure(f'[cluster]\nkubeconfig = "{control_plane.kubeconfig("own")}"\nnode_name = "absent"')
    with pytest.raises(SetupError, match=r"no node absent; set cluster\.node_name"):
        publish()


def test_the_environment_turns_nothing_on(control_plane, host):
    host.configure(f'[cluster]\nnode_name = "{NODE}"')
    environment = os.environ | {"KUBECONFIG": control_plane.kubeconfig("own")}
    done = subprocess.run(
        [*BAYPLAN, "publish", "--config", host.config], env=environment, capture_output=True
    )
    assert (done.returncode, control_plane.readiness()) == (1, None)
    assert b"set cluster.kubeconfig" in done.stderr


def test_containers_start_in_an_outage_and_the_object_catches_up(served, control_plane, publish):
    publish()
    pod = sandbox(served, control_plane, "a")
    control_plane.stop("api")
    try:
        assert len(cpus(served.run(pod, 4))) == 4
        with pytest.raises(SetupError, match=f"no answer from {control_plane.server}"):
            publish()
    finally:
        control_plane.start()
    assert sum(amounts(until(control_plane.topology, "the object", 60, 0.1))) == 14
    publish()
    assert sum(amounts(control_plane.topology())) == 10
    assert attributes(control_plane.topology())[FINGERPRINT] == fingerprint([("default", "a")])
