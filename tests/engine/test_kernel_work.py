"""`kernel-work: off` on plain files, with a model of the kernel's rules for its threads."""

import errno
import itertools

import pytest

from agent import files
from agent.api import report
from agent.engine import host_restore
from agent.host import kernel_work, threads, workqueues
from agent.topology import cpulist
from tests.fakes.cluster import cpus
from tests.fakes.kernel import Killed
from tests.fakes.machines import CPU, put
from tests.fakes.pure_node import asking
from tests.fakes.tuning import CONFIG

OFF = asking(kernel_work="off")
RPS = "sys/class/net/eth0/queues/rx-{}/rps_cpus"
MASKS = {
    workqueues.MASK: "ffff",
    kernel_work.WATCHDOG: "0-15",
    kernel_work.RPS_DEFAULT: "fffe",
    RPS.format(0): "ff0f",
    RPS.format(1): "0000",
    RPS.format(2): "000c",
}
MOVABLE, BOUND, OF_USER = 0x00200040, 0x04200040, 0x00400100
THREADS = {
    "kthreadd": "0-15",
    "rcu) preempt": "0-15",
    "kswapd0": "0-7",
    "kswapd1": "8-15",
    "napi/eth0": "3",
    "tuned": "0-1",
}


class Threads:
    """An affinity that is set from outside is remembered, and inherited from kthreadd, as since Linux 6.2."""

    def __init__(self, kernel, monkeypatch):
        self._kernel, self.ids, self.masks, self.hidden = kernel, {}, {}, 0
        self.remembered, self.forgets_hidden = set(), False
        self._next = itertools.count(2)
        monkeypatch.setattr(threads, "affinity", lambda thread: self.masks.get(thread, 0) & ~self.hidden)
        monkeypatch.setattr(threads, "set_affinity", self._set)
        for name, listed in THREADS.items():
            self.start(name, listed)
        self.start("ksoftirqd/2", "2", BOUND)
        self.start("sshd", "0-15", OF_USER)

    def start(self, name, listed, flags=MOVABLE, id=None):
        self.ids[name] = thread = id or next(self._next)
        mask = cpulist.parse(listed)
        self.masks[thread] = mask & self.masks.get(2, mask) or mask
        fields = ["S", 2, 0, 0, 0, -1, flags, *[0] * 12, len(self.ids)]
        put(self._kernel.root, f"proc/{thread}/stat", f"{thread} ({name}) {' '.join(map(str, fields))}")
        name = "tasks" if self._kernel.version == 1 else "cgroup.threads"
        put(self._kernel.folder("/"), name, "\n".join(map(str, self.masks)))

    def hide(self, listed):
        """As another program's partition does."""
        self.hidden = cpulist.parse(listed)
        put(self._kernel.mount, "cpuset.cpus.effective", cpulist.render(0xFFFF & ~self.hidden))

    def _set(self, thread, mask):
        if self._kernel.writes_left is not None:
            if not self._kernel.writes_left:
                raise Killed
            self._kernel.writes_left -= 1
        self.masks[thread] = mask & ~self.hidden if self.forgets_hidden else mask
        self.remembered.add(thread)

    def state(self):
        masks = {path: files.read(self._kernel.root / path) for path in MASKS}
        masks[workqueues.MASK] = masks[workqueues.MASK][-4:]
        return masks | {name: cpulist.render(self.masks[thread]) for name, thread in self.ids.items()}


@pytest.fixture
def cluster(tunable, request):
    cluster = tunable(CONFIG, version=getattr(request, "param", 2))
    for path, value in MASKS.items():
        put(cluster.kernel.root, path, value)
    return cluster


@pytest.fixture
def work(cluster, monkeypatch):
    return Threads(cluster.kernel, monkeypatch)


FIRST = MASKS | THREADS | {"ksoftirqd/2": "2", "sshd": "0-15"}
OFF_2_AND_3 = FIRST | {
    workqueues.MASK: "fff3",
    kernel_work.WATCHDOG: "0-1,4-15",
    kernel_work.RPS_DEFAULT: "fff2",
    RPS.format(0): "ff03",
    RPS.format(2): "0003",
    "kthreadd": "0-1,4-15",
    "rcu) preempt": "0-1,4-15",
    "kswapd0": "0-1,4-7",
    "napi/eth0": "0-1",
}


def reconcile(cluster):
    cluster.runtime.engine.operations.reconcile()
    return cluster.runtime.engine.operations.take_repairs()


@pytest.mark.parametrize("cluster", [1, 2], indirect=True)
def test_the_movable_work_leaves_its_cpus_and_comes_back(cluster, work):
    quiet = cluster.run("quiet", 2, annotations=OFF)
    assert (cpus(quiet), work.state(), cluster.runtime.problems()) == ({2, 3}, OFF_2_AND_3, [])
    (shown,) = report.status(cluster.runtime.engine.view).containers
    assert {it.name: it.actual for it in shown.settings}["kernel-work"] == "off"
    cluster.stop(quiet)
    assert work.state() == FIRST
    assert not {it.kind for it in cluster.runtime.undo_records().values()} & {"kernel threads", "kernel work"}


def test_it_implies_no_other_setting_and_needs_permission(cluster, work, host):
    cluster.run("quiet", 2, annotations=OFF)
    assert not [path for path, _ in cluster.kernel.writes if "irq" in path or "partition" in path]
    host.configure()
    assert 'add "kernel-work" to tuning.allow' in cluster.refusal("other", 2, annotations=OFF)


def test_it_follows_a_resize_and_a_second_container(cluster, work):
    first = cluster.run("first", 2, annotations=OFF)
    second = cluster.run("second", 2, annotations=OFF | asking(load_balancing="off"))
    cluster.update(first, cpu=4)
    left = cpulist.of(set(range(16)) - cpus(first) - cpus(second))
    state = work.state()
    assert (state["kthreadd"], state[workqueues.MASK]) == (cpulist.render(left), f"{left:04x}")
    cluster.stop(second)
    cluster.update(first, cpu=2)
    assert work.state() == OFF_2_AND_3


@pytest.mark.parametrize("checked", [False, True])
def test_threads_that_start_later_get_the_cpus_back_too(cluster, work, checked):
    quiet = cluster.run("quiet", 2, annotations=OFF)
    later = {"jbd2": "0-15", "kcompactd0": "0-7", "kcompactd1": "8-15", "chosen": "5"}
    for name, listed in later.items():
        work.start(name, listed)
    if checked:
        assert reconcile(cluster) == []
    cluster.stop(quiet)
    assert work.state() == FIRST | later


def test_where_a_later_thread_has_all_cpus_that_is_a_problem_until_the_next_check(cluster, work):
    cluster.run("quiet", 2, annotations=OFF)
    work.start("jbd2", "0-15")
    work.masks[work.ids["jbd2"]] = 0xFFFF
    assert "the kernel has it as on for 1 kernel thread" in cluster.runtime.problems()[0]
    reconcile(cluster)
    assert (work.state(), cluster.runtime.problems()) == (OFF_2_AND_3 | {"jbd2": "0-1,4-15"}, [])


def test_a_thread_that_was_confined_does_not_gain_the_cpus_that_its_node_had_lost(cluster, work):
    quiet = cluster.run("quiet", 6, annotations=OFF)
    assert cpus(quiet) == set(range(2, 8))
    reconcile(cluster)
    cluster.stop(quiet)
    assert work.state() == FIRST


def test_a_thread_with_the_id_of_one_that_has_ended_keeps_its_own_cpus(cluster, work):
    quiet = cluster.run("quiet", 2, annotations=OFF)
    work.start("other", "0-1", id=work.ids["napi/eth0"])
    cluster.stop(quiet)
    assert work.state()["other"] == "0-1"


@pytest.mark.parametrize("forgets_hidden", [False, True], ids=["Linux 6.12", "Linux 7.2"])
def test_cpus_that_a_partition_hides_meanwhile_are_not_lost(cluster, work, forgets_hidden):
    work.forgets_hidden = forgets_hidden
    work.hide("6-7,14-15")
    quiet = cluster.run("quiet", 2, annotations=OFF)
    work.hide("6-7")
    cluster.stop(quiet)
    work.hide("")
    cluster.run("next", 2)
    assert work.state() == FIRST
    assert "kernel threads" not in {it.kind for it in cluster.runtime.undo_records().values()}


def test_the_kernel_remembers_the_affinity_of_threads_that_were_elsewhere_already(cluster, work):
    cluster.run("quiet", 2, annotations=OFF)
    assert work.remembered == {work.ids[name] for name in THREADS}


def test_a_thread_that_tuned_confines_meanwhile_stays_so(cluster, work):
    quiet = cluster.run("quiet", 6, annotations=OFF)
    work.masks[work.ids["rcu) preempt"]] = 0b11
    cluster.stop(quiet)
    assert work.state() == FIRST | {"rcu) preempt": "0-1"}


def test_rps_does_not_fall_back_to_cpus_without_a_tick_which_the_kernel_would_drop(tunable, host):
    put(host.root, f"{CPU}/nohz_full", "1-15")
    cluster = tunable(CONFIG)
    put(host.root, RPS.format(0), "000c")
    cluster.run("quiet", 2, annotations=OFF)
    assert files.read(host.root / RPS.format(0)) == "0001"


def test_a_partition_alone_leaves_the_workqueues_of_an_older_kernel(cluster):
    cluster.run("ran", 2, annotations=asking(load_balancing="off"))
    assert not [path for path, _ in cluster.kernel.writes if "workqueue" in path]


def test_what_tuned_sets_meanwhile_is_reported_narrowed_and_put_back(cluster, work):
    quiet = cluster.run("quiet", 2, annotations=OFF)
    theirs = {workqueues.MASK: "00ff", kernel_work.WATCHDOG: "0-3", RPS.format(0): "0003"}
    for path, value in theirs.items():
        put(cluster.kernel.root, path, value)
    work.masks[2] = 0x0F0F
    (problem,) = cluster.runtime.problems()
    assert "as on for workqueues, the watchdog and 1 kernel thread" in problem

    repairs = " ".join(reconcile(cluster))
    assert all(part in repairs for part in (workqueues.MASK, kernel_work.WATCHDOG, "kthreadd"))
    narrowed = {workqueues.MASK: "00f3", kernel_work.WATCHDOG: "0-1", "kthreadd": "0-1,8-11"}
    assert (work.state(), cluster.runtime.problems()) == (OFF_2_AND_3 | theirs | narrowed, [])
    cluster.stop(quiet)
    assert work.state() == FIRST | theirs | {"kthreadd": "0-3,8-11"}


def test_a_mask_that_the_kernel_refuses_keeps_the_container_from_starting(cluster, work):
    cluster.kernel.refuses["rx-0"] = errno.EPERM
    assert "kernel-work cannot be set" in cluster.refusal("quiet", 2, annotations=OFF)


@pytest.mark.parametrize("writes", range(9))
@pytest.mark.parametrize("step", ["start", "stop"])
def test_the_next_agent_finishes_what_a_killed_one_has_left(cluster, work, step, writes):
    quiet = cluster.describe(cluster.run_pod("quiet", annotations=OFF), cpu=2)
    if step == "stop":
        cluster.start(cluster.create(quiet))
        work.start("jbd2", "0-15")
    cluster.kernel.writes_left = writes
    with pytest.raises(Killed):
        cluster.stop(quiet) if step == "stop" else cluster.create(quiet)
    cluster.kernel.writes_left = None
    cluster.runtime.restart_agent()
    if step == "start":
        cluster.start(cluster.create(quiet))
        assert work.state() == OFF_2_AND_3
        cluster.stop(quiet)
    cluster.synchronize()
    assert work.state() == FIRST | ({"jbd2": "0-15"} if step == "stop" else {})


def test_it_is_kept_when_the_checkpoint_is_lost_and_put_back_by_uninstall(cluster, work):
    cluster.run("quiet", 2, annotations=OFF)
    cluster.runtime.lose_checkpoint()
    cluster.synchronize()
    assert (work.state(), cluster.runtime.problems()) == (OFF_2_AND_3, [])
    assert host_restore.restore_host(cluster.runtime.environment.paths, systemd_runs=lambda: False) == []
    assert work.state() == FIRST
