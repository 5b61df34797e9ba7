"""The test node is the machine that the other tests take it for."""

from testnode.node import Node
from testnode.pods import NODE_NAME


def test_two_numa_nodes_of_four_cores_with_two_threads(node: Node) -> None:
    assert node.sh("cat /sys/devices/system/node/node*/cpulist").split() == ["0-7", "8-15"]
    siblings = node.sh("cat /sys/devices/system/cpu/cpu*/topology/thread_siblings_list").split()
    assert set(siblings) == {f"{cpu}-{cpu + 1}" for cpu in range(0, 16, 2)}


def test_systemd_runs_the_runtime_on_cgroup_v2(node: Node) -> None:
    assert "cpuset" in node.sh("cat /sys/fs/cgroup/cgroup.controllers").split()
    assert node.sh(f"systemctl is-active {node.runtime} kubelet.service").split() == ["active", "active"]
    node.sh(f"test -S {node.endpoint}")


def test_the_kubelet_reserves_two_cpus(node: Node) -> None:
    status = node.api.request("GET", f"/api/v1/nodes/{NODE_NAME}")["status"]
    assert (status["capacity"]["cpu"], status["allocatable"]["cpu"]) == ("16", "14")


def test_the_kernel_shows_what_the_tests_read(node: Node) -> None:
    assert node.sh("stat -c '%F %a' /dev/fuse").strip() == "character special file 666"
    assert "\ndomain0 " in node.sh("cat /proc/schedstat")
