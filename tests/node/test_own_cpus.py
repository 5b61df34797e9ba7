"""bayplan's own units keep off the pinned CPUs, as the kernel shows it."""

import pytest

from testnode import probes
from testnode.pods import container, pod
from tests.node import common

pytestmark = [pytest.mark.extended, pytest.mark.flavour("trixie", "bookworm")]

EVERY = common.ORDINARY | {0, 1}
RESIDENT = "bayplan", "bayplan-relay", "bayplan-pod-resources"
TIMED = "bayplan-reconcile", "bayplan-publish", "bayplan-poll"
# It keeps the PodResources server running.
EXPORTER = """
import socket
while True:
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("/run/bayplan/pod-resources/kubelet.sock")
        try:
            while client.recv(999): pass
        except OSError: pass
"""
THREADS = """
for unit in {units}; do
    for task in /proc/$(systemctl show --value -p MainPID $unit)/task/*; do
        echo $(sed -n 's/^Cpus_allowed_list:.//p' $task/status) $(sed 's/.*) //' $task/stat | cut -d' ' -f37)
    done
done
"""


def threads(node, *units):
    """Where each may run, and where it last has."""
    lines = node.sh(THREADS.format(units=" ".join(units))).splitlines()
    assert all(lines), "a unit has no process"
    return [(probes.numbers(allowed), int(last)) for allowed, last in map(str.split, lines)]


def wait_for(node, cpus, *units):
    def check():
        assert all(allowed == cpus for allowed, _ in threads(node, *units))

    common.eventually(check, f"{units} on {sorted(cpus)}")


def pin(node, name, count):
    node.apply(pod(name, container("main", count)))
    node.wait_running(name)
    return probes.container(node, name, "main").cpus


@pytest.fixture
def staying(node):
    common.configure(node, idle_seconds=3600)
    node.sh(f"bayplan reconcile; systemd-run -q --collect --unit exporter python3 -c '{EXPORTER}'")
    yield
    node.delete("first", "second")
    node.sh("systemctl stop exporter bayplan-pod-resources")
    common.configure(node)


def test_running_units_follow_the_pins_and_no_container_inherits_that(node, staying):
    first = pin(node, "first", 8)
    wait_for(node, EVERY - first, *RESIDENT)
    second = pin(node, "second", 4)
    assert len(second) == 4
    node.sh("systemctl daemon-reload; systemctl restart bayplan-pod-resources")
    wait_for(node, EVERY - first - second, *RESIDENT)
    node.sh("systemctl restart bayplan-relay; bayplan status")
    wait_for(node, EVERY - first - second, *RESIDENT)
    assert not {last for _, last in threads(node, *RESIDENT)} & (first | second)
    assert (
        probes.numbers(node.exec("second", "main", "grep Cpus_allowed_list /proc/self/status").split()[1])
        == second
    )
    node.delete("first", "second")
    wait_for(node, EVERY, *RESIDENT)


def test_the_timers_units_start_off_the_pinned_cpus(node, staying):
    """A stopped agent holds the check for long enough to be asked about."""
    pinned = pin(node, "first", 12)
    wait_for(node, EVERY - pinned, "bayplan")
    if node.flavour != "bookworm":  # there the first instruction is already in the cpuset
        for unit in TIMED:
            assert node.sh(f"systemctl show --value -p Slice {unit}") == "system-bayplan.slice\n"
        probe = "systemd-run -qP --slice system-bayplan.slice grep Cpus_allowed_list /proc/self/status"
        assert probes.numbers(node.sh(probe).split()[1]) == EVERY - pinned
    node.sh("systemctl kill -s STOP bayplan; systemctl start --no-block bayplan-reconcile bayplan-publish")
    try:
        wait_for(node, EVERY - pinned, "bayplan-reconcile", "bayplan-publish")
    finally:
        node.sh("systemctl kill -s CONT bayplan; systemctl stop bayplan-publish")
        node.sh("systemctl reset-failed bayplan-publish", check=False)  # it has no kubeconfig


def check_file(node):
    assert set(map(int, node.sh("cat /run/bayplan/unpinned-cpus").split())) == EVERY


def test_a_unit_starts_when_the_cpus_that_it_was_given_are_offline(node):
    if node.flavour == "bookworm":  # there a CPU that has been offline would stay out of the pods' cpusets
        node.sh("systemctl stop bayplan.service; echo 99 >/run/bayplan/unpinned-cpus; bayplan reconcile")
        common.eventually(lambda: check_file(node), "the agent to correct the file")
        return
    node.sh("systemctl set-property --runtime system-bayplan.slice AllowedCPUs=15")
    online = "/sys/devices/system/cpu/cpu15/online"
    try:
        node.sh(f"systemctl stop bayplan.service; echo 0 >{online}; bayplan reconcile")
        wait_for(node, EVERY - {15}, "bayplan-relay")
    finally:
        node.sh(f"echo 1 >{online}")
    wait_for(node, EVERY, "bayplan-relay")
