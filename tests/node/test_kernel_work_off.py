"""`kernel-work: off`, by the kernel's word. A test uses the pod that an earlier one has left."""

import pytest

from testnode import probes, product
from testnode.pods import container, pod
from testnode.wait import until
from tests.node import common

pytestmark = [pytest.mark.extended, pytest.mark.flavour("trixie", "bookworm")]

CONFIG = """
[profiles.alone]
kernel_work = false
[profiles.isolated]
kernel_work = false
load_balancing = false
[profiles.private]
host_processes = false
"""
RPS = "sys/class/net/eth1/queues/rx-0/rps_cpus"
RPS_DEFAULT = "proc/sys/net/core/rps_default_mask"  # since Linux 6.3
WORKQUEUES = "sys/devices/virtual/workqueue/cpumask"
# A threaded network device has kernel threads for as long as it exists.
START_THREAD = "ip link add later type vxlan id 9 dstport 4789; echo 1 >/sys/class/net/later/threaded"
END_THREAD = "test ! -e /sys/class/net/later || ip link del later"


def asking(profile):
    return pod(profile, container("main", 2), annotations={"profile.bayplan": profile}, restart="Never")


def set_rps(node, mask):
    node.sh(f"echo {mask} >/{RPS}; test ! -e /{RPS_DEFAULT} || echo {mask} >/{RPS_DEFAULT}")


@pytest.fixture(scope="module")
def first(node):
    """The masks and the threads as they were, with RPS on for one queue."""
    common.configure(node, CONFIG)
    set_rps(node, "fffe")
    until(lambda: not common.status(node)["pools"]["exclusive"], "earlier containers to end", common.PATIENCE)
    yield probes.kernel_work_masks(node), probes.movable_kernel_threads(node)
    node.sh(END_THREAD)
    node.delete("alone", "isolated", "private")
    set_rps(node, "0")


def check_off(node, first, *names):
    """Returns the pods' CPUs."""
    cpus = set().union(*(probes.container(node, name, "main").cpus for name in names))
    assert probes.kernel_work_masks(node) == {path: mask - cpus for path, mask in first[0].items()}
    threads = probes.movable_kernel_threads(node)
    assert len(threads) > 10
    assert {thread: mask for thread, mask in threads.items() if mask & cpus} == {}
    return cpus


def check_back(node, first, partitions=False):
    """At each change of a partition, Linux 6.12 itself gives a NUMA node's threads all CPUs."""
    masks, threads = first
    assert probes.kernel_work_masks(node) == masks
    every = threads["2 (kthreadd)"]
    for thread, mask in probes.movable_kernel_threads(node).items():
        assert mask == threads.get(thread, every) or (partitions and mask == every), thread


def test_the_work_leaves_its_cpus_and_follows_a_resize(node, first):
    common.ensure(node, asking("alone"))
    cpus = check_off(node, first, "alone")
    assert sum(1 for mask in first[0].values() if mask & cpus) >= 3, "workqueues, the watchdog and RPS"
    assert cpus <= first[1]["2 (kthreadd)"]
    (shown,) = (each for each in common.status(node)["containers"] if each["pod"] == "alone")
    assert {it["name"]: it["actual"] for it in shown["settings"]}["kernel-work"] == "off"

    node.resize("alone", "main", 4)
    assert len(check_off(node, first, "alone")) == 4
    node.resize("alone", "main", 2)
    assert len(check_off(node, first, "alone")) == 2


def test_what_another_program_puts_back_is_repaired_and_all_is_back_after_the_exit(node, first):
    common.ensure(node, asking("alone"))
    node.sh(f"""
        journalctl -q -n 1 --cursor-file /run/before-drift
        echo ffff >/{WORKQUEUES}; echo 0-15 >/proc/sys/kernel/watchdog_cpumask; echo fffe >/{RPS}
        taskset -pc 0-15 2; bayplan reconcile
    """)
    check_off(node, first, "alone")

    def reported():
        journal = node.sh("journalctl -q -o cat -u bayplan --cursor $(</run/before-drift)")
        assert all(part in journal for part in (WORKQUEUES, "watchdog_cpumask", RPS, "kthreadd")), journal

    common.eventually(reported, "the repairs in the journal")
    node.delete("alone")
    check_back(node, first)


def test_all_is_back_when_it_ends_after_a_crash_of_the_agent(node, first):
    common.ensure(node, asking("alone"))
    main = probes.container(node, "alone", "main")
    node.sh(f"""
        systemctl stop bayplan-relay; bayplan status >/dev/null
        systemctl kill -s KILL bayplan.service; systemctl stop bayplan.socket bayplan-control.socket
        kill -9 {main.pid}
    """)
    try:
        until(lambda: node.get("alone")["status"]["phase"] == "Failed", "its end", common.PATIENCE)
        assert not probes.kernel_work_masks(node)[WORKQUEUES] & main.cpus
    finally:
        node.sh("systemctl start bayplan.socket bayplan-control.socket bayplan-relay")
    common.eventually(lambda: check_back(node, first), "the work to be back")
    node.delete("alone")


def test_a_later_thread_stays_away_and_comes_back_beside_partitions(node, first):
    common.ensure(node, asking("alone"))
    common.ensure(node, asking("private"))
    node.sh(START_THREAD)
    if node.flavour == "bookworm":  # before Linux 6.2, a new thread has all CPUs until the next check
        node.sh("bayplan reconcile")
    assert any("napi/later" in thread for thread in probes.movable_kernel_threads(node))
    check_off(node, first, "alone")

    common.ensure(node, asking("isolated"))
    check_off(node, first, "alone", "isolated")
    node.delete("isolated")
    check_off(node, first, "alone")
    node.delete("alone")
    node.delete("private")
    common.eventually(lambda: check_back(node, first, partitions=True), "the work to be back")
    node.sh(END_THREAD)


def test_all_is_back_after_uninstall(node, first):
    common.ensure(node, asking("isolated"))
    check_off(node, first, "isolated")
    command = node.sh("realpath $(command -v bayplan)").strip()
    try:
        node.sh("bayplan uninstall", timeout=product.TIMEOUT)
        check_back(node, first, partitions=True)
    finally:
        node.sh(f"{command} install --door nri", timeout=product.TIMEOUT)
