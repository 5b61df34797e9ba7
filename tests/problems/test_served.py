"""The list of problems with the real processes: the relay, the agent, the dry run and the commands."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess

import pytest

from agent import config_files
from agent.cluster import outcome
from agent.hooks import protocol
from agent.install import templates
from testnode.wait import until
from tests.cli.helpers import BAYPLAN, bayplan, serving
from tests.doctor import helpers as doctor
from tests.fakes.machines import put
from tests.fakes.runtime import PATIENCE
from tests.problems.helpers import in_metrics, in_status

PROFILE = '[profiles.fuse]\ndevices = ["/dev/fuse"]\n'


def wait_for_metrics(host, *reasons):
    until(lambda: in_metrics(host) == set(reasons), f"{reasons} in the metrics", PATIENCE, 0.1)


@pytest.fixture
def node(host):
    """A served cluster with a CRI socket, and the function that configures it."""
    path = host.folder / "cri.sock"

    def configure(text):
        host.configure(f'[paths]\ncri_socket = "{path}"\n{text}')

    (host.root / "dev").mkdir(exist_ok=True)
    (host.root / "dev/fuse").symlink_to("/dev/null")
    configure(PROFILE)
    with serving(host) as cluster, doctor.serving(doctor.Cri(cluster), path):
        yield cluster, configure


def test_every_reader_shows_a_refusal_loop(host, node):
    cluster, _ = node
    cluster.run("web", 0.1, "burstable")
    why = cluster.refusal("large", 99).removeprefix("bayplan: ")
    (entry,) = in_status(host)
    line = f"problem: default/large/main: its creation is being refused: {why} (refusal_loop, since "
    assert line in bayplan(host, "status") and line in bayplan(host, "explain", "large")
    assert json.loads(bayplan(host, "explain", "web", "--json"))["problem_list"] == []
    found = json.loads(bayplan(host, "doctor", "--json", check=False).stdout)
    assert found["problem_list"] == [entry]
    assert [each["level"] for each in found["findings"] if each["check"] == "pods"] == ["problem"]
    wait_for_metrics(host, "refusal_loop")


def test_containers_that_would_be_refused_at_their_restart_are_listed_until_that_is_over(host, node):
    cluster, configure = node
    first, _ = (cluster.run(name, 0.1, "burstable", {"profile.bayplan": "fuse"}) for name in "ab")
    configure("")
    cluster.run("web", 0.1, "burstable")
    wait_for_metrics(host, "restart_refused")
    cluster.delete(first)
    (entry,) = in_status(host)
    assert (entry["pod"], "fuse" in entry["message"]) == ("b", True)
    configure(PROFILE)
    assert in_status(host) == []

    (host.root / "dev/fuse").unlink()
    bayplan(host, "reconcile")
    until(lambda: in_status(host), "the periodic check to find the missing device", PATIENCE)
    (host.folder / "cri.sock").unlink()
    assert "it is not known whether the containers could restart" in bayplan(host, "reconcile")
    assert [each["reason"] for each in in_status(host)] == ["restart_refused", "restart_check_failed"]


def test_a_lost_connection_reaches_the_metrics_of_an_agent_that_has_exited(host):
    host.configure("[agent]\nidle_seconds = 0.05")
    with serving(host) as cluster:
        wait_for_metrics(host)
        cluster.runtime.close()
        wait_for_metrics(host, "relay_disconnected")
        (entry,) = in_status(host)
        assert f"waiting for the runtime at {host.nri}" in entry["message"]
        cluster.runtime.restart()
        cluster.runtime.greet()  # and no Synchronize follows
        assert [each["reason"] for each in in_status(host)] == ["relay_disconnected"]
        cluster.runtime.restart()
        cluster.synchronize()
        wait_for_metrics(host)


def test_a_relay_that_is_stopped_starts_the_agent(host):
    host.run.mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(host.run / protocol.SOCKET))
        listener.listen()
        with subprocess.Popen([*BAYPLAN, "relay", "--config", host.config], stderr=subprocess.PIPE) as relay:
            assert b"waiting for the runtime" in relay.stderr.readline()
            relay.terminate()
        listener.setblocking(False)
        with contextlib.closing(listener.accept()[0]) as connection:
            assert connection.recv(1) == b""


def test_a_failing_publisher_is_listed_while_there_is_to_be_one(host):
    host.configure(f'[cluster]\nkubeconfig = "{host.folder}/missing.conf"')
    with serving(host):
        assert bayplan(host, "publish", check=False).returncode == 1
        (entry,) = in_status(host)
        assert (entry["reason"], "missing.conf" in entry["message"]) == ("publisher_failed", True)
        wait_for_metrics(host, "publisher_failed")
        host.configure()
        assert in_status(host) == []


def adopt(cluster, *described):
    cluster.plant(*described)
    cluster.runtime.restart()
    cluster.synchronize()


def test_refused_settings_are_listed_once_and_only_while_they_are_refused(host, node):
    cluster, configure = node
    assert in_status(host) == []
    adopt(cluster, "build", 0.5, "burstable", {"devices.bayplan": "/dev/fuse"})
    assert [each["reason"] for each in in_status(host)] == ["restart_refused"]
    assert bayplan(host, "status").count("devices.allow") == 1
    assert bayplan(host, "explain", "build").count("devices.allow") == 1
    configure('[devices]\nallow = ["/dev/fuse"]')
    (entry,) = in_status(host)
    assert (entry["reason"], entry["remedy"]) == ("needs_restart", "restart it to apply them")
    assert "devices.allow" not in bayplan(host, "status")


def test_no_remedy_is_a_restart_that_would_be_refused(host, node):
    cluster, _ = node
    other = cluster.run("other", 12)
    adopt(cluster, "db", 4)
    found = {each["reason"]: each["remedy"] for each in in_status(host)}
    assert found["needs_restart"] == "solve its problem restart_refused first, and only then restart it"
    assert "restart it to pin it" not in bayplan(host, "status")
    cluster.delete(other)
    bayplan(host, "reconcile")
    assert [each["remedy"] for each in in_status(host)] == ["restart it to pin it"]


@pytest.mark.parametrize(
    ("result", "status", "words"),
    [("timeout", "TERM", "time limit"), ("oom-kill", "KILL", "memory"), ("signal", "KILL", "signal KILL")],
)
def test_a_publisher_that_is_killed_is_listed(host, result, status, words):
    def end(result, status):
        unit = templates.units(str(host.config), config_files.find_paths(str(host.config)))
        for line in re.findall(r"(?m)^ExecStopPost=[-+]*(.*)", unit["bayplan-publish.service"]):
            variables = os.environ | {"SERVICE_RESULT": result, "EXIT_STATUS": status}
            subprocess.run(shlex.split(line.replace("$$", "$")), env=variables, check=True)

    host.configure(f'[cluster]\nkubeconfig = "{host.folder}/missing.conf"')
    with serving(host):
        end(result, status)
        (entry,) = in_status(host)
        assert (entry["reason"], words in entry["message"]) == ("publisher_failed", True)


@pytest.mark.parametrize(("result", "status"), [("success", "0"), ("exit-code", "1"), ("signal", "TERM")])
def test_a_publisher_that_has_reported_itself_or_was_stopped_is_left_alone(result, status):
    assert outcome.unreported_failure(result, status) == ""


def test_a_publisher_that_cannot_be_imported_is_listed(host):
    host.configure(f'[cluster]\nkubeconfig = "{host.folder}/missing.conf"')
    put(host.folder, "broken/lightkube.py", "raise ImportError('a file is missing')")
    with serving(host):
        assert bayplan(host, "publish", check=False, PYTHONPATH=f"{host.folder}/broken").returncode == 1
        (entry,) = in_status(host)
        assert "a file is missing" in entry["message"]
