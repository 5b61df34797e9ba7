import pytest

from agent.doctor import checks, conflicts, facts
from agent.doctor.facts import NodeFacts, Unit
from agent.doctor.snapshot import Snapshot
from agent.host import kubelet
from agent.listing.from_cri import Listing
from agent.placement.ledger import Ledger
from agent.policy import config
from agent.workload import Runtime
from tests.fakes.machines import put
from tests.fakes.pure_node import shaped

FILE, STATE = "var/lib/kubelet/config.yaml", "var/lib/kubelet/cpu_manager_state"
RUNS = "kubelet --config=/var/lib/kubelet/config.yaml"
WITH_FOLDER = f"{RUNS} --config-dir /etc/k.d"
STATIC = "cpuManagerPolicy: static"
NRI = frozenset(["nri"])


def complaints(findings):
    found = [it for it in findings if it.level != "ok"]
    assert all(it.remedy for it in found)
    return " | ".join(f"{it.level}: {it.message}" for it in found)


def expect(findings, words):
    found = complaints(findings)
    assert words in found if words else not found


@pytest.mark.parametrize(
    ("command", "files", "words"),
    [
        (RUNS, {FILE: "cpuManagerPolicy: none\nmemoryManagerPolicy: None"}, ""),
        (RUNS, {FILE: f"\ufeff{STATIC}\r\n"}, "problem: its CPU manager is static"),
        ("", {FILE: '{\n\t"memoryManagerPolicy": "Static"}'}, "problem: its memory manager is Static"),
        (f"{RUNS} --cpu_manager_policy static", {FILE: ""}, "static (its flag --cpu-manager-policy)"),
        (f"{RUNS} --cpu-manager-policy=none", {FILE: STATIC}, ""),
        ("kubelet", {FILE: STATIC}, ""),
        ("kubelet --config /k.yaml", {"k.yaml": STATIC}, "k.yaml"),
        (WITH_FOLDER, {FILE: "", "etc/k.d/a/1.conf": STATIC}, "1.conf"),
        (WITH_FOLDER, {FILE: "", "etc/k.d/1.conf": STATIC, "etc/k.d/2.conf": "cpuManagerPolicy: none"}, ""),
        (WITH_FOLDER, {FILE: "", "etc/k.d/1.yaml": STATIC}, ""),
        (RUNS, {FILE: "", STATE: '{"policyName":"static"}'}, "problem: its CPU manager last ran as static"),
        (RUNS, {FILE: "", STATE: '{"policyName":"none"}'}, ""),
        ("kubelet --root-dir=/k", {"k/memory_manager_state": '{"policyName":"Static"}'}, "memory manager"),
        (RUNS, {FILE: "a: ["}, "so it was not checked"),
        (RUNS, {}, "it cannot be opened"),
    ],
)
def test_the_kubelets_managers(tmp_path, command, files, words):
    for name, text in files.items():
        put(tmp_path, name, text)
    expect(conflicts.kubelet(kubelet.inspect(str(tmp_path), "", command.split()), 0), words)


@pytest.mark.parametrize(
    ("flags", "text", "words"),
    [
        ("", "reservedSystemCPUs: 0,1", ""),
        ("", "reservedSystemCPUs: 0", "problem: it reserves CPU 0"),
        ("", "kubeReserved: {cpu: 500m}", "warning: it holds back 500m"),
        ("--system-reserved=memory=1Gi,cpu=1.5", "kubeReserved: {cpu: 500m}", ""),
        ("", "reservedSystemCPUs: all", "cannot be read"),
    ],
)
def test_the_kubelets_reserved_cpus(tmp_path, flags, text, words):
    put(tmp_path, FILE, text)
    expect(conflicts.kubelet(kubelet.inspect(str(tmp_path), "", f"{RUNS} {flags}".split()), 0b11), words)


@pytest.mark.parametrize(
    ("pod", "words"),
    [
        ("nri-resource-policy-topology-aware-x7k2p", "problem: topology-aware sets cpusets"),
        ("koordlet-abcde", "problem: koordlet"),
        ("nri-plugin-ulimit-adjuster-abcde", "warning: ulimit-adjuster sets rlimits"),
        ("balloons-shop-1", ""),
        ("topology-aware-scheduler-1", ""),
    ],
)
def test_plugins_are_known_by_name(pod, words):
    expect(conflicts.plugins([], [], [f"kube-system/{pod}"]), words)


@pytest.mark.parametrize(
    ("doors", "changes", "words"),
    [
        ("nri", {}, ""),
        ("nri", {facts.RELAY: Unit(True, "failed", True)}, "problem: bayplan-relay.service is failed"),
        ("wrapper", {facts.RELAY: Unit(True, "inactive", False)}, ""),
        ("nri", {"bayplan.socket": Unit(True, "active", False)}, "would not start at boot"),
        ("nri", {facts.AGENT: Unit(False, "inactive", False)}, "bayplan.service is missing"),
    ],
)
def test_units(doors, changes, words):
    units = dict.fromkeys((*facts.SOCKETS, facts.RELAY), Unit(True, "active", True))
    units[facts.AGENT] = Unit(True, "inactive", False)
    expect(checks.units(NodeFacts(doors=frozenset([doors]), units=units | changes)), words)


@pytest.mark.parametrize(
    ("runtime", "node", "words"),
    [
        ("containerd v1.7.24", NodeFacts(doors=NRI, connected=True), ""),
        ("containerd 1.6.20~ds1", NodeFacts(), "problem: containerd 1.6.20~ds1 has no usable NRI"),
        ("containerd 1.6.20", NodeFacts(doors=frozenset(["wrapper"])), ""),
        (
            "containerd v1.7.2",
            NodeFacts(doors=NRI, connected=True),
            "warning: containerd v1.7.2 ignores rlimits",
        ),
        ("containerd v2.0.0", NodeFacts(), "warning: NRI is off"),
        ("cri-o 1.33.0", NodeFacts(doors=NRI, connected=True), "where the agent does not look"),
    ],
)
def test_runtimes(runtime, node, words):
    socket, listing = "/run/containerd/containerd.sock", Listing(Runtime(*runtime.split()))
    now = Snapshot({}, config.Config(), "", None, [], kubelet.Kubelet(), socket, listing, "", Ledger(), {})
    expect(checks.runtime(node, now), words)


def test_the_kernel_and_its_cgroups():
    wanted = config.parse({"a": "profiles.a.load_balancing = false"})
    expect(checks.kernel(NodeFacts(release="6.1.0-9"), shaped(), wanted), "this kernel cannot")
    expect(checks.kernel(NodeFacts(release="5.14.0", partitions=True), shaped(), wanted), "")
    expect(checks.kernel(NodeFacts(release="6.1.0-9", cgroups=1), shaped(), wanted), "")
    expect(checks.kernel(NodeFacts(release="6.1.0-9"), shaped(), config.Config()), "")
    expect(checks.cgroups(NodeFacts(cpusets=False)), "problem: /sys/fs/cgroup has no cpuset")
