"""The bookworm node is the machine that its tests take it for."""

import pytest

from testnode import probes
from testnode.node import Node
from testnode.pods import container, pod

pytestmark = pytest.mark.flavour("bookworm")


def test_an_older_kernel_has_v1_cpusets(node: Node) -> None:
    assert node.sh("uname -r").startswith("6.1.")
    assert node.sh("stat -f -c %T /sys/fs/cgroup/cpuset").strip() == "cgroupfs"
    assert node.sh("cat /sys/fs/cgroup/cpuset/cpuset.{cpus,mems}").split() == ["0-15", "0-1"]
    assert node.runtime == "containerd.service"


def test_pods_run_under_runc_and_crun_with_the_cgroupfs_driver(node: Node) -> None:
    classes = {"runc": None, "crun": "crun"}
    try:
        for name, runtime_class in classes.items():
            node.apply(pod(name, container("main", "500m"), runtime_class=runtime_class))
        for name in classes:
            uid = node.wait_running(name)["metadata"]["uid"]
            seen = probes.container(node, name, "main")
            parent, _, identifier = seen.cgroup.rpartition("/")
            assert parent == f"/sys/fs/cgroup/cpuset/kubepods/pod{uid}"
            assert seen.quota == "50000"
            # Each runtime has a state file of its own name.
            state = {"runc": "state.json", "crun": "status"}[name]
            node.sh(f"test -f /run/containerd/runc/k8s.io/{identifier}/{state}")
    finally:
        node.delete(*classes)
