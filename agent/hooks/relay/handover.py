"""Passes the connections to the runtime from one relay to the next, through systemd's descriptor store.

Each is stored with its replay log as soon as it is synchronized, so the handover also works after a kill.
A relay that exits normally adds exit notes, with the events that the agent has yet to get.
"""

import _socket
import posix

from agent import system_calls
from agent.hooks import protocol
from agent.hooks.relay import replay_log, sockets
from agent.hooks.relay.agent_queue import AgentQueue
from agent.hooks.relay.connections import RuntimeConnection, SessionRouter
from agent.hooks.relay.protobuf import Message, field
from agent.hooks.relay.replay_log import ReplayLog
from agent.hooks.relay.systemd import Systemd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# It is part of the name in the store. New fields in the notes need no new version; any other change does.
VERSION = 1
_PREFIX = f"nri{VERSION}-"
# The notes' fields: two from the start, then the exit notes, whose time comes last to mark them complete.
_SOCKET, _CONFIGURATION, _BACKLOG, _NEEDS_SYNC, _OFFERED, _EXITED_AT = range(1, 7)
# A killed relay does not record when it died. A request is taken to have waited this long at most.
_LONGEST_ABSENCE = 1.0
_FILE_TYPE, _IS_SOCKET = 0o170000, 0o140000


def _file_in_memory() -> int:
    """Where Python lacks memfd_create, calling it would keep _ctypes in the relay's memory."""
    if not hasattr(posix, "memfd_create"):
        try:
            return posix.open("/dev/shm", posix.O_TMPFILE | posix.O_RDWR, 0o600)
        except OSError:
            pass
    return system_calls.memfd_create("replay-log", system_calls.CLOSE_ON_EXEC)


class Handover:
    def __init__(
        self,
        systemd: Systemd,
        nri_socket: str,
        router: SessionRouter,
        agent_queue: AgentQueue,
        log: "Callable[[str], None]",
    ) -> None:
        self._systemd, self._nri_socket, self._log = systemd, nri_socket, log
        self._router, self._agent_queue = router, agent_queue

    def store(self, connection: RuntimeConnection, now: float) -> None:
        """For a connection that is synchronized and idle."""
        connection.name = f"{_PREFIX}{int(now * 1e6):020}"
        connection.replay_log = ReplayLog(_file_in_memory())
        connection.replay_log.add_notes(self._first_notes(connection))
        connection.replay_log.after_send(True, now)
        self._systemd.store(connection.name, connection.descriptor, connection.replay_log.descriptor)

    def release(self, connection: RuntimeConnection) -> None:
        sockets.hang_up(connection.socket)
        if connection.replay_log:
            posix.close(connection.replay_log.descriptor)
            self._systemd.drop(connection.name)

    def write_exit_notes(self, connections: list[RuntimeConnection], now: float) -> None:
        exit_notes = field(_BACKLOG, self._agent_queue.backlog())
        exit_notes += field(_NEEDS_SYNC, self._agent_queue.needs_sync or self._agent_queue.bypassed)
        for connection in connections:
            if connection.replay_log:
                offered = field(_OFFERED, self._router.offered_to(connection.session))
                connection.replay_log.add_notes(exit_notes + offered + field(_EXITED_AT, int(now * 1e6)))

    def take_over(
        self, stored: dict[str, list[int]], now: float
    ) -> list[tuple[RuntimeConnection, bytes, float]]:
        """Each connection, oldest first, with its unanswered input and since when that may have waited."""
        taken, exit_notes = [], None
        for name, descriptors in sorted(stored.items()):
            socket_descriptors = [
                each for each in descriptors if posix.fstat(each).st_mode & _FILE_TYPE == _IS_SOCKET
            ]
            files = [each for each in descriptors if each not in socket_descriptors]
            try:
                connection, notes, unanswered, since = self._resume(name, socket_descriptors, files, now)
            except protocol.ProtocolError as error:
                self._log(f"giving up the last relay's connection: {error}")
                for descriptor in socket_descriptors:
                    sockets.hang_up(_socket.socket(fileno=descriptor))
                for file in files:
                    posix.close(file)
                self._systemd.drop(name)
            else:
                taken.append((connection, unanswered, since))
                if notes.number(_EXITED_AT):
                    exit_notes = notes
        if taken:
            newest = taken[-1][0].session
            backlog = exit_notes.blob(_BACKLOG) if exit_notes else b""
            self._agent_queue.inherit(newest.configuration, backlog)
            # What a killed relay had not passed on, or one that was given up had not answered, is lost.
            if exit_notes and len(taken) == len(stored):
                self._agent_queue.needs_sync = bool(exit_notes.number(_NEEDS_SYNC))
            else:
                self._agent_queue.needs_sync = True
            how = "" if exit_notes else ", which was killed"
            self._log(f"took over the connection to {newest.runtime} from the last relay{how}")
        return taken

    def _resume(
        self, name: str, socket_descriptors: list[int], files: list[int], now: float
    ) -> tuple[RuntimeConnection, Message, bytes, float]:
        if not name.startswith(_PREFIX) or len(files) != 1:
            raise protocol.ProtocolError(f"this version cannot read {name!r}")
        if len(socket_descriptors) != 1:  # systemd drops a socket whose peer has gone
            raise protocol.ProtocolError("the runtime has closed it")
        log_file = ReplayLog(files[0])
        state, payload, since = log_file.load()
        notes = Message(log_file.notes())
        if state == replay_log.UNKNOWN:
            raise protocol.ProtocolError("it was left in the middle of a message")
        if notes.text(_SOCKET) != self._nri_socket:
            raise protocol.ProtocolError("paths.nri_socket has changed")
        session = self._router.resume(notes.blob(_CONFIGURATION), notes.blob(_OFFERED))
        connection = RuntimeConnection(_socket.socket(fileno=socket_descriptors[0]), session)
        connection.socket.setblocking(False)
        connection.name, connection.replay_log = name, log_file
        log_file.cut_notes(len(self._first_notes(connection)))
        if state == replay_log.ANSWERING:
            # The runtime ignores a reply that it has had already.
            session.output += payload
            payload = b""
            connection.send(now)
        if not payload:
            since = notes.number(_EXITED_AT) / 1e6 or max(since, now - _LONGEST_ABSENCE)
        return connection, notes, payload, since

    def _first_notes(self, connection: RuntimeConnection) -> bytes:
        return field(_SOCKET, self._nri_socket) + field(_CONFIGURATION, connection.session.configuration)
