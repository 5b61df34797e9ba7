"""`bayplan bypass`, with a real relay."""

import errno
import json
import os
import subprocess
import sys
from argparse import Namespace

import pytest

from agent.cli import bypass as command
from agent.doors import installed_doors
from agent.hooks import bypass
from agent.hooks.protocol import CREATE, START
from tests.engine.conftest import host  # noqa: F401
from tests.fakes.cluster import cpus
from tests.fakes.served import served  # noqa: F401
from tests.relay.helpers import assert_creates, container, event, eventually, pod, synchronize, write_rules


@pytest.fixture
def run_bypass(home, capsys):
    config = home / "config.toml"
    config.write_text(f"[paths]\nrun_dir = '{home}'\nstate_dir = '{home}/state'\n[cpu\nwrong")

    def run_bypass(state=None):
        status = command.run(Namespace(config=str(config), state=state, json=True))
        shown = json.loads(capsys.readouterr().out)
        return status, shown["on"], shown["on_after_reboot"]

    return run_bypass


def test_it_answers_the_open_request_halts_nothing_and_ends_in_a_synchronize(
    relay, runtime, agent, in_background, home, run_bypass
):
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as workload:
        (home / "procs").write_text(str(workload.pid))
        write_rules(home, tuned={"id-app": [str(home / "procs")]})
        stream = runtime.plugins[0].begin("CreateContainer", event(pod("guaranteed"), container()), 3600)
        agent.expect(CREATE)
        assert run_bypass("on") == (0, True, True)
        assert runtime.plugins[0].finish(stream) == b""
        assert runtime.send(START, pod("guaranteed"), container()) == b""
        workload.communicate(b"\n")
    assert workload.returncode == 0

    agent.reply()
    assert run_bypass("off") == (0, False, False)
    synchronize(runtime, agent, in_background)
    assert_creates(runtime, agent, in_background)


def test_it_outlasts_a_reboot_and_needs_no_agent(runtime, start, home, run_bypass):
    write_rules(home)
    run_bypass("on")
    (home / bypass.ON).unlink()
    relay = start()
    runtime.accept()
    assert runtime.send(CREATE, pod("guaranteed"), container()) == b""
    assert run_bypass() == (0, True, True)
    assert "agent" not in relay.log()
    run_bypass("off")
    runtime.accept()
    assert "bypass is off" in relay.log()


def test_it_works_both_ways_when_the_state_disk_does_not(home, run_bypass, monkeypatch):
    def failing(real):
        def call(path, *rest):
            if path == f"{home}/state/{bypass.ON}":
                raise OSError(errno.EROFS, "Read-only file system", path)
            return real(path, *rest)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", failing(os.open))
        assert run_bypass("on") == (3, True, False)
    run_bypass("on")
    monkeypatch.setattr(os, "unlink", failing(os.unlink))
    assert run_bypass("off") == (3, False, True)
    assert run_bypass("on") == (0, True, True)


def test_what_started_meanwhile_is_moved_off_pinned_cpus(served):  # noqa: F811
    pinned, gone = served.run("db", 4), served.run("gone", 2)
    assert "Bypass is on" in served.command("bypass", "on")
    unpinned = served.run("unpinned", 99, annotations={"cpus.bayplan": "nonsense"})
    served.delete(gone)
    assert not cpus(unpinned)
    assert any("bypass is on" in each for each in json.loads(served.command("status", "--json"))["problems"])
    served.command("bypass", "off")
    served.synchronize()
    assert (cpus(pinned), cpus(unpinned)) == ({2, 3, 4, 5}, set(range(6, 16)))


@pytest.mark.parametrize("state", ["on", "off"])
def test_an_idle_relay_sleeps_without_a_timeout(relay, runtime, run_bypass, state):
    run_bypass(state)
    eventually(lambda: state == "off" or "bypass is on" in relay.log())
    relay.wait_until_asleep()
    # Of poll and ppoll alike, the third argument is the timeout: -1 or none.
    with open(f"/proc/{relay.process.pid}/syscall") as file:
        assert int(file.read().split()[3], 16) & 0xFFFFFFFF in (0, 0xFFFFFFFF)


def test_it_reaches_the_installed_relay_after_an_edit_of_the_paths(home, run_bypass, monkeypatch):
    monkeypatch.setattr(installed_doors, "RECORD", home / "doors")
    old = {"run_dir": f"{home}/old-run", "state_dir": f"{home}/old-state"}
    (home / "installed.json").write_text(json.dumps({"config": f"{home}/config.toml", **old}))
    assert run_bypass("on") == (0, True, True)
    assert bypass.is_on(**old) and bypass.is_on(str(home), f"{home}/state")
    assert run_bypass("off") == (0, False, False)
    assert not bypass.is_on(**old)
