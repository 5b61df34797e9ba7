"""Pod manifests for the test node."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from testnode.busybox import IMAGE

NODE_NAME = "localhost"

Manifest = dict[str, Any]


def container(
    name: str,
    cpu: float | str | None = None,
    memory: str | None = None,
    guaranteed: bool = True,
    user: int | None = None,
    command: str | Sequence[str] | None = None,
    huge_pages: str | None = None,
) -> Manifest:
    """Describe a container that idles, or runs `command` (a string is a shell script).

    With `guaranteed` its limits equal its requests; without, it has requests only.
    """
    spec: Manifest = {"name": name, "image": IMAGE, "imagePullPolicy": "Never"}
    requests = {}
    if cpu is not None:
        requests = {"cpu": str(cpu), "memory": "64Mi"}
    if memory is not None:
        requests["memory"] = memory
    if huge_pages is not None:
        requests["hugepages-2Mi"] = huge_pages
    if requests:
        spec["resources"] = {"requests": requests} | ({"limits": dict(requests)} if guaranteed else {})
    if user is not None:
        spec["securityContext"] = {"runAsUser": user, "runAsGroup": user}
    if command is not None:
        spec["command"] = ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)
    return spec


def pod(
    name: str,
    *containers: Manifest,
    annotations: Mapping[str, str] | None = None,
    namespace: str = "default",
    init: Iterable[Manifest] = (),
    restart: str = "Always",
    runtime_class: str | None = None,
) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "annotations": dict(annotations or {})},
        "spec": {
            "nodeName": NODE_NAME,
            "containers": list(containers),
            "initContainers": list(init),
            "restartPolicy": restart,
            "dnsPolicy": "Default",
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": 10,
        }
        | ({"runtimeClassName": runtime_class} if runtime_class else {}),
    }
