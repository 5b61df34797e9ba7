"""CPUs that go offline under a container."""

from agent.placement import hotplug
from tests.fakes.pure_node import PureNode, altered, asking, cpus, pod, shaped


def without(offline):
    return altered(shaped(), offline=offline)


def test_a_lost_cpu_is_replaced_nearby_and_nothing_else_moves():
    rig = PureNode()
    hit, other = rig.create(4), rig.create(2)
    (mended,) = rig.hotplug(without("3"))
    assert (mended.id, cpus(mended), mended.needs_update) == (hit.id, "0-2,6", True)
    assert (rig.current(other), mended.notes) == (other, ("CPU 3 went offline, so it got 6",))
    assert not rig.hotplug(shaped())


def test_whole_cores_stay_whole():
    rig = PureNode()
    rig.ask(4, cores="whole")
    assert cpus(rig.hotplug(without("3"))[0]) == "0-1,4-5"


def test_what_cannot_be_replaced_is_reported_and_given_back_on_return():
    rig = PureNode()
    grant = rig.ask(8, numa="single-numa-node")
    rig.hotplug(without("3"))
    assert rig.cpuset(grant) == "0-2,4-7"
    assert "CPU 3 went offline and cannot be replaced" in rig.problems()[0]
    assert not rig.hotplug(without("3"))
    assert len(rig.hotplug(shaped())) == 1
    assert (rig.cpuset(grant), rig.shared, rig.problems()) == ("0-7", "8-15", [])


def test_the_repair_follows_when_cpus_are_freed():
    rig = PureNode()
    grant, other = rig.create(2), rig.create(13)
    rig.hotplug(without("0-1"))
    assert rig.cpuset(grant) == rig.shared
    rig.stop(other)
    assert rig.hotplug(without("0-1"))[0].cpus.bit_count() == 2
    assert not hotplug.is_due(rig.pools, rig.ledger)


def test_a_lenient_pod_whose_node_goes_offline_moves():
    rig = PureNode()
    rig.create(2, pod("a", asking(numa_scope="pod")))
    assert cpus(rig.hotplug(without("0-7"))[0]) == "8-9"


def test_the_loss_of_the_last_shared_cpu_is_reported():
    rig = PureNode()
    rig.create(15)
    rig.hotplug(without(rig.shared))
    assert "every online CPU is pinned" in rig.problems()[0]


def test_losing_an_idle_sibling_moves_nothing():
    rig = PureNode()
    grant = rig.ask(4, smt="off")
    rig.hotplug(without("1"))
    assert (rig.cpuset(grant), rig.problems()) == ("0,2", [])
