import contextlib
import json
import os
import shutil
import subprocess
import tomllib

import pytest

from agent import config_files
from agent.bundle import contents
from agent.bundle.secrets import redacted
from agent.install import templates
from agent.install.units import EXTENSION
from agent.placement.records import Allocation, Grant
from agent.policy.request import Request
from agent.rollout import releases
from agent.state.checkpoint import Checkpoint
from agent.topology import sysfs
from tests.cli.helpers import bayplan, serving
from tests.fakes.host import Host
from tests.fakes.machines import GIB, NODE, link, put


def unpacked(host):
    said = bayplan(host, "bundle", file := host.folder / "bundle.tar.gz")
    assert file.stat().st_mode & 0o777 == 0o600
    subprocess.run(["tar", "-xzf", file, "-C", host.folder], check=True)
    return host.folder / "bayplan-bundle", said


def leaks(folder):
    return [file for file in folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]


def licensed(name):
    allocation = Allocation("x", ("s0",), variables={"LM_KEY": "hunter2" * 1000})
    return "grant", name, Grant(*[name] * 8, Request(), allocations=(allocation,))


def test_a_bundle_has_the_state_and_the_machine_but_no_secrets(tmp_path_factory):
    sizes = dict.fromkeys(range(3), 16 * GIB)
    host = Host(tmp_path_factory.mktemp("h"), caches=2, memory=sizes, huge_pages={GIB: 2}, isolated="15")
    put(host.root, "sys/devices/platform/ACPI0017:00/dax0.0/target_node", 2)
    link(host.root, "sys/bus/dax/devices/dax0.0", host.root / "sys/devices/platform/ACPI0017:00/dax0.0")
    link(host.root, f"{NODE}/node0/cpu0", host.root / "sys/devices/system/cpu/cpu0")
    put(host.root, "var/lib/kubelet/config.yaml", "reservedSystemCPUs: 0-1\nheader: hunter2")
    host.configure('# token = "hunter2"')
    with serving(host) as cluster:
        container = cluster.describe(cluster.run_pod("db", annotations={"note": "hunter2"}), cpu=2)
        cluster.start(cluster.create(container))
        folder, _ = unpacked(host)
    assert not leaks(folder)
    assert json.loads((folder / "status.json").read_text())["pools"]["exclusive"] == "2-3"
    assert vars(sysfs.read(str(folder / "machine"))) == vars(sysfs.read(str(host.root)))
    assert '"0-1"' in (folder / "machine/var/lib/kubelet/config.yaml").read_text()
    checkpoint = Checkpoint(str(folder / "state"), str(folder / "run"))
    assert checkpoint.load().grants.held == 0b1100
    checkpoint.close()


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("below", ["", "observed"])
def test_no_value_from_a_plugin_gets_in_not_even_a_former_one(host, below, running):
    with contextlib.closing(Checkpoint(str(host.state / below), str(host.run / below))) as checkpoint:
        checkpoint.load()
        checkpoint.commit([licensed("stays"), licensed("goes")])
        checkpoint.commit([("grant", "goes", None)])
        if not running:  # which moves the rows from the log to the file
            checkpoint.close()
        folder, _ = unpacked(host)
    assert leaks(host.state) and not leaks(folder)
    for copy in folder / "state" / below, folder / "run" / below:
        with contextlib.closing(Checkpoint(str(copy), str(copy))) as checkpoint:
            (grant,) = checkpoint.load().grants.rows.values()
            assert checkpoint.commits == 2
        assert grant.allocations == (Allocation("x", ("s0",), variables={"LM_KEY": "REDACTED"}),)


@pytest.mark.parametrize("name", ["checkpoint.db", "checkpoint.db.damaged"])
def test_a_damaged_checkpoint_is_named_and_left_out(host, name):
    with contextlib.closing(Checkpoint(str(host.state), str(host.state))) as checkpoint:
        checkpoint.load()
        checkpoint.commit([licensed("db")])
    file = (host.state / "checkpoint.db").rename(host.state / name)
    file.write_bytes(file.read_bytes().replace(b"variables", b"variablez"))
    folder, said = unpacked(host)
    assert not leaks(folder)
    assert f"missing: state/{name}: it is damaged, so it cannot be redacted" in said


def test_a_broken_agent_leaves_gaps_that_are_named(host):
    host.configure("[broken")
    put(host.state, "checkpoint.db.damaged", "rubbish")
    put(host.state, "history.jsonl", "{}")
    shutil.rmtree(host.root)
    folder, said = unpacked(host)
    assert "missing: status.json: bayplan: nothing listens on" in said
    assert "missing: run: " in (folder / "README.txt").read_text()
    assert (folder / "config/conf.d/test.toml").read_text() == "[broken\n"
    assert {file.name for file in (folder / "state").iterdir()} == {"history.jsonl"}
    assert "missing: state/checkpoint.db.damaged: it is damaged" in said
    again = bayplan(host, "bundle", host.folder / "bundle.tar.gz", check=False)
    assert (again.returncode, again.stderr.endswith("exists; name a new file\n")) == (1, True)


def test_every_unit_is_asked_for():
    shipped = {file.name for file in templates.RULES.parent.glob("bayplan*")}
    for command in contents.SYSTEM.values():
        assert {word.removeprefix("--unit=") for word in command} >= {*shipped, EXTENSION, releases.UNIT}


def test_it_has_the_drop_ins_that_the_agent_reads(host):
    put(host.config.with_name("conf.d"), "LOUD.TOML", "cpu.min_shared = 2")
    read = {os.path.basename(name) for name in config_files.read(str(host.config))}
    folder, _ = unpacked(host)
    assert {file.name for file in (folder / "config").rglob("*.*") if file.is_file()} == read


def test_the_systems_programs_may_be_missing(tmp_path, monkeypatch):
    put(tmp_path, "journalctl", '#!/bin/sh\necho "$@"')
    (tmp_path / "journalctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    journal, units = contents.outputs(contents.SYSTEM)
    assert b"--unit=bayplan-relay.service" in journal.data
    assert units.failure == "systemctl: No such file or directory"


@pytest.mark.parametrize(
    "line",
    [
        'url = "https://me:hunter2@example.org:8443/"',
        "url = 'http://example.org/hook/hunter2?key=hunter2'",
        'headers = { "Authorization" = "Bearer \\"hunter2", kept = 1 }',
        'api_key = """\nhunter2\n"""',
        'licence_key = "hunter2"',
    ],
)
def test_a_redacted_configuration_is_still_toml(line):
    text = redacted(f"{line}\nlast = 1".encode()).decode()
    assert "hunter2" not in text
    assert list(tomllib.loads(text)) == [line.split()[0], "last"]
