"""The causes of speed: what the agent imports, and what each event writes. `make bench` has the times.

The relay's and the OCI clients' imports are held beside their other tests.
"""

import collections
import contextlib
import operator
import os
import re
import socket
import subprocess
import sys
import tempfile

import anyio
import pytest

from agent.daemon.background import Background
from agent.daemon.loop import ServeLoop
from agent.daemon.server import EventServer
from agent.engine.apply import SystemdChange
from agent.engine.host_tuning import HostTuner
from agent.gen import nri_pb2 as nri
from agent.hooks import protocol
from agent.hooks.relay.session import METHODS
from agent.placement import lifecycle
from agent.state.database import Database
from bench.nri import processes
from tests.fakes.cluster import Cluster, cpus
from tests.fakes.host import DirectRuntime, Host
from tests.fakes.kernel import CgroupCluster, Kernel
from tests.fakes.runtime import PATIENCE, FakeRuntime
from tests.faults.mutations import counted_calls

LIBRARIES = {"agent", "anyio", "google", "sniffio", "typing_extensions"}
SLOW = (
    "agent.api.control",
    "agent.cli",
    "agent.install",
    "agent.simulate",
    "agent.gen.rpc",
    "argparse",
    "http",
    "email",
    "pathlib",
)
# No creation needs these. The event loop's work loads some of them afterwards.
LATE = (
    *(f"agent.engine.{name}" for name in ("sync", "operations", "problem_list")),
    *("agent.placement.adoption", "anyio", "asyncio", "grpclib", "yaml"),
)

# The most for each event that writes at all: commits, rows in them, files replaced and kernel files written.
SHARED = {
    "CreateContainer": (1, 1, 0, 0),
    "PostCreateContainer": (1, 1, 0, 0),
    "StartContainer": (1, 1, 0, 0),
    "StopContainer": (1, 1, 0, 0),
    "Synchronize": (0, 0, 0, 1),
}
PINNED = SHARED | {
    "CreateContainer": (1, 2, 2, 4),
    "StartContainer": (1, 1, 0, 1),
    "StopContainer": (1, 3, 1, 4),
    "RemovePodSandbox": (1, 1, 0, 0),
}
# The most calls to the kernel before each reply, besides those of the sockets and of SQLite, and the commits.
SHARED_WAITS = {"CreateContainer": (6, 0), "StartContainer": (16, 0), "StopContainer": (6, 1)}
PINNED_WAITS = {"CreateContainer": (53, 1), "StartContainer": (24, 0), "StopContainer": (6, 1)}


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Host(folder)


def test_the_agent_pins_its_first_container_without_the_slow_imports(host):
    command = [sys.executable, "-m", "agent", "serve", "--config", host.config]
    # `serve` itself is loaded before the relay says anything, and the relay ignores the environment.
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    with (
        open(host.folder / "log", "w") as log,
        FakeRuntime(host.nri, timeout=PATIENCE) as runtime,
        subprocess.Popen(command, env=environment, stderr=log) as serve,
    ):
        try:
            cluster = Cluster(runtime)
            cluster.synchronize()
            assert len(cpus(cluster.run("db", 2))) == 2
            text = (host.folder / "log").read_text().partition("bayplan relay:")[2]
            subprocess.run([*command[:3], "status", *command[4:]], check=True, capture_output=True)
            agent = processes.family(serve.pid)[1]
            assert [path for path in processes.mapped_files(agent) if re.search("ssl|crypto", path)] == []
        finally:
            serve.terminate()
    after_site = text.partition("| site\n")[2]
    loaded = set(re.findall(r"^import time:.*\| +(\S+)$", after_site, re.MULTILINE))
    assert "agent.engine.core" in loaded
    # Looking for a module that is not there is listed too.
    tops = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names - {"org"}
    assert tops <= LIBRARIES
    assert [name for name in sorted(loaded) if name.startswith(SLOW)] == []


@contextlib.contextmanager
def node(host, monkeypatch, running):
    kernel = Kernel(host, monkeypatch)
    with contextlib.closing(DirectRuntime(host)) as agent:
        cluster = CgroupCluster(agent, kernel)
        for number in range(running):
            cluster.plant(f"web{number}", 0.1, "burstable")
        cluster.synchronize()
        for qos in "guaranteed", "burstable":
            cluster.delete(cluster.run("first", 2, qos))
        yield cluster


@pytest.mark.parametrize(("qos", "expected"), [("burstable", SHARED), ("guaranteed", PINNED)])
def test_what_each_event_of_a_life_writes(host, monkeypatch, qos, expected):
    with node(host, monkeypatch, 3) as cluster:
        agent, found, now = cluster.runtime, {}, collections.Counter()
        commit, replace, call = Database.commit, os.replace, agent.call

        def counted_commit(copy, changes, *more):
            if copy.path.startswith(str(host.state)):
                now.update(commits=1, rows=len(changes))
            commit(copy, changes, *more)

        def counted_call(kind, message):
            now.clear()
            cluster.kernel.writes.clear()
            reply = call(kind, message)
            if any(counts := (now["commits"], now["rows"], now["files"], len(cluster.kernel.writes))):
                found[METHODS[kind & protocol.KIND]] = counts
            return reply

        monkeypatch.setattr(Database, "commit", counted_commit)
        monkeypatch.setattr(os, "replace", lambda *paths: now.update(files=1) or replace(*paths))
        monkeypatch.setattr(os, "fsync", lambda _: pytest.fail("an event waits for the disk"))
        monkeypatch.setattr(agent, "call", counted_call)
        cluster.delete(cluster.run("db", 2, qos))
        cluster.synchronize()
        assert found["CreateContainer"][0] == 1
        for event, counts in found.items():
            assert all(map(operator.le, counts, expected.get(event, (0, 0, 0, 0)))), (event, counts)


@pytest.mark.parametrize(("qos", "most"), [("burstable", SHARED_WAITS), ("guaranteed", PINNED_WAITS)])
def test_what_the_runtime_waits_for(host, monkeypatch, qos, most):
    with node(host, monkeypatch, 3) as cluster:
        agent, found, cluster.has_processes = cluster.runtime, {}, True
        handle, checkpoint = agent.handlers.handle, agent.engine._steps.store.checkpoint
        monkeypatch.undo()  # the made-up kernel's own calls would count

        def counted(kind, body, reply_early):
            calls, commits = [], checkpoint.commits

            def note(_frame, event, function):
                if event == "c_call" and function.__module__ == "posix" and function is not os.fspath:
                    calls.append(function)

            def on_reply(_):
                sys.setprofile(None)
                found.setdefault(METHODS[kind], (len(calls), checkpoint.commits - commits))

            with agent.engine.maintenance.same_configuration():
                sys.setprofile(note)
                reply = handle(kind, body, on_reply)
            on_reply(reply)
            return reply

        agent.handlers.handle = counted
        cluster.delete(cluster.run("db", 2, qos))
    for event, limits in most.items():
        assert all(map(operator.le, found[event], limits)), found


def test_a_new_agent_creates_a_container_without_what_only_other_work_needs(host, monkeypatch):
    with node(host, monkeypatch, 3) as cluster:
        pod = cluster.run_pod("db")
        event = nri.Event(pod=pod, container=cluster.describe(pod, cpu=2)).SerializeToString()
    script = f"""
import sys
from agent.daemon.main import Engine, Environment, EventServer, Source
server = EventServer(Engine(Environment(Source({str(host.config)!r}))), None)
server.handle({protocol.CREATE}, {event!r}, print)
print(len(server.engine.view.ledger.grants.pinned), *sys.modules)
"""
    pinned, *loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert pinned == "1"
    assert [name for name in loaded if name.startswith(LATE)] == []


@pytest.mark.parametrize("qos", ["burstable", "guaranteed"])
def test_a_life_takes_no_more_calls_among_many_containers(host, monkeypatch, qos):
    calls = []
    for running in 2, 100:
        with node(Host(host.folder / f"{running:03}"), monkeypatch, running) as cluster:
            handle, calls = cluster.runtime.handlers.handle, [*calls, 0]

            def counted(*request, handle=handle, calls=calls):
                with counted_calls() as count:
                    reply = handle(*request)
                calls[-1] += count.calls
                return reply

            cluster.runtime.handlers.handle = counted
            cluster.delete(cluster.run("db", 2, qos))
        monkeypatch.undo()
    assert 0 < calls[1] < calls[0] + 98


def test_a_reply_takes_a_call_or_two_for_each_update(host):
    with contextlib.closing(DirectRuntime(host)) as agent:
        cluster, calls = Cluster(agent), []
        for more in 2, 100:
            for _ in range(more):
                cluster.plant(f"web{len(cluster.pods)}", 0.01, "burstable")
            cluster.synchronize()
            pod = cluster.run_pod("db")
            cluster.delete(cluster.run("first", 2))
            container = cluster.describe(pod, cpu=2)
            with counted_calls() as count:
                reply = agent.send(protocol.CREATE, pod, container)
            calls.append(count.calls)
    assert len(nri.CreateReply.FromString(reply).updates) == 102
    assert calls[1] < calls[0] + 2 * 100


def test_confirming_a_creation_leaves_the_host_alone(host, monkeypatch):
    with node(host, monkeypatch, 3) as cluster:
        pod, passes = cluster.run_pod("db"), []
        container = cluster.create(cluster.describe(pod, cpu=2))
        monkeypatch.setattr(HostTuner, "apply", lambda *_, **__: passes.append(1))
        cluster.runtime.send(protocol.POST_CREATE, pod, container)
        assert not passes
        cluster.runtime.send(protocol.START, pod, container)
        assert passes


def test_synchronize_translates_in_full_only_what_it_may_adopt(host, monkeypatch):
    with contextlib.closing(DirectRuntime(host)) as agent:
        cluster, seen, synchronize = Cluster(agent), {}, agent.engine.synchronize
        cluster.synchronize()
        pods = {name: cluster.run_pod(name, annotations={"a": "b"}) for name in ("known", "mixed", "late")}
        for name in "known", "mixed":
            cluster.run(pods[name], 0.1)
        unknown = cluster.describe(pods["mixed"], "unknown", 0.1)
        cluster.containers[unknown.id] = unknown
        cluster.create(cluster.describe(pods["late"], cpu=0.1))
        monkeypatch.setattr(lifecycle, "PROVISIONAL_SECONDS", -1)

        def noted(listed, containers):
            seen.update({each.pod.name: bool(each.pod.annotations) for each in containers})
            return synchronize(listed, containers)

        monkeypatch.setattr(agent.engine, "synchronize", noted)
        cluster.synchronize()
    assert seen == {"known": False, "mixed": True, "late": True}


def test_each_request_looks_at_the_configuration_once(host, monkeypatch):
    looked, stat = [], os.stat

    async def main(engine, listener, door):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ServeLoop(EventServer(engine, listener), None).run)
            for requests in 1, 2, 3:
                door.sendall(protocol.frame(protocol.CONFIGURE))
                await anyio.wait_readable(door)
                assert door.recv(100) == protocol.frame(protocol.OK)
                assert looked.count(str(host.config)) == requests
            tasks.cancel_scope.cancel()

    with (
        contextlib.closing(DirectRuntime(host)) as agent,
        socket.socket(socket.AF_UNIX) as listener,
        socket.socket(socket.AF_UNIX) as door,
    ):
        listener.bind(str(host.folder / "events"))
        listener.listen()
        door.connect(listener.getsockname())
        monkeypatch.setattr(os, "stat", lambda path, **more: looked.append(path) or stat(path, **more))
        anyio.run(main, agent.engine, listener, door)


def test_systemd_is_not_told_of_pods_that_have_gone(host, monkeypatch):
    with node(host, monkeypatch, 0) as cluster:
        for number in range(20):
            cluster.delete(cluster.run(f"job{number}", 2))
        agent, sent = cluster.runtime, []
        assert len(agent.undo_records()) > 20
        monkeypatch.setattr(SystemdChange, "send", lambda change: sent.append(change.path))
        server = EventServer(agent.engine, None)
        anyio.run(Background(agent.engine, server.doors, server.chores)._tell_systemd)
        assert not agent.engine.maintenance.has_systemd_changes
        assert [path for path in sent if "-pod" in path] == []
