"""The creation of a container that needs plugins: they admit it, it is placed, and they allocate.

The runtime sends one event at a time, so every wait here is a wait for all containers. A plugin that has let
one wait in vain does not soon get to do so again.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from functools import partial

from agent.errors import NoRoom, Refusal, counted
from agent.placement import lifecycle, records
from agent.placement.records import Allocation, Grant, PluginLease, container_key
from agent.plugins import calls, validate
from agent.plugins.errors import Fault, Late
from agent.plugins.inventory import Inventory, PluginPools
from agent.plugins.manager import PluginManager
from agent.policy.request import Request
from agent.topology import cpulist, locality
from agent.workload import Container

# A plugin that was late for its last check gets this share of its time to do better, and only this often.
_GLANCE, GLANCE_EVERY_SECONDS = 0.1, 5.0
# A container's plugins share one clock. One that got less than this of its time is not to blame.
FAIR_SHARE = 1 / 3
# How long containers are kept from one that has stalled them. It doubles each time.
FIRST_BAN_SECONDS, _LONGEST_BAN_SECONDS = 10.0, 300.0


def create(
    manager: PluginManager,
    container: Container,
    request: Request,
    now: float,
    vet: Callable[[Grant], None],
    can_edit: bool,
) -> Grant:
    ledger, began, links = manager.ledger, time.monotonic(), request.links
    # Its predecessor's devices have to be released before they can be offered to it.
    if replaced := ledger.grants.by_container_key.get(container_key(container.pod.uid, container.name)):
        lifecycle.stop(ledger, replaced.id, now)
    if manager.observing:
        manager.forgive()
    with contextlib.ExitStack() as stack:
        admissions = [_Admission(manager, name, container, began, stack) for name in request.plugins]
        try:
            for admission in admissions:
                request = admission.admit(request)
        except NoRoom:
            # CPUs that it could never have are the weightier reason. The event is undone either way.
            with contextlib.suppress(NoRoom):
                lifecycle.admit(manager.environment.pools, ledger, container, request, now)
            raise
        vet(grant := lifecycle.admit(manager.environment.pools, ledger, container, request, now))
        grant = grant._replace(request=grant.request._replace(links=links))
        for admission in admissions:
            grant = admission.allocate(grant, can_edit)
    return lifecycle.record(ledger, grant)


class _Admission:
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
        health = manager.standing(name)
        left = health.blocked_until - time.time()
        if 0 < left <= _LONGEST_BAN_SECONDS and health.blocked_pod in ("", container.pod.uid):
            manager.wanted.add(name)
            why = health.fault or f"has been too late {counted(health.timeouts, 'time')}"
            raise self._refusal(f"{why}, and is not asked again for {math.ceil(left)} s")

    def admit(self, request: Request) -> Request:
        counts, environment = request.plugins[self._name], self._manager.environment
        offer = PluginPools(
            self._name, self._check_up(), counts, self._manager.ledger, self._container.pod.uid
        )
        with self._asking():
            admission = calls.admit(self._line, self._container, request, counts, offer.free)
        self._heed(admission.refusal)
        picks = offer.picks(set(admission.devices), partial(locality.on_bus, environment.root, "", "pci"))
        nodes = admission.nodes & cpulist.of(environment.pools.machine.nodes)
        return request._replace(
            picks=(*request.picks, *picks),
            links=request.links + offer.links if picks else request.links,
            # Where two plugins have no node in common, the first has its way.
            preferred_nodes=request.preferred_nodes & nodes or request.preferred_nodes or nodes,
        )

    def allocate(self, grant: Grant, can_edit: bool) -> Grant:
        manager, name = self._manager, self._name
        if manager.observing:
            note = f"plugin {name} was not asked to allocate, since bayplan only observes"
            return grant._replace(request=grant.request._replace(notes=(*grant.request.notes, note)))
        devices = records.devices_of(name, grant.placement.devices)
        lease = PluginLease(name, grant.id, grant.name, grant.namespace, grant.pod, grant.uid, devices)
        if lease.key in manager.ledger.leases.rows:
            raise self._refusal(
                manager.stuck.get(name) or "has yet to release what this container had before"
            )
        if not manager.lend(lease):
            raise Refusal(f"what it gets from plugin {name} cannot be put on record; see `bayplan status`")
        with self._asking():
            asked = calls.allocate(self._line, self._container, grant, devices)
        if manager.standing(name).blocked_pod in ("", grant.uid):
            manager.note(name, timeouts=0, blocked_until=0, blocked_pod="")
        self._heed(asked.refusal)
        if not can_edit and (asked.variables or asked.mounts):
            raise Refusal(
                f"a hook cannot give the variables and mounts of plugin {name}; use bayplan-runtime "
                "(`bayplan install --door wrapper`)"
            )
        runtime = self._container.runtime or manager.ledger.node_state.runtime
        return validate.applied(
            grant, Allocation(name, devices), asked, self._rules, manager.environment, runtime
        )

    def _check_up(self) -> Inventory:
        manager, name, start = self._manager, self._name, time.monotonic()
        manager.collect(name)
        deadline, health = self._deadline, manager.standing(name)
        known = health.fault if health.slow else ""
        if known:
            manager.wanted.add(name)
            if name in manager.running or start < manager.checked.get(name, -1e9) + GLANCE_EVERY_SECONDS:
                raise self._refusal(known)
            deadline = min(deadline, start + _GLANCE * self._rules.timeout_seconds)
        if running := manager.running.get(name):
            running.done.wait(max(deadline - start, 0))
            manager.collect(name)
        check = manager.prepare(name)
        if name in manager.running:
            check.outcome = Late("has not answered in time")
        elif fault := running and manager.standing(name).fault:
            raise self._refusal(fault)
        else:
            self._line = self._stack.enter_context(check.dial())
            self._line.deadline = deadline
            check.run(self._line)
            self._line.deadline = self._deadline
        self._spent += time.monotonic() - start
        if isinstance(check.outcome, Late):
            if known:  # which says more than a glance can
                check.outcome = Late(known)
            else:
                self._blame()
        manager.conclude(name, check)
        if isinstance(check.outcome, Fault):
            raise self._refusal(str(check.outcome))
        manager.wanted.discard(name)
        return check.outcome.inventory

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            try:
                yield
            finally:
                self._spent += time.monotonic() - start
        except Fault as fault:
            if isinstance(fault, Late):
                self._blame()
            raise self._refusal(str(fault)) from None

    def _blame(self) -> None:
        """Bans the plugin, at first for this pod alone, since it may be its request that it chokes on."""
        self._manager.wanted.add(self._name)
        if self._spent < self._rules.timeout_seconds * FAIR_SHARE:
            raise Refusal(f"too little time was left for plugin {self._name}; try again, or ask for less")
        health, uid, now = self._manager.standing(self._name), self._container.pod.uid, time.time()
        timeouts = health.timeouts if now < health.blocked_until + _LONGEST_BAN_SECONDS else 0
        seconds = min(FIRST_BAN_SECONDS * 2 ** min(timeouts, 10), _LONGEST_BAN_SECONDS)
        blocked_pod = uid if not timeouts or health.blocked_pod == uid else ""
        self._manager.note(
            self._name, timeouts=timeouts + 1, blocked_until=now + seconds, blocked_pod=blocked_pod
        )

    def _heed(self, refusal: str) -> None:
        if refusal:
            raise Refusal(f"plugin {self._name} refuses it: {refusal}")

    def _refusal(self, fault: str) -> Refusal:
        return Refusal(f"plugin {self._name} {fault}; see to the plugin on the node, and try again")
