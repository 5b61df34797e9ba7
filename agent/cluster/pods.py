"""The node's pods as the API server has them, and what follows from comparing them with the agent's view."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from agent.gen.rpc.bayplan.cluster.v1 import Inventory
from agent.hooks import resource_requests
from agent.placement.records import RETRY_WINDOW_SECONDS
from agent.policy import quantities

PENDING, RUNNING = "Pending", "Running"


class ApiPod(NamedTuple):
    uid: str
    namespace: str
    name: str
    phase: str = RUNNING
    terminating: bool = False
    movable: bool = False  # a controller would make another, and not for this node alone
    containers: frozenset[str] = frozenset()  # all but the ephemeral ones
    restarting: frozenset[str] = frozenset()  # those that come back after they stop
    requests: Mapping[str, Mapping[str, str]] = {}  # for bayplan's extended resources, by container
    requested: Mapping[str, int] = {}  # the most of each that its containers use at once

    @classmethod
    def of(cls, item: dict[str, Any]) -> "ApiPod":
        metadata, spec = item["metadata"], item["spec"]
        owners = [it["kind"] for it in metadata.get("ownerReferences", ()) if it.get("controller")]
        # The uid under which the kubelet runs a static_uid pod. Its mirror in the API has another.
        static_uid = metadata.get("annotations", {}).get("kubernetes.io/config.mirror")
        main, init = spec["containers"], spec.get("initContainers", [])
        restarting = [it for it in main if it.get("restartPolicy", spec.get("restartPolicy")) != "Never"]
        restarting += [it for it in init if it.get("restartPolicy") == "Always"]
        requests = {it["name"]: amounts for it in (*main, *init) if (amounts := _requests(it))}
        return cls(
            static_uid or metadata["uid"],
            metadata["namespace"],
            metadata["name"],
            item.get("status", {}).get("phase", PENDING),
            terminating="deletionTimestamp" in metadata,
            movable=bool(owners) and static_uid is None and not {"DaemonSet", "Node"}.intersection(owners),
            containers=frozenset(it["name"] for it in (*main, *init)),
            restarting=frozenset(it["name"] for it in restarting),
            requests={} if static_uid else requests,  # any pod's author can write another pod's uid there
            requested=_peak(init, main),
        )

    @property
    def alive(self) -> bool:
        return self.phase in (PENDING, RUNNING) and not self.terminating

    @property
    def ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


def _requests(container: Mapping[str, Any]) -> dict[str, str]:
    return resource_requests.ours(container.get("resources", {}).get("requests", {}))


def _count(amount: str) -> int:
    try:
        return quantities.whole(quantities.parse(amount))
    except ValueError:  # too large for any pool, so the agent refuses the container
        return 0


def _peak(init: Sequence[Mapping[str, Any]], main: Sequence[Mapping[str, Any]]) -> Counter[str]:
    """An init container runs beside the sidecars before it, and ends before anything after it starts."""
    running, peak = Counter[str](), Counter[str]()
    for index, container in enumerate((*init, *main)):
        amounts = _requests(container).items()
        now = running + Counter({name: _count(it) for name, it in amounts})
        peak |= now
        if index >= len(init) or container.get("restartPolicy") == "Always":
            running = now
    return peak


def kubelet_is_behind(pods: Iterable[ApiPod], inventory: Inventory) -> bool:
    """Whether the kubelet has yet to report a pod's start or end. The agent gets no event when it does."""
    started = set(inventory.started_pods)
    return any(pod.terminating or (pod.phase == RUNNING) != (pod.uid in started) for pod in pods)


def to_evict(
    pods: Sequence[ApiPod], inventory: Inventory, after: float, now: float
) -> Iterator[tuple[ApiPod, str]]:
    """The pods that have lacked free resources for `after` seconds, each with its refusal."""
    recent = [row for row in inventory.refusals if now - row.last < RETRY_WINDOW_SECONDS]
    for pod in pods:
        rows = [row for row in recent if row.uid == pod.uid and row.container in pod.containers]
        # A pod that also has a wrong request would not run on another node either.
        if pod.movable and pod.alive and rows and all(row.crowded_since for row in rows):
            longest = max(rows, key=lambda row: row.last - row.crowded_since)
            if longest.last - longest.crowded_since >= after:
                yield pod, longest.message
