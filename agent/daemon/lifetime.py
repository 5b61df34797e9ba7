"""The agent's tasks, from the start of the event loop to a reason for leaving."""

import contextlib
import gc
import os
import signal
import socket
from collections.abc import Callable

import anyio
from anyio.abc import TaskStatus

from agent.daemon.activation import STOP_SIGNALS, Watchdog
from agent.daemon.reception import Reception
from agent.daemon.recorder import Recorder
from agent.daemon.service import Service


def run(reception: Reception, control: socket.socket | None, watchdog: Watchdog) -> None:
    with contextlib.closing(Recorder(reception.engine)) as recorder:
        anyio.run(_live, Service(reception, control), recorder, watchdog)


async def _live(service: Service, recorder: Recorder, watchdog: Watchdog) -> None:
    # Only now, since anyio imports its backend when it is run.
    gc.freeze()
    gc.enable()
    async with anyio.create_task_group() as tasks:
        await tasks.start(_on_termination, service.leave)
        if parent := os.environ.get("BAYPLAN_PARENT"):
            tasks.start_soon(_on_exit_of_parent, int(parent), service.leave)
        tasks.start_soon(recorder.run)
        tasks.start_soon(show_life, watchdog)
        await service.run()
        tasks.cancel_scope.cancel()


async def show_life(watchdog: Watchdog) -> None:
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
        descriptor = os.pidfd_open(pid)
    except (OSError, AttributeError):  # it is gone already, or the kernel or this Python has no pidfds
        while os.getppid() == pid:
            await anyio.sleep(0.1)
    else:
        await anyio.wait_readable(descriptor)
    then()
