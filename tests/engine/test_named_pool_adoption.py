"""Named pools after a lost checkpoint, and members that started without the agent."""

import pytest

from agent.hooks import protocol
from tests.engine.test_named_pools import BATCH, JOIN, KINDS, ORDINARY, edit, member, pool_of, reasons
from tests.fakes.cluster import cpus, mems


@KINDS
@pytest.mark.parametrize("keeps_fallback_file", [True, False])
def test_a_lost_checkpoint_moves_nobody(tunable, version, shared_by, keeps_fallback_file):
    config = f'[cpu]\nshared_by = "{shared_by}"\n[cpu_pools.batch]\n'
    node = tunable(config, version=version)
    early = node.run("early", 4)
    edit(node, f"{config}[cpu_pools.empty]\nmin = 2")
    node.run("web", 0.5, "burstable")
    member(node, "whole", 2, "guaranteed")
    node.delete(member(node, "large", 2))
    node.delete(early)
    node.run("pinned", 1)
    before = {key: node.kernel.runs_on(each) for key, each in node.containers.items()}
    pools = node.runtime.engine.view.plan.named
    if not keeps_fallback_file:
        (node.runtime.host.run / protocol.FALLBACK).unlink()
    node.runtime.lose_checkpoint()
    node.synchronize()
    assert {key: node.kernel.runs_on(each) for key, each in node.containers.items()} == before
    assert node.runtime.engine.view.plan.named == pools and not node.updated and not reasons(node)


def test_a_member_without_a_quota_is_not_taken_for_a_pinned_container(tunable):
    node = tunable(BATCH)
    node.plant("web", 0.5, "burstable", cpus="4-15")
    job = node.plant("job", 2, annotations=JOIN, cpus="2-3")
    for container in node.containers.values():
        container.linux.resources.cpu.ClearField("quota")  # as with cpuCFSQuota off
    (node.runtime.host.run / protocol.FALLBACK).unlink()
    node.runtime.lose_checkpoint()
    node.synchronize()
    assert pool_of(node) == cpus(job) == {2, 3} and not node.runtime.engine.view.ledger.grants.held


def test_a_member_that_started_without_the_agent_joins_its_pool(tunable):
    node = tunable(BATCH)
    job = node.plant("job", 3, "burstable", JOIN)
    node.synchronize()
    assert cpus(job) == pool_of(node) and len(cpus(job)) == 4


def test_a_balloon_becomes_its_pool_and_its_memory_is_freed(tunable):
    node = tunable("[cpu_pools.batch]")
    balloon = {"balloon.balloons.resource-policy.nri.io": "batch"}
    jobs = [node.plant(name, 1.5, "burstable", balloon, cpus="10-13", mems="1") for name in ("one", "two")]
    web = node.plant("web", 1, "burstable", cpus="2-3")
    (node.runtime.host.run / protocol.FALLBACK).unlink()
    node.runtime.lose_checkpoint()
    node.synchronize()
    assert [(cpus(job), mems(job)) for job in jobs] == [({10, 11, 12, 13}, "0-1")] * 2
    assert cpus(web) == ORDINARY - cpus(jobs[0])
