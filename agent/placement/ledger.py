"""Everything that has been decided, in memory, with what it takes to commit or roll back one event."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from agent.errors import Refusal
from agent.placement import groups
from agent.placement.groups import CpuGroup, Plan
from agent.placement.pools import Pools
from agent.placement.records import (
    NOWHERE,
    PROVISIONAL,
    Charges,
    Grant,
    NamedPool,
    NodeState,
    PluginHealth,
    PluginLease,
    PoolCpusets,
    Refused,
    RestartClaim,
)
from agent.policy.settings import RESERVED
from agent.topology import cpulist
from agent.topology.cpulist import Mask

Row = TypeVar("Row")
_NEW_NODE = NodeState()


class Access:
    """What the tables of one ledger have in common."""

    writable = True
    has_changes = False
    plan: Plan | None = None  # a table drops it when it changes what the plan is made from
    # The pools for which named pools and local containers are as they should be. A table drops that too.
    settled_for: Pools | None = None


class Table(Generic[Row]):
    def __init__(self, name: str, access: Access) -> None:
        self.name = name  # in the checkpoint
        self._access = access
        self.rows: dict[str, Row] = {}
        self.before: dict[str, Row | None] = {}  # of the rows that the open transaction has touched

    def put(self, key: str, row: Row | None) -> None:
        """None removes the row."""
        if not self._access.writable:
            raise RuntimeError(f"table {self.name} is read-only outside a transaction")
        old = self.rows.get(key)
        if row != old:
            self._access.has_changes = True
            self.before.setdefault(key, old)
            self._replace(key, old, row)

    def put_for_good(self, key: str, row: Row | None) -> None:
        """As `put`, but no rollback undoes it. The caller stores it."""
        self.before.pop(key, None)
        self._replace(key, self.rows.get(key), row)

    def _replace(self, key: str, old: Row | None, row: Row | None) -> None:
        if row is None:
            self.rows.pop(key, None)
        else:
            self.rows[key] = row


class _Share(NamedTuple):
    """What one grant adds to the indexes."""

    alike: tuple[str, str, bool]  # its key in `members`
    requests_on: tuple[str, ...]
    millicpus: int


def _remove(index: dict[Any, dict[str, Any]], place: object, key: str) -> None:
    del index[place][key]
    if not index[place]:
        del index[place]


class Grants(Table[Grant]):
    """Indexed, so that the cost of an event does not grow with the number of shared containers."""

    def __init__(self, access: Access) -> None:
        super().__init__("grant", access)
        self.by_container_key: dict[str, Grant] = {}
        self.pinned: dict[str, Grant] = {}
        self.provisional: dict[str, Grant] = {}
        self.placed: dict[str, dict[str, Grant]] = {}  # all that have any placement, by their pod's uid
        self._by_pod: dict[str, dict[str, Grant]] = {}  # by uid
        self.pod_level: set[str] = set()  # the uids of the pods with pod-level resources
        self.needing_quota: set[str] = set()
        self.with_named_cpus: dict[str, Grant] = {}  # those that share CPUs of their user's choice
        self.subscribed: dict[str, Grant] = {}
        self.virtual: dict[str, dict[str, Grant]] = {}  # by sandbox
        self.with_lost_cpus: set[str] = set()
        self.needing_update: set[str] = set()
        # The ids by slice, by the key of their group, and by whether they are moved directly.
        self.members: dict[tuple[str, str, bool], dict[str, None]] = {}
        self.container_groups: dict[str, CpuGroup] = {}  # by the container's id
        self.held: Mask = 0
        self.by_named_pool: dict[str, dict[str, Grant]] = {}
        self.by_unit: dict[tuple[str, Mask], dict[str, Grant]] = {}  # the local ones, by locality and unit
        self.widened: dict[str, Grant] = {}  # of the local ones
        self.unit_weights: Counter[Mask] = Counter()  # of those that are kept on their unit
        self._requested: Counter[str] = Counter()  # by pool or unit, the sum of `needs_of_pool`
        self.charged: dict[str, dict[int, int]] = {}
        self.charged_to: dict[str, dict[str, dict[int, int]]] = {}  # by uid
        self._cpus: dict[str, Mask] = {}
        self._shares: dict[str, _Share] = {}

    def _replace(self, key: str, old: Grant | None, row: Grant | None) -> None:
        super()._replace(key, old, row)
        old_group, reserved_millicpus = self.container_groups.pop(key, None), self.requested(RESERVED)
        old_share = self._shares.get(key)
        if old:
            self._unindex(key, old)
        if row:
            self._index(key, row)
        if self.container_groups.get(key) != old_group or self.requested(RESERVED) != reserved_millicpus:
            self._access.plan = self._access.settled_for = None
        elif self._shares.get(key) != old_share or (old and row and old.request is not row.request):
            self._access.settled_for = None

    def _unindex(self, key: str, old: Grant) -> None:
        if self.by_container_key.get(old.container_key) is old:
            del self.by_container_key[old.container_key]
        share = self._shares.pop(key)
        _remove(self.members, share.alike, key)
        for pool in share.requests_on:
            self._requested[pool] -= share.millicpus
        _remove(self._by_pod, old.uid, key)
        if name := old.request.named_pool:
            _remove(self.by_named_pool, name, key)
        elif old.request.is_local:
            _remove(self.by_unit, (old.request.locality, old.unit), key)
            self.widened.pop(key, None)
            self._weigh(old, -1)
        if old.request.pod_level and not any(other.request.pod_level for other in self.in_pod(old.uid)):
            self.pod_level.discard(old.uid)
        self.needing_quota.discard(key)
        self.provisional.pop(key, None)
        self.with_named_cpus.pop(key, None)
        self.subscribed.pop(key, None)
        self.with_lost_cpus.discard(key)
        self.needing_update.discard(key)
        if old.virtual:
            _remove(self.virtual, old.sandbox, key)
        if self.pinned.pop(key, None):
            del self._cpus[key]
            self.held = cpulist.union(self._cpus.values())
        if self.placed.get(old.uid, {}).pop(key, None):
            self._charge(old, -1)
            if not self.placed[old.uid]:
                del self.placed[old.uid], self.charged_to[old.uid]

    def _index(self, key: str, row: Grant) -> None:
        self.by_container_key[row.container_key] = row
        group = groups.group_of(row)
        alike = row.slice, group.key, row.moves_directly
        share = self._shares[key] = _Share(alike, groups.requests_on(row), groups.needs_of_pool(row))
        self.members.setdefault(alike, {})[key] = None
        for pool in share.requests_on:
            self._requested[pool] += share.millicpus
        if groups.is_own(group.key):
            self.container_groups[key] = group
        if name := row.request.named_pool:
            self.by_named_pool.setdefault(name, {})[key] = row
        elif row.request.is_local:
            self.by_unit.setdefault((row.request.locality, row.unit), {})[key] = row
            if row.widened and row.unit:
                self.widened[key] = row
            self._weigh(row, 1)
        self._by_pod.setdefault(row.uid, {})[key] = row
        if row.request.pod_level:
            self.pod_level.add(row.uid)
        if row.needs_quota:
            self.needing_quota.add(key)
        if row.phase == PROVISIONAL:
            self.provisional[key] = row
        if row.placement.cpu_order:
            self.pinned[key], self._cpus[key] = row, group.location.owned
            self.held |= group.location.owned
        elif row.request.named_cpus:
            self.with_named_cpus[key] = row
        if row.request.subscribed:
            self.subscribed[key] = row
        if row.virtual:
            self.virtual.setdefault(row.sandbox, {})[key] = row
        if row.placement.lost:
            self.with_lost_cpus.add(key)
        if row.needs_update:
            self.needing_update.add(key)
        if row.placement != NOWHERE:
            self.placed.setdefault(row.uid, {})[key] = row
            self._charge(row, 1)

    def _weigh(self, grant: Grant, sign: int) -> None:
        if unit := groups.unit_of(grant):
            self.unit_weights[unit] += sign * groups.weight(grant)
            if not self.unit_weights[unit]:
                del self.unit_weights[unit]

    def _charge(self, grant: Grant, sign: int) -> None:
        for totals in self.charged, self.charged_to.setdefault(grant.uid, {}):
            for kind, amounts in grant.placement.charges.items():
                charged = totals.setdefault(kind, {})
                for node, amount in amounts.items():
                    charged[node] = charged.get(node, 0) + sign * amount
                    if not charged[node]:
                        del charged[node]

    def cpus(self, key: str) -> Mask:
        return self._cpus.get(key, 0)

    def requested(self, pool: str, without_pod: str = "") -> int:
        """The millicpus that a pool or a unit has to provide. `without_pod` has pod-level resources."""
        requested = self._requested[pool]
        for uid in self.pod_level if requested else ():
            members = self.in_pod(uid)
            requested -= sum(
                groups.needs_of_pool(each) for each in members if pool in groups.requests_on(each)
            )
            if uid != without_pod:
                requested += groups.needs_of_pod(members, pool)
        return requested

    def in_pod(self, uid: str) -> list[Grant]:
        return list(self._by_pod[uid].values()) if uid in self._by_pod else []

    def placed_in_pod(self, uid: str) -> list[Grant]:
        return list(self.placed.get(uid, {}).values())

    def all_placed(self) -> list[Grant]:
        return [grant for grants in self.placed.values() for grant in grants.values()]

    def on_exclusive_cpus(self) -> list[Grant]:
        """The pinned ones, and those that follow them on pod CPUs."""
        members = (grant for uid in self.pod_level for grant in self._by_pod[uid].values())
        return [*self.pinned.values(), *(grant for grant in members if grant.placement.pod_cpus)]

    def standalone(self) -> list[Grant]:
        """They have no pod's cgroup, and so no slice."""
        without_slice = (key for (name, _, _), ids in self.members.items() if not name for key in ids)
        return [self.rows[key] for key in without_slice if self.rows[key].standalone]

    def any_pinned_in(self, sandbox: str) -> bool:
        return any(grant.sandbox == sandbox for grant in self.pinned.values())


class Claims(Table[RestartClaim]):
    def __init__(self, access: Access) -> None:
        super().__init__("claim", access)
        self.cpus: dict[str, Mask] = {}
        self.charges: dict[str, Charges] = {}  # of the claims for whole pods, by uid

    def _replace(self, key: str, old: RestartClaim | None, row: RestartClaim | None) -> None:
        super()._replace(key, old, row)
        if old:
            if self.cpus.pop(key):  # a named pool may be waiting for them
                self._access.settled_for = None
            if old.charges:
                del self.charges[old.uid]
        if row:
            self.cpus[key] = row.cpus
            if row.charges:
                self.charges[row.uid] = row.charges


class NamedPools(Table[NamedPool]):
    def __init__(self, access: Access) -> None:
        super().__init__("cpu_pool", access)
        self._cpus: dict[str, Mask] = {}
        self.taken: Mask = 0  # by all of them

    def _replace(self, key: str, old: NamedPool | None, row: NamedPool | None) -> None:
        super()._replace(key, old, row)
        self._cpus[key] = cpulist.of(row.cpu_order) if row is not None else 0
        self.taken = cpulist.union(self._cpus.values())
        self._access.plan = self._access.settled_for = None

    def cpus(self, name: str) -> Mask:
        return self._cpus.get(name, 0)


class _NodeStates(Table[NodeState]):
    """It has one row, which every event reads many times. So the ledger keeps that at hand."""

    def __init__(self, access: Access, ledger: "Ledger") -> None:
        super().__init__("facts", access)
        self._ledger = ledger

    def _replace(self, key: str, old: NodeState | None, row: NodeState | None) -> None:
        super()._replace(key, old, row)
        state = self.rows.get("") or _NEW_NODE
        if state.slices != self._ledger.node_state.slices:
            self._access.plan = None
        self._ledger.node_state = state


class Ledger:
    def __init__(self) -> None:
        access = self._access = Access()
        self.grants = Grants(access)
        self.claims = Claims(access)
        self.named_pools = NamedPools(access)
        self.refusals: Table[Refused] = Table("refusal", access)
        self.leases: Table[PluginLease] = Table("loan", access)
        self.plugin_health: Table[PluginHealth] = Table("standing", access)
        self.node_state = _NEW_NODE  # `note` changes it
        self._node_state = _NodeStates(access, self)
        tables = self.grants, self.claims, self.refusals, self._node_state, self.leases, self.plugin_health
        self.tables: dict[str, Table[Any]] = {table.name: table for table in (*tables, self.named_pools)}

    @property
    def taken(self) -> Mask:
        """The CPUs that are not shared: those of pinned containers, and of named pools."""
        return self.grants.held | self.named_pools.taken

    def is_settled(self, pools: Pools) -> bool:
        """Whether it is known that no named pool and no local container has to change."""
        in_use = pools.named or self.named_pools.rows or self.grants.by_unit
        return not in_use or self._access.settled_for is pools

    def note_settled(self, pools: Pools) -> None:
        self._access.settled_for = pools

    def note(self, **changes: Any) -> None:
        self._node_state.put("", self.node_state._replace(**changes))

    def was_created_after(self, refusal: Refused) -> bool:
        """A refused container may get past bayplan later, as under the bypass."""
        grant = self.grants.by_container_key.get(refusal.container_key)
        return grant is not None and grant.since > refusal.last

    def forget_runtime(self) -> None:
        """What the runtime has is no longer known, so the next agent has to ask it."""
        self.note(synchronized=False, doors=(), sent=PoolCpusets(), open_replies={})

    def plan(self, pools: Pools) -> Plan:
        """The same object, until a group, the slices or the pools change."""
        plan = self._access.plan
        if plan is None or plan.pools is not pools:
            own_groups, reserved_millicpus = (
                self.grants.container_groups.values(),
                self.grants.requested(RESERVED),
            )
            plan = self._access.plan = groups.plan(
                pools, own_groups, self.node_state.slices, reserved_millicpus, self.named_pools.rows
            )
        return plan

    def set_writable(self, writable: bool) -> None:
        self._access.writable = writable

    @property
    def has_changes(self) -> bool:
        return self._access.has_changes

    def changes(self) -> list[tuple[str, str, Any]]:
        """Table, key and new row (None if removed) for all that the open event has touched."""
        return [(name, key, t.rows.get(key)) for name, t in self.tables.items() for key in t.before]

    def accept(self) -> None:
        for table in self.tables.values():
            table.before.clear()
        self._access.has_changes = False

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """For a part of an event that goes on after a Refusal. That undoes only what the block has done."""
        earlier = {(name, key): row for name, key, row in self.changes()}
        try:
            yield
        except Refusal:
            for name, table in self.tables.items():
                for key, row in reversed(list(table.before.items())):
                    table.put(key, earlier.get((name, key), row))
            raise

    def roll_back(self) -> None:
        for table in self.tables.values():
            for key, row in reversed(list(table.before.items())):
                table.put(key, row)
        self.accept()
