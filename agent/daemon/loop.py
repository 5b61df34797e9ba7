"""The agent's event loop: it serves the sockets until nothing has happened for a while."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup, TaskStatus

from agent import system_calls
from agent.daemon.background import Background
from agent.daemon.recorder import Recorder
from agent.daemon.server import Connection, EventServer
from agent.daemon.systemd import STOP_SIGNALS, Watchdog
from agent.placement.records import NRI

if TYPE_CHECKING:
    from agent.api.control import ControlServer

_SYNCHRONIZE_SECONDS = 10
_SEND_SECONDS = 60

log = logging.getLogger(__name__)


def run(server: EventServer, control: socket.socket | None, watchdog: Watchdog) -> None:
    with contextlib.closing(Recorder(server.engine)) as recorder:
        anyio.run(_main, ServeLoop(server, control), recorder, watchdog)


async def _main(serve_loop: "ServeLoop", recorder: Recorder, watchdog: Watchdog) -> None:
    # Only now, since anyio imports its backend when it is run.
    gc.freeze()
    gc.enable()
    async with anyio.create_task_group() as tasks:
        await tasks.start(_on_termination, serve_loop.stop)
        if parent := os.environ.get("BAYPLAN_PARENT"):
            tasks.start_soon(_on_exit_of_parent, int(parent), serve_loop.stop)
        tasks.start_soon(recorder.run)
        tasks.start_soon(feed_watchdog, watchdog)
        await serve_loop.run()
        tasks.cancel_scope.cancel()


class ServeLoop:
    """Serves the event socket and the control socket, and runs the background work."""

    def __init__(self, server: EventServer, control: socket.socket | None) -> None:
        self._server, self._control = server, control
        self._engine, self._doors = server.engine, server.doors
        self._background = Background(self._engine, self._doors, server.chores)
        self._commands: ControlServer | None = None
        self._last_busy = 0.0
        self._stopping = server.superseded
        self._scope: anyio.CancelScope | None = None

    async def run(self) -> None:
        self._touch()
        try:
            async with anyio.create_task_group() as tasks:
                self._scope = tasks.cancel_scope
                tasks.start_soon(self._background.run)
                self._server.on_request = self._background.consider
                for connection in self._server.connections:
                    tasks.start_soon(self._serve_connection, connection)
                if self._server.listener:
                    tasks.start_soon(self._accept, self._server.listener, tasks)
                if self._control:
                    tasks.start_soon(self._serve_control, self._control)
                if not self._stopping:
                    await self._until_idle()
                self.stop()
        finally:
            self._server.close()

    def stop(self) -> None:
        self._stopping = True
        if self._scope:
            self._scope.cancel()

    @property
    def notifying(self) -> bool:
        """Whether a notifier runs, or is about to."""
        return self._background.notifying or (self._commands is not None and self._commands.busy)

    def _touch(self) -> None:
        """Starts the idle time again."""
        self._last_busy = anyio.current_time()

    async def _until_idle(self) -> None:
        # However short the idle time, the connection that started the agent is served.
        await anyio.sleep(0.05)
        while True:
            left = self._last_busy + self._engine.view.config.agent.idle_seconds - anyio.current_time()
            sending = any(connection.unsent for connection in self._server.connections)
            if left <= 0 and not (sending or self._background.busy or self.notifying):
                return
            # Not for too long at a time, since a new configuration may bring a shorter idle time.
            await anyio.sleep(min(max(left, 0.05), 5))

    async def _accept(self, listener: socket.socket, tasks: TaskGroup) -> None:
        while True:
            await anyio.wait_readable(listener)
            try:
                if connection := self._server.accept():
                    self._touch()
                    tasks.start_soon(self._serve_connection, connection)
            except OSError as error:
                log.error("cannot accept a connection: %s", error)
                await anyio.sleep(0.1)

    async def _serve_connection(self, connection: Connection) -> None:
        while connection.is_open:
            if connection.unsent:
                with anyio.move_on_after(_SEND_SECONDS) as timeout:
                    await anyio.wait_writable(connection.socket)
                if timeout.cancelled_caught:
                    connection.close_with_error("the peer does not read its replies")
                    return
                connection.serve()
                self._touch()
            else:
                await self._serve_requests(connection)
        if self._server.superseded:
            self.stop()

    async def _serve_requests(self, connection: Connection) -> None:
        """Until the connection closes or a reply does not fit. A callback runs far sooner than a task."""
        loop, descriptor = asyncio.get_running_loop(), connection.socket.fileno()
        done: asyncio.Future[None] = loop.create_future()

        def on_readable() -> None:
            if done.done():  # the agent is stopping
                return
            try:
                connection.serve()
            except Exception as error:
                done.set_exception(error)
            self._touch()
            if connection.unsent or not connection.is_open:
                loop.remove_reader(descriptor)  # now, since the next connection may get its number
                if not done.done():
                    done.set_result(None)

        loop.add_reader(descriptor, on_readable)
        try:
            await done
        finally:
            if connection.is_open:
                loop.remove_reader(descriptor)

    async def _serve_control(self, listener: socket.socket) -> None:
        await anyio.wait_readable(listener)
        from agent.api import control  # gRPC is slow to import, and containers have no need of it

        self._touch()
        self._commands = control.ControlServer(
            self._engine, self._doors, self._after_command, self._background.restart_check
        )
        await self._commands.serve(listener, self._before_command)

    async def _before_command(self) -> None:
        if self._server.is_superseded():
            self.stop()
            await anyio.sleep_forever()  # the client tries again
        self._touch()
        # After a change of mode or the loss of the checkpoint, the relay would wait for the next event.
        if self._doors.ask_for_containers():
            with anyio.move_on_after(_SYNCHRONIZE_SECONDS):
                while NRI not in self._engine.view.ledger.node_state.doors:
                    self._touch()
                    await anyio.sleep(0.02)

    def _after_command(self) -> None:
        self._touch()
        self._doors.refresh_fallback_file()
        self._background.consider()


async def feed_watchdog(watchdog: Watchdog) -> None:
    while watchdog.period:
        watchdog.note_turn()
        await anyio.sleep(watchdog.period)


async def _on_termination(then: Callable[[], None], *, task_status: TaskStatus[None]) -> None:
    with anyio.open_signal_receiver(*STOP_SIGNALS) as signals:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        task_status.started()
        async for _ in signals:
            then()


async def _on_exit_of_parent(pid: int, then: Callable[[], None]) -> None:
    """An orphan would keep the lock, and the next `bayplan serve` would wait for it."""
    try:
        descriptor = system_calls.pidfd_open(pid)
    except OSError:  # it is gone already, or the kernel has no pidfds
        while os.getppid() == pid:
            await anyio.sleep(0.1)
    else:
        await anyio.wait_readable(descriptor)
    then()
