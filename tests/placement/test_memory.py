"""The choice of memory nodes, and what is charged to them."""

import pytest

from agent.errors import Refusal
from agent.placement import lifecycle
from agent.topology import cpulist
from agent.topology.machine import RAM
from agent.workload import Runtime
from tests.fakes.pure_node import GIB, HUGE, PureNode, altered, cpus, mems, shaped, size

TIERED = altered(
    shaped(), memory={2: 4 * GIB}, types={2: "hbm"}, distances={(1, 2): 13, (0, 2): 23}
)  # fmt: skip


def test_the_hosts_reserve_is_not_charged():
    assert mems(PureNode(toml='memory.reserved = "2Gi"').create(2, memory=15)) == "0-1"
    assert mems(PureNode(toml='memory.reserved_on = { 0 = "2Gi" }').create(2, memory=15)) == "1"


def test_huge_pages_are_charged_apart_and_a_strict_policy_counts_them():
    pure_node = PureNode(altered(shaped(), memory={node: {RAM: 8 * GIB, HUGE: 2 * GIB} for node in (0, 1)}))
    assert [mems(pure_node.ask(2, memory=1, huge=1.5)) for _ in range(2)] == ["0", "1"]
    with pytest.raises(Refusal, match="1024 MiB of hugepages-2Mi on 1 NUMA node, but node 0 has 512 MiB"):
        pure_node.ask(2, huge=1, numa="single-numa-node")
    assert pure_node.ask(2, huge=1).placement.charges == {HUGE: {0: GIB // 2, 1: GIB // 2}}


def test_a_strict_container_may_always_shrink():
    pure_node = PureNode()
    grant = pure_node.ask(4, memory=12, numa="single-numa-node")
    pure_node.config = pure_node.config._replace(memory=pure_node.config.memory._replace(reserved=10 * GIB))
    assert cpus(pure_node.resize(grant, 2, memory=10)) == "0-1"


def test_a_memory_type_draws_the_cpus_to_it():
    grant = PureNode(TIERED).ask(2, memory=2, memory_type="hbm")
    assert (cpus(grant), mems(grant)) == ("8-9", "2")


def test_types_are_charged_in_the_order_given():
    grant = PureNode(TIERED).ask(2, memory=6, memory_type="hbm,dram", numa="single-numa-node")
    assert (mems(grant), grant.placement.charges) == ("1-2", {RAM: {2: 4 * GIB, 1: 2 * GIB}})


def test_widening_keeps_to_the_types():
    pure_node = PureNode(TIERED)
    pure_node.occupy("0-7")
    assert mems(pure_node.ask(2, memory=18, memory_type="dram")) == "0-1"


@pytest.mark.parametrize(
    ("kind", "message"),
    [("pmem", "this node has none; use dram or hbm"), ("hbm", "they have 4096 MiB in all")],
)
def test_a_type_that_cannot_serve(kind, message):
    with pytest.raises(Refusal, match=message):
        PureNode(TIERED).ask(2, memory=6, memory_type=kind)


def test_preferred_memory_may_spill_anywhere_if_the_runtime_takes_a_policy():
    grant = PureNode(runtime=Runtime("containerd", "2.3.0")).ask(2, memory=1, memory_policy="preferred")
    assert (mems(grant), cpulist.render(grant.placement.preferred)) == ("0-1", "0")
    grant = PureNode().ask(2, memory=1, memory_policy="preferred")
    assert (mems(grant), "containerd 2.3" in grant.notes[0]) == ("0", True)


def test_a_resize_leaves_huge_pages_where_they_are():
    pure_node = PureNode(altered(shaped(), memory={node: {RAM: 8 * GIB, HUGE: 4 * GIB} for node in (0, 1)}))
    pure_node.occupy("8-14")
    first, second = (pure_node.ask(2, memory=1, huge=4) for _ in range(2))
    pure_node.stop(first)
    grown = lifecycle.resize(pure_node.pools, pure_node.ledger, second, size(3, 1, 4), size(0))
    assert (mems(grown), grown.placement.charges[HUGE]) == ("0-1", {1: 4 * GIB})
