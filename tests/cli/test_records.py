"""The history, the log and the metrics."""

import fcntl
import json
import logging
import os
import socket
import stat
import struct

import anyio
import pytest

from agent.daemon import logs
from agent.daemon.recorder import Recorder
from agent.state import history
from agent.state.history import Entry
from tests.cli.helpers import ESCAPED, HOSTILE, bayplan, serving
from tests.fakes.clock import run_skipping
from tests.fakes.kernel import cgroup_of
from tests.fakes.machines import put


def recorded(host, cluster):
    Recorder(cluster.runtime.engine).close()
    return [(entry.event, entry.pod, entry.message) for entry in history.read(host.state)]


def metrics(host):
    lines = (host.folder / "run-metrics/bayplan.prom").read_text("utf-8").split("\n")
    return dict(line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))


def test_the_history_is_written_after_the_events_and_not_during_them(host, tunable):
    cluster = tunable()
    pinned = cluster.run("db", 2)
    cluster.delete(cluster.run("web", 0.1, "burstable"))
    cluster.update(pinned, cpu=4)
    put(cluster.kernel.folder(cgroup_of(pinned)), "cpuset.cpus", "9")
    cluster.runtime.engine.operations.reconcile()
    cluster.delete(pinned)
    assert not list(host.state.glob("history*"))
    assert recorded(host, cluster) == [
        ("granted", "db", "gets CPUs 2-3, memory node 0"),
        ("granted", "web", "gets shared CPUs"),
        ("changed", "db", "from CPUs 2-3, memory node 0 to CPUs 2-5, memory node 0"),
        ("repaired", "db", "its cpuset has CPU 9 in place of 2-5, and was set again"),
        ("freed", "db", "gives back CPUs 2-5, memory node 0"),
    ]


def test_retries_of_a_refusal_are_counted_but_do_not_fill_the_history(host, cluster):
    cluster.plant("old", 2, cpus="4-5")
    cluster.synchronize()
    pod = cluster.run_pod("large")
    for _ in range(5):
        cluster.refusal(pod, 99)
    cluster.run(pod, 1)
    cluster.refusal(pod, 99)
    assert [event for event, *_ in recorded(host, cluster)] == ["adopted", "refused", "granted", "refused"]
    assert metrics(host)['bayplan_events_total{event="refused"}'] == "6"


def test_the_history_is_bounded_and_outlives_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MOST_BYTES", 2000)
    for number in range(100):
        history.append(tmp_path, [Entry(number, "granted", "x")])
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 4000
    monkeypatch.undo()
    with open(tmp_path / history.FILE, "ab") as file:
        file.write(
            b'[]\n\xff\n{"time":1e300,"event":"","message":""}\n{"time":1,"event":2,"message":""}\n{"ti'
        )
    history.append(tmp_path, [Entry(100, "granted", "x")])
    times = [entry.time for entry in history.read(tmp_path)]
    assert len(times) > 10
    assert times == list(range(101 - len(times), 101))


def test_records_outlive_idle_exits_and_are_read_without_the_agent(host):
    host.configure("[agent]\nidle_seconds = 0.05")
    with serving(host) as cluster:
        cluster.run("db", 4, name=HOSTILE)
        with open(host.run / "agent.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # which the agent holds until it exits
        cluster.run("db", 2, namespace="other")
        cluster.refusal("large", 99)
    found = metrics(host)
    assert found['bayplan_events_total{event="granted"}'] == "2"
    assert int(found["bayplan_agent_starts_total"]) >= 2
    assert found['bayplan_cpus{numa_node="0",pool="exclusive"}'] == "6"
    label = ESCAPED.replace("\\", "\\\\").replace('"', '\\"')
    assert (
        found[f'bayplan_container_exclusive_cpus{{namespace="default",pod="db",container="{label}"}}'] == "4"
    )
    assert f"bayplan: default/db/{ESCAPED}: gets CPUs 2-5" in (host.folder / "log").read_text()

    host.configure("[broken")
    (line,) = bayplan(host, "history", "default/db").splitlines()
    assert line.endswith(f"granted   default/db/{ESCAPED}: gets CPUs 2-5, memory node 0")
    (last,) = json.loads(bayplan(host, "history", "-n", "default", "--limit", 1, "--json"))["entries"]
    assert (last["pod"], last["event"], last["level"]) == ("large", "refused", "warning")


def test_a_stream_of_events_rewrites_the_metrics_only_now_and_then(host, cluster, monkeypatch):
    recorder, times = Recorder(cluster.runtime.engine), []
    monkeypatch.setattr(recorder._metrics, "write", lambda: times.append(anyio.current_time()))

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(recorder.run)
            for number in range(40):
                cluster.run(f"web{number}", 0.1, "burstable")
                await anyio.sleep(0.25)
            assert len(list(history.read(host.state))) == 40
            await anyio.sleep(40)
            tasks.cancel_scope.cancel()

    run_skipping(main)
    assert times == pytest.approx([1, 6, 11, 41], abs=0.7)


def test_the_history_keeps_up_with_many_events_between_its_turns(host, cluster):
    engine = cluster.runtime.engine

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(Recorder(engine).run)
            for _ in range(200):
                for _ in range(40):
                    engine._steps.event_log.add("granted", "a container")
                await anyio.sleep(0.001)
            assert engine.maintenance.waiting_log_entries < 256
            tasks.cancel_scope.cancel()

    run_skipping(main)


def test_others_can_read_the_metrics_and_a_link_in_their_folder_is_not_followed(host, cluster):
    umask = os.umask(0o077)  # as in the unit
    try:
        recorded(host, cluster)
    finally:
        os.umask(umask)
    file = host.folder / "run-metrics/bayplan.prom"
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file.parent, file)] == [0o755, 0o644]
    file.with_suffix(".prom.new").symlink_to(host.folder / "precious")
    recorded(host, cluster)
    assert not (host.folder / "precious").exists()
    assert metrics(host)["bayplan_agent_starts_total"] == "2"


def test_files_that_cannot_be_written_cost_one_warning_each(host, cluster, caplog):
    (host.state / history.FILE).mkdir()
    (host.folder / "run-metrics").touch()
    recorder = Recorder(cluster.runtime.engine)
    for number in range(3):
        cluster.run(f"db{number}", 1)
        recorder.close()
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "cannot write the history",
        "cannot write the metrics",
    ]


@pytest.fixture
def journal(host, caplog):
    """Yields a function that gives the next entry's fields."""

    def receive():
        data, fields = listener.recv(1 << 20), []
        while data:
            name, _, data = data.partition(b"\n")
            (length,) = struct.unpack_from("<Q", data)
            fields.append((name.decode(), data[8 : 8 + length].decode()))
            data = data[9 + length :]
        assert len(dict(fields)) == len(fields)
        return dict(fields)

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(host.folder / "journal"))
        listener.setblocking(False)
        handler = logs.JournalHandler(listener.getsockname())
        caplog.set_level(logging.INFO, logs.log.name)
        logs.log.addHandler(handler)
        yield receive
        logs.log.removeHandler(handler)
        handler.close()


def test_the_journal_gets_fields_and_a_pod_can_forge_none(host, cluster, journal):
    cluster.run("db", 2, name=HOSTILE)
    cluster.refusal("large", 99)
    recorded(host, cluster)
    granted, refused = journal(), journal()
    assert granted["MESSAGE"] == f"default/db/{ESCAPED}: gets CPUs 2-3, memory node 0"
    names = "PRIORITY", *(f"BAYPLAN_{name}" for name in ("EVENT", "NAMESPACE", "POD", "CONTAINER", "CPUS"))
    assert [granted[name] for name in names] == ["6", "granted", "default", "db", ESCAPED, "2-3"]
    assert [refused[name] for name in names[:2]] == ["4", "refused"]
    try:
        raise ValueError(HOSTILE)
    except ValueError:
        logs.log.exception("a bug")
    assert journal()["MESSAGE"].endswith(f"raise ValueError(HOSTILE)\nValueError: {ESCAPED}")


def test_the_journal_names_a_members_pool(host, cluster, journal):
    host.configure("[cpu_pools.batch]")
    cluster.run("job", 1, "burstable", {"cpu-pool.bayplan": "batch"})
    recorded(host, cluster)
    granted, grew = journal(), journal()
    assert (granted["BAYPLAN_POOL"], granted["BAYPLAN_CPU_POOL"]) == ("shared", "batch")
    assert (grew["BAYPLAN_EVENT"], grew["BAYPLAN_CPU_POOL"]) == ("grew", "batch")


def test_a_journal_that_does_not_read_blocks_nothing(journal):
    for _ in range(1000):
        logs.log.info("x" * 30_000)
    taken = 0
    with pytest.raises(BlockingIOError):
        while journal():
            taken += 1
    logs.log.info("again")
    reported_dropped = 0
    while (message := journal()["MESSAGE"]) != "again":
        reported_dropped += int(message.split()[5])
    assert taken + reported_dropped == 1000
