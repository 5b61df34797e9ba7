"""Device locality and device pools."""

import pytest

from agent.doors.nri import translate
from agent.errors import Refusal
from agent.gen import nri_pb2 as nri
from agent.host.locator import HostLocator
from agent.policy import device_pools
from agent.topology import costs
from agent.topology.costs import Site
from agent.workload import DeviceNode
from tests.fakes import machines
from tests.fakes.pure_node import GIB, PureNode, altered, asking, cpus, mems, picked, pod, shaped

POOLS = """
devices.allow = ["/dev/*"]
device_pools.gpu.devices = ["/dev/gpu*"]
device_pools.nic = { devices = ["/dev/nic*"], namespaces = ["default"] }
"""
PORT = "pci0000:80/0000:80:01.0"


@pytest.fixture
def pure_node():
    """Two GPUs on each node, and a NIC behind the last one's switch."""
    pure_node = PureNode(toml=POOLS)
    for number in range(4):
        pure_node.host.plug(f"/dev/gpu{number}", number // 2, f"switch{number}")
    pure_node.host.plug("/dev/nic0", 1, "switch3")
    return pure_node


def test_cpus_and_memory_follow_the_kubelets_devices_unless_numa_is_none(pure_node):
    vfio = pure_node.host.plug("/dev/vfio/7", 1)
    assert [mems(pure_node.ask(2, has=[vfio], numa=numa)) for numa in ("none", "best-effort")] == ["0", "1"]


def test_cpus_follow_annotated_devices_and_the_pods_nics(pure_node):
    pure_node.host.plug("/dev/fpga", 1)
    pure_node.host.nics_by_netns["/run/netns/a"] = (Site("net1", 1),)
    assert mems(pure_node.ask(8, devices="/dev/fpga")) == "1"
    pure_node.remove_pod(pure_node.pods["pod0"])
    assert mems(pure_node.create(2, pod("a", netns="/run/netns/a"))) == "1"


def test_a_privileged_containers_devices_say_nothing(pure_node):
    every = [pure_node.host.plug("/dev/vfio/7", 1), DeviceNode("/dev/kmsg", "c", 1, 11)]
    assert mems(pure_node.ask(2, has=every)) == "0"


def test_a_device_on_a_node_without_cpus_is_served_by_the_nearest():
    pure_node = PureNode(altered(shaped(), memory={2: GIB}, distances={(1, 2): 13}))
    assert cpus(pure_node.ask(2, has=[pure_node.host.plug("/dev/cxl0", 2)], numa="single-numa-node")) == "8-9"


def test_a_strict_policy_names_the_devices_in_its_way(pure_node):
    has = [pure_node.host.plug(f"/dev/vfio/{node}", node) for node in (0, 1)]
    with pytest.raises(
        Refusal, match=r"with its devices, but /dev/vfio/0 is on node 0, /dev/vfio/1 is on node 1"
    ):
        pure_node.ask(2, has=has, numa="single-numa-node")
    assert mems(pure_node.ask(2, has=has, numa="restricted")) == "0-1"
    pure_node.occupy("8-15")
    with pytest.raises(Refusal, match="what is left of nic is on node 1, node 1 has 0 free"):
        pure_node.ask(2, device_pools="nic", numa="single-numa-node")


def test_the_closest_set_is_picked_and_held_until_its_container_stops(pure_node):
    first = pure_node.ask(2, device_pools="gpu,nic")
    assert (picked(first), mems(first)) == (["gpu3", "nic0"], "1")
    assert picked(pure_node.ask(0.5, device_pools="gpu=2")) == ["gpu0", "gpu1"]
    with pytest.raises(Refusal, match="2 devices of pool gpu, but other containers hold 3 of its 4"):
        pure_node.ask(2, device_pools="gpu=2")
    pure_node.stop(first)
    assert picked(pure_node.ask(2, device_pools="gpu=2")) == ["gpu2", "gpu3"]


def test_a_configured_link_outweighs_the_tree():
    pure_node = PureNode(toml=POOLS + 'device_links.nvlink.between = ["/dev/gpu[02]"]')
    for number in range(3):
        pure_node.host.plug(f"/dev/gpu{number}", 0, f"switch{number // 2}")
    assert picked(pure_node.ask(2, device_pools="gpu=2")) == ["gpu0", "gpu2"]


@pytest.mark.parametrize("sizes", [(2, 4, 1.5), (0.5, 2)])
def test_picked_devices_stay_through_resizes(pure_node, sizes):
    grant = pure_node.ask(sizes[0], device_pools="nic")
    for count in sizes[1:]:
        resized = pure_node.resize(grant, count)
        assert (picked(resized), mems(resized)) == (["nic0"], "1" if count % 1 == 0 else "")


def test_large_pools_still_give_a_set_behind_one_switch():
    pure_node = PureNode(shaped(2, 64, nodes=2), POOLS)
    for number in range(64):
        for kind in "gpu", "nic":
            pure_node.host.plug(f"/dev/{kind}{number}", number % 4, f"switch{number % 16}")
    pure_node.occupy("0-191")
    grant = pure_node.ask(8, device_pools="gpu=4,nic=2", numa="single-numa-node")
    assert (len(picked(grant)), len({m.site.path[:2] for m in grant.placement.devices}), mems(grant)) == (
        6,
        1,
        "3",
    )


def test_pools_that_overlap_never_give_a_device_twice():
    pure_node = PureNode(toml=POOLS + 'device_pools.first.devices = ["/dev/gpu0"]')
    for number in range(2):
        pure_node.host.plug(f"/dev/gpu{number}", 0)
    with pytest.raises(Refusal, match="pools gpu and first share devices"):
        pure_node.ask(2, device_pools="gpu=2,first")
    assert picked(pure_node.ask(2, device_pools="gpu,first")) == ["gpu0", "gpu1"]


@pytest.mark.parametrize(
    ("settings", "namespace", "message"),
    [
        ({"device_pools": "fpga"}, "default", "names pool 'fpga', which this node lacks; use gpu or nic"),
        ({"device_pools": "gpu=5"}, "default", "but this node has 4"),
        ({"device_pools": "gpu=0"}, "default", "a count from 1"),
        ({"device_pools": "nic"}, "other", "not open to namespace 'other'"),
        ({"devices": "/dev/gpu0"}, "default", "belongs to pool gpu"),
    ],
)
def test_wrong_requests(pure_node, settings, namespace, message):
    with pytest.raises(Refusal, match=message):
        pure_node.create(2, pod("a", asking(**settings), namespace=namespace))


def test_costs_rise_with_each_level_of_the_tree():
    here = Site("a", 0, ("root", "port", "switch", "a"))
    others = [
        Site("b", 0, ("root", "port", "switch", "b")),
        Site("b", 0, ("root", "other", "switch", "b")),
        Site("b", 0, ("second", "port", "switch", "b")),
        Site("b", 1, ("third", "port", "switch", "b")),
    ]
    assert [costs.between(shaped(), here, other) for other in others] == [2, 6, 18, 29]


def test_sysfs_places_plain_vfio_and_nvidia_devices(tmp_path):
    machines.write_pci(tmp_path, PORT, 1, group=7)
    machines.write_pci(tmp_path, f"{PORT}/0000:81:00.0", -1, char="231:192", group=7)
    machines.put(tmp_path, "proc/driver/nvidia/gpus/0000:81:00.0/information", "Device Minor: \t 3")
    locator, path = HostLocator(str(tmp_path)), (*PORT.split("/"), "0000:81:00.0")
    for name, major, minor in ("infiniband/uverbs0", 231, 192), ("vfio/7", 243, 0), ("nvidia3", 195, 3):
        assert locator.site(DeviceNode(f"/dev/{name}", "c", major, minor)) == Site(f"/dev/{name}", 1, path)
    for name, major, minor in ("fuse", 10, 229), ("nvidiactl", 195, 255), ("vfio/8", 243, 1):
        assert locator.site(DeviceNode(f"/dev/{name}", "c", major, minor)) is None


def test_an_odd_numa_node_file_gives_an_unknown_node(tmp_path):
    machines.put(machines.write_pci(tmp_path, PORT, 0, char="1:2"), "numa_node", "?")
    assert HostLocator(str(tmp_path)).site(DeviceNode("/dev/x", "c", 1, 2)).node == costs.UNKNOWN_NODE


def test_a_namespace_is_entered_only_when_some_nic_is_in_another_one(tmp_path, monkeypatch):
    from agent.host import nics

    function = machines.write_pci(tmp_path, PORT, 1)
    machines.put(function, "class", "0x020000")
    (function / "net/eth1").mkdir(parents=True)
    monkeypatch.setattr(nics, "read", lambda netns: [nics.Nic("net1", "pci", "0000:80:01.0")])
    locator = HostLocator(str(tmp_path))
    assert locator.nics("/run/netns/a") == ()
    (function / "net/eth1").rmdir()
    assert [(site.name, site.node) for site in locator.nics("/run/netns/a")] == [("net1", 1)]
    assert locator.nics("/proc/self/ns/net") == ()


def test_a_namespace_that_is_gone_gives_no_nics(tmp_path, caplog):
    from agent.host import nics

    assert nics.read(str(tmp_path / "gone")) == []
    assert "placed without them" in caplog.text


def test_a_restarted_container_gets_its_device_back_unless_another_pod_needs_it(pure_node):
    of = pod("p", asking(device_pools="gpu"))
    first = pure_node.create(2, of)
    pure_node.stop(first)
    assert picked(first)[0] not in picked(pure_node.ask(2, device_pools="gpu=3"))
    again = pure_node.create(2, of)
    assert (cpus(again), picked(again)) == (cpus(first), picked(first))
    pure_node.stop(again)
    assert picked(pure_node.ask(2, device_pools="gpu")) == picked(first)


def test_nics_on_both_nodes_do_not_make_a_single_node_impossible(pure_node):
    pure_node.host.nics_by_netns["ns"] = (Site("net1", 0, ("a",)), Site("net2", 1, ("b",)))
    assert cpus(pure_node.create(2, pod("p", asking(numa="single-numa-node"), netns="ns"))) == "0-1"


def test_a_privileged_container_is_found_to_hold_only_what_its_variable_lists(pure_node):
    every = [DeviceNode(*device[:4]) for device in pure_node.host.devices.values()]
    message = nri.Container(variables=[b"A=b", b"BAYPLAN_DEVICES=/dev/fuse,/dev/gpu2"])
    for device in (*every, DeviceNode("/dev/kmsg", "c", 1, 11)):
        message.linux.devices.add(**device._asdict())
    (pick,) = device_pools.found_in(
        translate.container(message, pod()), pure_node.config, pure_node.host.device, pure_node.host
    )
    assert [member.device.path for member in pick.members] == ["/dev/gpu2"]
