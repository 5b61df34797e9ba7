"""The agent's answers before its event loop is there, and how it shares itself among clients."""

import contextlib
import signal
import socket
import subprocess
import sys

import pytest

from agent.daemon.server import EventServer
from agent.hooks import protocol
from tests.fakes.runtime import PATIENCE

GREETING, OK, BYE = protocol.frame(protocol.CONFIGURE), (protocol.OK, b""), (protocol.BYE, b"")
# An agent whose import of asyncio takes until its input ends.
SLOW_AGENT = """
import os, sys
os.dup2(int(sys.argv.pop()), 3)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS="1", LISTEN_FDNAMES="events")
sys.addaudithook(lambda event, about: event == "import" and about[0] == "asyncio.events" and os.read(0, 1))
os.environ["BAYPLAN_PARENT"] = str(os.getppid())
import agent.system_calls
agent.system_calls._PIDFD_OPEN = -1  # as in a kernel without pidfds
import agent.daemon.__main__
"""


@pytest.fixture
def listener(host):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(host.folder / "events"))
        listener.listen()
        listener.setblocking(False)
        yield listener


@pytest.fixture
def connect(listener):
    def connect():
        door = stack.enter_context(socket.socket(socket.AF_UNIX))
        door.settimeout(PATIENCE)
        door.connect(listener.getsockname())
        door.sendall(GREETING)
        return door

    with contextlib.ExitStack() as stack:
        yield connect


def heard(door):
    return protocol.Reader().feed(door.recv(1 << 16))


@pytest.mark.parametrize("stopped", [False, True], ids=["carries on", "is stopped"])
def test_a_new_agent_answers_before_it_has_an_event_loop(host, listener, connect, stopped):
    door = connect()
    command = [sys.executable, "-c", SLOW_AGENT, "--config", host.config, str(listener.fileno())]
    with subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.PIPE) as agent:
        try:
            assert heard(door) == [OK]
            if not stopped:
                agent.stdin.close()
                while not (host.run / "counters.json").exists():  # which the loop writes
                    door.sendall(GREETING)
                    assert heard(door) == [OK]
                door.sendall(GREETING)
                assert heard(door) == [OK]
            agent.send_signal(signal.SIGTERM)
            agent.stdin.close()
            assert (heard(door), agent.wait(PATIENCE)) == ([BYE], 0)
        finally:
            agent.kill()


def test_a_client_that_never_pauses_does_not_shut_another_out(agent, listener, connect):
    server, (eager, other), answered = EventServer(agent.engine, listener), (connect(), connect()), []

    def again():
        answered.append(1)
        if len(answered) < 50_000:
            eager.sendall(GREETING)
            eager.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                eager.recv(100)

    server.on_request = again
    server.serve_waiting()
    assert heard(other) == [OK]
    assert len(answered) < 50_000
    server.close()


def test_a_reply_that_does_not_fit_the_socket_is_sent_in_pieces_and_never_cut_by_a_bye_frame(
    agent, listener, connect, monkeypatch
):
    server, door, body = EventServer(agent.engine, listener), connect(), bytes(4 << 20)
    monkeypatch.setattr(server.doors, "handle", lambda *_: (protocol.OK, body))
    reader, frames = protocol.Reader(), []
    while not frames:
        server.serve_waiting()
        frames = reader.feed(door.recv(1 << 20))
    assert frames == [(protocol.OK, body)]

    door.sendall(GREETING)
    server.serve_waiting()
    received = door.recv(1 << 20)
    server.close()
    received += door.makefile("rb").read()
    assert protocol.frame(protocol.OK, body).startswith(received)
