"""Events and extended resources, with the real kubelet, scheduler and kubectl."""

import re

import pytest

from testnode import controllers, probes
from testnode.pods import NODE_NAME, container, pod
from testnode.wait import until
from tests.node import common

pytestmark = pytest.mark.extended

SEATS, GUARD = "plugins.bayplan/counted.seats", "/var/lib/kubelet/device-plugins/bayplan"
CONFIG = f"""
[cluster]
kubeconfig = "/etc/kubernetes/kubelet.conf"
node_name = "{NODE_NAME}"
topology = false
[plugins.counted]
timeout_seconds = 45
variables = ["SEATS"]
config.seats = {{ count = 1, variable = "SEATS" }}
"""


@pytest.fixture
def offering(node):
    common.configure(node, CONFIG, idle_seconds=120)
    node.sh("bayplan reconcile")
    yield
    node.delete("fits", "extra", "wrong")
    node.sh("rm /etc/bayplan/config.toml; bayplan reconcile; rm -f /run/bayplan/publish/due")
    node.sh("systemctl stop bayplan-publish.timer bayplan-publish")
    node.sh("systemctl reset-failed bayplan-publish", check=False)
    node.put("/run/withdraw.toml", f'[cluster]\nnode_name = "{NODE_NAME}"')
    node.sh(
        "bayplan publish --withdraw --config /run/withdraw.toml --kubeconfig /etc/kubernetes/kubelet.conf"
    )
    assert seats(node) is None
    node.sh(f"rm /run/withdraw.toml; test ! -e {GUARD}")


def seats(node):
    return node.api.request("GET", f"/api/v1/nodes/{NODE_NAME}")["status"]["allocatable"].get(SEATS)


def licensed(spec):
    spec["resources"]["limits"][SEATS] = "1"
    return spec


def unbound(manifest):
    del manifest["spec"]["nodeName"]
    return manifest


def described(node, name, pattern):
    def found():
        return re.search(pattern, node.kubectl("describe", "pod", name))

    return until(found, f"{pattern} in the Events of {name}", common.PATIENCE)


def test_the_scheduler_counts_licences_and_kubectl_shows_the_events(node, offering):
    until(lambda: seats(node) == "1", "the extended resource", common.PATIENCE)
    with controllers.running(node.machine):
        init = licensed(container("check", 2, command='test "$SEATS" = seats-0'))
        node.apply(unbound(pod("fits", licensed(container("main", 2)), init=[init])))
        node.wait_running("fits")
        assert node.exec("fits", "main", "echo $SEATS").strip() == "seats-0"
        shown = described(node, "fits", r"Normal +Pinned .* bayplan .*main: CPUs (\S+), memory nodes")
        assert probes.numbers(shown[1]) == probes.container(node, "fits", "main").cpus

        node.apply(unbound(pod("extra", licensed(container("main", "100m")))))
        described(node, "extra", f"FailedScheduling .* Insufficient {SEATS}")
        assert node.get("extra")["status"]["phase"] == "Pending"

        node.apply(pod("wrong", container("main"), annotations={"numa.bayplan": "nonsense"}))
        described(node, "wrong", r"Warning +RefusalLoop .*\(x\d+ over .* bayplan +main: .*'nonsense'")
        assert node.kubectl("describe", "pod", "wrong").count("RefusalLoop") == 1
        node.delete("wrong")

        # With nothing else in that folder, a kubelet that registers again sets the counts to zero.
        before = node.container_id("fits", "main")
        registered = "journalctl -q -u kubelet | grep -c 'Successfully registered node'"
        count = node.sh(registered)
        node.sh(f"systemctl stop kubelet; rm {GUARD}/../kubelet.sock; systemctl start kubelet")
        until(lambda: node.sh(registered) != count, "the kubelet to register", common.PATIENCE)
        node.wait_for_exec("fits", "main")
        assert "Zero out resource" not in node.sh("journalctl -q -u kubelet -n 500")
        assert (seats(node), node.container_id("fits", "main")) == ("1", before)

        node.delete("fits")
        node.wait_running("extra")
        assert node.exec("extra", "main", "echo $SEATS").strip() == "seats-0"
    assert common.status(node)["problem_list"] == []
    idle = "systemctl show -P ActiveState bayplan-publish"
    until(lambda: node.sh(idle).strip() == "inactive", "the publisher to rest", common.PATIENCE)


def test_a_request_for_a_device_waits_for_the_agent_and_needs_no_publisher(node):
    main = container("main", "100m")
    main["resources"]["limits"]["device-pools.bayplan/fuse"] = "1"
    common.configure(node, '[device_pools.fuse]\ndevices = ["/dev/fuse"]')
    node.sh("bayplan reconcile; systemctl stop bayplan.socket bayplan.service")
    try:
        try:
            node.apply(pod("waits", container("plain", "100m"), main))
            described(node, "waits", "'main' requests the resource 'device-pools.bayplan/fuse', but")
        finally:
            node.sh("systemctl start bayplan.socket")
        node.wait_running("waits")
        script = "test -c /dev/fuse && echo has || echo lacks"
        assert [node.exec("waits", name, script).strip() for name in ("plain", "main")] == ["lacks", "has"]
    finally:
        node.delete("waits")
        node.sh("rm /etc/bayplan/config.toml")
