"""The counts that the Node shows for device pools and plugins' pools. No I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from agent.cluster.pods import ApiPod
from agent.gen.rpc.bayplan.cluster.v1 import Resource
from agent.policy import quantities, resources
from agent.workload import version_numbers

# The scheduler reads the second. The kubelet would copy it from the first, but only at its next report.
_LISTS = "capacity", "allocatable"
_OLDEST_KUBELET = 1, 33


def kubelet_can_tell(node: Mapping[str, Any]) -> bool:
    """Whether it writes down the pods' requests. Before its first pod, only its version says so."""
    version = version_numbers(node.get("status", {}).get("nodeInfo", {}).get("kubeletVersion", ""))
    return not version or version >= _OLDEST_KUBELET


def usable(offered: Sequence[Resource], pods: Sequence[ApiPod]) -> dict[str, int]:
    """The devices that requests have or can get. The scheduler subtracts the requests by itself."""
    restarting = {(pod.uid, name) for pod in pods if pod.alive for name in pod.restarting}
    counts = {}
    for each in offered:
        kept = sum(it.count for it in each.kept if (it.uid, it.container) in restarting)
        counts[each.name] = max(each.free - kept, 0) + each.requested
    return counts


def covering(counts: Mapping[str, int], pods: Sequence[ApiPod]) -> dict[str, int]:
    """A kubelet that restarts admits its pods again, and would end those that a count no longer covers."""
    requested = sum((Counter(pod.requested) for pod in pods if not pod.ended), Counter())
    return {name: max(count, requested[name]) for name, count in counts.items()}


def advertised(node: Mapping[str, Any]) -> dict[str, dict[str, int]]:
    status = node.get("status", {})
    return {
        field: {
            name: quantities.whole(quantities.parse(amount))
            for name, amount in status.get(field, {}).items()
            if resources.is_ours(name)
        }
        for field in _LISTS
    }


def changes(node: Mapping[str, Any], counts: Mapping[str, int]) -> dict[str, dict[str, str | None]]:
    """A patch of the Node's status. Empty if nothing differs.

    A resource that goes is removed, and never set to zero: the kubelet overlooks one that the Node lacks.
    """
    old = advertised(node)
    if all(each == counts for each in old.values()):
        return {}
    new = {name: str(count) for name, count in counts.items()}
    return {field: dict.fromkeys(old[field]) | new for field in _LISTS}
