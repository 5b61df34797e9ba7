"""Named pools and claims: the restart of a member, and of a pinned container beside a pool."""

import pytest

from tests.engine.test_named_pools import BATCH, JOIN, edit, member, pool_of, reasons
from tests.fakes.cluster import cpus
from tests.fakes.runtime import Refused


def test_a_restart_gets_its_pool_back_whatever_the_shared_containers_request(tunable):
    node = tunable(BATCH)
    first = member(node, "job", 6)
    had = cpus(first)
    node.stop(first)
    node.run("web", 11, "burstable")
    assert "shared containers request" in node.refusal("other", 6, "burstable", JOIN)
    assert cpus(node.run(node.pods[first.pod_id], 6)) == had
    assert "requests_do_not_fit" in reasons(node)


def restarted(node, container, cpu):
    return node.run(node.pods[container.pod_id], cpu)


def test_a_member_restarts_on_the_same_cpus_although_better_ones_are_free(tunable):
    node = tunable("[cpu_pools.batch]")
    pinned, job = node.run("pinned", 8), member(node, "job", 4)
    had = cpus(job)
    node.delete(pinned)
    node.stop(job)
    assert cpus(restarted(node, job, 4)) == had


def test_a_member_restarts_under_a_lower_max_that_admits_no_new_one(tunable):
    node = tunable(BATCH)
    job, _ = member(node, "job", 3), member(node, "other", 3)
    had = pool_of(node)
    edit(node, "[cpu_pools.batch]\nmax = 4")
    node.stop(job)
    assert "cpu_pools.batch.max" in node.refusal("new", 3, "burstable", JOIN)
    assert cpus(restarted(node, job, 3)) == had


def test_a_restart_does_not_take_a_pool_beyond_max(tunable):
    node = tunable("[cpu_pools.batch]\nmax = 4")
    pinned, job = node.run("pinned", 6), member(node, "job", 4)
    had = cpus(job)
    node.delete(pinned)
    node.stop(job)
    assert not cpus(member(node, "waiting", 4)) & had
    with pytest.raises(Refused, match=r"cpu_pools\.batch\.max"):
        restarted(node, job, 4)


@pytest.mark.parametrize("size", ["min = 6", "cpus = '2-3'"])
@pytest.mark.parametrize("loses_checkpoint", [False, True])
def test_a_pool_that_waits_for_cpus_leaves_a_stopped_pinned_container_its_own(
    tunable, size, loses_checkpoint
):
    node = tunable()
    node.run("web", 1, "burstable")
    pinned = node.run("db", 11, annotations={"numa.bayplan": "none"})
    had = cpus(pinned)
    assert {2, 3} < had
    edit(node, f"[cpu_pools.batch]\n{size}")
    node.stop(pinned)
    if loses_checkpoint:
        node.runtime.lose_checkpoint()
        node.synchronize()
        assert not node.updated
    assert "kept for the restart of a pinned container" in node.runtime.problems()[0]
    pinned = restarted(node, pinned, 11)
    assert cpus(pinned) == had
    node.delete(pinned)
    assert not reasons(node) and pool_of(node) & had


def test_a_pool_does_not_wait_for_an_init_container_that_is_done(tunable):
    node = tunable()
    pod = node.run_pod("db")
    node.stop(node.run(pod, 11, name="init"))
    node.run(pod, 1)
    edit(node, "[cpu_pools.batch]\nmin = 6")
    assert len(pool_of(node)) == 6 and not reasons(node)


def test_a_pool_takes_claimed_cpus_only_for_a_member_that_would_be_refused(tunable):
    node = tunable("[cpu_pools.batch]")
    pinned, *small = [node.run(f"p{place}", cpu) for place, cpu in enumerate((8, 1, 1, 1, 1))]
    had = cpus(pinned)
    node.delete(small[1])
    node.delete(small[3])
    node.stop(pinned)
    assert not cpus(member(node, "job", 3)) & had, "it takes split cores instead"
    assert len(cpus(member(node, "large", 4)) & had) == 3
