"""What each event does, whichever door it came through: decide, commit, apply, reply.

A Refusal leaves everything as it was. Events never interleave. Adoption and the operator's part are imported
late, since a creation does not need them.

Some events take `reply_early`, and call it where `early_replies` allows that. They still return their reply.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from agent import adjustment
from agent.adjustment import Adjustment, Notice
from agent.engine import (
    crio_shared,
    decide,
    early_replies,
    pending_updates,
    placement_file,
    preflight,
    refusal_problems,
    virtual_pods,
)
from agent.engine.drift import DriftRepair
from agent.engine.maintenance import Maintenance
from agent.engine.pending_updates import ContainerUpdate, update_for
from agent.engine.steps import Steps
from agent.engine.view import View
from agent.environment import Environment, Mode
from agent.errors import Refusal
from agent.placement import cpu_requests, lifecycle, strict
from agent.placement.records import CREATED, PROVISIONAL, STARTED, Grant
from agent.plugins.manager import PluginManager
from agent.policy import tuning
from agent.state.transaction import Changes
from agent.workload import Container, Pod, Runtime, Size

if TYPE_CHECKING:
    from agent.engine.operations import Operations

log = logging.getLogger(__name__)


class Created(NamedTuple):
    grant: Grant
    own: ContainerUpdate
    others: list[ContainerUpdate]
    adjustment: Adjustment


class Engine:
    """Its own methods are the runtime's events. Everybody else uses one of its four public parts."""

    def __init__(self, environment: Environment) -> None:
        steps = self._steps = Steps(environment)
        self._environment, self._ledger, self._updates = environment, steps.ledger, steps.updates
        self._drift = DriftRepair(steps)
        self.plugins = PluginManager(environment, steps.store)
        self.view = View(steps, self.plugins)
        self.maintenance = Maintenance(steps, self._drift)

    @cached_property
    def operations(self) -> "Operations":
        from agent.engine.operations import Operations

        return Operations(self._steps, self._drift, self.plugins)

    def close(self) -> None:
        self._steps.store.close()

    # The runtime

    def set_runtime(self, runtime: Runtime) -> None:
        with self._steps.begin():
            self._ledger.note(runtime=runtime)
            changes = self._steps.commit()
        self._steps.apply(changes)

    def synchronize(self, pods: Sequence[Pod], containers: Sequence[Container]) -> list[ContainerUpdate]:
        """For NRI's list of all that Kubernetes has. Returns updates for those in the wrong place."""
        from agent.engine import sync

        steps = self._steps
        with steps.begin() as now:
            updates = sync.synchronize_all(steps, pods, containers, now)
            changes = steps.commit(may_refuse=False)
        standalone = [update_for(steps.plan, grant) for grant in self._ledger.grants.standalone()]
        self._apply_synchronized(changes, updates, standalone)
        refusal_problems.note_synchronized(steps.problem_file, self._ledger, pods)
        return steps.for_reply(updates)

    def adopt(self, containers: Sequence[Container]) -> list[ContainerUpdate]:
        """As `synchronize`, for the running containers that the OCI door has found."""
        from agent.engine import sync

        with self._steps.begin() as now:
            updates = sync.adopt_some(self._steps, containers, now)
            changes = self._steps.commit(may_refuse=False)
        self._apply_synchronized(changes, updates, [])
        return updates

    def _apply_synchronized(
        self, changes: Changes, updates: list[ContainerUpdate], standalone: list[ContainerUpdate]
    ) -> None:
        steps, grants = self._steps, self._ledger.grants
        steps.applier.widen_pod_cpusets(steps.plan, grants.rows.values(), all_pods=True)
        steps.apply(changes)
        steps.applier.write_cpusets(standalone)
        steps.check_host()
        if (updates and grants.pinned) or grants.pod_level:  # such a pod may have been resized unseen
            self._updates.recheck_wanted = True
        for old, new in changes.grants:
            if old and new and _started_unseen(old, new):
                steps.after_unseen_start(new)

    # Containers

    def create(
        self,
        container: Container,
        *,
        check: Callable[[Grant, Adjustment], None] | None = None,
        can_edit_spec: bool = True,
        reply_early: Callable[[Created], None] | None = None,
    ) -> Created:
        """`check` may refuse what the door cannot carry out, before anything is committed."""
        steps, environment = self._steps, self._environment
        container = environment.with_pod_huge_pages(container)
        huge = decide.has_huge_pages(container.size) or decide.has_huge_pages(container.pod.total)
        plugins = None if environment.mode is Mode.SIMULATE else self.plugins
        with steps.recording_refusal(container, "create"), steps.begin(memory=huge) as now:
            container, request = decide.asked(environment, self._ledger, container)
            steps.use_slices_of([container.pod.cgroup])
            has_replied = False
            if reply_early and early_replies.allowed_at_create(steps, self._drift, container, request):
                reply_early(self._created(lifecycle.new_grant(container, request, now), [], Notice()))
                has_replied = True
            grant = decide.creation(
                environment, self._ledger, container, request, now, plugins, can_edit_spec=can_edit_spec
            )
            if check:
                check(grant, self._created(grant, [], Notice()).adjustment)
            self._drift.find_lost_updates()
            # It must not start beside a container that has missed an earlier update.
            has_cpus_apart = grant.request.pinned or bool(grant.request.named_pool)
            updates = [] if has_replied else self._updates.take(steps.plan, grant.id, repeat=has_cpus_apart)
            changes = steps.commit()
        steps.applier.widen_pod_cpusets(steps.plan, [grant])
        steps.apply(changes)
        others = [] if has_replied else self._updates_for_reply(updates, grant.id)
        tell = can_edit_spec and placement_file.is_told(grant, environment.config)
        notice = steps.placement_files.open(steps.plan, self._ledger, grant) if tell else Notice()
        return self._created(grant, others, notice)

    def _created(self, grant: Grant, others: list[ContainerUpdate], notice: Notice) -> Created:
        own = update_for(self._steps.plan, grant)
        return Created(grant, own, others, adjustment.of_grant(grant, own, notice))

    def _grant_of(self, container: Container, now: float) -> Grant | None:
        """In a transaction. Older runtimes leave a container that is being created out of Synchronize."""
        rows = self._ledger.grants.rows
        if container.id not in rows:
            from agent.engine import sync

            sync.adopt_unlisted(self._steps, container, now)
        crio_shared.note(self._ledger, container)
        return rows.get(container.id)

    def created(self, container: Container) -> None:
        with self._steps.begin() as now:
            grant = self._grant_of(container, now)
            if grant:
                lifecycle.advance(self._ledger, grant, CREATED)
            self._updates.note_delivered(container.id)
            changes = self._steps.commit()
        self._steps.apply(changes)
        if grant and grant.cpus and grant.phase == PROVISIONAL:
            self._drift.after_creation()

    def start(self, container: Container, reply_early: Callable[[], None] | None = None) -> None:
        """The one moment at which, on every runtime, the cgroup exists and the workload has not run."""
        steps = self._steps
        with steps.begin() as now:
            grant = self._grant_of(container, now)
            if reply_early and grant and early_replies.allowed_at_start(steps, self._drift, container, grant):
                reply_early()
            if grant:
                self._note_start(grant)
            self._updates.note_delivered(container.id)
            # A runtime loses an update that arrives while the container is being created or started.
            drifted = self._drift.find(container.id, container.cpus)
            changes = steps.commit()
        self._drift.repair(drifted)
        steps.apply(changes)
        if grant is None:
            return
        steps.placement_files.note_start(grant)
        self._drift.after_new_cgroup(container.pod, verify=grant.request.tuned != tuning.NONE)
        if why := steps.applier.finish_start(steps.plan, grant):
            with steps.recording_refusal(container, "start"):
                raise Refusal(why)

    def _note_start(self, grant: Grant) -> None:
        """In a transaction."""
        ledger = self._ledger
        lifecycle.advance(ledger, grant, STARTED)
        # Else a pinned pod stays without quota, or the OCI door takes an empty cgroup for an ended one.
        if grant.cpus or grant.oci:
            virtual_pods.note_by_kernel(self._environment.tree, ledger, [ledger.grants.rows[grant.id]])

    def started(self, container: Container) -> None:
        with self._steps.begin():
            grant = self._ledger.grants.rows.get(container.id)
            # An agent may have died after its early reply.
            if grant and grant.phase != STARTED and early_replies.needs_only_its_cpuset(grant):
                self._note_start(grant)
                self._updates.note_delivered(container.id)
            drifted = self._drift.find(container.id, container.cpus)
            changes = self._steps.commit()
        self._drift.repair(drifted)
        self._steps.apply(changes)
        self._drift.after_new_cgroup(container.pod, verify=self._drift.has_pod_quota_again(container))

    def update(self, container: Container, wanted: Container) -> list[ContainerUpdate]:
        """`wanted` holds what the update asks for. What is zero or empty there stays as it is."""
        try:
            return self._update(container, wanted)
        except Refusal:
            self.update_pod(container.pod)  # the kubelet has written the pod's quota, and never takes it back
            raise

    def _update(
        self, container: Container, wanted: Container, *, has_passed: bool = False
    ) -> list[ContainerUpdate]:
        steps, huge = self._steps, decide.has_huge_pages(wanted.size)
        with steps.recording_refusal(container, "update"), steps.begin(memory=huge) as now:
            before = self._grant_of(container, now)
            self._drift.find_lost_updates()
            resized = before and self._resize(before, container, wanted, has_passed=has_passed)
            steps.settle()
            grant = before and self._ledger.grants.rows[before.id]
            is_retry = bool(before and before.before_resize)
            own = self._own_update(grant, wanted, is_retry=is_retry) if grant else []
            grew = bool(before and resized and resized.cpus & ~before.cpus)
            updates = self._updates.take(steps.plan, container.id, repeat=grew)
            changes = steps.commit()
        if resized:
            self._drift.note_resize(resized)
            steps.applier.widen_pod_cpusets(steps.plan, [resized])
        steps.apply(changes)
        if grant and wanted.size.millicpus:  # the kubelet puts the pod's quota back at any of its resizes
            self._updates.expect_write_in(grant.sandbox)
        return [*own, *self._updates_for_reply(updates, container.id)]

    def _resize(
        self, grant: Grant, container: Container, wanted: Container, *, has_passed: bool
    ) -> Grant | None:
        """None if the update changes nothing that placement goes by."""
        had, size = grant.request, grant.request.size.updated(wanted.size)
        same_cpus = wanted.named_cpus in (0, had.named_cpus)
        same_mems = wanted.named_mems in (0, had.named_mems)
        may_undo_another = grant.unfollowed_resize and wanted.size.millicpus
        if size == had.size and same_cpus and same_mems and not may_undo_another:
            return None
        if has_passed:
            decide.unseen_resize(self._environment, self._ledger, container, size)
            return self._ledger.grants.rows[grant.id]
        named = wanted.named_cpus, wanted.named_mems
        resized = decide.resize(self._environment, self._ledger, container, size, named)
        strict.check(resized, grant)
        preflight.check(self._environment, self._ledger, resized)
        return resized

    def _own_update(self, grant: Grant, wanted: Container, *, is_retry: bool) -> list[ContainerUpdate]:
        """An override costs the container its swap limit, so a shared one gets none without need."""
        plan = self._steps.plan
        own = update_for(plan, grant, unbind=bool(wanted.mems or grant.needs_update))
        if wanted.throttled:  # the kubelet's quota is as good as the one to give back
            own = own._replace(limit=0)
        if grant.request.cgroup_keys and wanted.size != Size():  # the kubelet sends some keys of its own
            return [own._replace(cgroup_keys=grant.request.cgroup_keys)]
        # Before a retry, perhaps only the discarded reply has said that the pool has moved.
        pool_moved = is_retry or self._updates.may_lack_pool(plan, grant)
        needed = grant.request.pinned or grant.needs_update or pool_moved or wanted.cpus or own.mems
        return [own] if own.cpus and needed else []

    def updated(self, container: Container) -> None:
        with self._steps.begin():
            grant = self._ledger.grants.rows.get(container.id)
            if grant:
                self._updates.confirm(grant)
            # containerd sends its whole record with each update, which lacks what was written directly.
            # And an update that the fallback has answered has not brought what was pending.
            is_in_doubt = grant and (grant.oci or grant.gpus_by_hook or grant.needs_update)
            drifted = self._drift.find(container.id) if is_in_doubt else []
            self._updates.note_delivered(container.id)
            changes = self._steps.commit()
        self._drift.repair(drifted)
        self._steps.apply(changes)
        self._drift.after_update(container.pod)

    def stop(self, container_id: str, reply_early: Callable[[], None] | None = None) -> list[ContainerUpdate]:
        steps = self._steps
        with steps.begin() as now:
            was_short = not cpu_requests.fit(self._environment.pools, self._ledger)
            lifecycle.stop(self._ledger, container_id, now)
            steps.settle()
            self._drift.find_lost_updates()
            # The CPUs that it frees may replace another container's offline ones, which changes the updates.
            postponed = steps.has_cpus_to_replace
            updates = [] if postponed else self._updates.take(steps.plan, container_id)
            changes = steps.commit()
        if reply_early and not (updates or postponed) and early_replies.allowed_at_stop(changes):
            reply_early()
        steps.apply(changes)
        carried = self.take_pending_updates() if postponed else steps.for_reply(updates)
        self._drift.expect(carried)
        if carried and was_short:  # if this reply is discarded, they cannot wait for the next event
            self._updates.recheck_wanted = True
        return carried

    def remove(self, container_id: str) -> None:
        with self._steps.begin() as now:
            lifecycle.stop(self._ledger, container_id, now)
            changes = self._steps.commit()
        self._steps.apply(changes)

    # Pods

    def run_pod(self, pod: Pod, *, sandbox_runs: bool = False) -> None:
        if sandbox_runs:  # the answer is kept, and no runtime waits for this event
            self._environment.is_virtual(pod)
        with self._steps.begin():
            lifecycle.run_pod(self._ledger, pod)
            changes = self._steps.commit()
        self._steps.apply(changes)
        self.plugins.expect(pod)
        self._drift.after_new_cgroup(pod)

    def update_pod(self, pod: Pod) -> None:
        """The kubelet has just written the pod's cgroup, or is about to."""
        self._drift.after_update(pod)
        self._updates.expect_write_in(pod.sandbox)

    def stop_pod(self, pod: Pod) -> None:
        with self._steps.begin() as now:
            lifecycle.stop_pod(self._ledger, pod, now)
            changes = self._steps.commit()
        self._steps.apply(changes)
        refusal_problems.note_ended(self._steps.problem_file, self._ledger, pod)

    def remove_pod(self, pod: Pod) -> None:
        with self._steps.begin() as now:
            lifecycle.remove_pod(self._ledger, pod, now)
            changes = self._steps.commit()
        self._steps.apply(changes)
        refusal_problems.note_ended(self._steps.problem_file, self._ledger, pod)

    # Requests and replies that went wrong

    def missed_create(self, container: Container, *, exists: bool) -> None:
        """The fallback has answered for the agent, so this container has not got what it was granted."""
        from agent.engine import sync

        known = self._ledger.grants.rows.get(container.id)
        if known and known.oci:
            return  # the other door has seen to it
        with self._steps.begin() as now:
            lifecycle.stop(self._ledger, container.id, now, seen=False)
            if exists:
                sync.adopt_from_fallback(self._environment, self._ledger, container, now)
            changes = self._steps.commit()
        self._steps.apply(changes)

    def missed_update(self, container: Container, wanted: Container) -> None:
        """The fallback has refused this update for the agent, which may have granted it too late."""
        with self._steps.begin():
            grant = self._ledger.grants.rows.get(container.id)
            if grant and grant.request.size.updated(wanted.size) == grant.request.size != container.size:
                decide.cancel_resize(self._ledger, grant)
            changes = self._steps.commit()
        self._steps.apply(changes)
        self.update_pod(container.pod)

    def passed_update(self, container: Container, wanted: Container) -> None:
        """The fallback has let this update through, so it is too late to refuse it."""
        self.lost_reply(self._update(container, wanted, has_passed=True))

    def failed_update(self, container_id: str) -> None:
        """The runtime has failed at an update, and may have carried out part of it."""
        with self._steps.begin():
            if grant := self._ledger.grants.rows.get(container_id):
                decide.cancel_resize(self._ledger, grant)
            changes = self._steps.commit()
        self._steps.apply(changes)

    def lost_reply(self, updates: Sequence[ContainerUpdate] = ()) -> None:
        """These updates, and perhaps an earlier agent's, have not reached the runtime."""
        with self._steps.begin():
            self._updates.note_lost(updates)
            changes = self._steps.commit()
        self._steps.apply(changes)

    # Updates for other containers

    def take_pending_updates(self, own: str = "", *, repeat: bool = False) -> list[ContainerUpdate]:
        """They count as sent from here on. `own` and `repeat` are as for `UpdateTracker.take`."""
        with self._steps.begin():
            updates = self._updates.take(self._steps.plan, own, repeat=repeat)
            changes = self._steps.commit()
        self._steps.apply(changes)
        return self._steps.for_reply(updates)

    def write_updates(self, updates: Sequence[ContainerUpdate], *, also_by_nri: bool = False) -> None:
        """For a door with no reply to carry them. Under NRI, the runtime's own record has to follow."""
        self._steps.applier.write_cpusets(updates)
        if not (updates and also_by_nri):
            return
        with self._steps.begin():
            rows, ids = self._ledger.grants.rows, (key for update in updates for key in update.ids)
            pending_updates.mark(
                self._ledger, [key for key in ids if key in rows and not rows[key].moves_directly]
            )
            changes = self._steps.commit()
        self._steps.apply(changes)

    def apply_for_hook(self, created: Created, *, tell_systemd: bool) -> str:
        """Writes a new container's cpuset and device rules. Returns how its cpuset still differs."""
        return self._steps.applier.apply_for_hook(created.grant, created.own, tell_systemd=tell_systemd)

    def _updates_for_reply(self, updates: list[ContainerUpdate], own: str) -> list[ContainerUpdate]:
        """The apply step may have found that the slices cannot be narrowed. Then more have to move."""
        carried = self._steps.for_reply(updates)
        if self._updates.pools_moved(self._steps.plan):
            carried = self.take_pending_updates(own, repeat=True)
        self._drift.expect_unless_confirmed(carried, own)
        return carried


def _started_unseen(old: Grant, new: Grant) -> bool:
    same_grant = old.since == new.since
    return same_grant and bool(old.cpus) and old.phase != STARTED and new.phase == STARTED
