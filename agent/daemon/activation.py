"""What passes between the agent and whoever started it, which is systemd or `bayplan serve`."""

import contextlib
import faulthandler
import os
import signal
import socket
import time
from collections.abc import Callable

import anyio
from anyio.abc import TaskStatus

from agent.errors import SetupError
from agent.hooks import channel

_FIRST_DESCRIPTOR = 3
# So much CPU time counts as progress.
_SOME_WORK = 0.1


def passed_sockets() -> dict[str, socket.socket]:
    """By name, since systemd passes those of several units in any order."""
    pid, names = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDNAMES", "")
    os.environ.pop("LISTEN_FDS", None)
    if pid != str(os.getpid()) or not names:
        raise SetupError("the agent was given no sockets; start bayplan.socket, or run `bayplan serve`")
    sockets = {}
    for descriptor, name in enumerate(names.split(":"), _FIRST_DESCRIPTOR):
        sockets[name] = socket.socket(fileno=descriptor)
        sockets[name].set_inheritable(False)
        sockets[name].setblocking(False)
    return sockets


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, contextlib.suppress(OSError):
            sender.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


async def show_life() -> None:
    """Feeds systemd's watchdog while the event loop turns, or while one long request is using the CPU."""
    faulthandler.enable()  # a hung agent is aborted, and then says where it was
    period = int(os.environ.get("WATCHDOG_USEC", "0")) / 4e6
    if not period or os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        return
    turned = fed = time.monotonic()

    def on_work(*_: object) -> None:
        nonlocal fed
        if fed + period < (now := time.monotonic()) < turned + channel.LONGEST_WORK:
            fed = now
            notify("WATCHDOG=1")

    signal.signal(signal.SIGVTALRM, on_work)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SOME_WORK, _SOME_WORK)
    try:
        while True:
            turned = fed = time.monotonic()
            notify("WATCHDOG=1")
            await anyio.sleep(period)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


async def on_termination(
    then: Callable[[], None], *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED
) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        task_status.started()
        async for _ in signals:
            then()


async def on_exit_of_parent(pid: int, then: Callable[[], None]) -> None:
    """An orphan would keep the lock, and the next `bayplan serve` would wait for it."""
    try:
        descriptor = os.pidfd_open(pid)
    except OSError:  # it is gone already, or the kernel has no pidfds
        while os.getppid() == pid:
            await anyio.sleep(0.1)
    else:
        await anyio.wait_readable(descriptor)
    then()
