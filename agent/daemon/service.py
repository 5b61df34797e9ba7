"""Serves the sockets until nothing has happened for a while.

A request is handled in one go, without a pause. So events never interleave, and the agent can leave between
any two of them.
"""

import contextlib
import logging
import socket

import anyio
from anyio.abc import TaskGroup

from agent.daemon.upkeep import Upkeep
from agent.engine.events import Engine
from agent.hooks import channel
from agent.hooks.doors import Doors
from agent.placement.ledger import NRI

_SYNCHRONIZE_SECONDS = 10

log = logging.getLogger(__name__)


class Service:
    def __init__(self, engine: Engine, events: socket.socket | None, control: socket.socket | None) -> None:
        self._engine, self._events, self._control = engine, events, control
        self._doors = Doors(engine)
        self._upkeep = Upkeep(engine, self._doors)
        self._last_busy = 0.0
        self._sending = 0
        self._leaving = False
        self._scope: anyio.CancelScope | None = None

    async def run(self) -> None:
        self._touch()
        async with anyio.create_task_group() as tasks:
            self._scope = tasks.cancel_scope
            tasks.start_soon(self._upkeep.run)
            if self._events:
                tasks.start_soon(self._accept, self._events, tasks)
            if self._control:
                tasks.start_soon(self._serve_control, self._control)
            if not self._leaving:
                await self._until_idle()
            self.leave()

    def leave(self) -> None:
        self._leaving = True
        if self._scope:
            self._scope.cancel()

    def _leaves_for_new_mode(self) -> bool:
        """Each mode has its own books, so a new agent takes over."""
        mode = self._engine.around.source.current().agent.mode
        if changed := mode != self._engine.books.mode:
            log.info("starting anew for agent.mode = %s", mode)
            self.leave()
        return changed

    def _touch(self) -> None:
        self._last_busy = anyio.current_time()

    async def _until_idle(self) -> None:
        # However short the idle time, the connection that started the agent gets its turn.
        await anyio.sleep(0.05)
        while True:
            left = self._last_busy + self._engine.around.config.agent.idle_seconds - anyio.current_time()
            if left <= 0 and not (self._sending or self._upkeep.busy or self._engine.errands):
                return
            # Not for too long at a time, since a new configuration may bring a shorter idle time.
            await anyio.sleep(min(max(left, 0.05), 5))

    async def _accept(self, listener: socket.socket, tasks: TaskGroup) -> None:
        while True:
            await anyio.wait_readable(listener)
            try:
                connection, _ = listener.accept()
            except (BlockingIOError, ConnectionError):
                continue
            except OSError as error:
                log.error("cannot accept a connection: %s", error)
                await anyio.sleep(0.1)
                continue
            self._touch()
            connection.setblocking(False)
            tasks.start_soon(self._converse, connection)

    async def _converse(self, connection: socket.socket) -> None:
        reader = channel.Reader()
        with connection:
            try:
                while data := await self._receive(connection):
                    for kind, body in reader.feed(data):
                        if self._leaves_for_new_mode():
                            connection.send(channel.frame(channel.BYE))
                            return
                        await self._send(connection, channel.frame(*self._handle(kind, body)))
                    self._touch()
                    self._upkeep.consider()
            except ConnectionError:  # a client need not wait for its reply
                self._upkeep.consider()
            except channel.ProtocolError as error:
                log.error("closing a connection: %s", error)

    def _handle(self, kind: int, body: bytes) -> tuple[int, bytes]:
        source = self._engine.around.source
        source.held = True  # the check of the mode has just looked at the files
        try:
            return self._doors.handle(kind, body)
        except Exception:
            log.exception("a request of kind %d has met a bug; please report this", kind & channel.KIND)
            if kind & (channel.LET_THROUGH | channel.TURNED_AWAY):
                return channel.OK, b""
            # A refusal would hit essential pods too. Without a reply, the door's fallback decides.
            raise channel.ProtocolError("the request has no reply") from None
        finally:
            source.held = False

    async def _receive(self, connection: socket.socket) -> bytes:
        while True:
            try:
                await anyio.wait_readable(connection)
            except anyio.get_cancelled_exc_class():
                with contextlib.suppress(OSError):
                    connection.send(channel.frame(channel.BYE))
                raise
            with contextlib.suppress(BlockingIOError):
                return connection.recv(1 << 16)

    async def _send(self, connection: socket.socket, data: bytes) -> None:
        rest = memoryview(data)
        self._sending += 1
        try:
            while rest:
                try:
                    rest = rest[connection.send(rest) :]
                except BlockingIOError:
                    with anyio.move_on_after(60) as patience:
                        await anyio.wait_writable(connection)
                    if patience.cancelled_caught:
                        raise channel.ProtocolError("the peer does not read its replies") from None
        finally:
            self._sending -= 1

    async def _serve_control(self, listener: socket.socket) -> None:
        await anyio.wait_readable(listener)
        from agent.api import control  # gRPC is slow to import, and containers have no need of it

        self._touch()
        await control.serve(listener, self._engine, self._doors, self._before_command, self._after_command)

    async def _before_command(self) -> None:
        if self._leaves_for_new_mode():
            await anyio.sleep_forever()  # the client tries again
        self._touch()
        # After a change of mode or the loss of the checkpoint, the relay would wait for the next event.
        if self._doors.ask_for_containers():
            with anyio.move_on_after(_SYNCHRONIZE_SECONDS):
                while NRI not in self._engine.ledger.facts.doors:
                    self._touch()
                    await anyio.sleep(0.02)

    def _after_command(self) -> None:
        self._touch()
        self._doors.brief()
        self._upkeep.consider()
