import pytest

from agent.doctor import allocatable, checks, conflicts, facts
from agent.doctor.facts import NodeFacts, Unit
from agent.doctor.snapshot import Snapshot, agent_finds
from agent.host import kubelet, kubelet_watch
from agent.listing.from_cri import Listing
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.policy import config
from agent.topology import cpulist, sysfs
from agent.workload import Runtime
from tests.fakes.machines import CPU, put, write_sysfs
from tests.fakes.processes import start_process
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


def found_on(root, command):
    if command:
        start_process(root, 7, command)
    return kubelet_watch.find(config.Paths(str(root), state_dir=str(root)))


def expect(findings, words):
    found = complaints(findings)
    assert words in found if words else not found


@pytest.mark.parametrize(
    ("command", "files", "words"),
    [
        (RUNS, {FILE: "cpuManagerPolicy: none\nmemoryManagerPolicy: None"}, ""),
        (RUNS, {FILE: f"\ufeff{STATIC}\r\n"}, "problem: the kubelet's CPU manager is static"),
        (
            "",
            {FILE: '{\n\t"memoryManagerPolicy": "Static"}'},
            "problem: the kubelet's memory manager is Static",
        ),
        (f"{RUNS} --cpu_manager_policy static", {FILE: ""}, "static (its flag --cpu-manager-policy)"),
        (f"{RUNS} --cpu-manager-policy=none", {FILE: STATIC}, ""),
        ("kubelet", {FILE: STATIC}, ""),
        ("kubelet --config /k.yaml", {"k.yaml": STATIC}, "k.yaml"),
        (WITH_FOLDER, {FILE: "", "etc/k.d/a/1.conf": STATIC}, "1.conf"),
        (WITH_FOLDER, {FILE: "", "etc/k.d/1.conf": STATIC, "etc/k.d/2.conf": "cpuManagerPolicy: none"}, ""),
        (WITH_FOLDER, {FILE: "", "etc/k.d/1.yaml": STATIC}, ""),
        (
            RUNS,
            {FILE: "", STATE: '{"policyName":"static"}'},
            "problem: the kubelet's CPU manager last ran as static",
        ),
        (RUNS, {FILE: "", STATE: '{"policyName":"none"}'}, ""),
        ("kubelet --root-dir=/k", {"k/memory_manager_state": '{"policyName":"Static"}'}, "memory manager"),
        (RUNS, {FILE: "a: ["}, "not known for sure"),
        (RUNS, {}, "it cannot be opened"),
        (RUNS, {FILE: "reservedSystemCPUs: all"}, "reservedSystemCPUs cannot be read"),
    ],
)
def test_the_kubelets_managers(tmp_path, command, files, words):
    for name, text in files.items():
        put(tmp_path, name, text)
    expect(conflicts.kubelet(found_on(tmp_path, command)), words)


@pytest.mark.parametrize(
    ("flags", "reserved", "cpu_files", "words"),
    [
        (
            "--reserved-cpus=0,1",
            "0-1",
            {},
            "Guaranteed pods with 14 CPUs in all, but bayplan pins at most 13",
        ),
        ("--reserved-cpus=0", "0-1", {}, "problem: it reserves CPU 0"),
        (
            "--kube-reserved=cpu=500m",
            "0-1",
            {},
            "15500m of CPU as allocatable, but bayplan reserves CPUs 0-1",
        ),
        ("--kube-reserved=cpu=1 --system-reserved=memory=1Gi,cpu=1.5", "0-1", {}, ""),
        ("--reserved-cpus=0", "0", {"isolated": "8-15"}, "isolcpus= takes CPUs 8-15, which leaves 7 CPUs"),
        ("--kube-reserved=cpu=9500m", "0", {"isolated": "8-15"}, ""),
        ("--kube-reserved=cpu=2", "", {}, "pins the host's CPUs 0-1 last"),
        ("", "", {"nohz_full": "4-15"}, "pins the host's CPUs 0-3 last"),
    ],
)
def test_what_the_kubelet_offers_to_pods(tmp_path, flags, reserved, cpu_files, words):
    write_sysfs(tmp_path)
    for name, text in cpu_files.items():
        put(tmp_path, f"{CPU}/{name}", text)
    found = found_on(tmp_path, f"kubelet {flags}")
    cpu = config.Cpu(cpulist.parse(reserved), host_millicpus=0 if reserved else found.reserved_millicpus)
    pools = Pools.configured(sysfs.read(str(tmp_path)), config.Config(cpu=cpu))
    expect(allocatable.findings(found, pools), words)


def test_what_named_pools_keep_cannot_be_pinned(tmp_path):
    write_sysfs(tmp_path)
    text = "cpu.reserved = '0-1'\ncpu_pools = {batch.min = 2, media.cpus = '12-15'}"
    pools = Pools.configured(sysfs.read(str(tmp_path)), config.parse({"config.toml": text}))
    words = "at most 7 and refuses the rest, since cpu.min_shared = 1 and the named pools keep 6 CPUs"
    expect(allocatable.findings(found_on(tmp_path, "kubelet --reserved-cpus=0-1"), pools), words)


def test_kubevirt_is_known_by_its_handler():
    expect(conflicts.kubevirt(["kubevirt/virt-handler-x7k2p"]), "dedicatedCpuPlacement")
    expect(conflicts.kubevirt(["/usr/bin/virt-handler"]), "dedicatedCpuPlacement")
    expect(conflicts.kubevirt(["shop/virt-handlers", "kubevirt/virt-api-1"]), "")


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
    now = now._replace(agent_finds_socket=agent_finds(socket, now.config.paths, listing.runtime))
    expect(checks.runtime(node, now), words)


def test_the_kernel_and_its_cgroups():
    wanted = config.parse({"a": "profiles.a.load_balancing = false"})
    expect(checks.kernel(NodeFacts(release="6.1.0-9"), shaped(), wanted), "this kernel cannot")
    expect(checks.kernel(NodeFacts(release="5.14.0", partitions=True), shaped(), wanted), "")
    expect(checks.kernel(NodeFacts(release="6.1.0-9", cgroups=1), shaped(), wanted), "")
    expect(checks.kernel(NodeFacts(release="6.1.0-9"), shaped(), config.Config()), "")
    expect(checks.cgroups(NodeFacts(cpusets=False)), "problem: /sys/fs/cgroup has no cpuset")
