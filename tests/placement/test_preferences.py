"""What `prefer` changes beyond one search: in pod scope, layouts, restarts and on large machines."""

import pytest

from tests.fakes.pure_node import PureNode, asking, cpus, mems, picked, pod, shaped, size

POOL = 'device_pools.nic.devices = ["/dev/nic*"]'


def with_nics(count, per_switch, machine=None):
    node = PureNode(machine, POOL)
    for number in range(count):
        node.host.plug(
            f"/dev/nic{number}", number * len(node.machine.nodes) // count, f"s{number // per_switch}"
        )
    return node


@pytest.mark.parametrize(
    "more",
    [{}, {"numa_scope": "pod"}, {"numa": "single-numa-node"}, {"align": "cache"}, {"cores": "spread"}],
    ids=str,
)
def test_containers_that_prefer_empty_nodes_each_get_another(more):
    node = PureNode(shaped(2, 32, nodes=4, caches=8))
    assert sorted(mems(node.ask(4, prefer="empty-nodes", **more)) for _ in range(8)) == list("01234567")


def test_the_capacity_that_is_kept_for_a_pod_counts_as_used():
    node, asks = PureNode(), asking(prefer="empty-nodes", numa_scope="pod")
    assert [mems(node.create(0.5, pod(name, asks, total=size(3)))) for name in "ab"] == ["0", "1"]


def test_the_emptiest_of_many_nodes_are_found_for_a_request_that_needs_several():
    node = PureNode(shaped(16, 4))
    for number in {*range(16)} - {3, 9, 14}:
        node.occupy(str(8 * number))
    assert mems(node.ask(18, prefer="empty-nodes")) == "3,9,14"


def test_empty_nodes_do_not_draw_a_container_from_its_devices_or_its_former_cpus():
    node, of = with_nics(1, 1), pod("p", asking(prefer="empty-nodes"))
    first = node.create(2, of)
    node.stop(first)
    assert mems(node.ask(2, prefer="empty-nodes", device_pools="nic")) == "0"
    assert mems(node.ask(2, prefer="empty-nodes", has=[node.host.plug("/dev/gpu", 0)])) == "0"
    assert cpus(node.create(2, of)) == cpus(first) == "0-1"


@pytest.mark.parametrize(
    ("count", "more", "expected"),
    [
        (2, {}, ["nic0", "nic4"]),
        (0.5, {}, ["nic0", "nic4"]),
        (0.5, {"numa_scope": "pod"}, ["nic0", "nic4"]),
        (2, {"numa": "single-numa-node"}, ["nic0", "nic2"]),
        (0.5, {"numa": "restricted", "numa_scope": "pod"}, ["nic0", "nic2"]),
    ],
)
def test_far_devices_share_as_little_as_the_policy_allows(count, more, expected):
    node = with_nics(8, 2)
    grant = node.ask(count, device_pools="nic=2", prefer="far-devices", **more)
    assert picked(grant) == expected
    assert "highest cost between them" in node.reasons(grant)[-1]


def test_a_restart_gets_its_devices_back_although_farther_ones_are_free_now():
    node, of = with_nics(4, 2), pod("p", asking(device_pools="nic=2", prefer="far-devices"))
    other = node.ask(2, device_pools="nic=2")
    node.stop(first := node.create(2, of))
    node.remove_pod(node.pods[other.uid])
    assert picked(node.create(2, of)) == picked(first) == ["nic2", "nic3"]


@pytest.mark.parametrize(
    ("devices", "per_switch", "wanted", "numa", "nodes"),
    [(64, 4, 4, "best-effort", 4), (64, 4, 4, "single-numa-node", 1), (1024, 2, 128, "best-effort", 4)],
)
def test_far_devices_are_found_in_a_large_pool(devices, per_switch, wanted, numa, nodes):
    grant = with_nics(devices, per_switch, shaped(4)).ask(
        2, device_pools=f"nic={wanted}", prefer="far-devices", numa=numa
    )
    sites = [device.site for device in grant.placement.devices]
    assert (len({site.node for site in sites}), len({site.path[:2] for site in sites})) == (nodes, wanted)


def test_a_device_on_a_node_where_it_cannot_be_aligned_adds_no_node():
    node = PureNode(shaped(2, 64, nodes=4, caches=16))
    for cache in range(0, 256, 8):
        if cache not in (120, 128, 136):
            node.occupy(str(cache))
    grant = node.ask(16, align="cache", has=[node.host.plug("/dev/gpu", 0)])
    assert (cpus(grant), mems(grant)) == ("128-143", "4")
