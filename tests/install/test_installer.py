"""Whole installations into a folder, with systemd and the runtimes played by stand-ins."""

import json
import os
import sys
import tomllib

import pytest

from agent.errors import SetupError
from agent.install import containerd, containerd_text, doors, hooks, installer, podman, systemctl
from agent.install.containerd_text import CRI, SHIM, Handler
from tests.install.kit import script

RUNTIMES = f'plugins."{CRI[2]}".containerd.runtimes'


class Node:
    def __init__(self, folder, monkeypatch):
        self.folder, self.calls, self.running, self.breaks = folder, [], {}, lambda: False
        for module, name in (installer, "UNITS"), (installer, "UDEV"), (installer, "COMMAND"):
            monkeypatch.setattr(module, name, folder / name)
        monkeypatch.setattr(containerd, "BUNDLES", folder / "bundles")
        monkeypatch.setattr(doors, "RECORD", folder / "doors")
        monkeypatch.setattr(hooks, "FOLDER", folder / "hooks.d")
        monkeypatch.setattr(podman, "CONFIGS", ())
        monkeypatch.setattr(podman, "SEARCH", (f"{folder}/bin",))
        monkeypatch.setattr(podman, "DROP_IN", folder / "containers.conf.d/ours.conf")
        monkeypatch.setattr(systemctl, "run", self.systemctl)
        self.config = folder / "bayplan.toml"
        self.config.write_text(f'[paths]\nrun_dir = "{folder}/run"\nstate_dir = "{folder}/state"\n')
        script(folder / "bin/runc")
        self.crun = script(folder / "bin/crun")

    def systemctl(self, *arguments):
        if "ActiveState" in arguments:
            return "active" if arguments[-1] in self.running else "inactive"
        if "ExecStart" in arguments:
            command = self.running[arguments[-1]]
            return f"path={command.split()[0]} ; argv[]={command} ;"
        self.calls.append(" ".join(arguments))
        if arguments[0] == "restart" and self.breaks():
            raise SetupError("it failed")
        return ""

    def containerd(self, dump='cat "$2"'):
        script(self.folder / "bin/ctr", """echo '{"process": {"rlimits": []}}'""")
        path = self.folder / "config.toml"
        path.write_text(
            f'version = 2\n[{RUNTIMES}.runc]\nruntime_type = "{SHIM}"\n'
            f'[{RUNTIMES}.runc.options]\nRoot = "/r"\n'
            f'[{RUNTIMES}.crun]\nruntime_type = "{SHIM}"\nbase_runtime_spec = "{self.folder}/own.json"\n'
            f'[{RUNTIMES}.crun.options]\nBinaryName = "{self.crun}" # mine\n'
        )
        (self.folder / "own.json").write_text('{"own": 1}')
        self.running["containerd.service"] = f"{script(self.folder / 'bin/containerd', dump)} -c {path}"
        return path

    def install(self, *names):
        self.calls.clear()
        installer.install(str(self.config), doors.choose(names), lambda line: None)


@pytest.fixture
def node(folder, monkeypatch):
    return Node(folder, monkeypatch)


def handlers(path):
    tables = containerd_text.handlers(tomllib.loads(path.read_text()))
    return {name: Handler.of(table) for name, table in tables.items()}


def test_containerd_goes_through_the_doors_and_back(node, folder):
    path = node.containerd()
    with path.open("a") as file:
        file.write(f'[plugins."{containerd_text.NRI}"]\ndisable = true\n')
    original = path.read_text()
    node.install("wrapper", "hooks")
    assert node.calls[-2:] == ["restart containerd.service", "disable --now bayplan-relay.service"]
    assert handlers(path)["runc"].binary == f"{folder}/local/bayplan-runtime"
    assert handlers(path)["crun"].binary == f"{folder}/local/bayplan-runtime-crun"
    assert "disable = true" in path.read_text()
    assert (folder / "run/oci-missed").read_text() == ""

    node.install()
    assert "restart containerd.service" not in node.calls
    (folder / "own.json").write_text('{"own": 2}')
    node.install()
    assert "restart containerd.service" in node.calls
    spec = json.loads((folder / handlers(path)["crun"].base_spec).read_text())
    assert (spec["own"], len(spec["hooks"]["createRuntime"])) == (2, 1)

    node.install("nri")
    assert node.calls[-2:] == ["enable bayplan-relay.service", "restart bayplan-relay.service"]
    assert path.read_text() == original.replace("true", "false # set by bayplan")
    assert not list(folder.glob("bayplan-spec-*"))


def test_a_containerd_without_nri_takes_the_other_doors(node):
    node.containerd()
    with pytest.raises(SetupError, match="--door wrapper"):
        node.install()
    node.install("wrapper")


def test_a_runtime_that_does_not_start_gets_its_files_back(node, folder):
    path = node.containerd()
    original = path.read_text()
    node.breaks = lambda: path.read_text() != original
    with pytest.raises(SetupError, match="as it was"):
        node.install("hooks")
    assert (path.read_text(), node.calls[-1]) == (original, "restart containerd.service")
    assert not list(folder.glob("bayplan-spec-*"))
    assert doors.choose(None) == {"nri"}


def test_an_edit_that_an_import_overrules_is_not_made(node, folder):
    node.containerd(dump=f"cat {folder}/config.toml")
    with pytest.raises(SetupError, match="imports overrules"):
        node.install("wrapper")
    assert not node.calls


def test_crio_gets_one_drop_in_for_each_door(node, folder):
    program = script(folder / "bin/crio", "print('[crio.runtime.runtimes.crun]')", sys.executable)
    node.running["crio.service"] = f"{program} --config={folder}/crio.conf -d {folder}/crio.d"
    for door, drop_ins in ("nri", ["90-bayplan.conf"]), ("wrapper", ["zz-bayplan.conf"]), ("hooks", []):
        node.install(door)
        assert os.listdir(folder / "crio.d") == drop_ins
        assert len(list(folder.glob("hooks.d/*"))) == (2 if door == "hooks" else 0)


def test_podman_alone_will_do(node, folder):
    script(folder / "bin/podman")
    umask = os.umask(0o077)
    try:
        node.install("wrapper", "hooks")
    finally:
        os.umask(umask)
    runtimes = tomllib.loads(podman.DROP_IN.read_text())["engine"]["runtimes"]
    assert runtimes["crun"] == [f"{folder}/local/bayplan-runtime-crun", node.crun]
    assert podman.DROP_IN.parent.stat().st_mode & 0o777 == 0o755
    assert len(os.listdir(hooks.FOLDER)) == 2
    node.install("nri")
    assert not podman.DROP_IN.exists() and not os.listdir(hooks.FOLDER)


def test_an_unknown_door_is_named(node):
    with pytest.raises(SetupError, match="'hook' is no door"):
        node.install("nri", "hook")


def test_pods_from_before_the_wrapper_get_the_hooks_until_they_are_gone(node, folder):
    path, bundle = node.containerd(), folder / "bundles/7f"
    bundle.mkdir(parents=True)
    (bundle / "config.json").write_text('{"annotations":{"io.kubernetes.cri.container-type":"sandbox"}}')
    for binary, hooked in ("", True), (f"{folder}/local/bayplan-runtime", False):
        (bundle / "runtime").write_text(binary)
        node.install("wrapper")
        assert bool(handlers(path)["runc"].base_spec) == hooked
