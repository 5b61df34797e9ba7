"""What `bayplan install` says before it does anything."""

import json
import re
import socket
import tomllib

import pytest

from agent.cgroups import paths
from agent.errors import SetupError
from agent.hooks import relay_control
from agent.install import preview, validator
from agent.install.containerd_text import CRI, NRI, SHIM
from tests.fakes.host import DirectRuntime
from tests.fakes.kernel import CgroupCluster, Kernel
from tests.fakes.machines import put
from tests.install.helpers import NEW, OLD, script
from tests.oci.helpers import in_pod


def add_running(node, kernel, name, count, qos, cpus="", **more):
    _, spec = in_pod(name, count, qos, **more)
    put(node.folder, f"bundles/{name}/config.json", json.dumps(spec))
    put(node.host.root, f"run/crun/{name}/status", json.dumps({"bundle": f"{node.folder}/bundles/{name}"}))
    kernel.make(cgroup := paths.expand(spec["linux"]["cgroupsPath"]))
    for file, text in ("cgroup.threads", 7), ("cpuset.cpus", cpus), ("cpuset.cpus.effective", cpus or "0-15"):
        put(kernel.folder(cgroup), file, text)


def sections(printed):
    found = {}
    for line in printed[printed.index("running containers") :].splitlines():
        if line.startswith("    "):
            found[next(reversed(found))].append(line.strip())
        elif line.startswith("  "):
            found[line.strip(" :")] = []
    return found


def test_the_effect_on_each_running_container_is_listed(node, monkeypatch):
    kernel = Kernel(node.host, monkeypatch)
    node.containerd(NEW)
    add_running(node, kernel, "static", 2, "guaranteed", "4-5")
    add_running(node, kernel, "unpinned", 2, "guaranteed")
    add_running(node, kernel, "settled", 0.1, "burstable", "2-3,6-15", namespace="kube-system")
    add_running(node, kernel, "web\x1b", 0.1, "burstable", namespace="kube-system")
    add_running(node, kernel, "pause", 0.1, "burstable", kind="sandbox")
    node.cri.annotations = {
        "web\x1b": {"devices.bayplan": "/dev/mem"},
        "settled": {validator.EXEMPTION: "true"},
    }
    before = kernel.snapshot()
    *outcomes, (_, exposed) = sections(node.install(required=True, dry_run=True)).items()
    outcomes, web = dict(outcomes), r"kube-system/web\x1b/main"
    (refusal,) = outcomes.pop(preview.REFUSE)
    assert refusal.startswith(web) and "devices.allow" in refusal
    assert outcomes == {
        preview.KEEP: ["default/static/main: 4-5"],
        preview.MOVE: [
            f"{it}: 0-15 becomes 2-3,6-15, losing 0-1,4-5" for it in ("default/unpinned/main", web)
        ],
        preview.STAY: ["kube-system/settled/main"],
        preview.PIN: ["default/unpinned/main"],
    }
    assert exposed == [web]
    assert (kernel.snapshot(), kernel.writes) == (before, [])


def test_members_and_local_containers_are_listed_apart_from_the_shared_pool(node, monkeypatch):
    kernel = Kernel(node.host, monkeypatch)
    node.containerd(NEW)
    node.host.configure("[cpu_pools.batch]\ncpus = '2-5'")
    for name in "job", "near", "web":
        add_running(node, kernel, name, 0.1, "burstable")
    node.cri.annotations = {"job": {"cpu-pool.bayplan": "batch"}, "near": {"locality.bayplan": "numa-node"}}
    assert sections(node.install(dry_run=True)) == {
        preview.MOVE: ["default/web/main: 0-15 becomes 6-15, losing 0-5"],
        preview.JOIN: ["default/job/main: pool batch, so 0-15 becomes 2-5, losing 0-1,6-15"],
        preview.NARROW: ["default/near/main: 0-15 becomes 8-15, losing 0-7"],
    }


def test_a_container_that_will_not_fit_is_listed_as_refused(node, monkeypatch):
    kernel = Kernel(node.host, monkeypatch)
    for name in "first", "second":
        add_running(node, kernel, name, 7, "guaranteed")
    outcomes = sections(node.install(dry_run=True))
    assert outcomes[preview.PIN] == ["default/first/main"]
    (refusal,) = outcomes[preview.REFUSE]
    assert refusal.startswith("default/second/main: it asks for 7 exclusive CPUs")


def test_a_setting_that_the_host_lacks_is_listed_as_refused(node, monkeypatch):
    kernel = Kernel(node.host, monkeypatch)
    node.host.configure('tuning.cgroup_keys = ["misc.max"]')
    add_running(node, kernel, "pinned", 2, "guaranteed", "4-5")
    add_running(node, kernel, "tuned", 2, "guaranteed", "6-7")
    node.cri.annotations = {"tuned": {"cgroup.bayplan": "misc.max=1"}}
    before = kernel.snapshot(), node.snapshot()
    outcomes = sections(node.install(dry_run=True))
    assert outcomes[preview.KEEP] == ["default/pinned/main: 4-5", "default/tuned/main: 6-7"]
    (refusal,) = outcomes[preview.REFUSE]
    assert refusal.startswith("default/tuned/main") and "cgroups have no misc.max" in refusal
    assert (kernel.snapshot(), node.snapshot()) == before


def test_no_setting_is_skipped_because_the_runtimes_version_is_unknown(node, monkeypatch):
    node.host.configure('cpu.pin = "opt-in"')
    kernel = Kernel(node.host, monkeypatch)
    for name in "db", "web":
        add_running(node, kernel, name, 2, "guaranteed")
    node.cri.annotations = {"db": {"memory-policy.bayplan": "interleave"}}
    assert sections(node.install(dry_run=True))[preview.PIN] == ["default/db/main"]


def test_settings_that_wait_for_a_restart_are_listed(node, monkeypatch):
    node.host.configure('tuning.allow = ["load-balancing"]')
    kernel = Kernel(node.host, monkeypatch)
    add_running(node, kernel, "du", 2, "guaranteed", "4-5")
    add_running(node, kernel, "plain", 2, "guaranteed")
    node.cri.annotations = {"du": {"cpu-load-balancing.crio.io": "disable"}}
    assert sections(node.install(dry_run=True))[preview.LACK] == [
        "default/du/main: it started without annotation cpu-load-balancing.crio.io"
    ]


def test_observe_mode_and_the_bypass_are_mentioned(node, monkeypatch):
    add_running(node, Kernel(node.host, monkeypatch), "web", 0.1, "burstable")
    node.host.configure('agent.mode = "observe"')
    printed = node.install()
    assert printed.index("only observes") < printed.index(preview.MOVE)
    assert len([line for line in printed.splitlines() if " observe" in line]) == 1
    node.host.configure()
    put(node.host.state, "bypass", "")
    (warning,) = [line for line in node.install().splitlines() if line.startswith("WARNING")]
    assert "`bayplan bypass off`" in warning


@pytest.mark.parametrize(
    ("file", "text", "manager"),
    [
        ("cpu_manager_state", '{"policyName":"static"}', "CPU"),
        ("config.yaml", "memoryManagerPolicy: Static", "memory"),
        ("config.yaml", "# cpuManagerPolicy: static\ncpuManagerPolicy: none", None),
    ],
)
def test_a_static_manager_gives_a_warning_and_no_refusal(node, file, text, manager):
    put(node.host.root, f"var/lib/kubelet/{file}", text)
    warnings = [line for line in node.install().splitlines() if line.startswith("WARNING")]
    assert [f"{manager} manager" in it and "docs/migration.md" in it for it in warnings] == [True] * bool(
        manager
    )
    assert "enable bayplan-relay.service" in node.calls


@pytest.mark.parametrize(
    ("flags", "managers"),
    [
        ("--cpu-manager-policy=static", ["CPU"]),
        ("--memory-manager-policy Static", ["memory"]),
        ("--config /etc/kubelet.yaml", ["CPU"]),
        ("--config /etc/kubelet.yaml --cpu-manager-policy=none", []),
    ],
)
def test_a_static_manager_is_also_found_in_the_kubelets_flags(node, flags, managers):
    put(node.host.root, "etc/kubelet.yaml", "cpuManagerPolicy: static")
    put(node.host.root, "proc/7/cmdline", "\0".join(["/usr/bin/kubelet", *flags.split(), ""]))
    assert re.findall(r"the kubelet's (\w+) manager is static", node.install(dry_run=True)) == managers


def generated(node, unit, programs, defaults, text):
    data = node.folder / "rancher" / unit.partition("-")[0]
    node.containerd()  # Docker's
    node.containerd_program(data / programs / "containerd", defaults)
    script(data / programs / "runc")
    put(data, "agent/etc/containerd/config.toml", text)
    node.running[f"{unit}.service"] = "/bin/it server"
    return data / "agent/etc/containerd"


def advice(printed):
    return "\n".join(
        line[4:] for line in printed[printed.index("leaves that alone") :].splitlines() if line[:4] == "    "
    )


def test_k3s_is_told_what_to_add_to_its_template(node):
    folder = generated(node, "k3s-agent", "data/current/bin", OLD, "version = 2")
    first = node.snapshot()
    printed = node.install()
    assert (
        f"Add this to {folder}/config.toml.tmpl:" in printed
        and "systemctl restart k3s-agent.service" in printed
    )
    assert advice(printed) == f'{{{{ template "base" . }}}}\n[plugins."{NRI}"]\ndisable = false'
    assert first.items() <= node.snapshot().items()
    assert [call for call in node.calls if "restart" in call] == ["restart --no-block bayplan-relay.service"]


def test_rke2_is_told_of_a_drop_in_and_bayplan_stays_while_that_requires_it(node):
    table = f'[plugins."{CRI[3]}".containerd.runtimes.runc]\nruntime_type = "{SHIM}"'
    folder = generated(node, "rke2-server", "bin", NEW, f'version = 3\nimports = ["d/*.toml"]\n{table}')
    printed = node.install("nri", "wrapper", required=True)
    assert f"Put this in {folder}/d/bayplan.toml:" in printed and "set up" not in printed
    plugins = tomllib.loads(advice(printed))["plugins"]
    assert plugins[NRI]["default_validator"]["required_plugins"] == ["bayplan"]
    with open(plugins[CRI[3]]["containerd"]["runtimes"]["runc"]["options"]["BinaryName"]) as wrapper:
        assert f'# Wraps: "{node.folder}/rancher/rke2/bin/runc"' in wrapper.read()
    put(folder, "d/bayplan.toml", advice(printed))
    with pytest.raises(SetupError, match=r"d/bayplan\.toml requires bayplan"):
        node.uninstall()
    assert not node.calls


def test_installing_again_has_the_relay_synchronize(node):
    node.containerd()
    node.install()
    node.host.run.mkdir(exist_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as relay:
        relay.bind(str(node.host.run / relay_control.SOCKET))
        node.install()
        assert relay.recv(1) == relay_control.SYNCHRONIZE


def test_the_undo_records_are_not_left_behind_in_an_old_run_dir(node, monkeypatch):
    node.install()
    kernel = Kernel(node.host, monkeypatch)
    cluster = CgroupCluster(DirectRuntime(node.host), kernel)
    cluster.synchronize()
    cluster.run("db", 2)
    cluster.runtime.close()
    node.host.run = node.folder / "bayplan-elsewhere"
    node.host.configure()
    with pytest.raises(SetupError, match="`bayplan uninstall` first"):
        node.install()
