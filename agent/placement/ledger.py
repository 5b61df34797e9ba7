"""Everything that has been decided, in memory, with enough bookkeeping to commit or undo one event."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from agent.placement.loans import Allocation, Loan, Standing
from agent.policy import plugins
from agent.policy.devices import Device
from agent.policy.request import Member, Request
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import OUTSIDE, Container, Pod, Runtime, Size

# A grant's phases. CRI-O tells nobody when a creation fails, so a grant is provisional at first.
PROVISIONAL = "provisional"
CREATED = "created"
STARTED = "started"

# The doors.
NRI = "nri"
OCI = "oci"

# How a grant came by its CPUs.
CHOSEN = "chosen"
RETURNED = "returned"
RESIZED = "resized"
REPAIRED = "repaired"
ADOPTED = "adopted"

Charges = Mapping[str, Mapping[int, int]]  # bytes by kind of memory and node
_NO_CHARGES: Charges = {}


class Placement(NamedTuple):
    order: tuple[int, ...] = ()  # its own CPUs, oldest first
    mems: Mask = 0  # empty: memory is not bound
    charges: Charges = _NO_CHARGES
    preferred: Mask = 0  # the memory nodes to try first, where `mems` allows more
    hidden: Mask = 0  # of its own CPUs, the siblings that are kept idle
    lost: Mask = 0  # of its own CPUs, those that are offline and could not be replaced
    nodes: Mask = 0  # its pod's, for a shared container that stays on them
    devices: tuple[Member, ...] = ()  # picked from pools, and held exclusively

    @property
    def bound(self) -> Mask:
        """The memory nodes that were chosen for it."""
        return self.preferred or self.mems

    @property
    def holds_any(self) -> bool:
        """Whether it has CPUs or devices that no other container may have."""
        return bool(self.order or self.devices)


NOWHERE = Placement()


class Why(NamedTuple):
    """What a decision saw and cannot be worked out later. `explain` puts it into words."""

    basis: str = ""
    free: Mask = 0  # the CPUs that it could choose from
    waiting: Mask = 0  # of those, the ones that were kept for other pods
    short: Mask = 0  # the nodes that had too little memory left
    device_cost: int = 0
    notes: tuple[str, ...] = ()
    trouble: str = ""  # what is wrong until CPUs come back or are freed


class Former(NamedTuple):
    """What a container had before a resize that may yet be called off."""

    size: Size
    placement: Placement
    why: Why = Why()
    request: Request | None = None  # where more than its size changes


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
    astray: bool = False  # the runtime may not have put it where the ledger says
    former: Former | None = None
    why: Why = Why()
    oci: bool = False  # it came through the OCI door, where its end may go unreported
    unserved: bool = False  # no door has seen its creation, so one that still can may give it its settings
    had_quota: bool = False  # the runtime has had one on record for it
    allocations: tuple[Allocation, ...] = ()

    @property
    def cpus(self) -> Mask:
        """All that it holds. `lifecycle.cpuset` says which it runs on."""
        return cpulist.of(self.placement.order)

    @property
    def devices(self) -> tuple[Device, ...]:
        return (*self.request.devices, *(m.device for m in self.placement.devices if not m.plugin))

    @property
    def from_plugins(self) -> list[str]:
        """PLUGIN/DEVICE for each device, or the name of a plugin of which it has none."""
        return [label for allocation in self.allocations for label in allocation.labels]

    @property
    def variables(self) -> dict[str, str]:
        """Those that its plugins bring."""
        given = {name: value for each in self.allocations for name, value in each.variables.items()}
        return given | {plugins.VARIABLE: ",".join(self.from_plugins)} if self.allocations else {}

    @property
    def mounts(self) -> list[plugins.Mount]:
        return [mount for allocation in self.allocations for mount in allocation.mounts]

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.request.notes, *self.why.notes)

    @property
    def outside(self) -> bool:
        return self.namespace == OUTSIDE

    @property
    def container(self) -> Container:
        """For an event that names only its id."""
        pod = Pod(self.sandbox, self.uid, self.namespace, self.pod, cgroup=self.pod_cgroup)
        return Container(self.id, self.name, pod, self.request.size, self.cgroup)

    @property
    def slice(self) -> str:
        """The cgroup above its pod's."""
        return self.pod_cgroup.rpartition("/")[0]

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
    devices: tuple[str, ...] = ()  # the paths of those from pools
    # Of a whole pod:
    nodes: Mask = 0
    mems: Mask = 0
    charges: Charges = _NO_CHARGES

    @property
    def cpus(self) -> Mask:
        return cpulist.of(self.order)


def seat(uid: str, name: str) -> str:
    """Names what stays the same when a container restarts."""
    return f"{uid}/{name}"


class Refused(NamedTuple):
    """The latest refusal of one container, however often the kubelet has tried it."""

    uid: str
    namespace: str
    pod: str
    name: str
    event: str  # create, update or start
    message: str
    first: float
    last: float
    times: int = 1
    crowded_since: float = 0  # since when every refusal has been for lack of room


class Facts(NamedTuple):
    boot: str = ""
    synchronized: bool = False  # the grants have been compared with the runtime's containers in this boot
    doors: tuple[str, ...] = ()  # those through which that has happened
    runtime: Runtime = Runtime()
    told: str = ""  # the pools as last sent to the containers in them; empty if some may have missed it
    carried: tuple[str, ...] = ()  # containers whose orders rode on a reply that may have been thrown away
    slices: tuple[str, ...] = ()  # the cgroups that keep all containers below them off pinned CPUs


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
        self.placed: dict[str, dict[str, Grant]] = {}  # all that have any placement, by their pod's uid
        self.in_slice: dict[str, dict[str, Grant]] = {}
        self.plain: dict[str, str] = {}  # the pools of those in Kubernetes that have no placement
        self.named: dict[str, Grant] = {}  # those that share CPUs of their user's choice
        self.subscribed: dict[str, Grant] = {}
        self.wounded: set[str] = set()  # those that have lost CPUs
        self.held: Mask = 0
        self.charged: dict[str, dict[int, int]] = {}
        self.charged_to: dict[str, dict[str, dict[int, int]]] = {}  # by uid
        self._cpus: dict[str, Mask] = {}

    def _replace(self, key: str, old: Grant | None, row: Grant | None) -> None:
        super()._replace(key, old, row)
        if old:
            if self.seated.get(old.seat) is old:
                del self.seated[old.seat]
            self.provisional.pop(key, None)
            del self.in_slice[old.slice][key]
            self.plain.pop(key, None)
            self.named.pop(key, None)
            self.subscribed.pop(key, None)
            self.wounded.discard(key)
            if self.pinned.pop(key, None):
                del self._cpus[key]
                self.held = cpulist.union(self._cpus.values())
            if self.placed.get(old.uid, {}).pop(key, None):
                self._charge(old, -1)
                if not self.placed[old.uid]:
                    del self.placed[old.uid], self.charged_to[old.uid]
        if row:
            self.seated[row.seat] = row
            self.in_slice.setdefault(row.slice, {})[key] = row
            if row.phase == PROVISIONAL:
                self.provisional[key] = row
            if row.placement.order:
                self.pinned[key], self._cpus[key] = row, row.cpus
                self.held |= self._cpus[key]
            elif row.request.named_cpus:
                self.named[key] = row
            if row.request.subscribed:
                self.subscribed[key] = row
            if row.placement.lost:
                self.wounded.add(key)
            if row.placement != NOWHERE:
                self.placed.setdefault(row.uid, {})[key] = row
                self._charge(row, 1)
            elif not row.outside:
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


class Claims(Table[Claim]):
    def __init__(self) -> None:
        super().__init__()
        self.cpus: dict[str, Mask] = {}
        self.charges: dict[str, Charges] = {}  # of the rooms, by uid

    def _replace(self, key: str, old: Claim | None, row: Claim | None) -> None:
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
        self.loans: Table[Loan] = Table()
        self.standings: Table[Standing] = Table()
        self._facts: Table[Facts] = Table()
        self.tables: dict[str, Table[Any]] = {
            "grant": self.grants,
            "claim": self.claims,
            "refusal": self.refusals,
            "facts": self._facts,
            "loan": self.loans,
            "standing": self.standings,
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
