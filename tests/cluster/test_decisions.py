"""What is published, without an API server."""

import json

import anyio
import pytest

from agent.cluster import health, inventory, kube, pods, timers, topology
from agent.cluster.pods import ApiPod
from agent.errors import SetupError
from agent.gen.rpc.bayplan.cluster.v1 import Inventory, Refusal
from tests.cluster.control_plane import amounts, attributes
from tests.fakes.cluster import Cluster
from tests.fakes.host import DirectRuntime, Host

ON = '[cluster]\nkubeconfig = "/nowhere"'


@pytest.fixture
def cluster(host):
    cluster = Cluster(DirectRuntime(host))
    cluster.synchronize()
    yield cluster
    cluster.runtime.close()


def inventory_of(runtime):
    view = runtime.engine.view
    view.refresh()
    return inventory.take(view.config, view.pools, view.ledger)


def content(cluster, listed=(), mode="dedicated"):
    return topology.content(inventory_of(cluster.runtime), listed, mode)


def test_the_fingerprint_is_the_schedulers():
    assert topology.fingerprint([]) == "pfp0v001ef46db3751d8e999"
    assert topology.fingerprint([("default", "a")]) == "pfp0v00173ac1f6debaedf3d"
    several = [("default", name) for name in "abcdef"]
    assert topology.fingerprint(several) == topology.fingerprint(several[::-1])


@pytest.mark.parametrize(("mode", "counted"), [("dedicated", ["Running", "Failed"]), ("shared", ["Running"])])
def test_the_fingerprint_covers_the_pods_that_the_scheduler_lists(cluster, mode, counted):
    listed = [ApiPod(phase, "default", phase, phase) for phase in ("Pending", "Running", "Failed")]
    expected = topology.fingerprint(("default", name) for name in counted)
    assert attributes(content(cluster, listed, mode))["nodeTopologyPodsFingerprint"] == expected


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("match = {}", ("single-numa-node", "pod")),
        ('match = { namespaces = ["*"] }', ("single-numa-node", "pod")),
        ("", ("best-effort", "container")),
        ('match = { namespaces = ["ran-*"] }', ("best-effort", "container")),
        ('match = { labels = { a = "b" } }', ("best-effort", "container")),
        ('match = {}\nnamespaces = ["ran-*"]', ("best-effort", "container")),
    ],
)
def test_the_policy_is_the_one_that_a_plain_pod_gets(cluster, host, lines, expected):
    host.configure(f'[profiles.all]\nnuma = "single-numa-node"\nnuma_scope = "pod"\n{lines}')
    published = attributes(content(cluster))
    request = cluster.runtime.engine.view.ledger.grants.rows[cluster.run("a", 2).id].request
    assert (request.numa, request.numa_scope) == expected
    assert (published["topologyManagerPolicy"], published["topologyManagerScope"]) == expected


def test_what_is_listed_as_available_is_granted(cluster, host):
    host.configure("[cpu]\nmin_shared = 3")
    cluster.run("a", 6)
    most = max(amounts(content(cluster)))
    assert most == 5
    cluster.refusal("b", most + 1)
    cluster.run("c", most)
    assert amounts(content(cluster)) == [0, 0]


def test_a_machine_with_many_nodes_says_so(tmp_path):
    runtime = DirectRuntime(Host(tmp_path, sockets=5, nodes=2))
    assert (
        attributes(topology.content(inventory_of(runtime), [], "shared"))["topologyManagerMaxNUMANodes"]
        == "10"
    )
    runtime.close()


def test_only_other_pods_make_a_lack_of_room(cluster, host):
    def since(pod):
        return next(row.crowded_since for row in inventory_of(cluster.runtime).refusals if row.uid == pod.uid)

    greedy, other = cluster.run_pod("greedy"), cluster.run_pod("other")
    cluster.run(greedy, 8)
    cluster.refusal(greedy, 8, name="second")
    assert since(greedy) == 0

    assert "only 5 are available" in cluster.refusal(other, 8)
    first = since(other)
    cluster.runtime.restart_agent()
    cluster.refusal(other, 8)
    assert since(other) == first > 0
    host.configure("[cpu]\nmin_shared = 10")
    cluster.refusal(other, 8)
    assert since(other) == 0


def manifest(owner="ReplicaSet", phase="Pending", **metadata):
    metadata |= {"uid": "u", "namespace": "default", "name": "a"}
    spec = {"initContainers": [{"name": "init"}], "containers": [{"name": "main"}]}
    owners = [{"kind": owner, "controller": True}]
    return {"metadata": {"ownerReferences": owners} | metadata, "spec": spec, "status": {"phase": phase}}


CROWDED = Refusal("u", "main", "full", last=1000, crowded_since=900)


@pytest.mark.parametrize(
    ("item", "rows", "evicted"),
    [
        (manifest(), [CROWDED], True),
        (manifest(), [Refusal("u", "init", "full", 1000, 900)], True),
        (manifest(), [Refusal("u", "debugger", "full", 1000, 900)], False),
        (manifest(), [Refusal("u", "main", "full", 1000, 950)], False),
        (manifest(), [Refusal("u", "main", "full", 200, 100)], False),
        (manifest(), [Refusal("other-uid", "main", "full", 1000, 900)], False),
        (manifest(), [CROWDED, Refusal("u", "init", "wrong", 1000)], False),
        (manifest(phase="Failed"), [CROWDED], False),
        (manifest(deletionTimestamp="soon"), [CROWDED], False),
        (manifest("Node"), [CROWDED], False),
        (manifest(annotations={"kubernetes.io/config.mirror": "x"}), [CROWDED], False),
        (manifest(ownerReferences=[{"kind": "ConfigMap"}]), [CROWDED], False),
    ],
)
def test_who_is_evicted(item, rows, evicted):
    assert bool(list(pods.to_evict([ApiPod.of(item)], Inventory(refusals=rows), 60, 1010))) == evicted


def test_a_refused_resize_evicts_nobody(cluster):
    cluster.run("a", 8)
    with pytest.raises(Exception, match="only 5 are available"):
        cluster.update(cluster.run("b", 2), cpu=8)
    assert inventory_of(cluster.runtime).refusals == []


def test_a_container_that_has_started_unseen_since_its_refusal_is_not_evicted(cluster):
    cluster.run("holder", 10)
    cluster.refusal(pod := cluster.run_pod("crowded"), 6)
    assert inventory_of(cluster.runtime).refusals[0].crowded_since
    passed = cluster.describe(pod, cpu=6)
    passed.state = passed.RUNNING
    cluster.containers[passed.id] = passed
    cluster.synchronize()
    assert inventory_of(cluster.runtime).refusals == []


def test_a_static_pod_is_known_by_the_uid_that_the_runtime_has():
    mirror = ApiPod.of(manifest("Node", "Running", annotations={"kubernetes.io/config.mirror": "hash"}))
    assert not pods.kubelet_is_behind([mirror], Inventory(started_pods=["hash"]))


def test_only_the_nri_door_needs_the_relay():
    assert health.assess(Inventory(synchronized=True), uses_nri=True).reason == "RelayDown"
    assert health.assess(Inventory(relay_connected=True), uses_nri=True).reason == "RelayDown"
    assert health.assess(Inventory(), uses_nri=False).ready


def test_the_agent_writes_trigger_files_only_with_a_kubeconfig(cluster, host):
    due, enabled = host.run / "publish/due", host.state / "publishing"

    def trigger_files(trigger):
        cluster.runtime.engine.view.refresh()
        if trigger.needed():
            anyio.run(trigger.work)
        if (timer := timers.of_publisher(cluster.runtime.engine.view)).needed():
            timer.follow()
        found = due.exists(), enabled.exists()
        due.unlink(missing_ok=True)
        return found

    trigger = timers.PublishTrigger(cluster.runtime.engine.view)
    cluster.run("a", 2)
    assert trigger_files(trigger) == (False, False)
    host.configure(ON)
    assert [trigger_files(trigger), trigger_files(trigger)] == [(True, True), (False, True)]
    cluster.run("b", 0.1, "burstable")
    assert trigger_files(trigger) == (True, True)
    cluster.runtime.restart_agent()
    trigger = timers.PublishTrigger(cluster.runtime.engine.view)
    assert trigger_files(trigger) == (False, True), "or each heartbeat would ask for another"
    cluster.run("c", 2)
    trigger = timers.PublishTrigger(cluster.runtime.engine.view)
    assert trigger_files(trigger) == (True, True), (
        "the agent answers its first requests before it has a trigger"
    )
    host.configure()
    assert trigger_files(trigger) == (False, False)


@pytest.mark.parametrize(
    "text",
    [
        None,
        "",
        "token: [secret",
        json.dumps({"clusters": [], "contexts": []}),
        json.dumps(
            {
                "clusters": [{"name": "a", "cluster": {}}],
                "users": [{"name": "a", "user": {"token": "secret"}}],
                "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
                "current-context": "a",
            }
        ),
    ],
    ids=["absent", "empty", "broken", "no context", "no server"],
)
def test_a_wrong_kubeconfig_has_no_fallback(tmp_path, text):
    if text is not None:
        (tmp_path / "config").write_text(text)
    with pytest.raises(SetupError, match=r"correct it, or cluster\.kubeconfig") as error:
        kube.Api(str(tmp_path / "config"))
    assert "secret" not in str(error.value)
