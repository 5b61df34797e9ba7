"""The chart's pod on one node. Kubernetes decides when it runs and deletes it; this only does one job."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from agent.cluster import health, kube, node_object
from agent.cluster.objects import Objects
from agent.errors import SetupError
from agent.rollout import job, releases
from agent.rollout.job import Job, Labels, Result
from agent.text import printable

_MOST_DETAILS, _LONGEST_DETAIL, _LONGEST_SUMMARY = 200, 1000, 400
_ATTEMPTS, _PAUSE_SECONDS = 12, 5
# If the pod is still there by then, the node's labels have changed meanwhile, and a restart looks again.
_DELETION_SECONDS = 120


class Place(NamedTuple):
    namespace: str
    pod: str
    node: str


class Pod:
    def __init__(self, api: kube.Api, place: Place, spec: Mapping[str, Any]) -> None:
        self._api, self._place, self._spec, self._action = api, place, spec, spec["action"]
        self._node_path = f"/api/v1/nodes/{place.node}"
        self._pod_path = f"/api/v1/namespaces/{place.namespace}/pods/{place.pod}"
        self._record_path = f"/api/v1/namespaces/{place.namespace}/configmaps/bayplan-last-failure"

    def run(self, on_host: Callable[[Job], Result]) -> str:
        """Returns why it has failed, if it has."""
        pod = self._call("GET", self._pod_path)
        if job.FAILED in pod["metadata"]["labels"]:  # a restart must not restart the runtime again and again
            return str(pod["metadata"]["annotations"][job.FAILURE])
        if (generation := self._generation_if_wanted(pod)) is None:
            return ""
        if self._action == job.APPLY and (earlier := self._earlier_failure(generation)):
            return self._stop_the_others(earlier)
        labels = self._labels()
        work = job.for_node(self._spec, labels, f"{self._place.namespace}/bayplan-{self._action}-")
        if self._action == job.APPLY:  # so that whatever follows an interruption comes to this node too
            self._label({job.REVISION: job.UNFINISHED})
        try:
            result = on_host(work)
        except (SetupError, OSError) as error:
            result = Result(False, str(error), as_before=True)
        if result.succeeded or self._action == job.PREVIEW:
            self._report(work, result)
            self._finish(labels)
            return ""

        failure = self._stop_the_others(printable(result.summary)[:_LONGEST_DETAIL])
        self._report(work, result)
        if self._action == job.APPLY:
            record = {"generation": generation, "node": self._place.node, "failure": failure}
            self._call("PATCH", self._record_path, {"data": record})
            if result.as_before:
                self._label({job.REVISION: labels.get(job.REVISION)})
        return failure

    def _generation_if_wanted(self, pod: Any) -> str | None:
        """A changed DaemonSet's old pods go one by one. Once a failed one has gone, the rest can start."""
        name = pod["metadata"]["ownerReferences"][0]["name"]
        with kube.ignoring(HTTPStatus.NOT_FOUND):
            found = self._call("GET", f"/apis/apps/v1/namespaces/{self._place.namespace}/daemonsets/{name}")
            wanted, own = found["spec"]["template"]["metadata"], pod["metadata"]
            is_current = all(wanted[kind].items() <= own[kind].items() for kind in ("labels", "annotations"))
            if is_current and "deletionTimestamp" not in found["metadata"]:
                return str(found["metadata"]["generation"])
        return None

    def _earlier_failure(self, generation: str) -> str:
        """A failed pod can be evicted, or go with its node. That must not let the rollout go on."""
        record = self._call("GET", self._record_path).get("data", {})
        if record.get("generation") != generation:
            return ""
        return f"the rollout has stopped at node {record['node']}: {record['failure']}"

    def _stop_the_others(self, failure: str) -> str:
        marks = {"labels": {job.FAILED: "true"}, "annotations": {job.FAILURE: failure}}
        self._call("PATCH", self._pod_path, {"metadata": marks})
        return failure

    def _finish(self, labels: Mapping[str, str]) -> None:
        """`labels` are those that the job was made for."""
        if self._action == job.APPLY:
            self._retry(self._remove_startup_taint)
        if self._action == job.REMOVE:  # `helm uninstall` may have added its own meanwhile
            labels = self._labels()
        self._label(job.labels_when_done(self._spec, labels))

    def _report(self, work: Job, result: Result) -> None:
        details = [printable(each)[:_LONGEST_DETAIL] for each in result.details]
        if left_out := details[_MOST_DETAILS:]:
            details[_MOST_DETAILS:] = [f"and {len(left_out)} more"]
        summary = printable(result.summary) if result.succeeded else f"FAILED: {printable(result.summary)}"
        print(summary, *details, sep="\n", flush=True)
        time_now = health.timestamp(time.time())
        entry = {"revision": work.revision, "time": time_now, "summary": summary[:_LONGEST_SUMMARY]}
        status: dict[str, Any] = {
            "preview" if self._action == job.PREVIEW else "rollout": entry | {"details": details}
        }
        if self._action != job.PREVIEW and result.succeeded:
            status["preview"] = None  # it was made beside another configuration
        # On a first installation, the API server may not serve the new kind yet.
        self._retry(lambda: node_object.patch(self._api, self._api.call("GET", self._node_path), status))

    def _remove_startup_taint(self) -> None:
        objects = Objects(self._api, self._place.node)
        objects.change_taints(
            objects.node(), lambda old: [it for it in old if it["key"] != job.STARTUP_TAINT]
        )

    def _labels(self) -> dict[str, str]:
        return dict(self._call("GET", self._node_path)["metadata"]["labels"])

    def _label(self, labels: Labels) -> None:
        self._call("PATCH", self._node_path, {"metadata": {"labels": labels}})

    def _call(self, method: str, path: str, body: object = None) -> Any:
        return self._retry(lambda: self._api.call(method, path, body, kube.MERGE), final=HTTPStatus.NOT_FOUND)

    def _retry(self, call: Callable[[], Any], final: int | None = None) -> Any:
        """A result that is not reported would be worked out again, by the container's next start."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return call()
            except SetupError as error:
                if isinstance(error, kube.ApiError) and error.status == final:
                    raise
                print(error, file=sys.stderr, flush=True)
            time.sleep(_PAUSE_SECONDS)
        return call()


def main() -> int:
    place = Place(*(os.environ[name] for name in ("POD_NAMESPACE", "POD_NAME", "NODE_NAME")))
    try:
        with contextlib.closing(kube.Api(kube.SERVICE_ACCOUNT)) as api:
            failure = Pod(api, place, json.loads(os.environ["ROLLOUT"])).run(releases.run_on_host)
    except SetupError as error:
        failure = str(error)
    if failure:
        print(failure, file=sys.stderr)
        Path("/dev/termination-log").write_text(failure)
        return 1
    time.sleep(_DELETION_SECONDS)
    return 0


if __name__ == "__main__":
    sys.exit(main())
