"""Everything that has been decided, in memory, with enough bookkeeping to commit or undo one event."""

from typing import Any, Generic, TypeVar

from agent.placement.records import (
    NOWHERE,
    PROVISIONAL,
    Charges,
    Grant,
    NodeState,
    PluginHealth,
    PluginLease,
    Refused,
    RestartClaim,
)
from agent.topology import cpulist
from agent.topology.cpulist import Mask

Row = TypeVar("Row")


class Table(Generic[Row]):
    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        self.before: dict[str, Row | None] = {}  # of the rows that the open event has touched

    def put(self, key: str, row: Row | None) -> None:
        """None removes the row."""
        old = self.rows.get(key)
        if row != old:
            self.before.setdefault(key, old)
            self._replace(key, old, row)

    def _replace(self, key: str, old: Row | None, row: Row | None) -> None:
        if row is None:
            self.rows.pop(key, None)
        else:
            self.rows[key] = row


class Grants(Table[Grant]):
    """Indexed, so that the cost of an event does not grow with the number of shared containers."""

    def __init__(self) -> None:
        super().__init__()
        self.by_container_key: dict[str, Grant] = {}
        self.pinned: dict[str, Grant] = {}
        self.provisional: dict[str, Grant] = {}
        self.placed: dict[str, dict[str, Grant]] = {}  # all that have any placement, by their pod's uid
        self.in_slice: dict[str, dict[str, Grant]] = {}
        self.plain: dict[str, str] = {}  # the pools of those in Kubernetes that have no placement
        self.named: dict[str, Grant] = {}  # those that share CPUs of their user's choice
        self.subscribed: dict[str, Grant] = {}
        self.with_lost_cpus: set[str] = set()  # those that have lost CPUs
        self.held: Mask = 0
        self.charged: dict[str, dict[int, int]] = {}
        self.charged_to: dict[str, dict[str, dict[int, int]]] = {}  # by uid
        self._cpus: dict[str, Mask] = {}

    def _replace(self, key: str, old: Grant | None, row: Grant | None) -> None:
        super()._replace(key, old, row)
        if old:
            if self.by_container_key.get(old.container_key) is old:
                del self.by_container_key[old.container_key]
            self.provisional.pop(key, None)
            del self.in_slice[old.slice][key]
            self.plain.pop(key, None)
            self.named.pop(key, None)
            self.subscribed.pop(key, None)
            self.with_lost_cpus.discard(key)
            if self.pinned.pop(key, None):
                del self._cpus[key]
                self.held = cpulist.union(self._cpus.values())
            if self.placed.get(old.uid, {}).pop(key, None):
                self._charge(old, -1)
                if not self.placed[old.uid]:
                    del self.placed[old.uid], self.charged_to[old.uid]
        if row:
            self.by_container_key[row.container_key] = row
            self.in_slice.setdefault(row.slice, {})[key] = row
            if row.phase == PROVISIONAL:
                self.provisional[key] = row
            if row.placement.cpu_order:
                self.pinned[key], self._cpus[key] = row, row.cpus
                self.held |= self._cpus[key]
            elif row.request.named_cpus:
                self.named[key] = row
            if row.request.subscribed:
                self.subscribed[key] = row
            if row.placement.lost:
                self.with_lost_cpus.add(key)
            if row.placement != NOWHERE:
                self.placed.setdefault(row.uid, {})[key] = row
                self._charge(row, 1)
            elif not row.standalone:
                self.plain[key] = row.request.pool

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

    def of_pod(self, uid: str) -> list[Grant]:
        """Those that have a placement."""
        return list(self.placed.get(uid, {}).values())


class Claims(Table[RestartClaim]):
    def __init__(self) -> None:
        super().__init__()
        self.cpus: dict[str, Mask] = {}
        self.charges: dict[str, Charges] = {}  # of the rooms, by uid

    def _replace(self, key: str, old: RestartClaim | None, row: RestartClaim | None) -> None:
        super()._replace(key, old, row)
        if old:
            del self.cpus[key]
            if old.charges:
                del self.charges[old.uid]
        if row:
            self.cpus[key] = row.cpus
            if row.charges:
                self.charges[row.uid] = row.charges


class Ledger:
    def __init__(self) -> None:
        self.grants = Grants()
        self.claims = Claims()
        self.refusals: Table[Refused] = Table()
        self.leases: Table[PluginLease] = Table()
        self.plugin_health: Table[PluginHealth] = Table()
        self._node_state: Table[NodeState] = Table()
        self.tables: dict[str, Table[Any]] = {
            "grant": self.grants,
            "claim": self.claims,
            "refusal": self.refusals,
            "facts": self._node_state,
            "loan": self.leases,
            "standing": self.plugin_health,
        }

    @property
    def node_state(self) -> NodeState:
        return self._node_state.rows.get("") or NodeState()

    def note(self, **changes: Any) -> None:
        self._node_state.put("", self.node_state._replace(**changes))

    def changes(self) -> list[tuple[str, str, Any]]:
        """Table, key and new row (None if removed) for all that the open event has touched."""
        return [(name, key, t.rows.get(key)) for name, t in self.tables.items() for key in t.before]

    def accept(self) -> None:
        for table in self.tables.values():
            table.before.clear()

    def roll_back(self) -> None:
        for table in self.tables.values():
            for key, row in reversed(list(table.before.items())):
                table.put(key, row)
        self.accept()
