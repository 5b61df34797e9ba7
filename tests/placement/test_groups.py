"""The plan: from CPU groups to cpusets."""

import pytest

from agent.placement import groups
from agent.placement.groups import CpuGroup, Location
from agent.placement.pools import Pools
from agent.topology.cpulist import parse, render
from tests.fakes.pure_node import PureNode, altered, shaped

POOLS = Pools.of(shaped(), reserved=parse("0-1"))
SLICES = ("/kubepods/burstable",)


def group(key, owned="", idle="", within="", **more):
    return CpuGroup(key, "shared", Location(parse(owned), parse(idle), within=parse(within)), **more)


def rendered(masks):
    return {key: render(mask) for key, mask in masks.items()}


def test_each_group_runs_on_its_own_cpus_or_on_what_is_left_of_its_pool():
    plan = groups.plan(
        POOLS,
        [
            group("pinned", "2-3"),
            group("without smt", "4-7", idle="5,7"),
            group("plus shared", "8-9", plus_shared=True),
        ],
        (),
    )
    assert rendered(plan.cpusets) == {
        "shared": "10-15",
        "reserved": "0-1",
        "untouched": "",
        "pinned": "2-3",
        "without smt": "4,6",
        "plus shared": "8-15",
    }
    following = [key for key, each in plan.groups.items() if each.follows_pool]
    assert following == ["shared", "reserved", "plus shared"]


@pytest.mark.parametrize(("millicpus", "expected"), [(2000, "6-7"), (2001, "6-15")])
def test_a_group_stays_on_its_nodes_while_they_have_what_it_requests(millicpus, expected):
    plan = groups.plan(POOLS, [group("pinned", "2-5"), group("near", within="0", millicpus=millicpus)], ())
    assert render(plan.cpusets["near"]) == expected


def test_a_group_whose_cpus_are_all_offline_runs_on_its_pool():
    pools = Pools.of(altered(shaped(), offline="2-3"), reserved=parse("0-1"))
    assert render(groups.plan(pools, [group("pinned", "2-3")], ()).cpusets["pinned"]) == "4-15"


def test_below_a_slice_the_lists_stay_while_the_slice_loses_the_pinned_cpus():
    before, after = (groups.plan(POOLS, each, SLICES) for each in ([], [group("pinned", "2-3")]))
    assert (
        rendered(after.below_slices) == rendered(before.below_slices) == {"shared": "2-15", "reserved": "0-1"}
    )
    assert (render(before.off_slices), render(after.off_slices)) == ("", "2-3")
    assert after.pool_cpusets.below_slices == before.pool_cpusets.below_slices
    assert after.pool_cpusets.direct != before.pool_cpusets.direct


def test_a_member_of_a_pool_comes_and_goes_with_no_new_plan(monkeypatch):
    node = PureNode()
    pools = node.pools
    monkeypatch.setattr(PureNode, "pools", pools)  # the same object for each event, as in the agent
    plan = node.ledger.plan(pools)
    node.stop(node.create(0.5))
    assert node.ledger.plan(pools) is plan
    pinned = node.create(2)
    assert node.ledger.plan(pools).asks_other_host_writes(plan)
    node.stop(pinned)
    assert not node.ledger.plan(pools).asks_other_host_writes(plan)
