"""Nodes without machines, under the real API server, controller manager and scheduler.

In place of the kubelets, one thread runs the chart's own code for each pod that gets a node, with that pod's
token. Only the work on the host is made up.
"""

import contextlib
import http.client
import json
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from agent.cluster import kube
from agent.errors import SetupError
from agent.rollout import job, pod, uninstall_hook
from testnode import helm
from testnode.api import ApiError
from testnode.wait import until

PODS = f"/api/v1/namespaces/{helm.NAMESPACE}/pods"
STATUSES = "/apis/cluster.bayplan/v1alpha1/bayplannodes"


class SimulatedNodes:
    def __init__(self, plane):
        self.plane, self.api = plane, plane.api
        self.jobs = []  # of (node, job), in the order of their starts
        self.fails = lambda node, work: False
        self.seconds_per_job = 0.3
        self.most_at_once = Counter()  # by action: the pods that have a node and are not being deleted
        self._scheduled, self._started, self._errors = {}, set(), []
        self._threads = ThreadPoolExecutor(50)
        threading.Thread(target=self._follow, daemon=True).start()

    def add(self, name, labels=(), taints=()):
        room = {"pods": "110", "cpu": "8", "memory": "8Gi"}
        node = {
            "metadata": {"name": name, "labels": {"kubernetes.io/os": "linux", **dict(labels)}},
            "spec": {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]},
            "status": {"capacity": room, "conditions": [{"type": "Ready", "status": "True"}]},
        }
        self.api.request("POST", "/api/v1/nodes", node)

    def label(self, name, labels):
        self.api.request("PATCH", f"/api/v1/nodes/{name}", {"metadata": {"labels": labels}})

    def labels(self):
        nodes = self.api.request("GET", "/api/v1/nodes")["items"]
        return {each["metadata"]["name"]: each["metadata"]["labels"] for each in nodes}

    def statuses(self):
        return {
            each["metadata"]["name"]: each["status"] for each in self.api.request("GET", STATUSES)["items"]
        }

    def pods(self, selector=""):
        assert not self._errors
        return self.api.request("GET", f"{PODS}?labelSelector={selector}")["items"]

    def wait_for(self, count, timeout=120):
        """Until that many jobs have run since the last call, and no pod is left. Returns them by node."""

        def done():
            assert not self._errors
            return len(self.jobs) >= count and not self.api.request("GET", f"{PODS}?limit=1")["items"]

        until(done, f"{count} jobs, and no pod", timeout, 0.2)
        jobs, self.jobs = self.jobs, []
        assert len(jobs) == len(dict(jobs)) == count
        return dict(jobs)

    def wait_for_stop(self, timeout=120):
        """Until the scheduler has turned down every waiting pod because of a failed one. Returns those."""

        def stopped():
            failed = self.pods(job.FAILED)
            waiting = failed and self.pods(f"!{job.FAILED}")
            reasons = (str(each["status"].get("conditions")) for each in waiting)
            return failed if waiting and all("anti-affinity" in reason for reason in reasons) else None

        return until(stopped, "the rollout to stop", timeout, 0.5)

    def requests(self):
        """How many the API server has answered, by verb and resource. Its own have no scope."""
        counts = Counter()
        for line in self.api.request("GET", "/metrics").splitlines():
            if match := re.match(
                r'apiserver_request_total\{.*resource="(\w+)".*verb="(\w+)".*\} (\S+)', line
            ):
                counts[match[2], match[1]] += int(float(match[3]))
        return counts

    @contextlib.contextmanager
    def api_of(self, item):
        """As the kubelet would mount it."""
        name, account = item["metadata"]["name"], item["spec"]["serviceAccountName"]
        request = {"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name}}}
        path = f"/api/v1/namespaces/{helm.NAMESPACE}/serviceaccounts/{account}/token"
        token = self.api.request("POST", path, request)["status"]["token"]
        with contextlib.closing(kube.Api(self.plane.kubeconfig(token, name))) as api:
            yield api

    def _follow(self):
        with contextlib.suppress(OSError, http.client.HTTPException):  # the server has been stopped
            query = "watch=1&resourceVersion=0&timeoutSeconds=86400&fieldSelector=spec.nodeName!="
            for event in self.api.watch(f"{PODS}?{query}"):
                item = event["object"]
                if event["type"] == "ERROR":
                    self._errors.append(item)
                    return
                name = item["metadata"]["name"]
                if event["type"] == "DELETED" or "deletionTimestamp" in item["metadata"]:
                    self._scheduled.pop(name, None)
                    self._submit(self._delete, name)
                    continue
                self._scheduled[name] = item["spec"]["containers"][0]["name"]
                self.most_at_once |= Counter(self._scheduled.values())
                if item["metadata"]["uid"] not in self._started:
                    self._started.add(item["metadata"]["uid"])
                    self._submit(self._run_hook if self._scheduled[name] == "uninstall" else self.run, item)

    def _submit(self, function, argument):
        def run():
            try:
                function(argument)
            except (ApiError, kube.ApiError) as error:
                if error.status not in (401, 404):  # the pod has been deleted meanwhile
                    self._errors.append(error)
            except Exception as error:
                self._errors.append(error)

        self._threads.submit(run)

    def _delete(self, name):
        self.api.request("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")

    def run(self, item):
        node = item["spec"]["nodeName"]

        def on_host(work):
            self.jobs.append((node, work))
            time.sleep(self.seconds_per_job)
            if self.fails(node, work):
                return job.Result(False, "doctor fails: made up", ["doctor fails: made up"], as_before=True)
            return job.Result(True, f"{work.action} done")

        spec = json.loads(item["spec"]["containers"][0]["env"][0]["value"].replace("$$", "$"))
        with self.api_of(item) as api:
            return pod.Pod(api, pod.Place(helm.NAMESPACE, item["metadata"]["name"], node), spec).run(on_host)

    def _run_hook(self, item):
        phase = "Succeeded"
        with self.api_of(item) as api:
            try:
                uninstall_hook.run(api, helm.NAMESPACE)
            except SetupError as error:
                self.hook_failure, phase = str(error), "Failed"
        self.api.request("PATCH", f"{PODS}/{item['metadata']['name']}/status", {"status": {"phase": phase}})
