"""The steps around each event's decision: begin, commit, apply and reply.

with steps.begin() as now:
    ...                          # decide: change the ledger, and nothing else
    changes = steps.commit()
steps.apply(changes)             # make the host follow the plan
return steps.for_reply(updates)
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator

from agent.cgroups import slices
from agent.engine import apply, memory_check, pending_updates, refusal_problems, restored
from agent.engine.event_log import EventLog
from agent.engine.pending_updates import ContainerUpdate, UpdateTracker
from agent.engine.placement_file import PlacementFiles
from agent.engine.problem_file import ProblemFile
from agent.environment import Environment, Mode
from agent.errors import NoRoom, Refusal
from agent.placement import hotplug, lifecycle, refusals
from agent.placement.groups import Plan
from agent.placement.records import STARTED, Grant, container_key
from agent.problem import Problem, Reason, Unmet
from agent.state import transaction
from agent.state.transaction import Changes
from agent.state.undo import Record
from agent.topology.cpulist import Mask
from agent.workload import Container

log = logging.getLogger(__name__)


class Steps:
    def __init__(self, environment: Environment) -> None:
        paths, observing = environment.paths, environment.mode is Mode.OBSERVE
        self.environment = environment
        self.store = transaction.open_store(paths.state_dir, paths.run_dir, observing=observing)
        environment.clock.store()
        self.ledger = self.store.ledger
        self.door_problems: dict[str, Problem] = {}
        self.updates = UpdateTracker(self.ledger)
        self.event_log = EventLog(environment.mode)
        self.problem_file = ProblemFile(environment)
        self.grants_lacking_nothing: dict[str, Grant] = {}  # when the list of problems was last made
        self.placement_files = PlacementFiles(environment.run_dir)
        self.applier = apply.applier_for(environment, self.ledger, self.event_log)
        self._applied = self.updates.earlier = self.plan
        self.systemd_failures: dict[str, tuple[Record, str]] = {}  # by the file that it was to be told of
        # The online CPUs for which the grants, and the host, were last checked.
        self._online_of_grants: Mask = 0
        self._online_of_host: Mask = 0
        if self.ledger.node_state.boot != environment.boot:
            with self.begin() as now:
                lifecycle.reboot(self.ledger, environment.boot, now)
                changes = self.commit()
            self.apply(changes)

    @property
    def plan(self) -> Plan:
        return self.ledger.plan(self.environment.pools)

    @property
    def is_applied(self) -> bool:
        """Whether the host has been made to follow the plan as it is now."""
        return self.plan is self._applied

    @contextlib.contextmanager
    def begin(self, *, memory: bool = False) -> Iterator[float]:
        """Opens a transaction, and yields the time. `memory` has the huge pages counted anew."""
        now = self.environment.now()
        self.environment.refresh(memory=memory)
        if self._is_current:
            self._follow_hotplug()
            grants = self.ledger.grants
            self._note_restored((*grants.provisional.values(), *grants.pinned.values()))
            self.follow_configuration()
        with self.store.transaction():
            if self.ledger.node_state.boot == self.environment.boot:  # each boot has a clock of its own
                lifecycle.expire(self.ledger, now)
            if self.ledger.node_state.slices and not self._may_use_slices:
                self.ledger.note(slices=())
            yield now

    def settle(self) -> None:
        """In a transaction. A commit does this too, but an event that sends updates needs it before those."""
        if moved := lifecycle.settle(self.environment.pools, self.ledger):
            pending_updates.mark(self.ledger, moved)

    def commit(self, *, may_refuse: bool = True) -> Changes:
        if self.ledger.has_changes:
            if self._is_current:
                self.settle()
            self.updates.note_failed_replies()
            self.updates.mark_widened(self._applied, self.plan)
        changes = self.store.commit(may_refuse=may_refuse)
        self.event_log.add_changes(changes.grants)
        for name, old in changes.named_pools.items():
            self.event_log.add_pool_change(name, old, self.ledger.named_pools.cpus(name))
        return changes

    def apply(self, changes: Changes) -> None:
        """After a commit. The host is written only if the plan has changed."""
        if changes is transaction.NO_CHANGES:
            return
        plan, earlier = self.plan, self._applied
        self._applied = self.updates.earlier = plan
        other_writes = plan is not earlier and plan.asks_other_host_writes(earlier)
        if other_writes or self._moves_virtual_pod(changes, plan_changed=plan is not earlier):
            self.write_host()
        if plan is not earlier:
            self.placement_files.refresh(self.plan, self.ledger)
        else:
            self.placement_files.refresh_changed(self.plan, self.ledger, changes)

    def _moves_virtual_pod(self, changes: Changes, *, plan_changed: bool) -> bool:
        """Its cpuset depends on which containers it has, and the plan has no row for a shared one."""
        if plan_changed and self.ledger.grants.virtual:
            return True
        return any((old and old.virtual) or (new and new.virtual) for old, new in changes.grants)

    def for_reply(self, updates: Iterable[ContainerUpdate]) -> list[ContainerUpdate]:
        """Those that a reply can carry, and safely. The others are written here instead."""
        rows, carried, direct = self.ledger.grants.rows, [], []
        for update in updates:
            if rows[update.ids[0]].moves_directly:
                direct.append(update)
            else:
                carried.append(update)
        self.applier.write_cpusets(direct)
        return carried

    @contextlib.contextmanager
    def recording_refusal(self, container: Container, event: str) -> Iterator[None]:
        """Keeps a refusal for `explain`, in a transaction of its own since the event's is rolled back."""
        try:
            yield
        except Refusal as refusal:
            now, crowded = self.environment.now(), isinstance(refusal, NoRoom)
            key = container_key(container.pod.uid, container.name)
            earlier = self.ledger.refusals.rows.get(key)
            with self.store.transaction():
                refusals.note(self.ledger, container, event, str(refusal), now, crowded)
                changes = self.commit()
            self.apply(changes)
            row = self.ledger.refusals.rows[key]
            self.event_log.add_refusal(row, earlier, container.id)
            refusal_problems.note_refusal(self.problem_file, row, container.pod)
            raise

    def write_host(self, *, verify: bool = False) -> None:
        """`verify` also reads what should be right already."""
        self.applier.converge(self.plan, verify=verify)
        if self.ledger.node_state.slices and not self.applier.can_narrow_slices:
            log.warning("the QoS slices cannot be narrowed, so each shared container gets an update instead")
            with self.store.transaction():
                self.ledger.note(slices=())
                changes = self.commit()
            self.apply(changes)

    def check_host(self) -> None:
        """Trusts nothing that an earlier run has written."""
        self._note_restored(self.ledger.grants.rows.values())
        self._online_of_host = self.environment.pools.machine.online
        self.write_host(verify=True)
        self.placement_files.refresh(self.plan, self.ledger)

    def after_unseen_start(self, grant: Grant) -> None:
        """Sets its real-time policy, as a start event would have. It is too late for a refusal."""
        why = self.applier.set_realtime(grant)
        if not why:
            return
        log.error("%s: %s", grant.label, why)
        with contextlib.suppress(Refusal), self.store.transaction():
            row = self.ledger.grants.rows[grant.id]
            request = row.request.lacking(Unmet(Reason.HOST_WRITE_FAILED, why))
            self.ledger.grants.put(row.id, row._replace(request=request))
            self.commit()

    def _note_restored(self, grants: Iterable[Grant]) -> None:
        """In a transaction of its own, and before a grant that was never confirmed can expire."""
        found = restored.running(self.environment.tree, grants, self.environment.now())
        if not found:
            return
        try:
            with self.store.transaction():
                for grant in found:
                    lifecycle.advance(self.ledger, grant, STARTED)
                changes = self.commit()
        except Refusal:  # the checkpoint cannot be written, and the next event tries again
            return
        self.apply(changes)
        for grant in {each.id: each for each in found}.values():
            self.placement_files.note_start(grant)
            self.after_unseen_start(grant)

    def use_slices_of(self, pod_cgroups: Iterable[str]) -> None:
        """In a transaction: adds the QoS slices that go with these pods to the plan."""
        if not self._may_use_slices:
            return
        before = self.ledger.node_state.slices
        found = set(before)
        one_for_each_parent = {cgroup.rpartition("/")[0]: cgroup for cgroup in pod_cgroups}
        for parent, cgroup in one_for_each_parent.items():
            if parent not in found and not slices.are_all_below(parent, found):
                found.update(slices.of_qos(self.environment.tree, cgroup))
        if len(found) > len(before):
            self.ledger.note(slices=tuple(sorted(found)))

    @property
    def _may_use_slices(self) -> bool:
        return self.environment.config.cpu.shared_by == "slices" and self.applier.can_narrow_slices

    @property
    def _is_current(self) -> bool:
        """Whether the grants are those of the containers that exist."""
        state = self.ledger.node_state
        return state.synchronized and state.boot == self.environment.boot

    @property
    def has_cpus_to_replace(self) -> bool:
        return self._is_current and hotplug.is_due(self.environment.pools, self.ledger)

    def _follow_hotplug(self) -> None:
        """The online CPUs may have changed with no udev to say so, and while no agent ran."""
        pools = self.environment.pools
        is_new = pools.machine.online != self._online_of_grants
        self._online_of_grants = pools.machine.online
        if self.has_cpus_to_replace or (is_new and hotplug.has_split_cores(pools, self.ledger)):
            self._repair_grants()
        if is_new and self.updates.any_pending(self.plan):
            self.applier.widen_pod_cpusets(self.plan, self.ledger.grants.rows.values())
        if pools.machine.online != self._online_of_host:
            self.check_host()

    def follow_configuration(self) -> None:
        """In a transaction of its own, since the pools have changed whether or not the event is refused."""
        if self.ledger.is_settled(self.environment.pools) or not self._is_current:
            return
        with self.store.transaction():
            self.settle()
            changes = self.commit()
        self.apply(changes)

    def _repair_grants(self) -> None:
        """In a transaction of its own, so that neither it nor the event that follows can undo the other."""
        pools = self.environment.pools
        measured = memory_check.for_moves(self.environment, self.ledger, hotplug.affected(pools, self.ledger))
        try:
            with self.store.transaction():
                with pending_updates.marking_moves(self.ledger):
                    moved = hotplug.run(measured, self.ledger)
                changes = self.commit()
        except Refusal:  # the checkpoint cannot be written, and the next event tries again
            return
        self.apply(changes)
        for grant in moved:
            log.warning("%s: %s", grant.label, grant.why.hotplug_problem or grant.why.notes[-1])
