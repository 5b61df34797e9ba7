"""Everything that has been decided, in memory, with enough bookkeeping to commit or undo one event."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from agent.policy.request import Request
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Runtime, Size

# A grant's phases. CRI-O tells nobody when a creation fails, so a grant is provisional at first.
PROVISIONAL = "provisional"
CREATED = "created"
STARTED = "started"


class Placement(NamedTuple):
    order: tuple[int, ...] = ()  # its own CPUs, oldest first
    mems: Mask = 0  # empty: memory is not bound
    charges: Mapping[str, Mapping[int, int]] = {}  # bytes by kind of memory and node


class Former(NamedTuple):
    """What a container had before a resize that may yet be called off."""

    size: Size
    placement: Placement


class Grant(NamedTuple):
    """What one container has. It belongs to the container's id, so a late event cannot touch a successor."""

    id: str
    sandbox: str
    uid: str
    namespace: str
    pod: str
    name: str
    cgroup: str
    pod_cgroup: str
    request: Request
    placement: Placement = Placement()
    phase: str = PROVISIONAL
    since: float = 0
    shrinking: bool = False  # the runtime has yet to confirm that it left the CPUs it gave up
    former: Former | None = None

    @property
    def cpus(self) -> Mask:
        return cpulist.of(self.placement.order)

    @property
    def seat(self) -> str:
        return seat(self.uid, self.name)

    @property
    def label(self) -> str:
        return f"{self.namespace}/{self.pod}/{self.name}"


class Claim(NamedTuple):
    """CPUs that are free, but that other pods avoid so that a container can come back to them."""

    uid: str
    name: str  # empty for the room that is kept for a whole pod
    sandbox: str  # empty after a reboot, until the pod comes back
    pod_cgroup: str
    order: tuple[int, ...]
    since: float
    stopped: str = ""  # the id of the container that held it, if that is known to have stopped
    nodes: Mask = 0  # of a whole pod

    @property
    def cpus(self) -> Mask:
        return cpulist.of(self.order)


def seat(uid: str, name: str) -> str:
    """Names what stays the same when a container restarts."""
    return f"{uid}/{name}"


class Facts(NamedTuple):
    boot: str = ""
    synchronized: bool = False  # the grants have been compared with the runtime's containers in this boot
    runtime: Runtime = Runtime()
    told: str = ""  # the pools as last sent to the containers in them; empty if some may have missed it
    carried: tuple[str, ...] = ()  # containers whose orders rode on a reply that may have been thrown away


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
        self.seated: dict[str, Grant] = {}
        self.pinned: dict[str, Grant] = {}
        self.provisional: dict[str, Grant] = {}
        self.held: Mask = 0

    def _replace(self, key: str, old: Grant | None, row: Grant | None) -> None:
        super()._replace(key, old, row)
        if old:
            if self.seated.get(old.seat) is old:
                del self.seated[old.seat]
            self.provisional.pop(key, None)
            if self.pinned.pop(key, None):
                self.held = cpulist.union(grant.cpus for grant in self.pinned.values())
        if row:
            self.seated[row.seat] = row
            if row.phase == PROVISIONAL:
                self.provisional[key] = row
            if row.placement.order:
                self.pinned[key] = row
                self.held |= row.cpus


class Ledger:
    def __init__(self) -> None:
        self.grants = Grants()
        self.claims: Table[Claim] = Table()
        self._facts: Table[Facts] = Table()
        self.tables: dict[str, Table[Any]] = {
            "grant": self.grants,
            "claim": self.claims,
            "facts": self._facts,
        }

    @property
    def facts(self) -> Facts:
        return self._facts.rows.get("") or Facts()

    def note(self, **facts: Any) -> None:
        self._facts.put("", self.facts._replace(**facts))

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
