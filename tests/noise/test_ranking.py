"""From events, samples and counters to the ranked list."""

import pytest

from agent.noise import ranking, remedies, tally, target
from agent.noise.procfs import Boot, Counters, Row, Stat, Throttling
from agent.noise.ring import LOST, Event
from agent.noise.tally import HandlerTimes, Lineage, Process, Runs
from agent.noise.target import Owner, Pinned, Target
from agent.topology.cpulist import parse

POD = "/kubepods/pod1a"
MAIN = Pinned("main", parse("2-3"), beyond_first_core=parse("3"))
TARGET = Target("default", "db", "1a", POD, (MAIN,), (("main", f"{POD}/main"),))
OWNERS = {f"{POD}/main": Owner("container", "default/db/main")}
CRON, RUNTIME, WORKLOAD, KTHREADD = 10, 20, 30, 2
CGROUPS = {
    CRON: "/system.slice/cron.service",
    RUNTIME: "/system.slice/containerd.service",
    WORKLOAD: f"{POD}/main/container",
    KTHREADD: "/",
}
THREAD, INTO_CGROUP = 1 << 16, 1 << 33
START = 1000


class Watch:
    """`alive` has the cgroups of the threads that /proc still shows."""

    def __init__(self):
        self.alive, self.times = {}, HandlerTimes(START)
        scanned = {it: Process(it, followed={0: path}, origin={0: path}) for it, path in CGROUPS.items()}
        self.lineage = Lineage(scanned, 0, self._look_up)
        self.runs = Runs(self.lineage, START)

    def _look_up(self, thread):
        return Process(thread, read={0: self.alive[thread]} if thread in self.alive else None)

    def tell(self, name, *values):
        self.lineage.add([Event(1, 0, name, values)])

    def run(self, thread, name="job", start=2000, end=2010, cpu=2, functions=()):
        events = [Event(start, cpu, tally.SWITCH, (0, b"swapper", thread, b"before exec"))]
        events += [Event(start, cpu, tally.WORK, (address,)) for address in functions]
        self.runs.add([*events, Event(end, cpu, tally.SWITCH, (thread, name.encode(), 0, b"swapper"))])

    def rank(self, before=None, after=None, **more):
        counters = before or Counters(), after or Counters()
        return ranking.rank(ranking.Seen(TARGET, *counters, self.runs.usages, self.times, OWNERS, **more))

    def named(self):
        return [(each.kind, each.name, each.owner) for each in self.rank()]


@pytest.fixture
def watch():
    return Watch()


def test_ended_threads_belong_to_their_ancestors_unit_and_share_a_line(watch):
    watch.tell(tally.BIRTH, CRON, 11, 0)
    watch.tell(tally.BIRTH, 11, 12, THREAD)
    watch.run(11)
    watch.run(12, start=3000, end=3005, cpu=3)
    (found,) = watch.rank()
    assert (found.kind, found.name, found.owner) == ("foreign-thread", "job", "unit cron.service")
    assert (found.threads, found.cpus, found.times, found.nanoseconds) == ((11, 12), parse("2-3"), 2, 15)


def test_an_id_that_is_used_again_has_another_owner(watch):
    watch.tell(tally.BIRTH, WORKLOAD, 31, 0)
    watch.run(31, "own")
    watch.tell(tally.BIRTH, CRON, 31, 0)
    watch.run(31)
    assert watch.named() == [("foreign-thread", "job", "unit cron.service")]


def test_a_probe_is_the_pods_own_even_before_it_has_joined(watch):
    watch.tell(tally.BIRTH, RUNTIME, 21, 0)
    watch.tell(tally.BIRTH, 21, 22, THREAD)
    watch.run(22, "init")
    watch.tell(tally.MOVE, RUNTIME, 21, 0, f"{POD}/main\0".encode())
    watch.tell(tally.BIRTH, 21, 23, 0)
    watch.run(23, "probe")
    assert watch.named() == [("exec", name, "container default/db/main") for name in ("init", "probe")]
    assert watch.rank()[0].remedy.setting == "exec-cpus: housekeeping"


def test_a_process_that_is_born_in_another_cgroup_is_not_charged_to_its_parent(watch):
    watch.alive[21] = f"{POD}/main"
    watch.lineage.preview([Event(1, 0, tally.BIRTH, (RUNTIME, 21, INTO_CGROUP))])
    watch.alive.clear()
    watch.tell(tally.BIRTH, RUNTIME, 21, INTO_CGROUP)
    for path in b"/a.slice/new.service", b"/a.slice":
        watch.tell(tally.POPULATED, RUNTIME, 0, path, 1)
    watch.tell(tally.BIRTH, RUNTIME, 22, INTO_CGROUP)
    watch.tell(tally.BIRTH, RUNTIME, 23, INTO_CGROUP)
    for thread in 21, 22, 23:
        watch.run(thread)
    assert [(each.kind, each.owner, each.detail) for each in watch.rank()] == [
        ("exec", "container default/db/main", ""),
        ("foreign-thread", "unit new.service", ""),
        ("unknown-thread", "unknown", "started from unit containerd.service"),
    ]


def test_after_lost_events_only_what_proc_has_shown_names_an_owner(watch):
    watch.alive[22] = CGROUPS[CRON]
    for thread in 21, 22:
        watch.tell(tally.BIRTH, RUNTIME, thread, 0)
        watch.run(thread)
    watch.tell(LOST)
    assert [each.owner for each in watch.rank()] == ["unit cron.service", "unknown"]


def test_only_the_kernels_threads_pass_for_the_kernels(watch):
    for thread in 3, 4:
        watch.tell(tally.BIRTH, KTHREADD, thread, 0)
    watch.run(3, "kworker/2:1", end=2030, functions=[8, 9, 9, 7])
    watch.run(4, "kworker/u8:2", end=2020)
    watch.run(CRON, "ksoftirqd/2")
    found = watch.rank(symbols={8: "rare", 9: "frequent"}, own_cgroups={0: CGROUPS[CRON]})
    assert [(each.kind, each.detail, each.remedy.setting) for each in found] == [
        ("kernel-thread", "frequent, rare", ""),
        ("kernel-thread", "", "kernel-work: off"),
        ("foreign-thread", "in this command's own cgroup", "host-processes: off"),
    ]


def test_time_counts_from_the_start_to_the_end_and_not_across_lost_events(watch):
    def switch(time, old, new):
        return Event(time, 2, tally.SWITCH, (old, b"job", new, b"job"))

    watch.runs.add([switch(5, 0, RUNTIME), switch(9, RUNTIME, CRON), switch(1007, CRON, 0)])
    watch.runs.add(
        [switch(2000, 0, CRON), Event(5000, 2, LOST), switch(6000, CRON, 0), switch(7000, 0, CRON)]
    )
    watch.runs.finish(7100)
    assert [(each.threads, each.nanoseconds) for each in watch.rank()] == [((CRON,), 107)]


def test_a_thread_that_never_leaves_the_cpu_is_found_by_a_switch_outside_the_watch(watch):
    watch.runs.add([Event(5, 2, tally.SWITCH, (0, b"swapper", CRON, b"before"))])
    later = [Event(9000, cpu, tally.SWITCH, (RUNTIME, b"after", CRON, b"too late")) for cpu in (3, 3)]
    watch.runs.finish(START + 50, later)
    assert [(each.name, each.cpus, each.times, each.nanoseconds) for each in watch.rank()] == [
        ("after", parse("3"), 1, 50),
        ("before", parse("2"), 1, 50),
    ]


def test_a_sample_accuses_only_threads_that_have_run_since_the_last(watch):
    before = {
        1: Stat("asleep", 2, nanoseconds=5, runs=1),
        4: Stat("busy", 2, nanoseconds=5, runs=1),
        5: Stat("came", 7, nanoseconds=5),
        6: Stat("elsewhere", 7),
    }
    after = before | {
        4: Stat("busy", 2, nanoseconds=55, runs=4),
        5: Stat("came", 3, nanoseconds=999, runs=9),
        6: Stat("elsewhere", 7, nanoseconds=50),
    }
    watch.alive = dict.fromkeys(before, CGROUPS[CRON])
    tally.add_samples(watch.runs.usages, before, after, MAIN.cpus, watch.lineage)
    found = [(each.name, each.times, each.nanoseconds) for each in watch.rank()]
    assert found == [("busy", 3, 50), ("came", 1, None)]

    watch.alive[4] = CGROUPS[WORKLOAD]  # it was about to join the pod
    tally.add_samples(watch.runs.usages, before, after, MAIN.cpus, watch.lineage)
    assert [each.name for each in watch.rank()] == ["came"]


def test_counters_are_ranked_by_time_and_then_by_count(watch):
    before = Counters(
        {"9": Row({2: 2**32 - 1}), "8": Row({2: 500}), "7": Row({2: 5}), "LOC": Row({2: 0, 3: 0})},
        {"HI": Row({2: 0}), "RCU": Row({2: 0})},
        {2: 100},
        {"main": Throttling(1, 10), "": Throttling(4, 4)},
    )
    after = Counters(
        {
            "9": Row({2: 1}, "wrapped"),
            "8": Row({2: 3}, "requested anew"),
            "7": Row({2: 5}, "silent"),
            "6": Row({2: 1}, "new"),
            "LOC": Row({2: 4, 3: 5}, "timer"),
        },
        {"HI": Row({2: 0}), "RCU": Row({2: 6})},
        {2: 400},
        {"main": Throttling(3, 510), "": Throttling(4, 4)},
    )
    for name, number, time in (
        ("irq/irq_handler", 6, 40),
        ("irq/softirq", 1, 30),
        ("irq_vectors/local_timer", 9, 20),
    ):
        watch.times.add([Event(START, 2, f"{name}_entry", [number])])
        watch.times.add([Event(START + time, 2, f"{name}_exit", [number])])
    assert [(each.kind, each.name, each.times, each.nanoseconds) for each in watch.rank(before, after)] == [
        ("throttling", "CPU quota", 2, 500),
        ("steal", "steal time", None, 300),
        ("interrupt", "new", 1, 40),
        ("softirq", "RCU", 6, 30),
        ("tick", "timer", 9, 20),
        ("interrupt", "requested anew", 3, None),
        ("interrupt", "wrapped", 2, None),
    ]


@pytest.mark.parametrize(
    ("cgroups", "expected"),
    [
        ([f"{POD}/main/container"], "container default/db/main"),
        (["/kubepods.slice/kubepods-pod2b_3c.slice/cri-containerd-9.scope"], "pod 2b-3c"),
        (["/bayplan-host-with-a-long-name", "/", "/system.slice/a.service"], "unit a.service"),
        (["/user.slice/user@0.service/app.slice/b.scope/worker"], "unit b.scope"),
        (["/"], "cgroup /"),
    ],
)
def test_a_cgroup_names_its_owner(cgroups, expected):
    assert str(target.owner(cgroups, OWNERS)) == expected


def test_the_remedy_for_a_probe_goes_by_the_containers_cores():
    asking = MAIN._replace(settings=frozenset({"exec-cpus"}))
    assert not remedies.probe(MAIN._replace(beyond_first_core=0), 2).setting, "it would be refused"
    assert "the housekeeping core" in remedies.probe(asking, 2).text
    assert "should have been kept away" in remedies.probe(asking, 3).text


def every_remedy(container, boot):
    yield remedies.foreign_thread(container, Owner("unit", "a.service"))
    yield remedies.probe(container, 2)
    yield remedies.tick(2, boot)
    yield remedies.cpu_interrupt(container, "NMI")
    for is_fixed in False, True:
        yield remedies.device_interrupt(container, 2, boot, is_fixed)
    for name in "kswapd0", "migration/2", "irq/9-acpi", "rcuop/2", "rcuc/2":
        yield remedies.kernel_thread(container, name, 2, boot)
    for name in "TIMER", "RCU", "SCHED", "NET_RX", "BLOCK":
        yield remedies.softirq(container, name, 2, boot)


def test_no_remedy_adds_what_is_there_already():
    def advice(*settings, boot=None, **more):
        found = every_remedy(MAIN._replace(settings=frozenset(settings), **more), boot or Boot())
        return {each.setting.partition(":")[0] or each.boot_parameter for each in found} - {""}

    settings = {"host-processes", "load-balancing", "interrupts", "kernel-work", "exec-cpus"}
    parameters = {"nohz_full=", "rcu_nocbs=", "isolcpus=managed_irq"}
    assert advice() == settings | parameters
    for name in settings - {"load-balancing"}:
        assert advice(name) == (settings | parameters) - {name}
    partitions = {"host-processes", "load-balancing"}
    for without in advice("load-balancing"), advice("plus-shared"), advice(virtual=True):
        assert without == (settings | parameters) - partitions
    assert advice(*settings, boot=Boot(4, 4, 4)) == set()


def test_an_interrupt_on_the_housekeeping_core_has_a_line_of_its_own(watch):
    main = MAIN._replace(settings=frozenset(["interrupts"]), housekeeping=parse("2"))
    after = Counters({"9": Row({2: 2, 3: 1}, "nic")})
    seen = ranking.Seen(TARGET._replace(pinned=(main,)), Counters(), after, {}, watch.times, {})
    expected, stray = ranking.rank(seen)
    assert "housekeeping core" in expected.remedy.text
    assert (stray.cpus, stray.remedy.boot_parameter) == (parse("3"), "isolcpus=managed_irq")
