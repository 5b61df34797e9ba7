"""Installing reloads systemd, which can take NVIDIA's GPUs from running containers."""

import json

import pytest

from agent.cgroups import paths
from agent.doctor import report
from agent.errors import SetupError
from agent.install import installer, programs
from tests.fakes.kernel import Kernel
from tests.fakes.machines import put
from tests.install.helpers import NEW
from tests.oci.helpers import in_pod

GPU = {"path": "/dev/nvidia0", "type": "c", "major": 195, "minor": 0}


@pytest.fixture
def run(node, monkeypatch):
    """Starts a container that names a GPU in its variable."""
    kernel = Kernel(node.host, monkeypatch)
    node.containerd(NEW)

    def run(*, has_gpu=True, in_spec=False, linked=False, privileged=False, systemd=True):
        name, spec = in_pod("train", 0.5, "burstable")
        linux = spec["linux"]
        spec["process"]["env"].append("NVIDIA_VISIBLE_DEVICES=all")
        linux["devices"] = [GPU] if in_spec else []
        linux["resources"]["devices"] = [{"allow": privileged, "access": "rwm"}]
        if not systemd:
            linux["cgroupsPath"] = "/kubepods/burstable/pod1/train"
        put(node.folder, "bundles/train/config.json", json.dumps(spec))
        put(node.host.root, "run/crun/train/status", json.dumps({"bundle": f"{node.folder}/bundles/{name}"}))
        kernel.make(cgroup := paths.expand(linux["cgroupsPath"]))
        put(kernel.folder(cgroup), "cgroup.threads", 7)
        if has_gpu:
            put(node.host.root, "proc/7/root/dev/nvidiactl", "")
        if linked:
            put(node.host.root, "dev/char/195:0", "")

    return run


@pytest.mark.parametrize(("in_spec", "remedy"), [(False, "CDI"), (True, "create-dev-char-symlinks")])
def test_install_names_them_first_and_needs_the_operators_word(node, run, in_spec, remedy):
    run(in_spec=in_spec)
    first = node.install(dry_run=True).splitlines()[0]
    assert first.startswith("WARNING: default/train/main: ") and remedy in first
    with pytest.raises(SetupError, match="--risk-gpus"):
        node.install()
    assert node.calls == []
    assert "connected" in node.install(risk_gpus=True)


@pytest.mark.parametrize(
    "kind", [{"has_gpu": False}, {"in_spec": True, "linked": True}, {"privileged": True}, {"systemd": False}]
)
def test_a_container_that_a_reload_cannot_hurt_does_not_stop_it(node, run, kind):
    run(**kind)
    assert "connected" in node.install()


def test_neither_an_upgrade_nor_uninstalling_reloads_systemd(node, run):
    node.install()
    run()
    node.calls.clear()
    hook = programs.FOLDER / programs.HOOK
    renewed = hook.read_text()
    hook.write_text("of the old release")
    installer.upgrade((printed := []).append)
    assert hook.read_text() == renewed
    timer = "bayplan-reconcile.timer"
    expected = ["stop bayplan.service", f"add-wants --no-reload timers.target {timer}", f"start {timer}"]
    assert node.calls == expected and "--risk-gpus" in printed[-1]
    node.uninstall()
    assert node.calls and "daemon-reload" not in node.calls


def test_doctor_names_them_first(node, run, monkeypatch):
    run()
    monkeypatch.setattr("agent.doctor.snapshot.from_cri.fetch", lambda _: report.snapshot.from_cri.Listing())
    first = report.make(str(node.host.config)).findings[0]
    assert (first.check, first.message.partition(":")[0]) == ("gpus", "default/train/main")
