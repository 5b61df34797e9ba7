"""Notifiers that follow a container's CPUs."""

import signal

import pytest
from grpclib import GRPCError, Status

from agent.environment import Mode
from agent.gen.rpc.runtime.v1 import Outcome
from agent.hooks import protocol
from agent.notify import subscriptions
from agent.topology import cpulist
from testnode.wait import until
from tests.fakes import machines
from tests.fakes.cluster import resources
from tests.fakes.kernel import cgroup_of
from tests.notify.helpers import KEY, eventually

NOTES = {KEY: "moved: {command: [follow], on: cpus}\nother: {command: [never]}"}


@pytest.fixture
def notified(cluster, cri):
    """What the container's file said each time that its notifier ran."""
    said = []

    def answer(command):
        assert command.words == ["follow"]
        file = cluster.file(cluster.containers[command.container_id])
        said.append(file["exclusive_cpus"] or file["shared_cpus"])
        return Outcome()

    cri.answer = answer
    return said


def test_a_member_is_notified_when_its_pool_grows(host, cluster, notified):
    host.configure("[cpu_pools.batch]")
    join = {"cpu-pool.bayplan": "batch"}
    cluster.run("first", 1, "burstable", NOTES | join)
    cluster.run("second", 3, "burstable", join)
    cluster.runtime.finish()
    assert notified == ["8-11"]


def test_a_signal_follows_a_resize_and_is_recorded(cluster, cri, listen, bayplan):
    main = listen()
    db = cluster.run("db", 2, annotations={KEY: "resized: {signal: WINCH, on: cpus}"})
    cri.pids[db.id] = main.pid
    machines.put(cluster.kernel.folder(cgroup_of(db)), "cgroup.threads", main.pid)
    cluster.update(db, memory=1 << 30)
    cluster.run("other", 2)
    cluster.runtime.restart_agent()
    cluster.runtime.finish()
    assert main.received() == []
    cluster.update(db, cpu=4)
    cluster.runtime.finish()
    assert main.received() == [signal.SIGWINCH]
    (record,) = bayplan("notifications", "--json").json["notifications"]
    assert (record["cause"], record["notifier"]) == ("cpus", "resized")
    assert record["results"][0]["outcome"] == "succeeded"


def test_it_waits_for_the_file_and_for_the_kernel(cluster, notified):
    db, agent = cluster.run("db", 2, annotations=NOTES), cluster.runtime
    agent.send(protocol.UPDATE, cluster.pods[db.pod_id], db, resources(4))
    agent.finish()  # the runtime has not confirmed it
    cluster.frozen = True
    cluster.update(db, cpu=4)
    agent.pass_time(0.3)
    assert (notified, cluster.file(db)["exclusive_cpus"]) == ([], "2-5")
    cluster.frozen = False
    cluster.write_effective_cpus()
    agent.finish()
    assert notified == ["2-5"]


def test_it_waits_while_the_file_cannot_be_written(host, cluster, notified):
    db = cluster.run("db", 2, annotations=NOTES)
    (obstacle := host.run / "containers/uid_db_main/placement.json.new").mkdir()
    cluster.update(db, cpu=4)
    cluster.runtime.pass_time(0.3)
    obstacle.rmdir()
    cluster.runtime.finish()
    assert notified == ["2-5"]


def test_a_shared_container_gets_a_file_and_changes_during_a_run_are_notified_once(cluster, cri, notified):
    web = cluster.create(cluster.describe(cluster.run_pod("web", "burstable", NOTES)))
    cluster.run("before-the-start", 2)
    cluster.start(web)
    cluster.runtime.finish()
    cri.gate.clear()
    cluster.run("a", 2)
    eventually(lambda: notified, "the notifier to start")
    cluster.run("b", 2)
    cluster.run("c", 2)
    cri.gate.set()
    cluster.runtime.finish()
    assert notified == ["6-15", "10-15"]


def test_slow_commands_hold_up_no_other_namespace(cluster, cri, notified, monkeypatch):
    monkeypatch.setattr("agent.notify.runner.MOST_AT_ONCE", 1)
    slow, db = (cluster.run(name, 2, annotations=NOTES, namespace=name) for name in ("slow", "db"))
    cri.gate.clear()
    try:
        cluster.update(slow, cpu=3)
        eventually(lambda: notified, "the first notifier to start")
        cluster.update(db, cpu=3)
        until(lambda: len(notified) == 2, "the second notifier to start", 20, 0.02)
    finally:
        cri.gate.set()
    cluster.runtime.finish()


def test_a_repair_is_notified(host, cluster, notified):
    db = cluster.run("db", 2, annotations=NOTES)
    machines.set_online(host.root, "0-2,4-15")
    cluster.synchronize()
    cluster.runtime.finish()
    assert notified == [db.linux.resources.cpu.cpus]
    assert 3 not in cpulist.members(cpulist.parse(notified[0]))


@pytest.mark.parametrize("moment", ["before", "during", "damaged", "there and back"])
def test_a_change_outlives_the_agent(host, cluster, cri, notified, moment):
    db = cluster.run("db", 2, annotations=NOTES)
    cri.away = moment != "during"
    cri.gate.clear()
    cluster.update(db, cpu=4)
    eventually(lambda: cri.failed_calls or notified, "an attempt")
    if moment == "there and back":
        cluster.update(db, cpu=2)
    cluster.runtime.close()
    if moment == "damaged":
        (host.run / subscriptions.FILE).write_text("{")
    notified.clear()
    cri.away = False
    cri.gate.set()
    for _ in range(2):
        cluster.runtime.restart_agent()
        cluster.runtime.finish()
    assert notified == [db.linux.resources.cpu.cpus]


def test_an_outage_is_outlasted_but_a_failed_command_is_not_repeated(cluster, cri, monkeypatch):
    monkeypatch.setattr(subscriptions, "PAUSES", (0.01, 0.01))
    db = cluster.run("db", 2, annotations=NOTES)
    cri.away, cri.answer = True, lambda command: Outcome(exit_code=1)
    cluster.update(db, cpu=4)
    cluster.runtime.finish()
    cri.away = False
    for name in "a", "b":
        cluster.run_pod(name)
        cluster.runtime.finish()
    assert len(cri.ran) == 1


def test_a_command_whose_outcome_is_never_known_is_tried_three_times(cluster, cri, bayplan):
    def flood(command):
        raise GRPCError(Status.RESOURCE_EXHAUSTED, "the message is too large")

    cri.answer = flood
    cluster.update(cluster.run("db", 2, annotations=NOTES), cpu=4)
    cluster.runtime.finish()
    assert bayplan("notifications").out.count(" unknown ") == 3


def test_nothing_fires_in_observe_mode(cluster, cri, monkeypatch):
    db = cluster.run("db", 2, annotations=NOTES)
    cluster.frozen = True
    cluster.update(db, cpu=4)
    monkeypatch.setattr(cluster.runtime.environment, "mode", Mode.OBSERVE)
    cluster.frozen = False
    cluster.write_effective_cpus()
    cluster.runtime.finish()
    assert cri.ran == []


def test_a_subscriber_that_is_gone_leaves_nothing_behind(host, cluster, cri):
    web = cluster.run("web", qos="burstable", annotations=NOTES)
    cluster.frozen = True
    cluster.run("db", 2)
    cluster.delete(web)
    cluster.runtime.finish()
    assert (cri.ran, (host.run / subscriptions.FILE).read_text()) == ([], "{}")
    assert [each.name for each in (host.run / "containers").iterdir()] == ["uid_db_main"]
