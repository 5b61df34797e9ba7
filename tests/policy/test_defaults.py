"""What containers get with no annotations, and from the pools that they can name."""

import pytest

from agent.errors import Refusal
from agent.topology import cpulist
from agent.topology.machine import RAM
from tests.fakes.pure_node import GIB, HUGE, PureNode, altered, asking, cpus, mems, pod, shaped

ALLOW = 'cpu.allow = ["isolated", "reserved", "untouched"]\n'


def test_whole_cores_on_one_node_with_its_memory():
    pure_node = PureNode(shaped(adjacent=False))
    grant = pure_node.create(4)
    assert (cpus(grant), mems(grant), pure_node.shared) == ("0-1,8-9", "0", "2-7,10-15")


def test_the_fullest_node_that_fits_is_used():
    pure_node = PureNode()
    pure_node.occupy("8-11")
    assert cpus(pure_node.create(4)) == "12-15"


def test_fewest_caches_outrank_whole_cores():
    pure_node = PureNode(shaped(1, 8, caches=2))
    pure_node.occupy("0,2,4,6,8-13")
    assert cpus(pure_node.create(4)) == "1,3,5,7"


def test_an_odd_cpu_goes_on_a_core_that_is_split_already():
    pure_node = PureNode(toml='cpu.reserved = "4"')
    assert cpus(pure_node.create(3)) == "0-1,5"


def test_a_large_request_takes_the_closest_nodes():
    pure_node = PureNode(shaped(2, 4, nodes=2, caches=2))
    pure_node.occupy("0-3")
    grant = pure_node.create(6)
    assert (cpus(grant), mems(grant)) == ("8-13", "2-3")


def test_performance_cores_go_first():
    assert not PureNode(shaped(2, 2, 1, efficient=2)).create(2).cpus & 0b1100


def test_offline_cpus_are_never_granted():
    pure_node = PureNode(altered(shaped(), offline="1-6"))
    assert cpus(pure_node.create(4)) == "8-11"


def test_many_nodes_and_cpu_numbers_past_1024():
    pure_node = PureNode(shaped(16, 64, nodes=4, caches=4))
    first, second = pure_node.create(1100), pure_node.create(64)
    assert (first.cpus.bit_count(), first.placement.mems.bit_count()) == (1100, 35)
    assert (second.cpus & first.cpus, second.placement.mems.bit_count()) == (0, 2)


def test_a_node_without_memory_borrows_the_nearest():
    pure_node = PureNode(altered(shaped(2, 4, nodes=2), memory={2: 0}))
    pure_node.occupy("0-7,12-14")
    grant = pure_node.create(4)
    assert (cpus(grant), mems(grant)) == ("8-11", "3")


def test_memory_widens_to_the_nearest_node_when_limits_outgrow_one():
    pure_node = PureNode(shaped(2, 4, nodes=2))
    grant = pure_node.create(2, memory=20)
    assert (mems(grant), grant.placement.charges) == ("0-1", {RAM: {0: 16 * GIB, 1: 4 * GIB}})


def test_limits_pinned_on_a_node_send_the_next_container_elsewhere_until_they_stop():
    pure_node = PureNode()
    first = pure_node.create(2, memory=12)
    assert mems(pure_node.create(2, memory=12)) == "1"
    assert mems(pure_node.create(2, memory=6)) == "0-1"
    pure_node.stop(first)
    assert mems(pure_node.create(2, memory=10)) == "0"


def test_huge_pages_draw_a_container_to_their_node():
    pure_node = PureNode(altered(shaped(), memory={1: {RAM: 8 * GIB, HUGE: 2 * GIB}}))
    assert cpus(pure_node.create(2, huge=1)) == "8-9"
    pure_node.occupy("10-15")
    grant = pure_node.create(2, huge=1)
    assert (cpus(grant), mems(grant)) == ("0-1", "0-1")


def test_limits_beyond_the_machine_get_every_node():
    assert mems(PureNode().create(2, memory=100)) == "0-1"


def test_a_profile_can_leave_memory_unbound():
    grant = PureNode(toml="profiles.loose.bind_memory = false").ask(2, memory=1, profile="loose")
    assert (cpus(grant), mems(grant), grant.placement.charges) == ("0-1", "", {})


@pytest.mark.parametrize(("request_", "guaranteed"), [(1.5, True), (0, True), (2, False)])
def test_every_other_container_gets_the_shared_pool(request_, guaranteed):
    pure_node = PureNode(altered(shaped(), isolated="14-15", offline="13"), 'cpu.reserved = "0-1"')
    grant = pure_node.create(request_, pod(guaranteed=guaranteed))
    assert (pure_node.cpuset(grant), mems(grant)) == ("2-12", "")
    pure_node.occupy("2-5")
    assert pure_node.cpuset(grant) == "6-12"


def test_the_shared_pool_keeps_its_minimum_and_a_refusal_changes_nothing():
    pure_node = PureNode(toml="cpu.min_shared = 4")
    pure_node.create(10)
    before = pure_node.snapshot()
    with pytest.raises(
        Refusal, match=r"asks for 3 exclusive CPUs, but only 2 .*min_shared = 4.*request fewer"
    ):
        pure_node.create(3)
    assert pure_node.snapshot() == before
    pure_node.create(2)
    assert cpulist.parse(pure_node.shared).bit_count() == 4


def test_with_no_pool_left_the_reserved_cpus_are_shared_and_the_isolated_pinned():
    pure_node = PureNode(altered(shaped(), isolated="2-15"), 'cpu.reserved = "0-1"')
    assert (cpus(pure_node.create(14)), pure_node.shared) == ("2-15", "0-1")


def test_with_every_cpu_reserved_nothing_is_pinned():
    pure_node = PureNode(toml='cpu.reserved = "0-15"')
    assert pure_node.cpuset(pure_node.create(0.5)) == "0-15"
    with pytest.raises(Refusal, match=r"all of this node's CPUs are reserved; shrink cpu\.reserved"):
        pure_node.create(1)


def test_named_pools():
    pure_node = PureNode(altered(shaped(), isolated="12-15"), ALLOW + 'cpu.reserved = "0-1"')
    assert pure_node.cpuset(pure_node.ask(2, cpus="reserved")) == "0-1"
    assert pure_node.cpuset(pure_node.ask(2, cpus="shared")) == "2-11"
    assert pure_node.cpuset(pure_node.ask(2, cpus="untouched")) == ""
    assert pure_node.cpuset(pure_node.ask(4, cpus="isolated")) == "12-15"
    with pytest.raises(Refusal, match="1 isolated CPU, but only 0"):
        pure_node.ask(1, cpus="isolated")
    assert (
        cpus(pure_node.create(2, pod("p", {"prefer-isolated-cpus.resource-policy.nri.io": "true"}))) == "8-9"
    )


@pytest.mark.parametrize(("pool", "remedy"), [("reserved", r"set cpu\.reserved"), ("isolated", "isolcpus=")])
def test_a_pool_that_the_node_lacks(pool, remedy):
    with pytest.raises(Refusal, match=remedy):
        PureNode(toml=ALLOW).ask(2, cpus=pool)


@pytest.mark.parametrize("policy", ["restricted", "single-numa-node"])
def test_strict_policies_refuse_what_best_effort_spreads(policy):
    pure_node = PureNode()
    pure_node.occupy("0-4,8-13")
    with pytest.raises(Refusal, match=f"on 1 NUMA node, but node 0 has 3, node 1 has 2 free.*numa={policy}"):
        pure_node.ask(4, numa=policy)
    assert mems(pure_node.ask(4, numa="best-effort")) == "0-1"


def test_restricted_allows_as_many_nodes_as_an_empty_machine_would_need():
    assert mems(PureNode().ask(10, numa="restricted")) == "0-1"
    assert mems(PureNode().ask(2, memory=20, numa="restricted")) == "0-1"
    with pytest.raises(Refusal, match="10 exclusive CPUs on 1 NUMA node"):
        PureNode().ask(10, numa="single-numa-node")
    with pytest.raises(Refusal, match=r"20480 MiB of memory on 1 NUMA node, but node 0 has 16384 MiB"):
        PureNode().create(2, pod("p", asking(numa="single-numa-node")), memory=20)
