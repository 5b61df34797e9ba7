"""What a container asks for and may have. It is decided at creation; a resize changes only its size."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from agent.policy.devices import Device
from agent.policy.rlimits import Limit
from agent.policy.settings import MACHINE, PINNED, PREFER_ISOLATED, SHARED, TABLE, WHOLE
from agent.policy.tuning import NONE, Frequency, Tuning
from agent.problem import Unmet
from agent.topology.costs import Link, Site
from agent.topology.cpulist import Mask
from agent.workload import Size


class PoolDevice(NamedTuple):
    """One device of a pool."""

    device: Device
    site: Site
    plugin: str = ""  # the plugin that offers it, if it is not a device node

    @property
    def key(self) -> object:
        """What identifies it in any pool."""
        return self.device.path if self.plugin else self.device.number


class DevicePoolRequest(NamedTuple):
    """Any `number` of a pool's members."""

    pool: str
    number: int
    members: tuple[PoolDevice, ...]
    preferred: tuple[str, ...] = ()  # the paths of those that a plugin prefers


class PodLevel(NamedTuple):
    """What is known of a pod with pod-level resources."""

    millicpus: int  # its whole request
    memory: int = 0  # its limit in bytes, at its creation
    cpus: int = 0  # how many pod CPUs it has, if this container shares them


_Base = TypeVar("_Base", Tuning, "OperatorTuning")


class OperatorTuning(NamedTuple):
    """What `bayplan tune` has set. Each default leaves that setting, or that end of the range, as it is."""

    governor: str = ""
    frequency: Frequency = Frequency()

    def over(self, base: _Base) -> _Base:
        ends = (own or other for own, other in zip(self.frequency, base.frequency, strict=True))
        return base._replace(governor=self.governor or base.governor, frequency=Frequency(*ends))


AS_REQUESTED = OperatorTuning()


class Request(NamedTuple):
    size: Size = Size()
    guaranteed: bool = False
    wants: str = SHARED
    or_exclusive: bool = False  # ordinary CPUs will do if too few isolated ones are free
    requires_pinning: str = ""  # the origin of a container-scoped setting that needs it pinned
    numa: str = TABLE["numa"].default
    numa_scope: str = TABLE["numa_scope"].default
    bind_memory: bool = TABLE["bind_memory"].default
    tuning: Tuning = NONE  # as asked for; `tuned` is what applies
    rlimits: Mapping[str, Limit] = {}
    devices: tuple[Device, ...] = ()
    profile: str = ""
    notes: tuple[str, ...] = ()
    numa_spread: str = TABLE["numa_spread"].default
    prefer: str = TABLE["prefer"].default
    align: str = TABLE["align"].default
    cores: str = TABLE["cores"].default
    core_type: str = TABLE["core_type"].default
    smt: bool = TABLE["smt"].default
    plus_shared: bool = TABLE["plus_shared"].default
    memory_type: tuple[str, ...] = TABLE["memory_type"].default  # empty: any
    memory_policy: str = TABLE["memory_policy"].default
    unlisted_pages: bool = False  # it may use any of its pod's huge pages
    sites: tuple[Site, ...] = ()  # of the devices and NICs that it has whatever is picked
    picks: tuple[DevicePoolRequest, ...] = ()
    links: tuple[Link, ...] = ()
    origins: Mapping[str, str] = {}  # the annotation or profile behind each setting that is not a default
    container_scoped: tuple[str, ...] = ()  # the settings that name this container rather than its pod
    cgroup_keys: Mapping[str, str] = {}
    left_to_runtime: Mapping[str, str] = {}  # the settings that CRI-O applies itself, with their values
    subscribed: bool = False  # it has a notifier for changes of its CPUs
    named_cpus: Mask = 0
    named_mems: Mask = 0
    plugins: Mapping[str, Mapping[str, int]] = {}  # how many devices, by plugin and pool
    preferred_nodes: Mask = 0  # where a plugin prefers its CPUs to be
    gpu_nodes: Mask = 0  # the memory nodes of the GPUs that it may have without bayplan
    unmet: tuple[Unmet, ...] = ()  # what it goes without until it restarts; `skipped` works out the rest
    strict: bool = TABLE["strict"].default
    kept_shared: str = ""  # why it has no exclusive CPUs until it restarts, whatever it asks for
    pod_level: PodLevel | None = None
    cpu_pool: str = TABLE["cpu_pool"].default  # as asked for; `named_pool` is what applies
    locality: str = TABLE["locality"].default

    @property
    def whole_cpus(self) -> int:
        """How many CPUs it could have to itself: none unless it is Guaranteed a whole number.

        With the shared pool besides, a fraction can run there. Pod CPUs count for each container on them.
        """
        if self.pod_level and self.pod_level.cpus:
            return self.pod_level.cpus
        if not self.guaranteed or self.size.cpu_limit:
            return 0
        cpus, fraction = divmod(self.size.millicpus, 1000)
        return cpus if self.plus_shared or not fraction else 0

    @property
    def shares_pod_cpus(self) -> bool:
        return self.pod_level is not None and self.pod_level.cpus > 0

    @property
    def needs_whole_cores(self) -> bool:
        return self.cores == WHOLE or not self.smt

    @property
    def cpus_as_asked(self) -> str:
        return PREFER_ISOLATED if self.or_exclusive else self.wants

    @property
    def is_sidecar(self) -> bool:
        """Whether it is too small for any setting that needs exclusive CPUs to be meant for it."""
        return self.size.millicpus < 1000

    @property
    def pinnable(self) -> bool:
        """Whether a new container with this request gets exclusive CPUs."""
        return self.wants in PINNED and self.whole_cpus > 0

    @property
    def pinned(self) -> bool:
        return self.wants in PINNED and self.whole_cpus > 0 and not self.kept_shared

    @property
    def pool(self) -> str:
        return SHARED if self.wants in PINNED and not self.pinned else self.wants

    @property
    def named_pool(self) -> str:
        """The pool of which it is a member. One that is pinned is a member of none."""
        return self.cpu_pool if self.cpu_pool and self.pool == SHARED else ""

    @property
    def is_local(self) -> bool:
        """Whether it is to stay on a part of the shared pool."""
        return self.locality != MACHINE and self.pool == SHARED and not self.pod_scoped

    @property
    def locality_in_effect(self) -> str:
        """Empty unless it is a local container."""
        return self.locality if self.is_local else ""

    @property
    def tuned(self) -> Tuning:
        return self.tuning if self.pinned and not self.is_sidecar else NONE

    @property
    def pod_scoped(self) -> bool:
        is_placed = self.numa_scope == "pod" and self.guaranteed and self.wants in (*PINNED, SHARED)
        return is_placed and not self.named_pool

    @property
    def binds_memory(self) -> bool:
        if not (self.bind_memory and (self.guaranteed or self.pod_level)):
            return False
        has_pod_level = self.size.cpu_limit > 0 or self.pod_level is not None
        may_hold_pod_cpus = has_pod_level and self.guaranteed and self.wants in PINNED
        return self.pinned or self.pod_scoped or may_hold_pod_cpus

    def demoted(self, cause: str) -> "Request":
        """For a running container that is to go without exclusive CPUs until it restarts."""
        return self._replace(kept_shared=cause)

    def lacking(self, *unmet: Unmet) -> "Request":
        return self._replace(unmet=(*self.unmet, *unmet))

    def why_not_pinned(self) -> tuple[str, str]:
        """The cause and its remedy."""
        if self.wants not in PINNED:
            return f"this container's CPUs are {self.wants}", "ask for exclusive ones"
        if not self.guaranteed:
            remedy = "give every container equal CPU and memory requests and limits"
            return "the pod is not Guaranteed", remedy
        if self.size.cpu_limit:
            return "this container's CPU limit is above its request", "make the two equal"
        return f"this container requests {self.size.millicpus}m", "request a whole number of CPUs"
