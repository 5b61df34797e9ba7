"""What the runtime tells the placement, and what it gets back."""

import errno
import json
import subprocess
import sys

import pytest

from agent.api import report
from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.hooks.relay.fallback_reply import Fallback
from agent.state.checkpoint import Checkpoint
from tests.fakes import machines
from tests.fakes.cluster import Cluster, cpus, mems
from tests.fakes.host import DirectRuntime
from tests.fakes.runtime import Refused


@pytest.fixture
def gpus(host):
    """One on each node. They have the numbers of /dev/null and /dev/zero."""
    (host.root / "dev").mkdir()
    for node, (name, numbers) in enumerate((("null", "1:3"), ("zero", "1:5"))):
        (host.root / f"dev/gpu{node}").symlink_to(f"/dev/{name}")
        machines.write_pci(host.root, f"pci0000:{node}0/0000:{node}0:01.0", node, char=numbers)
    host.configure('device_pools.gpu.devices = ["/dev/gpu0", "/dev/gpu1"]')


def test_cpus_go_next_to_a_device_in_the_spec(cluster, gpus):
    container = cluster.describe(cluster.run_pod("train"), cpu=2)
    container.linux.devices.add(path="/dev/accel", type="c", major=1, minor=5)
    assert mems(cluster.create(container)) == "1"


def test_cpus_go_next_to_the_nic_in_the_pods_namespace(host, cluster, monkeypatch):
    from agent.host import nics

    function = machines.write_pci(host.root, "pci0000:80/0000:80:01.0", 1)
    machines.put(function, "class", "0x020000")
    (function / "net").mkdir()
    monkeypatch.setattr(nics, "read", {"/run/netns/a": [nics.Nic("net1", "pci", "0000:80:01.0")]}.get)
    pod = cluster.run_pod("router")
    pod.linux.namespaces.add(type="ipc", path="/run/ipcns/a")
    pod.linux.namespaces.add(type="network", path="/run/netns/a")
    assert mems(cluster.run(pod, 2)) == "1"


def test_a_picked_device_stays_held_without_the_checkpoint_or_the_permission(host, cluster, agent, gpus):
    asks = {"device-pools.bayplan": "gpu"}
    first = cluster.run("first", 1, "burstable", asks, namespace="old")
    first.linux.devices.extend(cluster.adjustments[first.id].linux.devices)
    host.configure('device_pools.gpu = { devices = ["/dev/gpu0", "/dev/gpu1"], namespaces = ["default"] }')
    agent.lose_checkpoint()
    cluster.synchronize()
    second = cluster.run("second", 2, annotations=asks)
    assert [device.path for device in cluster.adjustments[second.id].linux.devices] == ["/dev/gpu1"]
    assert "other containers hold 2" in cluster.refusal("third", 2, annotations=asks)


@pytest.mark.parametrize(("qos", "what"), [("burstable", "its devices"), ("guaranteed", "its CPUs")])
def test_a_refusal_says_what_cannot_be_stored(host, cluster, gpus, monkeypatch, qos, what):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    host.configure('device_pools.gpu = { devices = ["/dev/gpu0"], namespaces = ["default"] }')
    monkeypatch.setattr(Checkpoint, "_write", full)
    refusal = cluster.refusal("train", 1, qos, {"device-pools.bayplan": "gpu"})
    assert f"{what} cannot be put on record" in refusal


@pytest.mark.parametrize(
    ("policy", "count", "expected"),
    [
        ("bind", 2, (nri.MemoryPolicy.BIND, "0")),
        ("interleave", 10, (nri.MemoryPolicy.INTERLEAVE, "0-1")),
        ("preferred", 2, (nri.MemoryPolicy.PREFERRED, "0")),
        ("preferred", 10, (nri.MemoryPolicy.PREFERRED_MANY, "0-1")),
        ("bind", 0.5, (nri.MemoryPolicy.DEFAULT, "")),
    ],
)
def test_memory_policies(host, policy, count, expected):
    cluster = Cluster(runtime := DirectRuntime(host, version="2.3.0"))
    cluster.synchronize()
    container = cluster.run("db", count, annotations={"memory-policy.bayplan": policy})
    runtime.close()
    sent = cluster.adjustments[container.id].linux.memory_policy
    assert (sent.mode, sent.nodes) == expected


def test_cpusets_of_their_own_follow_the_shared_pool(host, cluster):
    host.configure('cpu.allow = ["plus-shared"]')
    plain, mixed = (
        cluster.run("web", 1, "burstable"),
        cluster.run("a", 2, annotations={"plus-shared.bayplan": "on"}),
    )
    scoped = cluster.run(cluster.run_pod("b", annotations={"numa-scope.bayplan": "pod"}, total=6.5), 0.5)
    cluster.run(cluster.pods[scoped.pod_id], 6, name="worker")
    assert (cpus(plain), cpus(scoped), mems(scoped)) == ({4, 5, 6, 7, 14, 15}, {14, 15}, "1")
    assert cpus(mixed) == cpus(plain) | {2, 3}


def test_a_profile_matches_labels_and_the_relay_knows_it(host, cluster):
    host.configure(
        '[profiles.infra]\ncpus = "reserved"\nmatch = { labels.tier = "i*", runtime_handlers = ["r*"] }'
    )
    pod, other = cluster.run_pod("logs", "burstable"), cluster.run_pod("web", "burstable")
    pod.labels["tier"], pod.runtime_handler = "infra", "runc"
    assert cpus(cluster.run(pod, 1)) == {0, 1}
    fallback = Fallback([str(host.run)], print)
    events = (nri.Event(pod=each, container=cluster.describe(each)) for each in (pod, other))
    assert [fallback.answer(protocol.CREATE, e.SerializeToString())[0] for e in events] == [
        protocol.REFUSED,
        protocol.OK,
    ]


def test_reconciling_repairs_and_the_next_reply_carries_it(host, cluster, agent):
    shared, pinned = cluster.run("web", 1, "burstable"), cluster.run("db", 2)
    machines.set_online(host.root, "0-2,4-15")
    agent.engine.operations.reconcile()
    assert agent.engine.view.has_pending_updates
    agent.restart_agent()
    cluster.update(shared)
    assert (cpus(pinned), cpus(shared)) == ({2, 4}, set(range(5, 16)))


def test_a_loss_is_reported_until_a_stop_frees_a_cpu(host, cluster, agent):
    hit, other = cluster.run("hit", 2), cluster.run("other", 11)
    machines.set_online(host.root, "0-2,4-15")
    cluster.refusal("large", 8)  # which must not undo what the event noticed
    assert "default/hit/main: CPU 3 went offline" in report.status(agent.engine.view).problems[0]
    cluster.update(other)
    assert cpus(hit) == {2}
    cluster.stop(other)
    (left,) = report.status(agent.engine.view).problem_list
    assert (len(cpus(hit)), left.pod) == (2, "large")


def test_a_reboot_with_fewer_cpus_repairs_nothing(host, cluster, agent):
    cluster.run("db", 2)
    machines.set_online(host.root, "0-2,4-15")
    host.boot("second")
    agent.restart_agent()
    assert [claim.cpu_order for claim in agent.engine.view.ledger.claims.rows.values()] == [(2, 3)]


def test_refusals_outlive_the_agent(cluster, agent):
    small, message = cluster.run("small", 2), cluster.refusal("large", 14)
    with pytest.raises(Refused):
        cluster.update(small, cpu=14)
    agent.restart_agent()
    rows = agent.engine.view.ledger.refusals.rows
    assert [(row.pod, row.event) for row in sorted(rows.values())] == [
        ("large", "create"),
        ("small", "update"),
    ]
    assert rows["uid_large/main"].message == message


def test_the_engine_starts_without_what_few_events_need():
    script = "import json, sys, agent.doors.nri.handlers; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    )
    assert not {
        "pyroute2",
        "agent.host.nics",
        "agent.placement.explain",
        "agent.placement.refusal_message",
    } & {*loaded}
