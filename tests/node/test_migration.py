"""The documented way from bayplan to the kubelet's static policy and back, with pods running."""

import json

import pytest

from testnode import probes
from testnode.image import VENVS
from testnode.pods import container, pod
from tests import manual
from tests.node import common

pytestmark = pytest.mark.extended

# Uninstalling removes the command's link.
STEPS = {
    title: f"PATH=$PATH:{VENVS['make']}/bin\n{text}"
    for title, text in manual.blocks("migration.md", "sh").items()
}


def seen(node, *names):
    """What must not change: the process, its CPUs and that it has no quota."""
    found = [probes.container(node, name, "main") for name in names]
    return [(each.pid, each.cpus, each.quota) for each in found]


def test_pinned_pods_keep_running_on_their_cpus_in_both_directions(node):
    node.sh("rm -f /etc/bayplan/config.toml")
    try:
        # The kubelet would not choose one thread of each core, so it cannot find these again by luck.
        node.apply(pod("ours", container("main", 2), annotations={"cores.bayplan": "spread"}))
        node.apply(common.neighbour())
        node.wait_running("ours")
        node.wait_running("neighbour")
        ours = seen(node, "ours")

        node.sh(STEPS["Back to the kubelet's static policy"], timeout=400)
        node.apply(pod("theirs", container("main", 3)))
        node.wait_running("theirs")
        state = json.loads(node.sh("cat /var/lib/kubelet/cpu_manager_state"))
        both = seen(node, "ours", "theirs")
        assert both[:1] == ours
        assert len(both[1][1]) == 3
        listed = [probes.numbers(each["main"]) for each in state["entries"].values()]
        assert sorted(listed, key=len) == [cpus for _, cpus, _ in both]

        node.sh(STEPS["From the kubelet's static policy"], timeout=400)
        node.apply(pod("after", container("main", 2)))
        node.wait_running("after")
        assert seen(node, "ours", "theirs") == both
        held = [cpus for _, cpus, _ in (*both, *seen(node, "after"))]
        assert len(set.union(*held)) == 7
        assert probes.container(node, "neighbour", "main").cpus == common.ORDINARY - set.union(*held)
        statuses = [node.get(name)["status"] for name in ("ours", "theirs", "neighbour")]
        assert {(s["phase"], s["containerStatuses"][0]["restartCount"]) for s in statuses} == {("Running", 0)}
    finally:
        if "Policy: static" in node.sh("cat /var/lib/kubelet/config.yaml"):
            node.sh(STEPS["From the kubelet's static policy"], check=False, timeout=400)
        node.delete("ours", "theirs", "after", "neighbour")
