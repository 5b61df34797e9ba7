"""The chart against the real API server, controller manager, scheduler and Helm, on simulated nodes."""

import time

import pytest

from agent.cluster import kube
from agent.rollout import job, pod, uninstall_hook
from testnode import controllers, helm, host
from testnode.wait import until
from tests.cluster.control_plane import ControlPlane
from tests.rollout.simulated_nodes import PODS, SimulatedNodes

RADIO = {
    "name": "radio",
    "selector": {
        "matchLabels": {"role": "radio"},
        "matchExpressions": [{"key": "retired", "operator": "DoesNotExist"}],
    },
    "config": {"plugins": {"counted": {"config": {"text": "$(NODE_NAME) $$"}}}},
}


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    if reason := host.unsupported():
        pytest.skip(reason)
    monkeypatch.setattr(uninstall_hook, "_PAUSE_SECONDS", 0.5)
    monkeypatch.setattr(pod, "_PAUSE_SECONDS", 0.5)
    monkeypatch.setattr(pod, "print", lambda *_, **__: None, raising=False)
    plane = ControlPlane(tmp_path)
    try:
        plane.start()
        with controllers.running(plane):
            yield SimulatedNodes(plane)
    finally:
        plane.stop()


def values(idle_seconds=30, at_once=2, **more):
    return {"config": {"agent": {"idle_seconds": idle_seconds}}, "rollout": {"nodesAtOnce": at_once}} | more


def sources(work):
    return [source for source, _ in work.tables]


def ours(labels):
    return {key for each in labels.values() for key in each if key.startswith(job.PREFIX)}


def test_a_release_from_its_installation_to_its_removal(nodes):
    for number in range(5):
        nodes.add(f"plain-{number}")
    nodes.add("radio", {"role": "radio"}, taints=["theirs"])
    nodes.add("windows", {"kubernetes.io/os": "windows"})
    helm.upgrade(nodes.plane, values(groups=[RADIO]), "--wait", "--timeout=3m")
    assert [name for name, labels in nodes.labels().items() if job.REVISION not in labels] == ["windows"]
    jobs = nodes.wait_for(6)
    assert sources(jobs["plain-0"]) == ["config"]
    assert jobs["radio"].tables[1] == ("group radio", RADIO["config"])
    assert nodes.most_at_once["apply"] == 2

    # A later node, which takes no other pod until it is done.
    nodes.add("later", taints=["theirs", job.STARTUP_TAINT])
    assert list(nodes.wait_for(1)) == ["later"]
    assert [each["key"] for each in nodes.api.find("/api/v1/nodes/later")["spec"]["taints"]] == ["theirs"]

    # Joining a group, leaving it by its second expression, and a change of the group.
    nodes.label("plain-0", {"role": "radio"})
    assert sources(nodes.wait_for(1)["plain-0"]) == ["config", "group radio"]
    nodes.label("radio", {"retired": "yes"})
    assert sources(nodes.wait_for(1)["radio"]) == ["config"]
    live = values(groups=[RADIO | {"config": {"cpu": {"min_shared": 2}}}])
    helm.upgrade(nodes.plane, live)
    assert list(nodes.wait_for(1)) == ["plain-0"]

    before = nodes.statuses()
    helm.upgrade(nodes.plane, live | {"preview": {"config": {"cpu": {"reserved": "0"}}}})
    jobs = nodes.wait_for(7)
    assert {(work.action, work.own_pods) for work in jobs.values()} == {
        ("preview", "bayplan/bayplan-preview-")
    }
    assert [table for _, table in jobs["plain-0"].tables] == [
        {"cpu": {"reserved": "0"}},
        {"cpu": {"min_shared": 2}},
    ]
    for name, status in nodes.statuses().items():
        assert (status["preview"]["summary"], status["rollout"]) == ("preview done", before[name]["rollout"])

    nodes.label("later", {job.OVERRIDE: "remove"})
    assert nodes.wait_for(1)["later"].action == job.REMOVE
    assert ours({"later": nodes.labels()["later"]}) == {job.OVERRIDE}
    nodes.label("later", {job.OVERRIDE: "skip"})

    helm.uninstall(nodes.plane)
    assert {work.action for work in nodes.wait_for(6).values()} == {job.REMOVE}
    nodes.label("later", {job.OVERRIDE: None})
    assert ours(nodes.labels()) == set()
    assert nodes.most_at_once["remove"] == 2


def test_a_failure_stops_the_rollout_and_a_pod_can_change_only_its_own(nodes):
    for number in range(8):
        nodes.add(f"node-{number}")
    nodes.fails = lambda node, _: node == nodes.jobs[0][0]
    helm.upgrade(nodes.plane, values())
    (failed,) = nodes.wait_for_stop()
    name, started = failed["spec"]["nodeName"], len(nodes.jobs)
    assert started < 8  # the other place may have changed hands while the first job ran
    until(lambda: job.REVISION not in nodes.labels()[name], "the node's labels to be as they were", 30)
    assert nodes.statuses()[name]["rollout"]["summary"] == "FAILED: doctor fails: made up"
    # As after a restart of its container.
    assert (nodes.run(failed), len(nodes.jobs)) == ("doctor fails: made up", started)

    other_pod = nodes.pods(f"!{job.FAILED}")[0]
    own_pod = f"{PODS}/{failed['metadata']['name']}"
    other = next(each for each in nodes.labels() if each != name)
    label = {"metadata": {"labels": {job.OVERRIDE: "skip"}}}
    with nodes.api_of(failed) as api:

        def is_enforced():
            try:
                api.call("PATCH", f"/api/v1/nodes/{other}?dryRun=All", label, kube.STRATEGIC)
            except kube.ApiError:
                return True

        until(is_enforced, "the API server to load the admission policy", 60)
        for path, patch in (
            (f"/api/v1/nodes/{other}", label),
            (f"/api/v1/nodes/{name}", {"metadata": {"labels": {"role": "radio"}}}),
            (f"/api/v1/nodes/{name}", {"metadata": {"labels": {"kubernetes.io/os": None}}}),
            (f"/api/v1/nodes/{name}", {"spec": {"unschedulable": True}}),
            (f"/api/v1/nodes/{name}", {"spec": {"taints": [{"key": "new", "effect": "NoSchedule"}]}}),
            (f"{PODS}/{other_pod['metadata']['name']}", label),
            (own_pod, {"spec": {"containers": [{"name": "apply", "image": "another"}]}}),
        ):
            with pytest.raises(kube.ApiError, match="a pod of the chart may change only"):
                api.call("PATCH", path, patch, kube.STRATEGIC)

    # Without the failed pod, as after the loss of its node, those that get their turn stop it again.
    nodes.api.request("DELETE", own_pod)
    until(lambda: not nodes.api.find(own_pod), "the failed pod to go", 30)
    for each in until(lambda: nodes.pods(job.FAILED), "another pod to take its place", 60):
        assert f"has stopped at node {name}: doctor fails" in each["metadata"]["annotations"][job.FAILURE]
    assert len(nodes.jobs) == started

    # What `kubectl rollout restart` does. No node is done before the next values are there.
    nodes.jobs, nodes.fails = [], lambda *_: True
    restart = {"spec": {"template": {"metadata": {"annotations": {"restartedAt": "now"}}}}}
    nodes.api.request("PATCH", f"/apis/apps/v1/namespaces/{helm.NAMESPACE}/daemonsets/bayplan-apply", restart)
    old_revision = until(lambda: nodes.jobs, "the rollout to go on", 60)[0][1].revision

    # The pods that still wait with the old values must not get their turn when the failed ones are deleted.
    nodes.fails = lambda _, work: work.revision == old_revision
    helm.upgrade(nodes.plane, values(idle_seconds=31))

    def revisions():
        return {labels.get(job.REVISION) for labels in nodes.labels().values()}

    until(lambda: not revisions() & {None, old_revision, job.UNFINISHED}, "the new values on every node", 120)
    assert len([work for _, work in nodes.jobs if work.revision == old_revision]) <= 2
    assert len(revisions()) == 1


@pytest.mark.extended
def test_a_failed_removal_fails_helm_uninstall_which_can_be_repeated(nodes):
    for number in range(3):
        nodes.add(f"node-{number}")
    helm.upgrade(nodes.plane, values())
    nodes.wait_for(3)
    nodes.fails = lambda node, _: node == "node-1"
    with pytest.raises(host.NodeError, match="bayplan-rollout-uninstall"):
        helm.uninstall(nodes.plane)
    assert "has failed: doctor fails: made up" in nodes.hook_failure
    assert job.REVISION in nodes.labels()["node-1"]

    nodes.fails = lambda *_: False
    for each in nodes.pods(job.FAILED):
        nodes.api.request("DELETE", f"{PODS}/{each['metadata']['name']}")
    helm.uninstall(nodes.plane)
    assert ours(nodes.labels()) == set()


@pytest.mark.extended
def test_five_hundred_nodes_converge_and_stop_at_a_failing_one(nodes):
    """With `-s` it prints the figures of docs/chart.md."""
    for number in range(500):
        nodes.add(f"node-{number}")
    for idle_seconds in 30, 31:
        before, began = nodes.requests(), time.monotonic()
        helm.upgrade(nodes.plane, values(idle_seconds, at_once=10))
        jobs = nodes.wait_for(500, timeout=1800)
        made = nodes.requests() - before
        print(f"500 nodes: {time.monotonic() - began:.0f} s, {made.total()} requests: {made.most_common(8)}")
        (revision,) = {work.revision for work in jobs.values()}
        assert {labels[job.REVISION] for labels in nodes.labels().values()} == {revision}
        assert {status["rollout"]["revision"] for status in nodes.statuses().values()} == {revision}
    assert 1 < nodes.most_at_once["apply"] <= 10

    time.sleep(10)
    before = nodes.requests()
    time.sleep(60)
    at_rest = nodes.requests() - before
    print(f"a minute at rest: {dict(at_rest)}")
    ours = ("nodes", "pods", "daemonsets", "bayplannodes", "events")
    assert not [each for each in at_rest if each[1] in ours and each[0] != "WATCH"]

    nodes.fails = lambda node, _: len(nodes.jobs) >= 100 and node == nodes.jobs[99][0]
    helm.upgrade(nodes.plane, values(32, at_once=10))
    (failed,) = nodes.wait_for_stop(timeout=1800)
    started = len(nodes.jobs)
    print(f"the 100th node has failed, and {started} were started")
    time.sleep(30)  # longer than the scheduler's backoff
    assert 100 <= started == len(nodes.jobs) < 120
    revisions = {name: labels[job.REVISION] for name, labels in nodes.labels().items()}
    assert revisions[failed["spec"]["nodeName"]] == revision
    assert list(revisions.values()).count(revision) == 500 - started + 1
    assert nodes.most_at_once["apply"] <= 10
