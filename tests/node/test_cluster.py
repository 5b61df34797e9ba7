"""The PodResources socket before a real kubelet, and the publisher as systemd runs it."""

import json

import pytest

from agent.cluster.topology import fingerprint
from testnode import host, probes
from testnode.pods import NODE_NAME, container, pod
from testnode.wait import until
from tests.cluster.control_plane import TOPOLOGIES, amounts, attributes
from tests.node import common

pytestmark = pytest.mark.extended

CRD = host.CHECKOUT / "deploy/topology-crd.yaml"
CLUSTER = f'[cluster]\nkubeconfig = "/etc/kubernetes/kubelet.conf"\nnode_name = "{NODE_NAME}"\n'
CLIENT = """
import asyncio, json
from grpclib.client import Channel
from agent.gen.rpc import v1

async def main():
    async with Channel(path="/run/bayplan/pod-resources/kubelet.sock") as channel:
        stub = v1.PodResourcesListerStub(channel)
        pods = (await stub.list(v1.ListRequest())).pods
        one = (await stub.get(v1.GetRequest("listed", "default"))).pod
        every = await stub.get_allocatable_resources(v1.AllocatableRequest())
    assert one in pods
    (block,) = one.containers[0].memory
    print(json.dumps([one.containers[0].cpus, block.size, block.place.nodes[0].id, every.cpus]))

asyncio.run(main())
"""


def state(node, unit):
    return node.sh(f"systemctl is-active {unit}", check=False).strip()


@pytest.fixture
def publishing(node):
    assert state(node, "bayplan-publish.timer") == "inactive"
    node.kubectl("apply", "--validate=false", "-f", str(CRD))
    common.configure(node, CLUSTER)
    yield
    node.delete("listed")
    node.sh("rm /etc/bayplan/config.toml; bayplan reconcile")
    until(lambda: state(node, "bayplan-publish.timer") == "inactive", "the timer to stop")
    node.sh("rm -f /run/bayplan/publish/due; systemctl stop bayplan-publish")
    node.sh("systemctl reset-failed bayplan-publish", check=False)  # a last run may have found nothing set
    gone = {"status": {"conditions": [{"type": "BayplanReady", "$patch": "delete"}]}}
    node.api.request("PATCH", f"/api/v1/nodes/{NODE_NAME}/status", gone)
    node.kubectl("delete", "-f", str(CRD))


def test_exporters_and_the_scheduler_see_a_pinned_pod(node, publishing):
    node.apply(pod("listed", container("main", 4)))
    node.wait_running("listed")
    main = probes.container(node, "listed", "main")

    cpus, size, zone, allocatable = json.loads(node.sh("/opt/bayplan/bin/python -", input=CLIENT))
    assert (set(cpus), size, {zone}) == (main.cpus, 64 << 20, main.mems)
    assert set(allocatable) == common.ORDINARY
    assert node.sh("ls /run/bayplan/pod-resources").split() == ["kubelet.sock"]

    def published():
        assert (topology := node.api.find(f"{TOPOLOGIES}/{NODE_NAME}"))
        left = common.ORDINARY - main.cpus
        assert amounts(topology) == [sum(cpu // 8 == zone for cpu in left) for zone in (0, 1)]
        assert amounts(topology, "hugepages-2Mi") == [0, 128 << 20]
        pods = node.api.request("GET", "/api/v1/pods?fieldSelector=status.phase!=Pending")["items"]
        names = [(each["metadata"]["namespace"], each["metadata"]["name"]) for each in pods]
        assert attributes(topology)["nodeTopologyPodsFingerprint"] == fingerprint(names)
        conditions = node.api.request("GET", f"/api/v1/nodes/{NODE_NAME}")["status"]["conditions"]
        assert [each["status"] for each in conditions if each["type"] == "BayplanReady"] == ["True"]

    common.eventually(published, "the object and the condition")
    assert state(node, "bayplan-publish.timer") == "active"
    until(lambda: state(node, "bayplan-pod-resources.service") == "inactive", "the idle exit")


def test_a_publisher_that_systemd_kills_is_a_problem_until_a_run_succeeds(node, publishing):
    def failures():
        listed = common.status(node)["problem_list"]
        return [each["message"] for each in listed if each["reason"] == "publisher_failed"]

    drop_in = "/run/systemd/system/bayplan-publish.service.d/short.conf"
    node.put(drop_in, "[Service]\nTimeoutStartSec=10ms\n")
    try:
        node.sh("systemctl daemon-reload; systemctl start bayplan-publish", check=False)
        assert "killed at its time limit" in until(failures, "the problem", common.PATIENCE)[0]
    finally:
        node.sh(f"rm {drop_in}; systemctl daemon-reload")

    def is_over():
        node.sh("systemctl start bayplan-publish", check=False)  # this may join a run that has the old limit
        return not failures()

    until(is_over, "the problem to go", common.PATIENCE)


def test_a_node_at_rest_renews_its_heartbeat_without_the_agent(node, publishing):
    def heartbeat():
        conditions = node.api.request("GET", f"/api/v1/nodes/{NODE_NAME}")["status"]["conditions"]
        return [each["lastHeartbeatTime"] for each in conditions if each["type"] == "BayplanReady"]

    def last_start():
        return node.sh("systemctl show --value -p ExecMainStartTimestampMonotonic bayplan.service")

    def rests():
        until(lambda: state(node, "bayplan.service") == "inactive", "the idle exit", common.PATIENCE)
        started, before = last_start(), heartbeat()
        node.sh("sleep 1; systemctl start bayplan-publish")
        return last_start() == started and heartbeat() > before

    until(rests, "a run that does not start the agent", common.PATIENCE)
