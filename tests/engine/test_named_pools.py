"""Named pools through the engine, on 16 CPUs in two nodes of four cores. CPUs 0 and 1 are reserved."""

import json
from pathlib import Path

import pytest

from agent.errors import Refusal
from agent.topology import cpulist
from tests.fakes.cluster import cpus, mems, quota
from tests.fakes.kernel import cgroup_of
from tests.fakes.machines import CPU, put
from tests.fakes.runtime import Refused

BATCH = "[cpu_pools.batch]\nmin = 2\nmax = 8\n"
JOIN = {"cpu-pool.bayplan": "batch"}
ORDINARY = set(range(2, 16))
KINDS = pytest.mark.parametrize(
    ("version", "shared_by"), [(2, "slices"), (2, "updates"), (1, "slices")], ids=["slices", "updates", "v1"]
)


def member(node, name, cpu, qos="burstable", pool="batch"):
    return node.run(name, cpu, qos, {"cpu-pool.bayplan": pool})


def pool_of(node, name="batch"):
    return set(cpulist.members(node.runtime.engine.view.plan.named[name]))


def reasons(node):
    return sorted(str(each.reason) for each in node.runtime.engine.view.problems())


def edit(node, config):
    """An empty update brings the next event, and carries the updates."""
    node.runtime.host.configure(config)
    node.update(next(iter(node.containers.values())))


@KINDS
def test_a_pool_follows_its_members_and_nobody_else_runs_there(tunable, version, shared_by):
    node = tunable(f'[cpu]\nshared_by = "{shared_by}"\n{BATCH}', version=version)
    runs_on = node.kernel.runs_on
    others = [node.run("web", 1, "burstable"), node.run("fraction", 0.5), node.run("any", 0, "besteffort")]
    pinned = node.run("pinned", 2)
    own, members = runs_on(pinned), []

    def check(size):
        pool = pool_of(node)
        assert len(pool) == size and {cpu ^ 1 for cpu in pool} == pool, "it has whole cores"
        assert [runs_on(each) for each in members] == [pool] * len(members)
        assert [runs_on(each) for each in others] == [ORDINARY - own - pool] * 3
        assert runs_on(pinned) == own and not reasons(node)
        return pool

    first = check(2)
    members.append(member(node, "small", 1.5))
    assert check(2) == first and not node.updated
    members.append(member(node, "whole", 1, "guaranteed"))
    assert check(4) > first and (quota(members[-1]), mems(members[-1])) == (100_000, "")
    node.update(members[0], cpu=5)
    largest = check(6)
    assert len({cpu // 8 for cpu in largest}) == 1, "it stays on one node"
    node.delete(members.pop(0))
    assert check(6) == largest and not node.updated
    node.delete(members.pop())
    assert check(2) == first


def test_a_member_beyond_max_is_refused_and_leaves_nothing(tunable):
    node = tunable("[cpu_pools.batch]\nmax = 3\n[cpu_pools.fixed]\ncpus = '14-15'")
    first = member(node, "first", 2.5)
    assert len(cpus(first)) == 3
    refusal = node.refusal("second", 0.6, "burstable", JOIN)
    assert "other members request 2.5 CPUs" in refusal and "cpu_pools.batch.max" in refusal
    with pytest.raises(Refused, match="may have only 3 CPUs"):
        node.update(first, cpu=3.5)
    assert "cpu_pools.fixed.cpus" in node.refusal("third", 3, "burstable", {"cpu-pool.bayplan": "FIXED"})
    assert cpus(member(node, "idle", 0, "besteffort")) == pool_of(node) == cpus(first)


def test_a_pool_does_not_take_what_shared_containers_request(tunable):
    node = tunable(BATCH)
    web = node.run("web", 10.5, "burstable")
    assert "shared containers request 10.5 CPUs" in node.refusal("large", 4, "burstable", JOIN)
    assert len(cpus(member(node, "fits", 3))) == 3, "no whole core could be spared"
    assert len(node.kernel.runs_on(web)) == 11


def test_a_forced_release_into_a_pool_needs_room_there(tunable):
    node = tunable("[cpu_pools.batch]\nmax = 4")
    job = member(node, "job", 1)
    pinned = node.run("pinned", 4, annotations=JOIN | {"cpus.bayplan": "exclusive"})
    put(node.kernel.folder(cgroup_of(pinned)), "cgroup.threads", 4_999_999)
    release = node.runtime.engine.operations.release
    with pytest.raises(Refusal, match=r"cpu_pools\.batch\.max"):
        release("pinned", force=True)
    node.delete(job)
    assert release("pinned", force=True).endswith("moved to pool batch")
    node.update(pinned)
    assert cpus(pinned) == pool_of(node) and len(cpus(pinned)) == 4


def test_a_profile_without_a_match_does_not_open_a_pool_to_other_namespaces(tunable):
    node = tunable(f"{BATCH}namespaces = ['etl']\n[profiles.jobs]\ncpu_pool = 'batch'")
    profile = {"profile.bayplan": "jobs"}
    assert "not open to namespace" in node.refusal("job", 1, "burstable", profile, "other")
    assert cpus(node.run("job", 1, "burstable", profile, "etl")) == pool_of(node)


@pytest.mark.parametrize("taker", ["pinned", "shared", "pool"])
def test_surplus_is_given_up_only_as_far_as_it_is_needed(tunable, taker):
    node = tunable(f"{BATCH}[cpu_pools.other]\n")
    small, large = member(node, "small", 1), member(node, "large", 7)
    node.delete(large)
    node.run("early", 2)
    had = pool_of(node)
    assert len(had) == 8, "a pin that fits elsewhere takes nothing"
    qos = "guaranteed" if taker == "pinned" else "burstable"
    new = node.run("new", 5, qos, {"cpu-pool.bayplan": "other"} if taker == "pool" else {})
    left = node.kernel.runs_on(small)
    assert left == pool_of(node) < had
    assert left == had - cpus(new) if taker == "pinned" else len(left) == 6
    assert len(node.kernel.runs_on(new)) >= 5 and not node.kernel.runs_on(new) & left
    assert not reasons(node)


def test_a_pin_never_takes_what_a_pool_needs(tunable):
    node = tunable(BATCH)
    member(node, "job", 6)
    assert "named pools need CPUs" in node.refusal("large", 8)


def test_with_exclusive_cpus_only_the_others_are_members(tunable):
    node = tunable(BATCH)
    pod = node.run_pod("mixed", annotations=JOIN | {"cpus.bayplan": "exclusive"})
    main, sidecar = node.run(pod, 2), node.run(pod, 0.5, name="sidecar")
    assert cpus(sidecar) == pool_of(node) and len(cpus(main) - pool_of(node)) == 2
    node.update(main, cpu=2.5)
    assert cpus(main) == cpus(sidecar) == pool_of(node) and len(cpus(main)) == 4
    assert quota(main) == 250_000


@KINDS
def test_changing_and_removing_a_pool_needs_no_drain(tunable, version, shared_by):
    head = f'[cpu]\nshared_by = "{shared_by}"\n'
    node = tunable(f"{head}[cpu_pools.batch]\ncpus = '12-15'", version=version)
    runs_on = node.kernel.runs_on
    web, job, pinned = node.run("web", 1, "burstable"), member(node, "job", 3), node.run("pinned", 2)
    own = runs_on(pinned)
    assert runs_on(job) == {12, 13, 14, 15} and own == {8, 9}

    edit(node, f"{head}[cpu_pools.batch]\ncpus = '4-9'")
    assert (runs_on(job), runs_on(web), runs_on(pinned)) == ({4, 5, 6, 7}, {2, 3, *range(10, 16)}, own)
    assert reasons(node) == ["pool_size_wrong"] and "8-9 are pinned" in node.runtime.problems()[0]
    node.delete(pinned)
    node.update(web)  # the CPUs are free when the pod is removed, and that event has no reply
    assert runs_on(job) == set(range(4, 10)) and not reasons(node)

    edit(node, f"{head}[cpu_pools.batch]\nmax = 2")
    assert len(runs_on(job)) == 3 and reasons(node) == ["pool_size_wrong"]
    edit(node, f"{head}[cpu_pools.batch]\ncpus = '2-3'")
    assert (runs_on(job), runs_on(web)) == (ORDINARY, ORDINARY - {2, 3})
    assert reasons(node) == ["group_widened"]

    edit(node, head)
    assert runs_on(job) == runs_on(web) == ORDINARY and reasons(node) == ["setting_skipped"]
    late = node.run("late", 2)
    assert runs_on(job) == ORDINARY - runs_on(late)
    edit(node, head + BATCH)
    assert runs_on(job) == pool_of(node) and not runs_on(job) & runs_on(web) and not reasons(node)


def test_a_command_shows_an_edit_before_any_event(tunable):
    node = tunable()
    node.runtime.host.configure(BATCH)
    node.runtime.handlers.catch_up()
    assert len(pool_of(node)) == 2


def test_a_new_pool_waits_for_what_running_containers_request(tunable):
    node = tunable()
    web, large = node.run("web", 1, "burstable"), node.run("large", 11, "burstable")
    edit(node, "[cpu_pools.batch]\nmin = 6")
    assert len(node.kernel.runs_on(web)) == 12 and reasons(node) == ["pool_size_wrong"]
    node.delete(large)
    assert len(node.kernel.runs_on(web)) == 8 and not reasons(node)


def test_offline_cpus_are_replaced(tunable):
    node = tunable(BATCH)
    job = member(node, "job", 2)
    gone = min(cpus(job))
    put(node.runtime.host.root, f"{CPU}/online", cpulist.render(0xFFFF & ~(1 << gone)))
    node.update(job)
    assert len(cpus(job)) >= 2 and gone not in cpus(job) and not reasons(node)


def test_members_are_told_their_pool_in_one_file(tunable):
    node = tunable(BATCH)
    first = member(node, "first", 1)
    (mount,) = node.adjustments[first.id].mounts
    variables = {each.name: each.value for each in node.adjustments[first.id].variables}
    assert (variables["BAYPLAN_POOL"], variables["BAYPLAN_CPU_POOL"]) == ("shared", "batch")
    second = member(node, "second", 3)
    assert node.adjustments[second.id].mounts[0].source == mount.source
    file = Path(mount.source, "placement.json")
    told = json.loads(file.read_text())
    assert (told["cpu_pool"], cpulist.parse(told["shared_cpus"])) == ("batch", cpulist.of(cpus(first)))
    node.delete(first)
    node.delete(second)
    node.run("web", 1, "burstable")
    edit(node, "")
    assert not file.parent.exists()
