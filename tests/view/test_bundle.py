import json
import shutil
import subprocess
import tomllib

import pytest

from agent.bundle import contents
from agent.bundle.secrets import redacted
from agent.state.checkpoint import Checkpoint
from agent.topology import sysfs
from tests.fakes.host import Host
from tests.fakes.machines import GIB, NODE, link, put
from tests.view.kit import bayplan, serving


def unpacked(host):
    said = bayplan(host, "bundle", file := host.folder / "bundle.tar.gz")
    assert file.stat().st_mode & 0o777 == 0o600
    subprocess.run(["tar", "-xzf", file, "-C", host.folder], check=True)
    return host.folder / "bayplan-bundle", said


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
    assert not [file for file in folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
    assert json.loads((folder / "status.json").read_text())["pools"]["exclusive"] == "2-3"
    assert vars(sysfs.read(str(folder / "machine"))) == vars(sysfs.read(str(host.root)))
    assert '"0-1"' in (folder / "machine/var/lib/kubelet/config.yaml").read_text()
    checkpoint = Checkpoint(str(folder / "state"), str(folder / "run"))
    assert checkpoint.load().grants.held == 0b1100
    checkpoint.close()


def test_a_broken_agent_leaves_gaps_that_are_named(host):
    host.configure("[broken")
    put(host.state, "checkpoint.db.damaged", "rubbish")
    put(host.state, "history.jsonl", "{}")
    shutil.rmtree(host.root)
    folder, said = unpacked(host)
    assert "missing: status.json: bayplan: nothing listens on" in said
    assert "missing: run: " in (folder / "README.txt").read_text()
    assert (folder / "config/conf.d/test.toml").read_text() == "[broken\n"
    assert {file.name for file in (folder / "state").iterdir()} == {"checkpoint.db.damaged", "history.jsonl"}
    again = bayplan(host, "bundle", host.folder / "bundle.tar.gz", check=False)
    assert (again.returncode, again.stderr.endswith("exists; name a new file\n")) == (1, True)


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
    ],
)
def test_a_redacted_configuration_is_still_toml(line):
    text = redacted(f"{line}\nlast = 1".encode()).decode()
    assert "hunter2" not in text
    assert list(tomllib.loads(text)) == [line.split()[0], "last"]
