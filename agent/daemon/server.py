"""Answers the doors' requests. It needs no event loop, so a new agent can answer before it has loaded one.

A request is handled in one go, without a pause. So events never interleave, and the agent can leave between
any two of them.
"""

import contextlib
import logging
import select
import socket
import time
from collections import deque
from collections.abc import Callable

from agent.doors.dispatch import Dispatcher
from agent.engine.core import Engine
from agent.hooks import protocol

# Events come in bursts, and a turn of the event loop costs more than most of them. So a client keeps the
# floor while its next request follows within the first time, but for no longer than the second.
_BREATH_MS, _TURN_SECONDS = 1, 0.02

log = logging.getLogger(__name__)


class EventServer:
    def __init__(self, engine: Engine, listener: socket.socket | None) -> None:
        self.engine, self.listener = engine, listener
        self.doors = Dispatcher(engine)
        self.conversations: list[Connection] = []
        self.on_request: Callable[[], None] = lambda: None  # after each reply
        self.superseded = False
        # An earlier agent may have died between a commit and the host change that goes with it.
        if engine.view.ledger.node_state.synchronized and not self.doors.bypassed:
            engine.maintenance.check_host()

    def accept(self) -> "Connection | None":
        """None if nobody is calling. Raises OSError."""
        assert self.listener
        try:
            connection, _ = self.listener.accept()
        except (BlockingIOError, ConnectionError):
            return None
        self.conversations.append(Connection(self, connection))
        return self.conversations[-1]

    def attend(self) -> None:
        """Answers whoever is waiting at this moment."""
        with contextlib.suppress(OSError):  # the service tries again, and says why it cannot
            while self.listener and self.accept():
                pass
        for conversation in self.conversations[:]:
            conversation.carry_on()

    def is_superseded(self) -> bool:
        """Each mode has its own store, so after a change a new agent takes over."""
        mode = self.engine.maintenance.configured_mode()
        if mode != self.engine.view.mode and not self.superseded:
            log.info("starting anew for agent.mode = %s", mode)
            self.superseded = True
        return self.superseded

    def handle(self, kind: int, body: bytes) -> tuple[int, bytes]:
        try:
            with self.engine.maintenance.same_configuration():  # `is_superseded` has just looked at it
                return self.doors.handle(kind, body)
        except Exception:
            log.exception("a request of kind %d has met a bug; please report this", kind & protocol.KIND)
            if kind & (protocol.LET_THROUGH | protocol.ALREADY_REFUSED):
                return protocol.OK, b""
            # A refusal would hit essential pods too. Without a reply, the door's fallback decides.
            raise protocol.ProtocolError("the request has no reply") from None

    def close(self) -> None:
        for conversation in self.conversations[:]:
            conversation.say_goodbye()


class Connection:
    """One connection. Call `carry_on` when it is readable or, while anything is `unsent`, writable."""

    def __init__(self, server: EventServer, connection: socket.socket) -> None:
        self._server, self.connection = server, connection
        self._reader, self._poller = protocol.Reader(), select.poll()
        self._requests: deque[tuple[int, bytes]] = deque()
        self.unsent = memoryview(b"")
        self.is_open = True
        connection.setblocking(False)
        self._poller.register(connection, select.POLLIN)

    def carry_on(self) -> None:
        try:
            self._take_turn()
        except BlockingIOError:
            return
        except ConnectionError:  # a client need not wait for its reply
            self.close()
            self._server.on_request()
        except protocol.ProtocolError as error:
            self.hang_up(str(error))

    def _take_turn(self) -> None:
        server, ends, patience = self._server, time.monotonic() + _TURN_SECONDS, 0
        while self.is_open:
            if self.unsent:
                self.unsent = self.unsent[self.connection.send(self.unsent) :]
                if not self.unsent:
                    server.on_request()
            elif self._requests and server.is_superseded():
                self.say_goodbye()
            elif self._requests:
                self.unsent = memoryview(protocol.frame(*server.handle(*self._requests.popleft())))
            elif time.monotonic() > ends or not self._poller.poll(patience):
                return
            elif data := self.connection.recv(1 << 16):
                self._requests += self._reader.feed(data)
                patience = _BREATH_MS
            else:
                self.close()

    def say_goodbye(self) -> None:
        if not self.unsent:  # in the middle of a reply it would be taken for a part of that
            with contextlib.suppress(OSError):
                self.connection.send(protocol.frame(protocol.BYE))
        self.close()

    def hang_up(self, why: str) -> None:
        log.error("closing a connection: %s", why)
        self.close()

    def close(self) -> None:
        self.is_open = False
        self._server.conversations.remove(self)
        self.connection.close()
