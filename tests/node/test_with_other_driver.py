"""Each node with the cgroup driver that it does not boot with. It keeps that, so these tests come last."""

import pytest

from testnode import probes
from testnode.pods import container, pod
from tests.node import common

pytestmark = pytest.mark.extended


@pytest.mark.flavour("trixie", "bookworm")
def test_it_does_the_same_under_the_other_driver(node):
    node.use_driver({"systemd": "cgroupfs", "cgroupfs": "systemd"}[node.system.driver])
    common.configure(node)
    try:
        node.apply(common.neighbour())
        node.apply(common.tuned(runtime_class="crun" if node.flavour != "bookworm" else None))
        node.wait_running("neighbour")
        node.wait_running("tuned")
        node.wait_for_exec("tuned", "main")
        main = common.check(node)
        node.sh("systemctl daemon-reload")
        assert common.check(node) == main
        node.delete("tuned")
        common.eventually(lambda: common.check_released(node), "the CPUs to return")
    finally:
        node.delete("tuned", "neighbour")


@pytest.mark.flavour("bookworm")
def test_on_cgroup_v1_a_cpu_that_was_offline_can_be_pinned_again(node):
    node.sh("echo 0 >/sys/devices/system/cpu/cpu2/online; echo 1 >/sys/devices/system/cpu/cpu2/online")
    try:
        node.apply(pod("again", container("main", 6)))
        node.wait_running("again")
        assert probes.container(node, "again", "main").cpus == set(range(2, 8))
        # The QoS classes get it back in a reconcile. Later tests count on that, as they compare these files.
        node.sh("bayplan reconcile")
        classes = "/sys/fs/cgroup/cpuset/kubepods*/*{burstable,besteffort}*/cpuset.effective_cpus"
        assert node.sh(f"cat {classes}").split() == ["0-15", "0-15"]
    finally:
        node.delete("again")
