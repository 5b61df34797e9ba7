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
from agent.placement import crowding, lifecycle, loans
from agent.placement.ledger import Grant, seat
from agent.placement.loans import Allocation, Loan
from agent.plugins import calls, changes
from agent.plugins.desk import Desk
from agent.plugins.faults import Fault, Late
from agent.plugins.offers import Inventory, Offer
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
    desk: Desk,
    container: Container,
    request: Request,
    now: float,
    vet: Callable[[Grant], None],
    can_edit: bool,
) -> Grant:
    ledger, began, links = desk.ledger, time.monotonic(), request.links
    # Its predecessor's devices have to be released before they can be offered to it.
    if replaced := ledger.grants.seated.get(seat(container.pod.uid, container.name)):
        lifecycle.stop(ledger, replaced.id, now)
    if desk.observing:
        desk.forgive()
    with contextlib.ExitStack() as stack:
        hearings = [_Hearing(desk, name, container, began, stack) for name in request.plugins]
        try:
            for hearing in hearings:
                request = hearing.admit(request)
        except NoRoom:
            # CPUs that it could never have are the weightier reason. The event is undone either way.
            with contextlib.suppress(NoRoom):
                crowding.create(desk.around.pools, ledger, container, request, now)
            raise
        vet(grant := crowding.create(desk.around.pools, ledger, container, request, now))
        grant = grant._replace(request=grant.request._replace(links=links))
        for hearing in hearings:
            grant = hearing.allocate(grant, can_edit)
    return lifecycle.record(ledger, grant)


class _Hearing:
    def __init__(
        self, desk: Desk, name: str, container: Container, began: float, stack: contextlib.ExitStack
    ) -> None:
        self._desk, self._name, self._container, self._stack = desk, name, container, stack
        self._rules = desk.rules(name)
        self._deadline = began + self._rules.timeout_seconds
        self._spent = 0.0
        if not desk.exists(name):
            raise Refusal(
                f"it asks for plugin {name}, which this node lacks; correct the name, or install the plugin "
                f"with its socket at {desk.path(name)}"
            )
        standing = desk.standing(name)
        left = standing.until - time.time()
        if 0 < left <= _LONGEST_BAN_SECONDS and standing.culprit in ("", container.pod.uid):
            desk.wanted.add(name)
            why = standing.fault or f"has been too late {counted(standing.stalls, 'time')}"
            raise self._refusal(f"{why}, and is not asked again for {math.ceil(left)} s")

    def admit(self, request: Request) -> Request:
        counts, around = request.plugins[self._name], self._desk.around
        offer = Offer(self._name, self._check_up(), counts, self._desk.ledger, self._container.pod.uid)
        with self._asking():
            admission = calls.admit(self._line, self._container, request, counts, offer.free)
        self._heed(admission.refusal)
        picks = offer.picks(set(admission.devices), partial(locality.on_bus, around.root, "", "pci"))
        nodes = admission.nodes & cpulist.of(around.pools.machine.nodes)
        return request._replace(
            picks=(*request.picks, *picks),
            links=request.links + offer.links if picks else request.links,
            # Where two plugins have no node in common, the first has its way.
            preferred_nodes=request.preferred_nodes & nodes or request.preferred_nodes or nodes,
        )

    def allocate(self, grant: Grant, can_edit: bool) -> Grant:
        desk, name = self._desk, self._name
        if desk.observing:
            note = f"plugin {name} was not asked to allocate, since bayplan only observes"
            return grant._replace(request=grant.request._replace(notes=(*grant.request.notes, note)))
        devices = loans.devices_of(name, grant.placement.devices)
        loan = Loan(name, grant.id, grant.name, grant.namespace, grant.pod, grant.uid, devices)
        if loan.key in desk.ledger.loans.rows:
            raise self._refusal(desk.stuck.get(name) or "has yet to release what this container had before")
        if not desk.lend(loan):
            raise Refusal(f"what it gets from plugin {name} cannot be put on record; see `bayplan status`")
        with self._asking():
            asked = calls.allocate(self._line, self._container, grant, devices)
        if desk.standing(name).culprit in ("", grant.uid):
            desk.note(name, stalls=0, until=0, culprit="")
        self._heed(asked.refusal)
        if not can_edit and (asked.variables or asked.mounts):
            raise Refusal(
                f"a hook cannot give the variables and mounts of plugin {name}; use bayplan-runtime "
                "(`bayplan install --door wrapper`)"
            )
        runtime = self._container.runtime or desk.ledger.facts.runtime
        return changes.applied(grant, Allocation(name, devices), asked, self._rules, desk.around, runtime)

    def _check_up(self) -> Inventory:
        desk, name, start = self._desk, self._name, time.monotonic()
        desk.collect(name)
        deadline, standing = self._deadline, desk.standing(name)
        known = standing.fault if standing.slow else ""
        if known:
            desk.wanted.add(name)
            if name in desk.running or start < desk.checked.get(name, -1e9) + GLANCE_EVERY_SECONDS:
                raise self._refusal(known)
            deadline = min(deadline, start + _GLANCE * self._rules.timeout_seconds)
        if running := desk.running.get(name):
            running.done.wait(max(deadline - start, 0))
            desk.collect(name)
        check = desk.prepare(name)
        if name in desk.running:
            check.outcome = Late("has not answered in time")
        elif fault := running and desk.standing(name).fault:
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
        desk.conclude(name, check)
        if isinstance(check.outcome, Fault):
            raise self._refusal(str(check.outcome))
        desk.wanted.discard(name)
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
        self._desk.wanted.add(self._name)
        if self._spent < self._rules.timeout_seconds * FAIR_SHARE:
            raise Refusal(f"too little time was left for plugin {self._name}; try again, or ask for less")
        standing, uid, now = self._desk.standing(self._name), self._container.pod.uid, time.time()
        stalls = standing.stalls if now < standing.until + _LONGEST_BAN_SECONDS else 0
        seconds = min(FIRST_BAN_SECONDS * 2 ** min(stalls, 10), _LONGEST_BAN_SECONDS)
        culprit = uid if not stalls or standing.culprit == uid else ""
        self._desk.note(self._name, stalls=stalls + 1, until=now + seconds, culprit=culprit)

    def _heed(self, refusal: str) -> None:
        if refusal:
            raise Refusal(f"plugin {self._name} refuses it: {refusal}")

    def _refusal(self, fault: str) -> Refusal:
        return Refusal(f"plugin {self._name} {fault}; see to the plugin on the node, and try again")
