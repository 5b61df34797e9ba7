"""`bayplan simulate`: its machines, its configuration, its output, and that it changes nothing."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from agent import config_files
from agent.topology import cpulist
from tests import manual
from tests.fakes import machines
from tests.fakes.cluster import Cluster
from tests.fakes.host import DirectRuntime, Host
from tests.simulate.helpers import SHOP, SMALL, container, controller, pod

ROOT = Path(__file__).parents[2]
DPDK = (
    '[profiles.dpdk]\nload_balancing = false\nrlimits = { memlock = "unlimited" }\ndevices = ["/dev/fuse"]\n'
)
FAST = pod(container(cpu=2), annotations={"profile.bayplan": "dpdk"})


def test_the_manual_shows_the_real_output_for_standard_input():
    command = [sys.executable, "-m", "agent", "simulate", "--shape", SMALL]
    done = subprocess.run(
        command, input=SHOP.read_text(), capture_output=True, text=True, cwd=ROOT, check=True
    )
    assert f"\n{done.stdout}```" in (ROOT / "docs/simulate.md").read_text()


def test_it_agrees_with_the_agent(simulate, tmp_path):
    host, sizes = Host(tmp_path / "host"), [3, 4, 1, 2]
    result = simulate(
        *(pod(container(cpu=cpu), name=f"p{cpu}") for cpu in sizes), machine=("--config", host.config)
    )
    runtime = DirectRuntime(host)
    runtime.accept()
    cluster = Cluster(runtime)
    for cpu in sizes:
        cluster.run(f"p{cpu}", cpu)
    real = {f"{grant.pod}/app": grant.cpus for grant in runtime.engine.view.ledger.grants.rows.values()}
    runtime.close()
    assert {label: cpulist.parse(cpus) for label, cpus in result.column("cpus").items()} == real


def test_a_node_with_cgroups_is_left_as_it_was(simulate, tmp_path, monkeypatch):
    host, scratch = Host(tmp_path / "host"), tmp_path / "host/tmp"
    host.configure(DPDK.replace('"/dev/fuse"', ""))
    machines.put(host.root, "sys/fs/cgroup/cgroup.controllers", "cpu cpuset")
    machines.put(host.root, "sys/fs/cgroup/kubepods/pod0000/cpu.max", "200000 100000")
    machines.put(host.root, "sys/fs/cgroup/kubepods/pod0000/0000-app/cpuset.cpus", "0-15")
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))

    def snapshot():
        return {path: path.is_file() and path.read_text() for path in host.folder.rglob("*")}

    before = snapshot()
    result = simulate(FAST, machine=("--config", host.config))
    assert snapshot() == before
    assert (result.status, result.column("load_balancing")) == (0, {"p/app": False})


def test_the_default_configuration_is_only_for_this_machine(simulate, tmp_path, monkeypatch):
    host = Host(tmp_path / "host")
    monkeypatch.setattr(config_files, "DEFAULT", str(host.config))
    for machine, reserved in ((), "0-1"), (("--shape", SMALL), ""), (("--sysfs", host.root), ""):
        assert simulate(pod(container()), machine=machine).report["pools"]["reserved"] == reserved


@pytest.mark.parametrize("below", ["", "sys/"])
def test_a_sysfs_folder_brings_its_kubelet_and_its_faults(simulate, tmp_path, below):
    root = machines.write_sysfs(tmp_path / "copy", isolated="14-15")
    machines.put(root, "var/lib/kubelet/config.yaml", "reservedSystemCPUs: 0,8")
    os.unlink(root / machines.NODE / "node1/distance")
    report = simulate(pod(container()), machine=("--sysfs", f"{root}/{below}")).report
    assert report["pools"]["shared"] == "1-7,9-13"
    assert "node1/distance" in report["warnings"][0]


def test_devices_are_assumed_only_where_the_machine_does_not_say(simulate, tmp_path):
    result = simulate(FAST, config=DPDK)
    assert result.column("devices") == {"p/app": ["/dev/fuse"]}
    assert "/dev/fuse is taken to exist" in result.report["warnings"][0]
    root = machines.write_sysfs(tmp_path / "copy")
    (root / "dev").mkdir()
    assert (
        "is no device"
        in simulate(FAST, config=DPDK, machine=("--sysfs", root)).containers["p/app"]["refusal"]
    )


def test_a_folder_is_read_in_order_into_the_given_namespace(command, tmp_path):
    for name in "b.yml", "a.json", "README.md":
        (tmp_path / name).write_text(str(pod(container(), name=name)).replace("None", "null"))
    pods = command(tmp_path, "--shape", SMALL, "-n", "ran", "--json").report["pods"]
    assert [(each["namespace"], each["name"]) for each in pods] == [("ran", "a.json"), ("ran", "b.yml")]


def test_the_terminal_gets_each_refusal_once_and_no_markup(simulate):
    big = controller("Deployment", "big", replicas=3, template=pod(container(cpu=20)))
    result = simulate(big, FAST, {"kind": "Odd", "apiVersion": "[red].\x1b[2J/v1"}, config=DPDK, output=())
    assert result.status == 3
    assert "refused: default/big-0/app and 2 more: it asks for 20 exclusive CPUs" in result.out
    assert "profile dpdk, load-balancing off, memlock=unlimited" in result.out
    assert "skipped: 1 Odd.[red].\\x1b[2J" in result.out


FAILURES = {
    "simulated.toml: cpu.reserved: there is no CPU 99": {"config": '[cpu]\nreserved = "99"'},
    "is no part of a shape": {"machine": ("--shape", "4 cores, turbo")},
    "has no number of cores": {"machine": ("--shape", "")},
    "give --sysfs a folder": {"machine": ("--sysfs", "absent")},
    "absent.toml: No such file": {"output": ("--config", "absent.toml")},
    "absent.yaml: No such file": {"machine": ("absent.yaml", "--shape", SMALL)},
    "--namespace: this cannot be 'a b'": {"output": ("-n", "a b")},
}


@pytest.mark.parametrize("words", FAILURES)
def test_a_wrong_argument_fails_in_one_line(simulate, words):
    result = simulate(pod(container()), **FAILURES[words])
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert words in result.err


def test_input_without_pods_is_no_success(simulate):
    result = simulate({"kind": "Service"})
    assert result.status == 1
    assert "no pod would run, only Service" in result.err


def test_reasons_are_always_in_json_and_on_request_in_the_terminal(command):
    def run(*options):
        return command(SHOP, "--shape", SMALL, *options)

    reasons = run("--json").column("reasons")
    assert "0,8" in " ".join(reasons["db-0/migrate"])
    assert "4-7,12-15" in " ".join(reasons["db-0/proxy"])  # the pool as db-1 has left it
    assert f"shop/web/web\n  {reasons['web/web'][0]}\n" in run("--explain").out
    assert reasons["web/web"][0] not in run().out


def test_a_strict_container_that_would_lack_a_setting_is_refused(simulate):
    asked = {"strict.bayplan": "on", "cores.bayplan": "whole"}
    refusals = simulate(pod(container(cpu=3), annotations=asked)).column("refusal")
    assert "request a multiple of 2 CPUs" in refusals["p/app"]


@pytest.mark.parametrize("page", ["recipes.md", "migration.md"])
def test_the_manuals_whole_cores_refuse_3_cpus_and_let_a_sidecar_run(simulate, page):
    if page == "recipes.md":
        config = manual.blocks(page, "toml")["DPDK or 5G"].replace('"ran-*"', '"*"')
    else:
        (row,) = re.findall(r"(?m)^\| `full-pcpus-only` \|(.*)", (manual.DOCS / page).read_text())
        config = "\n".join(["[profiles.dpdk]", *re.findall("`(.*?)`", row)])
    odd = pod(container(cpu=3), container("exporter", "100m"), annotations={"profile.bayplan": "dpdk"})
    found = simulate(odd, config=config)
    assert found.column("state") == {"p/app": "refused", "p/exporter": "running"}
    assert "a multiple of 2 CPUs" in found.column("refusal")["p/app"]


def test_a_literal_variable_names_a_device(simulate, tmp_path):
    root = machines.write_sysfs(tmp_path / "copy")
    machines.write_pci(root, "pci0000:80/0000:81:00.0", 1)
    variables = [{"name": "PCIDEVICE_A", "value": "0000:81:00.0"}, {"name": "PCIDEVICE_B", "valueFrom": {}}]
    result = simulate(pod(container(cpu=2, env=variables)), machine=("--sysfs", root))
    assert result.column("mems") == {"p/app": "1"}
