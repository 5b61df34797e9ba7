"""What the oracle goes by: the manifests, the kernel's files, and what the agent says.

That is the list of problems, and the CPUs of each named pool. The oracle holds both against the kernel.
"""

from typing import NamedTuple

from tests.harm.manifests import GUARANTEED

# A BestEffort pod that always runs. Its CPUs show where the shared pool is.
WITNESS = "witness"
# The accident that no event reports.
DISCARDED = "a later plugin fails"


class Entry(NamedTuple):
    reason: str
    pod: str
    container: str


class Step(NamedTuple):
    kind: str
    pod: str = ""  # the only one that it has acted on
    accident: str = ""
    detail: object = ""

    def __str__(self):
        return " ".join(str(part) for part in (self.kind, self.pod, self.detail) if part) + (
            f", but {self.accident}" if self.accident else ""
        )


class Workload(NamedTuple):
    """A running container, as the kernel has it. Quotas are in millicpus, and infinite for none."""

    pod: object
    name: str
    id: str
    cpus: frozenset[int]
    own_cpus: frozenset[int]  # those of `cpus` that are in no pool, not even a named one
    mems: frozenset[int]
    quota: float
    pod_quota: float
    is_pinned: bool  # also if all its CPUs are offline, and it runs on the shared pool

    @property
    def can_use(self):
        return min(self.quota, self.pod_quota, 1000 * len(self.cpus))

    @property
    def sizes(self):
        """While a resize is not finished, either of two is right."""
        return [version.effective(self.name) for version in self.pod.versions]

    def __repr__(self):
        return (
            f"{self.pod.name}/{self.name} {self.sizes} on CPUs {sorted(self.cpus)} and nodes "
            f"{sorted(self.mems)}, with quota {self.quota} in {self.pod_quota}"
        )


class Observation:
    def __init__(self, pods, files, configuration, entries, pools, machine_sizes, has_lost_reply):
        self.has_lost_reply = has_lost_reply  # so the pools' containers may have pools of different ages
        self.pods, self.files, self.entries, self.machine_sizes = pods, files, entries, machine_sizes
        self.configuration, self.online = configuration, files.online()
        self.pools, self.pooled = pools, frozenset().union(*pools.values())
        self.shared = files.cpus(pods[WITNESS].running["app"].cgroup)
        self.workloads = [self._workload(pod, name) for pod in pods.values() for name in pod.running]

    def _workload(self, pod, name):
        files, container = self.files, pod.running[name]
        cpus, quotas = files.cpus(container.cgroup), map(files.quota, (container.cgroup, pod.cgroup))
        own = cpus - self.shared - self.pooled
        may_be_pinned = any(due.count for due in dues_of(pod, name))
        if pod.manifest.pool and not may_be_pinned:
            own = frozenset()  # it is a member, wherever it runs
        if pod.manifest.settings.get("cpus") == "reserved":
            own -= self.configuration.reserved
        if self.has_lost_reply and own != cpus:
            own = frozenset()
        has_lost_cpus = may_be_pinned and self.lists("cpus_offline", pod=pod, name=name)
        mems = files.mems(container.cgroup)
        return Workload(pod, name, container.id, cpus, own, mems, *quotas, bool(own or has_lost_cpus))

    def of(self, pod):
        return [each for each in self.workloads if each.pod is pod]

    def own_cpus(self, pod):
        return frozenset().union(*(each.own_cpus for each in self.of(pod)))

    def lists(self, *reasons, pod=None, name=None):
        """Whether there is an entry with one of these reasons. One for a whole pod names its containers."""
        return any(
            entry.reason in reasons
            and (pod is None or entry.pod == pod.name)
            and (name is None or entry.container in ("", name))
            for entry in self.entries
        )


class Due(NamedTuple):
    """The exclusive CPUs that the manual gives to a container, where the configuration pins its pod."""

    count: int = 0
    are_pod_cpus: bool = False
    is_certain: bool = True  # false where the runtime's data may not show the pod-level resources


def dues_of(pod, name):
    """One for each size that a resize leaves open."""
    return [_due(version, name, pod.is_settled) for version in pod.versions]


def _due(manifest, name, is_settled):
    if manifest.qos != GUARANTEED or manifest.settings.get("cpus") in ("shared", "reserved"):
        return Due()
    if manifest.pool and "cpus" not in manifest.settings:
        return Due()
    resources = manifest.container(name).resources
    if _whole_cpus(resources) or not manifest.pod_level:
        return Due(_whole_cpus(resources))
    total, fraction = divmod(manifest.pod_level.request, 1000)
    if fraction:
        return Due()
    holders = manifest.lasting if is_settled else manifest.containers
    rest = total - sum(_whole_cpus(each.resources) for each in holders)
    shows_pod_level = not resources.limit or resources.limit > resources.request
    return Due(max(rest, 1), are_pod_cpus=True, is_certain=rest > 0 and shows_pod_level)


def _whole_cpus(resources):
    cpus, fraction = divmod(resources.request, 1000)
    return cpus if resources.request == resources.limit and not fraction else 0
