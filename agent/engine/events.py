"""What each event does, whichever door it came through. A Refusal leaves everything as it was."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agent.engine import cpusets, fitness, intake, orders
from agent.engine.books import Books
from agent.engine.bulletins import Notice
from agent.engine.orders import Order
from agent.engine.surroundings import Surroundings
from agent.engine.watch import Watch
from agent.errors import Refusal
from agent.placement import adoption, crowding, lifecycle, repair
from agent.placement.ledger import CREATED, NRI, STARTED, Grant
from agent.plugins.desk import Desk
from agent.policy import settings, tuning
from agent.policy.request import Request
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
        self._tree, self._watch = self.effects.tree, Watch(self.books)
        self.errands = 0  # notifiers under way, which the idle exit waits for
        self.plugins = Desk(self.books)

    def meet(self, runtime: Runtime) -> None:
        with self.books.event():
            self.ledger.note(runtime=runtime)

    def reconcile(self) -> None:
        """Reads the machine again, and mends what others have changed. The orders for that are then owed."""
        with self.books.event(memory=True):
            if not self.ledger.facts.synchronized:
                return
            grants = self.ledger.grants.rows.values()
            self.books.find_slices(grant.pod_cgroup for grant in grants)
            self._watch.make_room(grants)
        with self.books.event():
            self._watch.mend_all()
        self.books.check_host()

    def synchronize(
        self, pods: Sequence[Pod], containers: Sequence[Container], door: str = NRI
    ) -> list[Order]:
        """Returns orders for the containers that are not where they belong.

        NRI lists all that Kubernetes has, as they are now. The OCI door lists some, as they were created.
        """
        ledger, rows = self.ledger, self.ledger.grants.rows
        with self.books.event() as now:
            if door == NRI:
                intake.prune(ledger, pods, containers, now)
            if not ledger.facts.synchronized:
                self._forget_moved(containers, now)
            unstarted = [grant.id for grant in ledger.grants.pinned.values() if grant.phase != STARTED]
            for container, grant in [(each, rows[each.id]) for each in containers if each.id in rows]:
                if door == NRI:
                    intake.catch_up(self.around, ledger, grant, container)
                elif container.oci:
                    lifecycle.advance(ledger, grant._replace(oci=True), STARTED)
            self.books.find_slices(pod.cgroup for pod in pods)
            observed = [cpusets.observed(self._tree, container) for container in containers]
            if any(container.id not in rows for container in observed):
                actual = [cpusets.in_effect(self._tree, ledger, container) for container in observed]
                sharing = {c.cpus for c in actual if c.id in rows and not rows[c.id].placement.order}
                intake.adopt(self.around, ledger, [c for c in actual if c.id not in rows], sharing, now)
            intake.note_missed(ledger, containers if door == NRI else ())
            repair.run(self.around.pools, ledger)
            self._watch.make_room(rows.values())
            due = []
            for container in observed:
                grant = rows[container.id]
                order = orders.for_one(self.around.pools, ledger, grant, unbind=grant.astray)
                if not orders.is_met(order, container) and (door == NRI or not grant.former):
                    due.append(order)
                if door == NRI and (grant.astray or grant.former):
                    lifecycle.confirm(ledger, grant)
            ledger.note(synchronized=True, doors=tuple(sorted({door, *ledger.facts.doors})))
            if door == NRI:
                outside = [grant for grant in ledger.grants.in_slice.get("", {}).values() if grant.outside]
                self.books.for_reply(orders.for_one(self.around.pools, ledger, grant) for grant in outside)
                ledger.note(told=orders.summary(self.around.pools, ledger), carried=())
        self.books.disturbances += bool(due and ledger.grants.pinned)
        self.books.check_host()
        for grant in (rows[each] for each in unstarted):
            if grant.phase == STARTED and (why := self._watch.schedule(grant)):
                log.error("%s: %s", grant.label, why)
        return due

    def create(
        self, container: Container, *, vet: Callable[[Grant], None] | None = None, tell: bool = True
    ) -> Created:
        """`vet` may refuse what the door cannot carry out. `tell` is false where it cannot edit the spec."""
        container = self.around.with_pod_huge_pages(self._tree, container)
        huge = _has_huge_pages(container.size) or _has_huge_pages(container.pod.total)
        with self.books.refusable(container, "create"), self.books.event(memory=huge) as now:
            pools, request = self.around.pools, self.around.request(container, self.ledger.facts.runtime)
            request = intake.assume_huge_pages(self.ledger, container, request)
            if request.pinned or request.pod_scoped:
                self._forget_ended_pods()
            if request.plugins:
                grant = self.plugins.create(container, request, now, self._check, can_edit=tell)
            else:
                grant = crowding.create(pools, self.ledger, container, request, now)
                self._check(grant)
            if vet:
                vet(grant)
            self.books.find_slices([grant.pod_cgroup])
            # Even if the pool is as last told: a reply is thrown away when a later plugin objects.
            others = self.books.orders_due(grant.id, force=request.pinned)
        others = self._unless_outdated(others, grant)
        tell = tell and self.around.config.agent.tell_containers
        notice = self.books.bulletins.open(pools, self.ledger, grant) if tell else None
        own = orders.for_one(pools, self.ledger, grant)._replace(cgroup_keys=request.cgroup_keys)
        return Created(grant, own, others, notice)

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
            # A runtime loses an update that arrives while the container is being created or started.
            self._watch.mend(self.ledger.grants.rows[grant.id], container.cpus)
        self._watch.after_new_cgroup(container.pod, thorough=grant.request.tuned != tuning.NONE)
        if why := self._watch.clear_for_start(grant):
            with self.books.refusable(container, "start"):
                raise Refusal(why)

    def started(self, container: Container) -> None:
        with self.books.event():
            if grant := self.ledger.grants.rows.get(container.id):
                self._watch.mend(grant, container.cpus)
        self._watch.after_new_cgroup(container.pod)

    def update(self, container: Container, wanted: Container) -> list[Order]:
        """`wanted` holds what the update asks for. What is zero or empty there stays as it is."""
        huge = _has_huge_pages(wanted.size)
        with self.books.refusable(container, "update"), self.books.event(memory=huge) as now:
            if (before := self._known(container, now)) is None:
                return self.books.orders_due()
            pools, grant = self.around.pools, before
            had, named = before.request, (wanted.named_cpus, wanted.named_mems)
            renamed = named[0] not in (0, had.named_cpus) or named[1] not in (0, had.named_mems)
            if (size := had.size.updated(wanted.size)) != had.size or renamed:
                grant = lifecycle.resize(pools, self.ledger, before, size, container.pod.total, named)
                self._check(grant)
                self._watch.note_resize(grant)
            sheltered = grant.slice in self.ledger.facts.slices
            moved = grant.astray or (
                orders.slices_moved(pools, self.ledger) if sheltered else self.books.pools_moved
            )
            others = self.books.orders_due(grant.id, force=bool(grant.cpus & ~before.cpus))
            own = orders.for_one(pools, self.ledger, grant, unbind=bool(wanted.mems or grant.astray))
        others = self._unless_outdated(others, grant)
        # The kubelet puts the pod's quota back whichever of its containers is resized.
        self.books.disturbances += bool(wanted.size.millicpus and self.books.pinned_in(grant.sandbox))
        # An override costs the container its swap limit, so a shared one gets none without need.
        needed = own.cpus and (grant.cpus or moved or wanted.cpus or own.mems)
        if keys := wanted.size != Size() and grant.request.cgroup_keys:  # the kubelet sends some of its own
            own = own._replace(cgroup_keys=keys)
        return [own, *others] if needed or keys else others

    def updated(self, container: Container) -> None:
        with self.books.event():
            if grant := self.ledger.grants.rows.get(container.id):
                lifecycle.confirm(self.ledger, grant)
                # containerd sends its whole record with each update, which lacks what was written directly.
                if grant.oci:
                    self._watch.mend(self.ledger.grants.rows[grant.id])
            self.books.delivered()
        if self.books.pinned_in(container.pod.sandbox) or self.effects.failures:
            self.books.apply(thorough=True)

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
        self.plugins.expect(pod)
        self._watch.after_new_cgroup(pod)

    def stop_pod(self, pod: Pod) -> None:
        with self.books.event() as now:
            lifecycle.stop_pod(self.ledger, pod, now)

    def remove_pod(self, pod: Pod) -> None:
        with self.books.event() as now:
            lifecycle.remove_pod(self.ledger, pod, now)

    def missed_create(self, container: Container, *, exists: bool) -> None:
        """A door has answered for the agent, so whatever was granted to this container has not reached it."""
        if (known := self.ledger.grants.rows.get(container.id)) and known.oci:
            return  # the other door has seen to it
        with self.books.event() as now:
            lifecycle.stop(self.ledger, container.id, now, seen=False)
            if exists:
                note = "it started while the agent was away; restart it to apply its settings"
                request = Request(container.size, container.pod.guaranteed, settings.SHARED, notes=(note,))
                grant = lifecycle.create(self.around.pools, self.ledger, container, request, now)
                self.books.mark_astray(grant._replace(phase=CREATED, unserved=True))

    def missed_update(self, container: Container, wanted: Container) -> None:
        """A door has refused this update for the agent, which may have granted it too late."""
        with self.books.event():
            grant = self.ledger.grants.rows.get(container.id)
            if grant and grant.request.size.updated(wanted.size) == grant.request.size != container.size:
                lifecycle.call_off_resize(self.ledger, grant)

    def call_off(self, container_id: str) -> None:
        """The runtime has failed at an update, and may have carried out part of it."""
        with self.books.event():
            if (grant := self.ledger.grants.rows.get(container_id)) and grant.former:
                lifecycle.call_off_resize(self.ledger, grant)

    def owed(self) -> list[Order]:
        with self.books.event():
            return self.books.orders_due()

    def deliver(self, due: Sequence[Order], *, also_by_nri: bool = False) -> None:
        """For a door with no reply to carry orders. Under NRI the runtime's own record has to follow."""
        self.books.write(due)
        if due and also_by_nri:
            with self.books.event():
                for grant in filter(None, map(self.ledger.grants.rows.get, (i for o in due for i in o.ids))):
                    if not grant.outside:
                        self.books.mark_astray(grant)

    def lost(self, due: Sequence[Order]) -> None:
        """These orders, and perhaps an earlier agent's, have not reached the runtime."""
        with self.books.event():
            self.ledger.note(told="")
            singles = [order.ids[0] for order in due if order.mems or order.unthrottle]
            for grant in filter(
                None, map(self.ledger.grants.rows.get, (*self.ledger.facts.carried, *singles))
            ):
                self.books.mark_astray(grant)

    def _forget_moved(self, containers: Sequence[Container], now: float) -> None:
        """After observe mode, a container that another manager has moved is to be adopted where it is."""
        pools, ledger, rows = self.around.pools, self.ledger, self.ledger.grants.rows
        known = [cpusets.observed(self._tree, each) for each in containers if each.id in rows]
        for each in [c for c in known if c.cpus not in (0, orders.for_one(pools, ledger, rows[c.id]).cpus)]:
            if rows[each.id].request.whole_cpus:  # any other would be adopted as shared
                lifecycle.stop(ledger, each.id, now, seen=False)

    def _known(self, container: Container, now: float) -> Grant | None:
        """Older runtimes leave a container that is being created out of Synchronize."""
        rows = self.ledger.grants.rows
        if container.id not in rows and not adoption.is_superseded(self.ledger, container):
            intake.adopt(self.around, self.ledger, [container], set(), now)
            if not rows[container.id].placement.order:
                self.books.mark_astray(rows[container.id])
            self.ledger.note(told="")
        return rows.get(container.id)

    def _check(self, grant: Grant) -> None:
        if self.around.is_real:
            fitness.check(self.effects, self.around.pools, self.ledger, grant)
        self._watch.make_room([grant])

    def _unless_outdated(self, others: list[Order], own: Grant) -> list[Order]:
        """The commit may have found that the slices cannot be narrowed."""
        if not self.books.pools_moved:
            return others
        with self.books.event():
            return self.books.orders_due(own.id, force=True)

    def _forget_ended_pods(self) -> None:
        """containerd never reports the end of a pod that is older than its own last start."""
        if (tree := self._tree).exists("/kubepods.slice") or tree.exists("/kubepods"):
            lifecycle.drop_claims(self.ledger, lambda c: bool(c.sandbox) and not tree.exists(c.pod_cgroup))


def _has_huge_pages(size: Size) -> bool:
    return any(kind != RAM for kind in size.memory)
