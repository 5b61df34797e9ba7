"""A /usr that is read-only, becomes so, or stops being so. The node's tests have a real one."""

import os
import subprocess
import sys
import tomllib

import pytest

from agent.errors import SetupError
from agent.install import edits, hooks, installer, podman, programs, runtimes
from tests.fakes.machines import put
from tests.install.helpers import handlers, script


class Usr:
    def __init__(self, node):
        self._node, self._frozen = node, None

    def _files(self):
        return {path: it for path, it in self._node.snapshot().items() if self._has(path)}

    def _has(self, path):
        return path.is_relative_to(programs.FOLDER) or path.is_relative_to(hooks.FOLDER)

    def is_read_only(self, path):
        return self._frozen is not None and self._has(path)

    def freeze(self):
        self._frozen = self._files()

    def thaw(self):
        """Checks that nothing was written meanwhile."""
        assert self._frozen in (None, self._files())
        self._frozen = None


@pytest.fixture
def usr(node, monkeypatch):
    made = Usr(node)
    monkeypatch.setattr(edits, "is_read_only", made.is_read_only)
    yield made
    made.thaw()


def test_the_kernel_is_asked_about_the_nearest_folder_that_exists(tmp_path, monkeypatch):
    assert not edits.is_read_only(tmp_path / "absent/file")
    flagged = os.statvfs_result((0,) * 8 + (os.ST_RDONLY, 0))
    monkeypatch.setattr(os, "statvfs", {tmp_path: flagged}.get)
    assert edits.is_read_only(tmp_path / "absent/file")


def test_a_configuration_that_a_variable_names_is_found_and_refused_if_it_is_read_only(node, monkeypatch):
    path = node.containerd()
    program = node.running["containerd.service"].split()[0]
    node.running["containerd.service"] = f"{program} --config ${{CONTAINERD_CONFIG}}"
    command = [sys.executable, "-c", "print(flush=True); input()", "--config", path]
    monkeypatch.setattr(runtimes, "option", lambda words, *_: words[-1])  # Python has a -c of its own
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        node.properties["MainPID"] = str(process.pid)
        before = node.snapshot()
        with (
            monkeypatch.context() as patch,
            pytest.raises(SetupError, match=f"{path} has to change, but is on a read"),
        ):
            patch.setattr(edits, "is_read_only", path.__eq__)
            node.install()
        assert node.snapshot() == before
        node.install()
        process.communicate(b"\n")
    assert "disable = false" in path.read_text()


def test_all_goes_to_the_spare_folders_and_leaves_no_trace(node, folder, usr):
    config = node.containerd()
    script(folder / "bin/podman")
    before = node.snapshot()
    usr.freeze()
    assert f"the command is {programs.SPARE}/bayplan" in node.install("wrapper", "hooks")
    assert handlers(config)["runc"].binary == f"{programs.SPARE}/bayplan-runtime"
    assert {"bayplan", "bayplan-hook", "bayplan-runtime"} <= set(os.listdir(programs.SPARE))
    assert f"{programs.SPARE}/bayplan-hook" in (hooks.SPARE / "bayplan-poststop.json").read_text()
    engine = tomllib.loads(podman.DROP_IN.read_text())["engine"]
    assert engine["hooks_dir"] == [str(hooks.FOLDER), str(hooks.SPARE)]
    node.uninstall()
    assert node.snapshot() == before


def test_a_node_gains_a_read_only_usr_and_loses_it_again(node, folder, usr):
    config = node.containerd()
    script(folder / "bin/podman")
    before = node.snapshot()
    node.install("wrapper", "hooks")
    usr.freeze()
    assert f"stay as they are: {hooks.FOLDER}/bayplan-createRuntime.json" in node.install()
    moved = handlers(config)
    assert [it.binary for it in moved.values()] == [
        f"{programs.SPARE}/bayplan-runtime{end}" for end in ("", "-crun")
    ]

    usr.thaw()
    with (programs.FOLDER / "bayplan-runtime").open("a") as file:
        file.write("# an older version's\n")
    node.install()
    assert handlers(config) == moved and "restart containerd.service" not in node.calls
    assert "older version" not in (programs.FOLDER / "bayplan-runtime").read_text()
    assert not os.listdir(hooks.SPARE) and "hooks_dir" not in podman.DROP_IN.read_text()
    assert not (programs.SPARE / "bayplan").exists()
    node.uninstall()
    assert node.snapshot() == before


def test_uninstalling_names_what_it_cannot_remove_and_removes_it_later(node, folder, usr):
    original = node.containerd().read_text()
    script(folder / "bin/podman")
    node.install("wrapper", "hooks")
    usr.freeze()
    assert "bayplan-runtime-runc cannot be removed" in node.uninstall()
    assert (folder / "containerd.toml").read_text() == original and not installer.UNITS.exists()
    usr.thaw()
    node.uninstall()
    assert os.listdir(programs.FOLDER) == os.listdir(hooks.FOLDER) == []


def test_edits_at_boot_never_name_a_wrapper_that_is_not_there(node, usr):
    config = node.containerd()
    original = config.read_text()
    node.install("wrapper")
    usr.freeze()
    config.write_text(original)
    installer.edit_again(lambda _: None)
    assert handlers(config)["runc"].binary == f"{programs.SPARE}/bayplan-runtime"
    assert all(os.access(it.binary, os.X_OK) for it in handlers(config).values())


def test_crio_is_told_of_the_spare_folder_and_keeps_the_operators_own(node, folder, usr):
    def hooks_dir():
        text = (folder / "crio.d/zz-bayplan-hooks.conf").read_text()
        return tomllib.loads(text)["crio"]["runtime"]["hooks_dir"]

    usr.freeze()
    node.crio()
    node.install("hooks")
    assert hooks_dir() == [str(hooks.FOLDER), str(hooks.SPARE)] and len(os.listdir(hooks.SPARE)) == 2
    node.crio(f"[crio.runtime]\nhooks_dir = {hooks_dir()}")
    put(folder, "crio.d/10-mine.conf", f'[crio.runtime]\nhooks_dir = ["/mine", "{hooks.FOLDER}"]')
    node.install()
    assert hooks_dir() == ["/mine", str(hooks.FOLDER), str(hooks.SPARE)]
    node.install("wrapper")
    assert not (folder / "crio.d/zz-bayplan-hooks.conf").exists() and not os.listdir(hooks.SPARE)
