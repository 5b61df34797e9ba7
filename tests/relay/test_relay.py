"""The relay as a process, between a fake runtime and a test that plays the agent."""

import socket
import struct
import subprocess
import sys

import pytest

from agent.cli.relay import find_paths
from agent.gen import nri_pb2
from agent.hooks import protocol
from agent.policy.config import Paths
from tests.fakes.runtime import PATIENCE, STATE_CHANGES, UNIMPLEMENTED, Refused, frames
from tests.relay.helpers import (
    PINNED,
    ROOT,
    Agent,
    assert_creates,
    container,
    cpus_of,
    event,
    eventually,
    pod,
    synchronize,
    write_rules,
)


def test_the_handshake_joins_a_split_synchronize_and_frames_a_long_reply(
    runtime, agent, start, in_background
):
    containers = [container(f"c{number}") for number in range(500)]
    updates = nri_pb2.UpdatesReply(updates=[{"container_id": c.id} for c in containers])
    assert updates.ByteSize() > 4096
    start()
    handshake = in_background(runtime.accept, [pod()], containers, split=3)
    assert agent.accept().runtime_name == "containerd"
    snapshot = agent.serve(protocol.SYNCHRONIZE, body=updates.SerializeToString())
    assert nri_pb2.Snapshot.FromString(snapshot) == nri_pb2.Snapshot(pods=[pod()], containers=containers)
    assert handshake.result() == updates
    [plugin] = runtime.plugins
    assert (plugin.name, plugin.index, plugin.mask) == ("bayplan", "50", 0x7FF)


@pytest.mark.parametrize("per_event", [False, True])
def test_notifications_are_answered_at_once_and_passed_on_in_order(relay, runtime, agent, per_event):
    runtime.per_event = per_event
    sent = [
        (kind, pod(), container() if kind > 3 else None) for kind in STATE_CHANGES if kind != protocol.START
    ]
    for notification in sent:
        assert runtime.send(*notification) == b""
    for kind, *parts in sent:
        assert agent.serve(kind) == event(*parts)


@pytest.mark.parametrize("kind", [protocol.CREATE, protocol.START, protocol.UPDATE, protocol.STOP])
def test_a_refusal_reaches_the_runtime(relay, runtime, agent, in_background, kind):
    reply = in_background(runtime.send, kind, pod(), container())
    agent.serve(kind, protocol.REFUSED, b"no room")
    with pytest.raises(Refused, match=r"^bayplan: no room$"):
        reply.result()


def test_an_unknown_method_is_unimplemented(relay, runtime):
    with pytest.raises(Refused) as refusal:
        runtime.plugins[0].call("ValidateContainerAdjustment", b"", PATIENCE)
    assert refusal.value.code == UNIMPLEMENTED


def test_a_request_survives_the_agents_death(relay, runtime, agent, in_background):
    reply = in_background(runtime.send, protocol.CREATE, pod(), container())
    agent.expect(protocol.CREATE)
    agent.accept()
    agent.serve(protocol.CREATE | protocol.REPLAYED, body=PINNED)
    assert reply.result() == PINNED


def test_an_agent_that_dies_after_its_reply_is_started_again(relay, agent):
    agent.hang_up()
    with agent.listener.accept()[0] as connection:
        assert connection.recv(1) == b""


def test_a_bye_is_heard_even_when_the_next_request_cannot_be_sent(relay, runtime, agent):
    agent.connection.shutdown(socket.SHUT_RD)
    runtime.send(protocol.RUN_POD, pod())
    agent.reply(protocol.BYE)
    agent.accept()
    agent.expect(protocol.RUN_POD)


def test_a_late_agent_learns_what_the_runtime_was_told(relay, runtime, agent, home):
    write_rules(home)
    plugin = runtime.plugins[0]
    stream = plugin.begin("CreateContainer", event(pod(), container()), timeout=0.05)
    assert cpus_of(plugin.finish(stream)) == "2-15"
    agent.serve(protocol.CREATE, body=PINNED)
    agent.serve(protocol.CREATE | protocol.LET_THROUGH)
    assert "the agent is late" in relay.log()


def test_a_damaged_fallback_file_is_survived_without_the_json_package(runtime, start, home):
    (home / "fallback.json").write_text('{"shared": "2-')
    relay = start()
    runtime.accept()
    assert runtime.send(protocol.CREATE, pod("guaranteed"), container()) == b""
    assert f"ignoring {home}/fallback.json" in relay.log()


def test_an_absent_agent_catches_up(runtime, start, home):
    write_rules(home)
    relay = start()
    runtime.accept()
    with pytest.raises(Refused, match="needs exclusive CPUs"):
        runtime.send(protocol.CREATE, pod("guaranteed"), container())
    runtime.send(protocol.REMOVE_POD, pod())
    agent = Agent(home)
    agent.accept()
    agent.serve(protocol.SYNCHRONIZE | protocol.LET_THROUGH)
    agent.serve(protocol.CREATE | protocol.ALREADY_REFUSED)
    agent.serve(protocol.REMOVE_POD)
    assert relay.log().count("cannot reach the agent") == 1
    agent.close()


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_resynchronization_leaves_no_gap_and_no_duplicate(
    relay, runtime, agent, in_background, home, newest_first
):
    write_rules(home)
    reply = in_background(runtime.send, protocol.CREATE, pod(), container())
    agent.serve(protocol.CREATE, protocol.NEED_SYNC)
    assert cpus_of(reply.result()) == "2-15"

    handshake = in_background(runtime.accept, [pod()], [container()])
    agent.serve(protocol.SYNCHRONIZE)
    handshake.result()
    successor = runtime.plugins.pop()  # the runtime takes a moment to activate it
    assert_creates(runtime, agent, in_background, "before")
    runtime.plugins.insert(0 if newest_first else 1, successor)
    assert_creates(runtime, agent, in_background, "during")
    assert_creates(runtime, agent, in_background, "after")
    assert runtime.plugins == [successor]


def test_a_restarted_runtime_is_found_and_its_new_version_passed_on(relay, runtime, agent, in_background):
    runtime.close()
    eventually(lambda: "waiting for the runtime" in relay.log())
    runtime.version = "2.2.1"
    runtime.restart()
    handshake = in_background(runtime.accept)
    assert nri_pb2.Configure.FromString(agent.serve(protocol.CONFIGURE)).runtime_version == "2.2.1"
    agent.serve(protocol.SYNCHRONIZE)
    handshake.result()
    assert_creates(runtime, agent, in_background)


@pytest.mark.parametrize("garbage", [struct.pack(">II", 1, 1 << 30), frames(1, 99, 1, b"\xff")])
def test_a_bad_frame_costs_only_that_connection(relay, runtime, agent, in_background, garbage):
    runtime.plugins[0].write(garbage)
    synchronize(runtime, agent, in_background)
    assert_creates(runtime, agent, in_background)
    assert len(runtime.plugins) == 1
    assert "hanging up on containerd" in relay.log()


def test_a_refused_synchronize_is_tried_again(runtime, agent, start, in_background):
    start()
    handshake = in_background(runtime.accept)
    agent.accept()
    agent.serve(protocol.SYNCHRONIZE, protocol.REFUSED, b"no topology")
    with pytest.raises(Refused, match="no topology"):
        handshake.result()
    synchronize(runtime, agent, in_background)


@pytest.mark.parametrize("abstract", [False, True])
def test_readiness_follows_the_first_synchronize(runtime, agent, start, in_background, home, abstract):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind("\0" * abstract + f"{home}/notify")
        start(NOTIFY_SOCKET="@" * abstract + f"{home}/notify")
        handshake = in_background(runtime.accept)
        agent.accept()
        agent.expect(protocol.SYNCHRONIZE)
        with pytest.raises(BlockingIOError):
            notify_socket.recv(64, socket.MSG_DONTWAIT)
        agent.reply()
        handshake.result()
        notify_socket.settimeout(PATIENCE)
        assert b"READY=1" in iter(lambda: notify_socket.recv(64), b"")


def test_stopping_answers_the_open_request(relay, runtime, agent, in_background, home):
    write_rules(home)
    reply = in_background(runtime.send, protocol.CREATE, pod(), container())
    agent.expect(protocol.CREATE)
    assert relay.stop() == 0
    assert cpus_of(reply.result()) == "2-15"


def test_the_memory_of_a_large_synchronize_is_given_back(relay, runtime, agent, in_background):
    before = int(relay.status("RssAnon"))
    containers = [container(f"{number:03500}") for number in range(2000)]
    for _ in range(2):
        runtime.restart()
        handshake = in_background(runtime.accept, [pod()], containers, split=5)
        assert len(agent.serve(protocol.SYNCHRONIZE)) > 13 << 20
        handshake.result()
    assert_creates(runtime, agent, in_background)
    assert int(relay.status("RssAnon")) < before + 1024
    # It is held once, beside a piece of it and that piece's copy.
    assert int(relay.status("VmHWM")) < int(relay.status("VmRSS")) + (22 << 10)


def test_the_unit_reads_the_configuration_only_if_it_names_paths(home):
    script = (
        f"import sys; from agent.cli import relay; relay.find_paths('{home}/c.toml'); print(*sys.modules)"
    )
    (home / "c.toml").write_text("[cpu]\nreserved = '0'")
    loaded = subprocess.check_output([sys.executable, "-S", "-c", script], text=True, cwd=ROOT).split()
    assert not {"argparse", "enum", "re", "tomllib", "typing"} & set(loaded)
    assert find_paths(f"{home}/c.toml") == (Paths().nri_socket, Paths().run_dir, Paths().state_dir)
    (home / "conf.d").mkdir()
    (home / "conf.d/a.toml").write_text("[paths]\nrun_dir = '/r'\nwrong")
    assert find_paths(f"{home}/c.toml") == (Paths().nri_socket, "/r", Paths().state_dir)


def test_the_relay_imports_only_modules_written_in_c(home):
    write_rules(home)
    script = (
        f"import sys; sys.path.append({str(ROOT)!r}); before = set(sys.modules)\n"
        "from agent.hooks.relay import main as relay\n"
        f"assert relay.Fallback([{str(home)!r}], print).answer({protocol.CREATE}, b'')[1]\n"
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-I", "-S", "-c", script], text=True).split()
    assert {name for name in loaded if name.partition(".")[0] != "agent"} <= {
        "_json",
        "_socket",
        "fcntl",
        "select",
    }
