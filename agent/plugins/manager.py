"""What the agent knows of its plugins between calls. Nothing of gRPC is imported until one is needed."""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from agent.environment import Environment, Mode
from agent.placement.records import PluginHealth, PluginLease
from agent.plugins.errors import Fault, Late
from agent.policy import resolve
from agent.policy.plugins import Plugin
from agent.state.transaction import Store
from agent.workload import Pod

if TYPE_CHECKING:
    from agent.plugins.calls import Checkup
    from agent.plugins.client import PluginClient

# For a check that no container waits for. It leaves a plugin time to start.
PATIENCE_SECONDS = 10.0

_UNLISTED = Plugin()

log = logging.getLogger(__name__)


class Check:
    """One round of releases and a look at the devices. It touches no ledger, so any thread may run it."""

    def __init__(self, dial: "Callable[[], PluginClient]", owed: list[PluginLease]) -> None:
        self.dial, self._owed = dial, owed
        self.released: list[PluginLease] = []
        self.outcome: Checkup | Fault = Fault("could not be checked, for a bug in bayplan")
        self.done = threading.Event()

    def run(self, line: "PluginClient") -> None:
        from agent.plugins import calls

        try:
            self.outcome = calls.check_up(line, self._owed, self.released)
        except Fault as fault:
            self.outcome = fault

    def run_alone(self, seconds: float) -> None:
        try:
            with self.dial() as line:
                line.deadline = time.monotonic() + seconds
                self.run(line)
        finally:
            self.done.set()


class PluginManager:
    def __init__(self, environment: Environment, store: Store) -> None:
        self._store, self.environment, self.ledger = store, environment, store.ledger
        self.wanted: set[str] = set()  # those to check soon, whether or not they are owed anything
        self.checked: dict[str, float] = {}  # when, by the monotonic clock
        self.running: dict[str, Check] = {}  # in the background; a plugin never has two conversations at once
        self.stuck: dict[str, str] = {}  # why a release has failed
        self.wake: Callable[[], None] = lambda: None

    @property
    def observing(self) -> bool:
        return self.environment.mode is Mode.OBSERVE

    def path(self, name: str) -> str:
        return os.path.join(self.environment.config.paths.run_dir, "plugins", f"{name}.sock")

    def rules(self, name: str) -> Plugin:
        return self.environment.config.plugins.get(name, _UNLISTED)

    def exists(self, name: str) -> bool:
        return name in self.environment.config.plugins or os.path.exists(self.path(name))

    def expect(self, pod: Pod) -> None:
        """Has a new pod's plugins started, and gRPC imported, while the runtime is busy with its sandbox."""
        names = resolve.possible_plugins(pod, self.environment.config)
        self.wanted.update(filter(self.exists, names))

    def pending_releases(self) -> list[PluginLease]:
        return [] if self.observing else [it for it in self.ledger.leases.rows.values() if not self._used(it)]

    def forgive(self) -> None:
        """An observer has nothing released, so the loans that it has adopted would never end."""
        for lease in [it for it in self.ledger.leases.rows.values() if not self._used(it)]:
            self.ledger.leases.put(lease.key, None)

    def _used(self, lease: PluginLease) -> bool:
        grant = self.ledger.grants.rows.get(lease.id)
        return bool(grant and any(each.plugin == lease.plugin for each in grant.allocations))

    def due(self) -> set[str]:
        """The plugins that need a check. Before the runtime is heard, what is in use is not known."""
        if not (self.wanted or self.ledger.leases.rows) or not self.ledger.node_state.synchronized:
            return set()
        return self.wanted | {
            n for n in {lease.plugin for lease in self.pending_releases()} if os.path.exists(self.path(n))
        }

    def prepare(self, name: str) -> Check:
        held = [
            lease for lease in self.ledger.leases.rows.values() if lease.plugin == name and self._used(lease)
        ]
        facts = self.path(name), name, self.rules(name), self.environment.pools, self.environment.root, held

        def dial() -> "PluginClient":
            from agent.plugins import calls

            return calls.open_line(*facts)

        return Check(dial, [lease for lease in self.pending_releases() if lease.plugin == name])

    def start(self, name: str) -> Check:
        """In the background. `collect` takes the result in."""
        if name not in self.running:
            check = self.running[name] = self.prepare(name)
            seconds = max(PATIENCE_SECONDS, self.rules(name).timeout_seconds)
            threading.Thread(target=check.run_alone, args=(seconds,), daemon=True).start()
        return self.running[name]

    def collect(self, name: str) -> None:
        if (check := self.running.get(name)) and check.done.is_set():
            self.conclude(name, self.running.pop(name))
            self.wanted.discard(name)

    def conclude(self, name: str, check: Check) -> None:
        for lease in check.released:
            # One that was only presumed gone may have turned up meanwhile.
            if not self._used(lease):
                self._store.commit_now(self.ledger.leases, lease.key, None)
        outcome, before = check.outcome, self.standing(name).fault
        self.checked[name] = time.monotonic()
        if isinstance(outcome, Fault):
            self.note(name, fault=str(outcome), slow=isinstance(outcome, Late))
        else:
            self.note(name, fault="", slow=False, unhealthy_devices=outcome.inventory.unhealthy_devices)
            self.stuck[name] = outcome.stuck
        if (fault := self.standing(name).fault) != before:
            log.log(logging.ERROR if fault else logging.INFO, "plugin %s %s", name, fault or "answers again")

    def standing(self, name: str) -> PluginHealth:
        found, boot = self.ledger.plugin_health.rows.get(name), self.ledger.node_state.boot
        return found if found and found.boot == boot else PluginHealth(boot)

    def note(self, name: str, **news: Any) -> None:
        health = self.standing(name)._replace(**news)
        self._store.commit_now(
            self.ledger.plugin_health, name, None if health == PluginHealth(health.boot) else health
        )

    def lend(self, lease: PluginLease) -> bool:
        """Whether it is on record."""
        return self._store.commit_now(self.ledger.leases, lease.key, lease)
