"""The command and its watch on a made-up host, which has no tracefs."""

import json
import os
import pty
import re
import subprocess
import sys
from argparse import Namespace

import pytest

from agent import config_files
from agent.cli import noise
from agent.errors import SetupError
from agent.noise import cleanup, target, tracefs, watch
from agent.placement.pools import Pools
from agent.placement.records import Grant, Placement
from agent.policy.request import Request
from agent.topology import cpulist, sysfs
from testnode.wait import until
from tests.cli.helpers import BAYPLAN, ENVIRONMENT, bayplan
from tests.fakes.cluster import cpus
from tests.fakes.kernel import cgroup_of
from tests.fakes.machines import CPU, put

ALLOW = '[tuning]\nallow = ["interrupts"]\n[cpu]\nallow = ["plus-shared"]\n'


def put_thread(host, number, name, cpu, cgroup, ticks=0):
    fields = [b"0"] * 50
    fields[11], fields[36] = b"%d" % ticks, b"%d" % cpu
    folder = host.root / f"proc/{number}/task/{number}"
    put(folder, "cgroup", f"0::{cgroup}")
    (folder / "stat").write_bytes(b"%d (%b) %b" % (number, name, b" ".join(fields)))


def watched(host, pod, *steps):
    """Takes a step after each second, and then interrupts the watch."""
    left = list(steps)

    def progress(passed):
        if passed and not left:
            raise KeyboardInterrupt
        if passed:
            left.pop(0)()

    return watch.run(config_files.find_paths(str(host.config)), "", pod, 600, progress)


@pytest.mark.parametrize("version", [1, 2])
def test_it_tells_the_pods_threads_from_others_and_shows_names_as_text(host, tunable, version, capsys):
    cluster = tunable(version=version)
    main, web = cluster.run("db", 2), cluster.run("web", 0.5, "burstable")
    cpu = min(cpus(main))
    put_thread(host, 9, b"asleep", cpu, "/system.slice/a.service")

    def intrude():
        put_thread(host, 10, b"own", cpu, f"{cgroup_of(main)}/container")
        put_thread(host, 11, b"[red]\x1b[2J\n\xff) 1", cpu, cgroup_of(web))

    report = watched(host, "uid_db", intrude)
    assert [(each.owner, each.threads) for each in report.sources] == [("container default/web/main", (11,))]
    noise._show(report)
    shown = capsys.readouterr().out
    assert "1 foreign thread" in shown
    assert "[red]\\x1b[2J\\n\\xff) 1  container default/web/main\n    remedy: its cpuset should not" in shown
    assert "note: tracefs cannot be used" in shown


def test_each_container_has_its_own_cpus_and_settings(host, tunable):
    cluster = tunable(ALLOW)
    asks = {
        "smt.bayplan/container.a": "off",
        "interrupts.bayplan/container.a": "housekeeping",
        "plus-shared.bayplan/container.b": "on",
    }
    pod = cluster.run_pod("db", annotations=asks)
    first, second = cluster.run(pod, 4, name="a"), cluster.run(pod, 2, name="b")
    cluster.run(pod, 0.1, name="sidecar")
    a, b = watched(host, "db").target.pinned
    assert set(cpulist.members(a.cpus)) == cpus(first) | {cpu ^ 1 for cpu in cpus(first)}
    assert (a.cpus.bit_count(), a.housekeeping.bit_count(), b.cpus.bit_count()) == (4, 2, 2)
    assert set(cpulist.members(b.cpus)) < cpus(second)
    assert (a.settings, b.settings) == ({"smt", "interrupts"}, {"plus-shared"})


def test_pod_cpus_are_watched_once_for_all_that_share_them(host, tunable):
    cluster = tunable()
    pod = cluster.run_pod("db", total=4)
    containers = []
    for name in "ab":
        container = cluster.describe(pod, name)
        container.linux.resources.cpu.shares.value = 2
        container.linux.resources.cpu.quota.value, container.linux.resources.cpu.period.value = (
            400_000,
            100_000,
        )
        containers.append(cluster.start(cluster.create(container)))
    found = watched(host, "db").target
    assert [set(cpulist.members(each.cpus)) for each in found.pinned] == [cpus(containers[1])]
    assert [name for name, _ in found.containers] == ["a", "b"]


def test_a_standalone_container_is_its_own_pod(host):
    cgroup = "/machine.slice/libpod-1.scope"
    grant = Grant("1", "1", "1", "_host", "box", "box", cgroup, "", Request(), Placement((2, 3)))
    pools = Pools.of(sysfs.read(str(host.root)), 0)
    found = target.choose([grant], pools, cgroup.__eq__, "", "box")
    assert (found.cgroup, found.cpus) == (cgroup, cpulist.parse("2-3"))
    assert str(target.owner([f"{cgroup}/container"], target.owners([grant]))) == "container _host/box/box"


def test_a_virtual_pod_needs_no_cgroup_for_its_container(host, tunable):
    cluster = tunable()
    pod = cluster.run_pod("db")
    pod.runtime_handler = "runsc"
    main = cluster.run(pod, 2)
    cluster.kernel.remove(cgroup_of(main))
    report = watched(host, "db")
    assert ([each.virtual for each in report.target.pinned], report.stopped) == ([True], "interrupted")


@pytest.mark.parametrize(
    ("change", "stopped"), [("stop", "pod-ended"), ("resize", "pod-changed"), ("offline", "pod-changed")]
)
def test_nobody_is_accused_for_what_follows_a_change_of_the_pod(host, tunable, change, stopped):
    cluster = tunable()
    main = cluster.run("db", 4)
    cpu = max(cpus(main))

    def step():
        if change == "stop":
            cluster.stop(main)
        elif change == "resize":
            cluster.update(main, cpu=2)
        else:
            put(host.root, f"{CPU}/online", cpulist.render(0xFFFF & ~(1 << cpu)))
        put_thread(host, 11, b"next", cpu, "/system.slice/a.service")

    report = watched(host, "db", lambda: cluster.run("other", 2), step)
    assert (report.stopped, report.sources) == (stopped, [])


def test_json_has_every_field_and_only_a_terminal_gets_progress(host, tunable):
    main = tunable().run("db", 2)
    done = bayplan(host, "noise", "default/db", "--seconds", 1, "--json", check=False)
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads(done.stdout)
    assert report.pop("seconds") >= 1
    assert len(report.pop("blind_spots")) == 3
    listed = cpulist.render(cpulist.of(cpus(main)))
    assert report == {
        "namespace": "default",
        "pod": "db",
        "uid": "uid_db",
        "cpus": listed,
        "containers": [{"name": "main", "cpus": listed}],
        "stopped": "",
        "traced": False,
        "lost_events": 0,
        "foreign_threads": 0,
        "sources": [],
    }
    assert not list(host.run.glob("bayplan-noise*"))

    reader, writer = pty.openpty()
    command = [*BAYPLAN, "noise", "db", "--seconds", "1", "--config", host.config]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=writer, env=ENVIRONMENT, check=True)
    assert b"\rwatching: 0 of 1 s" in os.read(reader, 4096)
    os.close(reader)
    os.close(writer)


def test_a_foreign_thread_gives_status_3(host, tunable, monkeypatch, capsys):
    cpu = min(cpus(tunable().run("db", 2)))
    report = watched(host, "db", lambda: put_thread(host, 11, b"job", cpu, "/system.slice/a.service"))
    monkeypatch.setattr(watch, "run", lambda *_: report._replace(stopped=""))
    assert noise.run(Namespace(config=str(host.config), pod="db", namespace="", seconds=1, json=True)) == 3
    (source,) = json.loads(capsys.readouterr().out)["sources"]
    assert source == {
        "kind": "foreign-thread",
        "name": "job",
        "owner": "unit a.service",
        "detail": "",
        "cpus": str(cpu),
        "count": 1,
        "seconds": None,
        "threads": [11],
        "setting": "host-processes: off",
        "remedy": "add `host-processes: off` to container main",
        "boot_parameter": "",
    }


def test_a_member_and_a_local_pod_are_told_with_whom_they_share(host, tunable):
    cluster = tunable("[cpu_pools.batch]")
    cluster.run("job", 2, annotations={"cpu-pool.bayplan": "batch"})
    cluster.run("near", 1, "burstable", {"locality.bayplan": "numa-node"})
    with pytest.raises(SetupError, match="it is in pool batch, whose CPUs are for all its members"):
        watched(host, "job")
    with pytest.raises(SetupError, match=r"locality keeps it on NUMA node [01], where all shared"):
        watched(host, "near")


def test_the_command_keeps_off_named_pools(host, tunable, monkeypatch):
    pinned = tunable("[cpu_pools.media]\ncpus = '8-15'").run("db", 2)
    chosen, choose = [], watch._spare_cpus
    monkeypatch.setattr(watch, "_spare_cpus", lambda pod: chosen.append(choose(pod)) or chosen[0])
    watched(host, "db")
    assert set(cpulist.members(chosen[0])) == set(range(8)) - cpus(pinned)


def test_what_cannot_be_watched_gets_one_line(host, tunable):
    def error(*arguments):
        done = bayplan(host, "noise", *arguments, check=False)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        return done.stderr

    assert "'db' has no container here" in error("db")
    cluster = tunable()
    cluster.run("web", 0.5, "burstable")
    other = cluster.run_pod("second", namespace="other", quietly=True)
    other.name = "web"
    cluster.run(other, 2)
    cluster.create(cluster.describe(cluster.run_pod("db"), cpu=2))
    assert "'other/db' has no container here" in error("db", "-n", "other")
    assert "'default/web' is not pinned" in error("default/web")
    assert "is in the namespaces default, other; name one" in error("web")
    assert "no pinned container of pod 'db' is running" in error("db")
    host.configure('[agent]\nmode = "observe"')
    assert 'agent.mode is "observe"' in error("other/web")
    host.configure('agent.mode = "observe"\ncpu.reserved = "99"')  # which the agent does not put in force
    assert "is not pinned" in error("default/web")
    host.configure()
    (host.run / "checkpoint.db").write_text("damaged" * 1000)
    (host.run / "checkpoint.db-wal").unlink()
    assert "cannot read" in error("other/web")


@pytest.mark.parametrize("seconds", ["0", "601", "1.5", "\u0663"])
def test_seconds_have_a_range(host, seconds):
    done = bayplan(host, "noise", "db", "--seconds", seconds, check=False)
    assert done.returncode == 2
    assert "use a whole number from 1 to 600" in done.stderr


def test_it_needs_root(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(watch, "run", None)
    with pytest.raises(SetupError, match="use sudo"):
        noise.run(Namespace(config=str(tmp_path / "config.toml")))


def test_a_killed_run_is_cleaned_up_and_a_later_one_removes_only_what_is_stale(tmp_path):
    instances = tmp_path / "sys/kernel/tracing/instances"
    kept = [instances / "other", instances / "bayplan-noise-notes"]
    for folder in *kept, instances / "bayplan-noise-1-99999999999-runs", tmp_path / "bayplan-noise-0-1":
        folder.mkdir(parents=True)
    script = f"""
import os, sys
from agent.noise import cleanup, tracefs
with tracefs.mounted({str(tmp_path)!r}) as mount, cleanup.workspace({str(tmp_path)!r}, mount) as space:
    os.makedirs(space.scratch + "/copy")
    os.mkdir(space.instances + "-runs")
    print(flush=True)
    sys.stdin.read()
"""

    def makers():
        names = os.listdir(tmp_path) + os.listdir(instances)
        return re.findall(r"bayplan-noise-([0-9]+)", " ".join(names))

    command = [sys.executable, "-c", script]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as run:
        run.stdout.readline()
        with tracefs.mounted(str(tmp_path)) as mount, cleanup.workspace(str(tmp_path), mount) as space:
            cleanup.remove_stale(space)
        assert makers() == [str(run.pid)] * 2
        os.killpg(run.pid, 9)
    until(lambda: not makers(), "the cleanup", 60, 0.05)
    assert set(instances.iterdir()) == set(kept)
