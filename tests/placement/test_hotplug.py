"""CPUs that go offline under a container."""

from agent.placement import hotplug
from tests.fakes.pure_node import PureNode, altered, asking, cpus, pod, shaped


def without(offline):
    return altered(shaped(), offline=offline)


def test_a_lost_cpu_is_replaced_nearby_and_nothing_else_moves():
    pure_node = PureNode()
    hit, other = pure_node.create(4), pure_node.create(2)
    (repaired,) = pure_node.hotplug(without("3"))
    assert (repaired.id, cpus(repaired), repaired.needs_update) == (hit.id, "0-2,6", True)
    assert (pure_node.current(other), repaired.notes) == (other, ("CPU 3 went offline, so it got 6",))
    assert not pure_node.hotplug(shaped())


def test_whole_cores_stay_whole():
    pure_node = PureNode()
    pure_node.ask(4, cores="whole")
    assert cpus(pure_node.hotplug(without("3"))[0]) == "0-1,4-5"


def test_what_cannot_be_replaced_is_reported_and_given_back_on_return():
    pure_node = PureNode()
    grant = pure_node.ask(8, numa="single-numa-node")
    pure_node.hotplug(without("3"))
    assert pure_node.cpuset(grant) == "0-2,4-7"
    assert "CPU 3 went offline and cannot be replaced" in pure_node.problems()[0]
    assert not pure_node.hotplug(without("3"))
    assert len(pure_node.hotplug(shaped())) == 1
    assert (pure_node.cpuset(grant), pure_node.shared, pure_node.problems()) == ("0-7", "8-15", [])


def test_the_repair_follows_when_cpus_are_freed():
    pure_node = PureNode()
    grant, other = pure_node.create(2), pure_node.create(13)
    pure_node.hotplug(without("0-1"))
    assert pure_node.cpuset(grant) == pure_node.shared
    pure_node.stop(other)
    assert pure_node.hotplug(without("0-1"))[0].cpus.bit_count() == 2
    assert not hotplug.is_due(pure_node.pools, pure_node.ledger)


def test_a_lenient_pod_whose_node_goes_offline_moves():
    pure_node = PureNode()
    pure_node.create(2, pod("a", asking(numa_scope="pod")))
    assert cpus(pure_node.hotplug(without("0-7"))[0]) == "8-9"


def test_the_loss_of_the_last_shared_cpu_is_reported():
    pure_node = PureNode()
    pure_node.create(15)
    pure_node.hotplug(without(pure_node.shared))
    assert "every online CPU is pinned" in pure_node.problems()[0]


def test_losing_an_idle_sibling_moves_nothing():
    pure_node = PureNode()
    grant = pure_node.ask(4, smt="off")
    pure_node.hotplug(without("1"))
    assert (pure_node.cpuset(grant), pure_node.problems()) == ("0,2", [])
