"""Pods, containers and runtimes as the engine sees them, whichever door they came through."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from agent.topology.cpulist import Mask

# The namespace of containers outside Kubernetes, such as Podman's. No real one can have this name.
STANDALONE_NAMESPACE = "_host"
# Where a container finds its placement file: at the top, since a mount below a read-only volume would fail.
PLACEMENT_MOUNT = "/.bayplan"
# In place of a runtime's version, where a prediction does not know it: every setting counts as supported.
NEWEST = "newest"
# The variable from which NVIDIA's hook takes a container's GPUs, and how the paths of their nodes begin.
NVIDIA_VARIABLE, NVIDIA_DEVICES = "NVIDIA_VISIBLE_DEVICES", "/dev/nvidia"
# NVIDIA's device plugin can name GPUs by mounts in this folder instead, and then sets the variable to it.
NVIDIA_MOUNTS = "/var/run/nvidia-container-devices"
# NRI does not say that a container is privileged. Such a one has every device of the host, this one too.
_SIGN_OF_PRIVILEGE = "/dev/kmsg"
# In microseconds. The period is the kubelet's default, and the smallest quota is the kernel's.
QUOTA_PERIOD, SMALLEST_QUOTA = 100_000, 1000


def quota_for(millicpus: int, period: int = QUOTA_PERIOD) -> int:
    return max(millicpus * period // 1000, SMALLEST_QUOTA)


class Size(NamedTuple):
    millicpus: int = 0
    # Bytes by kind of memory: machine.RAM, or a size of huge page.
    memory: Mapping[str, int] = {}
    capped: bool = False  # `millicpus` is the most that CPU shares can express, and the request may be larger
    cpu_limit: int = 0  # in millicpus, where it is above the request although the pod is Guaranteed

    @property
    def quota_millicpus(self) -> int:
        """In a Guaranteed pod, what the kubelet's quota allows."""
        return self.cpu_limit or self.millicpus

    def updated(self, update: "Size") -> "Size":
        """What is zero or missing in an update stays as it is."""
        cpu = update if update.millicpus else self
        return Size(cpu.millicpus, {**self.memory, **update.memory}, cpu.capped, cpu.cpu_limit)


class Pod(NamedTuple):
    sandbox: str  # changes when the runtime rebuilds the pod; the uid does not
    uid: str
    namespace: str
    name: str
    annotations: Mapping[str, str] = {}
    cgroup: str = ""
    guaranteed: bool = False
    total: Size = Size()  # the most that its containers use at once; zero when the runtime does not say
    labels: Mapping[str, str] = {}
    runtime_handler: str = ""
    netns: str = ""  # the path of its network namespace; empty for a pod on the host's network
    pid: int = 0  # of its sandbox's process, if the runtime names one
    overhead: int = 0  # the millicpus that its runtime class adds for the sandbox
    virtual: bool = False  # it is known to run under gVisor or Kata

    @property
    def standalone(self) -> bool:
        """Such a pod stands for one container, and has no cgroup."""
        return self.namespace == STANDALONE_NAMESPACE


class DeviceNode(NamedTuple):
    path: str
    type: str
    major: int
    minor: int


class DeviceHint(NamedTuple):
    """A device that a container is said to have. `policy/device_hints.py` has the kinds."""

    kind: str
    name: str
    source: str  # what says so, in words for `explain`


class Container(NamedTuple):
    id: str
    name: str
    pod: Pod
    size: Size = Size()
    cgroup: str = ""
    # What it has now. An empty set means that nobody has restricted it.
    cpus: Mask = 0
    mems: Mask = 0
    throttled: bool = True
    running: bool = False
    devices: tuple[DeviceNode, ...] = ()  # those in its spec already, such as a device plugin's
    listed_devices: tuple[str, ...] = ()  # the paths in its BAYPLAN_DEVICES variable
    hides_huge_pages: bool = False  # containerd leaves them out of the spec unless told otherwise
    # Outside Kubernetes, what its user has given as --cpuset-cpus and --cpuset-mems.
    named_cpus: Mask = 0
    named_mems: Mask = 0
    runtime: "Runtime | None" = None  # if it is not the one that is connected through NRI
    oci: bool = False  # it comes through the OCI door
    listed_plugins: tuple[str, ...] = ()  # the entries in its BAYPLAN_PLUGINS variable
    gpus_by_hook: bool = False  # see `has_gpus_by_hook`
    named_gpus: tuple[str, ...] = ()  # see `named_gpus`
    user_namespace: bool = False  # it has one in which the host's root is nobody
    fixed_rlimits: tuple[str, ...] = ()  # the types that its runtime sets after the door has had its turn
    hints: tuple[DeviceHint, ...] = ()
    # The type, major and minor of each device with a cgroup rule of its own. Read only if it is privileged.
    device_rules: frozenset[tuple[str, int, int]] = frozenset()
    resources: Mapping[str, str] = {}  # what it requests of bayplan's extended resources, which no door knows

    @property
    def label(self) -> str:
        return f"{self.pod.namespace}/{self.pod.name}/{self.name}"

    @property
    def privileged(self) -> bool:
        return is_privileged(self.devices)


def is_privileged(devices: Iterable[DeviceNode]) -> bool:
    return any(device.path == _SIGN_OF_PRIVILEGE for device in devices)


def named_gpus(visible: Sequence[str], mount_points: Iterable[str]) -> tuple[str, ...]:
    """The GPUs that NVIDIA's runtime may add to a container, by whatever names they were given."""
    folder = f"{NVIDIA_MOUNTS}/"
    mounted = [path.removeprefix(folder) for path in mount_points if path.startswith(folder)]
    return (*mounted, *(name for name in visible if not (mounted and name == NVIDIA_MOUNTS)))


def has_gpus_by_hook(visible: Sequence[str], device_paths: Iterable[str]) -> bool:
    """Whether NVIDIA_VARIABLE names GPUs that the spec lacks. Only NVIDIA's legacy hook can give those."""
    if not visible or visible[0] in ("", "void"):
        return False
    return not any(path.startswith(NVIDIA_DEVICES) for path in device_paths)


def version_numbers(version: str) -> tuple[int, ...]:
    """The first three, of a runtime's version or the kernel's."""
    return tuple(map(int, re.findall("[0-9]+", version)[:3]))


class Runtime(NamedTuple):
    name: str = ""
    version: str = ""

    @property
    def is_crio(self) -> bool:
        return self.name == "cri-o"

    @property
    def takes_rlimits(self) -> bool:
        """Runtimes built on NRI 0.3 drop an adjustment's rlimits without a word."""
        if self.is_crio:
            return not (1, 26) <= self.release < (1, 29)
        return not (1, 7) <= self.release < (1, 7, 7)

    @property
    def takes_memory_policy(self) -> bool:
        """It came with NRI 0.12."""
        return self.version == NEWEST or self.release >= ((1, 37) if self.is_crio else (2, 3))

    @property
    def release(self) -> tuple[int, ...]:
        return version_numbers(self.version)
