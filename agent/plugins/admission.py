"""Creates a container that needs plugins: they admit it, it is placed, and they allocate.

The runtime sends one event at a time, so every wait here is a wait for all containers. A plugin that has
timed out is therefore blocked for a while.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from functools import partial

from agent.errors import NoRoom, Refusal, counted
from agent.placement import lifecycle, placing, records
from agent.placement.pools import Pools
from agent.placement.records import Allocation, Grant, PluginLease, container_key
from agent.plugins import calls, validate
from agent.plugins.errors import Fault, Late
from agent.plugins.inventory import Inventory, PluginPools
from agent.plugins.manager import PluginManager
from agent.policy.request import Request
from agent.topology import cpulist, locality
from agent.workload import Container

# A plugin that was late for its last check gets only a quick one: this share of its timeout, this often.
_QUICK_CHECK_SHARE = 0.1
QUICK_CHECK_EVERY_SECONDS = 5.0
# A container's plugins share one clock. One that got less than this share of its timeout is not blocked.
FAIR_SHARE = 1 / 3
# How long a plugin is blocked after a timeout. It doubles each time.
FIRST_BLOCK_SECONDS = 10.0
_LONGEST_BLOCK_SECONDS = 300.0


def create(
    manager: PluginManager,
    pools: Pools,
    container: Container,
    request: Request,
    now: float,
    check: Callable[[Grant], None],
    check_growth: Callable[[Grant, Grant], None],
    can_edit: bool,
) -> Grant:
    """`check` may refuse the placed grant before any plugin allocates. `can_edit` is false for a hook."""
    ledger = manager.ledger
    began = time.monotonic()
    links = request.links  # the plugins' links count for the placement, but are not stored
    # Its predecessor's devices have to be released before they can be offered to it.
    if replaced := ledger.grants.by_container_key.get(container_key(container.pod.uid, container.name)):
        lifecycle.stop(ledger, replaced.id, now)
    if manager.observing:
        manager.drop_unused_leases()
    with contextlib.ExitStack() as stack:
        admissions = [_Admission(manager, name, container, began, stack) for name in request.plugins]
        try:
            for admission in admissions:
                request = admission.admit(request)
        except NoRoom:
            # CPUs that it could never have are the more important reason. The event is undone either way.
            with contextlib.suppress(NoRoom):
                lifecycle.admit(pools, ledger, container, request, now)
            raise
        grant = lifecycle.admit(pools, ledger, container, request, now, check_growth)
        check(grant)
        stored_request = grant.request._replace(links=links)
        grant = grant._replace(request=stored_request)
        for admission in admissions:
            grant = admission.allocate(grant, can_edit)
    return placing.record(ledger, grant)


class _Admission:
    """One plugin's part in the creation of one container."""

    def __init__(
        self,
        manager: PluginManager,
        name: str,
        container: Container,
        began: float,
        stack: contextlib.ExitStack,
    ) -> None:
        self._manager, self._name, self._container, self._stack = manager, name, container, stack
        self._rules = manager.rules(name)
        self._deadline = began + self._rules.timeout_seconds
        self._spent = 0.0
        if not manager.exists(name):
            raise Refusal(
                f"it asks for plugin {name}, which this node lacks; correct the name, or install the plugin "
                f"with its socket at {manager.path(name)}"
            )
        health = manager.health_of(name)
        left = health.blocked_until - manager.environment.now()
        if 0 < left <= _LONGEST_BLOCK_SECONDS and health.blocked_pod in ("", container.pod.uid):
            manager.to_check.add(name)
            why = health.fault or f"has been too late {counted(health.timeouts, 'time')}"
            raise self._refusal(f"{why}, and is not asked again for {math.ceil(left)} s")

    def admit(self, request: Request) -> Request:
        counts = request.plugins[self._name]
        environment = self._manager.environment
        pools = PluginPools(self._name, self._check(), counts, self._manager.ledger, self._container.pod.uid)
        with self._calling():
            admission = calls.admit(self._client, self._container, request, counts, pools.free)
        self._raise_if_refused(admission.refusal)
        pool_requests = pools.pool_requests(
            set(admission.devices), partial(locality.on_bus, environment.root, "", "pci")
        )
        nodes = admission.nodes & cpulist.of(environment.pools.machine.nodes)
        return request._replace(
            picks=(*request.picks, *pool_requests),
            links=request.links + pools.links if pool_requests else request.links,
            # Where two plugins have no node in common, the first one's preference counts.
            preferred_nodes=request.preferred_nodes & nodes or request.preferred_nodes or nodes,
        )

    def allocate(self, grant: Grant, can_edit: bool) -> Grant:
        manager, name = self._manager, self._name
        if manager.observing:
            note = f"plugin {name} was not asked to allocate, since bayplan only observes"
            request = grant.request._replace(notes=(*grant.request.notes, note))
            return grant._replace(request=request)
        devices = records.devices_of(name, grant.placement.devices)
        lease = PluginLease(name, grant.id, grant.name, grant.namespace, grant.pod, grant.uid, devices)
        if lease.key in manager.ledger.leases.rows:
            raise self._refusal(
                manager.release_errors.get(name) or "has yet to release what this container had before"
            )
        if not manager.record_lease(lease):
            raise Refusal(f"what it gets from plugin {name} cannot be put on record; see `bayplan status`")
        with self._calling():
            changes = calls.allocate(self._client, self._container, grant, devices)
        if manager.health_of(name).blocked_pod in ("", grant.uid):
            manager.update_health(name, timeouts=0, blocked_until=0, blocked_pod="")
        self._raise_if_refused(changes.refusal)
        if not can_edit and (changes.variables or changes.mounts):
            raise Refusal(
                f"a hook cannot give the variables and mounts of plugin {name}; use bayplan-runtime "
                "(`bayplan install --door wrapper`)"
            )
        runtime = self._container.runtime or manager.ledger.node_state.runtime
        return validate.applied(
            grant, Allocation(name, devices), changes, self._rules, manager.environment, runtime
        )

    def _check(self) -> Inventory:
        manager, name, start = self._manager, self._name, time.monotonic()
        manager.collect(name)
        deadline = self._deadline
        health = manager.health_of(name)
        known_fault = health.fault if health.slow else ""
        if known_fault:
            manager.to_check.add(name)
            checked_recently = start < manager.checked_at.get(name, -math.inf) + QUICK_CHECK_EVERY_SECONDS
            if name in manager.running or checked_recently:
                raise self._refusal(known_fault)
            deadline = min(deadline, start + _QUICK_CHECK_SHARE * self._rules.timeout_seconds)
        if running := manager.running.get(name):
            running.done.wait(max(deadline - start, 0))
            manager.collect(name)
        check = manager.prepare(name)
        if name in manager.running:
            check.outcome = Late("has not answered in time")
        elif running and (fault := manager.health_of(name).fault):
            raise self._refusal(fault)
        else:
            self._client = self._stack.enter_context(check.connect())
            self._client.deadline = deadline
            check.run(self._client)
            self._client.deadline = self._deadline
        self._spent += time.monotonic() - start
        if isinstance(check.outcome, Late):
            if known_fault:  # the full check's message says more than the quick one's
                check.outcome = Late(known_fault)
            else:
                self._block()
        manager.record_check(name, check)
        if isinstance(check.outcome, Fault):
            raise self._refusal(str(check.outcome))
        manager.to_check.discard(name)
        return check.outcome.inventory

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            try:
                yield
            finally:
                self._spent += time.monotonic() - start
        except Fault as fault:
            if isinstance(fault, Late):
                self._block()
            raise self._refusal(str(fault)) from None

    def _block(self) -> None:
        """After a timeout. At first only for this pod, since this pod's request may be the cause."""
        self._manager.to_check.add(self._name)
        if self._spent < self._rules.timeout_seconds * FAIR_SHARE:
            raise Refusal(f"too little time was left for plugin {self._name}; try again, or ask for less")
        health = self._manager.health_of(self._name)
        uid = self._container.pod.uid
        now = self._manager.environment.now()
        timeouts = health.timeouts if now < health.blocked_until + _LONGEST_BLOCK_SECONDS else 0
        seconds = min(FIRST_BLOCK_SECONDS * 2 ** min(timeouts, 10), _LONGEST_BLOCK_SECONDS)
        blocked_pod = uid if not timeouts or health.blocked_pod == uid else ""
        self._manager.update_health(
            self._name, timeouts=timeouts + 1, blocked_until=now + seconds, blocked_pod=blocked_pod
        )

    def _raise_if_refused(self, refusal: str) -> None:
        if refusal:
            raise Refusal(f"plugin {self._name} refuses it: {refusal}")

    def _refusal(self, fault: str) -> Refusal:
        return Refusal(f"plugin {self._name} {fault}; check the plugin on the node, and try again")
