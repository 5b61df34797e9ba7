"""A pod as the API server stores it, and Kubernetes' arithmetic on it. Amounts are in thousandths."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

CPU, MEMORY, HUGE_PAGES = "cpu", "memory", "hugepages-"
INIT, SIDECAR, APP, EPHEMERAL = "init", "sidecar", "app", "ephemeral"
GUARANTEED, BURSTABLE, BEST_EFFORT = "Guaranteed", "Burstable", "BestEffort"

Amounts = Mapping[str, int]


class Resources(NamedTuple):
    requests: Amounts
    limits: Amounts


class ContainerSpec(NamedTuple):
    name: str
    role: str
    resources: Resources
    variables: tuple[str, ...] = ()  # as NAME=VALUE, those that name devices


class PodSpec(NamedTuple):
    namespace: str
    name: str
    source: str  # where its manifest is
    containers: tuple[ContainerSpec, ...]  # in the order of their creation
    annotations: Mapping[str, str]
    labels: Mapping[str, str]
    runtime_handler: str
    overhead: Amounts
    resources: Resources  # the pod's own, which take the place of its containers' sums

    @property
    def qos(self) -> str:
        """Only CPU and memory count, and a zero is the same as no amount."""
        if any(name in amounts for amounts in self.resources for name in (CPU, MEMORY)):
            counted = [self.resources]
        else:
            counted = [container.resources for container in self.containers if container.role != EPHEMERAL]
        pairs = [(r.requests.get(name, 0), r.limits.get(name, 0)) for r in counted for name in (CPU, MEMORY)]
        if all(request == limit > 0 for request, limit in pairs):
            return GUARANTEED
        return BURSTABLE if any(request or limit for request, limit in pairs) else BEST_EFFORT

    @property
    def total(self) -> Resources:
        """The most that the containers use at once. The overhead is not part of it."""
        requests, limits = self._peak(lambda r: r.requests), self._peak(lambda r: r.limits)
        own = self.resources
        # A limit of the pod's stands in for its request only where no container has one.
        return Resources({**own.limits, **requests, **own.requests}, {**limits, **own.limits})

    def defaulted(self) -> "PodSpec":
        """With the requests that the API server fills in for a pod that has limits of its own."""
        if not self.resources.limits:
            return self
        return self._replace(resources=Resources(self.total.requests, self.resources.limits))

    def _peak(self, side: Callable[[Resources], Amounts]) -> Amounts:
        """An init container runs beside the sidecars before it, and ends before anything after it starts."""
        running: Counter[str] = Counter()
        peak: Counter[str] = Counter()
        for container in self.containers:
            now = running + Counter(side(container.resources))
            peak |= now
            if container.role != INIT:
                running = now
        return peak
