"""What differs when bayplan comes from a package or from the system extension."""

import sys

import pytest

from agent.install import extension, installer, manifest, package, programs
from tests.fakes.machines import put
from tests.install.helpers import NEW, script


def installed_from(node, monkeypatch, prefix):
    node.containerd(NEW)
    script(prefix / "bin/bayplan")
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", f"{prefix}/bin/python")
        node.install()


@pytest.mark.parametrize(
    ("version", "is_venv", "taken_over"),
    [("0.9.0", True, True), ("0.10.0", True, False), ("1.0", True, False), ("0.9.0", False, False)],
)
def test_a_package_takes_over_only_an_older_venv(
    node, folder, monkeypatch, capsys, version, is_venv, taken_over
):
    put(folder, f"opt/lib/python3.11/site-packages/bayplan-{version}.dist-info/METADATA", "")
    put(folder, "opt/pyvenv.cfg" if is_venv else "opt/BUILD", "")
    installed_from(node, monkeypatch, folder / "opt")
    put(folder, "env/site/bayplan-0.10.0.dist-info/METADATA", "")
    monkeypatch.setattr("agent.__file__", f"{folder}/env/site/agent/__init__.py")
    monkeypatch.setattr("sys.executable", f"{folder}/env/bin/python")
    assert package.main("configure") == 0
    runs = sys.executable if taken_over else f"{folder}/opt/bin/python"
    assert manifest.load().python == runs and runs in (installer.UNITS / "bayplan.service").read_text()
    assert (programs.FOLDER / "bayplan").is_symlink() != taken_over
    assert ("still runs from" in capsys.readouterr().out) != taken_over


def test_the_extension_is_merged_at_boot_and_its_units_go_with_it(node, folder, monkeypatch):
    node.containerd(NEW)
    node.properties["UnitFileState"] = "disabled"
    put(folder, "extension/BUILD", "0123abc")
    monkeypatch.setattr(extension, "ENV", folder / "extension")
    with monkeypatch.context() as patch:
        patch.setattr("sys.prefix", str(extension.ENV))
        node.install()
    assert node.calls[:2] == ["enable --no-reload systemd-sysext.service", "start systemd-sysext.service"]
    assert "0123abc" in (installer.UNITS / "bayplan-extension.service").read_text()
    assert not any("bayplan-extension" in call for call in node.calls), "it would stop its own upgrade"
    put(node.host.run, extension.TRIED, "0123abc")
    node.install()
    assert not list(installer.UNITS.rglob("*extension*")) and not (node.host.run / extension.TRIED).exists()
    assert not any("systemd-sysext" in call for call in node.calls)


@pytest.mark.parametrize(("shown", "has_drop_in"), [("", True), ("1", False)])
def test_an_old_systemd_also_restarts_the_relay_with_sighup(node, shown, has_drop_in):
    node.containerd(NEW)
    node.properties["RestartKillSignal"] = shown
    node.install()
    texts = [path.read_text() for path in installer.UNITS.glob("bayplan-relay.service.d/*")]
    assert any("\nKillSignal=SIGHUP" in text for text in texts) == has_drop_in
