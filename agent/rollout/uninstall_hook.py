"""What `helm uninstall` runs first: it asks each node to remove bayplan, and waits until all have."""

import contextlib
import os
import sys
import time
from http import HTTPStatus
from typing import Any

from agent.cluster import kube
from agent.doctor.findings import short_list
from agent.errors import SetupError, counted
from agent.rollout import job

_PAUSE_SECONDS = 3


def run(api: kube.Api, namespace: str) -> None:
    """Raises SetupError if a node fails. Running it again goes on from there."""
    for action in job.APPLY, job.PREVIEW:  # or a node would get bayplan again
        with kube.ignoring(HTTPStatus.NOT_FOUND):
            api.call("DELETE", f"/apis/apps/v1/namespaces/{namespace}/daemonsets/bayplan-{action}")
    selector = f"{job.REVISION},{job.OVERRIDE}!=skip"
    said = ""
    while True:
        time.sleep(_PAUSE_SECONDS)  # also before the first look, for a pod that had only just started
        if not (nodes := _metadata(api, f"/api/v1/nodes?labelSelector={selector}")):
            return
        for node in nodes:
            if job.OVERRIDE not in node["labels"]:
                patch = {"metadata": {"labels": {job.OVERRIDE: job.UNINSTALL}}}
                api.call("PATCH", f"/api/v1/nodes/{node['name']}", patch, kube.MERGE)
        failed = f"{job.FAILED},app.kubernetes.io/component={job.REMOVE}"
        for each in _metadata(api, f"/api/v1/namespaces/{namespace}/pods?labelSelector={failed}"):
            if "deletionTimestamp" in each:
                continue
            raise SetupError(
                f"pod {each['name']} has failed: {each['annotations'][job.FAILURE]}. "
                "Correct that, delete the pod, and run `helm uninstall` again"
            )
        waiting = f"waiting for {counted(len(nodes), 'node')}: {short_list(each['name'] for each in nodes)}"
        if waiting != said:
            print(said := waiting, flush=True)


def _metadata(api: kube.Api, path: str) -> list[Any]:
    return [item["metadata"] for item in api.call("GET", path)["items"] or ()]


def main() -> int:
    try:
        with contextlib.closing(kube.Api(kube.SERVICE_ACCOUNT)) as api:
            run(api, os.environ["POD_NAMESPACE"])
    except SetupError as error:
        print(f"bayplan: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
