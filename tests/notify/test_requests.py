"""`bayplan notify` and `bayplan notifications`."""

import errno
import os
import signal
import subprocess

import anyio
import pytest
from grpclib import GRPCError, Status

from agent import system_calls
from agent.api import client
from agent.cli import notify
from agent.gen.rpc.bayplan.v1 import NotificationsStub, NotifyRequest, NotifyScope
from agent.gen.rpc.runtime.v1 import Outcome
from agent.notify import records
from tests.fakes.cluster import Cluster
from tests.fakes.kernel import cgroup_of
from tests.fakes.machines import put
from tests.fakes.runtime import FakeRuntime
from tests.notify.helpers import BAYPLAN, KEY, Cri, eventually

NOTES = {KEY: "flush: {command: [sync, -f], timeout: 7}\nreload: {signal: HUP}"}
FLUSH = "notify", "flush", "--all", "--id", "one", "--json"
RELOAD = "notify", "reload", "--all", "--json"


def begin(host):
    """Makes the request of FLUSH, and hangs up while it runs."""
    request = NotifyRequest("one", "flush", NotifyScope(all=True), wait_seconds=1)
    reply = client.call(str(host.config), lambda stub: NotificationsStub(stub.channel).notify(request))
    assert not reply.finished


def test_only_the_running_containers_that_match_and_declare_it_are_notified(cluster, cri, bayplan):
    for name, namespace, app in ("a", "default", "db"), ("b", "other", "db"), ("c", "default", "web"):
        pod = cluster.run_pod(name, "burstable", NOTES, namespace)
        pod.labels["app"] = app
        cluster.run(pod)
    cluster.run(pod, name="side")
    cluster.create(cluster.describe(pod, "unstarted"))
    cluster.run("mute", qos="burstable")

    def reached(*options):
        cri.ran.clear()
        result = bayplan("notify", "flush", "--json", *options)
        assert {each.container_id for each in cri.ran} == {
            it["container_id"] for it in result.json["results"]
        }
        assert (result.status, result.err) == (0, f"request {result.json['id']}\n")
        return sorted(result.outcomes)

    assert reached("-l", "app=db") == ["a/main", "b/main"]
    assert reached("-l", "app in (db)", "-n", "other") == reached("-p", "other/b") == ["b/main"]
    assert reached("-p", "uid_c") == ["c/main", "c/side"]
    assert reached("--all", "-c", "side") == ["c/side"]
    assert [(each.words, each.timeout) for each in cri.ran] == [(["sync", "-f"], 7)]
    table = bayplan("notify", "flush", "-n", "default").out
    assert "default/a/main stdout: done" in table
    assert "1 matching pod had no running container that declares flush" in table


def test_no_match_and_wrong_requests_are_told_apart(cluster, cri, bayplan):
    cluster.run("db", annotations=NOTES)
    for arguments, status, words in (
        (("flush", "-p", "web"), 3, "nothing matched: no such pod"),
        (("flush", "-p", "web", "--ignore-not-found"), 0, "nothing matched"),
        (("flash", "--all"), 3, "nothing matched: 1 pod with no running container that declares flash"),
        (("flush", "-l", " "), 2, "or give --all"),
        (("flush", "-p", "default/"), 2, "NAMESPACE/NAME"),
        (("flush", "-l", "a=b=c"), 1, "the selector cannot have 'a=b=c'"),
        (("flush", "--all", "--id", ""), 1, "is no id"),
    ):
        result = bayplan("notify", *arguments)
        assert (result.status, words in result.out + result.err) == (status, True), result
    assert cri.ran == []


def test_each_way_to_fail_has_its_outcome_and_output_is_bounded_and_printable(cluster, cri, bayplan):
    answers = {
        "fine": Outcome(b"x" * 100_000 + b"\x1b[2J\xff[red]end"),
        "exits": Outcome(b"", b"no", 4),
        "crio": Outcome(b"", b"command timed out", -1),
        "containerd": GRPCError(Status.DEADLINE_EXCEEDED, "timeout 7s exceeded"),
        "absent": GRPCError(Status.UNKNOWN, "executable file not found" + "!" * 2000),
        "lost": GRPCError(Status.UNAVAILABLE),
    }
    by_id = {cluster.run(name, annotations=NOTES).id: answer for name, answer in answers.items()}
    cluster.plant("unchecked", 0, annotations={KEY: "flush: {comand: [x]}"})

    def answer(command):
        if isinstance(found := by_id[command.container_id], Exception):
            raise found
        return found

    cri.answer = answer
    result = bayplan(*FLUSH)
    seen = {each["pod"]: each for each in result.json["results"]}
    assert result.status == 3
    assert {name: (each["outcome"], each["exit_code"]) for name, each in seen.items()} == {
        "fine": ("succeeded", 0),
        "exits": ("failed", 4),
        "crio": ("timed-out", -1),
        "containerd": ("timed-out", -1),
        "absent": ("failed", -1),
        "lost": ("unknown", -1),
        "unchecked": ("failed", -1),
    }
    assert (len(seen["fine"]["stdout"]), seen["fine"]["truncated"]) == (2048, True)
    assert len(seen["absent"]["message"]) == 500
    assert "x\\x1b[2J\ufffd[red]end\n" in bayplan("notifications", "one").out
    assert bayplan("notifications", "--json").json["notifications"] == [result.json]


def test_an_id_runs_once_however_it_is_repeated(host, cluster, cri, bayplan, monkeypatch):
    cluster.run("db", annotations=NOTES)
    cri.gate.clear()
    begin(host)
    eventually(lambda: cri.ran, "the command to start")
    cluster.run("late", 2, annotations=NOTES)  # an event is served meanwhile
    assert "pending" in bayplan("notifications").out
    assert "give a new id" in bayplan("notify", "flush", "-p", "db", "--id", "one").err

    call = client.call
    with monkeypatch.context() as patch:  # the command ends only after the client's first wait has
        patch.setattr(notify, "_WAIT_SECONDS", 1)
        patch.setattr(client, "call", lambda *arguments: (call(*arguments), cri.gate.set())[0])
        joined = bayplan(*FLUSH)
    cluster.runtime.restart_agent()
    for result in joined, bayplan(*FLUSH):
        assert (result.status, result.json["repeated"], result.outcomes) == (
            0,
            True,
            {"db/main": "succeeded"},
        )
    assert "give a new id" in bayplan("notify", "reload", "--all", "--id", "one").err
    assert len(cri.ran) == 1


def test_a_request_that_a_kill_cuts_short_is_unknown_and_never_run_again(host, bayplan):
    with FakeRuntime(host.nri, timeout=120) as runtime:
        relay = subprocess.Popen([*BAYPLAN, "serve", "--config", host.config])
        cri = Cri(host.folder / "cri.sock", cluster := Cluster(runtime))
        try:
            cluster.synchronize()
            cluster.run("db", annotations=NOTES)
            agent = int(subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(relay.pid)]))
            cri.answer = lambda command: os.kill(agent, signal.SIGKILL) or Outcome()
            result = bayplan(*FLUSH)  # which asks again by itself
        finally:
            relay.terminate()
            relay.wait(120)
            cri.close()
    assert (result.status, result.outcomes, len(cri.ran)) == (3, {"db/main": "unknown"}, 1)


def test_nothing_runs_unless_it_is_on_record_and_an_id_is_not_spent_on_an_outage(host, cluster, cri, bayplan):
    cluster.run("db", annotations=NOTES)
    cri.away = True
    assert "the runtime refuses a list of pods" in bayplan(*FLUSH).err
    cri.away = False
    (host.state / records.FILE).write_text("damaged" * 1000)
    result = bayplan(*FLUSH)
    assert (result.status, "remove it if it is damaged" in result.err, cri.ran) == (1, True, [])
    (host.state / records.FILE).unlink()
    assert (bayplan(*FLUSH).status, len(cri.ran)) == (0, 1)


def test_the_record_is_bounded_and_ids_outlast_results(cluster, cri, bayplan, monkeypatch):
    monkeypatch.setattr(records, "MOST_IDS", 3)
    monkeypatch.setattr(records, "MOST_RESULTS", 3)
    cluster.run("a", annotations=NOTES)
    cluster.run("b", annotations=NOTES)
    for name in "zero", "one", "two", "three":
        bayplan("notify", "flush", "--all", "--id", name)
    kept = bayplan("notifications", "--json").json["notifications"]
    assert [(each["id"], len(each["results"])) for each in kept] == [("one", 0), ("two", 0), ("three", 2)]
    again = bayplan(*FLUSH, "--ignore-not-found")
    assert (again.status, again.json["expired"], len(cri.ran)) == (3, True, 8)
    assert "is not on record" in bayplan("notifications", "zero").err


def test_the_agent_does_not_exit_while_a_notifier_runs(host, cluster, cri, monkeypatch):
    agent, sleep = cluster.runtime, anyio.sleep
    # The agent would take five seconds to notice a new idle time.
    monkeypatch.setattr(anyio, "sleep", lambda seconds: sleep(0.01 if seconds == 5 else seconds))
    agent.restart_agent()
    cluster.run("db", annotations=NOTES)
    cri.gate.clear()
    begin(host)
    host.configure("[agent]\nidle_seconds = 0.01")
    cluster.run_pod("reads-the-configuration")
    agent.pass_time(0.3)
    assert not agent.serving.done()
    cri.gate.set()
    agent.serving.result(120)


@pytest.mark.parametrize("cluster", [1, 2], indirect=True)
def test_a_signal_reaches_the_main_process_only_while_that_is_the_containers(cluster, cri, bayplan, listen):
    main, sibling = listen(), listen()
    db = cluster.run("db", annotations=NOTES)
    folder, members = (
        cluster.kernel.folder(cgroup_of(db)),
        ("tasks", "cgroup.threads")[cluster.kernel.version - 1],
    )
    cri.pids[db.id] = main.pid

    def message():
        return bayplan(*RELOAD).json["results"][0]["message"]

    put(folder / "container", members, f"{sibling.pid}\n{main.pid}")  # where crun has them
    assert (message(), main.received()) == ("sent SIGHUP", [signal.SIGHUP])

    put(folder / "container", members, sibling.pid)  # as if another process had come by the pid
    put(folder.parent / "neighbour.scope", members, main.pid)
    assert "not in the container's cgroup" in message()
    cri.cgroups[db.id] = "/"
    assert "does not name its process and cgroup" in message()
    del cri.cgroups[db.id]

    put(folder, members, main.pid)
    cluster.pods[db.pod_id].runtime_handler = "runsc"
    assert "is virtual" in message()
    cluster.pods[db.pod_id].runtime_handler = ""
    assert (main.received(), sibling.received()) == ([], [])
    main.end()
    assert message() == "its main process has ended"


def test_a_pid_that_changes_hands_during_the_check_is_not_hit(cluster, cri, bayplan, listen, monkeypatch):
    """The pidfd is for the process that had the pid first, which ends. Its successor is in the cgroup."""
    first, successor, pidfd_open = listen(), listen(), system_calls.pidfd_open
    db = cluster.run("db", annotations=NOTES)
    cri.pids[db.id] = successor.pid
    put(cluster.kernel.folder(cgroup_of(db)), "cgroup.threads", successor.pid)
    monkeypatch.setattr(system_calls, "pidfd_open", lambda pid: (pidfd_open(first.pid), first.end())[0])
    assert (bayplan(*RELOAD).outcomes, successor.received()) == ({"db/main": "failed"}, [])

    def unknown_call(pid):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(system_calls, "pidfd_open", unknown_call)
    assert ("Linux 5.3" in bayplan(*RELOAD).out, successor.received()) == (True, [])
