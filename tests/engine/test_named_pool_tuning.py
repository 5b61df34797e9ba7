"""The host settings that a named pool has from its profiles."""

from agent.topology import cpulist
from tests.engine.test_named_pools import BATCH, JOIN, member, pool_of, reasons
from tests.fakes.cluster import cpus
from tests.fakes.machines import CPU, put

QUIET = f"""{BATCH}
[profiles.quiet]
cpu_pool = "batch"
governor = "performance"
wake_latency = 0
interrupts = false
"""


def having(node, name, value):
    folder = node.runtime.host.root / CPU
    return {cpu for cpu in range(16) if (folder / f"cpu{cpu}/{name}").read_text().strip() == value}


def test_a_pool_has_its_profiles_host_settings_while_it_has_members(tunable):
    node = tunable(QUIET)
    root, untouched = node.runtime.host.root, node.kernel.snapshot()

    def check(expected):
        assert having(node, "cpufreq/scaling_governor", "performance") == expected
        assert having(node, "power/pm_qos_resume_latency_us", "n/a") == expected
        for_interrupts = cpulist.parse((root / "proc/irq/24/smp_affinity_list").read_text().strip())
        assert set(cpulist.members(for_interrupts)) == set(range(16)) - expected

    check(set())
    first = node.run("first", 1, "burstable", {"profile.bayplan": "quiet"})
    check(cpus(first))
    second = member(node, "second", 3)
    check(cpus(second))
    assert len(cpus(second)) == 4 and not reasons(node)
    node.delete(first)
    node.delete(second)
    assert node.kernel.snapshot() == untouched


def test_a_member_is_refused_if_its_pool_cannot_have_a_setting(tunable):
    node = tunable(QUIET.replace("performance", "ondemand"))
    assert "governor (pool batch) is not possible" in node.refusal("job", 1, "burstable", JOIN)


def test_a_pool_that_gives_up_part_of_a_core_keeps_its_settings_on_the_others(tunable):
    node = tunable(QUIET)
    root = node.runtime.host.root
    for cpu in range(16):
        put(root, f"{CPU}/cpufreq/policy{cpu}/affected_cpus", f"{cpu & ~1} {cpu | 1}")
    member(node, "job", 3)
    node.run("web", 10.5, "burstable")
    pool = pool_of(node)
    assert having(node, "power/pm_qos_resume_latency_us", "n/a") == pool and len(pool) == 3
    assert having(node, "cpufreq/scaling_governor", "performance") == {cpu for cpu in pool if cpu ^ 1 in pool}
    assert "give the pool all CPUs of a clock" in node.runtime.problems()[0]
