"""A pod's total as it is now. The kernel is asked only where that may show pod-level resources."""

from collections.abc import Mapping, Sequence

from agent.cgroups import quotas
from agent.environment import Environment
from agent.placement.ledger import Ledger
from agent.workload import Container, Pod, Size


def of_all(environment: Environment, ledger: Ledger, containers: Sequence[Container]) -> list[Container]:
    by_pod: dict[str, dict[str, Size]] = {}
    for container in containers:
        by_pod.setdefault(container.pod.uid, {})[container.name] = container.size
    return [current(environment, ledger, each, by_pod[each.pod.uid]) for each in containers]


def current(
    environment: Environment, ledger: Ledger, container: Container, listed: Mapping[str, Size] = {}
) -> Container:
    """The container, with its pod's total. `listed` are more of the pod's containers, by name."""
    pod = container.pod
    sizes, recorded = {}, 0
    for grant in ledger.grants.in_pod(pod.uid):
        sizes[grant.name] = grant.request.size
        recorded = grant.request.pod_level.millicpus if grant.request.pod_level else recorded
    sizes.update(listed)
    sizes[container.name] = container.size
    if recorded:
        pod = pod._replace(total=pod.total._replace(millicpus=recorded))
    elif not _may_show_pod_level(sizes, pod.total.millicpus, guaranteed=pod.guaranteed):
        return container
    return _by_kernel(environment, container, pod)


def of_running(environment: Environment, ledger: Ledger, container: Container) -> Container:
    """For one that is adopted. Its pod may have shrunk, and then nothing shows it."""
    if container.pod.uid in ledger.grants.pod_level or not container.pod.total.millicpus:
        return current(environment, ledger, container)
    return _by_kernel(environment, container, container.pod)


def is_shown_by_resize(environment: Environment, ledger: Ledger, resized: Container) -> bool:
    """Whether this resize is the first proof of pod-level resources. `resized` has the `current` total.

    No container of an ordinary pod is as large as the pod, unless it is alone. The kubelet may raise a pod's
    quota after its containers', so the pod's weight, which it raises before, has to agree.
    """
    pod = resized.pod
    if pod.uid in ledger.grants.pod_level or not (pod.guaranteed and pod.cgroup and environment.tree.version):
        return False
    others = (grant for grant in ledger.grants.in_pod(pod.uid) if grant.name != resized.name)
    if resized.size.millicpus != pod.total.millicpus or not any(g.request.size.millicpus for g in others):
        return False
    return pod.total.millicpus + pod.overhead in quotas.request_of_pod(environment.tree, pod.cgroup)


def _by_kernel(environment: Environment, container: Container, pod: Pod) -> Container:
    total = pod.total._replace(millicpus=quotas.current_total(environment.tree, environment.undo, pod))
    return container._replace(pod=pod._replace(total=total))


def _may_show_pod_level(sizes: Mapping[str, Size], total: int, *, guaranteed: bool) -> bool:
    requested = 0
    for size in sizes.values():
        if size.cpu_limit:
            return True
        requested += size.millicpus
    if guaranteed:  # it may have shrunk since the runtime's total
        return total > 0 and len(sizes) > 1
    return requested > total
