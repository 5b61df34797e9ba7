"""Notices that a subscriber's CPUs have changed, and keeps a notification pending until it is given.

States are compared, not events followed. So every cause of a change counts, changes that come together are
notified once, and the next agent finds whatever this one has left undone.
"""

import importlib
import json
import logging
import os
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from agent import files
from agent.cgroups.tree import CPUS
from agent.engine.maintenance import Maintenance
from agent.engine.view import View
from agent.placement.records import STARTED, Grant
from agent.topology import cpulist

if TYPE_CHECKING:
    from agent.notify.on_change import OnChangeNotifier

FILE = "subscriptions.json"
_PENDING = "owed"  # in the file, in place of the CPUs of a container with a pending notification
# Before each read of the cpuset, since nothing says when a runtime has carried out an update. The first lets
# a burst of events pass.
PAUSES = (0.2, 0.2, 0.3, 0.5, 1, 1, *[2] * 28)

log = logging.getLogger(__name__)


class Subscriptions:
    def __init__(self, view: View, maintenance: Maintenance, tasks: TaskGroup) -> None:
        self._view, self._maintenance, self._tasks = view, maintenance, tasks
        self._path = os.path.join(view.paths.run_dir, FILE)
        self._saved = _load(self._path)
        # By container id:
        self._seen = dict(self._saved or {})  # its CPUs after the last event
        self._pending: dict[str, int] = {}  # how many changes it has not been notified of
        self._notifying: set[str] = set()
        self._on_change: OnChangeNotifier | None = None

    @property
    def busy(self) -> bool:
        return bool(self._notifying)

    def consider(self) -> None:
        """After each event."""
        subscribers = self._view.ledger.grants.subscribed
        if not self._active:
            return
        for key in self._seen.keys() - subscribers.keys():
            del self._seen[key]
            self._pending.pop(key, None)
        for key, grant in subscribers.items():
            info = self._view.placement_info(grant)
            now = f"{info.exclusive_cpus}+{info.shared_cpus}"
            before = self._seen.get(key, _PENDING if self._saved is None else now)
            if grant.phase == STARTED and before != now:  # any other will find the change in its file
                self._pending[key] = self._pending.get(key, 0) + 1
            self._seen[key] = now
        self._save()
        for key in self._pending.keys() - self._notifying:
            self._notifying.add(key)
            self._tasks.start_soon(self._notify_while_pending, key)

    @property
    def _active(self) -> bool:
        view = self._view
        return bool(view.ledger.node_state.synchronized and view.tree.version and not view.observing)

    async def _notify_while_pending(self, key: str) -> None:
        try:
            while key in self._pending and await self._notify(key):
                self._save()
        except Exception:  # the agent has containers to serve
            log.exception("a subscription has met a bug; please report this")
        finally:
            self._notifying.discard(key)

    async def _notify(self, key: str) -> bool:
        """False if it has to wait for another event. Each new change starts `PAUSES` again."""
        # gRPC is slow to import, and an event may be waiting.
        module = await anyio.to_thread.run_sync(importlib.import_module, "agent.notify.on_change")
        on_change = self._on_change or module.OnChangeNotifier(self._view)
        self._on_change = on_change
        first = self._pending.get(key)
        for pause in PAUSES:
            await anyio.sleep(pause)
            if key not in self._pending or not self._active:
                return False
            changes = self._pending[key]
            grant = self._view.ledger.grants.subscribed.get(key)
            if grant is None:
                return False
            why = self._why_too_early(grant) or await on_change.notify(grant, self._why_too_early)
            if not why and self._pending.get(key) == changes:
                del self._pending[key]
            if self._pending.get(key) != first:
                return True
        log.warning("%s: its notifiers wait for the next event: %s", grant and grant.label, why)
        return False

    def _why_too_early(self, grant: Grant) -> str:
        tree = self._view.tree
        grant = self._view.ledger.grants.rows.get(grant.id, grant)
        info = self._view.placement_info(grant)
        wanted = cpulist.parse(info.exclusive_cpus) | cpulist.parse(info.shared_cpus)
        actual = tree.effective(tree.innermost(grant.cgroup), CPUS)
        if not self._view.listed_cpus(grant):  # others choose the rest of its cpuset
            wanted = cpulist.parse(info.exclusive_cpus)
            actual &= wanted
        if actual != wanted:
            return f"the kernel has CPUs {cpulist.render(actual) or 'none'}, not {cpulist.render(wanted)}"
        return "" if self._maintenance.write_placement_file(grant) else "its file cannot be written"

    def _save(self) -> None:
        content = self._seen | dict.fromkeys(self._pending, _PENDING)
        if content != self._saved:
            self._saved = content
            try:
                files.replace(self._path, json.dumps(content))
            except OSError as error:
                log.error("cannot write %s: %s; the next agent may miss a change", self._path, error.strerror)


def _load(path: str) -> dict[str, str] | None:
    """None if the file is damaged. Then every subscriber is notified, to be safe."""
    try:
        return dict(json.loads(files.read(path) or "{}"))
    except (ValueError, TypeError):
        return None
