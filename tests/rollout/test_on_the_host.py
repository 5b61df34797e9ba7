"""A job on a made-up host. The dry run is real; installing is replaced, and mostly `doctor` after it."""

import sys
from unittest import mock

import pytest

from agent.api import report
from agent.doctor import facts
from agent.doctor.findings import OK, PROBLEM, Finding
from agent.errors import SetupError
from agent.listing import from_cri
from agent.problem import Problem, Reason
from agent.rollout import drop_in, installation, job, verdict
from agent.rollout import host as on_host
from agent.rollout.installation import Installation
from tests.fakes.machines import put
from tests.fakes.processes import start_kubelet

DOCTOR = on_host._doctor
FUSE = {"devices": {"allow": ["/dev/fuse"]}}


class Node:
    def __init__(self, host, monkeypatch):
        self.folder, self.findings, self.changes = host.folder / "releases", [], []
        self.installed = Installation(str(host.config), "/old/bin/python", ["nri"])
        self.interrupts = False
        monkeypatch.setattr(installation, "current", lambda: self.installed)
        monkeypatch.setattr(installation, "change_to", self.change_to)
        monkeypatch.setattr(on_host, "_doctor", lambda *_: self.findings)
        monkeypatch.setattr(on_host, "_DOCTOR_SECONDS", 0)

    def change_to(self, wanted, **_):
        self.changes.append(wanted)
        self.installed = wanted
        installation._write_drop_in(wanted)
        if self.interrupts:
            raise KeyboardInterrupt

    def run(self, table=(), action=job.APPLY, **options):
        tables = [("config", dict(table))]
        work = job.Job(
            action, str(self.folder), "r1", tables, ["nri"], own_pods="bayplan/bayplan-", **options
        )
        return on_host.run(work)


@pytest.fixture
def node(host, cri, monkeypatch):
    return Node(host, monkeypatch)


@pytest.mark.parametrize(
    ("table", "why"),
    [
        ({}, "default/fuse/main would be refused at its next restart"),
        (FUSE | {"cpu": {"reserved": "0-13"}}, "default/pinned/main would be on reserved CPUs"),
        (FUSE | {"cpu": {"pin": "opt-in"}}, "default/pinned/main would lose its own CPUs"),
    ],
)
def test_a_configuration_that_would_harm_a_pod_needs_force(node, cluster, table, why):
    assert node.run(FUSE).succeeded
    cluster.run("pinned", 2)
    cluster.run("fuse", 0.5, "burstable", {"devices.bayplan": "/dev/fuse"})
    node.changes.clear()

    preview, refusal = node.run(table, job.PREVIEW), node.run(table)
    assert preview.summary.startswith("would harm pods: ") and why in str(preview.details)
    assert (refusal.succeeded, refusal.as_before, why in str(refusal.details), node.changes) == (
        False,
        True,
        True,
        [],
    )
    assert node.run(table, force=True).succeeded
    # What is so already is no harm of the next change.
    assert node.run(table | {"agent": {"idle_seconds": 5}}).succeeded


def test_shared_requests_that_would_no_longer_fit_are_harm(node, cluster):
    cluster.run("web", 9.5, "burstable")
    assert node.run({"cpu": {"reserved": "0-5"}}).succeeded
    assert "requests would not fit on CPUs 7-15" in str(node.run({"cpu": {"reserved": "0-6"}}).details)


def test_a_preview_says_who_would_move_and_changes_nothing(node, host, cluster):
    cluster.run("web", 0.5, "burstable")
    cluster.run("bayplan-preview-x", 0.5, "burstable", namespace="bayplan")
    result = node.run({"cpu": {"reserved": "0-3"}}, job.PREVIEW)
    assert (result.summary, result.details) == (
        "1 at-once",
        ["default/web/main changes at once: cpuset: 2-15 -> 4-15"],
    )
    assert node.run({}, job.PREVIEW).summary == "no container is affected"
    assert (node.changes, node.folder.exists()) == ([], False)


def test_a_preview_lists_the_containers_once(node, monkeypatch):
    fetch = mock.Mock(wraps=from_cri.fetch)
    monkeypatch.setattr(from_cri, "fetch", fetch)
    assert node.run(FUSE, job.PREVIEW).summary == "no container is affected"
    assert fetch.call_count == 1


def test_the_runtime_is_asked_at_the_socket_of_the_new_configuration(node, host):
    wrong = {"paths": {"cri_socket": str(host.folder / "absent.sock")}}
    assert (node.run(wrong).succeeded, node.changes) == (False, [])
    installation._write_drop_in(node.installed._replace(drop_in=drop_in.render("r0", [("config", wrong)])))
    assert node.run().summary == "applied"


def test_a_first_installation_counts_every_refusal_but_not_in_observe_mode(node, host, cluster):
    host.configure('devices.allow = ["/dev/fuse"]')
    cluster.run("fuse", 0.5, "burstable", {"devices.bayplan": "/dev/fuse"})
    host.configure()
    assert node.run().succeeded
    node.installed = node.installed._replace(python="")
    assert "fuse/main would be refused" in node.run().summary
    assert node.run({"agent": {"mode": "observe"}}).succeeded


@pytest.mark.parametrize(
    ("table", "why"),
    [
        ({"cpu": {"reserved": "0-99"}}, "50-chart.toml: cpu.reserved: there is no CPU 16-99"),
        ({"profiles": [{"name": "a", "cpu_pool": "absent"}]}, "profiles.a.cpu_pool"),
        ({"cpu": {"of_a_later_release": 1}}, "config: cpu.of_a_later_release is not a known key"),
    ],
)
def test_a_configuration_that_is_wrong_here_changes_nothing_even_with_force(node, table, why):
    result = node.run(table, force=True)
    assert (result.succeeded, why in result.summary, node.changes) == (False, True, [])
    assert node.run(table, job.PREVIEW).summary == f"would fail: {result.summary}"


def test_observe_mode_does_not_end_while_the_kubelet_manages_cpus(node, host):
    put(host.root, "var/lib/kubelet/config.yaml", "kind: KubeletConfiguration\ncpuManagerPolicy: static")
    assert node.run({"agent": {"mode": "observe"}}).succeeded
    node.changes.clear()
    result = node.run(force=True)
    assert (result.succeeded, node.changes) == (False, [])
    assert result.summary.startswith("doctor fails: ") and "static" in result.summary


@pytest.fixture
def with_doctor(node, agent, cluster, monkeypatch):
    """The real one, with the agent's real list of problems."""

    def ask_agent(*_):
        agent.restart_agent()
        cluster.synchronize()
        return tuple(report.status(agent.engine.view).problem_list), ""

    monkeypatch.setattr(on_host, "_doctor", DOCTOR)
    monkeypatch.setattr(facts, "_ask_agent", ask_agent)
    return node


def test_what_observe_mode_finds_does_not_stop_its_rollout(with_doctor, cluster):
    cluster.run("pinned", 2)
    cluster.run("web", 9.5, "burstable")
    assert with_doctor.run({"cpu": {"reserved": "0-13"}, "agent": {"mode": "observe"}}).summary == "applied"


def test_a_node_that_is_too_full_takes_a_forced_change_and_the_next_one(with_doctor, cluster):
    cluster.run("web", 9.5, "burstable")
    assert with_doctor.run({"cpu": {"reserved": "0-6"}}, force=True).summary == "applied"
    assert with_doctor.run({"cpu": {"reserved": "0-6", "min_shared": 2}}).summary == "applied"


def test_a_problem_that_the_agent_lists_and_no_change_solves_shows_beforehand(with_doctor, host):
    start_kubelet(host.root, "--cpu-manager-policy=static")
    assert with_doctor.run(action=job.PREVIEW).summary.startswith("would fail: doctor fails: ")
    assert ("static" in with_doctor.run().summary, with_doctor.changes) == (True, [])
    assert with_doctor.run({"agent": {"mode": "observe"}}).succeeded


def test_a_failure_goes_back_one_step_and_a_removal_to_before_the_chart(node):
    original = node.installed
    assert node.run().succeeded
    first = node.installed
    assert (first.python, first.drop_in.startswith("# revision r1\n")) == (sys.executable, True)

    node.findings = ["doctor fails: made up"]
    assert node.run(FUSE) == job.Result(False, "doctor fails: made up", node.findings, as_before=True)
    assert node.installed == first
    assert node.run(action=job.REMOVE).succeeded
    assert (node.installed[:2], node.installed.drop_in, list(node.folder.iterdir())) == (
        original[:2],
        None,
        [],
    )


@pytest.mark.parametrize("table", [FUSE, {"cpu": {"reserved": "99"}}], ids=["doctor fails", "invalid"])
def test_a_failure_also_takes_back_a_change_that_was_interrupted(node, table):
    assert node.run().succeeded
    good, node.interrupts = node.installed.drop_in, True
    with pytest.raises(KeyboardInterrupt):
        node.run(FUSE)
    node.interrupts, node.findings = False, ["doctor fails: made up"]
    result = node.run(table)
    assert (result.succeeded, result.as_before, node.installed.drop_in) == (False, False, good)


def test_a_failure_to_go_back_is_reported_and_tried_again(node, monkeypatch):
    def fails(*_, **__):
        raise SetupError("containerd does not start")

    monkeypatch.setattr(installation, "change_to", fails)
    result = node.run()
    assert (result.as_before, result.summary.count("containerd does not start")) == (False, 2)
    monkeypatch.setattr(installation, "change_to", node.change_to)
    assert node.run(action=job.REMOVE).succeeded
    assert [each.python for each in node.changes] == ["/old/bin/python"]


def test_of_the_problems_of_pods_only_new_ones_stop_a_rollout():
    old = Problem(Reason.REFUSAL_LOOP, "it is refused", "correct it", "a/typo/main")
    new = Problem(Reason.CPUSET_DRIFTED, "it has drifted", "reconcile", "a/db/main")
    early = Problem(Reason.NEEDS_RESTART, "it started before", "restart it", "a/web/main")
    listed = [old, new, early, Problem(Reason.RELAY_STOPPED, "the relay is down", "start it")]
    findings = [
        *(Finding("agent", PROBLEM, each.sentence.rpartition("; ")[0], each.remedy) for each in listed),
        Finding("pods", PROBLEM, "a creation is being refused for 1 container"),
        Finding("units", OK, "they run"),
    ]
    assert verdict.problems_of_the_node(findings, listed) == ["doctor fails: the relay is down; start it"]
    assert verdict.new_problems_of_pods([old], listed) == [f"doctor fails: {new.sentence}"]
