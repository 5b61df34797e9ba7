"""What the tests of notification objects share."""

from agent.cluster import poller
from testnode.wait import until
from tests.cluster.control_plane import NODE

EVERYWHERE = f"{poller.GROUP}/{poller.PLURAL}"
NAMESPACES = "default", "kube-public"


def objects(namespace="default"):
    return f"{poller.GROUP}/namespaces/{namespace}/{poller.PLURAL}"


def manifest(name="one", **spec):
    return {
        "apiVersion": "cluster.bayplan/v1alpha1",
        "kind": "BayplanNotification",
        "metadata": {"name": name},
        "spec": {"notifier": "flush", "selector": {}, **spec},
    }


class Asker:
    """Makes objects as the administrator, and returns when the server's cache has them."""

    def __init__(self, control_plane):
        self.api = control_plane.api
        until(lambda: self.api.find(EVERYWHERE), "the definition to be served", 120, 0.1)
        for namespace in NAMESPACES:
            self.api.request("DELETE", objects(namespace))
            self.api.request("DELETE", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0")
        self._await_cache(EVERYWHERE)

    def ask(self, name="one", **spec):
        made = self.api.request("POST", objects(), manifest(name, **spec))
        self._await_cache(EVERYWHERE)
        return made

    def delete(self, name="one"):
        self.api.request("DELETE", f"{objects()}/{name}")

    def add_pod(self, name, namespace="default", node=NODE, **labels):
        spec = {"nodeName": node, "containers": [{"name": "main", "image": "none"}]}
        pod = {"metadata": {"name": name, "labels": labels}, "spec": spec}
        made = self.api.request("POST", f"/api/v1/namespaces/{namespace}/pods", pod)
        self._await_cache("/api/v1/pods")
        return made

    def answers(self, name="one"):
        return self.api.request("GET", f"{objects()}/{name}")["status"]["nodes"]

    def answer(self, name="one"):
        (only,) = self.answers(name)
        assert only["name"] == NODE
        return only

    def outcomes(self, name="one"):
        return {
            f"{it['pod']}/{it.get('container', '')}": it["outcome"] for it in self.answer(name)["results"]
        }

    def _await_cache(self, path):
        def listed(query):
            return self.api.request("GET", path + query)["items"]

        until(lambda: listed("?resourceVersion=0") == listed(""), "the server's cache", 60, 0.02)
