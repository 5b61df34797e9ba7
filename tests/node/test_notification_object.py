"""The manual's notification object, with the timer and the poll as systemd runs them."""

import re

import pytest
import yaml

from testnode import host
from testnode.pods import NODE_NAME
from testnode.wait import until
from tests.cluster.notifying import EVERYWHERE, objects
from tests.node import common
from tests.node.test_notify import MANUAL, example  # noqa: F401

pytestmark = pytest.mark.extended

FILES = [
    f"--filename={host.CHECKOUT}/deploy/{name}.yaml" for name in ("notification-crd", "rbac-notifications")
]
CLUSTER = '[cluster]\nkubeconfig = "/etc/kubernetes/kubelet.conf"\ntopology = false\n'


def timer(node):
    return node.sh("systemctl is-active bayplan-poll.timer", check=False).strip()


def failures(node):
    return [
        each["message"] for each in common.status(node)["problem_list"] if each["reason"] == "poll_failed"
    ]


@pytest.fixture
def polling(node):
    assert timer(node) == "inactive"
    node.kubectl("apply", "--validate=false", *FILES)
    until(lambda: node.api.find(EVERYWHERE), "the definition to be served")
    common.configure(node, CLUSTER + "notifications = true\n", idle_seconds=120)
    try:
        node.sh("bayplan reconcile")
        until(lambda: timer(node) == "active", "the timer to start")
        yield
    finally:
        node.sh("rm /etc/bayplan/config.toml; bayplan reconcile")
        until(lambda: timer(node) == "inactive", "the timer to stop")
        node.sh("rm -f /run/bayplan/publish/due; systemctl stop bayplan-publish bayplan-poll")
        node.sh("systemctl reset-failed bayplan-publish bayplan-poll", check=False)
        node.sh("bayplan publish --withdraw --kubeconfig /etc/kubernetes/kubelet.conf")
        node.kubectl("delete", *FILES)


def test_an_object_reaches_its_container_once(node, example, polling):  # noqa: F811
    manifest = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[1])
    manifest["spec"]["deadlineSeconds"] = 2 * common.PATIENCE  # a poll can take a minute without KVM
    node.api.request("POST", objects(), manifest)

    def finished():
        answers = node.api.request("GET", f"{objects()}/snapshot-42")["status"]["nodes"]
        return [each for each in answers if each["finished"]]

    (shown,) = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)[2])["status"]["nodes"]
    assert until(finished, "the answer", 2 * common.PATIENCE) == [shown | {"name": NODE_NAME}]
    node.sh("systemctl stop bayplan-poll; rm -f /run/bayplan/poll/done /var/lib/bayplan/notifications.db")
    node.sh("systemctl start bayplan-poll")
    assert node.sh(f"cat {example}/flushes") == "flushed by 1000\n"
    assert failures(node) == []


def test_a_poll_that_systemd_kills_is_a_problem_until_one_succeeds(node, polling):
    drop_in = "/run/systemd/system/bayplan-poll.service.d/short.conf"
    node.put(drop_in, "[Service]\nTimeoutStartSec=10ms\n")
    try:
        node.sh("systemctl daemon-reload; systemctl start bayplan-poll", check=False)
        assert "the result timeout" in until(lambda: failures(node), "the problem", common.PATIENCE)[0]
    finally:
        node.sh(f"rm {drop_in}; systemctl daemon-reload")
    until(lambda: not failures(node), "the timer's next poll", common.PATIENCE)
