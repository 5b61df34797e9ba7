"""The work that follows an event but must not delay its reply."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from agent.daemon.chores import Chores
from agent.daemon.restart_check import RestartCheck
from agent.doors.dispatch import Dispatcher
from agent.engine.core import Engine
from agent.errors import Refusal, SetupError
from agent.placement.records import OCI, STARTED
from agent.plugins.background import PluginChecks
from agent.retry import RetryTask

if TYPE_CHECKING:
    from agent.notify.subscriptions import Subscriptions

# Nothing says when the runtime has carried out a reply's updates, or the kubelet has reset a pod's quota.
_RECHECK_DELAYS = (0.25, 0.5, 1, 2, 4, 8, 16)
# Before each attempt at something that depends on another daemon. The first lets a burst of events pass.
_RETRY_DELAYS = (0.2, 1, 5, 20)
# Nothing tells of a NUMA node that runs short of memory. Looking does not keep the agent from exiting.
_MEMORY_CHECK_SECONDS = 2

log = logging.getLogger(__name__)


class Background:
    """New work needs a line in `Chores.any_due` too, or an agent may exit after a check without doing it."""

    def __init__(self, engine: Engine, doors: Dispatcher, chores: Chores) -> None:
        self._view, self._maintenance, self._doors = engine.view, engine.maintenance, doors
        self._operations = engine.operations
        self._has_runtime = engine.view.paths.host_root == "/"  # else the running system is left alone
        self._last_failed = ""  # the container on which the last empty update has failed
        publish = RetryTask(chores.trigger.needed, chores.trigger.work, _RETRY_DELAYS)
        self._maintenance.on_problem_change(publish.consider)
        confinement = chores.confinement
        self.restart_check = RestartCheck(engine, chores.restarts)
        self._retried: list[RetryTask | PluginChecks] = [
            publish,
            *(RetryTask(it.needed, partial(_in_thread, it.follow), _RETRY_DELAYS) for it in chores.timers),
            RetryTask(confinement.needed, lambda: _in_thread(confinement.change()), (0, *_RETRY_DELAYS)),
            self.restart_check,
            RetryTask(lambda: self._maintenance.has_systemd_changes, self._tell_systemd, (0, *_RETRY_DELAYS)),
            RetryTask(self._can_send_updates, self._send_updates, _RETRY_DELAYS),
            PluginChecks(engine.plugins),
        ]
        self._rechecks = RetryTask(
            lambda: self._maintenance.has_anything_to_recheck, self._recheck, _RECHECK_DELAYS
        )
        self._tasks: TaskGroup | None = None
        self._subscriptions: Subscriptions | None = None

    @property
    def busy(self) -> bool:
        return any(task.busy for task in (*self._retried, self._rechecks))

    @property
    def notifying(self) -> bool:
        return self._subscriptions is not None and self._subscriptions.busy

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            self._tasks = tasks
            for task in (*self._retried, self._rechecks):
                tasks.start_soon(task.run)
            tasks.start_soon(self._check_memory)
            self.consider()

    def consider(self) -> None:
        """After each request: starts whatever has become necessary."""
        for task in self._retried:
            task.consider()
        if self._maintenance.take_recheck_request():
            self._rechecks.consider()
        if self._view.ledger.grants.subscribed and self._tasks and not self._subscriptions:
            from agent.notify.subscriptions import Subscriptions

            self._subscriptions = Subscriptions(self._view, self._maintenance, self._tasks)
        if self._subscriptions:
            self._subscriptions.consider()

    async def _tell_systemd(self) -> None:
        for change in self._maintenance.systemd_changes():
            try:
                if not change.has_ended:
                    await _in_thread(change.send)
                change.note_sent()
            except OSError as error:
                log.warning("systemd has not been told of %s: %s", change.path, error)
                self._maintenance.note_systemd_failure(change, error)
                continue
            # Until it has restarted, irqbalance may move interrupts back.
            if change.restarts_irqbalance:
                self._rechecks.consider()

    def _can_send_updates(self) -> bool:
        if not self._view.has_pending_updates or self._doors.bypassed:
            return False
        if not self._view.has_updates_for_runtime:
            return True
        by_nri = self._has_runtime and self._container_to_update() is not None
        return by_nri or OCI in self._view.ledger.node_state.doors

    def _container_to_update(self) -> str | None:
        """The one that an empty update disturbs the least: if possible an ordinary shared one, the oldest."""
        grants = self._view.ledger.grants.rows.values()
        running = [grant for grant in grants if grant.phase == STARTED and not grant.moves_directly]
        running = [grant for grant in running if grant.id != self._last_failed] or running
        return (
            min(running, key=lambda grant: (bool(grant.virtual), bool(grant.cpus), grant.since)).id
            if running
            else None
        )

    async def _send_updates(self) -> None:
        """Under NRI, updates can only be sent in a reply. So this causes a request with an empty update."""
        if not self._view.has_updates_for_runtime:
            self._doors.write_direct_updates()
            return
        target = self._container_to_update()
        written = self._doors.write_updates_without_nri(nri_can=bool(target))
        if written or not (target and self._has_runtime):
            return
        from agent import cri

        path = cri.socket_path(self._view.paths, self._view.ledger.node_state.runtime)
        try:
            await cri.update_nothing(path, target)
        except SetupError as error:
            self._last_failed = target
            log.warning("some containers keep their cpusets until the next event: %s", error)

    async def _check_memory(self) -> None:
        while True:
            await anyio.sleep(_MEMORY_CHECK_SECONDS)
            if self._doors.bypassed or not self._view.ledger.grants.placed:
                continue
            version = self._view.version
            with contextlib.suppress(Refusal):  # the checkpoint cannot be written, which is a problem already
                self._operations.check_memory()
            if self._view.version != version:
                self.consider()

    async def _recheck(self) -> None:
        if self._doors.bypassed:
            return
        with contextlib.suppress(Refusal):  # the checkpoint cannot be written, which is a problem already
            self._operations.follow_pod_resizes()
        self._maintenance.check_host()
        self.consider()


async def _in_thread(blocking: Callable[[], None]) -> None:
    await anyio.to_thread.run_sync(blocking, abandon_on_cancel=True)
