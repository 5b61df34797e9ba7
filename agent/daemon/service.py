"""Serves the sockets until nothing has happened for a while."""

import logging
import socket

import anyio
from anyio.abc import TaskGroup

from agent.daemon.reception import Conversation, Reception
from agent.daemon.upkeep import Upkeep
from agent.placement.ledger import NRI

_SYNCHRONIZE_SECONDS = 10
_SEND_SECONDS = 60

log = logging.getLogger(__name__)


class Service:
    def __init__(self, reception: Reception, control: socket.socket | None) -> None:
        self._reception, self._control = reception, control
        self._engine, self._doors = reception.engine, reception.doors
        self._upkeep = Upkeep(self._engine, self._doors)
        self._last_busy = 0.0
        self._leaving = reception.superseded
        self._scope: anyio.CancelScope | None = None

    async def run(self) -> None:
        self._touch()
        try:
            async with anyio.create_task_group() as tasks:
                self._scope = tasks.cancel_scope
                tasks.start_soon(self._upkeep.run)
                self._reception.on_request = self._upkeep.consider
                for conversation in self._reception.conversations:
                    tasks.start_soon(self._converse, conversation)
                if self._reception.listener:
                    tasks.start_soon(self._accept, self._reception.listener, tasks)
                if self._control:
                    tasks.start_soon(self._serve_control, self._control)
                if not self._leaving:
                    await self._until_idle()
                self.leave()
        finally:
            self._reception.close()

    def leave(self) -> None:
        self._leaving = True
        if self._scope:
            self._scope.cancel()

    def _touch(self) -> None:
        self._last_busy = anyio.current_time()

    async def _until_idle(self) -> None:
        # However short the idle time, the connection that started the agent gets its turn.
        await anyio.sleep(0.05)
        while True:
            left = self._last_busy + self._engine.around.config.agent.idle_seconds - anyio.current_time()
            sending = any(conversation.unsent for conversation in self._reception.conversations)
            if left <= 0 and not (sending or self._upkeep.busy or self._engine.errands):
                return
            # Not for too long at a time, since a new configuration may bring a shorter idle time.
            await anyio.sleep(min(max(left, 0.05), 5))

    async def _accept(self, listener: socket.socket, tasks: TaskGroup) -> None:
        while True:
            await anyio.wait_readable(listener)
            try:
                if conversation := self._reception.accept():
                    self._touch()
                    tasks.start_soon(self._converse, conversation)
            except OSError as error:
                log.error("cannot accept a connection: %s", error)
                await anyio.sleep(0.1)

    async def _converse(self, conversation: Conversation) -> None:
        while conversation.is_open:
            if conversation.unsent:
                with anyio.move_on_after(_SEND_SECONDS) as patience:
                    await anyio.wait_writable(conversation.connection)
                if patience.cancelled_caught:
                    conversation.hang_up("the peer does not read its replies")
                    return
            else:
                await anyio.wait_readable(conversation.connection)
            conversation.carry_on()
            self._touch()
        if self._reception.superseded:
            self.leave()

    async def _serve_control(self, listener: socket.socket) -> None:
        await anyio.wait_readable(listener)
        from agent.api import control  # gRPC is slow to import, and containers have no need of it

        self._touch()
        await control.serve(listener, self._engine, self._doors, self._before_command, self._after_command)

    async def _before_command(self) -> None:
        if self._reception.is_superseded():
            self.leave()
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
