"""Pods under gVisor and Kata, whose workload is in their sandbox and not in their containers' cgroups."""

import errno
import os

import pytest

from agent import files
from agent.cgroups import paths
from agent.config_files import Source
from agent.engine import host_restore
from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.hooks.relay.fallback_reply import Fallback
from agent.problem import Reason
from agent.topology import cpulist
from tests.fakes.cluster import cpus, quota, resources
from tests.fakes.kernel import cgroup_of

PID = 4242
LIMITED = "100000 100000"


def sandbox(cluster, name, qos="guaranteed", handler="runsc", program="", pid=PID):
    """A pod whose sandbox runs in a cgroup below the pod's. `pid` is the runtime's word."""
    kernel = cluster.kernel
    pod = cluster.run_pod(name, qos)
    pod.runtime_handler, pod.pid = handler, pid
    kernel.make(inner(pod))
    kernel.put(kernel.folder(inner(pod)), "tasks" if kernel.version == 1 else "cgroup.threads", PID)
    kernel.put(kernel.root, f"proc/{PID}/cmdline", f"{program}\0--flag")
    return pod


def outer(pod):
    return paths.expand(pod.linux.cgroup_parent)


def inner(pod):
    return f"{outer(pod)}/sandbox"


def runs_on(cluster, pod):
    mask = 0xFFFF
    for step in paths.lineage(inner(pod)):
        mask = mask & cpulist.parse(cluster.kernel.read(step)) or mask
    return set(cpulist.members(mask))


def machine_size(*containers):
    """How many CPUs Kata adds to its machine."""
    by_quota = sum(max(quota(each), 0) for each in containers) / 100_000
    return by_quota or sum(len(cpus(each)) for each in containers)


def reasons(cluster):
    return [problem.reason for problem in cluster.runtime.engine.view.problems()]


def keep_v1_nesting(monkeypatch):
    """On cgroup v1 a child's cpuset may have nothing that its parent's lacks."""
    write = files.set_attribute

    def checked(path, value):
        folder, name = os.path.split(path)
        if name == "cpuset.cpus":
            new, above = cpulist.parse(value), files.read(f"{folder}/../{name}") or "0-15"
            below = (files.read(f"{folder}/{child}/{name}") or "" for child in os.listdir(folder))
            if new & ~cpulist.parse(above) or cpulist.union(map(cpulist.parse, below)) & ~new:
                raise OSError(errno.EBUSY, "Device or resource busy", path)
        write(path, value)

    monkeypatch.setattr(files, "set_attribute", checked)


@pytest.mark.parametrize(
    ("handler", "program"), [("runsc", ""), ("", "runsc-sandbox"), ("safe", "/opt/bin/qemu-system-x86_64")]
)
def test_a_pinned_pod_keeps_its_quotas_and_runs_on_its_own_cpus(tunable, handler, program):
    cluster = tunable()
    pod = sandbox(cluster, "db", handler=handler, program=program)
    db = cluster.run(pod, 2)
    assert (quota(db), cluster.kernel.read(outer(pod), "cpu.max")) == (200_000, LIMITED)
    assert runs_on(cluster, pod) == cpus(db) == {2, 3}
    assert cluster.kernel.read(outer(pod), "cpuset.mems") == "0"
    cluster.update(db, cpu=4)
    assert (quota(db), cluster.kernel.read(outer(pod), "cpu.max")) == (400_000, LIMITED)
    assert runs_on(cluster, pod) == {2, 3, 4, 5}
    assert reasons(cluster) == []


def test_an_ordinary_pod_is_not_taken_for_virtual(tunable):
    cluster = tunable()
    pod = sandbox(cluster, "db", handler="", program="/pause")
    db = cluster.run(pod, 2)
    cluster.runtime.engine.operations.reconcile()
    assert (quota(db), cluster.kernel.read(outer(pod), "cpu.max")) == (0, "max")
    assert cluster.kernel.read(outer(pod)) == ""


def test_a_machine_is_as_large_as_without_bayplan(tunable):
    cluster = tunable('[cpu]\nshared_by = "updates"')
    pod = sandbox(cluster, "big", handler="kata")
    main, sidecar = cluster.run(pod, 8), cluster.run(pod, 0.1, name="sidecar")
    idle = cluster.run(sandbox(cluster, "idle", "besteffort", handler="kata"))
    cluster.run("db", 2)
    cluster.synchronize()
    assert (machine_size(main, sidecar), machine_size(idle)) == (8.1, 0)


@pytest.mark.parametrize(("version", "shared_by"), [(2, "slices"), (2, "updates"), (1, "updates")])
@pytest.mark.parametrize(("qos", "cpu"), [("besteffort", 0), ("guaranteed", 0.5)])
def test_a_shared_pod_follows_the_pool_until_uninstall(
    tunable, host, monkeypatch, version, shared_by, qos, cpu
):
    cluster = tunable(f'[cpu]\nshared_by = "{shared_by}"', version=version)
    if version == 1:
        keep_v1_nesting(monkeypatch)
    pod = sandbox(cluster, "web", qos)
    web = cluster.run(pod, cpu)
    whole_pool = runs_on(cluster, pod)
    db = cluster.run("db", 2)
    assert runs_on(cluster, pod) == whole_pool - cpus(db) != whole_pool
    cluster.delete(db)
    assert runs_on(cluster, pod) == whole_pool
    cluster.stop(cluster.run("cache", 2))
    db = cluster.run("db", 4)
    cluster.stop(web)
    assert runs_on(cluster, pod) == whole_pool - cpus(db), "its sandbox is still there"
    cluster.runtime.close()
    assert host_restore.restore_host(Source(str(host.config)).paths, systemd_runs=lambda: False) == []
    assert runs_on(cluster, pod) == set(range(16))


def test_on_cgroup_v1_a_pod_moves_to_cpus_that_it_had_none_of(tunable, monkeypatch):
    cluster = tunable(version=1)
    keep_v1_nesting(monkeypatch)
    pod = sandbox(cluster, "db")
    first = cluster.run(pod, 2)
    assert runs_on(cluster, pod) == cpus(first)
    cluster.kernel.remove(cgroup_of(first))
    cluster.runtime.host.configure('[cpu]\nreserved = "0-3"')
    cluster.runtime.engine.operations.repin("")
    assert runs_on(cluster, pod) == {4, 5}


@pytest.mark.parametrize("extra", ["sidecar", "overhead"])
def test_a_container_that_shares_its_sandbox_is_a_problem(tunable, extra):
    cluster = tunable()
    other = cluster.run("other", 2)
    pod = sandbox(cluster, "db")
    if extra == "overhead":
        pod.linux.overhead.CopyFrom(resources(0.25))
    else:
        cluster.run(pod, 0.1, name="sidecar")
    cluster.run(pod, 2)
    assert runs_on(cluster, pod) == set(range(2, 16)) - cpus(other)
    assert reasons(cluster) == [Reason.SANDBOX_NOT_CONFINED]


def test_drift_of_the_pods_cpuset_is_listed_and_repaired(tunable):
    cluster = tunable()
    pod = sandbox(cluster, "db")
    db = cluster.run(pod, 2)
    assert not cluster.runtime.undo_records()[
        str(cluster.kernel.folder(outer(pod)) / "cpuset.cpus")
    ].systemd_knows
    cluster.kernel.put(cluster.kernel.folder(outer(pod)), "cpuset.cpus", "0-15")
    assert reasons(cluster) == [Reason.CPUSET_DRIFTED]
    cluster.runtime.engine.operations.reconcile()
    assert (runs_on(cluster, pod), reasons(cluster)) == (cpus(db), [])


def test_a_pod_is_adopted_on_its_cpus(tunable):
    cluster = tunable()
    pod = sandbox(cluster, "db")
    db, _ = cluster.run(pod, 2), cluster.run(pod, 0.1, name="sidecar")
    cluster.runtime.lose_checkpoint()
    cluster.synchronize()
    assert not cpus(cluster.run("other", 2)) & cpus(db)
    assert (quota(db), cluster.kernel.read(outer(pod), "cpu.max")) == (200_000, LIMITED)


def test_an_unknown_sandbox_gets_its_quota_back_before_its_workload_runs(tunable):
    cluster = tunable()
    pod = sandbox(cluster, "db", handler="", program="new-hypervisor", pid=0)
    db = cluster.run(pod, 2)
    assert (cluster.kernel.read(outer(pod), "cpu.max"), runs_on(cluster, pod)) == (LIMITED, cpus(db))


def test_an_unknown_sandbox_gets_its_quota_back_although_its_start_was_missed(tunable, monkeypatch):
    cluster = tunable()
    monkeypatch.setattr(cluster.runtime.engine, "start", lambda *_: None)
    pod = sandbox(cluster, "db", handler="", program="new-hypervisor", pid=0)
    db = cluster.run(pod, 2)
    assert (cluster.kernel.read(outer(pod), "cpu.max"), runs_on(cluster, pod)) == (LIMITED, cpus(db))


@pytest.mark.parametrize("by", ["synchronize", "reconcile"])
def test_a_grant_that_does_not_record_the_handler_is_corrected(tunable, by):
    cluster = tunable()
    pod = sandbox(cluster, "db", handler="", program="/pause")
    db = cluster.run(pod, 2)
    assert cluster.kernel.read(outer(pod), "cpu.max") == "max"
    cluster.kernel.put(cluster.kernel.root, f"proc/{PID}/cmdline", "runsc-sandbox\0")
    cluster.runtime.restart_agent()
    cluster.synchronize() if by == "synchronize" else cluster.runtime.engine.operations.reconcile()
    assert (cluster.kernel.read(outer(pod), "cpu.max"), runs_on(cluster, pod)) == (LIMITED, cpus(db))


@pytest.mark.parametrize(
    ("handler", "program", "cpu", "gets_cpuset"),
    [("kata", "", 0, False), ("", "qemu-kvm", 0, False), ("kata", "", 0.5, True), ("", "/pause", 0, True)],
)
def test_the_fallback_does_not_grow_a_machine(tunable, host, handler, program, cpu, gets_cpuset):
    cluster = tunable()
    pod = sandbox(cluster, "web", "burstable", handler, program)
    event = nri.Event(pod=pod, container=cluster.describe(pod, cpu=cpu))
    _, reply = Fallback([str(host.run)], print).answer(protocol.CREATE, event.SerializeToString())
    assert bool(nri.CreateReply.FromString(reply).adjust.linux.resources.cpu.cpus) == gets_cpuset
