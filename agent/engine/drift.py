"""Drift repair: finds where the kernel differs from the plan, although the plan has not changed.

Runtimes lose updates, and the kubelet, systemd and operators write the same files as bayplan.
"""

import time
from typing import NamedTuple

from agent.cgroups import quotas
from agent.cgroups.tree import CPUS
from agent.engine import kernel_cpusets, pending_updates
from agent.engine.pending_updates import ContainerUpdate
from agent.engine.steps import Steps
from agent.placement.records import STARTED, Grant
from agent.policy import tuning
from agent.topology.cpulist import Mask
from agent.workload import Container, Pod

# The kubelet gives up on a call to the runtime after two minutes.
_RESIZE_SECONDS = 130


class Drifted(NamedTuple):
    grant: Grant
    update: ContainerUpdate  # which puts it right
    report: str = ""  # what was wrong, if that was somebody else's doing


class DriftRepair:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._grants, self._tree = steps, steps.ledger.grants, steps.environment.tree
        self._resized: dict[str, float] = {}  # when, by sandbox
        self._expected: list[ContainerUpdate] = []  # from the last reply, until they are checked
        self._carrier = ""  # the container whose creation or update that was; empty for a stop

    def expect(self, updates: list[ContainerUpdate]) -> None:
        """No event follows a stop to say that its reply was used. A later plugin's error discards it."""
        self._expected, self._carrier = updates, ""

    def expect_unless_confirmed(self, updates: list[ContainerUpdate], container_id: str) -> None:
        """For the reply to a creation or an update, which the kubelet repeats if it is discarded.

        Named pools and units cannot wait for that: the next reply would mix their old and their new CPUs.
        """
        rows = self._steps.ledger.named_pools.rows
        if updates and (rows or self._grants.by_unit):
            self._expected, self._carrier = updates, container_id
            # The slices have been narrowed already, and so those that are widened have too few CPUs.
            if self._grants.widened or any(row.widened for row in rows.values()):
                self._steps.updates.recheck_wanted = True

    @property
    def expects_updates(self) -> bool:
        return bool(self._expected)

    def find_lost_updates(self) -> None:
        """In a transaction: asks the kernel about one container of each expected update."""
        updates, rows = self._expected, self._grants.rows
        if not updates:
            return
        self._expected = []
        if self._carrier and self._carrier not in self._steps.ledger.node_state.open_replies:
            return
        for update in updates if self._steps.environment.applies else ():
            running = (rows[key] for key in update.ids if key in rows and rows[key].phase == STARTED)
            grant = next(running, None)
            if grant and kernel_cpusets.difference(self._tree, grant, update):
                self._steps.updates.note_lost(updates)
                return

    def find(self, container_id: str, reported: Mask = 0) -> list[Drifted]:
        """In a transaction: marks the container for an update if its cpuset has drifted.

        `reported` is the runtime's word for its CPUs, which counts where there is no cgroup to ask.
        """
        steps, grant = self._steps, self._grants.rows.get(container_id)
        if grant is None or not steps.environment.applies or grant.virtual:
            return []
        update = pending_updates.update_for(steps.plan, grant)
        if difference := kernel_cpusets.difference(self._tree, grant, update):
            pending_updates.mark(steps.ledger, [grant.id])
            return [Drifted(grant, update, difference)]
        reported_wrong = update.cpus and reported not in (0, update.cpus)
        if reported_wrong and not self._tree.mask(grant.cgroup, CPUS):
            pending_updates.mark(steps.ledger, [grant.id])
        return []

    def find_all(self) -> list[Drifted]:
        """In a transaction, as `find`."""
        steps, found = self._steps, []
        resizing = self._close_stale_resizes()
        open_replies = steps.ledger.node_state.open_replies
        steps.updates.note_failed_replies(*open_replies.keys() - self._grants.provisional.keys())
        pools_are_moving = steps.updates.any_pending(steps.plan)
        running = [g for g in self._grants.rows.values() if g.phase == STARTED and g.sandbox not in resizing]
        for grant in running:
            expected = grant.needs_update or (pools_are_moving and steps.plan.group(grant).follows_pool)
            found += [each._replace(report="") if expected else each for each in self.find(grant.id)]
        return found

    def repair(self, drifted: list[Drifted], *, report: bool = False) -> None:
        """After the commit. The runtime is told too, by the marks, or it would bring the old cpuset back."""
        self._steps.applier.write_cpusets([each.update for each in drifted])
        for each in drifted:
            if report and each.report:
                self._steps.event_log.add_repair(f"{each.report}, and was set again", each.grant)

    def note_resize(self, grant: Grant) -> None:
        pinned = {each.sandbox for each in self._grants.pinned.values()}
        self._resized = {sandbox: when for sandbox, when in self._resized.items() if sandbox in pinned}
        self._resized[grant.sandbox] = time.monotonic()

    def _close_stale_resizes(self) -> set[str]:
        """Returns the sandboxes with a recent resize, whose cpusets the runtime may be writing right now."""
        unfinished = [grant for grant in self._grants.pinned.values() if grant.before_resize]
        oldest = time.monotonic() - _RESIZE_SECONDS
        recent = {sandbox for sandbox, when in self._resized.items() if when > oldest}
        for grant in unfinished:
            if grant.sandbox not in recent:  # the runtime has failed at it, and the kubelet still wants it
                self._steps.updates.confirm(grant)
        return {grant.sandbox for grant in unfinished} & recent

    def after_creation(self) -> None:
        """A pinned container's new cgroup may have undone the tuning of others."""
        any_tuned = any(grant.request.tuned != tuning.NONE for grant in self._grants.pinned.values())
        if any_tuned or self._steps.applier.failures:
            self._steps.write_host()

    def after_new_cgroup(self, pod: Pod, *, verify: bool = False) -> None:
        """On v2 a sidecar that overlaps a partition, however briefly, leaves it invalid. On v1 any new cpuset
        balances its CPUs. And a slice that was made anew has lost its list.
        """
        if verify or self._slice_is_too_wide(pod) or pod.sandbox in self._grants.virtual:
            self._steps.write_host(verify=True)
        elif self._may_break_isolation(pod):
            self._steps.write_host()

    def affects_others(self, pod: Pod) -> bool:
        """Whether `after_new_cgroup` has anything to write for an untuned container of an ordinary pod."""
        return self._slice_is_too_wide(pod) or self._may_break_isolation(pod)

    def _may_break_isolation(self, pod: Pod) -> bool:
        return any(
            (self._tree.version == 1 or grant.sandbox == pod.sandbox) and grant.request.tuned.private
            for grant in self._grants.pinned.values()
        )

    def has_pod_quota_again(self, started: Container) -> bool:
        """The kubelet writes it in the resize of a container that is down, which no event may report."""
        others = (grant for grant in self._grants.placed_in_pod(started.pod.uid) if grant.id != started.id)
        was_lifted = self._steps.environment.applies and any(grant.cpus for grant in others)
        return was_lifted and quotas.read(self._tree, started.pod.cgroup).microseconds > 0

    def after_update(self, pod: Pod) -> None:
        """The kubelet has rewritten the pod's quota, and a partition can now grow onto its new CPUs."""
        is_virtual = pod.sandbox in self._grants.virtual  # Kata has written its sandbox's cpuset
        if is_virtual or self._grants.any_pinned_in(pod.sandbox) or self._steps.applier.failures:
            self._steps.write_host(verify=True)

    def _slice_is_too_wide(self, pod: Pod) -> bool:
        plan = self._steps.plan
        if not plan.off_slices or pod.cgroup.rpartition("/")[0] not in plan.slices:
            return False
        return bool(self._tree.effective(pod.cgroup, CPUS) & plan.off_slices)
