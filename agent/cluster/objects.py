"""This node's objects on the API server. Each method writes only what differs."""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from agent.cluster import events, extended_resources, health, kube
from agent.cluster.kube import Api, ApiError
from agent.cluster.pods import ApiPod
from agent.errors import SetupError

_VERSION = "topology.node.k8s.io/v1alpha2"
_TOPOLOGIES = f"/apis/{_VERSION}/noderesourcetopologies"
_OUR_LABELS = {"app.kubernetes.io/managed-by": "bayplan"}
_ATTEMPTS = 3


class Objects:
    def __init__(self, api: Api, name: str) -> None:
        self.api, self._call, self._name = api, api.call, name
        self._node, self._topology = f"/api/v1/nodes/{name}", f"{_TOPOLOGIES}/{name}"

    def node(self) -> Any:
        with kube.ignoring(HTTPStatus.NOT_FOUND):
            return self._call("GET", self._node)
        raise SetupError(f"the cluster has no node {self._name}; set cluster.node_name")

    def pods(self) -> list[ApiPod]:
        # From the server's cache: etcd would have to read all the pods of the cluster.
        found = self._call(
            "GET", f"/api/v1/pods?fieldSelector=spec.nodeName%3D{self._name}&resourceVersion=0"
        )
        return [ApiPod.of(item) for item in found["items"] or ()]

    def set_condition(self, condition: dict[str, str]) -> None:
        self._call("PATCH", f"{self._node}/status", {"status": {"conditions": [condition]}}, kube.STRATEGIC)

    def drop_condition(self) -> None:
        self.set_condition({"type": health.CONDITION, "$patch": "delete"})

    def set_resources(self, node: Any, counts: Mapping[str, int]) -> Any:
        """Returns the node as it is then."""
        if not (changes := extended_resources.changes(node, counts)):
            return node
        return self._call("PATCH", f"{self._node}/status", {"status": changes}, kube.MERGE)

    def write_event(self, event: events.Event, sent: events.Sent, is_repeat: bool) -> None:
        """An Event may have expired, or may be there from before a reboot."""
        content = events.content(event, sent, self._name)
        folder = f"/api/v1/namespaces/{quote(event.namespace, safe='')}/events"
        path = f"{folder}/{quote(content['metadata']['name'], safe='')}"
        if is_repeat:
            with kube.ignoring(HTTPStatus.NOT_FOUND):
                self._call("PATCH", path, events.changes(sent), kube.MERGE)
                return
        with kube.ignoring(HTTPStatus.CONFLICT):
            self._call("POST", folder, content)
            return
        self._call("PATCH", path, events.changes(sent), kube.MERGE)

    def set_taint(self, node: Any, wanted: bool) -> None:
        self.change_taints(node, lambda old: health.taints(old, wanted))

    def change_taints(self, node: Any, change: Callable[[list[Any]], list[Any] | None]) -> None:
        """`change` makes the new list from the old one. With None, the node keeps its taints."""
        for attempt in range(1, _ATTEMPTS + 1):
            old = node["spec"].get("taints", [])
            if (taints := change(old)) in (None, old):
                return
            # The list is replaced whole, so the version guards the taints of others.
            patch = {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}}
            try:
                self._call("PATCH", self._node, patch | {"spec": {"taints": taints}}, kube.MERGE)
                return
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT or attempt == _ATTEMPTS:
                    raise
            node = self.node()

    def set_topology(self, node: Any, content: dict[str, Any]) -> None:
        old: dict[str, Any] = {}
        with kube.ignoring(HTTPStatus.NOT_FOUND):
            old = self._call("GET", self._topology)
        metadata = old.get("metadata", {"name": self._name})
        labels = metadata.get("labels", {}) | _OUR_LABELS
        metadata = metadata | {"labels": labels, "ownerReferences": [kube.owner(node)]}
        new = {"apiVersion": _VERSION, "kind": "NodeResourceTopology", "metadata": metadata, **content}
        if old:
            if new != old:
                self._call("PUT", self._topology, new)
            return
        with kube.ignoring(HTTPStatus.NOT_FOUND):
            self._call("POST", _TOPOLOGIES, new)
            return
        raise SetupError(
            "the cluster does not know NodeResourceTopology; apply deploy/topology-crd.yaml, "
            "or set cluster.topology = false"
        )

    def drop_topology(self) -> None:
        """The scheduler would go on using an outdated object. Another exporter's object stays."""
        with kube.ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            if _OUR_LABELS.items() <= self._call("GET", self._topology)["metadata"].get("labels", {}).items():
                self._call("DELETE", self._topology)
        self.api.read.pop(self._topology, None)  # that exporter's changes call for no round

    def evict(self, pod: ApiPod) -> bool:
        """False if it is gone, or another pod of the same name has replaced it."""
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": pod.namespace, "name": pod.name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        }
        with kube.ignoring(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            self._call("POST", f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction", eviction)
            return True
        return False
