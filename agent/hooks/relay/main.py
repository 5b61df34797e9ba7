"""The resident process: one poll loop over the runtime's connections and the agent's queue.

It must stay under 10 MiB, so it and its modules import only modules in C. A test holds the list.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import posix
import select
import time

from agent.errors import SetupError
from agent.hooks import bypass, protocol, relay_control
from agent.hooks.relay import sockets
from agent.hooks.relay.agent_queue import AgentQueue
from agent.hooks.relay.backoff import NEVER
from agent.hooks.relay.connections import RuntimeConnection, SessionRouter
from agent.hooks.relay.fallback_reply import Fallback
from agent.hooks.relay.handover import Handover
from agent.hooks.relay.outage import Outage
from agent.hooks.relay.systemd import Systemd
from agent.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent.hooks.relay.supervisor import Supervisor

_LONGEST_POLL = 3600.0  # poll's timeout is a C int of milliseconds
_STOP_SIGNALS = (_signal.SIGTERM, _signal.SIGINT)
_RESTART_SIGNAL = _signal.SIGHUP  # the unit's RestartKillSignal
# How long a restart waits for what is under way. With the runtime's usual timeout, that is over by then.
_RESTART_GRACE = 3.0
_LOCK_NAME = "presence"  # the lock's name in systemd's store
_IN, _IN_OR_OUT = select.POLLIN, select.POLLIN | select.POLLOUT


def main(arguments: list[str]) -> int:
    """The arguments are the NRI socket, the run and state directories and, to serve, the agent's command."""
    nri_socket, run_dir, state_dir, *command = arguments
    signals = _catch_signals(*_STOP_SIGNALS, _signal.SIGCHLD if command else _RESTART_SIGNAL)
    supervisor = None
    if command:
        from agent.hooks.relay.supervisor import Supervisor

        try:
            supervisor = Supervisor(run_dir, command, log)
        except SetupError as error:
            log(str(error))
            return 1
    try:
        Relay(nri_socket, run_dir, state_dir, supervisor).run(signals)
    finally:
        if supervisor:
            supervisor.close()
    return 0


def log(line: str) -> None:
    try:
        posix.write(2, f"bayplan relay: {printable(line)}\n".encode())
    except OSError:
        return  # containers matter more than a log that nobody reads


class Relay:
    def __init__(
        self, nri_socket: str, run_dir: str, state_dir: str, supervisor: "Supervisor | None"
    ) -> None:
        self._nri_socket, self._agent_socket = nri_socket, f"{run_dir}/{protocol.SOCKET}"
        self._run_dir, self._supervisor = run_dir, supervisor
        fallback = Fallback([run_dir, state_dir], log)
        self._agent_queue = AgentQueue(fallback.answer, log)
        self._router = SessionRouter(self._agent_queue, log, fallback.match_keys)
        self._systemd = Systemd(log)
        self._handover = Handover(self._systemd, nri_socket, self._router, self._agent_queue, log)
        self._hands_over = self._systemd.present and not supervisor
        self._bypass = bypass.Switch(run_dir, state_dir)
        self._outage = Outage(run_dir)
        self._wake_socket = _bind_wake_socket(run_dir)
        self._connections: list[RuntimeConnection] = []
        self._agent: _socket.socket | None = None
        self._connected_lock: int | None = None
        self._ready = False
        self._restart_by = NEVER  # until a restart is asked for

    def run(self, signals: int) -> None:
        """Returns when the number of a signal to stop or to restart has arrived on the descriptor."""
        self._check_bypass()
        if self._hands_over:
            self._take_over(time.monotonic())
        while True:
            now = time.monotonic()
            self._do_due_work(now)
            if self._is_ready_to_restart(now):
                self._handover.write_exit_notes(self._connections, now)
                return
            readable = self._wait(signals, now)
            now = time.monotonic()
            self._check_bypass()
            if signals in readable and self._handle_signals(posix.read(signals, 256), now):
                break
            self._read(readable, now)
            self._send(now)  # ahead of all other work, since the runtime waits
        # Left without an answer, the runtime would start the container on every CPU.
        self._agent_queue.expire(NEVER, "the relay is stopping")
        for connection in self._connections:
            connection.send(now)
            self._handover.release(connection)
        self._set_connected(False)
        if not self._supervisor:
            self._have_agent_look()

    def _have_agent_look(self) -> None:
        """One that runs does so by itself, and under the bypass none is started."""
        if not (self._agent or self._agent_queue.bypassed):
            self._outage.start_agent()

    def _is_ready_to_restart(self, now: float) -> bool:
        if self._restart_by == NEVER:
            return False
        return now >= self._restart_by or all(connection.can_hand_over for connection in self._connections)

    def _handle_signals(self, numbers: bytes, now: float) -> bool:
        """Acts on the signals with these numbers. Returns whether to stop without a handover."""
        if self._supervisor:
            self._supervisor.reap(now)
        if _RESTART_SIGNAL in numbers:
            if not self._hands_over:
                return True
            self._restart_by = min(self._restart_by, now + _RESTART_GRACE)
        return any(number in _STOP_SIGNALS for number in numbers)

    def _take_over(self, now: float) -> None:
        stored = self._systemd.stored()
        locks = stored.pop(_LOCK_NAME, [])
        for connection, unanswered, since in self._handover.take_over(stored, now):
            self._connections.append(connection)
            self._router.on_data(connection.session, unanswered, since, replayed=True)
            connection.send(now)
            # The runtime's clock has been running for whatever came while no relay was there.
            self._read_runtime(connection, since)
        if locks:
            self._systemd.drop(_LOCK_NAME)
        self._set_connected(bool(self._connections))
        for lock in locks:
            relay_control.mark_disconnected(lock)

    def _check_bypass(self) -> None:
        on = self._bypass.is_on()
        if on != self._agent_queue.bypassed:
            self._router.on_bypass(on)

    def _do_due_work(self, now: float) -> None:
        """Does what is due, and sends what can be sent."""
        agent_queue = self._agent_queue
        agent_queue.expire(now)
        if not self._agent and agent_queue.connect_at() <= now:
            self._connect_to_agent(now)
        if self._connect_to_runtime_at() <= now:
            self._connect_to_runtime(now)
        self._send(now)
        connected = False
        for connection in self._connections[:]:
            session = connection.session
            if session.finished:
                self._close(connection, now)
            elif session.synchronized:
                connected = True
                idle = session.has_answered_all and not session.output
                if self._hands_over and not connection.replay_log and idle:
                    self._handover.store(connection, now)
        self._set_connected(connected)
        if self._outage.follow(connected, "" if connected else self._router.failure, now):
            self._have_agent_look()
        if (
            connected
            and not self._ready
            and not any(connection.session.output for connection in self._connections)
        ):
            self._ready = True
            self._systemd.ready()
        if self._supervisor:
            self._supervisor.supervise(agent_queue.silent_since(), now)

    def _send(self, now: float) -> None:
        for connection in self._connections:
            connection.send(now)
        if self._agent and self._agent_queue.output:
            sockets.send(self._agent, self._agent_queue.output)
            self._agent_queue.refill_output()

    def _connect_to_runtime_at(self) -> float:
        return self._router.connect_at() if self._restart_by == NEVER else NEVER

    def _set_connected(self, connected: bool) -> None:
        """While it is connected, the OCI door leaves Kubernetes' containers to it."""
        if connected and self._connected_lock is None:
            self._connected_lock = relay_control.mark_connected(self._run_dir)
            if self._hands_over and self._connected_lock is not None:
                self._systemd.store(_LOCK_NAME, self._connected_lock)
        elif not connected and self._connected_lock is not None:
            relay_control.mark_disconnected(self._connected_lock)
            self._connected_lock = None
            if self._hands_over:
                self._systemd.drop(_LOCK_NAME)

    def _wait(self, signals: int, now: float) -> list[int]:
        """Sleeps until a descriptor is ready or something is due. Returns the descriptors to read."""
        poller, agent_queue, supervisor = select.poll(), self._agent_queue, self._supervisor
        poller.register(signals, _IN)
        if self._wake_socket:
            poller.register(self._wake_socket.fileno(), _IN)
        for connection in self._connections:
            poller.register(connection.descriptor, _IN_OR_OUT if connection.session.output else _IN)
        if self._agent:
            poller.register(self._agent.fileno(), _IN_OR_OUT if agent_queue.output else _IN)
        due = min(
            agent_queue.deadline(), agent_queue.connect_at(), self._connect_to_runtime_at(), self._restart_by
        )
        due = min(due, self._outage.report_at)
        if supervisor and supervisor.watch_at() <= now:
            for descriptor in supervisor.descriptors():
                poller.register(descriptor, _IN)
        elif supervisor:
            due = min(due, supervisor.watch_at(), supervisor.check_at(agent_queue.silent_since()))
        timeout = None if due == NEVER else 1000 * min(max(due - time.monotonic(), 0), _LONGEST_POLL)
        return [descriptor for descriptor, events in poller.poll(timeout) if events != select.POLLOUT]

    def _read(self, readable: list[int], now: float) -> None:
        if (
            self._supervisor
            and not self._supervisor.is_running
            and set(readable).intersection(self._supervisor.descriptors())
        ):
            self._supervisor.start(now)
        if self._wake_socket and self._wake_socket.fileno() in readable:
            self._read_wake_socket(self._wake_socket)
        if self._agent and self._agent.fileno() in readable:
            self._read_agent(self._agent, now)
        for connection in self._connections[:]:
            if connection.descriptor in readable:
                self._read_runtime(connection, now)

    def _read_wake_socket(self, wake_socket: _socket.socket) -> None:
        # CHECK_BYPASS needs nothing more: the loop checks bypass whenever it wakes.
        if wake_socket.recv(1) == relay_control.SYNCHRONIZE:
            self._agent_queue.needs_sync = True

    def _read_runtime(self, connection: RuntimeConnection, now: float) -> None:
        if connection.session.finished:
            return
        if data := connection.receive(now):
            self._router.on_data(connection.session, data, now)
        elif data is not None:
            self._close(connection, now)

    def _read_agent(self, socket: _socket.socket, now: float) -> None:
        replies = self._agent_queue.replies
        if data := sockets.receive(socket):
            self._agent_queue.on_data(data, now)
        elif data is not None:
            self._agent_queue.on_close(now)
        if self._supervisor and self._agent_queue.replies > replies:
            self._supervisor.on_healthy()
        if not self._agent_queue.connected:
            socket.close()
            self._agent = None
            # One that has died may have left writes to the host undone, which the next one makes up for.
            if data == b"" and self._agent_queue.connect_at() == NEVER:
                self._have_agent_look()

    def _connect_to_agent(self, now: float) -> None:
        try:
            self._agent = sockets.connect(self._agent_socket)
        except OSError as error:
            remedy = "restart `bayplan serve`" if self._supervisor else "start bayplan.socket"
            reason = f"cannot reach the agent at {self._agent_socket} ({error}); {remedy}"
            self._agent_queue.on_unreachable(reason, now)
        else:
            self._agent_queue.on_connect(now)

    def _connect_to_runtime(self, now: float) -> None:
        try:
            socket = sockets.connect(self._nri_socket)
        except OSError as error:
            reason = f"waiting for the runtime at {self._nri_socket} ({error}); if it runs, enable NRI in it"
            self._router.on_unreachable(reason, now)
        else:
            self._connections.append(RuntimeConnection(socket, self._router.on_connect(now)))

    def _close(self, connection: RuntimeConnection, now: float) -> None:
        self._connections.remove(connection)
        self._handover.release(connection)
        self._router.on_close(connection.session, now)


def _catch_signals(*caught: int) -> int:
    """A descriptor that yields one byte, the number, for each signal."""
    readable, writable = posix.pipe2(posix.O_NONBLOCK | posix.O_CLOEXEC)
    _signal.set_wakeup_fd(writable)
    for number in caught:
        _signal.signal(number, lambda *_: None)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, caught)
    return readable


def _bind_wake_socket(run_dir: str) -> _socket.socket | None:
    path = f"{run_dir}/{relay_control.SOCKET}"
    try:
        return sockets.bind(path, _socket.SOCK_DGRAM)
    except OSError as error:
        log(f"cannot create {path} ({error}); `bayplan bypass` will wait for the next event")
        return None
