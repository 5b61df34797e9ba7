"""What each event does, whichever door it came through. A Refusal leaves everything as it was."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from agent.engine import intake, orders
from agent.engine.books import Books
from agent.engine.bulletins import Notice
from agent.engine.orders import Order
from agent.engine.surroundings import Surroundings
from agent.errors import Refusal
from agent.placement import adoption, lifecycle, repair
from agent.placement.ledger import CREATED, STARTED, Grant
from agent.policy import settings
from agent.policy.request import Request
from agent.topology import cpulist
from agent.topology.machine import RAM
from agent.workload import Container, Pod, Runtime, Size

log = logging.getLogger(__name__)


class Created(NamedTuple):
    grant: Grant
    own: Order
    others: list[Order]
    notice: Notice | None


class Engine:
    def __init__(self, around: Surroundings) -> None:
        self.around = around
        self.books = Books(around)
        self.ledger, self.effects = self.books.ledger, self.books.effects

    def meet(self, runtime: Runtime) -> None:
        with self.books.event():
            self.ledger.note(runtime=runtime)

    def survey(self) -> None:
        """CPUs or memory have come or gone. The orders that follow from it are then owed."""
        with self.books.event(memory=True):
            pass
        if self.ledger.facts.synchronized:
            self.books.check_host()

    def synchronize(self, pods: Sequence[Pod], containers: Sequence[Container]) -> list[Order]:
        """These are all that exist. Returns orders for those that are not where they belong."""
        ledger, rows = self.ledger, self.ledger.grants.rows
        with self.books.event() as now:
            intake.prune(ledger, pods, containers, now)
            for container in containers:
                if grant := rows.get(container.id):
                    intake.catch_up(self.around, ledger, grant, container)
            observed = [self.effects.observe(container) for container in containers]
            sharing = {c.cpus for c in observed if c.id in rows and not rows[c.id].placement.order}
            intake.adopt(self.around, ledger, [c for c in observed if c.id not in rows], sharing, now)
            repair.run(self.around.pools, ledger)
            due = []
            for container in observed:
                grant = rows[container.id]
                order = orders.for_one(self.around.pools, ledger, grant, unbind=grant.astray)
                if not orders.is_met(order, container):
                    due.append(order)
                if grant.astray or grant.former:
                    lifecycle.confirm(ledger, grant)
            ledger.note(synchronized=True, told=orders.summary(self.around.pools, ledger), carried=())
        self.books.disturbances += bool(due and ledger.grants.pinned)
        self.books.check_host()
        return due

    def create(self, container: Container) -> Created:
        container = self.effects.with_pod_huge_pages(container, self.around.page_sizes)
        huge = _has_huge_pages(container.size) or _has_huge_pages(container.pod.total)
        with self.books.refusable(container, "create"), self.books.event(memory=huge) as now:
            pools, request = self.around.pools, self.around.request(container, self.ledger.facts.runtime)
            request = intake.assume_huge_pages(self.ledger, container, request)
            self.effects.check(container.pod, request)
            if request.pinned or request.pod_scoped:
                self._forget_ended_pods()
            grant = lifecycle.create(pools, self.ledger, container, request, now)
            # Even if the pool is as last told: a reply is thrown away when a later plugin objects.
            others = self.books.orders_due(grant.id, force=request.pinned)
        _report(grant)
        tell = self.around.config.agent.tell_containers
        notice = self.books.bulletins.open(pools, self.ledger, grant) if tell else None
        return Created(grant, orders.for_one(pools, self.ledger, grant), others, notice)

    def created(self, container: Container) -> None:
        with self.books.event() as now:
            if grant := self._known(container, now):
                lifecycle.advance(self.ledger, grant, CREATED)
            self.books.delivered()

    def start(self, container: Container) -> None:
        """The one moment at which, on every runtime, the cgroup exists and the workload has not run."""
        with self.books.event() as now:
            if (grant := self._known(container, now)) is None:
                return
            lifecycle.advance(self.ledger, grant, STARTED)
            self._verify(container)
        self._guard_partitions(container.pod)
        if why := self.effects.failure(grant):
            if self.ledger.facts.runtime.is_crio:  # which only logs the refusal
                self.effects.kill(grant)
            with self.books.refusable(container, "start"):
                raise Refusal(f"load balancing cannot be turned off: {why}")

    def started(self, container: Container) -> None:
        with self.books.event():
            if container.id in self.ledger.grants.rows:
                self._verify(container)
        self._guard_partitions(container.pod)

    def update(self, container: Container, wanted: Container) -> list[Order]:
        """`wanted` holds what the update asks for. What is zero or empty there stays as it is."""
        huge = _has_huge_pages(wanted.size)
        with self.books.refusable(container, "update"), self.books.event(memory=huge) as now:
            if (before := self._known(container, now)) is None:
                return self.books.orders_due()
            pools, grant = self.around.pools, before
            if (size := before.request.size.updated(wanted.size)) != before.request.size:
                self.effects.check(container.pod, before.request._replace(size=size))
                grant = lifecycle.resize(pools, self.ledger, before, size, container.pod.total)
            moved = self.books.owes_orders
            others = self.books.orders_due(grant.id, force=bool(grant.cpus & ~before.cpus))
            own = orders.for_one(pools, self.ledger, grant, unbind=bool(wanted.mems or grant.astray))
        if grant.cpus != before.cpus:
            _report(grant)
        # The kubelet puts the pod's quota back whichever of its containers is resized.
        self.books.disturbances += bool(wanted.size.millicpus and self.books.pinned_in(grant.sandbox))
        # An override costs the container its swap limit, so a shared one gets none without need.
        needed = grant.cpus or moved or wanted.cpus or own.mems
        return [own, *others] if own.cpus and needed else others

    def updated(self, container: Container) -> None:
        with self.books.event():
            if grant := self.ledger.grants.rows.get(container.id):
                lifecycle.confirm(self.ledger, grant)
            self.books.delivered()
        if self.books.pinned_in(container.pod.sandbox) or self.effects.failures:
            self.effects.apply(self.ledger, thorough=True)

    def stop(self, container_id: str) -> list[Order]:
        with self.books.event() as now:
            lifecycle.stop(self.ledger, container_id, now)
            if not self.books.needs_repair:
                return self.books.orders_due(container_id)
        with self.books.event():  # which repairs others with the CPUs that are free now
            return self.books.orders_due(container_id)

    def remove(self, container_id: str) -> None:
        with self.books.event() as now:
            lifecycle.stop(self.ledger, container_id, now)

    def run_pod(self, pod: Pod) -> None:
        with self.books.event():
            lifecycle.run_pod(self.ledger, pod)

    def stop_pod(self, pod: Pod) -> None:
        with self.books.event() as now:
            lifecycle.stop_pod(self.ledger, pod, now)

    def remove_pod(self, pod: Pod) -> None:
        with self.books.event() as now:
            lifecycle.remove_pod(self.ledger, pod, now)

    def missed_create(self, container: Container, *, exists: bool) -> None:
        """A door has answered for the agent, so whatever was granted to this container has not reached it."""
        with self.books.event() as now:
            lifecycle.stop(self.ledger, container.id, now, seen=False)
            if exists:
                note = "it started while the agent was away; restart it to apply its settings"
                request = Request(container.size, container.pod.guaranteed, settings.SHARED, notes=(note,))
                grant = lifecycle.create(self.around.pools, self.ledger, container, request, now)
                self.books.mark_astray(grant._replace(phase=CREATED))

    def missed_update(self, container: Container, wanted: Container) -> None:
        """A door has refused this update for the agent, which may have granted it too late."""
        with self.books.event():
            grant = self.ledger.grants.rows.get(container.id)
            if grant and grant.request.size.updated(wanted.size) == grant.request.size != container.size:
                lifecycle.call_off_resize(self.ledger, grant)

    def lost(self, due: Sequence[Order]) -> None:
        """These orders, and perhaps an earlier agent's, have not reached the runtime."""
        with self.books.event():
            self.ledger.note(told="")
            singles = [order.ids[0] for order in due if order.mems or order.unthrottle]
            for grant in filter(
                None, map(self.ledger.grants.rows.get, (*self.ledger.facts.carried, *singles))
            ):
                self.books.mark_astray(grant)

    def _known(self, container: Container, now: float) -> Grant | None:
        """Older runtimes leave a container that is being created out of Synchronize."""
        rows = self.ledger.grants.rows
        if container.id not in rows and not adoption.is_superseded(self.ledger, container):
            intake.adopt(self.around, self.ledger, [container], set(), now)
            if not rows[container.id].placement.order:
                self.books.mark_astray(rows[container.id])
            self.ledger.note(told="")
        return rows.get(container.id)

    def _verify(self, container: Container) -> None:
        """A runtime loses an update that arrives while the container is being created or started."""
        grant = self.ledger.grants.rows[container.id]
        cpus = lifecycle.cpuset(self.around.pools, self.ledger, grant)
        if cpus and self.effects.observe(container).cpus not in (0, cpus):
            self.effects.confine(grant, cpus)
            self.books.mark_astray(grant)

    def _guard_partitions(self, pod: Pod) -> None:
        """A sidecar that overlaps a partition, however briefly, leaves it invalid."""
        if any(grant.request.unbalanced for grant in self.books.pinned_in(pod.sandbox)):
            self.effects.apply(self.ledger)

    def _forget_ended_pods(self) -> None:
        """containerd never reports the end of a pod that is older than its own last start."""
        if (tree := self.effects.tree).exists("/kubepods.slice") or tree.exists("/kubepods"):
            lifecycle.drop_claims(self.ledger, lambda c: bool(c.sandbox) and not tree.exists(c.pod_cgroup))


def _has_huge_pages(size: Size) -> bool:
    return any(kind != RAM for kind in size.memory)


def _report(grant: Grant) -> None:
    if grant.cpus:
        mems = cpulist.render(grant.placement.mems) or "any"
        log.info("%s: CPUs %s, memory nodes %s", grant.label, cpulist.render(grant.cpus), mems)
