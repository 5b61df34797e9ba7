"""What comes into the list of problems, since when, and when it goes."""

import re
import shutil
import time

import anyio
import pytest

from agent.api import report
from agent.cluster import health
from agent.daemon.recorder import Recorder
from agent.engine import kernel_cpusets, problem_file
from agent.gen.rpc.bayplan.cluster import v1
from agent.gen.rpc.bayplan.cluster.v1 import Inventory
from agent.hooks import bypass, protocol
from agent.policy import skipped
from agent.problem import Problem, Reason
from agent.state import history
from tests.fakes.clock import run_skipping
from tests.fakes.kernel import cgroup_of
from tests.fakes.machines import put
from tests.fakes.runtime import Refused
from tests.problems.helpers import in_metrics, listed, written_metrics

LOOP = [(Reason.REFUSAL_LOOP, "default/large/main")]


@pytest.fixture
def later(monkeypatch):
    """Moves the clock forward."""

    def move(seconds):
        for name in "time", "monotonic":
            before = getattr(time, name)
            monkeypatch.setattr(time, name, lambda before=before: before() + seconds)

    return move


def test_a_refusal_loop_is_listed_since_its_first_refusal_until_the_container_starts(cluster, agent, later):
    pod, began = cluster.run_pod("large"), time.time()
    for _ in range(8):
        why = cluster.refusal(pod, 99)
        later(100)
    assert listed(cluster) == LOOP
    agent.restart_agent()
    (entry,) = report.status(agent.engine.view).problem_list
    assert (entry.reason, entry.namespace, entry.pod, entry.container) == (
        "refusal_loop",
        "default",
        "large",
        "main",
    )
    assert f"{entry.message}; {entry.remedy}" == f"its creation is being refused: {why}"
    assert began - 1 <= entry.since < began + 100
    cluster.run(pod, 2)
    assert listed(cluster) == []


@pytest.mark.parametrize("end", ["stopped", "removed", "unlisted", "given up"])
def test_a_refusal_loop_goes_with_its_pod_or_its_retries(cluster, agent, later, end):
    pod = cluster.run_pod("large")
    cluster.refusal(pod, 99)
    assert listed(cluster) == LOOP
    agent.restart_agent()
    if end == "unlisted":
        del cluster.pods[pod.id]
        cluster.synchronize()
    elif end == "given up":
        later(400)
    else:
        agent.send(protocol.STOP_POD if end == "stopped" else protocol.REMOVE_POD, pod)
    assert listed(cluster) == []
    assert report.accounts(agent.engine.view, "", "large")[0].refusal


def test_a_refusal_loop_goes_with_its_pods_cgroup_but_not_with_an_older_sandbox(tunable):
    cluster = tunable()
    old, pod = cluster.run_pod("large"), cluster.run_pod("large")
    cluster.refusal(pod, 99)
    cluster.runtime.send(protocol.REMOVE_POD, old)
    assert listed(cluster) == LOOP
    (retrying,) = cluster.runtime.engine.view._steps.problem_file.content.retrying.values()
    shutil.rmtree(cluster.kernel.folder(retrying.pod_cgroup))
    assert listed(cluster) == []


def test_a_refused_resize_is_listed_while_the_container_runs(cluster):
    container = cluster.run("large", 2)
    with pytest.raises(Refused):
        cluster.update(container, cpu=99)
    assert "its resize is being refused" in cluster.runtime.problems()[0]
    cluster.stop(container)
    assert listed(cluster) == []


def test_an_observing_agent_lists_what_would_be_for_as_long_as_the_pod_runs(host, cluster, agent, later):
    host.configure('[agent]\nmode = "observe"')
    agent.restart_agent()
    cluster.synchronize()
    container = cluster.run("large", 99)
    later(4000)
    (own,) = [problem for problem in agent.engine.view.problems() if problem.container]
    assert own.sentence.startswith("default/large/main: in apply mode, its creation would be refused: ")
    cluster.delete(container)
    assert listed(cluster) == []


def test_since_outlives_the_agent_and_new_words_but_not_the_problem(host, cluster, agent, later):
    def since(text):
        later(100)
        host.configure(text)
        agent.restart_agent()
        return [problem.since for problem in agent.engine.view.problems()]

    agent.environment.source.remember()
    (first,) = since("[broken")
    assert since("[broken") == since("unknown = 1") == [first]
    assert since("") == []
    assert since("[broken")[0] >= first + 399


@pytest.mark.parametrize("text", ["", "[]", '{"listed": 1}', '{"new": 1}', "[" * 10_000], ids=range(5))
def test_a_damaged_file_costs_only_the_times(host, cluster, agent, text):
    (host.run / problem_file.FILE).write_text(text)
    agent.restart_agent()
    cluster.refusal("large", 99)
    assert listed(cluster) == LOOP


def test_the_relay_is_missed_only_where_nri_is_a_door(host, cluster):
    put(host.root, "etc/bayplan/doors", "wrapper\n")
    assert listed(cluster) == []
    put(host.root, "etc/bayplan/doors", "nri\nwrapper\n")
    assert listed(cluster) == [(Reason.RELAY_STOPPED, "")]


def test_the_metrics_follow_causes_that_bring_no_event(host, tunable):
    cluster = tunable()
    folder = cluster.kernel.folder(cgroup_of(cluster.run("db", 2)))
    recorder = Recorder(cluster.runtime.engine)

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(recorder.run)
            await anyio.sleep(10)
            assert in_metrics(host) == set()
            put(host.run, bypass.ON, "")
            await anyio.sleep(7)
            assert in_metrics(host) == {"bypass_on"}
            (host.run / bypass.ON).unlink()
            put(folder, "cpuset.cpus", "2-4")
            await anyio.sleep(95)
            assert in_metrics(host) == {"cpuset_drifted"}
            cluster.runtime.engine.operations.reconcile()
            await anyio.sleep(7)
            assert in_metrics(host) == set()
            tasks.cancel_scope.cancel()

    run_skipping(main)


def test_the_list_reads_only_the_cpusets_that_were_found_drifted(tunable, monkeypatch):
    cluster, read, difference = tunable(), [], kernel_cpusets.difference
    for number in range(5):
        cluster.run(f"web{number}", 0.1, "burstable")
    put(cluster.kernel.folder(cgroup_of(cluster.run("db", 2))), "cpuset.cpus", "2-4")
    (found,) = report.status(cluster.runtime.engine.view).problem_list
    cluster.runtime.restart_agent()
    monkeypatch.setattr(
        kernel_cpusets, "difference", lambda *given: read.append(given[1].pod) or difference(*given)
    )
    (problem,) = cluster.runtime.engine.view.problems()
    assert (problem.reason, problem.since, read) == (Reason.CPUSET_DRIFTED, found.since, ["db"])


def test_what_a_grant_lacks_is_worked_out_again_only_when_it_changes(cluster, monkeypatch):
    asked, unmet = [], skipped.unmet
    cluster.run("web", 0.1, "burstable")
    cluster.run("db", 2)
    assert listed(cluster) == []
    cluster.runtime.engine.operations.release("db", force=True)
    monkeypatch.setattr(skipped, "unmet", lambda request: asked.append(request) or unmet(request))
    assert (listed(cluster), len(asked)) == ([(Reason.NEEDS_RESTART, "default/db/main")], 1)


def test_300_refusal_loops_are_all_listed_and_fold_in_the_history_and_the_metrics(host, cluster, agent):
    cluster.run("db", 2)
    pods = [cluster.run_pod(f"large{number}") for number in range(300)]
    for attempt in range(4):
        for pod in pods:
            cluster.refusal(pod, 99)
        cluster.run(f"other{attempt}", 1)  # which changes the numbers in the refusals
        text = written_metrics(host, cluster)
        agent.restart_agent()
    assert len(listed(cluster)) == 300
    assert len([entry for entry in history.read(host.state) if entry.event == "refused"]) == 300
    assert 'bayplan_events_total{event="refused"} 1200\n' in text
    assert 'bayplan_reason_problems{reason="refusal_loop"} 300\n' in text and "bayplan_problems 300\n" in text
    assert re.findall(r'bayplan_pod_problems.*pod="large(\d+)"', text) == [str(n) for n in range(20)]


def test_the_history_has_the_tenth_refusal_and_one_with_another_cause(host, cluster):
    pod = cluster.run_pod("large")
    for _ in range(12):
        cluster.refusal(pod, 99)
    pod.annotations["profile.bayplan"] = "missing"
    cluster.refusal(pod, 99)
    written_metrics(host, cluster)
    heads = [entry.message.partition(":")[0] for entry in history.read(host.state)]
    assert heads == ["create refused", "create refused 10 times", "create refused"]


def test_problems_show_in_the_condition_and_never_make_it_false():
    problems = [Problem(reason, "x" * 500, "y", "shop/db/main") for reason in Reason]
    listed = [v1.Problem(each.reason, each.container, each.text) for each in problems]
    inventory = Inventory(synchronized=True, relay_connected=True, problems=listed)
    ready, reason, message = health.assess(inventory, uses_nri=True)
    assert (ready, reason) == (True, "Degraded")
    assert "1 refusal_loop" in message and len(message) <= 1024
    inventory.relay_connected = False
    assert health.assess(inventory, uses_nri=True)[:2] == (False, "RelayDown")


def test_a_relay_that_has_never_connected_is_one_problem(host, agent):
    assert [each.reason for each in agent.engine.view.problems()] == [Reason.NOT_SYNCHRONIZED]
    put(host.root, "etc/bayplan/doors", "nri\n")
    assert [each.reason for each in agent.engine.view.problems()] == [Reason.RELAY_STOPPED]


def test_a_pod_from_under_the_bypass_is_in_the_metrics(host, cluster):
    host.configure('[profiles.db]\ncores = "whole"')
    cluster.plant("db", 2, annotations={"profile.bayplan": "db"})
    cluster.synchronize()
    assert "bayplan_problems 1\n" in written_metrics(host, cluster)
    assert in_metrics(host) == {"needs_restart"}
