"""What the agent knows of its plugins between calls. Nothing of gRPC is imported until one is needed."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from agent.environment import Environment, Mode
from agent.errors import Refusal
from agent.placement.records import PluginHealth, PluginLease
from agent.plugins.errors import Fault, Late
from agent.policy import resolve, resources
from agent.policy.plugins import Plugin
from agent.state.transaction import Store
from agent.workload import Pod

if TYPE_CHECKING:
    from agent.plugins.calls import CheckResult
    from agent.plugins.client import PluginClient
    from agent.plugins.inventory import Item

# For a check that no container waits for. It gives a plugin time to start.
BACKGROUND_CHECK_SECONDS = 10.0
FRESH_SECONDS = 10.0  # for so long, the result of a check is good enough for a report

_UNLISTED = Plugin()

log = logging.getLogger(__name__)


class Check:
    """One round of releases and a look at the devices. It touches no ledger, so any thread may run it."""

    def __init__(
        self, connect: "Callable[[], PluginClient]", pending_releases: list[PluginLease], rules: Plugin
    ) -> None:
        self.rules = rules
        self.connect, self._pending_releases = connect, pending_releases
        self.released: list[PluginLease] = []
        self.outcome: CheckResult | Fault = Fault("could not be checked, for a bug in bayplan")
        self.done = threading.Event()

    def run(self, client: "PluginClient") -> None:
        from agent.plugins import calls

        try:
            self.outcome = calls.check(client, self._pending_releases, self.released)
        except Fault as fault:
            self.outcome = fault

    def connect_and_run(self, seconds: float) -> None:
        try:
            with self.connect() as client:
                client.deadline = time.monotonic() + seconds
                self.run(client)
        finally:
            self.done.set()


class PluginManager:
    def __init__(self, environment: Environment, store: Store) -> None:
        self._store, self.environment, self.ledger = store, environment, store.ledger
        self.to_check: set[str] = set()  # those to check soon, with or without a pending release
        self.checked_at: dict[str, float] = {}  # when, by the monotonic clock
        self._last: dict[str, Check] = {}  # the last that has ended
        self.running: dict[str, Check] = {}  # in the background; a plugin never has two checks at once
        self.release_errors: dict[str, str] = {}  # why a release has failed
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
        if resources.are_offered(self.environment.config):
            for amounts in self.environment.resource_requests_of_pod(pod.uid).values():
                with contextlib.suppress(Refusal):
                    names.update(resources.parse(amounts).plugins)
        self.to_check.update(filter(self.exists, names))

    def is_fresh(self, name: str) -> bool:
        """Whether it has just been checked, with today's table."""
        is_recent = time.monotonic() <= self.checked_at.get(name, -math.inf) + FRESH_SECONDS
        return is_recent and name in self._last and self._last[name].rules == self.rules(name)

    def devices_of(self, name: str) -> "Mapping[str, Item]":
        """By its last check. Empty if that has failed, or if this agent has made none."""
        check = self._last.get(name)
        return {} if not check or isinstance(check.outcome, Fault) else check.outcome.inventory.items

    def pending_releases(self) -> list[PluginLease]:
        return [] if self.observing else self._unused_leases()

    def drop_unused_leases(self) -> None:
        """An observer has nothing released, so the leases that it has adopted would never end."""
        for lease in self._unused_leases():
            self.ledger.leases.put(lease.key, None)

    def _unused_leases(self) -> list[PluginLease]:
        return [lease for lease in self.ledger.leases.rows.values() if not self._is_in_use(lease)]

    def _is_in_use(self, lease: PluginLease) -> bool:
        grant = self.ledger.grants.rows.get(lease.id)
        return bool(grant and any(each.plugin == lease.plugin for each in grant.allocations))

    def due(self) -> set[str]:
        """The plugins that need a check. Before the runtime has listed its containers, none does."""
        if not (self.to_check or self.ledger.leases.rows) or not self.ledger.node_state.synchronized:
            return set()
        releasing = {lease.plugin for lease in self.pending_releases()}
        return self.to_check | {name for name in releasing if os.path.exists(self.path(name))}

    def prepare(self, name: str) -> Check:
        held = [
            lease
            for lease in self.ledger.leases.rows.values()
            if lease.plugin == name and self._is_in_use(lease)
        ]
        arguments = (
            self.path(name),
            name,
            self.rules(name),
            self.environment.pools,
            self.environment.root,
            held,
        )

        def connect() -> "PluginClient":
            from agent.plugins import calls

            return calls.new_client(*arguments)

        releases = [lease for lease in self.pending_releases() if lease.plugin == name]
        return Check(connect, releases, self.rules(name))

    def start(self, name: str) -> Check:
        """In the background. `collect` records the result."""
        if name not in self.running:
            check = self.running[name] = self.prepare(name)
            seconds = max(BACKGROUND_CHECK_SECONDS, self.rules(name).timeout_seconds)
            threading.Thread(target=check.connect_and_run, args=(seconds,), daemon=True).start()
        return self.running[name]

    def collect(self, name: str) -> None:
        if (check := self.running.get(name)) and check.done.is_set():
            self.record_check(name, self.running.pop(name))
            self.to_check.discard(name)

    def record_check(self, name: str, check: Check) -> None:
        for lease in check.released:
            # One that was only presumed gone may have turned up meanwhile.
            if not self._is_in_use(lease):
                self._store.commit_now(self.ledger.leases, lease.key, None)
        outcome = check.outcome
        before = self.health_of(name).fault
        self.checked_at[name], self._last[name] = time.monotonic(), check
        if isinstance(outcome, Fault):
            self.update_health(name, fault=str(outcome), slow=isinstance(outcome, Late))
        else:
            self.update_health(
                name, fault="", slow=False, unhealthy_devices=outcome.inventory.unhealthy_devices
            )
            self.release_errors[name] = outcome.release_error
        if (fault := self.health_of(name).fault) != before:
            log.log(logging.ERROR if fault else logging.INFO, "plugin %s %s", name, fault or "answers again")

    def health_of(self, name: str) -> PluginHealth:
        found = self.ledger.plugin_health.rows.get(name)
        boot = self.ledger.node_state.boot
        return found if found and found.boot == boot else PluginHealth(boot)

    def update_health(self, name: str, **fields: Any) -> None:
        health = self.health_of(name)._replace(**fields)
        healthy = health == PluginHealth(health.boot)
        self._store.commit_now(self.ledger.plugin_health, name, None if healthy else health)

    def record_lease(self, lease: PluginLease) -> bool:
        """Returns whether it was stored."""
        return self._store.commit_now(self.ledger.leases, lease.key, lease)
