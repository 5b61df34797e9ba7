"""Calls to plugins that no container waits for: releases, checks, and starting one ahead of its need."""

import os
from functools import partial

import anyio
from anyio.abc import TaskGroup

from agent.plugins.manager import PluginManager
from agent.retry import RetryTask

_DELAYS = (0, 1, 5, 20)
_PAUSE_SECONDS = 1  # after a failure, or each event would bring another attempt
_LONGEST_WAIT = 20  # of the publisher, which takes the agent for down after 30


async def refresh(manager: PluginManager) -> None:
    """Waits for a check of each configured plugin, unless that is known to hang. Events go on meanwhile."""
    if not manager.ledger.node_state.synchronized:  # a check tells the plugin which allocations are in use
        return
    with anyio.move_on_after(_LONGEST_WAIT):
        async with anyio.create_task_group() as tasks:
            for name in manager.environment.config.plugins:
                is_known = manager.is_fresh(name) or manager.health_of(name).slow
                if not is_known and os.path.exists(manager.path(name)):
                    tasks.start_soon(_check, manager, name)


async def _check(manager: PluginManager, name: str) -> None:
    await anyio.to_thread.run_sync(manager.start(name).done.wait, abandon_on_cancel=True)
    manager.collect(name)


class PluginChecks:
    """A task for each plugin, so that one that hangs holds up no other."""

    def __init__(self, manager: PluginManager) -> None:
        self._manager = manager
        self._by_plugin: dict[str, RetryTask] = {}
        self._tasks: TaskGroup | None = None

    @property
    def busy(self) -> bool:
        return any(task.busy for task in self._by_plugin.values())

    async def run(self) -> None:
        async with anyio.create_task_group() as self._tasks:
            self._manager.wake = self.consider
            self.consider()
            await anyio.sleep_forever()

    def consider(self) -> None:
        if not self._tasks:
            return
        for name in self._manager.due():
            if name not in self._by_plugin:
                self._by_plugin[name] = RetryTask(
                    partial(self._is_due, name), partial(self._check, name), _DELAYS
                )
                self._tasks.start_soon(self._by_plugin[name].run)
            self._by_plugin[name].consider()

    def _is_due(self, name: str) -> bool:
        return name in self._manager.due()

    async def _check(self, name: str) -> None:
        manager = self._manager
        await _check(manager, name)
        if manager.health_of(name).fault or manager.release_errors.get(name):
            await anyio.sleep(_PAUSE_SECONDS)
