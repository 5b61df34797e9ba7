"""The rows of the ledger. All are stored, under the names in `agent.state.stored_names`."""

from collections.abc import Mapping
from typing import NamedTuple

from agent.policy import plugins, settings, skipped
from agent.policy.devices import Device
from agent.policy.plugins import Mount
from agent.policy.request import AS_REQUESTED, OperatorTuning, PoolDevice, Request
from agent.policy.tuning import NONE, Tuning
from agent.problem import Unmet
from agent.topology import cpulist
from agent.topology.costs import Site
from agent.topology.cpulist import Mask
from agent.topology.machine import RAM
from agent.workload import STANDALONE_NAMESPACE, Container, Pod, Runtime, Size

# A grant's phases. CRI-O tells nobody when a creation fails, so a grant is provisional at first.
PROVISIONAL = "provisional"
CREATED = "created"
STARTED = "started"

# The kubelet's longest back-off is five minutes. After more than that, it has stopped trying.
RETRY_WINDOW_SECONDS = 360

# The doors.
NRI = "nri"
OCI = "oci"

# How a grant got its CPUs.
CHOSEN = "chosen"
RETURNED = "returned"
RESIZED = "resized"
REPAIRED = "repaired"
ADOPTED = "adopted"

Charges = Mapping[str, Mapping[int, int]]  # bytes by kind of memory and node
_NO_CHARGES: Charges = {}


class Placement(NamedTuple):
    cpu_order: tuple[int, ...] = ()  # its own CPUs, oldest first
    mems: Mask = 0  # empty: memory is not bound
    charges: Charges = _NO_CHARGES
    preferred: Mask = 0  # the memory nodes to try first, where `mems` allows more
    idle_siblings: Mask = 0  # of its own CPUs, the siblings that are kept idle
    lost: Mask = 0  # of its own CPUs, those that are offline and could not be replaced
    nodes: Mask = 0  # its pod's, for a shared container that stays on them
    devices: tuple[PoolDevice, ...] = ()  # picked from pools, and held exclusively
    pod_cpus: Mask = 0  # those that it runs on, and that another container of its pod holds

    @property
    def is_exclusive(self) -> bool:
        """Whether it runs on CPUs that no other pod may use."""
        return bool(self.pod_cpus) or self.lost.bit_count() < len(self.cpu_order)

    @property
    def bound(self) -> Mask:
        """The memory nodes that were chosen for it."""
        return self.preferred or self.mems

    @property
    def holds_any(self) -> bool:
        """Whether it has CPUs or devices that no other container may have."""
        return bool(self.cpu_order or self.devices)


NOWHERE = Placement()


class Why(NamedTuple):
    """What a decision saw and cannot be worked out later. `explain` puts it into words."""

    basis: str = ""
    free: Mask = 0  # the CPUs that it could choose from
    claimed_by_others: Mask = 0  # of those, the ones that were kept for other pods
    low_memory: Mask = 0  # the nodes that had too little memory left
    device_cost: int = 0
    notes: tuple[str, ...] = ()
    hotplug_problem: str = ""  # what is wrong until CPUs come back or are freed
    unmet: tuple[Unmet, ...] = ()  # what this placement lacks


class BeforeResize(NamedTuple):
    """What a container had before a resize that may yet be cancelled."""

    size: Size
    placement: Placement
    why: Why = Why()
    request: Request | None = None  # where more than its size changes


class Allocation(NamedTuple):
    """One plugin's part in a grant. Its device nodes and rlimits have joined the request's too."""

    plugin: str
    devices: tuple[str, ...] = ()  # by the plugin's ids
    nodes: tuple[str, ...] = ()
    rlimits: tuple[str, ...] = ()
    variables: Mapping[str, str] = {}
    mounts: tuple[Mount, ...] = ()

    @property
    def labels(self) -> list[str]:
        return [plugin_device_name(self.plugin, device) for device in self.devices] or [self.plugin]


class Virtual(NamedTuple):
    """Of a container under gVisor or Kata, whose workload runs in its pod's sandbox."""

    has_quota: bool = False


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
    needs_update: bool = False  # the runtime may not have put it where the plan says
    before_resize: BeforeResize | None = None
    why: Why = Why()
    oci: bool = False  # it came through the OCI door, where its end may go unreported
    missed_create: bool = False  # no door has seen its creation, so one that still can may set it up
    had_quota: bool = False  # the runtime has had one on record for it
    allocations: tuple[Allocation, ...] = ()
    virtual: Virtual | None = None
    has_no_limit: bool = False  # it came without a quota, as with cpuCFSQuota off, and so never gets one
    needs_quota: bool = False  # its quota was lifted, and has to be given back
    gpus_by_hook: bool = False  # an update through its runtime or systemd could take them away
    crio_shared_cpus: Mask = 0  # those that CRI-O has added to its cpuset for cpu-shared.crio.io
    overhead: int = 0  # its pod's
    unfollowed_resize: str = ""  # why its CPUs could not follow a resize that the runtime has carried out
    by_operator: OperatorTuning = AS_REQUESTED
    # These two count only while its request is local.
    unit: Mask = 0  # all CPUs of the socket, cache or NUMA nodes whose shared CPUs it runs on
    widened: bool = False  # it runs on the whole shared pool, until there is room on its unit

    @property
    def cpus(self) -> Mask:
        """All that it holds. The plan says which it runs on."""
        return cpulist.of(self.placement.cpu_order)

    @property
    def exclusive_cpus(self) -> Mask:
        """Those that it holds, or the pod CPUs that it follows."""
        return self.cpus | self.placement.pod_cpus

    @property
    def tuning(self) -> Tuning:
        """What the host is to have for it. An operator's settings count while it holds CPUs."""
        if self.by_operator == AS_REQUESTED or not self.placement.cpu_order:
            return self.request.tuned
        return self.by_operator.over(self.request.tuned)

    @property
    def set_by_operator(self) -> dict[str, str]:
        """The part of `tuning` that an operator has changed, as an annotation would spell the values."""
        if self.by_operator == AS_REQUESTED or not self.placement.cpu_order:
            return {}
        return {name: str(getattr(self.tuning, name)) for name in settings.shown(self.by_operator)}

    @property
    def is_steady(self) -> bool:
        """Whether it runs, and is being neither resized nor moved."""
        return self.phase == STARTED and not (self.before_resize or self.needs_update)

    @property
    def keeps_quota(self) -> bool:
        """Its own and its pod's, even if it is pinned. They bound gVisor, and size Kata's machine."""
        return self.virtual is not None

    @property
    def unthrottled(self) -> bool:
        """Whether its own quota is lifted: its CPUs bound it, and are no more than its limit."""
        request, size = self.request, self.request.size
        if self.keeps_quota or not self.placement.is_exclusive:
            return False
        if self.unfollowed_resize and not self.before_resize:  # its limit is no longer the one on record
            return False
        return not request.shares_pod_cpus or (
            not size.cpu_limit and size.millicpus >= 1000 * request.whole_cpus
        )

    @property
    def limit_to_give_back(self) -> int:
        """In millicpus. Zero if its quota is not bayplan's to set."""
        if not self.needs_quota or self.unthrottled:
            return 0
        # A resize brings its own quota. A larger one without its shares would look like a pod's limit.
        sizes = self.request.size, self.before_resize.size if self.before_resize else self.request.size
        return min(size.quota_millicpus for size in sizes)

    @property
    def keeps_cpuset(self) -> bool:
        """The one in its spec. Where there are no quotas, Kata makes its machine as large as the cpusets."""
        return self.virtual is not None and not self.virtual.has_quota

    @property
    def moves_directly(self) -> bool:
        """Whether its updates are written to its cgroup, and not sent to its runtime."""
        return self.standalone or self.gpus_by_hook

    @property
    def workload_cgroup(self) -> str:
        return self.pod_cgroup if self.virtual else self.cgroup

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
        if not self.allocations:
            return {}
        given = {name: value for each in self.allocations for name, value in each.variables.items()}
        return given | {plugins.VARIABLE: ",".join(self.from_plugins)}

    @property
    def mounts(self) -> list[plugins.Mount]:
        return [mount for allocation in self.allocations for mount in allocation.mounts]

    @property
    def notes(self) -> tuple[str, ...]:
        unmet = (each.sentence for each in self.unmet)
        return (*self.request.notes, *skipped.notes(self.request), *self.why.notes, *unmet)

    @property
    def unmet(self) -> tuple[Unmet, ...]:
        return (*skipped.unmet(self.request), *self.why.unmet)

    @property
    def standalone(self) -> bool:
        return self.namespace == STANDALONE_NAMESPACE

    @property
    def container(self) -> Container:
        """For an event that names only its id."""
        level, guaranteed = self.request.pod_level, self.request.guaranteed
        total = Size(level.millicpus, {RAM: level.memory} if level.memory else {}) if level else Size()
        pod = Pod(self.sandbox, self.uid, self.namespace, self.pod, {}, self.pod_cgroup, guaranteed, total)
        return Container(
            self.id, self.name, pod._replace(overhead=self.overhead), self.request.size, self.cgroup
        )

    @property
    def slice(self) -> str:
        """The cgroup above its pod's."""
        return self.pod_cgroup.rpartition("/")[0]

    @property
    def container_key(self) -> str:
        return container_key(self.uid, self.name)

    @property
    def label(self) -> str:
        return f"{self.namespace}/{self.pod}/{self.name}"


class RestartClaim(NamedTuple):
    """CPUs that are free, but that other pods avoid so that a container can come back to them."""

    uid: str
    name: str  # empty for the NUMA set of a whole pod
    sandbox: str  # empty after a reboot, until the pod comes back
    pod_cgroup: str
    cpu_order: tuple[int, ...]
    since: float
    stopped: str = ""  # the id of the container that held it, if that is known to have stopped
    devices: tuple[str, ...] = ()  # the paths of those from pools
    pool_cpus: Mask = 0  # what its named pool had, and may take back for it. Other pods do not avoid them
    # Of a whole pod:
    nodes: Mask = 0
    mems: Mask = 0
    charges: Charges = _NO_CHARGES

    @property
    def cpus(self) -> Mask:
        return cpulist.of(self.cpu_order)


class NamedPool(NamedTuple):
    """What one of the configuration's `cpu_pools` has now."""

    cpu_order: tuple[int, ...] = ()  # oldest first
    widened: bool = False  # its members' requests do not fit, so they run on the shared pool too
    tuning: Tuning = NONE  # while it has members


def container_key(uid: str, name: str) -> str:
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
    crowded_since: float = 0  # since when every refusal has been because other pods hold too much

    @property
    def container_key(self) -> str:
        return container_key(self.uid, self.name)

    @property
    def label(self) -> str:
        return f"{self.namespace}/{self.pod}/{self.name}"

    def is_recent(self, now: float) -> bool:
        """Whether the kubelet may still be trying."""
        return now - self.last < RETRY_WINDOW_SECONDS


class PoolCpusets(NamedTuple):
    """The cpusets of the pools' containers, as texts that are only ever compared."""

    direct: str = ""
    below_slices: str = ""  # with the names of the slices; empty if none is narrowed


class NodeState(NamedTuple):
    boot: str = ""
    synchronized: bool = False  # the grants have been compared with the runtime's containers in this boot
    doors: tuple[str, ...] = ()  # those through which that has happened
    runtime: Runtime = Runtime()
    sent: PoolCpusets = PoolCpusets()  # as last sent; empty if some containers may have missed it
    unconfirmed: tuple[str, ...] = ()  # containers whose update went with a reply that may have been lost
    slices: tuple[str, ...] = ()  # the cgroups that keep all containers below them off pinned CPUs
    # The containers whose creation or update is still open and has carried updates, with `sent` before that.
    open_replies: Mapping[str, PoolCpusets] = {}


class PluginLease(NamedTuple):
    """Written before a plugin is asked to allocate, and kept until it has confirmed the release.

    So a lease without a grant is a pending release, whether the grant has ended or was never made.
    """

    plugin: str
    id: str
    name: str
    namespace: str
    pod: str
    uid: str
    devices: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.plugin}/{self.id}"


class PluginHealth(NamedTuple):
    """What is wrong with a plugin. It is on record so that the next agent need not wait to find out."""

    boot: str = ""
    fault: str = ""  # why it failed its last check
    slow: bool = False  # it has done so by using up its time
    unhealthy_devices: tuple[str, ...] = ()  # a sentence for each of its first few unhealthy devices
    # For one that passes its checks, and yet times out while containers wait:
    timeouts: int = 0  # how often it has done so of late
    blocked_until: float = 0  # it is not asked again before this time
    blocked_pod: str = ""  # the uid, if all timeouts were for one pod; only that is then blocked


def plugin_device_name(plugin: str, device: str) -> str:
    return f"{plugin}/{device}"


def plugin_device(plugin: str, device: str, site: Site | None = None) -> PoolDevice:
    """It has a name where a configured pool's device has a device node."""
    name = plugin_device_name(plugin, device)
    return PoolDevice(Device(name, "", 0, 0), site._replace(name=name) if site else Site(name), plugin)


def devices_of(plugin: str, devices: tuple[PoolDevice, ...]) -> tuple[str, ...]:
    return tuple(each.device.path.partition("/")[2] for each in devices if each.plugin == plugin)
