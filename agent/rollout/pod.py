"""The chart's pod on one node. Kubernetes decides when it runs and deletes it; this only does one job."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from agent.cluster import kube, node_object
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

    def run(self, on_host: Callable[[Job], Result]) -> str:
        """Returns why it has failed, if it has."""
        pod = self._call("GET", self._pod_path)
        if job.FAILED in pod["metadata"]["labels"]:  # a restart must not restart the runtime again and again
            return str(pod["metadata"]["annotations"][job.FAILURE])
        if not self._is_wanted(pod):
            return ""
        labels = self._call("GET", self._node_path)["metadata"]["labels"]
        work = job.for_node(self._spec, labels, f"{self._place.namespace}/bayplan-{job.APPLY}-")
        if self._action == job.APPLY:  # so that whatever follows an interruption comes to this node too
            self._label({job.REVISION: job.UNFINISHED})
        try:
            result = on_host(work)
        except (SetupError, OSError) as error:
            result = Result(False, str(error), as_before=True)

        if not result.succeeded and self._action != job.PREVIEW:
            failure = printable(result.summary)[:_LONGEST_DETAIL]
            marks = {"labels": {job.FAILED: "true"}, "annotations": {job.FAILURE: failure}}
            self._call("PATCH", self._pod_path, {"metadata": marks})
            self._report(work, result)
            if self._action == job.APPLY and result.as_before:
                self._label({job.REVISION: labels.get(job.REVISION)})
            return failure
        self._report(work, result)
        if self._action == job.APPLY:
            self._retry(self._remove_startup_taint)
        # Anew for the removal, which `helm uninstall` may have asked for meanwhile.
        latest = (
            self._call("GET", self._node_path)["metadata"]["labels"] if self._action == job.REMOVE else labels
        )
        self._label(job.labels_when_done(self._spec, latest))
        return ""

    def _is_wanted(self, pod: Any) -> bool:
        """A changed DaemonSet's old pods go one by one. Once a failed one has gone, the rest can start."""
        name = pod["metadata"]["ownerReferences"][0]["name"]
        try:
            found = self._call("GET", f"/apis/apps/v1/namespaces/{self._place.namespace}/daemonsets/{name}")
        except kube.ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return False
            raise
        wanted = found["spec"]["template"]["metadata"]["labels"][job.SPEC]
        return wanted == pod["metadata"]["labels"][job.SPEC] and "deletionTimestamp" not in found["metadata"]

    def _report(self, work: Job, result: Result) -> None:
        details = [printable(each)[:_LONGEST_DETAIL] for each in result.details]
        if left_out := details[_MOST_DETAILS:]:
            details[_MOST_DETAILS:] = [f"and {len(left_out)} more"]
        summary = printable(result.summary) if result.succeeded else f"FAILED: {printable(result.summary)}"
        print(summary, *details, sep="\n", flush=True)
        time_now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        entry = {"revision": work.revision, "time": time_now, "summary": summary[:_LONGEST_SUMMARY]}
        status: dict[str, Any] = {
            "preview" if self._action == job.PREVIEW else "rollout": entry | {"details": details}
        }
        if self._action != job.PREVIEW and result.succeeded:
            status["preview"] = None  # it was made beside another configuration
        self._retry(lambda: node_object.patch(self._api, self._api.call("GET", self._node_path), status))

    def _remove_startup_taint(self) -> None:
        node = self._api.call("GET", self._node_path)
        taints = node["spec"].get("taints", [])
        if (kept := [each for each in taints if each["key"] != job.STARTUP_TAINT]) != taints:
            # The list is replaced whole, so the version guards the taints of others.
            version = {"resourceVersion": node["metadata"]["resourceVersion"]}
            self._api.call(
                "PATCH", self._node_path, {"metadata": version, "spec": {"taints": kept}}, kube.MERGE
            )

    def _label(self, labels: Labels) -> None:
        self._call("PATCH", self._node_path, {"metadata": {"labels": labels}})

    def _call(self, method: str, path: str, body: object = None) -> Any:
        return self._retry(lambda: self._api.call(method, path, body, kube.MERGE))

    def _retry(self, call: Callable[[], Any]) -> Any:
        """A result that is not reported would be worked out again, by the container's next start."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return call()
            except SetupError as error:
                if isinstance(error, kube.ApiError) and error.status == HTTPStatus.NOT_FOUND:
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
