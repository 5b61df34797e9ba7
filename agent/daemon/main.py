"""From passed sockets and a configuration file to a running service."""

import contextlib
import fcntl
import importlib
import logging
import os
import signal
import socket
from collections.abc import Iterator

from agent.config_files import Source
from agent.daemon import logs, systemd
from agent.daemon.server import EventServer
from agent.engine.core import Engine
from agent.environment import Environment
from agent.errors import SetupError

# A third of the start. It is loaded piece by piece, and whoever waits is answered in between.
_EVENT_LOOP = "inspect", "ssl", "subprocess", "asyncio", "anyio.abc", "agent.daemon.loop"

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    logs.set_up()
    try:
        if len(arguments) != 2 or arguments[0] != "--config":
            raise SetupError("the agent takes --config FILE and nothing else")
        sockets = systemd.passed_sockets()
        source = Source(arguments[1])
        with _only_agent(source.paths.run_dir):
            source.remember()
            engine = Engine(Environment(source))
            with contextlib.closing(engine):
                _serve(EventServer(engine, sockets.get("events")), sockets.get("control"))
    except SetupError as error:
        log.error("%s", error)
        return 1
    return 0


def _serve(server: EventServer, control: socket.socket | None) -> None:
    # These wait for the event loop, which takes its leave of the doors.
    signal.pthread_sigmask(signal.SIG_BLOCK, systemd.STOP_SIGNALS)
    with contextlib.closing(systemd.Watchdog()) as watchdog:
        systemd.notify("READY=1")
        subscribers = server.engine.view.ledger.grants.subscribed
        followed = set(subscribers)
        for name in _EVENT_LOOP:
            # The loop has to see a new subscriber's CPUs before they change.
            if subscribers.keys() <= followed and not server.superseded:
                server.attend()
            importlib.import_module(name)
        from agent.daemon import loop

        loop.run(server, control, watchdog)


@contextlib.contextmanager
def _only_agent(run_dir: str) -> Iterator[None]:
    """Waits for a predecessor that is on its way out. Two agents would give the same CPUs out twice."""
    try:
        os.makedirs(run_dir, mode=0o700, exist_ok=True)
        lock = os.open(os.path.join(run_dir, "agent.lock"), os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise SetupError(f"{error.filename}: {error.strerror}; make paths.run_dir writable") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)
