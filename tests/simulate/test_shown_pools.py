"""What `bayplan simulate` says of named pools and locality."""

import re

import pytest

from tests.fakes import machines
from tests.simulate.helpers import container, pod

BATCH = "[cpu_pools.batch]\ncpus = '0-1,8-9'"
LOCAL = {"locality.bayplan": "numa-node"}
PODS = (
    pod(container(cpu="1500m"), name="job", annotations={"cpu-pool.bayplan": "batch"}),
    pod(container(cpu="500m"), name="near", annotations=LOCAL),
    pod(container(cpu="8500m"), name="wide", annotations=LOCAL),
)


def test_the_json_has_the_pools_and_each_containers_place(simulate):
    result = simulate(*PODS, config=BATCH)
    assert (result.report["pools"]["shared"], result.report["warnings"]) == ("2-7,10-15", [])
    (batch,) = result.report["cpu_pools"]
    assert tuple(batch.values()) == ("batch", "0-1,8-9", 4, 4, "0-1,8-9", 1, 1500, False)
    fields = "pool", "cpus", "cpu_pool", "locality", "widened"
    assert {label: tuple(map(each.get, fields)) for label, each in result.containers.items()} == {
        "job/app": ("shared", "0-1,8-9", "batch", "", False),
        "near/app": ("shared", "4-7,12-15", "", "numa-node", False),
        "wide/app": ("shared", "2-7,10-15", "", "numa-node", True),
    }
    assert result.containers["near/app"]["unit"] == "4-7,12-15"


def test_the_table_has_them_too(simulate):
    printed = simulate(*PODS, config=BATCH, output=()).out
    assert re.findall(r"^default/(\w+) .* any +(.*)", printed, re.MULTILINE) == [
        ("job", "cpu-pool batch"),
        ("near", "locality numa-node"),
        ("wide", "locality numa-node (widened)"),
    ]
    assert "shared      2-7,10-15\npool batch  0-1,8-9\n" in printed


def test_a_pools_idle_cpus_are_no_room_for_shared_pods(simulate):
    (warning,) = simulate(pod(container(cpu="12500m")), config=BATCH).report["warnings"]
    assert "request 12.5 CPUs, but the shared pool has 12" in warning


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        (f"{machines.CPU}/isolated", "8-11", "isolcpus= has CPUs 8-9"),
        (
            "var/lib/kubelet/config.yaml",
            'reservedSystemCPUs: "0"',
            "the kubelet's reservedSystemCPUs has CPU 0",
        ),
    ],
)
def test_a_pool_is_checked_against_the_simulated_machine(simulate, tmp_path, file, text, words):
    machines.write_sysfs(tmp_path / "node")
    machines.put(tmp_path / "node", file, text)
    result = simulate(*PODS, config=BATCH, machine=("--sysfs", tmp_path / "node"))
    assert result.status == 1 and f"cpu_pools.batch.cpus: {words}" in result.err
