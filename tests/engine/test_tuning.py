"""Host tuning on plain files: what is written, what is refused, and that all of it is put back."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import subprocess

import pytest

from agent import files
from agent.api import report
from agent.cgroups import read_back
from agent.hooks import protocol
from agent.hooks.relay.fallback_reply import Fallback
from agent.host import irqbalance
from agent.topology import cpulist
from tests.fakes.cluster import cpus
from tests.fakes.kernel import Killed, cgroup_of
from tests.fakes.machines import CPU, put, set_online
from tests.fakes.pure_node import asking
from tests.fakes.runtime import Refused
from tests.fakes.tuning import CONFIG, CRIO, QUIET
from tests.relay import helpers


def irqs(host):
    found = {path.parent.name: files.read(path) for path in host.root.glob("proc/irq/*/smp_affinity_list")}
    return found | {"default": files.read(host.root / "proc/irq/default_smp_affinity")}


def power(host, cpu):
    names = ["power/pm_qos_resume_latency_us"]
    names += [f"cpufreq/scaling_{name}" for name in ("governor", "min_freq", "max_freq")]
    return [files.read(host.root / f"{CPU}/cpu{cpu}/{name}") for name in names]


def test_a_profile_tunes_its_cpus_alone_and_status_reads_the_result_back(tunable, host):
    cluster = tunable(CONFIG)
    pinned = cluster.run("ran", 2, annotations=QUIET)
    assert cpus(pinned) == {2, 3}
    assert power(host, 2) == power(host, 3) == ["n/a", "performance", "2500000", "3000000"]
    assert power(host, 4) == ["0", "powersave", "800000", "2000000"]
    expected = {"default": "fff3", "0": "0-15", "24": "0-1,4-15", "25": "0-1", "26": "0,14-15", "27": "2"}
    assert irqs(host) == expected
    assert cluster.kernel.read(cgroup_of(pinned), "cpuset.cpus.partition") == "isolated"

    put(host.root, f"{CPU}/cpu3/cpufreq/scaling_governor", "powersave")
    put(host.root, "proc/schedstat", "version 15\ncpu2 0 0\ncpu3 0 0\ndomain0 0008 0\n")
    (shown,) = report.status(cluster.runtime.engine.view).containers
    assert {it.name: (it.requested, it.granted, it.actual) for it in shown.settings} == {
        "cpus": ("2", "2-3", "2-3"),
        "memory-nodes": ("best-effort", "0", ""),
        "load-balancing": ("off", "off", "on for 3"),
        "interrupts": ("off", "off", "2 left"),
        "wake-latency": ("0us", "0us", "0us"),
        "governor": ("performance", "performance", "performance, powersave"),
        "frequency": ("2500MHz-3000MHz",) * 3,
        "realtime-budget": ("100%",) * 3,
    }


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_containers_share_files_and_the_last_to_end_puts_them_back(tunable, host, order):
    cluster = tunable(CONFIG)
    first = cluster.kernel.snapshot()
    running = {n: cluster.run(f"ran{n}", 2 + 2 * n, annotations=QUIET) for n in range(3)}
    for n in order:
        held = cpulist.of(cpu for container in running.values() for cpu in cpus(container))
        assert irqs(host)["default"] == f"{0xFFFF & ~held:04x}"
        assert files.read(host.root / "proc/sys/kernel/sched_rt_runtime_us") == "-1"
        cluster.delete(running.pop(n))
    assert cluster.kernel.snapshot() == first


def test_wherever_the_agent_dies_the_next_one_puts_everything_back(tunable):
    cluster = tunable(CONFIG)
    first = cluster.kernel.snapshot()
    for writes in itertools.count():
        cluster.kernel.writes_left = writes
        try:
            one, two = (cluster.run(f"ran{n}", 2, annotations=QUIET) for n in range(2))
            cluster.delete(one)
            cluster.delete(two)
            break
        except Killed:
            cluster.kernel.writes_left = None
        for folder in cluster.kernel.mount.glob("*/*-pod*"):
            shutil.rmtree(folder)
        cluster.pods, cluster.containers = {}, {}
        cluster.runtime.restart_agent()
        cluster.synchronize()
        assert cluster.kernel.snapshot() == first, writes
    assert writes > 50


def test_after_a_reboot_nothing_is_replayed(tunable, host):
    cluster = tunable(CONFIG)
    cluster.run("ran", 2, annotations=QUIET)
    cluster.runtime.close()
    put(host.root, "proc/sys/kernel/random/boot_id", "second")
    cluster.kernel.writes.clear()
    cluster.runtime.restart_agent()
    cluster.runtime.accept()
    assert cluster.kernel.writes == []


def test_what_others_write_to_interrupts_meanwhile_is_kept(tunable, host):
    cluster = tunable(CONFIG)
    pinned = cluster.run("ran", 2, annotations=asking(interrupts="off"))
    put(host.root, "proc/irq/24/smp_affinity_list", "9")  # irqbalance
    put(host.root, "proc/irq/26/smp_affinity_list", "3-4")
    put(host.root, "proc/irq/default_smp_affinity", "0ff3")  # CRI-O
    cluster.runtime.engine.operations.reconcile()
    assert irqs(host)["26"] == "4"
    cluster.delete(pinned)
    assert [irqs(host)[name] for name in ("24", "25", "26", "default")] == ["9", "3", "3-4", "0fff"]


def test_housekeeping_keeps_the_first_core_through_a_resize_and_names_it(tunable, host):
    cluster = tunable(CONFIG)
    early = cluster.run("early", 2)
    pinned = cluster.run("ran", 4, annotations={"irq-load-balancing.crio.io": "housekeeping"})
    variables = {each.name: each.value for each in cluster.adjustments[pinned.id].variables}
    assert (variables["OPENSHIFT_HOUSEKEEPING_CPUS"], irqs(host)["default"]) == ("4-5", "ff3f")
    cluster.delete(early)
    cluster.update(pinned, cpu=6)
    assert irqs(host)["default"] == "ff33"


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        ("etc/default/irqbalance", "#IRQBALANCE_BANNED_CPULIST=9\nIRQBALANCE_ARGS=", "2-3"),
        ("etc/default/irqbalance", 'IRQBALANCE_BANNED_CPULIST="8-9" # mine', "2-3,8-9"),
        ("etc/sysconfig/irqbalance", "IRQBALANCE_BANNED_CPUS=1,100\nIRQBALANCE_BANNED_CPULIST=9", "2-3,8,32"),
        (f"{CPU}/nohz_full", "12-15", "2-3,12-15"),
        (f"{CPU}/nohz_full", "(null)", "2-3"),
    ],
)
def test_irqbalance_goes_on_avoiding_what_it_did(tmp_path, path, text, expected):
    put(tmp_path, path, text)
    mask, listed = (line.partition("=")[2] for line in irqbalance.environment(tmp_path, 0b1100).split())
    assert (listed, cpulist.render(int(mask.replace(",", ""), 16))) == (expected, expected)


def test_a_cpu_that_was_offline_at_the_stop_is_put_back_when_it_returns(tunable, host):
    cluster = tunable(CONFIG)
    before, pinned = power(host, 3), cluster.run("ran", 2, annotations=QUIET)
    policy = host.root / f"{CPU}/cpufreq/policy3"
    policy.rename(host.folder / "away")
    set_online(host.root, "0-2,4-15")
    cluster.delete(pinned)
    (host.folder / "away").rename(policy)
    set_online(host.root, "0-15")
    cluster.runtime.engine.operations.reconcile()
    assert power(host, 3) == before


@pytest.mark.parametrize(
    ("asked", "change", "words"),
    [
        ({"governor": "ondemand"}, {}, "no such governor; use performance or powersave"),
        ({"governor": "performance"}, {"cpu3/cpufreq/scaling_available_governors": None}, "no cpufreq"),
        ({"frequency": "3GHz"}, {"cpu3/cpufreq/affected_cpus": "3 4"}, "shares its clock with CPU 4"),
        ({"frequency": "3GHz-"}, {}, "give both ends"),
        ({"frequency": "4GHz"}, {}, "runs at 800MHz-3500MHz"),
        ({"wake_latency": "5us"}, {"cpu2/power/pm_qos_resume_latency_us": None}, "CPU 2 has no"),
        ({"interrupts": "housekeeping"}, {}, "request more CPUs"),
        ({"realtime_budget": "50%"}, {}, "one budget of 95%"),
        ({"cgroup": "memory.hihg=1G"}, {}, "have no memory.hihg"),
    ],
)
def test_what_the_machine_cannot_honour_is_refused_by_name_before_any_change(
    tunable, host, asked, change, words
):
    cluster = tunable(CONFIG)
    for name, text in change.items():
        put(host.root / CPU, name, text) if text else (host.root / CPU / name).unlink()
    refusal = cluster.refusal("ran", 2, annotations=asking(load_balancing="off", **asked))
    assert words in refusal
    assert f"(annotation {next(iter(asking(**asked)))})" in refusal
    assert (cluster.kernel.writes, cluster.runtime.engine.view.ledger.grants.held) == ([], 0)


def test_a_write_that_fails_keeps_only_its_own_container_from_starting(tunable):
    cluster = tunable(CONFIG)
    cluster.kernel.refuses["policy2/scaling_governor"] = errno.EINVAL
    assert "governor cannot be set" in cluster.refusal("first", 2, annotations=QUIET)
    assert cpus(cluster.run("second", 2, annotations=QUIET)) == {4, 5}


def test_a_stopped_sidecars_cgroup_is_moved_out_of_a_partitions_way(tunable):
    cluster = tunable(CONFIG)
    pod = cluster.run_pod("ran", annotations=asking(host_processes="off"))
    main = cluster.create(cluster.describe(pod, cpu=2))
    cluster.kernel.make(stale := f"{os.path.dirname(cgroup_of(main))}/stale.scope")
    put(cluster.kernel.folder(stale), "cpuset.cpus", "2-15")
    cluster.start(main)
    assert cluster.kernel.read(stale) == "4-15"
    assert cluster.kernel.read(cgroup_of(main), "cpuset.cpus.partition") == "root"


def test_a_kernel_without_remote_partitions_keeps_the_host_off_but_cannot_stop_balancing(tunable):
    cluster = tunable(CONFIG, partitions=False)
    first = cluster.kernel.snapshot()
    assert "use Linux 6.7" in cluster.refusal("ran", 2, annotations=asking(load_balancing="off"))
    pinned = cluster.run("hpc", 2, annotations=asking(host_processes="off", interrupts="off"))
    assert [cluster.kernel.read(top) for top in ("/system.slice", "/kubepods.slice")] == ["0-1,4-15", ""]
    cluster.delete(pinned)
    assert cluster.kernel.snapshot() == first


def test_cgroup_keys_go_in_the_spec_and_outlast_the_kubelets_resize(tunable):
    cluster = tunable(CONFIG)
    web = cluster.run("web", 1, "burstable", asking(cgroup="memory.high=32M"))
    assert dict(cluster.adjustments[web.id].linux.resources.unified) == {"memory.high": str(32 << 20)}
    cluster.update(web, cpu=2)
    assert dict(cluster.replied[0].linux.resources.unified) == {"memory.high": str(32 << 20)}


def test_cgroup_v1_budgets_are_summed_up_the_tree_and_bounded_by_the_roots(tunable):
    cluster = tunable(CONFIG, version=1)
    kernel, started = cluster.kernel, []
    put(kernel.folder("/", "cpu"), "cpu.rt_runtime_us", 950_000)
    put(kernel.folder("/kubepods.slice", "cpu"), "cpu.rt_runtime_us", 0)
    assert "set realtime-budget" in cluster.refusal("bare", 2, annotations=asking(realtime="fifo"))
    for name in "first", "second":
        pod = cluster.run_pod(name, annotations=asking(realtime_budget="40%"))
        started.append(main := cluster.create(cluster.describe(pod, cpu=2)))
        for cgroup in cgroup_of(main), os.path.dirname(cgroup_of(main)):
            put(kernel.folder(cgroup, "cpu"), "cpu.rt_runtime_us", 0)
        cluster.start(main)
    budgets = [kernel.read(cgroup, "cpu.rt_runtime_us") for cgroup in ("/kubepods.slice", cgroup_of(main))]
    assert budgets == ["800000", "400000"]
    assert "share 95% and have 80%" in cluster.refusal("third", 2, annotations=asking(realtime_budget="40%"))
    for container in started:
        cluster.delete(container)
    assert kernel.read("/kubepods.slice", "cpu.rt_runtime_us") == "0"


@contextlib.contextmanager
def process_in(folder):
    with subprocess.Popen(["sleep", "60"]) as process:
        put(folder, "cgroup.procs", process.pid)
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.parametrize("who", ["agent", "relay"])
def test_crio_cannot_start_a_container_that_was_refused(tunable, host, who):
    cluster = tunable(CONFIG, CRIO)
    main = cluster.create(cluster.describe(cluster.run_pod("ran", annotations=QUIET), cpu=2))
    cluster.kernel.refuses["cpuset.cpus.partition"] = errno.EINVAL
    with process_in(cluster.kernel.folder(cgroup_of(main) + "/container")) as process:
        if who == "agent":
            with pytest.raises(Refused, match="load-balancing cannot be set"):
                cluster.start(main)
        else:
            event = helpers.event(cluster.pods[main.pod_id], main)
            assert Fallback([str(host.run)], print).answer(protocol.START, event)[0] == protocol.REFUSED
    assert process.returncode == -signal.SIGKILL


def test_under_crio_its_own_keys_are_its_to_apply(tunable, host):
    cluster = tunable(CONFIG + '[cpu]\npin = "opt-in"', CRIO)
    keys = {"cpu-load-balancing.crio.io": "disable", "irq-load-balancing.crio.io": "disable"}
    theirs = cluster.run("theirs", 2, annotations=keys | asking(interrupts="off", wake_latency="9"))
    assert (cpus(theirs), power(host, 2)[0], irqs(host)["default"]) == ({2, 3}, "9", "ffff")
    assert cluster.kernel.read(cgroup_of(theirs), "cpuset.cpus.partition") == "member"
    cluster.run("ours", 2, annotations=asking(interrupts="off"))
    assert irqs(host)["default"] == "ffcf"
    assert "CPULIST=2-5" in files.read(host.run / "irqbalance.env")
    with pytest.raises(Refused, match="does not follow a resize"):
        cluster.update(theirs, cpu=4)
    assert "needs exclusive" in cluster.refusal("pool", 2, annotations=keys | asking(cpus="shared"))


def test_the_shared_cpus_that_crio_adds_are_left_there(tunable, host):
    cluster = tunable(CONFIG, CRIO)
    main = cluster.describe(cluster.run_pod("ran", annotations={"cpu-shared.crio.io/main": "enable"}), cpu=2)
    cluster.create(main).linux.resources.cpu.cpus = "1-3"
    cluster.start(main)
    cluster.runtime.engine.operations.reconcile()
    cluster.synchronize()
    assert cluster.kernel.read(cgroup_of(main)) == "1-3"
    assert json.loads(files.read(host.run / "fallback.json"))["shared"] == "4-15"


def test_a_cgroup_that_goes_while_its_tuning_is_read_says_nothing(tunable, monkeypatch):
    cluster = tunable(CONFIG)
    container, view = cluster.run("ran", 2), cluster.runtime.engine.view
    exists = iter([True])
    monkeypatch.setattr(type(view.tree), "exists", lambda *_: next(exists, False))
    assert read_back.actual(view.tree, view.pools, view.ledger.grants.rows[container.id], "realtime") == ""
