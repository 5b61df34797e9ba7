"""A real etcd and API server on loopback, which grant only what deploy/ and Kubernetes itself do."""

import json
import subprocess
from pathlib import Path

from testnode import commands, credentials, downloads, host
from testnode.api import Api
from testnode.image import Parts
from testnode.machine import _free_ports
from testnode.wait import until

NODE, OTHER = "worker", "other"
USERS = {  # by token
    "own": f"bayplan:node:{NODE},1,bayplan:nodes",
    "kubelet": f"system:node:{NODE},2,system:nodes",
    "nobody": "nobody,3,nobodies",
}
TOPOLOGIES = "/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies"
NODE_OBJECTS = "/apis/cluster.bayplan/v1alpha1/bayplannodes"
EVENTS = "/api/v1/namespaces/default/events"
PODS = "/api/v1/namespaces/default/pods"


class ControlPlane:
    def __init__(self, folder: Path):
        self.folder, self.ports = folder, _free_ports()
        self.parts = Parts(folder, folder, downloads.kubernetes(), folder, folder)
        self._processes = {}
        self.server = f"https://127.0.0.1:{self.ports.api}"
        credentials.certify(folder)
        (folder / "admin").write_text(credentials.kubeconfig(self.server, folder))
        (folder / "tokens").write_text("".join(f"{token},{user}\n" for token, user in USERS.items()))
        self.api = Api(self.ports.api, folder)

    def start(self):
        if "etcd" not in self._processes:
            self._spawn("etcd", commands.etcd(self.parts, self.ports))
        self._spawn("api", [*commands.api_server(self.parts, self.ports), "--token-auth-file=tokens"])

        def ready():
            for name, process in self._processes.items():
                assert process.poll() is None, (self.folder / f"{name}.log").read_text()[-3000:]
            return self.api.ready()

        until(ready, "the API server", 300, 0.1)

    def stop(self, *names):
        for name in names or list(self._processes):
            process = self._processes.pop(name)
            process.kill()
            process.wait()

    def _spawn(self, name, command):
        with (self.folder / f"{name}.log").open("wb") as log:
            command = ["setpriv", "--pdeathsig", "KILL", *command]
            self._processes[name] = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)

    def apply(self, path):
        self.kubectl("apply", "--validate=false", "-f", path)

    def kubeconfig(self, token, name=""):
        config = json.loads(credentials.kubeconfig(self.server, self.folder))
        config["users"][0]["user"] = {"token": token}
        (path := self.folder / f"{name or token}.conf").write_text(json.dumps(config))
        return str(path)

    def reset(self):
        self.api.request("DELETE", f"{PODS}?gracePeriodSeconds=0")
        self.api.request("DELETE", "/api/v1/nodes")
        self.api.request("DELETE", TOPOLOGIES)
        self.api.request("DELETE", NODE_OBJECTS)
        self.api.request("DELETE", EVENTS)
        for name in NODE, OTHER:
            node = {
                "metadata": {"name": name},
                "spec": {"taints": [{"key": "theirs", "effect": "NoSchedule"}]},
                "status": {"conditions": [{"type": "Ready", "status": "True"}]},
            }
            self.api.request("POST", "/api/v1/nodes", node)

    def add_pod(self, name, phase="Running", owner=None, node=NODE, limits=None):
        """Returns its uid."""
        metadata = {"name": name}
        if owner:
            reference = {
                "apiVersion": "apps/v1",
                "kind": owner,
                "name": name,
                "uid": name,
                "controller": True,
            }
            metadata["ownerReferences"] = [reference]
        main = {"name": "main", "image": "none", "resources": {"limits": limits or {}}}
        spec = {"nodeName": node, "containers": [main]}
        pod = self.api.request("POST", PODS, {"metadata": metadata, "spec": spec})
        self.set_phase(name, phase)
        return pod["metadata"]["uid"]

    def set_phase(self, name, phase):
        self.api.request("PATCH", f"{PODS}/{name}/status", {"status": {"phase": phase}})
        self._await_cache()

    def remove_pod(self, name):
        self.api.request("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
        self._await_cache()

    def _await_cache(self):
        def listed(query):
            return self.api.request("GET", PODS + query)["items"]

        until(lambda: listed("?resourceVersion=0") == listed(""), "the server's cache", 60, 0.02)

    def terminating(self):
        pods = self.api.request("GET", PODS)["items"]
        return {pod["metadata"]["name"] for pod in pods if "deletionTimestamp" in pod["metadata"]}

    def node(self):
        return self.api.request("GET", f"/api/v1/nodes/{NODE}")

    def conditions(self):
        return {each["type"]: each for each in self.node()["status"]["conditions"]}

    def readiness(self):
        condition = self.conditions().get("BayplanReady")
        return condition and (condition["status"], condition["reason"])

    def taints(self):
        return [f"{each['key']}:{each['effect']}" for each in self.node()["spec"]["taints"]]

    def events(self):
        return self.api.request("GET", EVENTS)["items"]

    def kubectl(self, *arguments):
        options = [f"--kubeconfig={self.folder / 'admin'}", f"--cache-dir={self.folder / 'cache'}"]
        return host.run(self.parts.kubernetes / "kubectl", *options, *arguments)

    def topology(self):
        return self.api.find(f"{TOPOLOGIES}/{NODE}")


def attributes(topology):
    return {each["name"]: each["value"] for each in topology["attributes"]}


def amounts(topology, resource="cpu", column="available"):
    """By NUMA node."""
    zones = [zone for zone in topology["zones"] if zone["type"] == "Node"]
    return [int(it[column]) for zone in zones for it in zone["resources"] if it["name"] == resource]
