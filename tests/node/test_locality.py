"""Placement with the real kubelet. Node 0 is the first choice, so node 1 shows that something drew a pod."""

import json

import pytest

from testnode import probes
from testnode.pods import container, pod
from testnode.wait import until
from tests.node import common

pytestmark = pytest.mark.extended

# An init container that ends when a test tells it to.
GATE = "until test -e /dev/shm/go; do sleep 1; done"


@pytest.fixture(scope="module", autouse=True)
def configured(node):
    node.put(
        "/etc/bayplan/config.toml",
        '[agent]\nidle_seconds = 20\n[devices]\nallow = ["/dev/vda"]\n[tuning]\nallow = ["load-balancing"]',
    )


@pytest.fixture
def run(node):
    names = []

    def run(manifest, wait=True):
        names.append(name := manifest["metadata"]["name"])
        node.apply(manifest)
        if not wait:
            return None
        node.wait_running(name)
        return probes.container(node, name, "main")

    yield run
    node.delete(*names)


def gate(node, name):
    """The pid of a pod's init container, once that runs."""

    def running():
        statuses = node.get(name)["status"].get("initContainerStatuses", [])
        return statuses and "running" in statuses[0]["state"]

    until(running, "the init container", common.PATIENCE)
    return node.pid(name, "gate")


def test_a_small_init_container_does_not_trap_its_pod_on_a_node_that_is_too_small(node, run):
    asks = {"numa-scope.bayplan": "pod", "numa.bayplan": "single-numa-node"}
    init = [container("gate", 1, command=GATE)]
    run(pod("whole", container("main", 4), container("other", 3), init=init, annotations=asks), wait=False)
    pid = gate(node, "whole")
    first = probes.container(node, "whole", "gate")
    node.sh(f"touch /proc/{pid}/root/dev/shm/go")
    node.wait_running("whole")
    main, other = (probes.container(node, "whole", name) for name in ("main", "other"))
    assert [len(each.cpus & common.FAR) for each in (first, main, other)] == [1, 4, 3]
    assert first.mems == main.mems == other.mems == {1}
    assert not main.cpus & other.cpus
    assert "its pod is placed as a whole, on NUMA node 1" in node.sh("bayplan explain whole")


def test_a_cpu_that_goes_offline_is_replaced_by_an_agent_that_was_not_running(node, run):
    asks = {"load-balancing.bayplan": "off"}
    before = run(pod("steady", container("main", 2, user=1000), annotations=asks))
    lost, kept = sorted(before.cpus, reverse=True)
    told = node.exec("steady", "main", "echo $BAYPLAN_EXCLUSIVE_CPUS $BAYPLAN_MEMORY_NODES").split()
    assert [*map(probes.numbers, told)] == [before.cpus, before.mems]
    until(lambda: not probes.agent_pid(node), "the agent to leave", common.PATIENCE)

    def repaired():
        now = probes.container(node, "steady", "main")
        assert (now.pid, len(now.cpus), now.cpus & before.cpus) == (before.pid, 2, {kept})
        assert probes.unbalanced(node) == now.cpus
        return now

    node.sh(f"echo 0 >/sys/devices/system/cpu/cpu{lost}/online")
    try:
        now = common.eventually(repaired, "the repair")
        told = json.loads(node.exec("steady", "main", "cat $BAYPLAN_FILE"))
        assert probes.numbers(told["exclusive_cpus"]) == now.cpus
    finally:
        node.sh(f"echo 1 >/sys/devices/system/cpu/cpu{lost}/online")
    assert common.eventually(repaired, "the CPU's return") == now
    assert lost in probes.numbers(common.status(node)["pools"]["shared"])


def test_a_container_goes_where_its_huge_pages_are(node, run):
    manifest = pod("paged", container("main", 2, huge_pages="32Mi"))
    manifest["spec"]["volumes"] = [{"name": "pages", "emptyDir": {"medium": "HugePages"}}]
    manifest["spec"]["containers"][0]["volumeMounts"] = [{"name": "pages", "mountPath": "/pages"}]
    main = run(manifest)
    assert (main.cpus <= common.FAR, main.mems) == (True, {1})
    free = "cat /sys/devices/system/node/node1/hugepages/hugepages-2048kB/free_hugepages"
    before = int(node.sh(free))
    node.exec("paged", "main", "fallocate -l 33554432 /pages/all")
    assert int(node.sh(free)) == before - 16


def test_a_container_goes_beside_its_pci_device(node, run):
    assert node.sh("cat /sys/block/vda/device/../numa_node").strip() == "1"
    main = run(pod("near", container("main", 2), annotations={"devices.bayplan": "/dev/vda"}))
    assert (main.cpus <= common.FAR, main.mems) == (True, {1})
    assert node.exec("near", "main", "head -c 512 /dev/vda | wc -c").strip() == "512"


def test_a_container_goes_beside_the_nic_in_its_pods_namespace(node, run):
    run(pod("wired", container("main", 2), init=[container("gate", "100m", command=GATE)]), wait=False)
    pid = gate(node, "wired")
    node.sh(f"ip link set eth1 netns {pid}; touch /proc/{pid}/root/dev/shm/go")
    node.wait_running("wired")
    assert probes.container(node, "wired", "main").cpus <= common.FAR
