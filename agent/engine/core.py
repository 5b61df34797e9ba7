"""What each event does, whichever door it came through. A Refusal leaves everything as it was."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agent.engine import cpusets, preflight, sync, updates
from agent.engine.drift import DriftRepair
from agent.engine.environment import Environment
from agent.engine.placement_file import Notice
from agent.engine.store import Store
from agent.engine.updates import ContainerUpdate
from agent.errors import Refusal
from agent.placement import adoption, hotplug, lifecycle
from agent.placement.records import CREATED, NRI, STARTED, Grant
from agent.plugins.manager import PluginManager
from agent.policy import settings, tuning
from agent.policy.request import Request
from agent.topology.machine import RAM
from agent.workload import Container, Pod, Runtime, Size

log = logging.getLogger(__name__)


class Created(NamedTuple):
    grant: Grant
    own: ContainerUpdate
    others: list[ContainerUpdate]
    notice: Notice | None


class Engine:
    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.store = Store(environment)
        self.ledger, self.tuner = self.store.ledger, self.store.tuner
        self._tree, self._watch = self.tuner.tree, DriftRepair(self.store)
        self.errands = 0  # notifiers under way, which the idle exit waits for
        self.plugins = PluginManager(self.store)

    def meet(self, runtime: Runtime) -> None:
        with self.store.event():
            self.ledger.note(runtime=runtime)

    def reconcile(self) -> None:
        """Reads the machine again, and mends what others have changed. The orders for that are then owed."""
        with self.store.event(memory=True):
            if not self.ledger.node_state.synchronized:
                return
            grants = self.ledger.grants.rows.values()
            self.store.find_slices(grant.pod_cgroup for grant in grants)
            self._watch.make_room(grants)
        with self.store.event():
            self._watch.mend_all()
        self.store.check_host()

    def synchronize(
        self, pods: Sequence[Pod], containers: Sequence[Container], door: str = NRI
    ) -> list[ContainerUpdate]:
        """Returns orders for the containers that are not where they belong.

        NRI lists all that Kubernetes has, as they are now. The OCI door lists some, as they were created.
        """
        ledger, rows = self.ledger, self.ledger.grants.rows
        with self.store.event() as now:
            if door == NRI:
                sync.prune(ledger, pods, containers, now)
            if not ledger.node_state.synchronized:
                self._forget_moved(containers, now)
            unstarted = [grant.id for grant in ledger.grants.pinned.values() if grant.phase != STARTED]
            for container, grant in [(each, rows[each.id]) for each in containers if each.id in rows]:
                if door == NRI:
                    sync.catch_up(self.environment, ledger, grant, container)
                elif container.oci:
                    lifecycle.advance(ledger, grant._replace(oci=True), STARTED)
            self.store.find_slices(pod.cgroup for pod in pods)
            observed = [cpusets.observed(self._tree, container) for container in containers]
            if any(container.id not in rows for container in observed):
                actual = [cpusets.in_effect(self._tree, ledger, container) for container in observed]
                sharing = {c.cpus for c in actual if c.id in rows and not rows[c.id].placement.cpu_order}
                sync.adopt(self.environment, ledger, [c for c in actual if c.id not in rows], sharing, now)
            sync.note_missed(ledger, containers if door == NRI else ())
            hotplug.run(self.environment.pools, ledger)
            self._watch.make_room(rows.values())
            due = []
            for container in observed:
                grant = rows[container.id]
                order = updates.for_one(self.environment.pools, ledger, grant, unbind=grant.needs_update)
                if not updates.is_met(order, container) and (door == NRI or not grant.before_resize):
                    due.append(order)
                if door == NRI and (grant.needs_update or grant.before_resize):
                    lifecycle.confirm(ledger, grant)
            ledger.note(synchronized=True, doors=tuple(sorted({door, *ledger.node_state.doors})))
            if door == NRI:
                outside = [grant for grant in ledger.grants.in_slice.get("", {}).values() if grant.standalone]
                self.store.for_reply(
                    updates.for_one(self.environment.pools, ledger, grant) for grant in outside
                )
                ledger.note(sent=updates.summary(self.environment.pools, ledger), unconfirmed=())
        self.store.disturbances += bool(due and ledger.grants.pinned)
        self.store.check_host()
        for grant in (rows[each] for each in unstarted):
            if grant.phase == STARTED and (why := self._watch.schedule(grant)):
                log.error("%s: %s", grant.label, why)
        return due

    def create(
        self, container: Container, *, vet: Callable[[Grant], None] | None = None, tell: bool = True
    ) -> Created:
        """`vet` may refuse what the door cannot carry out. `tell` is false where it cannot edit the spec."""
        container = self.environment.with_pod_huge_pages(self._tree, container)
        huge = _has_huge_pages(container.size) or _has_huge_pages(container.pod.total)
        with self.store.refusable(container, "create"), self.store.event(memory=huge) as now:
            pools, request = (
                self.environment.pools,
                self.environment.request(container, self.ledger.node_state.runtime),
            )
            request = sync.assume_huge_pages(self.ledger, container, request)
            if request.pinned or request.pod_scoped:
                self._forget_ended_pods()
            if request.plugins:
                grant = self.plugins.create(container, request, now, self._check, can_edit=tell)
            else:
                grant = lifecycle.admit(pools, self.ledger, container, request, now)
                self._check(grant)
            if vet:
                vet(grant)
            self.store.find_slices([grant.pod_cgroup])
            # Even if the pool is as last told: a reply is thrown away when a later plugin objects.
            others = self.store.orders_due(grant.id, force=request.pinned)
        others = self._unless_outdated(others, grant)
        tell = tell and self.environment.config.agent.tell_containers
        notice = self.store.placement_files.open(pools, self.ledger, grant) if tell else None
        own = updates.for_one(pools, self.ledger, grant)._replace(cgroup_keys=request.cgroup_keys)
        return Created(grant, own, others, notice)

    def created(self, container: Container) -> None:
        with self.store.event() as now:
            if grant := self._known(container, now):
                lifecycle.advance(self.ledger, grant, CREATED)
            self.store.delivered()

    def start(self, container: Container) -> None:
        """The one moment at which, on every runtime, the cgroup exists and the workload has not run."""
        with self.store.event() as now:
            if (grant := self._known(container, now)) is None:
                return
            lifecycle.advance(self.ledger, grant, STARTED)
            # A runtime loses an update that arrives while the container is being created or started.
            self._watch.mend(self.ledger.grants.rows[grant.id], container.cpus)
        self._watch.after_new_cgroup(container.pod, thorough=grant.request.tuned != tuning.NONE)
        if why := self._watch.clear_for_start(grant):
            with self.store.refusable(container, "start"):
                raise Refusal(why)

    def started(self, container: Container) -> None:
        with self.store.event():
            if grant := self.ledger.grants.rows.get(container.id):
                self._watch.mend(grant, container.cpus)
        self._watch.after_new_cgroup(container.pod)

    def update(self, container: Container, wanted: Container) -> list[ContainerUpdate]:
        """`wanted` holds what the update asks for. What is zero or empty there stays as it is."""
        huge = _has_huge_pages(wanted.size)
        with self.store.refusable(container, "update"), self.store.event(memory=huge) as now:
            if (before := self._known(container, now)) is None:
                return self.store.orders_due()
            pools, grant = self.environment.pools, before
            had, named = before.request, (wanted.named_cpus, wanted.named_mems)
            renamed = named[0] not in (0, had.named_cpus) or named[1] not in (0, had.named_mems)
            if (size := had.size.updated(wanted.size)) != had.size or renamed:
                grant = lifecycle.resize(pools, self.ledger, before, size, container.pod.total, named)
                self._check(grant)
                self._watch.note_resize(grant)
            under_slice = grant.slice in self.ledger.node_state.slices
            moved = grant.needs_update or (
                updates.slices_moved(pools, self.ledger) if under_slice else self.store.pools_moved
            )
            others = self.store.orders_due(grant.id, force=bool(grant.cpus & ~before.cpus))
            own = updates.for_one(pools, self.ledger, grant, unbind=bool(wanted.mems or grant.needs_update))
        others = self._unless_outdated(others, grant)
        # The kubelet puts the pod's quota back whichever of its containers is resized.
        self.store.disturbances += bool(wanted.size.millicpus and self.store.pinned_in(grant.sandbox))
        # An override costs the container its swap limit, so a shared one gets none without need.
        needed = own.cpus and (grant.cpus or moved or wanted.cpus or own.mems)
        if keys := wanted.size != Size() and grant.request.cgroup_keys:  # the kubelet sends some of its own
            own = own._replace(cgroup_keys=keys)
        return [own, *others] if needed or keys else others

    def updated(self, container: Container) -> None:
        with self.store.event():
            if grant := self.ledger.grants.rows.get(container.id):
                lifecycle.confirm(self.ledger, grant)
                # containerd sends its whole record with each update, which lacks what was written directly.
                if grant.oci:
                    self._watch.mend(self.ledger.grants.rows[grant.id])
            self.store.delivered()
        if self.store.pinned_in(container.pod.sandbox) or self.tuner.failures:
            self.store.apply(thorough=True)

    def stop(self, container_id: str) -> list[ContainerUpdate]:
        with self.store.event() as now:
            lifecycle.stop(self.ledger, container_id, now)
            if not self.store.needs_repair:
                return self.store.orders_due(container_id)
        with self.store.event():  # which repairs others with the CPUs that are free now
            return self.store.orders_due(container_id)

    def remove(self, container_id: str) -> None:
        with self.store.event() as now:
            lifecycle.stop(self.ledger, container_id, now)

    def run_pod(self, pod: Pod) -> None:
        with self.store.event():
            lifecycle.run_pod(self.ledger, pod)
        self.plugins.expect(pod)
        self._watch.after_new_cgroup(pod)

    def stop_pod(self, pod: Pod) -> None:
        with self.store.event() as now:
            lifecycle.stop_pod(self.ledger, pod, now)

    def remove_pod(self, pod: Pod) -> None:
        with self.store.event() as now:
            lifecycle.remove_pod(self.ledger, pod, now)

    def missed_create(self, container: Container, *, exists: bool) -> None:
        """A door has answered for the agent, so whatever was granted to this container has not reached it."""
        if (known := self.ledger.grants.rows.get(container.id)) and known.oci:
            return  # the other door has seen to it
        with self.store.event() as now:
            lifecycle.stop(self.ledger, container.id, now, seen=False)
            if exists:
                note = "it started while the agent was away; restart it to apply its settings"
                request = Request(container.size, container.pod.guaranteed, settings.SHARED, notes=(note,))
                grant = lifecycle.create(self.environment.pools, self.ledger, container, request, now)
                self.store.mark_needs_update(grant._replace(phase=CREATED, missed_create=True))

    def missed_update(self, container: Container, wanted: Container) -> None:
        """A door has refused this update for the agent, which may have granted it too late."""
        with self.store.event():
            grant = self.ledger.grants.rows.get(container.id)
            if grant and grant.request.size.updated(wanted.size) == grant.request.size != container.size:
                lifecycle.call_off_resize(self.ledger, grant)

    def call_off(self, container_id: str) -> None:
        """The runtime has failed at an update, and may have carried out part of it."""
        with self.store.event():
            if (grant := self.ledger.grants.rows.get(container_id)) and grant.before_resize:
                lifecycle.call_off_resize(self.ledger, grant)

    def owed(self) -> list[ContainerUpdate]:
        with self.store.event():
            return self.store.orders_due()

    def deliver(self, due: Sequence[ContainerUpdate], *, also_by_nri: bool = False) -> None:
        """For a door with no reply to carry orders. Under NRI the runtime's own record has to follow."""
        self.store.write(due)
        if due and also_by_nri:
            with self.store.event():
                for grant in filter(None, map(self.ledger.grants.rows.get, (i for o in due for i in o.ids))):
                    if not grant.standalone:
                        self.store.mark_needs_update(grant)

    def lost(self, due: Sequence[ContainerUpdate]) -> None:
        """These orders, and perhaps an earlier agent's, have not reached the runtime."""
        with self.store.event():
            self.ledger.note(sent="")
            singles = [order.ids[0] for order in due if order.mems or order.unthrottle]
            for grant in filter(
                None, map(self.ledger.grants.rows.get, (*self.ledger.node_state.unconfirmed, *singles))
            ):
                self.store.mark_needs_update(grant)

    def _forget_moved(self, containers: Sequence[Container], now: float) -> None:
        """After observe mode, a container that another manager has moved is to be adopted where it is."""
        pools, ledger, rows = self.environment.pools, self.ledger, self.ledger.grants.rows
        known = [cpusets.observed(self._tree, each) for each in containers if each.id in rows]
        for each in [c for c in known if c.cpus not in (0, updates.for_one(pools, ledger, rows[c.id]).cpus)]:
            if rows[each.id].request.whole_cpus:  # any other would be adopted as shared
                lifecycle.stop(ledger, each.id, now, seen=False)

    def _known(self, container: Container, now: float) -> Grant | None:
        """Older runtimes leave a container that is being created out of Synchronize."""
        rows = self.ledger.grants.rows
        if container.id not in rows and not adoption.is_superseded(self.ledger, container):
            sync.adopt(self.environment, self.ledger, [container], set(), now)
            if not rows[container.id].placement.cpu_order:
                self.store.mark_needs_update(rows[container.id])
            self.ledger.note(sent="")
        return rows.get(container.id)

    def _check(self, grant: Grant) -> None:
        if self.environment.is_real:
            preflight.check(self.tuner, self.environment.pools, self.ledger, grant)
        self._watch.make_room([grant])

    def _unless_outdated(self, others: list[ContainerUpdate], own: Grant) -> list[ContainerUpdate]:
        """The commit may have found that the slices cannot be narrowed."""
        if not self.store.pools_moved:
            return others
        with self.store.event():
            return self.store.orders_due(own.id, force=True)

    def _forget_ended_pods(self) -> None:
        """containerd never reports the end of a pod that is older than its own last start."""
        if (tree := self._tree).exists("/kubepods.slice") or tree.exists("/kubepods"):
            lifecycle.drop_claims(self.ledger, lambda c: bool(c.sandbox) and not tree.exists(c.pod_cgroup))


def _has_huge_pages(size: Size) -> bool:
    return any(kind != RAM for kind in size.memory)
