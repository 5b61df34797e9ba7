"""The wrapper's part in `exec-cpus`, with this machine's own CPUs as the container's."""

import json
import os

import pytest

from agent.hooks import bypass
from agent.hooks.oci import exec_affinity
from tests.fakes.machines import put
from tests.oci.helpers import in_pod

PROCESS = '{"args":["sh","\\"execCPUAffinity\\":{"],"cwd":"/","oomScoreAdj":1e2}'
RUNTIME = """#!/bin/sh
test "$3" != --version || exec echo runc version 1.3.6
cd "${0%/*}"
test "$1" != exec || cat "$3" >process
"""


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Returns the affinity that the runtime inherits, and the one in the process's JSON."""

    def prepare(avoided, reserved, allowed, own=range(16), process=PROCESS, is_crun=False):
        put(tmp_path, "cpuset", allowed)
        put(tmp_path, "exec/id", f"{avoided}\n{reserved}\n{tmp_path}/cpuset")
        affinities = [set(own)]
        monkeypatch.setattr(exec_affinity.posix, "sched_getaffinity", lambda _: affinities[-1])
        monkeypatch.setattr(exec_affinity.posix, "sched_setaffinity", lambda _, new: affinities.append(new))
        edited = json.loads(exec_affinity.prepare(str(tmp_path), "id", process.encode(), is_crun=is_crun))
        affinity = edited.pop("execCPUAffinity", None)
        assert edited.items() <= json.loads(process).items()
        return affinities[-1], affinity

    return prepare


def test_the_runtime_stays_on_the_reserved_cpus_and_the_command_on_the_chosen(prepare):
    assert prepare("4-5", "0-1", "2-5") == ({0, 1, 2, 3}, {"final": "2,3"})


@pytest.mark.parametrize("reserved", ["", "0-1"])
def test_where_it_may_not_run_on_reserved_cpus_it_stays_on_its_own(prepare, reserved):
    assert prepare("4-5", reserved, "2-5", own=[4, 5, 9]) == ({2, 3, 9}, {"final": "2,3"})


@pytest.mark.parametrize(
    ("core", "is_crun", "affinity"),
    [
        ("100,228", True, {"final": "100"}),
        ("100,228", False, {"final": "100"}),
        ("200,456", True, None),
        ("200,456", False, {"final": "200,456"}),
    ],
)
def test_crun_gets_no_cpu_that_would_make_it_crash(prepare, core, is_crun, affinity):
    assert prepare("4", "0", f"4,{core}", is_crun=is_crun) == ({0, *map(int, core.split(","))}, affinity)


def test_a_container_with_none_of_the_chosen_cpus_is_left_alone(prepare):
    assert prepare("4-7", "0-1", "4-5") == (set(range(16)), None)


def test_crios_own_choice_stays(prepare):
    process = '{"cwd":"/","execCPUAffinity":{"initial":"2"}}'
    assert prepare("4-5", "0-1", "2-5", own=[2], process=process) == ({2}, {"initial": "2"})


@pytest.mark.parametrize("state", ["no agent", "bypass", "no cgroup"])
def test_a_command_needs_no_agent_and_never_fails_for_its_cpus(open_door, host, state):
    door = open_door('[profiles.ran]\nexec_cpus = "housekeeping"')
    door.runtime.write_text(RUNTIME)
    name = door.create(*in_pod("ran", 4, annotations={"profile.bayplan": "ran"}))
    assert "BAYPLAN_EXEC_CPUS=2-3" in door.spec(name)["process"]["env"]
    cpu = min(os.sched_getaffinity(0) - {4, 5})
    if state != "no cgroup":
        put(door.kernel.folder(door.cgroups[name]), "cpuset.cpus.effective", f"{cpu},4-5")
    if state == "bypass":
        put(host.run, bypass.ON, "")
    door.lose_agent()
    put(host.folder, "given", PROCESS)
    assert door.wrap("exec", "--process", host.folder / "given", "--detach", name) == (0, "")
    seen = json.loads((host.folder / "process").read_text())
    assert seen.pop("execCPUAffinity", {}).get("final") == (None if state == "no cgroup" else str(cpu))
    assert seen == json.loads((host.folder / "given").read_text()) == json.loads(PROCESS)


def test_a_hook_alone_cannot_do_it(open_door):
    door = open_door('[profiles.ran]\nexec_cpus = "housekeeping"')
    name, spec = in_pod("ran", 4, annotations={"profile.bayplan": "ran"})
    status, error = door.hook("createRuntime", name, spec)
    assert (status, "only the wrapper sees a probe" in error, door.grants) == (1, True, {})


def test_nothing_is_left_of_a_deleted_container(open_door, host):
    door = open_door('[profiles.ran]\nexec_cpus = "housekeeping"')
    door.runtime.write_text(RUNTIME)
    name = door.create(*in_pod("ran", 4, annotations={"profile.bayplan": "ran"}))
    left = lambda: {path.name for path in (*host.run.glob("*.ran"), *host.run.glob("exec/*"))}  # noqa: E731
    assert left() == {"limits.ran", "runtime.ran", "ran"}
    door.delete(name)
    assert left() == set()
