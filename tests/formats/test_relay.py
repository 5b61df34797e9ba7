"""What passes between processes of two releases: the relay's handover, frames and datagrams."""

import contextlib
import gzip
import os
import socket

import pytest

from agent.hooks import protocol, relay_control
from agent.hooks.relay import main as relay_process
from tests.formats import relay
from tests.formats.fixtures import RELEASED


def released(ending):
    [file] = (RELEASED / "relay" / ending).iterdir()
    return file.stem, gzip.decompress(file.read_bytes())


@pytest.mark.parametrize("ending", relay.ENDINGS)
def test_a_handover_has_the_same_name_and_bytes(ending):
    assert relay.hand_over(ending) == released(ending)


@pytest.mark.parametrize(
    ("ending", "unanswered", "since", "sent", "backlog", "offered"),
    [
        ("left", b"", 200.25, b"", relay.BACKLOG, relay.OFFERED),
        ("killed-reading", relay.UNANSWERED, 150.75, b"", b"", b""),
        ("killed-answering", b"", 299.0, relay.ANSWER, b"", b""),
    ],
    ids=relay.ENDINGS,
)
def test_a_handover_is_taken_over(ending, unanswered, since, sent, backlog, offered):
    name, content = released(ending)
    replay_log = os.memfd_create("replay-log")
    os.write(replay_log, content)
    ours, runtime = socket.socketpair()
    successor = relay.Relay()
    [(connection, *waiting)] = successor.handover.take_over({name: [ours.detach(), replay_log]}, 300.0)
    with runtime, contextlib.closing(connection.socket):
        connection.socket.send(b".")
        assert runtime.recv(100) == sent + b"."
    os.close(replay_log)
    assert waiting == [unanswered, since]
    assert (connection.session.runtime, connection.session.configuration) == (
        "containerd 2.1.0",
        relay.CONFIGURATION,
    )
    assert (successor.agent_queue.backlog(), successor.router.offered_to(connection.session)) == (
        backlog,
        offered,
    )
    assert successor.agent_queue.needs_sync


def test_the_frames_keep_their_numbers():
    pods = protocol.RUN_POD, protocol.STOP_POD, protocol.REMOVE_POD
    creation = protocol.CREATE, protocol.POST_CREATE, protocol.START, protocol.POST_START
    later = protocol.UPDATE, protocol.POST_UPDATE, protocol.STOP, protocol.REMOVE
    assert (pods, creation, later) == ((1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11))
    assert (protocol.CONFIGURE, protocol.SYNCHRONIZE, protocol.OCI, protocol.KIND) == (16, 17, 18, 0x1F)
    assert (protocol.REPLAYED, protocol.LET_THROUGH, protocol.ALREADY_REFUSED) == (0x20, 0x40, 0x80)
    assert (protocol.OK, protocol.REFUSED, protocol.NEED_SYNC, protocol.BYE) == (0, 1, 2, 3)
    assert protocol.frame(0x44, b"body") == b"\0\0\0\x04\x44body"
    assert protocol.Reader().feed(b"\0\0\0\x04\x44body") == [(0x44, b"body")]


def test_the_sockets_and_the_lock_keep_their_names():
    assert (protocol.SOCKET, protocol.CONTROL_SOCKET) == ("bayplan.sock", "control.sock")
    assert relay_process._LOCK_NAME == "presence"


@pytest.mark.parametrize(
    ("word", "datagram"), [(relay_control.CHECK_BYPASS, b"!"), (relay_control.SYNCHRONIZE, b"s")]
)
def test_the_datagrams_that_wake_the_relay(word, datagram, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # pytest's own paths are too long for sockets
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("relay.sock")
        assert relay_control.wake(".", word)
        assert listener.recv(10) == datagram
