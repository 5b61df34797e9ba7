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

from agent.engine.events import Engine
from agent.hooks import channel
from agent.hooks.doors import Doors

# Events come in bursts, and a turn of the event loop costs more than most of them. So a client keeps the
# floor while its next request follows within the first time, but for no longer than the second.
_BREATH_MS, _TURN_SECONDS = 1, 0.02

log = logging.getLogger(__name__)


class Reception:
    def __init__(self, engine: Engine, listener: socket.socket | None) -> None:
        self.engine, self.listener = engine, listener
        self.doors = Doors(engine)
        self.conversations: list[Conversation] = []
        self.on_request: Callable[[], None] = lambda: None  # after each reply
        self.superseded = False
        # An earlier agent may have died between a commit and the host change that goes with it.
        if engine.ledger.facts.synchronized and not self.doors.bypassed:
            engine.books.check_host()

    def accept(self) -> "Conversation | None":
        """None if nobody is calling. Raises OSError."""
        assert self.listener
        try:
            connection, _ = self.listener.accept()
        except (BlockingIOError, ConnectionError):
            return None
        self.conversations.append(Conversation(self, connection))
        return self.conversations[-1]

    def attend(self) -> None:
        """Answers whoever is waiting at this moment."""
        with contextlib.suppress(OSError):  # the service tries again, and says why it cannot
            while self.listener and self.accept():
                pass
        for conversation in self.conversations[:]:
            conversation.carry_on()

    def is_superseded(self) -> bool:
        """Each mode has its own books, so after a change a new agent takes over."""
        mode = self.engine.around.source.current().agent.mode
        if mode != self.engine.books.mode and not self.superseded:
            log.info("starting anew for agent.mode = %s", mode)
            self.superseded = True
        return self.superseded

    def handle(self, kind: int, body: bytes) -> tuple[int, bytes]:
        source = self.engine.around.source
        source.held = True  # `is_superseded` has just looked at the files
        try:
            return self.doors.handle(kind, body)
        except Exception:
            log.exception("a request of kind %d has met a bug; please report this", kind & channel.KIND)
            if kind & (channel.LET_THROUGH | channel.TURNED_AWAY):
                return channel.OK, b""
            # A refusal would hit essential pods too. Without a reply, the door's fallback decides.
            raise channel.ProtocolError("the request has no reply") from None
        finally:
            source.held = False

    def close(self) -> None:
        for conversation in self.conversations[:]:
            conversation.say_goodbye()


class Conversation:
    """One connection. Call `carry_on` when it is readable or, while anything is `unsent`, writable."""

    def __init__(self, reception: Reception, connection: socket.socket) -> None:
        self._reception, self.connection = reception, connection
        self._reader, self._poller = channel.Reader(), select.poll()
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
            self._reception.on_request()
        except channel.ProtocolError as error:
            self.hang_up(str(error))

    def _take_turn(self) -> None:
        reception, ends, patience = self._reception, time.monotonic() + _TURN_SECONDS, 0
        while self.is_open:
            if self.unsent:
                self.unsent = self.unsent[self.connection.send(self.unsent) :]
                if not self.unsent:
                    reception.on_request()
            elif self._requests and reception.is_superseded():
                self.say_goodbye()
            elif self._requests:
                self.unsent = memoryview(channel.frame(*reception.handle(*self._requests.popleft())))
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
                self.connection.send(channel.frame(channel.BYE))
        self.close()

    def hang_up(self, why: str) -> None:
        log.error("closing a connection: %s", why)
        self.close()

    def close(self) -> None:
        self.is_open = False
        self._reception.conversations.remove(self)
        self.connection.close()
