"""`bayplan publish` between a real `bayplan serve` and a real API server."""

import os
import signal
import subprocess
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from agent.cli import publish as command
from agent.cluster import client, kube, publisher
from agent.cluster.objects import Objects
from agent.cluster.pods import ApiPod
from agent.cluster.topology import fingerprint
from agent.errors import SetupError
from agent.hooks import bypass
from agent.install import uninstaller
from testnode import host as machine
from testnode.wait import until
from tests.cluster.control_plane import NODE, OTHER, PODS, TOPOLOGIES, Plane, amounts, attributes
from tests.fakes.cluster import cpus, mems
from tests.fakes.served import BAYPLAN

FINGERPRINT = "nodeTopologyPodsFingerprint"
THEIRS, OURS = "theirs:NoSchedule", "not-ready.bayplan:NoSchedule"


@pytest.fixture(scope="module")
def running_plane(tmp_path_factory):
    if (reason := machine.unsupported()) and os.environ.get("CI") != "true":
        pytest.skip(reason)
    machine.install_packages()
    plane = Plane(tmp_path_factory.mktemp("plane"))
    try:
        plane.start()
        plane.apply(machine.CHECKOUT / "deploy")
        until(lambda: plane.api.find(TOPOLOGIES), "the definition to be served", 120, 0.1)
        yield plane
    finally:
        plane.stop()


@pytest.fixture
def plane(running_plane, monkeypatch):
    monkeypatch.setattr(publisher, "PAUSE", 0.05)
    monkeypatch.setattr(publisher, "_FOLLOW", 0)  # there is no kubelet to wait for
    running_plane.reset()
    return running_plane


@pytest.fixture
def configure(plane, host):
    def configure(text="", token="own"):
        host.configure(f'[cluster]\nkubeconfig = "{plane.kubeconfig(token)}"\nnode_name = "{NODE}"\n{text}')

    configure()
    return configure


@pytest.fixture
def publish(host, configure):
    return lambda: command.run(Namespace(config=str(host.config), withdraw=False, kubeconfig=None))


def sandbox(served, plane, name, annotations=None, **options):
    """A pod that the runtime and the API server know by one uid."""
    pod = served.run_pod(name, annotations=annotations, quietly=True)
    pod.uid = plane.add_pod(name, **options)
    return pod


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_the_object_and_the_condition_follow_the_grants(served, plane, configure, publish, identity):
    configure('[memory]\nreserved = "1Gi"', identity)
    plane.add_pod("elsewhere", node=OTHER)
    publish()
    empty = plane.topology()
    assert plane.verdict() == ("True", "Ready")
    assert plane.conditions()["Ready"]["status"] == "True"
    assert empty["metadata"]["ownerReferences"][0]["uid"] == plane.node()["metadata"]["uid"]
    assert attributes(empty) == {
        "topologyManagerPolicy": "best-effort",
        "topologyManagerScope": "container",
        FINGERPRINT: "pfp0v001ef46db3751d8e999",
        "nodeTopologyPodsFingerprintMethod": "all",
    }
    assert (amounts(empty, column="capacity"), amounts(empty)) == ([8, 8], [6, 8])
    assert amounts(empty, "memory") == [size - (1 << 30) for size in amounts(empty, "memory", "capacity")]
    assert empty["zones"][1]["costs"] == [{"name": "node-0", "value": 21}, {"name": "node-1", "value": 10}]

    pinned = served.run(sandbox(served, plane, "a"), 4)
    publish()
    now = plane.topology()
    assert amounts(now) == [len(zone - cpus(pinned)) for zone in (set(range(2, 8)), set(range(8, 16)))]
    assert attributes(now)[FINGERPRINT] == "pfp0v00173ac1f6debaedf3d"
    zone = int(mems(pinned))
    assert amounts(empty, "memory")[zone] - amounts(now, "memory")[zone] == 64 << 20
    publish()
    assert plane.topology() == now, "no write without a change"

    served.stop(pinned)
    publish()
    assert amounts(plane.topology()) == amounts(now), "it is about to restart"
    served.delete(pinned)
    plane.remove_pod("a")
    publish()
    assert plane.topology()["zones"] == empty["zones"]

    if identity == "own":
        assert uninstaller._withdraw(str(served.host.config)) == ""
    else:
        served.host.configure(f'[cluster]\nnode_name = "{NODE}"')
        served.command("publish", "--withdraw", "--kubeconfig", plane.kubeconfig(identity))
    assert (plane.topology(), list(plane.conditions())) == (None, ["Ready"])


def test_a_run_after_a_change_waits_for_the_kubelets_report(served, plane, host, publish, monkeypatch):
    monkeypatch.setattr(publisher, "_FOLLOW", 120)
    served.run(sandbox(served, plane, "a", phase="Pending"), 4)
    until((host.run / "publish/due").exists, "the agent's mark", 60, 0.05)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(publish)
        assert attributes(until(plane.topology, "the object", 60, 0.05))[FINGERPRINT] == fingerprint([])
        plane.set_phase("a", "Running")
        run.result()
    assert attributes(plane.topology())[FINGERPRINT] == fingerprint([("default", "a")])


def test_the_heartbeat_moves_and_the_transition_stays(served, plane, publish):
    publish()
    past = "2020-01-01T00:00:00Z"
    aged = {"type": "BayplanReady", "lastHeartbeatTime": past, "lastTransitionTime": past}
    plane.api.request("PATCH", f"/api/v1/nodes/{NODE}/status", {"status": {"conditions": [aged]}})
    publish()
    condition = plane.conditions()["BayplanReady"]
    assert condition["lastHeartbeatTime"] > past == condition["lastTransitionTime"]


def test_the_taint_comes_and_goes_with_each_trouble(served, plane, host, configure, publish, monkeypatch):
    configure("taint = true")
    publish()
    before = plane.topology()
    assert plane.taints() == [THEIRS]

    agent = served.agent()
    os.kill(agent, signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(client, "TIMEOUT", 0.2)
            publish()
    finally:
        os.kill(agent, signal.SIGCONT)
    assert (plane.verdict(), plane.taints()) == (("False", "AgentDown"), [THEIRS, OURS])
    assert plane.topology() == before
    publish()
    assert (plane.verdict(), plane.taints()) == (("True", "Ready"), [THEIRS])

    (host.run / bypass.ON).touch()
    publish()
    assert (plane.verdict(), plane.taints()) == (("False", "Bypassed"), [THEIRS, OURS])
    (host.run / bypass.ON).unlink()

    served.runtime.close()
    until(lambda: publish() or plane.verdict() == ("False", "RelayDown"), "the relay to notice", 60, 0.05)
    assert plane.taints() == [THEIRS, OURS]
    configure("taint = false")
    publish()
    assert (plane.verdict(), plane.taints()) == (("False", "RelayDown"), [THEIRS])


def test_a_moments_trouble_is_not_reported(served, plane, host, publish, monkeypatch):
    publish()
    (switch := host.run / bypass.ON).touch()
    monkeypatch.setattr(
        publisher, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: switch.unlink(True)})
    )
    publish()
    assert plane.verdict() == ("True", "Ready")


def test_a_disruption_budget_puts_an_eviction_off(served, plane, configure, publish, capsys):
    served.run(sandbox(served, plane, "holder"), 10)
    crowded = sandbox(served, plane, "crowded", owner="ReplicaSet")
    served.refusal(crowded, 6), served.refusal(crowded, 6)
    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    plane.api.request(
        "POST", budgets, {"metadata": {"name": "all"}, "spec": {"minAvailable": 2, "selector": {}}}
    )
    configure("evict_after_seconds = 1e-6")
    try:
        publish()
    finally:
        plane.api.request("DELETE", budgets)
    assert "default/crowded is not evicted yet" in capsys.readouterr().out
    assert plane.leaving() == set()
    publish()
    assert plane.leaving() == {"crowded"}


def test_a_taint_that_comes_meanwhile_is_kept(plane):
    objects = Objects(kube.Api(plane.kubeconfig("own")), NODE)
    stale = objects.node()
    late = {"spec": {"taints": [{"key": "late", "effect": "NoExecute"}]}}
    plane.api.request("PATCH", f"/api/v1/nodes/{NODE}", late)
    objects.set_taint(stale, True)
    assert plane.taints() == ["late:NoExecute", OURS]


def test_a_step_that_is_forbidden_holds_up_no_other(plane, configure, publish):
    configure("taint = true", "kubelet")
    with pytest.raises(SetupError, match=r"403.*taints.*roles in deploy/"):
        publish()
    assert (plane.verdict(), plane.taints()) == (("False", "AgentDown"), [THEIRS])


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_only_a_movable_pod_that_lacks_room_is_evicted(served, plane, configure, publish, identity):
    served.run(sandbox(served, plane, "holder", owner="ReplicaSet"), 10)
    pending = {"phase": "Pending", "owner": "ReplicaSet"}
    refused = [
        (sandbox(served, plane, "crowded", **pending), 6),
        (sandbox(served, plane, "huge", **pending), 14),
        (sandbox(served, plane, "wrong", {"numa.bayplan": "nonsense"}, **pending), 6),
        (sandbox(served, plane, "daemon", phase="Pending", owner="DaemonSet"), 6),
        (sandbox(served, plane, "ownerless", phase="Pending"), 6),
    ]
    for pod, cpu in refused * 2:
        served.refusal(pod, cpu)
    for text in "", "evict_after_seconds = 3600":
        configure(text, identity)
        publish()
        assert plane.leaving() == set()
    configure("evict_after_seconds = 1e-6", identity)
    publish()
    assert plane.leaving() == {"crowded"}


def test_a_namesake_is_not_evicted(plane):
    plane.add_pod("a")
    assert not Objects(kube.Api(plane.kubeconfig("own")), NODE).evict(ApiPod("earlier", "default", "a"))
    assert plane.leaving() == set()


def test_only_its_own_object_is_removed_when_turned_off(served, plane, configure, publish):
    publish()
    configure("topology = false")
    publish()
    assert plane.topology() is None
    theirs = {"apiVersion": "topology.node.k8s.io/v1alpha2", "kind": "NodeResourceTopology", "zones": []}
    theirs = plane.api.request("POST", TOPOLOGIES, theirs | {"metadata": {"name": NODE}})
    publish()
    assert plane.topology() == theirs


def test_an_observer_states_its_condition_and_nothing_else(served, plane, configure, publish, monkeypatch):
    configure("taint = true\nevict_after_seconds = 1e-6")
    publish()
    served.run(sandbox(served, plane, "holder"), 10)
    crowded = sandbox(served, plane, "crowded", phase="Pending", owner="ReplicaSet")
    served.refusal(crowded, 6), served.refusal(crowded, 6)
    real, changes = client.inventory, {"observing": True}

    async def observed(run_dir):
        inventory = await real(run_dir)
        vars(inventory).update(changes)
        return inventory

    monkeypatch.setattr(client, "inventory", observed)
    publish()
    assert (plane.verdict(), plane.topology(), plane.leaving()) == (("True", "Observing"), None, set())
    changes["unhealthy_plugins"] = ["plugin gpu does not answer"]
    publish()
    assert (plane.verdict(), plane.taints()) == (("False", "PluginUnhealthy"), [THEIRS])


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_a_wrong_node_name_changes_no_other_node(plane, identity):
    uid = plane.add_pod("elsewhere", node=OTHER)
    node = plane.api.request("GET", f"/api/v1/nodes/{OTHER}")
    objects = Objects(kube.Api(plane.kubeconfig(identity)), OTHER)
    _await_policies(plane)
    for step in (
        lambda: objects.set_topology(node, {"zones": []}),
        lambda: objects.set_condition({"type": "BayplanReady", "status": "False"}),
        lambda: objects.set_taint(node, True),
        lambda: objects.evict(ApiPod(uid, "default", "elsewhere")),
    ):
        with pytest.raises(kube.Declined, match="403"):
            step()


def test_its_own_identity_changes_nothing_else_of_its_node(plane):
    _await_policies(plane)
    api, path = kube.Api(plane.kubeconfig("own")), f"/api/v1/nodes/{NODE}"
    for where, patch in [
        ("", {"metadata": {"labels": {"a": "b"}}}),
        ("", {"spec": {"unschedulable": True}}),
        ("", {"spec": {"taints": None}}),
        ("/status", {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
        ("/status", {"status": {"capacity": {"cpu": "1"}}}),
    ]:
        with pytest.raises(kube.Declined, match="only its own condition and taint"):
            api.call("PATCH", path + where, patch, kube.STRATEGIC)


def _await_policies(plane):
    """The server takes a moment to put new ones in force."""
    plane.add_pod("probe", node=OTHER)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "probe"}}
    api, dry = kube.Api(plane.kubeconfig("own")), "?dryRun=All"

    def denied(*arguments):
        try:
            api.call(*arguments)
        except kube.Declined as error:
            return "bayplan may" in str(error)

    until(lambda: denied("POST", f"{PODS}/probe/eviction{dry}", eviction), "the policies", 60, 0.1)
    patch = {"spec": {"unschedulable": True}}
    until(lambda: denied("PATCH", f"/api/v1/nodes/{OTHER}{dry}", patch, kube.MERGE), "the policies", 60, 0.1)


def test_mistakes_in_the_set_up_are_named(plane, host, configure, publish):
    configure(token="nobody")
    with pytest.raises(SetupError, match="roles in deploy/"):
        publish()
    host.configure(f'[cluster]\nkubeconfig = "{plane.kubeconfig("own")}"\nnode_name = "absent"')
    with pytest.raises(SetupError, match=r"no node absent; set cluster\.node_name"):
        publish()


def test_the_environment_turns_nothing_on(plane, host):
    host.configure(f'[cluster]\nnode_name = "{NODE}"')
    environment = os.environ | {"KUBECONFIG": plane.kubeconfig("own")}
    done = subprocess.run(
        [*BAYPLAN, "publish", "--config", host.config], env=environment, capture_output=True
    )
    assert (done.returncode, plane.verdict()) == (1, None)
    assert b"set cluster.kubeconfig" in done.stderr


def test_containers_start_in_an_outage_and_the_object_catches_up(served, plane, publish):
    publish()
    pod = sandbox(served, plane, "a")
    plane.stop("api")
    try:
        assert len(cpus(served.run(pod, 4))) == 4
        with pytest.raises(SetupError, match=f"no answer from {plane.server}"):
            publish()
    finally:
        plane.start()
    assert sum(amounts(until(plane.topology, "the object", 60, 0.1))) == 14
    publish()
    assert sum(amounts(plane.topology())) == 10
    assert attributes(plane.topology())[FINGERPRINT] == fingerprint([("default", "a")])
