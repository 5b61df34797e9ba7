"""Starts the agent: takes its sockets and the lock, opens the engine, and loads the event loop."""

import contextlib
import fcntl
import gc
import importlib
import logging
import os
import select
import signal
import socket
from collections.abc import Iterator

from agent.config_files import Source
from agent.daemon import logs, systemd
from agent.daemon.server import EventServer
from agent.engine.core import Engine
from agent.environment import Environment
from agent.errors import SetupError
from agent.hooks import protocol

# These take a third of the start-up time. They are imported one by one, and requests are answered between.
_EVENT_LOOP_MODULES = "inspect", "subprocess", "asyncio", "anyio.abc", "agent.daemon.loop"

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    logs.set_up()
    try:
        if len(arguments) != 2 or arguments[0] != "--config":
            raise SetupError("the agent takes --config FILE and nothing else")
        sockets = systemd.passed_sockets()
        source = Source(arguments[1])
        with _agent_lock(source.paths.run_dir):
            source.remember()
            engine = Engine(Environment(source))
            with contextlib.closing(engine):
                _serve(EventServer(engine, sockets.get("events")), sockets.get("control"))
    except SetupError as error:
        log.error("%s", error)
        return 1
    return 0


def _serve(server: EventServer, control: socket.socket | None) -> None:
    # The signals stay blocked until the event loop runs, which closes the doors' connections properly.
    signal.pthread_sigmask(signal.SIG_BLOCK, systemd.STOP_SIGNALS)
    with contextlib.closing(systemd.Watchdog()) as watchdog:
        systemd.notify("READY=1")
        subscribers = server.engine.view.ledger.grants.subscribed
        known = set(subscribers)
        for name in _EVENT_LOOP_MODULES:
            # The loop has to see a new subscriber's CPUs before they change.
            if subscribers.keys() <= known and not server.superseded:
                server.serve_waiting()
            if _has_only_checked(server, control):
                from agent.daemon.recorder import Recorder

                Recorder(server.engine).close()
                gc.freeze()  # or the exit looks for garbage, which takes a tenth of the check
                return
            importlib.import_module(name)
        from agent.daemon import loop

        loop.run(server, control, watchdog)


def _has_only_checked(server: EventServer, control: socket.socket | None) -> bool:
    """Whether it was started for the periodic check, nobody else has come, and nothing is left to do."""
    if server.kinds != {protocol.CHECK}:
        return False
    server.serve_waiting()  # the check may have used up its turn before the client's end was read
    if server.kinds != {protocol.CHECK} or server.connections or server.chores.any_due():
        return False
    waiting, _, _ = select.select([each for each in (server.listener, control) if each], [], [], 0)
    return not waiting


@contextlib.contextmanager
def _agent_lock(run_dir: str) -> Iterator[None]:
    """Waits for an earlier agent that is exiting. Two agents would give the same CPUs out twice."""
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
