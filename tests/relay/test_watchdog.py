"""An agent that is slow is told from one that hangs, under systemd and under `bayplan serve`."""

import contextlib
import os
import signal
import socket
import time

import anyio
import pytest

from agent.daemon import loop, systemd
from agent.hooks import protocol
from agent.hooks.relay import supervisor
from agent.hooks.relay.backoff import NEVER


def got_keepalive(notify_socket) -> bool:
    try:
        return notify_socket.recv(64) == b"WATCHDOG=1"
    except BlockingIOError:
        return False


def test_systemd_gets_keepalives_while_idle_or_working_but_not_in_a_hang_or_endless_loop(home, monkeypatch):
    async def live(notify_socket, watchdog):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(loop.feed_watchdog, watchdog)
            for _ in range(2):
                await anyio.wait_readable(notify_socket)
                assert got_keepalive(notify_socket)
            while got_keepalive(notify_socket):
                pass
            time.sleep(0.2)
            assert not got_keepalive(notify_socket)
            limit = time.process_time() + 30
            while not got_keepalive(notify_socket):
                assert time.process_time() < limit
            monkeypatch.setattr(protocol, "LONGEST_WORK", 0)
            got_keepalive(notify_socket)
            limit = time.process_time() + 0.3
            while time.process_time() < limit:
                sum(range(1000))
            assert not got_keepalive(notify_socket)
            tasks.cancel_scope.cancel()

    monkeypatch.setattr(systemd.faulthandler, "enable", lambda: None)  # pytest has its own
    monkeypatch.setenv("WATCHDOG_USEC", "100000")
    monkeypatch.setenv("NOTIFY_SOCKET", str(home / "notify"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(str(home / "notify"))
        notify_socket.setblocking(False)
        with contextlib.closing(systemd.Watchdog()) as watchdog:
            anyio.run(live, notify_socket, watchdog)
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


@pytest.mark.parametrize(
    ("ticks", "aborted_at"), [([5] * 11, 60), ([1, 2, 3, *[3] * 8], 120), (range(11), 330)]
)
def test_serve_waits_for_an_agent_that_works_but_not_for_ever(home, monkeypatch, ticks, aborted_at):
    signals, readings = [], iter(ticks)
    monkeypatch.setattr(supervisor.posix, "fork", os.getpid)
    monkeypatch.setattr(supervisor, "_ticks", lambda _: next(readings))
    agent = supervisor.Supervisor(str(home), ["agent"], print)
    monkeypatch.setattr(supervisor.posix, "kill", lambda _, number: signals.append(number))
    agent.start(0)
    assert agent.check_at(NEVER) == NEVER
    while not signals:
        agent.supervise(0, now := agent.check_at(0))
    assert (now, signals) == (aborted_at, [signal.SIGABRT, signal.SIGCONT])
