"""Pods as users write them, and what Kubernetes makes of that. CPU is in millicpus, and zero is unset."""

from collections.abc import Mapping
from typing import NamedTuple

GUARANTEED, BURSTABLE, BEST_EFFORT = "guaranteed", "burstable", "besteffort"
INIT, SIDECAR, APP = "init", "sidecar", "app"
RUNC, GVISOR, KATA = "runc", "runsc", "kata"
GIB = 1 << 30


class Resources(NamedTuple):
    request: int = 0
    limit: int = 0
    memory: int = 0  # both its request and its limit, in bytes

    @property
    def is_guaranteed(self):
        return bool(self.memory) and 0 < self.request == self.limit

    def __repr__(self):
        return f"{self.request}m/{self.limit}m/{self.memory / GIB:g}Gi"


class ContainerSpec(NamedTuple):
    name: str
    resources: Resources = Resources()
    role: str = APP
    pages: int = 0  # huge pages of 2 MiB

    def __repr__(self):
        return f"{self.name} {self.resources}" + (f" with {self.pages} pages" if self.pages else "")


class Manifest(NamedTuple):
    name: str
    containers: tuple[ContainerSpec, ...]  # in the order in which they start
    pod_level: Resources | None = None
    handler: str = RUNC
    overhead: int = 0
    settings: Mapping[str, str] = {}  # pod-wide annotations, without ".bayplan"

    @property
    def virtual(self):
        return self.handler != RUNC

    @property
    def pool(self):
        return self.settings.get("cpu-pool", "")

    @property
    def lasting(self):
        return [each for each in self.containers if each.role != INIT]

    @property
    def qos(self):
        all_resources = [self.pod_level] if self.pod_level else [each.resources for each in self.containers]
        if all(each.is_guaranteed for each in all_resources):
            return GUARANTEED
        return BURSTABLE if any(map(any, all_resources)) else BEST_EFFORT

    @property
    def pages(self):
        return sum(each.pages for each in self.containers)

    @property
    def total(self):
        """Without overhead. A pod has a limit only if each of its containers has one."""
        if self.pod_level:
            return self.pod_level
        all_have = [all(each.resources[field] for each in self.containers) for field in range(3)]
        request, limit, memory = map(self.most_at_once, Resources._fields)
        return Resources(request, limit if all_have[1] else 0, memory if all_have[2] else 0)

    def most_at_once(self, field):
        """An init container runs beside the sidecars that are listed before it."""
        most = running = 0
        for each in self.containers:
            amount = getattr(each.resources, field)
            most = max(most, running + amount)
            if each.role != INIT:
                running += amount
        return most

    def container(self, name):
        return next(each for each in self.containers if each.name == name)

    def effective(self, name):
        """A container that has no limit of its own gets the pod-level one."""
        own, pod = self.container(name).resources, self.pod_level or Resources()
        return Resources(own.request, own.limit or pod.limit, own.memory or pod.memory)

    def with_resources(self, name, resources):
        changed = (it._replace(resources=resources) if it.name == name else it for it in self.containers)
        return self._replace(containers=tuple(changed))

    @property
    def is_valid(self):
        """As the API server checks it."""
        pod, all_resources = self.pod_level, [each.resources for each in self.containers]
        if any(0 < each.limit < each.request for each in (*all_resources, pod or Resources())):
            return False
        if not pod:
            return True
        if pod.limit and any(each.limit > pod.limit for each in all_resources):
            return False
        fits_memory = not pod.memory or self.most_at_once("memory") <= pod.memory
        return fits_memory and self.most_at_once("request") <= pod.request
