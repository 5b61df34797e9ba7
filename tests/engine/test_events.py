"""A container's life, as the runtime sees it."""

import pytest

from agent.hooks import protocol
from tests.fakes import machines
from tests.fakes.cluster import cpus, mems, quota
from tests.fakes.runtime import Refused

POOL = set(range(2, 16))


def test_a_pinned_container_takes_its_cpus_from_the_shared_ones_and_gives_them_back(cluster):
    shared = cluster.run("web", 0.5, "burstable")
    assert (cpus(shared), mems(shared), quota(shared)) == (POOL, "", 50_000)
    pinned = cluster.run("db", 4)
    assert (cpus(pinned), mems(pinned), quota(pinned)) == ({2, 3, 4, 5}, "0", 0)
    assert cpus(shared) == POOL - cpus(pinned)
    cluster.stop(pinned)
    assert cpus(shared) == POOL


def test_a_shared_container_costs_no_updates(cluster):
    first = cluster.run("first", 1, "burstable")
    second = cluster.run("second", 1, "burstable")
    assert cluster.updated == []
    cluster.stop(second)
    assert cluster.updated == []
    cluster.update(first, cpu=2)
    assert cluster.updated == []


def test_rlimits_and_devices_go_into_the_adjustment(host, cluster):
    (host.root / "dev").mkdir()
    (host.root / "dev/fuse").symlink_to("/dev/null")
    host.configure(
        '[rlimits.default]\nnofile = "1024:4096"\n[rlimits.max]\nmemlock = "unlimited"\n'
        '[profiles.fuse]\ndevices = ["/dev/fuse"]'
    )
    asks = {"rlimits.bayplan": "memlock=unlimited", "profile.bayplan": "fuse"}
    adjustment = cluster.adjustments[cluster.run("build", 1, "burstable", asks).id]
    limits = {limit.type: (limit.soft, limit.hard) for limit in adjustment.rlimits}
    assert limits == {"RLIMIT_NOFILE": (1024, 4096), "RLIMIT_MEMLOCK": (2**64 - 1, 2**64 - 1)}
    (device,) = adjustment.linux.devices
    assert (device.path, device.type, device.major, device.minor) == ("/dev/fuse", "c", 1, 3)
    assert device.mode.value == 0o666


def test_a_refusal_changes_nothing(cluster, agent):
    pinned = cluster.run("db", 4)
    before = dict(agent.engine.view.ledger.grants.rows)
    assert "only 9 are available" in cluster.refusal("large", 10)
    assert "only 9 are available" not in cluster.refusal(cluster.pods[pinned.pod_id], 14)
    with pytest.raises(Refused):
        cluster.update(pinned, cpu=14)
    agent.restart_agent()
    assert agent.engine.view.ledger.grants.rows == before


def test_growing_keeps_the_cpus_and_shrinking_returns_the_newest(cluster):
    shared, pinned = cluster.run("web", 1, "burstable"), cluster.run("db", 4)
    first = cpus(pinned)
    cluster.update(pinned, cpu=6)
    assert (cpus(pinned) > first, len(cpus(pinned)), quota(pinned)) == (True, 6, 0)
    assert cpus(shared) == POOL - cpus(pinned)
    cluster.update(pinned, cpu=4)
    assert (cpus(pinned), quota(pinned), cpus(shared)) == (first, 0, POOL - first)


def test_a_resize_to_a_fraction_unpins_and_a_whole_number_pins_again(cluster):
    container = cluster.run("db", 2)
    cluster.update(container, cpu=1.5)
    assert (cpus(container), mems(container), quota(container)) == (POOL, "0-1", 150_000)
    cluster.update(container, cpu=2)
    assert (len(cpus(container)), quota(container)) == (2, -1)


def test_someone_elses_cpuset_is_overridden(cluster):
    shared, pinned = cluster.run("web", 1, "burstable"), cluster.run("db", 2)
    for container in shared, pinned:
        before = cpus(container)
        cluster.update(container, cpus="0-15")
        assert cpus(container) == before


def test_cpus_freed_by_an_event_without_a_reply_go_with_the_next_one(cluster, agent):
    shared, pinned = cluster.run("web", 1, "burstable"), cluster.run("db", 2)
    agent.send(protocol.REMOVE, cluster.pods[pinned.pod_id], pinned)
    assert agent.engine.view.has_pending_updates
    cluster.update(shared)
    assert cpus(shared) == POOL
    assert not agent.engine.view.has_pending_updates


def test_a_late_stop_leaves_the_successor_alone(cluster):
    old = cluster.run("db", 2)
    new = cluster.run(cluster.pods[old.pod_id], 2)
    assert cpus(new) == cpus(old)
    cluster.stop(old)
    cluster.update(old, cpu=2)
    assert not cpus(cluster.run("web", 1, "burstable")) & cpus(new)


def test_a_container_that_missed_an_update_while_being_created_gets_it_again(cluster):
    shared = cluster.create(cluster.describe(cluster.run_pod("web", "burstable")))
    del cluster.containers[shared.id]  # the runtime skips ids that it has not stored yet
    pinned = cluster.run("db", 2)
    cluster.containers[shared.id] = shared
    cluster.start(shared)
    cluster.update(pinned)
    assert cpus(shared) == POOL - cpus(pinned)


def test_an_offline_cpu_is_not_granted(host, cluster):
    machines.set_online(host.root, "0-1,4-15")
    assert not cpus(cluster.run("db", 4)) & {2, 3}


def test_a_wrong_configuration_leaves_the_last_good_one_in_force(host, cluster, agent):
    host.configure('[cpu]\nreserved = "0-3"')
    assert cpus(cluster.run("first", 1, "burstable")) == set(range(4, 16))
    host.configure('[cpu]\nreservd = "0"')
    assert cpus(cluster.run("second", 1, "burstable")) == set(range(4, 16))
    agent.restart_agent()
    assert cpus(cluster.run("third", 1, "burstable")) == set(range(4, 16))
    assert "test.toml: cpu.reservd" in agent.environment.source.problem


def test_a_malformed_request_is_refused(cluster, agent):
    assert agent.handlers.handle(protocol.CREATE, b"\xff\xff\xff")[0] == protocol.REFUSED
    assert agent.handlers.handle(30, b"")[0] == protocol.REFUSED
