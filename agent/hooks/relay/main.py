"""The resident process: one poll loop around the switchboard and the outbox.

It must stay under 10 MiB, so it and its modules import only what is written in C. A test holds the list.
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
from agent.hooks.relay.connections import RuntimeConnection, RuntimeConnections
from agent.hooks.relay.fallback_reply import Fallback
from agent.hooks.relay.handover import Handover
from agent.hooks.relay.systemd import Systemd
from agent.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent.hooks.relay.supervisor import Supervisor

_LONGEST_POLL = 3600.0  # poll's timeout is a C int of milliseconds
_STOP_SIGNALS = (_signal.SIGTERM, _signal.SIGINT)
_RESTART_SIGNAL = _signal.SIGHUP  # the unit's RestartKillSignal
# How long a restart waits for what is under way. With the runtime's usual timeout, that is over by then.
_FINISHING = 3.0
_PRESENCE = "presence"  # the lock's name in systemd's store
_IN, _IN_OR_OUT = select.POLLIN, select.POLLIN | select.POLLOUT


def main(arguments: list[str]) -> int:
    """The arguments are the NRI socket, the run and state directories and, to serve, the agent's command."""
    nri_socket, run_dir, state_dir, *command = arguments
    signals = _catch_signals(*_STOP_SIGNALS, _signal.SIGCHLD if command else _RESTART_SIGNAL)
    child = None
    if command:
        from agent.hooks.relay.supervisor import Supervisor

        try:
            child = Supervisor(run_dir, command, log)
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
    def __init__(self, nri_socket: str, run_dir: str, state_dir: str, child: "Supervisor | None") -> None:
        self._nri_socket, self._agent_socket = nri_socket, f"{run_dir}/{protocol.SOCKET}"
        self._run_dir, self._child = run_dir, child
        self._agent_queue = AgentQueue(Fallback([run_dir, state_dir], log).answer, log)
        self._board = RuntimeConnections(self._agent_queue, log)
        self._manager = Systemd(log)
        self._handover = Handover(self._manager, nri_socket, self._board, self._agent_queue, log)
        self._hands_over = self._manager.present and not child
        self._switch, self._bell = bypass.Switch(run_dir, state_dir), _hang_bell(run_dir)
        self._links: list[RuntimeConnection] = []
        self._agent: _socket.socket | None = None
        self._presence: int | None = None
        self._ready = False
        self._leave_by = NEVER

    def run(self, signals: int) -> None:
        """Returns when the number of a signal to stop or to restart has arrived on the descriptor."""
        self._look_at_switch()
        if self._hands_over:
            self._take_over(time.monotonic())
        while True:
            now = time.monotonic()
            self._act(now)
            if self._leave_by != NEVER and (now >= self._leave_by or all(k.can_wait for k in self._links)):
                self._handover.leave(self._links, now)
                return
            readable = self._wait(signals, now)
            now = time.monotonic()
            self._look_at_switch()
            if signals in readable and self._is_to_stop(posix.read(signals, 256), now):
                break
            self._read(readable, now)
        # Left without an answer, the runtime would start the container on every CPU.
        self._agent_queue.expire(NEVER, "the relay is stopping")
        for link in self._links:
            link.send(now)
            self._handover.release(link)
        self._show_presence(False)

    def _is_to_stop(self, numbers: bytes, now: float) -> bool:
        if self._child:
            self._child.reap(now)
        if _RESTART_SIGNAL in numbers:
            if not self._hands_over:
                return True
            self._leave_by = min(self._leave_by, now + _FINISHING)
        return any(number in _STOP_SIGNALS for number in numbers)

    def _take_over(self, now: float) -> None:
        stored = self._manager.stored()
        locks = stored.pop(_PRESENCE, [])
        for link, unanswered, since in self._handover.take_over(stored, now):
            self._links.append(link)
            self._board.on_data(link.session, unanswered, since, again=True)
            link.send(now)
            # The runtime's clock has been running for whatever came while no relay was there.
            self._read_runtime(link, since)
        if locks:
            self._manager.drop(_PRESENCE)
        self._show_presence(bool(self._links))
        for lock in locks:
            relay_control.mark_disconnected(lock)

    def _look_at_switch(self) -> None:
        if self._switch.is_on() != self._agent_queue.bypassed:
            self._board.on_bypass(not self._agent_queue.bypassed)

    def _act(self, now: float) -> None:
        """Does what is due, and sends what can be sent."""
        agent_queue = self._agent_queue
        agent_queue.expire(now)
        if not self._agent and agent_queue.connect_at() <= now:
            self._connect_to_agent(now)
        if self._dial_at() <= now:
            self._connect_to_runtime(now)
        connected = False
        for link in self._links[:]:
            link.send(now)
            session = link.session
            if session.finished:
                self._close(link, now)
            elif session.synchronized:
                connected = True
                if self._hands_over and not link.journal and session.has_answered_all and not session.output:
                    self._handover.keep(link, now)
        if self._agent and agent_queue.output:
            sockets.send(self._agent, agent_queue.output)
            agent_queue.top_up()
        self._show_presence(connected)
        if connected and not self._ready and not any(link.session.output for link in self._links):
            self._ready = True
            self._manager.ready()
        if self._child:
            self._child.supervise(agent_queue.silent_since(), now)

    def _dial_at(self) -> float:
        return self._board.dial_at() if self._leave_by == NEVER else NEVER

    def _show_presence(self, connected: bool) -> None:
        """While it is connected, the OCI door leaves Kubernetes' containers to it."""
        if connected and self._presence is None:
            self._presence = relay_control.mark_connected(self._run_dir)
            if self._hands_over and self._presence is not None:
                self._manager.store(_PRESENCE, self._presence)
        elif not connected and self._presence is not None:
            relay_control.mark_disconnected(self._presence)
            self._presence = None
            if self._hands_over:
                self._manager.drop(_PRESENCE)

    def _wait(self, signals: int, now: float) -> list[int]:
        poller, agent_queue, child = select.poll(), self._agent_queue, self._child
        poller.register(signals, _IN)
        if self._bell:
            poller.register(self._bell.fileno(), _IN)
        for link in self._links:
            poller.register(link.descriptor, _IN_OR_OUT if link.session.output else _IN)
        if self._agent:
            poller.register(self._agent.fileno(), _IN_OR_OUT if agent_queue.output else _IN)
        due = min(agent_queue.deadline(), agent_queue.connect_at(), self._dial_at(), self._leave_by)
        if child and child.watch_at() <= now:
            for descriptor in child.descriptors():
                poller.register(descriptor, _IN)
        elif child:
            due = min(due, child.watch_at(), child.check_at(agent_queue.silent_since()))
        timeout = None if due == NEVER else 1000 * min(max(due - time.monotonic(), 0), _LONGEST_POLL)
        return [descriptor for descriptor, events in poller.poll(timeout) if events != select.POLLOUT]

    def _read(self, readable: list[int], now: float) -> None:
        if self._child and not self._child.runs and set(readable).intersection(self._child.descriptors()):
            self._child.start(now)
        if self._bell and self._bell.fileno() in readable and self._bell.recv(1) == relay_control.SYNCHRONIZE:
            self._agent_queue.needs_sync = True
        if self._agent and self._agent.fileno() in readable:
            self._read_agent(self._agent, now)
        for link in self._links[:]:
            if link.descriptor in readable:
                self._read_runtime(link, now)

    def _read_runtime(self, link: RuntimeConnection, now: float) -> None:
        if link.session.finished:
            return
        if data := link.receive(now):
            self._board.on_data(link.session, data, now)
        elif data is not None:
            self._close(link, now)

    def _read_agent(self, connection: _socket.socket, now: float) -> None:
        replies = self._agent_queue.replies
        if data := sockets.receive(connection):
            self._agent_queue.on_data(data, now)
        elif data is not None:
            self._agent_queue.on_close(now)
        if self._child and self._agent_queue.replies > replies:
            self._child.on_healthy()
        if not self._agent_queue.connected:
            connection.close()
            self._agent = None

    def _connect_to_agent(self, now: float) -> None:
        try:
            self._agent = sockets.connect(self._agent_socket)
        except OSError as error:
            remedy = "restart `bayplan serve`" if self._child else "start bayplan.socket"
            reason = f"cannot reach the agent at {self._agent_socket} ({error}); {remedy}"
            self._agent_queue.on_unreachable(reason, now)
        else:
            self._agent_queue.on_connect(now)

    def _connect_to_runtime(self, now: float) -> None:
        try:
            connection = sockets.connect(self._nri_socket)
        except OSError as error:
            reason = f"waiting for the runtime at {self._nri_socket} ({error}); if it runs, enable NRI in it"
            self._board.on_unreachable(reason, now)
        else:
            self._links.append(RuntimeConnection(connection, self._board.on_connect(now)))

    def _close(self, link: RuntimeConnection, now: float) -> None:
        self._links.remove(link)
        self._handover.release(link)
        self._board.on_close(link.session, now)


def _catch_signals(*caught: int) -> int:
    """A descriptor that yields one byte, the number, for each signal."""
    readable, writable = posix.pipe2(posix.O_NONBLOCK | posix.O_CLOEXEC)
    _signal.set_wakeup_fd(writable)
    for number in caught:
        _signal.signal(number, lambda *_: None)
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, caught)
    return readable


def _hang_bell(run_dir: str) -> _socket.socket | None:
    path = f"{run_dir}/{relay_control.SOCKET}"
    try:
        return sockets.bind(path, _socket.SOCK_DGRAM)
    except OSError as error:
        log(f"cannot create {path} ({error}); `bayplan bypass` will wait for the next event")
        return None
