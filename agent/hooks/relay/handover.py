"""Passes the connections to the runtime from one relay to the next, through systemd's descriptor store.

Each is stored with its journal as soon as it is synchronized, so a relay that is killed has handed over too.
One that leaves in order adds a farewell, with what the agent is still owed.
"""

import _socket
import posix

from agent.hooks import protocol
from agent.hooks.relay import replay_log, sockets
from agent.hooks.relay.agent_queue import AgentQueue
from agent.hooks.relay.connections import RuntimeConnection, RuntimeConnections
from agent.hooks.relay.protobuf import Message, field
from agent.hooks.relay.replay_log import ReplayLog
from agent.hooks.relay.systemd import Systemd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# It is part of the name in the store. New fields in the notes need no new version; any other change does.
VERSION = 1
_PREFIX = f"nri{VERSION}-"
# The notes' fields: two from the start, then the farewell, whose time comes last to show that it is whole.
_SOCKET, _CONFIGURATION, _BACKLOG, _NEEDS_SYNC, _OFFERED, _LEFT_AT = range(1, 7)
# A killed relay leaves no word of when it died. A request is taken to have waited this long at most.
_LONGEST_ABSENCE = 1.0
_FILE_TYPE, _IS_SOCKET = 0o170000, 0o140000


class Handover:
    def __init__(
        self,
        manager: Systemd,
        nri_socket: str,
        board: RuntimeConnections,
        agent_queue: AgentQueue,
        log: "Callable[[str], None]",
    ) -> None:
        self._manager, self._nri_socket, self._log = manager, nri_socket, log
        self._board, self._agent_queue = board, agent_queue

    def keep(self, link: RuntimeConnection, now: float) -> None:
        """For a connection that is synchronized and at rest."""
        link.name = f"{_PREFIX}{int(now * 1e6):020}"
        link.journal = ReplayLog(posix.memfd_create("journal"))
        link.journal.add_notes(self._preamble(link))
        link.journal.after_send(True, now)
        self._manager.store(link.name, link.descriptor, link.journal.descriptor)

    def release(self, link: RuntimeConnection) -> None:
        sockets.hang_up(link.socket)
        if link.journal:
            posix.close(link.journal.descriptor)
            self._manager.drop(link.name)

    def leave(self, links: list[RuntimeConnection], now: float) -> None:
        farewell = field(_BACKLOG, self._agent_queue.backlog())
        farewell += field(_NEEDS_SYNC, self._agent_queue.needs_sync or self._agent_queue.bypassed)
        for link in links:
            if link.journal:
                offered = field(_OFFERED, self._board.offered_to(link.session))
                link.journal.add_notes(farewell + offered + field(_LEFT_AT, int(now * 1e6)))

    def take_over(
        self, stored: dict[str, list[int]], now: float
    ) -> list[tuple[RuntimeConnection, bytes, float]]:
        """Each connection, oldest first, with its unanswered input and since when that may have waited."""
        taken, farewell = [], None
        for name, descriptors in sorted(stored.items()):
            ends = [each for each in descriptors if posix.fstat(each).st_mode & _FILE_TYPE == _IS_SOCKET]
            files = [each for each in descriptors if each not in ends]
            try:
                link, notes, unanswered, since = self._resume(name, ends, files, now)
            except protocol.ProtocolError as error:
                self._log(f"giving up the last relay's connection: {error}")
                for end in ends:
                    sockets.hang_up(_socket.socket(fileno=end))
                for file in files:
                    posix.close(file)
                self._manager.drop(name)
            else:
                taken.append((link, unanswered, since))
                farewell = notes if notes.number(_LEFT_AT) else farewell
        if taken:
            backlog = farewell.blob(_BACKLOG) if farewell else b""
            self._agent_queue.inherit(taken[-1][0].session.configuration, backlog)
            # What a killed relay had not passed on, or one that was given up had not answered, is lost.
            whole = farewell and len(taken) == len(stored)
            self._agent_queue.needs_sync = not whole or bool(farewell and farewell.number(_NEEDS_SYNC))
            how = "" if farewell else ", which was killed"
            self._log(f"took over the connection to {taken[-1][0].session.runtime} from the last relay{how}")
        return taken

    def _resume(
        self, name: str, ends: list[int], files: list[int], now: float
    ) -> tuple[RuntimeConnection, Message, bytes, float]:
        if not name.startswith(_PREFIX) or len(files) != 1:
            raise protocol.ProtocolError(f"this version cannot read {name!r}")
        if len(ends) != 1:  # systemd drops a socket whose peer has gone
            raise protocol.ProtocolError("the runtime has closed it")
        record = ReplayLog(files[0])
        (state, payload, since), notes = record.load(), Message(record.notes())
        if state == replay_log.UNKNOWN:
            raise protocol.ProtocolError("it was left in the middle of a message")
        if notes.text(_SOCKET) != self._nri_socket:
            raise protocol.ProtocolError("paths.nri_socket has changed")
        session = self._board.resume(notes.blob(_CONFIGURATION), notes.blob(_OFFERED))
        link = RuntimeConnection(_socket.socket(fileno=ends[0]), session)
        link.socket.setblocking(False)
        link.name, link.journal = name, record
        record.cut_notes(len(self._preamble(link)))
        if state == replay_log.ANSWERING:
            # The runtime ignores a reply that it has had already.
            session.output += payload
            payload = b""
            link.send(now)
        if not payload:
            since = notes.number(_LEFT_AT) / 1e6 or max(since, now - _LONGEST_ABSENCE)
        return link, notes, payload, since

    def _preamble(self, link: RuntimeConnection) -> bytes:
        return field(_SOCKET, self._nri_socket) + field(_CONFIGURATION, link.session.configuration)
