"""Socket activation, sd_notify and the watchdog, as systemd or `bayplan serve` offers them to the agent."""

import contextlib
import faulthandler
import os
import signal
import socket
import time

from agent.errors import SetupError
from agent.hooks import protocol

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT

_FIRST_DESCRIPTOR = 3
# So much CPU time counts as progress.
_PROGRESS_SECONDS = 0.1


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


class Watchdog:
    """Feeds systemd's watchdog while the event loop turns, or while one long request is using the CPU."""

    def __init__(self) -> None:
        faulthandler.enable()  # a hung agent is aborted, and then says where it was
        ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.period = int(os.environ.get("WATCHDOG_USEC", "0")) / 4e6 if ours else 0
        self._turned = self._fed = time.monotonic()
        if self.period:
            signal.signal(signal.SIGVTALRM, self._on_work)
            signal.setitimer(signal.ITIMER_VIRTUAL, _PROGRESS_SECONDS, _PROGRESS_SECONDS)

    def note_turn(self) -> None:
        self._turned = self._fed = time.monotonic()
        notify("WATCHDOG=1")

    def close(self) -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def _on_work(self, *_: object) -> None:
        now = time.monotonic()
        if self._fed + self.period < now < self._turned + protocol.LONGEST_WORK:
            self._fed = now
            notify("WATCHDOG=1")
