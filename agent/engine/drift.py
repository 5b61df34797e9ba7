"""Sees to it that the kernel has what the ledger says: when a container starts, and whenever asked."""

import logging
import time
from collections.abc import Iterable

from agent.cgroups import paths, v1
from agent.cgroups.tree import CPUS
from agent.engine import cpusets, updates
from agent.engine.store import Store
from agent.halt import halt
from agent.host import threads
from agent.placement import lifecycle
from agent.placement.records import STARTED, Grant
from agent.topology.cpulist import Mask
from agent.workload import Pod

# The kubelet gives up on a call to the runtime after two minutes.
_RESIZE_SECONDS = 130

log = logging.getLogger(__name__)


class DriftRepair:
    def __init__(self, store: Store) -> None:
        self._books, self._ledger, self._tree = store, store.ledger, store.tuner.tree
        self._resized: dict[str, float] = {}  # when, by sandbox

    def mend(self, grant: Grant, reported: Mask = 0) -> str:
        """Within an event. Returns what was wrong with the container's cpuset.

        `reported` is the runtime's word for it, which counts where there is no cgroup to ask.
        """
        if self._books.observing:
            return ""
        order = updates.for_one(self._books.environment.pools, self._ledger, grant)
        if difference := cpusets.difference(self._tree, grant, order):
            self._books.write([order])
            self._books.mark_needs_update(grant)
        elif order.cpus and reported not in (0, order.cpus) and not self._tree.mask(grant.cgroup, CPUS):
            self._books.mark_needs_update(grant)
        return difference

    def note_resize(self, grant: Grant) -> None:
        pinned = {each.sandbox for each in self._ledger.grants.pinned.values()}
        self._resized = {key: when for key, when in self._resized.items() if key in pinned}
        self._resized[grant.sandbox] = time.monotonic()

    def make_room(self, grants: Iterable[Grant]) -> None:
        """On cgroup v1, lets the runtime give these containers the CPUs that are theirs or may become so."""
        if self._tree.version == 1 and not self._books.observing:
            pools, pods, cpus = self._books.environment.pools, set(), self._books.environment.pools.ordinary
            for grant in (grant for grant in grants if "kubepods" in grant.pod_cgroup):
                pods.update(paths.lineage(grant.pod_cgroup))
                cpus |= lifecycle.cpuset(pools, self._ledger, grant)
            for path in v1.widen(self._tree, sorted(pods), cpus):
                self._books.tuner.note_repair(f"{path} lacked what its containers need, and was widened")

    def mend_all(self) -> None:
        """Within an event."""
        store, grants = self._books, self._ledger.grants
        # In a resize, the runtime may be at work on the pod's cpusets this very moment.
        pending = [grant for grant in grants.pinned.values() if grant.before_resize]
        recent = {key for key, when in self._resized.items() if when > time.monotonic() - _RESIZE_SECONDS}
        resizing = {grant.sandbox for grant in pending} & recent
        for grant in pending:
            if grant.sandbox not in resizing:  # the runtime has failed at it, and the kubelet still wants it
                lifecycle.confirm(self._ledger, grant)
        moving = store.owes_orders
        for grant in [g for g in grants.rows.values() if g.phase == STARTED and g.sandbox not in resizing]:
            expected = grant.needs_update or (moving and lifecycle.follows_pool(grant))
            if (difference := self.mend(grant)) and not expected:
                store.tuner.note_repair(f"{difference}, and was set again", grant)

    def after_new_cgroup(self, pod: Pod, *, thorough: bool = False) -> None:
        """On v2 a sidecar that overlaps a partition, however briefly, leaves it invalid. On v1 any new cpuset
        balances its CPUs. And a slice that was made anew has lost its list.
        """
        grants = self._ledger.grants
        under_slice = pod.cgroup.rpartition("/")[0] in self._ledger.node_state.slices
        if thorough or (under_slice and grants.held and self._tree.effective(pod.cgroup, CPUS) & grants.held):
            self._books.apply(thorough=True)
        elif any(
            grant.request.tuned.private and (self._tree.version == 1 or grant.sandbox == pod.sandbox)
            for grant in grants.pinned.values()
        ):
            self._books.apply()

    def clear_for_start(self, grant: Grant) -> str:
        """Returns why the container must not run, if it lacks any tuning that it asked for."""
        if self._books.observing:
            return ""
        asked, tree = grant.request.tuned, self._tree
        needs_cgroup = (asked.private or asked.realtime.policy) and tree.exists(grant.pod_cgroup)
        if needs_cgroup and not tree.exists(grant.cgroup):
            return f"it has no cgroup at {grant.cgroup} to tune; use a runtime class that makes one"
        failure = self._books.tuner.failures.get(grant.id)
        why = f"{failure}; look for another program that tunes its CPUs" if failure else ""
        why = why or cpusets.shortfall(tree, self._books.environment.pools, grant) or self.schedule(grant)
        # CRI-O only logs a refusal.
        if (
            why
            and self._ledger.node_state.runtime.is_crio
            and (error := halt(tree.process_lists(grant.cgroup)))
        ):
            log.error("%s: cannot keep it from running: %s", grant.label, error)
        return why

    def schedule(self, grant: Grant) -> str:
        """The workload inherits the policy. Commands that are run in the container later do not."""
        if self._books.observing:
            return ""
        try:
            if (realtime := grant.request.tuned.realtime).policy and self._tree.exists(grant.cgroup):
                threads.schedule(self._tree.threads(grant.cgroup), realtime)
        except OSError as error:
            return f"realtime cannot be set: {error.strerror}; use a kernel without CONFIG_RT_GROUP_SCHED"
        return ""
