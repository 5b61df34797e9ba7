"""The relay standing in for systemd: it holds the sockets and starts the agent."""

import json
import os
import signal
import socket
import stat
import sys
from pathlib import Path

import pytest

from agent.hooks import protocol
from tests.fakes.runtime import PATIENCE, Refused
from tests.relay.helpers import container, cpus_of, eventually, pod, write_rules

AGENT = [sys.executable, "-m", "tests.relay.scripted_agent"]


def ask(runtime, name="app") -> dict:
    """How the agent that handles a creation was started."""
    with pytest.raises(Refused) as refusal:
        runtime.send(protocol.CREATE, pod(), container(name))
    return json.loads(str(refusal.value).removeprefix("bayplan: "))


def is_gone(pid: int) -> bool:
    return not Path(f"/proc/{pid}").exists()


def test_the_agent_gets_its_sockets_as_from_systemd(runtime, start, home):
    run_dir = home / "run" / "bayplan"
    relay = start(AGENT, run_dir, NOTIFY_SOCKET=str(home / "notify"))
    runtime.accept()
    started = ask(runtime)
    paths = [run_dir / protocol.SOCKET, run_dir / protocol.CONTROL_SOCKET]
    assert started["sockets"] == [str(path) for path in paths]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o600, 0o600]
    expected = {
        "LISTEN_FDS": "2",
        "LISTEN_FDNAMES": "events:control",
        "LISTEN_PID": str(started["pid"]),
        "BAYPLAN_PARENT": str(relay.process.pid),
        "NOTIFY_SOCKET": None,
    }
    assert {key: started["environment"].get(key) for key in expected} == expected


def test_the_control_socket_starts_the_agent_without_a_runtime(start, home):
    relay = start(AGENT)
    eventually(lambda: "waiting for the runtime" in relay.log())
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(PATIENCE)
        client.connect(str(home / protocol.CONTROL_SOCKET))
        assert client.recv(1) == b"{"
        client.makefile("rb").read()


def test_an_agent_that_exited_or_crashed_starts_again(runtime, start):
    relay = start(AGENT)
    runtime.accept()
    first = ask(runtime, "exit")["pid"]
    eventually(lambda: is_gone(first))
    second = ask(runtime)["pid"]
    assert len({first, second, ask(runtime, "crash")["pid"]}) == 3
    assert "the agent exited with status 3" in relay.log()


@pytest.mark.parametrize(("name", "end"), [("freeze", signal.SIGABRT), ("ignore-abort", signal.SIGKILL)])
def test_an_agent_that_hangs_is_replaced_and_its_request_answered(runtime, start, name, end):
    relay = start(AGENT, changes="supervisor.CHECK_EVERY = 0.5")
    runtime.accept()
    assert ask(runtime)["pid"] != ask(runtime, name)["pid"]
    assert f"killed by signal {end}" in relay.log()


def test_an_agent_that_cannot_run_leaves_the_fallback_in_charge(runtime, start, home):
    write_rules(home)
    relay = start([str(home / "missing")])
    plugin = runtime.greet()
    plugin.finish(plugin.begin("Synchronize", b"", timeout=0.05))
    assert cpus_of(plugin.finish(plugin.begin("CreateContainer", b"", timeout=0.05))) == "2-15"
    eventually(lambda: relay.log().count(f"cannot run {home}/missing") >= 3)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_relay_and_agent(runtime, start, home, number):
    relay = start(AGENT)
    runtime.accept()
    pid = ask(runtime)["pid"]
    relay.process.send_signal(number)
    assert relay.process.wait(PATIENCE) == 0
    assert is_gone(pid)
    assert not (home / protocol.SOCKET).exists()


def test_a_second_serve_fails_and_leaves_the_first_alone(runtime, start, home):
    start(AGENT)
    runtime.accept()
    second = start(AGENT)
    assert second.process.wait(PATIENCE) == 1
    assert f"another bayplan already serves {home}" in second.log()
    assert (home / protocol.SOCKET).exists()
    assert ask(runtime)


def test_serve_does_not_take_a_socket_from_systemd(agent, start):
    relay = start(AGENT)
    assert relay.process.wait(PATIENCE) == 1
    assert "already serves" in relay.log()


def test_the_sockets_of_a_killed_relay_are_replaced_while_its_agent_lingers(runtime, start):
    first = start(AGENT)
    runtime.accept()
    orphan = ask(runtime)["pid"]
    try:
        first.process.kill()
        first.process.wait()
        start(AGENT)
        runtime.accept()
        assert ask(runtime)["pid"] != orphan
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_an_unusable_run_directory_is_explained(start, home):
    relay = start(AGENT, home / ("long" * 30))
    assert relay.process.wait(PATIENCE) == 1
    assert "set paths.run_dir to a short path" in relay.log()
