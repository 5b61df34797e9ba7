"""Answers the doors' requests. It needs no event loop, so a new agent can answer before it has loaded one.

A request is handled in one go, without a pause. So events never interleave, and the agent can exit between
any two of them.
"""

import contextlib
import logging
import math
import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from agent.doors.dispatch import Dispatcher
from agent.engine.core import Engine
from agent.hooks import protocol

if TYPE_CHECKING:
    from agent.daemon.chores import Chores

# Events come in bursts, and a turn of the event loop costs more than most of them. So after a request, the
# server waits this long for the same client's next one. That also leaves the CPU to the client.
_NEXT_REQUEST_MS = 1
# It serves one client in this way for no longer than this.
_TURN_SECONDS = 0.02

log = logging.getLogger(__name__)


class EventServer:
    def __init__(self, engine: Engine, listener: socket.socket | None) -> None:
        self.engine, self.listener = engine, listener
        self.doors = Dispatcher(engine)
        self.connections: list[Connection] = []
        self.on_request: Callable[[], None] = lambda: None  # after each reply
        self.superseded = False
        self.kinds: set[int] = set()  # of the requests so far
        # An earlier agent may have died between a commit and the host change that goes with it.
        if engine.view.ledger.node_state.synchronized and not self.doors.bypassed:
            engine.maintenance.check_host()

    @cached_property
    def chores(self) -> "Chores":
        from agent.daemon.chores import Chores  # no container has to wait for that

        return Chores(self.engine, self.doors)

    def accept(self) -> "Connection | None":
        """None if no client is connecting. Raises OSError."""
        assert self.listener
        try:
            sock, _ = self.listener.accept()
        except (BlockingIOError, ConnectionError):
            return None
        self.connections.append(Connection(self, sock))
        return self.connections[-1]

    def serve_waiting(self) -> None:
        """Answers the requests that have arrived by now."""
        with contextlib.suppress(OSError):  # the event loop tries again, and says why it cannot
            while self.listener and self.accept():
                pass
        for connection in self.connections[:]:
            connection.serve()

    def is_superseded(self) -> bool:
        """Each mode has its own store, so after a change a new agent takes over."""
        mode = self.engine.maintenance.configured_mode()
        if mode != self.engine.view.mode and not self.superseded:
            log.info("starting anew for agent.mode = %s", mode)
            self.superseded = True
        return self.superseded

    def handle(self, kind: int, body: bytes, reply_early: Callable[[bytes], None]) -> tuple[int, bytes]:
        self.kinds.add(kind)
        try:
            with self.engine.maintenance.same_configuration():  # `is_superseded` has just looked at it
                if kind == protocol.CHECK:
                    return protocol.OK, self.chores.check().encode()
                return self.doors.handle(kind, body, reply_early)
        except Exception:
            log.exception("a request of kind %d has met a bug; please report this", kind & protocol.KIND)
            if kind & (protocol.LET_THROUGH | protocol.ALREADY_REFUSED):
                return protocol.OK, b""
            # A refusal would hit essential pods too. Without a reply, the door's fallback decides.
            raise protocol.ProtocolError("the request has no reply") from None

    def close(self) -> None:
        for connection in self.connections[:]:
            connection.close_with_bye()


class Connection:
    """One connection. Call `serve` when it is readable or, while anything is `unsent`, writable."""

    def __init__(self, server: EventServer, sock: socket.socket) -> None:
        self._server, self.socket = server, sock
        self._reader, self._poller = protocol.Reader(), select.poll()
        self._requests: deque[tuple[int, bytes]] = deque()
        self.unsent = memoryview(b"")
        self._has_replied = False  # to the request that is being handled
        self.is_open = True
        sock.setblocking(False)
        self._poller.register(sock, select.POLLIN)

    def serve(self) -> None:
        try:
            self._take_turn()
        except BlockingIOError:
            return
        except ConnectionError:  # a client need not wait for its reply
            self.close()
            self._server.on_request()
        except protocol.ProtocolError as error:
            self.close_with_error(str(error))

    def _take_turn(self) -> None:
        ends = math.inf
        while self.is_open:
            if self.unsent:
                self._send()
                if not self.unsent:
                    self._after_reply()
            elif self._requests and self._server.is_superseded():
                self.close_with_bye()
            elif self._requests:
                self._answer(*self._requests.popleft())
                # Not from before the first, which may have had much to import.
                ends = min(ends, time.monotonic() + _TURN_SECONDS)
            elif time.monotonic() > ends:
                return
            elif data := self.socket.recv(1 << 16):
                self._requests += self._reader.feed(data)
            else:
                self.close()

    def _answer(self, kind: int, body: bytes) -> None:
        self._has_replied = False
        try:
            reply = self._server.handle(kind, body, self._reply_early)
            if not self._has_replied:
                self.unsent = memoryview(protocol.frame(*reply))
            elif reply[0] != protocol.OK:
                log.error("a request of kind %d has failed after its reply: %r", kind, reply[1])
        except protocol.ProtocolError:
            if not self._has_replied:  # else the client would blame its next request
                raise
        if not self.unsent:
            self._after_reply()

    def _reply_early(self, body: bytes) -> None:
        self._has_replied, self.unsent = True, memoryview(protocol.frame(protocol.OK, body))
        with contextlib.suppress(OSError):  # the event has to finish, and then the turn tries again
            self._send()
        os.sched_yield()  # the kernel may have woken the client on this CPU

    def _send(self) -> None:
        self.unsent = self.unsent[self.socket.send(self.unsent) :]

    def _after_reply(self) -> None:
        if not self._requests:
            self._poller.poll(_NEXT_REQUEST_MS)
        self._server.on_request()

    def close_with_bye(self) -> None:
        """Tells the client that the agent exits on purpose, so that it repeats its request to the next."""
        if not self.unsent:  # in the middle of a reply it would be taken for a part of that
            with contextlib.suppress(OSError):
                self.socket.send(protocol.frame(protocol.BYE))
        self.close()

    def close_with_error(self, why: str) -> None:
        log.error("closing a connection: %s", why)
        self.close()

    def close(self) -> None:
        self.is_open = False
        self._server.connections.remove(self)
        self.socket.close()
