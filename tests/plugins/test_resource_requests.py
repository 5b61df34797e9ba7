"""A container asks for a device pool or a plugin's pool with an extended resource."""

import copy
import json

import pytest

from agent import config_files
from agent.doors.nri import translate
from agent.engine.dry_run import DryRun
from agent.gen import nri_pb2 as nri
from agent.hooks import protocol, resource_requests
from agent.hooks.relay.fallback_reply import Fallback
from agent.problem import Reason
from tests.fakes import kubelet_state, machines
from tests.oci.conftest import open_door  # noqa: F401
from tests.oci.helpers import in_pod
from tests.simulate import helpers as manifests
from tests.simulate.conftest import command, simulate  # noqa: F401

SEATS, GPU = "plugins.bayplan/x.seats", "device-pools.bayplan/gpu"
POOL = '[device_pools.gpu]\ndevices = ["/dev/null", "/dev/zero"]\n'


@pytest.fixture(autouse=True)
def device_files(host):
    for name in "null", "zero":
        machines.put(host.root, f"dev/{name}", "")


def requesting(cluster, name, requests, container="main", **options):
    pod = cluster.run_pod(name, "burstable", **options)
    kubelet_state.record(cluster.host, pod.uid, container, requests)
    return pod


def devices(container):
    return [each.path for each in container.linux.devices]


def counts(cluster):
    cluster.runtime.engine.view.refresh()
    cluster.runtime.engine.plugins.to_check.add("x")
    cluster.run_checks()
    return {it.name: (it.free, it.requested) for it in cluster.runtime.engine.view.resource_counts()}


def test_a_request_alone_gives_that_container_its_devices_and_again_at_its_restart(cluster):
    cluster.script(extra=POOL)
    pod = requesting(cluster, "a", {SEATS: 2, GPU: 1, "example.com/other": 5, "cpu": "1"})
    first, other = cluster.run(pod), cluster.run(pod, name="other")
    assert (cluster.got(first), devices(first)) == ("x/s0,x/s1", ["/dev/null"])
    assert (cluster.variables(other), devices(other)) == ({}, [])
    cluster.stop(first)
    again = cluster.run(pod)
    assert (cluster.got(again), devices(again)) == ("x/s0,x/s1", ["/dev/null"])
    assert counts(cluster) == {GPU: (1, 1), SEATS: (1, 2)}


@pytest.mark.parametrize(("annotated", "requested", "expected"), [(1, 2, 2), (2, 1, 2), (1, 1, 1), (1, 0, 1)])
def test_of_an_annotation_and_a_request_the_larger_counts(cluster, annotated, requested, expected):
    cluster.script(extra=POOL)
    asks = {"plugins.bayplan": f"x/seats={annotated}", "device-pools.bayplan": f"gpu={annotated}"}
    container = cluster.run(requesting(cluster, "a", {SEATS: requested, GPU: requested}, annotations=asks))
    assert len(cluster.got(container).split(",")) == len(devices(container)) == expected
    assert counts(cluster) == {GPU: (2 - expected, requested), SEATS: (3 - expected, requested)}


@pytest.mark.parametrize(
    ("requests", "words"),
    [
        ({GPU: 1}, "device pool gpu is not open to namespace 'default'"),
        ({SEATS: 1}, "plugin x is not open to namespace 'default'"),
        ({SEATS: 33}, "request from 1 to 32"),
        ({GPU: "1k"}, "request from 1 to 256"),
        ({"device-pools.bayplan/tpu": 1}, "its resource request names pool 'tpu', which this node lacks"),
        ({"plugins.bayplan/y.seats": 1}, "plugin y, which this node lacks"),
        ({"plugins.bayplan/x": 1}, "is unknown; use"),
        ({"pools.bayplan/gpu": 1}, "is unknown; use"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(cluster, requests, words):
    cluster.script({"namespaces": ["lab"]}, extra=POOL + 'namespaces = ["lab"]')
    assert words in cluster.refusal(requesting(cluster, "a", requests))


def test_what_a_profile_gives_anyway_needs_no_permission(cluster):
    profile = '[profiles.all]\nmatch = {}\ndevice_pools = "gpu"\nplugins = ["x/seats"]'
    cluster.script({"namespaces": ["lab"]}, extra=f'{POOL}namespaces = ["lab"]\n{profile}')
    assert cluster.got(cluster.run(requesting(cluster, "a", {SEATS: 1, GPU: 1}))) == "x/s0"
    assert "not open" in cluster.refusal(requesting(cluster, "b", {SEATS: 2}))


def test_a_node_that_offers_nothing_reads_no_file(cluster, host, monkeypatch):
    host.configure()
    pod = requesting(cluster, "a", {})
    read = []
    monkeypatch.setattr(resource_requests, "_content", lambda path: read.append(path) or b"")
    cluster.run(pod)
    assert (read, "request_files" in (host.run / "fallback.json").read_text()) == ([], False)
    host.configure(POOL)
    cluster.run(pod, name="other")
    assert read


def test_a_container_does_not_restart_without_a_pool_that_has_gone(cluster, host, agent):
    host.configure(POOL)
    pod = requesting(cluster, "a", {GPU: 1})
    container = cluster.run(pod)
    host.configure()
    found = translate.container(container, translate.pod(pod))
    config, ledger = config_files.load(str(host.config)), copy.deepcopy(agent.engine.view.ledger)
    ledger.set_writable(True)
    (prediction,) = DryRun(config, ledger, [found], ledger.node_state.runtime).restart_all(config).predictions
    assert "names pool 'gpu', which this node lacks" in prediction.refusal
    cluster.stop(container)
    assert cluster.refusal(pod).endswith(prediction.refusal)
    assert fallback(host, pod, container)[0] == protocol.REFUSED


def test_a_licence_stays_held_without_the_checkpoint(cluster, agent):
    cluster.run(requesting(cluster, "a", {SEATS: 2}))
    agent.lose_checkpoint()
    cluster.synchronize()
    assert (agent.problems(), counts(cluster)) == ([], {SEATS: (1, 2)})
    assert cluster.got(cluster.ask("b")) == "x/s2"


def test_a_container_that_started_without_the_agent_is_a_problem(cluster, host, agent):
    cluster.plant("a", 0, "burstable")
    kubelet_state.record(host, "uid_a", requests={SEATS: 1})
    publish_requests(host, {"uid_a": {"main": {SEATS: "1"}}})
    cluster.synchronize()
    (problem,) = agent.engine.view.problems()
    assert (problem.reason, problem.message) == (Reason.NEEDS_RESTART, "it started without plugin x")
    assert counts(cluster) == {SEATS: (3, 0)}


def publish_requests(host, requests):
    machines.put(host.run, "publish/.requests", json.dumps(requests))


@pytest.mark.parametrize("text", [None, "{", '{"data": "{}", "checksum": 1}', f'["{SEATS}"]'])
def test_with_a_kubelet_that_does_not_tell_nothing_is_offered_and_a_lack_is_a_problem(
    cluster, host, agent, text
):
    assert counts(cluster) == {SEATS: (3, 0)}, "a kubelet has no file before its first pod"
    if text:
        machines.put(host.root, f"var/lib/kubelet/{kubelet_state.ACTUATED}", text)
    pod = cluster.run_pod("a", "burstable")
    container = cluster.run(pod)
    assert (counts(cluster), agent.problems()) == ({}, [])
    publish_requests(host, {pod.uid: {"main": {SEATS: "1"}}})
    (problem,) = agent.problems()
    assert problem.startswith(f"default/a/main: it started without {SEATS}")
    cluster.stop(container)
    assert (cluster.got(cluster.run(pod)), agent.problems()) == ("x/s0", [])


def test_unhealthy_devices_failing_plugins_and_names_that_kubernetes_rejects_are_not_counted(cluster):
    listed = [{"id": "s0", "pool": "seats", "fault": "expired"}, {"id": "s1", "pool": "seats"}]
    cluster.script(extra=POOL.replace("gpu", "gpu_"), list={"devices": listed})
    assert counts(cluster) == {SEATS: (1, 0)}
    cluster.script(list={"devices": [{"id": "", "pool": "seats"}]})
    assert counts(cluster) == {}
    cluster.script()
    assert counts(cluster) == {SEATS: (3, 0)}
    cluster.unplug("x")
    assert cluster.runtime.engine.view.resource_counts() == []


def test_the_plugin_is_started_with_the_sandbox(cluster, host, agent):
    kubelet_state.record(host, "uid_a", requests={SEATS: 1}, file=kubelet_state.ALLOCATED)
    cluster.run_pod("other")
    assert agent.engine.plugins.to_check == set()
    cluster.run_pod("a")
    assert agent.engine.plugins.to_check == {"x"}


def fallback(host, pod, container):
    event = nri.Event(pod=pod, container=container).SerializeToString()
    return Fallback([str(host.run)], print).answer(protocol.CREATE, event)


def test_the_relays_fallback_refuses_only_the_container_that_requests(cluster, host):
    pod = requesting(cluster, "a", {SEATS: 1})
    status, body = fallback(host, pod, cluster.describe(pod))
    assert (status, f"requests the resource '{SEATS}'" in body.decode()) == (protocol.REFUSED, True)
    assert fallback(host, pod, cluster.describe(pod, "other"))[0] == protocol.OK


def test_the_wrapper_gives_the_device_and_refuses_without_the_agent(host, open_door):  # noqa: F811
    door = open_door('[device_pools.gpu]\ndevices = ["/dev/null"]')
    for name in "a", "b":
        kubelet_state.record(host, f"uid_{name}", requests={GPU: 1})
    door.create(*in_pod("a", 1, "burstable"))
    assert [each["path"] for each in door.spec("a")["linux"]["devices"]] == ["/dev/null"]
    door.lose_agent()
    assert f"requests the resource '{GPU}'" in door.try_create(*in_pod("b", 1, "burstable"))[1]
    door.create(*in_pod("c", 1, "burstable"))


def test_a_simulation_takes_the_requests_from_the_manifests(simulate):  # noqa: F811
    def pod(name, resource):
        return manifests.pod(manifests.container(resources={"limits": {resource: 1}}), name=name)

    result = simulate(
        pod("a", GPU), pod("b", GPU), pod("c", SEATS), config=POOL.replace(', "/dev/zero"', ""), machine=()
    )
    found = result.containers
    assert found["a/app"]["devices"] == ["/dev/null"]
    assert "other containers hold 1 of its 1" in found["b/app"]["refusal"]
    assert "plugin x was not asked" in found["c/app"]["notes"][0]
    assert not any("comes from the kubelet" in each for each in result.report["warnings"])
