"""Calls to plugins that no container waits for: releases, checks, and starting one ahead of its need."""

from functools import partial

import anyio
from anyio.abc import TaskGroup

from agent.daemon.chore import Chore
from agent.plugins.desk import Desk

_ATTEMPTS = (0, 1, 5, 20)
_REST_SECONDS = 1  # after a failure, or each event would bring another attempt


class Errands:
    """A chore for each plugin, so that one that hangs holds up no other."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._chores: dict[str, Chore] = {}
        self._tasks: TaskGroup | None = None

    @property
    def busy(self) -> bool:
        return any(chore.busy for chore in self._chores.values())

    async def run(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            self._desk.wake = self.consider
            self.consider()
            await anyio.sleep_forever()

    def consider(self) -> None:
        if not self._tasks:
            return
        for name in self._desk.due():
            if name not in self._chores:
                self._chores[name] = Chore(partial(self._is_due, name), partial(self._check, name), _ATTEMPTS)
                self._tasks.start_soon(self._chores[name].run)
            self._chores[name].consider()

    def _is_due(self, name: str) -> bool:
        return name in self._desk.due()

    async def _check(self, name: str) -> None:
        desk = self._desk
        await anyio.to_thread.run_sync(desk.start(name).done.wait, abandon_on_cancel=True)
        desk.collect(name)
        if desk.standing(name).fault or desk.stuck.get(name):
            await anyio.sleep(_REST_SECONDS)
