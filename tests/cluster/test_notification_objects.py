"""The definition of notification objects, their roles, and many nodes' answers, on a real API server."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from agent.cluster import kube, notification, poller, timers
from agent.cluster.notification import NotificationObject
from agent.gen.rpc.bayplan.v1 import Notification, NotifierResult
from agent.policy.cluster import Cluster
from testnode import host as machine
from testnode.api import ApiError
from testnode.wait import until
from tests.cluster.control_plane import NODE, OTHER
from tests.cluster.notifying import EVERYWHERE, Asker, manifest, objects

ONE = f"{objects()}/one"


@pytest.fixture
def asker(control_plane):
    return Asker(control_plane)


@pytest.fixture
def admin(control_plane):
    return kube.Api(str(control_plane.folder / "admin"))


def write(api, node, answer, query=""):
    patch = NotificationObject.of(api.call("GET", ONE)).patch(node, answer)
    return api.call("PATCH", f"{ONE}/status{query}", patch, kube.JSON_PATCH)


def answer_with(*outcomes):
    results = [
        NotifierResult("default", f"db-{n}", "main", "", it, "exit status 0") for n, it in enumerate(outcomes)
    ]
    return notification.from_record(Notification(finished=True, results=results), [])


def is_forbidden(action, *arguments):
    try:
        action(*arguments)
    except kube.ApiError as error:
        return error.status == 403
    return False


@pytest.mark.parametrize(
    "wrong",
    [
        {"notifier": "Not A Name"},
        {"selector": None},
        {"deadlineSeconds": 86400},
        {"pod": ""},
        {"selector": {"matchExpressions": [{"key": "a", "operator": "NotIn"}]}},
        {"selector": {"matchExpressions": [{"key": "a", "operator": "Exists", "values": ["b"]}]}},
    ],
    ids=str,
)
def test_a_wrong_spec_is_refused(asker, wrong):
    with pytest.raises(ApiError, match="gave 422"):
        asker.ask(**wrong)


def test_the_spec_cannot_change(asker, admin):
    asker.ask()
    with pytest.raises(kube.ApiError, match="the spec cannot change"):
        admin.call("PATCH", ONE, {"spec": {"deadlineSeconds": 3600}}, kube.MERGE)


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_a_node_writes_only_its_own_answer(control_plane, asker, admin, identity):
    api, running = kube.Api(control_plane.kubeconfig(identity)), notification.running()
    asker.ask()
    until(lambda: is_forbidden(write, api, OTHER, running, "?dryRun=All"), "the policy", 60, 0.1)
    write(admin, OTHER, running)
    write(api, NODE, running)
    assert is_forbidden(write, api, OTHER, answer_with("succeeded"))
    for step in (
        {"op": "remove", "path": "/status/nodes/0"},
        {"op": "remove", "path": "/status"},
        {"op": "add", "path": "/status/nodes/-", "value": {"name": NODE, **running}},
    ):
        assert is_forbidden(api.call, "PATCH", f"{ONE}/status", [step], kube.JSON_PATCH), step
    assert is_forbidden(api.call, "POST", objects(), manifest("two"))
    assert is_forbidden(api.call, "DELETE", ONE)
    assert [each["name"] for each in asker.answers()] == [OTHER, NODE]


def test_a_role_binding_lets_somebody_ask_in_one_namespace(control_plane, asker):
    api = kube.Api(control_plane.kubeconfig("nobody"))
    assert is_forbidden(api.call, "POST", objects(), manifest())
    bindings = "/apis/rbac.authorization.k8s.io/v1/namespaces/default/rolebindings"
    binding = {
        "metadata": {"name": "ask"},
        "roleRef": {"kind": "ClusterRole", "name": "bayplan-notify"},
        "subjects": [{"kind": "User", "name": "nobody"}],
    }
    asker.api.request("POST", bindings, binding)
    try:
        forged = manifest() | {"status": {"nodes": [{"name": NODE, **notification.running()}]}}
        until(lambda: not is_forbidden(api.call, "POST", objects(), forged), "the binding", 60, 0.1)
        assert asker.answers() == []
        assert is_forbidden(write, api, NODE, notification.running())
        assert is_forbidden(api.call, "POST", objects("kube-public"), manifest())
        assert is_forbidden(api.call, "GET", EVERYWHERE)
    finally:
        asker.api.request("DELETE", f"{bindings}/ask")


@pytest.mark.extended
def test_the_manuals_script_waits_for_each_node(control_plane, asker, admin):
    manual = (machine.CHECKOUT / "docs/notifications.md").read_text()
    script = re.search(r"```sh\n(for node in .*?)```", manual, re.DOTALL)[1].replace("snapshot-42", "one")
    variables = {
        "PATH": f"{control_plane.parts.kubernetes}:/usr/bin:/bin",
        "KUBECONFIG": str(control_plane.folder / "admin"),
        "HOME": str(control_plane.folder),
    }

    def run(text):
        return subprocess.run(["sh", "-c", text], env=variables, capture_output=True, text=True)

    for name, node in ("a", NODE), ("b", "with.dots"):
        asker.add_pod(name, node=node, app="db")
        control_plane.set_phase(name, "Running")
    asker.ask()
    write(admin, NODE, answer_with("succeeded"))
    assert run(re.sub(r"--timeout=\w+", "--timeout=2s", script)).stdout.endswith(
        "with.dots has not finished\n"
    )
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(run, script)
        write(admin, "with.dots", answer_with("failed"))
    assert waiting.result().stdout.count("condition met") == 2
    assert run("kubectl get bayplannotifications --no-headers").stdout.split()[:4] == [
        "one",
        "flush",
        "with.dots",
        NODE,
    ]


@pytest.mark.parametrize(("nodes", "containers"), [(20, 3), pytest.param(50, 20, marks=pytest.mark.extended)])
def test_many_nodes_answer_at_once_without_conflicts_or_a_larger_list(
    control_plane, asker, admin, nodes, containers
):
    def answer(number):
        write(admin, f"node-{number}", notification.running())
        write(admin, f"node-{number}", answer_with(*["succeeded"] * containers))

    asker.ask()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(answer, range(nodes)))
    answers = asker.answers()
    assert [each["state"] for each in answers] == ["Succeeded"] * nodes
    assert {len(each["results"]) + each.get("omitted", 0) for each in answers} == {containers}
    assert len(json.dumps(answers)) < 80 << 10
    listed = admin.call("GET", EVERYWHERE, None, kube.JSON, poller._ONLY_METADATA)
    assert len(listed["items"]) == 1 and len(json.dumps(listed)) < 1500


def test_a_long_answer_keeps_its_failures_and_a_large_status_gets_less(asker, admin):
    asker.ask()
    long = answer_with(*["succeeded"] * 999, "timed-out")
    written = write(admin, NODE, long)
    (kept,) = written["status"]["nodes"]
    assert (kept["state"], kept["message"]) == ("Failed", "1 timed-out, 999 succeeded")
    assert kept["results"][0]["outcome"] == "timed-out" and len(kept["results"]) + kept["omitted"] == 1000
    assert len(json.dumps(kept)) < 34 << 10
    for others, left in (3, 1), (9, 0):
        large = NotificationObject.of(written)._replace(answers=[kept] * others)
        expected = {"name": OTHER, "results": long["results"][:left], "omitted": 1000 - left}
        assert large.patch(OTHER, long)[-1]["value"] == long | expected


@pytest.mark.extended
def test_the_policy_admits_the_last_node_of_a_full_status(control_plane, asker, admin):
    asker.ask()
    answers = [
        {"name": f"node-{number}", **answer_with("failed", "failed", "failed")} for number in range(999)
    ]
    admin.call("PATCH", f"{ONE}/status", {"status": {"nodes": answers}}, kube.MERGE)
    write(kube.Api(control_plane.kubeconfig("kubelet")), NODE, answer_with("succeeded"))
    assert (asker.answers()[-1]["name"], asker.answers()[-1]["omitted"]) == (NODE, 1)


def test_namespaces_take_turns():
    made = [
        {"namespace": name[0], "name": name, "creationTimestamp": name[1]}
        for name in ("a3", "a1", "a2", "b4")
    ]
    assert [each["name"] for each in poller.in_turns(made)] == ["a1", "b4", "a2", "a3"]


def test_the_agent_starts_and_stops_the_timer(tmp_path, monkeypatch):
    sent = []
    monkeypatch.setattr(timers.systemd, "send", lambda call: sent.append(call.method))
    view = SimpleNamespace(paths=SimpleNamespace(run_dir=str(tmp_path), host_root="/"))

    def new_agent_with(cluster):
        view.config, timer = SimpleNamespace(cluster=cluster), timers.of_poll(view)
        sent.clear()
        if timer.needed():
            timer.follow()
        assert not timer.needed()
        return list(sent)

    off, on = Cluster("/kubeconfig"), Cluster("/kubeconfig", notifications=True)
    assert new_agent_with(off) == new_agent_with(Cluster(notifications=True)) == []
    assert new_agent_with(on) == ["StartUnit"]
    assert new_agent_with(off) == ["StopUnit"]
    assert new_agent_with(off) == []
