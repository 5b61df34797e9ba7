"""`status`, `explain` and the list of problems say what the kernel has, setting by setting."""

import errno

import anyio
import pytest

from agent import files
from agent.api import report
from agent.daemon.background import Background
from agent.daemon.chores import Chores
from agent.daemon.server import EventServer
from agent.host import irqbalance
from agent.host.writer import HostWriter
from agent.problem import Reason
from tests.fakes.kernel import cgroup_of
from tests.fakes.machines import CPU, put, set_online
from tests.fakes.pure_node import asking
from tests.fakes.tuning import CONFIG, CRIO, QUIET

NO_INTERRUPTS = asking(interrupts="off")


def reasons(cluster):
    return [problem.reason for problem in cluster.runtime.engine.view.problems()]


def shown(cluster):
    (container,) = report.status(cluster.runtime.engine.view).containers
    return container


def explained(cluster):
    (account,) = report.accounts(cluster.runtime.engine.view, "", "ran")
    return "\n".join(account.reasons)


def start_new_agent(cluster):
    cluster.runtime.restart_agent()
    EventServer(cluster.runtime.engine, None)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOSPC, errno.EBUSY])
def test_an_interrupt_that_does_not_move_is_named_and_its_container_starts(tunable, host, code):
    cluster = tunable(CONFIG)
    (host.root / "proc/irq/25/vmd0").mkdir()
    cluster.kernel.refuses["irq/25/"] = code
    cluster.run("ran", 2, annotations=NO_INTERRUPTS)
    cluster.run("other", 2, annotations=NO_INTERRUPTS)
    start_new_agent(cluster)
    (problem,) = cluster.runtime.problems()
    assert problem.startswith("default/ran/main: the kernel does not move interrupt 25 (vmd0) off its CPUs")
    del cluster.kernel.refuses["irq/25/"]
    cluster.runtime.engine.operations.reconcile()
    assert reasons(cluster) == []


def test_a_default_affinity_that_cannot_be_set_still_fails_the_start(tunable):
    cluster = tunable(CONFIG)
    cluster.kernel.refuses["default_smp_affinity"] = errno.EINVAL
    assert "interrupts cannot be set" in cluster.refusal("ran", 2, annotations=NO_INTERRUPTS)


def test_managed_interrupts_are_named_and_are_no_problem(tunable, host):
    cluster = tunable(CONFIG)
    put(host.root, "proc/irq/0/effective_affinity_list", "0")
    cluster.run("ran", 2, annotations=NO_INTERRUPTS)
    assert (reasons(cluster), shown(cluster).settings[-1].actual) == ([], "1 left")
    assert "the kernel alone places interrupt 27," in explained(cluster)


def test_an_interrupt_is_not_left_with_only_offline_cpus(tunable, host):
    set_online(host.root, "0-14")
    cluster = tunable(CONFIG)
    put(host.root, "proc/irq/25/smp_affinity_list", "3,15")
    cluster.run("ran", 2, annotations=NO_INTERRUPTS)
    assert files.read(host.root / "proc/irq/25/smp_affinity_list") == "0-1"


@pytest.mark.parametrize(("listed", "expected"), [("-", "2-3"), ('"-"', "2-3"), ("", "2-15")])
def test_irqbalance_avoids_nohz_full_only_while_it_has_no_list(tmp_path, listed, expected):
    put(tmp_path, f"{CPU}/nohz_full", "2-15")
    put(tmp_path, "etc/default/irqbalance", f"IRQBALANCE_BANNED_CPULIST={listed}")
    assert irqbalance.environment(tmp_path, 0b1100).endswith(f"CPULIST={expected}")


@pytest.mark.parametrize("version", [1, 2])
def test_each_failure_is_about_its_own_setting_also_for_a_new_agent(tunable, host, version):
    cluster = tunable(CONFIG, version=version)
    cluster.run("ran", 2, annotations=QUIET)
    for name, text in {"cpufreq/scaling_governor": "powersave", "power/pm_qos_resume_latency_us": 0}.items():
        put(host.root, f"{CPU}/cpu2/{name}", text)
        cluster.kernel.refuses[name.partition("/")[2]] = errno.EINVAL
    assert reasons(cluster) == [Reason.TUNING_DRIFTED] * 2
    start_new_agent(cluster)
    assert (reasons(cluster), shown(cluster).load_balancing) == ([Reason.HOST_WRITE_FAILED], False)
    assert all(f"{name} cannot be set" in explained(cluster) for name in ("governor", "wake-latency"))


def test_a_partition_that_has_become_invalid_shows_as_balanced(tunable):
    cluster = tunable(CONFIG)
    pinned = cluster.run("ran", 2, annotations=asking(load_balancing="off"))
    put(cluster.kernel.folder(cgroup_of(pinned)), "cpuset.cpus.partition", "isolated invalid (hotplug)")
    assert (shown(cluster).load_balancing, reasons(cluster)) == (True, [Reason.TUNING_DRIFTED])


@pytest.mark.parametrize(
    ("key", "text", "file", "value"),
    [
        ("cpu-load-balancing", "disable", "{cgroup}/cpuset.cpus.partition", "isolated"),
        ("irq-load-balancing", "disable", "proc/irq/default_smp_affinity", "fffb"),
        ("cpu-c-states", "max_latency:5", f"{CPU}/cpu2/power/pm_qos_resume_latency_us", "5"),
        ("cpu-freq-governor", "performance", f"{CPU}/cpu2/cpufreq/scaling_governor", "performance"),
    ],
)
def test_what_is_left_to_crio_is_a_problem_until_the_kernel_has_it(tunable, host, key, text, file, value):
    cluster = tunable(CONFIG, CRIO)
    pinned = cluster.run("ran", 1, annotations={f"{key}.crio.io": text})
    assert (shown(cluster).settings[-1].granted, reasons(cluster)) == (
        "left to CRI-O",
        [Reason.CRIO_DID_NOT_APPLY],
    )
    put(host.root, file.format(cgroup=cluster.kernel.folder(cgroup_of(pinned))), value)
    assert (shown(cluster).settings[-1].granted, reasons(cluster)) == ("by CRI-O", [])
    assert shown(cluster).load_balancing == (key != "cpu-load-balancing")


def test_a_change_that_systemd_refuses_is_a_problem_until_it_is_told(tunable, monkeypatch):
    def refuse(*_):
        raise OSError("systemd hung up")

    cluster = tunable(CONFIG)
    cluster.run("ran", 2, annotations=NO_INTERRUPTS)
    engine, doors = cluster.runtime.engine, cluster.runtime.handlers
    background = Background(engine, doors, Chores(engine, doors))
    with monkeypatch.context() as patched:
        patched.setattr(HostWriter, "call_systemd", refuse)
        anyio.run(background._tell_systemd)
    assert any("irqbalance.env, and may undo or ignore it" in each for each in cluster.runtime.problems())
    anyio.run(background._tell_systemd)
    assert reasons(cluster) == []
