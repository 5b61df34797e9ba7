"""The work that follows an event but must not delay its reply."""

import logging
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from agent.cluster.trigger import PublishTrigger
from agent.doors.dispatch import Dispatcher
from agent.engine.core import Engine
from agent.errors import SetupError
from agent.host import attributes, systemd
from agent.placement.records import OCI, STARTED
from agent.plugins.background import PluginChecks
from agent.retry import RetryTask

# Nothing says when the runtime has carried out a reply's orders, or the kubelet has reset a pod's quota.
_RECHECKS = (0.25, 0.5, 1, 2, 4, 8, 16)
# Before each attempt at something that depends on another daemon. The first lets a burst of events pass.
_ATTEMPTS = (0.2, 1, 5, 20)

log = logging.getLogger(__name__)


class Background:
    def __init__(self, engine: Engine, doors: Dispatcher) -> None:
        self._engine, self._doors, self._effects = engine, doors, engine.tuner
        self._real = engine.environment.root == "/"  # else the running system is left alone
        self._disturbances = 0
        self._failed = ""  # the container of the last nudge that did not work
        trigger = PublishTrigger(engine)
        self._chores: list[RetryTask | PluginChecks] = [
            RetryTask(trigger.needed, trigger.work, _ATTEMPTS),
            RetryTask(self._needs_settling, self._settle, (0, *_ATTEMPTS)),
            RetryTask(self._needs_nudge, self._nudge, _ATTEMPTS),
            PluginChecks(engine.plugins),
        ]
        self._follow_up = RetryTask(lambda: bool(self._effects.undo.records), self._recheck, _RECHECKS)
        self._tasks: TaskGroup | None = None
        self._tell_subscribers: Callable[[], None] | None = None

    @property
    def busy(self) -> bool:
        return any(task.busy for task in (*self._chores, self._follow_up))

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            self._tasks = tasks
            for task in (*self._chores, self._follow_up):
                tasks.start_soon(task.run)
            self.consider()

    def consider(self) -> None:
        for task in self._chores:
            task.consider()
        if self._disturbances != self._engine.store.disturbances:
            self._disturbances = self._engine.store.disturbances
            self._follow_up.consider()
        if self._engine.ledger.grants.subscribed and self._tasks and not self._tell_subscribers:
            from agent.notify.subscriptions import Subscriptions

            self._tell_subscribers = Subscriptions(self._engine, self._tasks).consider
        if self._tell_subscribers:
            self._tell_subscribers()

    def _needs_settling(self) -> bool:
        return bool(attributes.unsettled(self._effects.undo))

    async def _settle(self) -> None:
        for path in attributes.unsettled(self._effects.undo):
            # An event may have changed it during the wait for another.
            if (record := self._effects.undo.records.get(path)) is None or record.settled:
                continue
            try:
                if self._real:  # else there is nobody to tell, but the records must not pile up
                    tell = attributes.tell_systemd
                    await anyio.to_thread.run_sync(tell, path, record, abandon_on_cancel=True)
                attributes.settle(self._effects.undo, path, record)
            except OSError as error:
                log.warning("systemd has not been told of %s: %s", path, error)
                continue
            # Until it has restarted, irqbalance may move interrupts back.
            if path.endswith(systemd.IRQBALANCE_FILE) and record.value:
                self._follow_up.consider()

    def _needs_nudge(self) -> bool:
        store = self._engine.store
        if not store.owes_orders or self._doors.bypassed:
            return False
        return (self._real and self._target() is not None) or OCI in store.ledger.node_state.doors

    def _target(self) -> str | None:
        running = [
            grant
            for grant in self._engine.ledger.grants.rows.values()
            if grant.phase == STARTED and not grant.standalone
        ]
        running = [grant for grant in running if grant.id != self._failed] or running
        return min(running, key=lambda grant: (bool(grant.cpus), grant.since)).id if running else None

    async def _nudge(self) -> None:
        """Orders can only ride on a reply, so this provokes a request."""
        target = self._target()
        if not self._doors.deliver_without_nri(nri_can=bool(target)) and target and self._real:
            from agent import cri

            path = cri.socket_path(
                self._engine.environment.config.paths, self._engine.ledger.node_state.runtime
            )
            try:
                await cri.update_nothing(path, target)
            except SetupError as error:
                self._failed = target
                log.warning("some containers keep their cpusets until the next event: %s", error)

    async def _recheck(self) -> None:
        if self._doors.bypassed:
            return
        self._engine.store.apply(thorough=True)
        self.consider()
