"""Which CPUs bayplan's own units get. The node's tests ask a real kernel."""

import os
import subprocess
import sys

import pytest

from agent import affinity
from agent.cgroups import shield
from agent.cgroups.own_slice import CGROUP
from agent.cgroups.own_slice import NAME as SLICE
from agent.daemon import confinement
from agent.daemon.confinement import Confinement
from agent.host.writer import HostWriter
from agent.install import templates
from agent.policy.config import Paths
from agent.topology import cpulist
from tests.fakes.cluster import cpus
from tests.fakes.machines import CPU, put

EVERY = set(range(16))


@pytest.fixture
def told(host, monkeypatch):
    """The sets of CPUs that systemd is given for the slice."""
    sets = []

    def send(call):
        unit, until_reboot, [(name, (_, value))] = call.body
        assert (unit, until_reboot, name) == (SLICE, True, "AllowedCPUs")
        sets.append(set(cpulist.members(int.from_bytes(value, "little"))))
        put(host.root, f"sys/fs/cgroup{CGROUP}/cpuset.cpus", cpulist.render(cpulist.of(sets[-1])))

    monkeypatch.setattr(confinement.systemd, "send", send)
    put(host.root, "proc/self/cgroup", f"0::{CGROUP}/bayplan.service")
    return sets


def follow(cluster):
    """As a new agent."""
    own = Confinement(cluster.runtime.engine.view)
    if own.needed():
        own.change()()
    assert not own.needed()


def test_the_slice_follows_the_pins_after_the_reply_and_only_when_they_change(tunable, told):
    cluster = tunable()
    follow(cluster)
    db = cluster.run("db", 4)
    assert told == []
    follow(cluster)
    cluster.run("web", 0.1, "burstable")
    follow(cluster)
    pinned = set(cpus(db))
    cluster.delete(db)
    follow(cluster)
    assert told == [EVERY - pinned, EVERY]


def test_named_pools_and_isolated_cpus_are_left_out_too(host, tunable, told):
    put(host.root, f"{CPU}/isolated", "14-15")
    follow(tunable('[cpu_pools.batch]\ncpus = "4-5"'))
    assert told == [EVERY - {4, 5, 14, 15}]


def test_an_observer_and_an_agent_outside_the_slice_confine_nothing(host, tunable, told):
    observed = tunable('[agent]\nmode = "observe"')
    observed.run("db", 4)
    follow(observed)
    put(host.root, "proc/self/cgroup", "0::/system.slice/bayplan.service")
    served = tunable()
    served.run("db", 4)
    follow(served)
    assert told == []


def test_a_refusal_by_systemd_is_logged_and_tried_again(tunable, told, monkeypatch, caplog):
    def refuse(_):
        raise OSError("systemd hung up")

    monkeypatch.setattr(confinement.systemd, "send", refuse)
    cluster = tunable()
    cluster.run("db", 4)
    own = Confinement(cluster.runtime.engine.view)
    own.change()()
    assert own.needed() and "may run on pinned CPUs" in caplog.text


def test_on_cgroup_v1_the_threads_are_moved_and_new_processes_are_told(host, tunable, told, monkeypatch):
    moved = {}
    monkeypatch.setattr(confinement.threads, "set_affinity", moved.__setitem__)
    cluster = tunable(version=1)
    put(host.root, f"sys/fs/cgroup/systemd{CGROUP}/bayplan-relay.service/tasks", "5000001\n5000002")
    left = EVERY - set(cpus(cluster.run("db", 4)))
    follow(cluster)
    assert (told, moved) == ([], dict.fromkeys((5000001, 5000002), cpulist.of(left)))
    assert set(map(int, (host.run / affinity.FILE).read_text().split())) == left


@pytest.mark.parametrize("version", [1, 2])
def test_the_hosts_threads_get_all_their_cpus_back_beside_confined_ones(host, tunable, monkeypatch, version):
    own, other, private = 5000001, 5000002, 0b1100
    masks = {own: 0xFFFF & ~private, other: 0xFFFF}
    monkeypatch.setattr(shield.threads, "affinity", masks.get)
    monkeypatch.setattr(shield.threads, "set_affinity", masks.__setitem__)
    environment = tunable(version=version).runtime.environment
    listing = f"systemd{CGROUP}/a.service/tasks" if version == 1 else f"{CGROUP}/a.service/cgroup.threads"
    put(host.root, f"sys/fs/cgroup/{listing}", own)
    writer = HostWriter(environment.undo, environment.root)
    for taken in private, 0:
        with shield._affinities_kept(environment.tree, writer, "shield", [own, other], taken):
            pass
    assert masks == {own: 0xFFFF & ~private, other: 0xFFFF}


@pytest.mark.parametrize("listed", ["{}", "", "9999", "damaged"])
def test_a_process_moves_itself_only_where_it_can_run(tmp_path, listed):
    mine = os.sched_getaffinity(0)
    put(tmp_path, "cpus", listed.format(min(mine)))
    script = (
        "import os; from agent import affinity as a; a.keep_off_pinned_cpus(); print(os.sched_getaffinity(0))"
    )
    variables = os.environ | {"BAYPLAN_UNPINNED_CPUS": str(tmp_path / "cpus")}
    found = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert eval(found) == ({min(mine)} if listed == "{}" else mine)


def test_every_unit_that_runs_beside_containers_is_in_the_slice():
    texts = templates.units("/c.toml", Paths())
    services = {name: text for name, text in texts.items() if name.endswith(".service")}
    outside = [name for name, text in services.items() if f"Slice={SLICE}\n" not in text]
    assert outside == ["bayplan-runtime-edits.service"]  # which ends before the runtime starts
    untold = [name for name, text in services.items() if f"=/run/bayplan/{affinity.FILE}\n" not in text]
    assert untold == ["bayplan-plugin-counted.service", *outside]  # the first cannot enter that folder
