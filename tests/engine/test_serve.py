"""`bayplan serve` with its real processes and sockets, against a fake runtime."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from agent.hooks import protocol
from agent.topology import cpulist
from testnode.wait import until
from tests.fakes.cluster import cpus
from tests.fakes.served import BAYPLAN


@pytest.mark.parametrize("served", [False, True], ids=["StateChange", "per-event"], indirect=True)
def test_a_life_with_replies_over_one_frame(served):
    shared = [served.run(f"web{n}", 0.1, "burstable") for n in range(80)]
    pinned = served.run("db", 4)
    assert all(cpus(each) == set(range(2, 16)) - cpus(pinned) for each in shared)
    served.runtime.restart()
    served.synchronize(split=3)
    assert served.updated == []
    served.delete(pinned)
    assert all(len(cpus(each)) == 14 for each in shared)


def test_the_agent_exits_when_idle_and_forgets_nothing(served):
    served.host.configure("[agent]\nidle_seconds = 0.05")
    taken = set()
    for number in range(3):
        pinned = served.run(f"db{number}", 4)
        assert not cpus(pinned) & taken
        taken |= cpus(pinned)
        until(lambda: not served.agent(), "the agent to exit", 60, 0.02)


def test_a_killed_agent_is_replaced(served):
    first = served.run("first", 4)
    os.kill(served.agent(), signal.SIGKILL)
    assert not cpus(served.run("second", 4)) & cpus(first)


def test_the_agent_does_not_outlive_a_killed_relay(served):
    served.host.configure("[agent]\nidle_seconds = 3600")
    served.run("first", 4)
    status = Path(f"/proc/{served.agent()}/status")
    served.relay.kill()

    def gone():
        try:
            return "zombie" in status.read_text()
        except OSError:
            return True

    until(gone, "the agent to exit", 60, 0.02)


def test_an_oversized_frame_costs_that_connection_only(served):
    agent = served.agent()
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(str(served.host.run / protocol.SOCKET))
        stranger.sendall(b"\xff" * 64)
        assert stranger.recv(64) == b""
    assert len(cpus(served.run("db", 2))) == 2
    assert served.agent() == agent


def test_status_shows_pools_and_containers_and_keeps_text_from_pods_text(served):
    served.run("db", 4, name="[red]x\x1b[2J")
    status = json.loads(served.command("status", "--json"))
    assert (status["pools"]["exclusive"], status["pools"]["shared"]) == ("2-5", "6-15")
    assert [(each["pod"], each["cpus"], each["mems"]) for each in status["containers"]] == [
        ("db", "2-5", "0")
    ]
    assert "default/db/[red]x\\x1b[2J" in served.command("status")


def test_mistakes_end_in_one_line_that_says_what_to_do(host):
    def failure(command):
        done = subprocess.run([*BAYPLAN, command, "--config", host.config], capture_output=True, text=True)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        return done.stderr

    assert "run `bayplan install` or `bayplan serve`" in failure("status")
    host.configure("[cpu]\nmin_shard = 2")
    assert "test.toml: cpu.min_shard is not a known key; did you mean min_shared?" in failure("serve")


def test_explain_gives_the_reasons_for_a_grant_and_for_a_refusal(served):
    pod = served.pods[served.run("db", 4).pod_id]
    for _ in range(2):
        served.refusal(pod, 12, name="large")
    text = served.command("explain", "default/db")
    assert "it holds CPUs 2-5, on NUMA node 0" in text
    assert "create refused 2 times" in text
    served.run(pod, 2, name="large")
    large, main = json.loads(served.command("explain", pod.uid, "--json"))["containers"]
    assert (large["refusal"], main["granted"]["cpus"]) == (None, "2-5")
    with pytest.raises(subprocess.CalledProcessError) as failure:
        served.command("explain", "db", "-n", "other")
    assert "has no container here" in failure.value.stderr


def test_reconcile_notices_a_cpu_that_went_offline(served):
    served.run("db", 4)
    served.stop(served.run("waited for", 1, "burstable"))  # so no event is still on its way
    (served.host.root / "sys/devices/system/cpu/online").write_text("0-4,6-15")
    served.command("reconcile")
    (file,) = served.host.run.glob("containers/*/placement.json")
    own = cpulist.parse(json.loads(file.read_text())["exclusive_cpus"])
    assert (own.bit_count(), own & 0b111100) == (4, 0b011100)
