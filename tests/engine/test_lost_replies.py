"""The runtime does not always do what a reply says, and does not say so."""

import pytest

from agent.hooks import protocol
from agent.topology import cpulist
from tests.fakes.cluster import cpus, resources


@pytest.mark.parametrize("size", [1.5, 2, 6])
def test_a_resize_that_the_relay_refused_is_cancelled(cluster, agent, size):
    db = cluster.run("db", 4)
    before, pod = cpus(db), cluster.pods[db.pod_id]
    for agent.flags in 0, protocol.ALREADY_REFUSED:
        agent.send(protocol.UPDATE, pod, db, resources(size))
    agent.flags = 0
    web = cluster.run("web", 1, "burstable")
    assert cpus(db) == before == set(range(2, 16)) - cpus(web)
    assert agent.engine.view.ledger.grants.held == cpulist.of(before)


@pytest.mark.parametrize("flags", [protocol.REPLAYED, 0], ids=["the agent died", "a later plugin objected"])
def test_an_update_that_frees_cpus_is_repeated_with_the_creation_that_takes_them(cluster, agent, flags):
    db = cluster.run("db", 6)
    agent.send(protocol.UPDATE, cluster.pods[db.pod_id], db, resources(2))
    pod = cluster.run_pod("next")
    newcomer = cluster.describe(pod, cpu=4)
    agent.send(protocol.CREATE, pod, newcomer)
    agent.restart_agent()
    agent.flags = flags
    cluster.create(newcomer)
    assert len(cpus(db)) == 2
    assert not cpus(db) & cpus(newcomer)
    agent.flags = 0
    cluster.start(newcomer)
    cluster.create(cluster.describe(cluster.run_pod("later"), cpu=2))
    assert cluster.updated == []
