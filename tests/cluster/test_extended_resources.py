"""The counts on the Node, from the shipped plugin and a device pool to a real API server."""

import os
import subprocess

import pytest

from agent.cluster import health, kube, local_files, objects, publisher
from agent.cluster.pods import ApiPod
from agent.errors import SetupError
from agent.hooks import bypass
from agent.install import uninstaller
from testnode import host as machine
from testnode import product
from testnode.wait import until
from tests.cluster.control_plane import EVENTS, NODE
from tests.cluster.publishing import sandbox
from tests.fakes import kubelet_state
from tests.plugins.helpers import Activated

SEATS, GPU = "plugins.bayplan/counted.seats", "device-pools.bayplan/gpu"
ANNOTATED = {"plugins.bayplan": "counted/seats"}


@pytest.fixture
def offer(host, configure):
    """Configures that many licences."""
    for folder in host.run / "plugins", host.root / "var/lib/kubelet/device-plugins":
        folder.mkdir(parents=True, exist_ok=True)
    plugin = Activated(host.run / "plugins/counted.sock", ["-m", "agent.plugins.counted"])

    def offer(count, text="", token="own"):
        table = f"user = {os.getuid()}\ntimeout_seconds = 60\nconfig.seats.count = {count}"
        configure(f"{text}\n[plugins.counted]\n{table}", token)

    yield offer
    plugin.close()


def counts(control_plane):
    status = control_plane.node()["status"]
    assert status.get("capacity") == status.get("allocatable")
    return {name: int(count) for name, count in status.get("capacity", {}).items()}


def run(served, control_plane, name, annotations=None, limits=None):
    pod = sandbox(served, control_plane, name, annotations, limits=limits)
    kubelet_state.record(served.host, pod.uid, requests=limits)
    return served.run(pod, 0.5)


def remove(served, control_plane, container):
    name = served.pods[container.pod_id].name
    served.delete(container)
    control_plane.remove_pod(name)


@pytest.mark.parametrize(("identity", "topology"), [("own", "false"), ("kubelet", "true")])
def test_the_count_is_what_requests_can_have_and_never_less_than_they_have(
    served, control_plane, host, offer, publish, identity, topology
):
    def published(expected):
        until(lambda: publish() or counts(control_plane) == expected, f"the counts {expected}", 60, 0.05)

    text, guard = f"topology = {topology}", host.root / "var/lib/kubelet/device-plugins/bayplan"
    offer(4, text, identity)
    publish()
    assert (counts(control_plane), guard.is_dir()) == ({SEATS: 4}, True)
    requester = run(served, control_plane, "requester", limits={SEATS: "2"})
    publish()
    assert counts(control_plane) == {SEATS: 4}, "the scheduler subtracts the request"
    annotated = run(served, control_plane, "annotated", ANNOTATED)
    publish()
    assert counts(control_plane) == {SEATS: 3}
    served.stop(annotated)
    publish()
    assert counts(control_plane) == {SEATS: 3}, "it is about to restart"
    remove(served, control_plane, annotated)
    published({SEATS: 4})

    control_plane.add_pod("pulling", "Pending", limits={SEATS: "1"})
    offer(1, text, identity)
    publish()
    assert counts(control_plane) == {SEATS: 3}, "a kubelet that restarts must admit both pods"
    control_plane.set_phase("pulling", "Failed")
    publish()
    assert counts(control_plane) == {SEATS: 2}
    remove(served, control_plane, requester)
    published({SEATS: 1})

    (host.run / bypass.ON).touch()
    publish()
    assert counts(control_plane) == {}, "a pod would start without its licence"
    (host.run / bypass.ON).unlink()
    publish()
    assert counts(control_plane) == {SEATS: 1}
    assert uninstaller._withdraw(str(host.config)) == ""
    assert (counts(control_plane), guard.exists()) == ({}, False)


def test_a_device_pool_is_restored_after_the_kubelet_and_left_out_for_an_old_one(
    served, control_plane, host, configure, publish
):
    def report(**status):
        control_plane.api.request("PATCH", f"/api/v1/nodes/{NODE}/status", {"status": status})
        publish()
        return counts(control_plane)

    (host.root / "dev").mkdir()
    (host.root / "dev/gpu0").symlink_to("/dev/null")
    pool = 'topology = false\n[device_pools.gpu]\ndevices = ["/dev/gpu0"]'
    configure(pool)
    theirs = {"example.com/theirs": 7}
    assert report(capacity=theirs, allocatable=theirs) == theirs | {GPU: 1}
    assert report(capacity={GPU: 0}, allocatable={GPU: 0}) == theirs | {GPU: 1}
    configure(f"resources = false\n{pool}")
    assert report() == theirs
    configure(pool)
    assert report(nodeInfo={"kubeletVersion": "v1.32.9"}) == theirs
    assert report(nodeInfo={"kubeletVersion": "v1.33.0-eks"}) == theirs | {GPU: 1}


def test_a_pod_that_was_bound_to_a_node_without_its_resource_gets_an_event(served, control_plane, publish):
    run(served, control_plane, "bound", limits={SEATS: "1"})
    publish()
    (event,) = control_plane.events()
    assert (event["involvedObject"]["name"], event["reason"]) == ("bound", "SettingSkipped")
    assert event["message"].startswith(f"main: it started without {SEATS}")


def test_at_rest_they_cost_no_request(served, control_plane, offer, publish, requests, monkeypatch):
    offer(2, "topology = false")
    run(served, control_plane, "requester", limits={SEATS: "1"})
    served.refusal(sandbox(served, control_plane, "large", phase="Pending"), 99)
    publish()
    requests.clear()
    monkeypatch.setattr(publisher, "_MAX_RUN_SECONDS", 0)
    monkeypatch.setattr(health, "_HEARTBEAT_SECONDS", 3600)
    publish()
    assert [each.split()[0] for each in requests] == ["GET"] * 3, "the Node and its two objects"
    assert not any("/pods" in each for each in requests)


def test_a_pods_request_is_the_most_that_its_containers_use_at_once():
    def asking(name, count, **more):
        return {"name": name, "resources": {"requests": {SEATS: count, "cpu": "1"}}, **more}

    def requested(init):
        spec = {"initContainers": [asking("side", "1", restartPolicy="Always"), asking("init", init)]}
        spec["containers"] = [asking("a", "1"), asking("b", "2")]
        return ApiPod.of({"metadata": {"uid": "u", "namespace": "n", "name": "p"}, "spec": spec}).requested

    assert (requested("2"), requested("1k")) == ({SEATS: 4}, {SEATS: 1001})
    assert requested("10E") == {SEATS: 4}


def test_a_pod_cannot_make_requests_under_the_uid_of_another():
    metadata = {"uid": "u", "namespace": "n", "name": "p"}
    spec = {"containers": [{"name": "main", "resources": {"requests": {SEATS: "1"}}}]}
    assert ApiPod.of({"metadata": metadata, "spec": spec}).requests == {"main": {SEATS: "1"}}
    metadata["annotations"] = {"kubernetes.io/config.mirror": "another"}
    assert ApiPod.of({"metadata": metadata, "spec": spec}).requests == {}


def test_one_refusal_does_not_keep_old_counts_on_the_node(served, control_plane, offer, publish, monkeypatch):
    def forbidden(*_):
        raise kube.ApiError(403, "while the roles are replaced")

    offer(4)
    publish()
    offer(2)
    with monkeypatch.context() as patch:
        patch.setattr(objects.Objects, "set_resources", forbidden)
        publish()
    publish()
    assert counts(control_plane) == {SEATS: 2}


def test_there_are_no_counts_while_a_restart_of_the_kubelet_would_zero_them(
    served, control_plane, offer, publish, monkeypatch
):
    def read_only(_):
        raise SetupError("cannot write it")

    offer(4)
    with monkeypatch.context() as patch, pytest.raises(SetupError, match="shows no extended resources"):
        patch.setattr(local_files, "guard_resources", read_only)
        publish()
    assert counts(control_plane) == {}
    publish()
    assert counts(control_plane) == {SEATS: 4}


@pytest.mark.extended
def test_with_the_roles_of_the_first_release_all_else_is_published(
    served, control_plane, host, offer, publish, requests, capsys
):
    api = kube.Api(control_plane.kubeconfig("own"))

    def forbidden(*arguments):
        try:
            api.call(*arguments)
        except kube.ApiError as error:
            return error.status == 403
        return False

    def states():
        patch = {"status": {"capacity": {GPU: "1"}}}
        return {
            forbidden("PATCH", f"/api/v1/nodes/{NODE}/status?dryRun=All", patch, kube.MERGE),
            forbidden("PATCH", f"{EVENTS}/none", {}, kube.MERGE),
        }

    show = ["git", "-C", machine.CHECKOUT, "show", f"{product.RELEASES['0.1.0']}:deploy/rbac.yaml"]
    (old := host.folder / "rbac.yaml").write_bytes(subprocess.check_output(show))
    control_plane.apply(old)
    try:
        until(lambda: states() == {True}, "the old roles", 60, 0.1)
        offer(2)
        served.run(pod := sandbox(served, control_plane, "pinned"), 2)
        kubelet_state.record(host, pod.uid)
        publish()
        assert "does not show the extended resources" in capsys.readouterr().out
        assert (control_plane.readiness(), counts(control_plane)) == (("True", "Ready"), {})
        assert control_plane.topology() and not control_plane.events()
        requests.clear()
        publish()
        assert {each.split()[0] for each in requests} == {"GET"}
    finally:
        control_plane.apply(machine.CHECKOUT / "deploy/rbac.yaml")
        until(lambda: states() == {False}, "today's roles", 60, 0.1)
