"""A notification object, the pods that it is for, and a node's answer in its status. No I/O."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from agent.cluster.pods import PENDING, RUNNING, ApiPod
from agent.gen.rpc.bayplan.v1 import Notification
from agent.notify import selectors
from agent.notify.selectors import Requirement

Answer = dict[str, Any]

_ANSWER_BYTES = 32 << 10
# Each write costs the server as much as the whole status. Above the first size nodes add only failures, and
# above the second no results. That leaves room for 1,000 bare answers in etcd's 1.5 MiB.
_LARGE_STATUS_BYTES, _FULL_STATUS_BYTES = 64 << 10, 256 << 10
_MESSAGE_LENGTH, _MOST_RESULTS = 300, 500  # as in the definition
_SUCCEEDED, _SKIPPED = "succeeded", "skipped"


class NotificationObject(NamedTuple):
    uid: str
    namespace: str
    name: str
    created: float  # by the API server's clock, rounded down to a second
    deadline: float
    deleting: bool
    notifier: str
    selector: list[Requirement]
    pod: str
    container: str
    answers: list[Answer]

    @classmethod
    def of(cls, item: Mapping[str, Any]) -> "NotificationObject":
        metadata, spec = item["metadata"], item["spec"]
        selector = selectors.of_object(spec["selector"])
        return cls(
            metadata["uid"],
            metadata["namespace"],
            metadata["name"],
            created=_created(metadata),
            deadline=_created(metadata) + spec["deadlineSeconds"],
            deleting="deletionTimestamp" in metadata,
            notifier=spec["notifier"],
            selector=selector,
            pod=spec.get("pod", ""),
            container=spec.get("container", ""),
            answers=item["status"]["nodes"],
        )

    @property
    def id(self) -> str:
        """In the agent's record. An object that is deleted and made again has another uid."""
        return f"object-{self.uid}"

    def answer_of(self, node: str) -> Answer:
        """Empty if it has none."""
        return next((each for each in self.answers if each["name"] == node), {})

    def choose(self, items: Iterable[Mapping[str, Any]]) -> list[ApiPod]:
        """Of a list of pods, those that match and are no newer than the object."""
        pods = [
            ApiPod.of(dict(item))
            for item in items
            if item["metadata"]["namespace"] == self.namespace
            and self.pod in ("", item["metadata"]["name"])
            and selectors.matches(self.selector, item["metadata"].get("labels", {}))
            and _created(item["metadata"]) <= self.created
        ]
        return [pod for pod in pods if pod.phase in (PENDING, RUNNING)]

    def patch(self, node: str, answer: Answer) -> list[dict[str, Any]]:
        """A JSON patch. It names no version, so other nodes' writes do not make it conflict."""
        value = _shortened({"name": node, **answer}, len(json.dumps(self.answers)))
        same_object = {"op": "test", "path": "/metadata/uid", "value": self.uid}
        names = [each["name"] for each in self.answers]
        if node not in names:
            return [same_object, {"op": "add", "path": "/status/nodes/-", "value": value}]
        path = f"/status/nodes/{names.index(node)}"
        same_node = {"op": "test", "path": f"{path}/name", "value": node}
        return [same_object, same_node, {"op": "replace", "path": path, "value": value}]


def waiting(why: str) -> Answer:
    return _answer("Waiting", why)


def running() -> Answer:
    return _answer("Running", "the agent has been asked")


def too_late(earlier: Answer) -> Answer:
    why = earlier.get("message", "the node did not see the object in time")
    return _answer("Failed", f"nothing has run, and the deadline has passed: {why}")


def not_on_record() -> Answer:
    return _answer("Failed", "the node has no record of the results; the notifier may or may not have run")


def no_pods() -> Answer:
    return _answer("Skipped", "its pods on this node are gone, or no longer match")


def from_record(record: Notification, pods: Iterable[ApiPod]) -> Answer:
    """A command's output is left out, since every node can read the object."""
    if record.expired:
        return not_on_record()
    if not record.finished:  # without the results so far, since each write is costly
        return running()
    results = [
        {
            "pod": it.pod,
            "container": it.container,
            "outcome": it.outcome,
            "message": it.message[:_MESSAGE_LENGTH],
        }
        for it in record.results
    ]
    outcomes = {each["outcome"] for each in results}
    state = "Succeeded" if outcomes == {_SUCCEEDED} else "Failed"
    reached = {each["pod"] for each in results}
    why = "no running container that was asked for declares the notifier"
    results += [
        {"pod": it.name, "outcome": _SKIPPED, "message": why} for it in pods if it.name not in reached
    ]
    # What has gone wrong comes first, so it is the last to be omitted.
    results.sort(key=lambda each: (each["outcome"] == _SKIPPED, each["outcome"] == _SUCCEEDED))
    counts = Counter(each["outcome"] for each in results)
    message = ", ".join(f"{number} {outcome}" for outcome, number in counts.items())
    return _answer(state if outcomes else "Skipped", message) | {"results": results}


def has_started(answer: Answer) -> bool:
    return answer.get("state") not in (None, "Waiting")


def _answer(state: str, message: str) -> Answer:
    finished = state not in ("Waiting", "Running")
    return {"state": state, "finished": finished, "message": message[:_MESSAGE_LENGTH]}


def _shortened(answer: Answer, status_bytes: int) -> Answer:
    results = answer.get("results", [])
    room = 0 if status_bytes > _FULL_STATUS_BYTES else _ANSWER_BYTES
    for kept, result in enumerate(results):
        room -= len(json.dumps(result))
        spared = status_bytes > _LARGE_STATUS_BYTES and result["outcome"] in (_SUCCEEDED, _SKIPPED)
        if room < 0 or spared or kept == _MOST_RESULTS:
            return answer | {"results": results[:kept], "omitted": len(results) - kept}
    return answer


def _created(metadata: Mapping[str, Any]) -> float:
    return datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
