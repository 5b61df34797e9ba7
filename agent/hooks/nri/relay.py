"""The resident process: one poll loop around the switchboard and the outbox.

It must stay under 10 MiB, so it and its modules import only what is written in C. A test holds the list.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import posix
import select
import time

from agent.errors import SetupError
from agent.hooks import channel, presence
from agent.hooks.nri.backoff import NEVER
from agent.hooks.nri.child import Child
from agent.hooks.nri.fallback import Fallback
from agent.hooks.nri.outbox import Outbox
from agent.hooks.nri.session import Session
from agent.hooks.nri.switchboard import Switchboard
from agent.text import printable

_CHUNK = 64 << 10
_LONGEST_POLL = 3600.0  # poll's timeout is a C int of milliseconds
_STOP_SIGNALS = (_signal.SIGTERM, _signal.SIGINT)


def main(arguments: list[str]) -> int:
    """The arguments are the NRI socket, the run and state directories and, to serve, the agent's command."""
    nri_socket, run_dir, state_dir, *command = arguments
    signals = _catch_signals()
    try:
        child = Child(run_dir, command, log) if command else None
    except SetupError as error:
        log(str(error))
        return 1
    try:
        Relay(nri_socket, run_dir, state_dir, child).run(signals)
    finally:
        if child:
            child.close()
    return 0


def log(line: str) -> None:
    try:
        posix.write(2, f"bayplan relay: {printable(line)}\n".encode())
    except OSError:
        return  # containers matter more than a log that nobody reads


class Relay:
    def __init__(self, nri_socket: str, run_dir: str, state_dir: str, child: Child | None) -> None:
        self._nri_socket, self._agent_socket = nri_socket, f"{run_dir}/{channel.SOCKET}"
        self._child = child
        self._outbox = Outbox(Fallback([run_dir, state_dir], log).answer, log)
        self._board = Switchboard(self._outbox, log)
        self._runtimes: dict[Session, _socket.socket] = {}
        self._agent: _socket.socket | None = None
        self._ready = False
        self._run_dir = run_dir
        self._presence: int | None = None

    def run(self, signals: int) -> None:
        """Returns when the number of a signal to stop arrives on the descriptor."""
        while True:
            self._act(time.monotonic())
            readable = self._wait(signals)
            now = time.monotonic()
            if signals in readable:
                if any(number in _STOP_SIGNALS for number in posix.read(signals, _CHUNK)):
                    break
                if self._child:
                    self._child.reap(now)
            self._read(readable, now)
        # Left without an answer, the runtime would start the container on every CPU.
        self._outbox.expire(NEVER, "the relay is stopping")
        for session, connection in self._runtimes.items():
            _send(connection, session.output)
            connection.close()
        if self._agent:
            self._agent.close()

    def _act(self, now: float) -> None:
        """Does what is due, and sends what can be sent."""
        self._outbox.expire(now)
        if self._outbox.connect_at() <= now:
            self._connect_to_agent(now)
        if self._board.dial_at() <= now:
            self._connect_to_runtime(now)
        if self._agent:
            _send(self._agent, self._outbox.output)
        for session, connection in list(self._runtimes.items()):
            _send(connection, session.output)
            if session.finished:
                self._close(session, now)
            elif session.synchronized and not session.output and not self._ready:
                self._ready = True
                _notify_ready()
        self._show_presence(any(session.synchronized for session in self._runtimes))

    def _show_presence(self, connected: bool) -> None:
        """While it is connected, the OCI door leaves Kubernetes' containers to it."""
        if connected and self._presence is None:
            self._presence = presence.show(self._run_dir)
        elif not connected and self._presence is not None:
            posix.close(self._presence)
            self._presence = None

    def _wait(self, signals: int) -> set[int]:
        poller, now = select.poll(), time.monotonic()
        poller.register(signals, select.POLLIN)
        outputs = [(connection, session.output) for session, connection in self._runtimes.items()]
        if self._agent:
            outputs.append((self._agent, self._outbox.output))
        for connection, output in outputs:
            poller.register(connection, select.POLLIN | (select.POLLOUT if output else 0))
        due = min(self._outbox.deadline(), self._outbox.connect_at(), self._board.dial_at())
        if self._child and self._child.watch_at() <= now:
            for descriptor in self._child.descriptors():
                poller.register(descriptor, select.POLLIN)
        elif self._child:
            due = min(due, self._child.watch_at())
        timeout = None if due == NEVER else 1000 * min(max(due - now, 0), _LONGEST_POLL)
        return {descriptor for descriptor, events in poller.poll(timeout) if events & ~select.POLLOUT}

    def _read(self, readable: set[int], now: float) -> None:
        if self._child and readable.intersection(self._child.descriptors()):
            self._child.start(now)
        if self._agent and self._agent.fileno() in readable:
            self._read_agent(self._agent, now)
        for session, connection in list(self._runtimes.items()):
            if connection.fileno() in readable and not session.finished:
                if data := _receive(connection):
                    self._board.on_data(session, data, now)
                else:
                    self._close(session, now)

    def _read_agent(self, connection: _socket.socket, now: float) -> None:
        replies = self._outbox.replies
        if data := _receive(connection):
            self._outbox.on_data(data, now)
        else:
            self._outbox.on_close(now)
        if self._child and self._outbox.replies > replies:
            self._child.on_healthy()
        if not self._outbox.connected:
            connection.close()
            self._agent = None

    def _connect_to_agent(self, now: float) -> None:
        try:
            self._agent = _connect(self._agent_socket)
        except OSError as error:
            remedy = "restart `bayplan serve`" if self._child else "start bayplan.socket"
            reason = f"cannot reach the agent at {self._agent_socket} ({error}); {remedy}"
            self._outbox.on_unreachable(reason, now)
        else:
            self._outbox.on_connect(now)

    def _connect_to_runtime(self, now: float) -> None:
        try:
            connection = _connect(self._nri_socket)
        except OSError as error:
            reason = f"waiting for the runtime at {self._nri_socket} ({error}); if it runs, enable NRI in it"
            self._board.on_unreachable(reason, now)
        else:
            self._runtimes[self._board.on_connect(now)] = connection

    def _close(self, session: Session, now: float) -> None:
        self._runtimes.pop(session).close()
        self._board.on_close(session, now)


def _catch_signals() -> int:
    """A descriptor that yields one byte, the number, for each signal."""
    readable, writable = posix.pipe2(posix.O_NONBLOCK | posix.O_CLOEXEC)
    _signal.set_wakeup_fd(writable)
    caught = (*_STOP_SIGNALS, _signal.SIGCHLD)
    for number in caught:
        _signal.signal(number, lambda *_: None)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, caught)
    return readable


def _connect(path: str | bytes, kind: int = _socket.SOCK_STREAM) -> _socket.socket:
    """A local socket connects or fails at once, even without blocking."""
    connection = _socket.socket(_socket.AF_UNIX, kind | _socket.SOCK_NONBLOCK)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def _receive(connection: _socket.socket) -> bytes:
    try:
        return connection.recv(_CHUNK)
    except ConnectionError:
        return b""


def _send(connection: _socket.socket, output: bytearray) -> None:
    try:
        if output:
            del output[: connection.send(output)]
    except BlockingIOError:
        pass
    except ConnectionError:
        # Reading finds the end too, but only after the peer's last words, which may be a BYE.
        output.clear()


def _notify_ready() -> None:
    if address := posix.environ.get(b"NOTIFY_SOCKET"):
        try:
            manager = _connect(b"\0" + address[1:] if address[:1] == b"@" else address, _socket.SOCK_DGRAM)
            # systemd's queue can be full while the node boots.
            manager.settimeout(1.0)
            manager.send(b"READY=1")
            manager.close()
        except OSError as error:
            log(f"cannot tell systemd that the relay is ready ({error}); check the unit's NotifyAccess")
