"""What the runtime has yet to be told, so that containers are where the plan says. No I/O.

An update can only ride on a reply, and a runtime may throw a reply away. So four things are stored, and only
this module decides on them:

NodeState.sent          The pools' cpusets as last sent. If the plan has others, their members need them.
Grant.needs_update      This container needs one by itself: its group has moved, or its cpuset has drifted.
NodeState.open_replies  Creations and updates whose reply has carried updates, and that have not been seen to
                        succeed. If one fails or comes again, all that it has carried is pending once more.
NodeState.unconfirmed   Containers whose own update went with such a reply. They also get it again with each
                        pinned creation, which cannot wait to find out.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from agent.placement import gpu_nodes, groups
from agent.placement.groups import Plan
from agent.placement.ledger import Ledger
from agent.placement.records import PROVISIONAL, Grant, PoolCpusets
from agent.policy.settings import SHARED
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine
from agent.workload import Container


class ContainerUpdate(NamedTuple):
    """The same settings for several containers. An empty set leaves theirs as it is."""

    ids: Sequence[str]
    cpus: Mask
    mems: Mask = 0
    unthrottle: bool = False
    cgroup_keys: Mapping[str, str] = {}
    # What stands for no quota. Zero cannot replace one, but crun before 1.8.4 fails at -1 on cgroup v1.
    no_quota: int = 0
    limit: int = 0  # the millicpus of a quota to give back

    def is_met_by(self, container: Container, machine: Machine) -> bool:
        """A container with an empty list has all that the machine has."""
        return (
            self.cpus in (0, container.cpus or machine.online)
            and self.mems in (0, container.mems or machine.memory_nodes)
            and not (self.unthrottle and container.throttled)
            and not (self.limit and not container.throttled)
        )


def listed_cpus(plan: Plan, grant: Grant) -> Mask:
    """What the container's own cgroup should list. Its slice may take the pinned CPUs out of that."""
    if grant.keeps_cpuset:
        return 0
    if grant.phase != PROVISIONAL and "plus_shared" in grant.request.left_to_runtime and grant.cpus:
        # Until the CPUs that CRI-O has added are known, any list from here would take them away.
        return plan.listed(grant) | grant.crio_shared_cpus if grant.crio_shared_cpus else 0
    return plan.listed(grant)


def update_for(plan: Plan, grant: Grant, *, unbind: bool = False) -> ContainerUpdate:
    """`unbind` is for a container that may be on memory nodes that are not bayplan's choice."""
    cpus, every_node = listed_cpus(plan, grant), plan.pools.machine.memory_nodes
    mems = gpu_nodes.cpuset_mems(plan.pools.machine, grant) or grant.request.named_mems
    if unbind and cpus and not mems:
        mems = every_node  # to a runtime, an empty list means "no change"
    if grant.virtual:  # Kata would bind the memory of the whole pod
        mems = 0
    no_quota, limit = -1 if grant.had_quota else 0, grant.limit_to_give_back
    return ContainerUpdate((grant.id,), cpus, mems, grant.unthrottled, no_quota=no_quota, limit=limit)


def mark(ledger: Ledger, container_ids: Iterable[str]) -> None:
    for container_id in container_ids:
        if grant := ledger.grants.rows.get(container_id):
            ledger.grants.put(container_id, grant._replace(needs_update=True))


@contextlib.contextmanager
def marking_moves(ledger: Ledger, own: str = "") -> Iterator[None]:
    """Marks each container whose group the block moves. `own` is moved by the reply to this event."""
    rows = ledger.grants.rows
    touched_earlier = {key: rows[key] for key in ledger.grants.before if key in rows}
    try:
        yield
    finally:
        for key, old in list(ledger.grants.before.items()):
            if (was := touched_earlier.get(key, old)) and key in rows:
                _note_change(ledger, was, rows[key], is_own=key == own)


def _note_change(ledger: Ledger, old: Grant, new: Grant, *, is_own: bool) -> None:
    if old.unthrottled and not (new.unthrottled or new.has_no_limit):
        ledger.grants.put(new.id, new._replace(needs_quota=True, had_quota=True))
    if is_own:  # if its resize fails, it must not stay on CPUs that it has given up, a pool's included
        leaves_pool = new.placement.is_exclusive and not old.placement.is_exclusive
        moved = new.before_resize is not None and (
            leaves_pool or bool(old.exclusive_cpus & ~new.exclusive_cpus) or _has_other_part(old, new)
        )
    else:
        moved = groups.group_of(old).location != groups.group_of(new).location
        moved |= old.unthrottled != new.unthrottled or _has_other_part(old, new)
    if moved:
        mark(ledger, [new.id])


def _has_other_part(old: Grant, new: Grant) -> bool:
    """Of the CPUs that containers share: another pool, or another unit."""
    return groups.requests_on(old) != groups.requests_on(new)


class UpdateTracker:
    """Hands pending updates to replies, and follows whether they arrive. Changes need a transaction."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._grants = ledger, ledger.grants
        # Another program is about to write a pinned pod's cgroups, and will not say when it has.
        self.recheck_wanted = False
        self.earlier: Plan | None = None  # the plan from before the open event
        # Virtual containers whose update was lost. No cgroup of theirs shows whether it has come since.
        self._lost_virtual: set[str] = set()

    def any_pending(self, plan: Plan) -> bool:
        if self._grants.needing_update:
            return True
        return self.pools_moved(plan) and bool(self._for_members(plan, skip=()))

    def any_for_runtime(self, plan: Plan) -> bool:
        """Whether a pending update has to be carried by a reply."""
        members = self._for_members(plan, skip=()) if self.pools_moved(plan) else []
        ids = [*self._grants.needing_update, *(update.ids[0] for update in members)]
        return not all(self._grants.rows[key].moves_directly for key in ids)

    def pools_moved(self, plan: Plan) -> bool:
        return self._ledger.node_state.sent != plan.pool_cpusets

    def may_lack_pool(self, plan: Plan, own: Grant) -> bool:
        """Whether the event's own container may list other CPUs than its pool has. `take` leaves it out."""
        state, repeats = self._ledger.node_state, self.must_repeat(own.id)
        if own.slice not in plan.slices:
            return repeats or self.pools_moved(plan)
        may_have = [state.sent, *(state.open_replies.values() if repeats else ())]
        return any(each.below_slices != plan.pool_cpusets.below_slices for each in may_have)

    def must_repeat(self, own: str) -> bool:
        """A container must not reach the CPUs of its open resize ahead of those that have to leave them."""
        return any(
            key != own and key in self._grants.needing_update for key in self._ledger.node_state.open_replies
        )

    def take(self, plan: Plan, own: str = "", *, repeat: bool = False) -> list[ContainerUpdate]:
        """All that are pending, noted as sent. The event's `own` container is left out.

        `repeat` adds those that have been sent already, in case their reply was thrown away.
        """
        ledger, rows, updates = self._ledger, self._grants.rows, []
        self.note_failed_replies(own)
        unconfirmed, sent = ledger.node_state.unconfirmed, ledger.node_state.sent
        repeat = repeat or self.must_repeat(own)
        singles = self._grants.needing_update.union(unconfirmed if repeat else ()) - {own}
        for grant in [rows[key] for key in sorted(singles) if key in rows]:
            updates.append(update_for(plan, grant, unbind=True))
            self._grants.put(grant.id, grant._replace(needs_update=False))
            self.expect_write_in(grant.sandbox)
        if singles:
            ledger.note(unconfirmed=tuple(sorted(singles.union(unconfirmed) & rows.keys())))
        if repeat or self.pools_moved(plan):
            updates += self._for_members(plan, skip=singles | {own}, repeat=repeat)
            ledger.note(sent=plan.pool_cpusets)
        updates = [update for update in updates if update.cpus]
        if updates and own in rows:
            ledger.note(open_replies={**ledger.node_state.open_replies, own: sent})
        return updates

    def mark_widened(self, earlier: Plan, plan: Plan) -> None:
        """Any event may make a group leave its NUMA nodes or return to them, while its pool stays."""
        if plan.widened != earlier.widened and plan.cpusets[SHARED] == earlier.cpusets[SHARED]:
            changed = (plan.widened ^ earlier.widened) & earlier.groups.keys()
            own_groups = self._grants.container_groups
            mark(self._ledger, [key for key, group in own_groups.items() if group.key in changed])

    def confirm(self, grant: Grant) -> None:
        """The runtime has put the container where the plan says, and has finished any resize."""
        if grant.before_resize:  # which has brought the kubelet's own quota, and its true size
            grant = grant._replace(before_resize=None, needs_quota=False, unfollowed_resize="")
        is_still_due = grant.needs_update and grant.id in self._lost_virtual
        self._lost_virtual.discard(grant.id)
        self._grants.put(grant.id, grant._replace(needs_update=is_still_due))

    def note_delivered(self, container_id: str) -> None:
        """This container's creation or update has gone through, and with it the updates in its reply."""
        state = self._ledger.node_state
        if container_id in state.open_replies:
            self._ledger.note(open_replies={k: v for k, v in state.open_replies.items() if k != container_id})
        if state.unconfirmed and not self._ledger.node_state.open_replies:
            self._ledger.note(unconfirmed=())

    def note_failed_replies(self, *repeated: str) -> None:
        """A request has failed if its container is gone, or if the runtime has `repeated` it."""
        state = self._ledger.node_state
        if not state.open_replies:
            return
        sent, still_open = state.sent, {}
        for container_id, earlier in state.open_replies.items():
            if container_id in self._grants.rows and container_id not in repeated:
                still_open[container_id] = earlier
            else:  # it may have failed before or after the runtime has carried out the updates
                sent = PoolCpusets(
                    *(now if now == then else "" for now, then in zip(sent, earlier, strict=True))
                )
        if len(still_open) < len(state.open_replies):
            self._ledger.note(sent=sent, open_replies=still_open)
            mark(self._ledger, state.unconfirmed)

    def note_synchronized(self, plan: Plan) -> None:
        """The reply to Synchronize has all that any container lacks."""
        self._ledger.note(sent=plan.pool_cpusets, unconfirmed=(), open_replies={})

    def note_lost(self, updates: Iterable[ContainerUpdate]) -> None:
        """These updates, and perhaps an earlier agent's, have not reached the runtime."""
        self.forget_sent()
        singles = [update.ids[0] for update in updates if self._is_for_one(update)]
        mark(self._ledger, [*self._ledger.node_state.unconfirmed, *singles])
        rows = self._grants.rows
        self._lost_virtual = {
            key for key in (*self._lost_virtual, *singles) if key in rows and rows[key].virtual
        }

    def _is_for_one(self, update: ContainerUpdate) -> bool:
        """Whether it has more than a pool's cpuset, which its members get again anyway."""
        grant = self._grants.rows.get(update.ids[0])
        return bool(update.mems or update.unthrottle or update.limit or (grant and grant.exclusive_cpus))

    def forget_sent(self) -> None:
        self._ledger.note(sent=PoolCpusets())

    def expect_write_in(self, sandbox: str) -> None:
        at_pod_level = (self._grants.in_pod(uid)[0].sandbox for uid in self._grants.pod_level)
        if self._grants.any_pinned_in(sandbox) or sandbox in at_pod_level:
            self.recheck_wanted = True

    def _keeping_cpusets(self) -> list[str]:
        return [key for pod in self._grants.virtual.values() for key, g in pod.items() if g.keeps_cpuset]

    def _has_moved(self, plan: Plan, member: Grant, had: PoolCpusets, pools: set[str]) -> bool:
        """Whether its group lists other CPUs now than with `had`, since when these `pools` have changed."""
        group, earlier = plan.group(member), self.earlier
        has_lost_pool = group.pool not in plan.cpusets
        if not (group.follows_pool and (group.pool in pools or (has_lost_pool and SHARED in pools))):
            return False
        is_whole_pool = group.key in groups.POOL_GROUPS
        if is_whole_pool or not earlier or earlier.pool_cpusets != had or earlier.slices != plan.slices:
            return True
        # A group that stays on some NUMA nodes or on a unit is not moved by a change elsewhere.
        return earlier.group(member).key != group.key or earlier.listed(member) != plan.listed(member)

    def _for_members(
        self, plan: Plan, skip: Collection[str], *, repeat: bool = False
    ) -> list[ContainerUpdate]:
        """One update for each set of containers that follow a pool and get the same new cpuset."""
        state, rows = self._ledger.node_state, self._grants.rows
        # While a reply may have been thrown away, containers may have what was sent before it.
        doubted = state.open_replies.values() if repeat else ()
        # By whether they are below a slice, what containers may have, and the pools that differ from that.
        changed: dict[bool, list[tuple[PoolCpusets, set[str]]]] = {False: [], True: []}
        for had in {state.sent, *doubted}:
            for below_slice in (False, True) if plan.slices else (False,):
                if pools := groups.changed_pools(had, plan.pool_cpusets, below_slices=below_slice):
                    changed[below_slice].append((had, pools))
        if not any(changed.values()):
            return []
        skip = {*skip, *self._keeping_cpusets()}
        alike: defaultdict[object, list[str]] = defaultdict(list)
        for (slice_name, group_key, moves_directly), ids in self._grants.members.items():
            below_slice, first = slice_name in plan.slices, next(iter(ids))
            if group_key in plan.groups and not plan.groups[group_key].follows_pool:
                continue
            if any(self._has_moved(plan, rows[first], *each) for each in changed[below_slice]):
                wanted = ids if ids.keys().isdisjoint(skip) else itertools.filterfalse(skip.__contains__, ids)
                alike[group_key, below_slice, moves_directly] += wanted
        return [ContainerUpdate(ids, listed_cpus(plan, rows[ids[0]])) for ids in alike.values() if ids]
