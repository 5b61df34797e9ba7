"""Examples with named pools and locality."""

import pytest

from tests.harm.example import BARE, CRIO, V1, guaranteed, pod, total
from tests.harm.kernel_files import NODES, parse
from tests.harm.manifests import GVISOR, KATA, Resources
from tests.harm.node import Pool
from tests.harm.relay import AWAY, DISCARDED, SILENT

MEMBER = {"settings": {"cpu-pool": "batch"}}
PINNED_OR_MEMBER = {"settings": {"cpu-pool": "batch", "cpus": "exclusive"}}
LOCAL = {"settings": {"locality": "numa-node"}}


def test_a_member_returns_to_its_removed_pool_after_a_lost_checkpoint(on):
    node = on()
    node.set_pools(batch=Pool())
    node.add(pod(more=MEMBER, app=guaranteed(2000)))
    node.set_pools()
    node.lose_checkpoint()
    node.set_pools(batch=Pool())
    assert (node["app"].cpus, node.reasons) == (node.pools["batch"], [])


def test_empty_pools_keep_their_cpus_after_a_lost_checkpoint(on):
    node = on()
    node.set_pools(media=Pool(min=1, max=1))
    node.set_pools(batch=Pool(min=1, max=1), media=Pool(min=1, max=1))
    before = node.pools
    node.lose_checkpoint()
    assert node.pools == before


def test_a_pool_is_not_taken_for_pod_cpus(on):
    node = on()
    node.set_pools(batch=Pool())
    node.add(pod(more=PINNED_OR_MEMBER, a=guaranteed(500), b=guaranteed(1500)))
    node.lose_checkpoint()
    assert (node.pinned, "pod_cpus_missing" in node.reasons) == ({"a": 0, "b": 0}, False)


def test_a_member_as_large_as_its_pool_is_not_taken_for_a_pinned_container(on):
    node = on()
    node.set_pools(batch=Pool())
    node.add(pod(more=PINNED_OR_MEMBER, app=guaranteed(2000)), AWAY)
    node.lose_checkpoint()
    assert (node["app"].cpus, node["app"].quota) == (node.pools["batch"], 2000)


def test_a_local_container_as_large_as_its_unit_is_not_taken_for_a_pinned_one(on):
    node = on()
    node.add(pod(more=LOCAL, app=guaranteed(8000)), AWAY)
    node.lose_checkpoint()
    assert (node["app"].cpus, node["app"].quota) == (NODES[1], 8000)


def test_a_virtual_container_without_a_quota_is_adopted_where_its_sandbox_runs(on):
    node = on(V1)
    node.add(pod("first", more=LOCAL, app=Resources(2000)))
    node.add(pod(more=LOCAL | {"handler": GVISOR}, app=BARE), AWAY)
    node.add(pod("other", more=LOCAL, app=Resources(4000)))
    before = node["app"]
    node.lose_checkpoint()
    assert (node["app"], before.cpus < node.shared) == (before, True)


@pytest.mark.parametrize("loses_checkpoint", [False, True])
def test_a_virtual_pod_is_widened_as_a_whole(on, loses_checkpoint):
    node = on(V1)
    node.add(pod(more=LOCAL | {"handler": KATA}, a=Resources(1000, 2000), b=Resources(2000)))
    node.set_pools(batch=Pool(parse("8-13")))
    if loses_checkpoint:
        node.lose_checkpoint()
    assert (node["a"].cpus, node.reasons) == (node.shared, ["group_widened"] * 2)


def test_a_pods_own_request_counts_once_when_it_is_narrowed(on):
    node = on()
    node.add(pod(pod_level=total(2500), more=LOCAL, a=BARE, b=BARE))
    node.set_pools(batch=Pool(parse("8-13")))
    node.set_pools(batch=Pool(parse("8-12")))
    assert node["a"].cpus == node["b"].cpus == parse("13-15")


def test_a_pods_own_request_counts_once_under_pod_scope(on):
    node = on()
    node.set_pools(batch=Pool(parse("8-15")))
    node.add(pod(more=LOCAL, app=Resources(2000)))
    node.add(pod("scoped", total(2500), {"settings": {"numa-scope": "pod"}}, a=BARE, b=BARE))
    node.set_pools()
    assert (node["app"].cpus, node.reasons) == (parse("2-7"), [])


def test_a_local_container_is_widened_although_the_reply_is_discarded(on):
    node = on(CRIO)
    node.add(pod(more=LOCAL, app=Resources(7500)))
    node.add(pod("pinned", more={"settings": {"numa-spread": "all"}}, app=guaranteed(2000)), DISCARDED)
    assert node["app"].cpus == node.shared


def test_a_local_container_starts_without_the_agent_and_is_narrowed_afterwards(on):
    node = on()
    node.add(pod(more=LOCAL, app=Resources(500)), SILENT)
    assert node["app"].cpus == NODES[1]


def test_a_discarded_reply_does_not_leave_a_new_member_on_too_few_cpus(on):
    node = on()
    node.set_pools(batch=Pool())
    node.add(pod(more=MEMBER, app=Resources(1000)))
    node.add(pod("other", more=MEMBER, app=Resources(1000)))
    node.resize(pod("other", more=MEMBER, app=Resources(1500)), DISCARDED)
    node.resize(pod(more=MEMBER, app=Resources(2000)))
    assert len(node["app"].cpus) == 4


def test_a_discarded_reply_does_not_leave_a_shared_container_in_a_pool(on):
    node = on()
    node.set_pools(batch=Pool())
    node.add(pod(more=MEMBER, app=Resources(2000)))
    node.add(pod("other", more=PINNED_OR_MEMBER, app=guaranteed(2000)))
    node.resize(pod("other", more=PINNED_OR_MEMBER, app=guaranteed(1500)), DISCARDED)
    assert (len(node["app"].cpus), node["app"].cpus & node.shared) == (4, frozenset())


def test_a_pinned_container_that_is_resized_unseen_joins_a_full_pool(on):
    node = on()
    node.set_pools(batch=Pool(max=1))
    node.add(pod(more=PINNED_OR_MEMBER, app=guaranteed(1000)))
    node.resize(pod(more=PINNED_OR_MEMBER, app=guaranteed(1500)), AWAY)
    assert node["app"].cpus == node.pools["batch"] | node.shared


def test_a_container_that_is_adopted_on_the_cpus_of_a_discarded_resize_gets_its_pods_unit(on):
    node = on()
    node.add(pod(more=LOCAL, a=guaranteed(500), b=guaranteed(1500)))
    node.resize(pod(more=LOCAL, a=guaranteed(500), b=guaranteed(2000)), DISCARDED)
    node.lose_checkpoint()
    assert node["a"].cpus == node["b"].cpus


def test_a_member_beside_a_pinned_container_is_not_taken_for_one_on_pod_cpus(on):
    node = on()
    node.set_pools(batch=Pool(min=4))
    node.add(pod(more=PINNED_OR_MEMBER, a=guaranteed(1500), b=guaranteed(1500), own=guaranteed(1000)))
    node.lose_checkpoint()
    assert (node.pinned, node["a"].cpus) == ({"a": 0, "b": 0, "own": 1}, node.pools["batch"])
