"""The periodic check as its unit runs it: what it finds, and how little it loads and starts."""

import json
import os
import signal
import socket
import threading

import pytest

from agent import files
from agent.daemon.chores import Chores
from agent.engine import pending_updates
from agent.hooks import protocol
from testnode.wait import until
from tests.doctor import helpers as doctor
from tests.fakes import units
from tests.fakes.kernel import CgroupCluster, Kernel, cgroup_of
from tests.fakes.runtime import PATIENCE, FakeRuntime
from tests.fakes.served import Served
from tests.problems.helpers import in_metrics, metrics_text

UNIT = "bayplan-reconcile.service"
SLOW = "anyio", "asyncio", "grpclib", "betterproto2", "google", "jeepney", "subprocess", "argparse"
PROFILE = '[profiles.fuse]\ndevices = ["/dev/fuse"]\n'


class Resting(CgroupCluster):
    """Its agent would stay for an hour."""

    def __init__(self, host, runtime, kernel):
        super().__init__(runtime, kernel)
        self.host = host
        self.configure(PROFILE)
        with open(host.folder / "log", "a") as log:
            self.served = Served(host, runtime, log)

    def configure(self, text):
        socket = self.host.folder / "cri.sock"
        self.host.configure(f'[agent]\nidle_seconds = 3600\n[paths]\ncri_socket = "{socket}"\n{text}')

    def check(self):
        done = units.start(self.host, UNIT)
        assert done.returncode == 0, done.stderr
        assert units.imports_in_python(done.stderr) == set()
        return done.stdout

    def wait_for_exit(self):
        until(lambda: not self.served.agent(), "the agent to exit", PATIENCE, 0.02)

    def settle(self):
        self.check()
        until((self.host.run / files.LAST_DRY_RUN).exists, "the dry run", PATIENCE, 0.02)
        os.kill(self.served.agent(), signal.SIGTERM)
        self.wait_for_exit()

    def starts(self):
        return json.loads((self.host.run / "counters.json").read_text())[""]


@pytest.fixture
def node(host, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    (host.root / "dev").mkdir(exist_ok=True)
    (host.root / "dev/fuse").symlink_to("/dev/null")
    with FakeRuntime(host.nri, timeout=PATIENCE) as runtime:
        node = Resting(host, runtime, Kernel(host, monkeypatch))
        try:
            with doctor.serving(doctor.Cri(node), host.folder / "cri.sock"):
                node.synchronize()
                node.db = node.run("db", 2)
                node.run("web", 0.1, "burstable", {"profile.bayplan": "fuse"})
                node.settle()
                yield node
        finally:
            node.served.relay.terminate()
            node.served.relay.wait(PATIENCE)


def test_at_rest_the_agent_loads_no_loop_renews_the_metrics_and_exits(host, node):
    (host.folder / "run-metrics/bayplan.prom").unlink()
    starts = node.starts()
    (host.folder / "log").write_text("")
    assert node.check() == ""
    node.wait_for_exit()
    loaded = units.imports((host.folder / "log").read_text())
    assert "agent.engine.core" in loaded
    assert [name for name in sorted(loaded) if name.startswith(SLOW)] == []
    assert f"bayplan_agent_starts_total {starts + 1}\n" in metrics_text(host)


def test_drift_is_repaired_and_the_agent_stays_to_tell_the_runtime(node):
    right = node.kernel.read(cgroup_of(node.db))
    node.kernel.put(node.kernel.folder(cgroup_of(node.db)), "cpuset.cpus", "15")
    assert node.check().startswith("repaired: default/db/main: its cpuset has CPU 15")
    assert node.kernel.read(cgroup_of(node.db)) == right
    agent = node.served.agent()
    assert node.check() == "" and node.served.agent() == agent != 0


@pytest.mark.parametrize("cause", ["device", "configuration"])
def test_the_dry_run_follows_a_change(host, node, cause):
    if cause == "device":
        (host.root / "dev/fuse").unlink()
    else:
        node.configure("")
    node.check()
    until(lambda: in_metrics(host) == {"restart_refused"}, "the problem", PATIENCE, 0.1)
    assert "problem: default/web/main: it runs, but would be refused" in node.check()


def test_a_container_that_comes_with_the_check_is_served_by_the_same_agent(host, node):
    starts = node.starts()
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(host.run / protocol.SOCKET))
        client.sendall(protocol.frame(protocol.CHECK))
        client.shutdown(socket.SHUT_WR)
        node.run("new", 0.1, "burstable")
        assert client.recv(99) == protocol.frame(protocol.OK)
    os.kill(node.served.agent(), signal.SIGTERM)
    node.wait_for_exit()
    assert node.starts() == starts + 1


def test_the_check_asks_again_after_an_exiting_agent_and_says_when_none_listens(host):
    host.run.mkdir()
    assert "nothing listens on" in units.start(host, UNIT).stderr

    def serve():
        for reply in protocol.frame(protocol.BYE), protocol.frame(protocol.OK, b"line\n"):
            with listener.accept()[0] as connection:
                connection.recv(99)
                connection.sendall(reply)

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(host.run / protocol.SOCKET))
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        assert units.start(host, UNIT).stdout == "line\n"


def test_a_check_of_the_same_machine_does_not_start_the_publisher(host, tunable):
    host.state.mkdir(exist_ok=True)
    (host.state / "publishing").touch()
    cluster = tunable('[cluster]\nkubeconfig = "/nowhere"')
    cluster.runtime.restart_agent()
    chores = Chores(cluster.runtime.engine, cluster.runtime.handlers)
    chores.check()
    assert not chores.any_due()
    cluster.run("db", 2)
    assert chores.trigger.needed()


def test_an_update_that_the_runtime_lacks_is_work_that_is_left(tunable):
    cluster = tunable()
    cluster.run("web", 0.1, "burstable")
    cluster.runtime.restart_agent()
    chores = Chores(cluster.runtime.engine, cluster.runtime.handlers)
    assert not chores.any_due()
    with cluster.runtime.engine._steps.begin():
        pending_updates.mark(cluster.runtime.engine.view.ledger, list(cluster.containers))
        cluster.runtime.engine._steps.commit()
    assert chores.any_due()


def test_under_the_bypass_drift_is_listed_and_not_repaired(host, tunable):
    cluster = tunable()
    cgroup = cgroup_of(cluster.run("db", 2))
    (host.run / "bypass").touch()
    cluster.kernel.put(cluster.kernel.folder(cgroup), "cpuset.cpus", "15")
    said = Chores(cluster.runtime.engine, cluster.runtime.handlers).check()
    assert "problem: default/db/main: its cpuset has CPU 15" in said and cluster.kernel.read(cgroup) == "15"
