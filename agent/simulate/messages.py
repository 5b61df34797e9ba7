"""A pod as the kubelet and the runtime describe it over NRI.

The engine gets these through the NRI door's own translation, so it learns no more here than on a node.
"""

from agent.gen import nri_pb2 as nri
from agent.policy import quantities
from agent.simulate import pods, specs
from agent.simulate.pods import CPU, MEMORY, Amounts, ContainerSpec, PodSpec

_PARENTS = {pods.GUARANTEED: "", pods.BURSTABLE: "/burstable", pods.BEST_EFFORT: "/besteffort"}
_MIN_SHARES, _MAX_SHARES = 2, 262144
_PERIOD, _MIN_QUOTA = 100_000, 1000
_MAX_INT64 = (1 << 63) - 1


def pod(spec: PodSpec, uid: str) -> nri.Pod:
    message = nri.Pod(id=uid, uid=uid, namespace=spec.namespace, name=spec.name, annotations=spec.annotations)
    message.labels.update(spec.labels)
    message.runtime_handler = spec.runtime_handler
    message.linux.cgroup_parent = f"/kubepods{_PARENTS[spec.qos]}/pod{uid}"
    # The kubelet leaves huge pages and the overhead out of a pod's totals.
    requests, limits = spec.total
    message.linux.totals.CopyFrom(_resources(requests.get(CPU, 0), limits))
    return message


def container(spec: ContainerSpec, owner: PodSpec, sandbox: nri.Pod) -> nri.Container:
    requests, own = spec.resources
    # Where it has no limit it gets the pod's, and with that the pod's limit as its request.
    limits = {name: own.get(name) or owner.resources.limits.get(name, 0) for name in (CPU, MEMORY)}
    resources = _resources(requests.get(CPU, limits[CPU]), limits)
    for name, amount in own.items():
        if size := specs.page_bytes(name):
            resources.huge_pages.add(page_size=f"{size >> 10}KB", limit=quantities.whole(amount))
    message = nri.Container(id=f"{sandbox.id}-{spec.name}", pod_id=sandbox.id, name=spec.name)
    message.linux.cgroups_path = f"{sandbox.linux.cgroup_parent}/{message.id}"
    message.linux.resources.CopyFrom(resources)
    message.variables.extend(each.encode(errors="replace") for each in spec.variables)
    return message


def _resources(millicpus: int, limits: Amounts) -> nri.Resources:
    message = nri.Resources()
    message.cpu.shares.value = min(max(millicpus * 1024 // 1000, _MIN_SHARES), _MAX_SHARES)
    if limit := limits.get(CPU):
        message.cpu.quota.value = min(max(limit * _PERIOD // 1000, _MIN_QUOTA), _MAX_INT64)
        message.cpu.period.value = _PERIOD
    message.memory.limit.value = min(quantities.whole(limits.get(MEMORY, 0)), _MAX_INT64)
    return message
