"""`bayplan tune` on plain files: what it writes, what it refuses, and how long a change lasts."""

import errno

import pytest

from agent import files
from agent.api import report
from agent.errors import Refusal
from agent.hooks import protocol
from agent.placement import operator_tuning
from agent.problem import Reason
from agent.state.checkpoint import Checkpoint
from tests.engine.test_pod_level import PodLevel, reasons
from tests.engine.test_virtual_pods import sandbox
from tests.fakes.cluster import cpus, resources
from tests.fakes.kernel import cgroup_of
from tests.fakes.machines import CPU, put
from tests.fakes.pure_node import asking
from tests.fakes.runtime import Refused
from tests.fakes.tuning import CONFIG, CRIO, QUIET

HOSTS = "powersave 800-2000"
PROFILES = "performance 2500-3000"
FAST = {"governor": "performance", "frequency": "3GHz-3.5GHz"}
OPERATORS = "performance 3000-3500"


def tune(cluster, name="ran", governor="", frequency=""):
    return cluster.runtime.engine.operations.tune(name, operator_tuning.parse(governor, frequency))[1]


def reset(cluster, name="ran"):
    return cluster.runtime.engine.operations.tune(name, None)[1]


def clocks(cluster):
    """The governor and the range in MHz, for each CPU that does not have the host's."""
    found = {}
    for cpu in range(16):
        governor, least, most = (
            files.read(cluster.kernel.root / f"{CPU}/cpu{cpu}/cpufreq/scaling_{name}")
            for name in ("governor", "min_freq", "max_freq")
        )
        found[cpu] = f"{governor} {int(least) // 1000}-{int(most) // 1000}"
    return {cpu: text for cpu, text in found.items() if text != HOSTS}


def on(container, text):
    return dict.fromkeys(cpus(container), text)


def said(cluster, pod="ran"):
    accounts = report.accounts(cluster.runtime.engine.view, "", pod)
    return [reason for account in accounts for reason in account.reasons if "operator" in reason]


@pytest.mark.parametrize(("annotations", "own"), [(None, None), (QUIET, PROFILES)])
def test_a_change_is_for_one_container_and_ends_with_it(tunable, annotations, own):
    cluster = tunable(CONFIG)
    first = cluster.kernel.snapshot()
    ran, other = cluster.run("ran", 2, annotations=annotations), cluster.run("other", 2)
    tune(cluster, **FAST)
    assert (clocks(cluster), reasons(cluster)) == ({2: OPERATORS, 3: OPERATORS}, [])
    cluster.stop(ran)
    assert clocks(cluster) == {}
    again = cluster.run(cluster.pods[ran.pod_id], 2)
    assert (clocks(cluster), said(cluster)) == (on(again, own) if own else {}, [])
    cluster.delete(again)
    cluster.delete(other)
    assert cluster.kernel.snapshot() == first


def test_explain_and_status_show_the_operators_value_beside_the_pods(tunable):
    cluster = tunable(CONFIG)
    cluster.run("ran", 2, annotations=asking(frequency="1GHz-2GHz"))
    assert tune(cluster, governor="performance", frequency="-3GHz") == (
        "changed governor from the host's to performance "
        "and frequency from 1000MHz-2000MHz to 1000MHz-3000MHz"
    )
    assert said(cluster) == [
        "an operator set governor=performance, until it ends; its pod asked for no governor",
        "an operator set frequency=1000MHz-3000MHz, until it ends; "
        "its pod asked for frequency=1000MHz-2000MHz",
    ]
    (shown,) = report.status(cluster.runtime.engine.view).containers
    assert {it.name: (it.requested, it.granted, it.actual) for it in shown.settings if it.by_operator} == {
        "governor": ("", "performance", "performance"),
        "frequency": ("1000MHz-2000MHz", "1000MHz-3000MHz", "1000MHz-3000MHz"),
    }


def test_what_a_command_leaves_out_stays_as_it_is(tunable):
    cluster = tunable(CONFIG)
    ran = cluster.run("ran", 2)
    for change, expected in [
        ({"frequency": "-3GHz"}, "powersave 800-3000"),
        ({"governor": "performance"}, "performance 800-3000"),
        ({"frequency": "2.5GHz-"}, "performance 2500-3000"),
        ({"frequency": "1GHz"}, "performance 1000-1000"),
    ]:
        tune(cluster, **change)
        assert clocks(cluster) == on(ran, expected)


@pytest.mark.parametrize(
    ("annotations", "own"),
    [(None, None), (QUIET, PROFILES), (asking(frequency="-1GHz"), "powersave 800-1000")],
)
def test_reset_goes_back_to_what_the_pod_asked_for_and_needs_no_permission(tunable, host, annotations, own):
    cluster = tunable(CONFIG)
    ran = cluster.run("ran", 2, annotations=annotations)
    tune(cluster, **FAST)
    cluster.update(ran, memory=128 << 20)  # which must not judge the pod's range by the operator's ends
    host.configure()
    assert reset(cluster).endswith("it has no setting from an operator now")
    assert (clocks(cluster), said(cluster), reasons(cluster)) == (on(ran, own) if own else {}, [], [])
    assert reset(cluster).startswith("changed nothing")


@pytest.mark.parametrize(
    ("config", "change", "files_now", "words"),
    [
        ("", FAST, {}, 'governor is not allowed on this node; add "governor" to tuning.allow'),
        ('tuning.allow = ["governor"]', FAST, {}, 'add "frequency" to tuning.allow'),
        ('tuning = { allow = ["governor"], namespaces = ["ran"] }', FAST, {}, "to tuning.namespaces"),
        (
            CONFIG,
            {"governor": "ondemand"},
            {},
            "governor (`bayplan tune`) is not possible: CPU 2 has no such",
        ),
        (CONFIG, {"frequency": "4GHz"}, {}, "runs at 800MHz-3500MHz"),
        (CONFIG, {"frequency": "3GHz-"}, {}, "give both ends"),
        (CONFIG, {"frequency": "fast"}, {}, "'fast' is not a frequency; use"),
        (CONFIG, FAST, {"affected_cpus": "3 4"}, "shares its clock with CPU 4"),
        (CONFIG, FAST, {"scaling_available_governors": ""}, "no cpufreq driver"),
    ],
)
def test_what_is_not_permitted_or_not_possible_changes_nothing(
    tunable, host, config, change, files_now, words
):
    cluster = tunable(config)
    cluster.run("ran", 2)
    for name, text in files_now.items():
        put(host.root, f"{CPU}/cpu3/cpufreq/{name}", text)
    cluster.kernel.writes.clear()
    with pytest.raises(Refusal) as refusal:
        tune(cluster, **change)
    assert words in str(refusal.value)
    assert (cluster.kernel.writes, said(cluster)) == ([], [])


def test_what_the_profile_gives_needs_no_permission(tunable):
    cluster = tunable('tuning.allow = ["frequency"]\nprofiles.quiet.governor = "performance"')
    ran = cluster.run("ran", 2, annotations=QUIET)
    tune(cluster, **FAST)
    assert clocks(cluster) == on(ran, OPERATORS)
    with pytest.raises(Refusal, match=r"tuning\.allow"):
        tune(cluster, governor="powersave")


def test_only_a_running_container_with_cpus_of_its_own_is_tuned(tunable):
    cluster = tunable(CONFIG)
    pod, two = cluster.run_pod("ran"), cluster.run_pod("two")
    main, _ = cluster.run(pod, 2), cluster.run(pod, 0.1, name="sidecar")
    cluster.run(two, 2, name="a"), cluster.run(two, 2, name="b")
    cluster.run("web", 1, annotations=asking(cpus="shared"))
    cluster.create(cluster.describe(cluster.run_pod("new"), cpu=2))
    for name, words in {
        "default/ran/sidecar": "no CPUs of its own to tune, because this container requests 100m",
        "web": "because this container's CPUs are shared",
        "new": "has not started",
        "two": "fits default/two/a, default/two/b; name one",
        "none": "has no container here",
        "": "has no container here",
    }.items():
        with pytest.raises(Refusal, match=words):
            tune(cluster, name, **FAST)
    tune(cluster, "ran", **FAST)
    assert clocks(cluster) == on(main, OPERATORS)


def test_pod_cpus_are_tuned_through_their_holder_and_its_followers_keep_their_settings(tunable):
    cluster = tunable(CONFIG)
    pod = PodLevel(cluster, 2, "ran", annotations=asking(frequency="1GHz"))
    a, b = map(pod.run, "ab")
    with pytest.raises(Refusal, match="name default/ran/a, which holds them"):
        tune(cluster, "default/ran/b", **FAST)
    tune(cluster, **FAST)
    pod.resize(4, a, b)
    assert (clocks(cluster), len(cpus(b)), reasons(cluster)) == (on(b, OPERATORS), 4, [])
    cluster.stop(a)
    assert clocks(cluster) == on(b, "powersave 1000-1000")


def test_a_sidecar_that_holds_the_pod_cpus_gets_the_change_and_none_of_what_it_skips(tunable):
    cluster = tunable(CONFIG)
    sidecar = PodLevel(cluster, 2, "ran", annotations=QUIET).run("sidecar", request=0.1)
    tune(cluster, governor="performance")
    assert clocks(cluster) == {2: "performance 800-2000", 3: "performance 800-2000"}
    assert cluster.kernel.read(cgroup_of(sidecar), "cpuset.cpus.partition") == "member"


def test_a_virtual_pod_is_tuned_only_where_a_profile_has_named_its_handler(tunable):
    cluster = tunable(CONFIG + '[profiles.vm]\ngovernor = "performance"\nmatch.runtime_handlers = ["kata"]')
    cluster.run(sandbox(cluster, "plain"), 2)
    named = cluster.run(sandbox(cluster, "ran", handler="kata"), 2)
    with pytest.raises(Refusal, match="virtual pod"):
        tune(cluster, "plain", **FAST)
    tune(cluster, **FAST)
    assert clocks(cluster) == on(named, OPERATORS)


def test_the_governor_that_crio_applies_is_left_to_it(tunable):
    cluster = tunable(CONFIG, CRIO)
    ran = cluster.run("ran", 2, annotations={"cpu-freq-governor.crio.io": "powersave"})
    with pytest.raises(Refusal, match="CRI-O sets the governor"):
        tune(cluster, **FAST)
    tune(cluster, frequency="1GHz")
    assert clocks(cluster) == on(ran, "powersave 1000-1000")


@pytest.mark.parametrize("file", ["policy3/scaling_governor", "policy3/scaling_min_freq"])
@pytest.mark.parametrize("earlier", ["", "1GHz-1.5GHz"])
def test_a_write_that_the_kernel_refuses_fails_the_command_and_leaves_all_as_it_was(tunable, file, earlier):
    cluster = tunable(CONFIG)
    cluster.run("ran", 2)
    tune(cluster, frequency=earlier)
    before = clocks(cluster), said(cluster), set(cluster.runtime.undo_records())
    cluster.kernel.refuses[file] = errno.EIO
    with pytest.raises(Refusal, match=f"keeps the settings that it had, since .*{file}"):
        tune(cluster, **FAST)
    assert (clocks(cluster), said(cluster), set(cluster.runtime.undo_records())) == before
    assert reasons(cluster) == []
    cluster.runtime.restart_agent()
    assert said(cluster) == before[1]


def test_a_reset_that_the_kernel_refuses_fails_too(tunable):
    cluster = tunable(CONFIG)
    ran = cluster.run("ran", 2)
    tune(cluster, **FAST)
    cluster.kernel.refuses["policy3/scaling_governor"] = errno.EIO
    with pytest.raises(Refusal, match="policy3/scaling_governor"):
        reset(cluster)
    assert (clocks(cluster), len(said(cluster))) == (on(ran, OPERATORS), 2)


def test_the_failure_of_another_setting_does_not_fail_the_command(tunable, host):
    cluster = tunable(CONFIG)
    ran = cluster.run("ran", 2, annotations=asking(wake_latency="5us"))
    put(host.root, f"{CPU}/cpu2/power/pm_qos_resume_latency_us", 0)
    cluster.kernel.refuses["pm_qos"] = errno.EIO
    tune(cluster, **FAST)
    assert (clocks(cluster), reasons(cluster)) == (on(ran, OPERATORS), [Reason.HOST_WRITE_FAILED])


def test_a_change_that_cannot_be_stored_is_not_made(tunable, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cluster = tunable(CONFIG)
    cluster.run("ran", 2)
    monkeypatch.setattr(Checkpoint, "_write", full)
    with pytest.raises(Refusal, match="the change cannot be put on record"):
        tune(cluster, **FAST)
    assert (clocks(cluster), said(cluster)) == ({}, [])


def test_it_outlasts_the_agent_a_synchronize_and_its_permission_and_drift_is_repaired(tunable, host):
    cluster = tunable(CONFIG)
    ran = cluster.run("ran", 2)
    tune(cluster, **FAST)
    host.configure()
    cluster.runtime.restart_agent()
    cluster.synchronize()
    assert (clocks(cluster), len(said(cluster))) == (on(ran, OPERATORS), 2)
    put(host.root, f"{CPU}/cpu3/cpufreq/scaling_governor", "powersave")
    (problem,) = cluster.runtime.problems()
    assert "an operator set governor=performance, but the kernel has it as" in problem
    cluster.runtime.engine.operations.reconcile()
    assert clocks(cluster) == on(ran, OPERATORS)


def test_without_a_checkpoint_the_hosts_values_come_back_and_the_pods_loss_is_a_problem(tunable):
    cluster = tunable(CONFIG)
    cluster.run("ran", 2, annotations=asking(frequency="1GHz"))
    tune(cluster, **FAST)
    cluster.runtime.lose_checkpoint()
    cluster.synchronize()
    assert (clocks(cluster), reasons(cluster)) == ({}, [Reason.NEEDS_RESTART])


def test_it_follows_a_resize_and_a_repin_and_waits_while_the_container_is_shared(tunable, host):
    cluster = tunable(CONFIG)
    ran = cluster.run("ran", 2)
    tune(cluster, **FAST)
    for count in 4, 1:
        cluster.update(ran, cpu=count)
        assert clocks(cluster) == dict.fromkeys(range(2, 2 + count), OPERATORS)
    cluster.update(ran, cpu=1.5)
    assert (clocks(cluster), "no effect while it holds no CPUs" in said(cluster)[0]) == ({}, True)
    cluster.update(ran, cpu=2)
    host.configure('cpu.reserved = "0-3"\n' + CONFIG)
    cluster.runtime.engine.operations.repin("ran")
    assert clocks(cluster) == {4: OPERATORS, 5: OPERATORS}


def test_a_change_during_a_resize_stays_when_the_resize_is_cancelled(tunable):
    cluster = tunable(CONFIG)
    ran = cluster.run("ran", 2)
    cluster.runtime.send(protocol.UPDATE, cluster.pods[ran.pod_id], ran, resources(cpu=4))
    tune(cluster, **FAST)
    assert set(clocks(cluster)) == {2, 3, 4, 5}
    cluster.runtime.engine.failed_update(ran.id)
    assert clocks(cluster) == {2: OPERATORS, 3: OPERATORS}


def test_added_cpus_need_todays_permission_and_a_clock_of_their_own(tunable, host):
    cluster = tunable(CONFIG)
    ran = cluster.run("ran", 2)
    tune(cluster, **FAST)
    put(host.root, f"{CPU}/cpu4/cpufreq/affected_cpus", "4 5")
    with pytest.raises(Refused, match=r"`bayplan tune`.*shares its clock with CPU 5"):
        cluster.update(ran, cpu=3)
    host.configure()
    with pytest.raises(Refused, match=r"which an operator has set.*`bayplan tune default/ran/main --reset`"):
        cluster.update(ran, cpu=4)
    cluster.update(ran, cpu=1)
    assert clocks(cluster) == {2: OPERATORS}
