import subprocess
import tomllib

import pytest

from agent import files
from agent.daemon import main
from agent.errors import SetupError
from agent.install import containerd_files, installer, manifest, units
from agent.install.containerd_text import CRI, NRI, SHIM
from tests.fakes.host import DirectRuntime
from tests.fakes.kernel import CgroupCluster, Kernel, cgroup_of
from tests.fakes.machines import put
from tests.fakes.tuning import CONFIG, QUIET
from tests.install.helpers import NEW, OLD, RUNTIMES, handlers, script

RUNC = {CRI[2]: {"containerd": {"runtimes": {"runc": {"runtime_type": SHIM, "options": {"Root": "/r"}}}}}}


@pytest.mark.parametrize("text", [None, "# mine \r\nversion=2\r\n\r\n[debug]\r\n\tlevel='info'"])
def test_every_byte_comes_back_whatever_was_installed_in_between(node, folder, text):
    path = node.containerd(NEW | RUNC, text)
    path.chmod(0o640)
    script(folder / "bin/podman")
    first = node.snapshot()
    node.install("nri", "hooks", required=True)
    node.install("nri", "wrapper", "hooks")
    installed = node.snapshot()
    assert "required_plugins = [" in node.uninstall(dry_run=True)
    assert (node.snapshot(), node.calls) == (installed, [])
    assert "edited since" not in node.uninstall()
    assert node.snapshot() == first
    verbs = [call.split()[0] for call in node.calls[:5]]
    assert verbs == ["restart", "stop", "disable", "stop", "daemon-reload"]
    assert node.uninstall() == "bayplan is not installed here."


def test_files_and_folders_that_did_not_exist_go_even_with_the_runtime_stopped(node, folder):
    node.containerd()
    node.running["containerd.service"] = f"{folder}/bin/containerd"
    first = node.snapshot()
    node.install()
    assert "disable = false" in files.read(containerd_files.CONFIG)
    node.crio()
    node.install("nri", "wrapper", "hooks")
    node.running.clear()
    (folder / "bin/crio").unlink()
    node.uninstall()
    assert node.snapshot() == first
    assert not [call for call in node.calls if call.startswith("restart")]


@pytest.mark.parametrize("again", [False, True])
def test_the_operators_later_edits_stay(node, again):
    path = node.containerd(NEW | OLD)
    original = path.read_text()
    node.install("nri", "wrapper", "hooks")

    def edit(text):
        return "# later\n" + text.replace('Root = "/r"', 'Root = "/other" # why')

    path.write_text(edit(path.read_text()))
    if again:
        node.install("nri")
    assert "has been edited since" in node.uninstall()
    assert path.read_text() == edit(original)


def test_what_the_operator_has_built_on_bayplans_changes_still_works(node, folder):
    path = node.containerd(NEW | RUNC, "version = 2\n")
    node.install("nri", "wrapper", required=True)
    text = (
        path.read_text().replace('"bayplan",', '"bayplan", "x",').replace('"*.bayplan",', '"y", "*.bayplan",')
    )
    copy = f'[{RUNTIMES}.copy]\nruntime_type = "{SHIM}"\n'
    copy += f'options.BinaryName = "{folder}/local/bayplan-runtime-crun"'
    path.write_text(f"{text}\n{copy}\n")
    node.uninstall()
    assert handlers(path) == {"runc": ("", "", ["y"]), "copy": (node.crun, "", [])}
    checks = tomllib.loads(path.read_text())["plugins"][NRI]["default_validator"]
    assert (checks["enable"], checks["required_plugins"], len(checks)) == (True, ["x"], 3)
    assert "bayplan" not in path.read_text()


def test_without_the_manifest_nothing_is_left_that_needs_bayplan(node, folder):
    path = node.containerd(NEW)
    before = handlers(path)
    node.install("nri", "wrapper", "hooks", required=True)
    manifest.path().write_text("[")
    with pytest.raises(SetupError, match="is damaged; delete it"):
        node.uninstall()
    manifest.path().unlink()
    node.uninstall()
    assert handlers(path) == before
    assert "bayplan" not in path.read_text()
    assert not [it for it in folder.rglob("*bayplan*") if it.is_file()]


def test_a_runtime_that_fails_without_bayplan_keeps_it(node):
    path = node.containerd()
    node.install("wrapper")
    installed = node.snapshot()
    node.breaks = lambda unit: "bayplan" not in path.read_text()
    with pytest.raises(SetupError, match="Everything is as it was"):
        node.uninstall()
    assert node.snapshot() == installed
    assert not [call for call in node.calls if "bayplan" in call]


def test_a_wrapper_stays_while_a_container_names_it_and_only_passes_calls_on(node, folder):
    node.containerd()
    node.install("wrapper")
    wrapper = folder / "local/bayplan-runtime"
    put(folder, "bundles/7f/runtime", str(wrapper))
    assert f"still name {wrapper}." in node.uninstall()
    assert list(wrapper.parent.iterdir()) == [wrapper]
    assert subprocess.check_output([wrapper, "create", "-b", "/none", "7f"]) == b"runc create -b /none 7f\n"
    (folder / "bundles/7f/runtime").unlink()
    node.uninstall()
    assert not wrapper.exists()


@pytest.fixture
def tuned(node, monkeypatch):
    """A pinned container, the kernel, and its files from before."""
    kernel = Kernel(node.host, monkeypatch)
    node.host.configure(CONFIG)
    node.install()
    first, agent = kernel.snapshot(), DirectRuntime(node.host)
    cluster = CgroupCluster(agent, kernel)
    cluster.synchronize()
    pinned = cluster.run("ran", 2, annotations=QUIET)
    agent.close()
    assert kernel.snapshot() != first
    return pinned, kernel, first


def test_the_host_is_put_back_with_no_agent_and_pinned_containers_stay_unthrottled(node, folder, tuned):
    pinned, kernel, first = tuned
    node.host.config.write_text(node.host.config.read_text() + "[broken")
    (node.host.run / "checkpoint.db").write_text("garbage")
    assert "scaling_governor: 'performance' becomes 'powersave'" in node.uninstall(dry_run=True)
    node.uninstall()
    assert kernel.snapshot() == first
    cgroup = cgroup_of(pinned)
    assert (kernel.runs_on(pinned), kernel.read(cgroup, "cpuset.cpus.partition")) == ({2, 3}, "member")
    assert [kernel.read(it, "cpu.max") for it in (cgroup, cgroup.rpartition("/")[0])] == ["max", "max"]
    assert [it.name for it in node.host.run.iterdir()] == ["containers"], "which the container has mounted"
    assert not list(node.host.state.glob("checkpoint*"))


def test_what_the_kernel_refuses_is_reported_and_tried_again(node, tuned):
    _, kernel, first = tuned
    kernel.refuses["scaling_governor"] = 16
    with pytest.raises(SetupError, match=r"scaling_governor.*run `bayplan uninstall` again"):
        node.uninstall()
    del kernel.refuses["scaling_governor"]
    node.uninstall()
    assert kernel.snapshot() == first
    assert not installer.UNITS.exists()


def test_the_host_is_left_to_an_agent_that_still_runs(node, tuned):
    _, kernel, _ = tuned
    before = kernel.snapshot()
    with main._agent_lock(str(node.host.run)), pytest.raises(SetupError, match="stop `bayplan serve`"):
        node.uninstall()
    assert kernel.snapshot() == before


@pytest.mark.parametrize(("state", "goes"), [("bayplan-state", True), ("lib", False)])
def test_a_purge_deletes_only_folders_that_are_bayplans_alone(node, folder, state, goes):
    node.host.state = folder / state
    node.host.configure()
    for name in f"{state}/more", "etc/bayplan/config.toml":
        put(folder, name, "")
    node.install()
    node.uninstall()
    assert (folder / "etc/bayplan/config.toml").exists()
    node.uninstall(purge=True)
    assert not (folder / "etc/bayplan").exists()
    assert (folder / state / "more").exists() != goes


def test_a_cluster_that_cannot_be_told_is_reported_and_stops_nothing(node, folder):
    node.containerd()
    node.host.configure(f'[cluster]\nkubeconfig = "{folder}/absent"')
    node.install()
    said = node.uninstall()
    assert "may still have what this node has published" in said
    assert "bayplan is uninstalled" in said


def test_what_could_start_the_agent_again_is_stopped_before_the_agent(node):
    names = ["bayplan-control.socket", "bayplan-reconcile.timer", "bayplan.service", "bayplan.socket"]
    units.stop_and_disable(names)
    assert (
        node.calls[0] == "stop bayplan-reconcile.timer bayplan.socket bayplan-control.socket bayplan.service"
    )


def test_the_slice_goes_with_the_cpus_that_systemd_keeps_for_it(node):
    node.containerd(NEW | RUNC)
    node.install("nri")
    kept = node.host.root / "run/systemd/system.control/system-bayplan.slice.d"
    put(kept, "50-AllowedCPUs.conf", "[Slice]")
    node.uninstall()
    assert "stop system-bayplan.slice" in node.calls and not kept.exists()
