"""`bayplan poll` between a real API server and the agent's service, with a fake runtime."""

import json
import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from agent import files
from agent.cli import poll as command
from agent.cluster import answers, kube, poller
from agent.errors import SetupError
from agent.gen.rpc.runtime.v1 import Outcome
from agent.hooks import bypass, protocol
from agent.notify import records
from tests.cluster.control_plane import NODE, OTHER
from tests.cluster.notifying import EVERYWHERE, Asker
from tests.fakes.kernel import cgroup_of
from tests.fakes.machines import put
from tests.notify.conftest import bayplan, cluster, cri, host, listen  # noqa: F401
from tests.notify.helpers import KEY, eventually

# ruff: noqa: F811 (the fixtures)

NOTES = {KEY: "flush: {command: [sync]}\nreload: {signal: HUP}"}
ON = "notifications = true\n"


@pytest.fixture
def asker(control_plane, configure, monkeypatch):
    monkeypatch.setattr(poller, "FOLLOW_SECONDS", 120)
    configure(ON)
    return Asker(control_plane)


@pytest.fixture
def poll(host, asker):
    return lambda: command.run(Namespace(config=str(host.config)))


@pytest.fixture
def start(asker, cluster, cri):
    def start(name, namespace="default", notes=NOTES, **labels):
        """A pod that the runtime and the API server know by one uid."""
        pod = cluster.run_pod(name, "burstable", notes, namespace)
        pod.uid = asker.add_pod(name, namespace, **labels)["metadata"]["uid"]
        return cluster.run(pod)

    return start


@pytest.fixture
def failures(bayplan):
    def failures():
        listed = bayplan("status", "--json").json["problem_list"]
        return [each["message"] for each in listed if each["reason"] == "poll_failed"]

    return failures


def lose_everything(host, cluster):
    cluster.runtime.close()
    (host.state / records.FILE).unlink(missing_ok=True)
    shutil.rmtree(host.run / "poll")
    cluster.runtime.restart_agent()


def pass_the_deadline(monkeypatch):
    monkeypatch.setattr(answers, "time", SimpleNamespace(time=lambda: time.time() + 122))


@pytest.mark.parametrize("identity", ["own", "kubelet"])
def test_an_object_runs_once_in_the_matching_pods_of_its_namespace(
    host, cluster, cri, asker, configure, start, poll, bayplan, requests, identity
):
    configure(ON, identity)
    wanted = start("db", app="db")
    start("mute", notes={}, app="db")
    start("canary", app="db", canary="yes")
    start("web", app="web")
    start("foreign", "kube-public", app="db")
    no_canary = [{"key": "canary", "operator": "DoesNotExist"}]
    made = asker.ask(selector={"matchLabels": {"app": "db"}, "matchExpressions": no_canary})
    cri.answer = lambda command: Outcome(b"secret", b"secret")
    poll()
    answer = asker.answer()
    assert [each.split()[0] for each in requests].count("PATCH") == 2
    assert (answer["state"], answer["finished"]) == ("Succeeded", True)
    assert asker.outcomes() == {"db/main": "succeeded", "mute/": "skipped"}
    assert "secret" not in json.dumps(answer)
    (record,) = bayplan("notifications", f"object-{made['metadata']['uid']}", "--json").json["notifications"]
    assert (record["cause"], record["results"][0]["stdout"]) == ("object", "secret")

    poll()
    lose_everything(host, cluster)
    poll()
    assert ([each.container_id for each in cri.ran], asker.answer()) == ([wanted.id], answer)


@pytest.mark.extended
def test_a_signal_reaches_the_one_container_that_is_named(cluster, cri, asker, start, poll, listen):
    start("other")
    main = start("db")
    cluster.run(cluster.pods[main.pod_id], name="side")
    process = listen()
    cri.pids[main.id] = process.pid
    put(cluster.kernel.folder(cgroup_of(main)), "cgroup.threads", str(process.pid))
    asker.ask(notifier="reload", pod="db", container="main")
    poll()
    assert (asker.outcomes(), process.received()) == ({"db/main": "succeeded"}, [1])


@pytest.mark.extended
def test_a_failed_command_fails_the_answer_and_a_new_object_of_that_name_runs_again(cri, asker, start, poll):
    start("db")
    cri.answer = lambda command: Outcome(exit_code=7)
    for runs in 1, 2:
        asker.ask()
        poll()
        assert (asker.answer()["state"], len(cri.ran)) == ("Failed", runs)
        assert asker.answer()["results"][0]["message"] == "exit status 7"
        asker.delete()


def test_results_do_not_go_to_an_object_that_has_replaced_theirs(cri, asker, start, poll, monkeypatch):
    start("db")
    asker.ask()
    call, replaced = kube.Api.call, []

    def replacing(self, method, *arguments):
        if method == "PATCH" and not replaced:
            asker.delete()
            replaced.append(asker.ask(notifier="other"))
        return call(self, method, *arguments)

    monkeypatch.setattr(kube.Api, "call", replacing)
    poll()
    assert (len(replaced), asker.answers(), cri.ran) == (1, [], [])


@pytest.mark.extended
@pytest.mark.parametrize("fault", ["lost reply", "slow write"])
def test_trouble_with_the_first_write_gives_no_wrong_answer(cri, asker, start, poll, monkeypatch, fault):
    start("db")
    asker.ask()
    call = kube.Api.call

    def troubled(self, method, *arguments):
        reply = call(self, method, *arguments)
        if method == "PATCH" and fault == "lost reply":
            raise SetupError("no answer")
        if method == "PATCH":
            pass_the_deadline(monkeypatch)
        return reply

    monkeypatch.setattr(kube.Api, "call", troubled)
    poll()
    assert (asker.answer()["state"], len(cri.ran)) == (
        ("Succeeded", 1) if fault == "lost reply" else ("Failed", 0)
    )


@pytest.mark.parametrize("ahead", [7200, pytest.param(-7200, marks=pytest.mark.extended)])
def test_later_pods_and_containers_are_not_notified_whatever_the_nodes_clock_says(
    cri, asker, start, poll, monkeypatch, ahead
):
    for module in answers, kube:
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: time.time() + ahead))
    old, restarted = start("old"), start("restarted")
    cri.created[old.id] = time.time() + ahead
    asker.ask()
    cri.created[restarted.id] = time.time() + ahead + 60
    time.sleep(1)  # timestamps have whole seconds
    start("later")
    poll()
    assert asker.outcomes() == {"restarted/main": "failed", "old/main": "succeeded"}
    assert [each.container_id for each in cri.ran] == [old.id]


def test_nothing_runs_after_the_deadline(cri, asker, start, poll, monkeypatch):
    start("db")
    asker.ask()
    pass_the_deadline(monkeypatch)
    poll()
    assert (asker.answer()["state"], cri.ran) == ("Failed", [])
    assert asker.answer()["message"].startswith("nothing has run, and the deadline has passed")


@pytest.mark.parametrize("record_is_lost", [False, True])
def test_a_crash_between_running_and_answering_repeats_nothing(
    host, cluster, cri, asker, start, poll, monkeypatch, record_is_lost
):
    start("db")
    asker.ask()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(answers.notification, "from_record", lambda *_: 1 / 0)
        poll()
    cluster.runtime.finish()
    assert asker.answer()["state"] == "Running"
    if record_is_lost:
        lose_everything(host, cluster)
    pass_the_deadline(monkeypatch)
    poll()
    assert (asker.answer()["state"], len(cri.ran)) == ("Failed" if record_is_lost else "Succeeded", 1)
    assert ("may or may not have run" in asker.answer()["message"]) == record_is_lost


@pytest.mark.extended
def test_a_slow_command_holds_up_no_other_object_and_a_later_poll_reports_it(
    cluster, cri, asker, start, poll, monkeypatch
):
    monkeypatch.setattr(poller, "FOLLOW_SECONDS", 0)
    start("db")
    cri.gate.clear()
    asker.ask("a-slow")
    asker.ask("b-quick", notifier="undeclared")
    eventually(lambda: poll() or asker.answer("b-quick")["finished"], "the quick answer")
    assert [asker.answer(name)["state"] for name in ("a-slow", "b-quick")] == ["Running", "Skipped"]
    cri.gate.set()
    cluster.runtime.finish()
    poll()
    assert (asker.outcomes("a-slow"), len(cri.ran)) == ({"db/main": "succeeded"}, 1)


@pytest.mark.extended
def test_polls_at_the_same_time_give_one_true_answer(cri, asker, start, poll):
    start("db")
    asker.ask()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: poll(), range(3)))
    assert (asker.answer()["state"], len(cri.ran)) == ("Succeeded", 1)


@pytest.mark.parametrize("obstacle", ["bypass", "observe"])
def test_a_node_that_may_not_act_says_so_until_the_deadline(
    host, asker, configure, poll, monkeypatch, obstacle
):
    """There is no agent here, so a call to it would fail the poll."""
    if obstacle == "bypass":
        put(host.run, bypass.ON, "")
    else:
        configure(ON + '[agent]\nmode = "observe"')
    asker.add_pod("db")
    asker.ask()
    poll()
    assert asker.answer()["state"] == "Waiting"
    pass_the_deadline(monkeypatch)
    poll()
    assert asker.answer()["state"] == "Failed" and obstacle in asker.answer()["message"]


@pytest.mark.extended
def test_an_object_waits_for_the_agent_and_for_the_runtime(host, cluster, cri, asker, start, poll, failures):
    start("db")
    asker.ask()
    cluster.runtime.close()
    (host.run / protocol.CONTROL_SOCKET).unlink(missing_ok=True)
    for why in "the agent does not answer", "the runtime refuses":
        with pytest.raises(SetupError, match=why):
            poll()
        assert asker.answer()["state"] == "Waiting" and why in asker.answer()["message"]
        cluster.runtime.restart_agent()
        assert why in failures()[0]
        cri.away = not cri.away
    poll()
    assert (asker.answer()["state"], len(cri.ran), failures()) == ("Succeeded", 1, [])


def test_a_node_with_nothing_to_do_makes_one_request_and_needs_no_agent(host, asker, poll, requests):
    asker.add_pod("elsewhere", node=OTHER, app="db")
    asker.add_pod("web", app="web")
    asker.ask(selector={"matchLabels": {"app": "db"}})
    poll()
    assert (len(requests), asker.answers()) == (3, [])
    requests.clear()
    poll()
    assert requests == [f"GET {EVERYWHERE}"]
    arguments = [sys.executable, "-X", "importtime", "-m", "agent", "poll", "--config", host.config]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert "agent.cluster.poller" in imports and "grpclib" not in imports


def test_a_node_with_the_key_off_makes_no_request(asker, configure, poll, requests, capsys):
    configure()
    poll()
    assert requests == [] and "does not poll" in capsys.readouterr().out


def test_a_poll_that_fails_or_does_not_happen_is_a_problem(
    host, cluster, configure, poll, failures, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(SetupError):
        patch.setattr(poller, "GROUP", poller.GROUP.replace("v1alpha1", "v0"))
        poll()
    assert "apply deploy/notification-crd.yaml" in failures()[0]
    configure(ON, "nobody")
    with pytest.raises(SetupError):
        poll()
    assert "gave 403" in failures()[0]
    configure(ON)
    poll()
    assert failures() == []
    os.utime(host.run / files.POLL_OUTCOME, (0, time.time() - 601))
    assert "no poll has ended for 10 minutes" in failures()[0]
    host.configure(f'[cluster]\nnode_name = "{NODE}"\n{ON}')
    assert "it has no kubeconfig" in failures()[0]
    host.configure("")
    assert failures() == []
