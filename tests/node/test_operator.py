"""The operator's commands, and what the agent tells the journal and node_exporter from inside its sandbox."""

import json

import pytest

from testnode import probes
from testnode.pods import container, pod
from testnode.wait import until
from tests.node import common

pytestmark = pytest.mark.extended


def test_a_changed_configuration_is_checked_reported_and_carried_out_on_request(node):
    common.configure(node)
    node.apply(pod("db", container("main", 2), annotations={"devices.bayplan": "/dev/fuse"}))
    try:
        node.wait_running("db")
        before = probes.container(node, "db", "main")
        logged = "journalctl -q -o cat --output-fields BAYPLAN_CPUS BAYPLAN_POD=db BAYPLAN_EVENT=granted -n 1"
        assert probes.numbers(until(lambda: node.sh(logged), "the log", common.PATIENCE)) == before.cpus
        metrics = "setpriv --reuid 65534 cat /run/bayplan-metrics/bayplan.prom"
        until(lambda: 'pod="db"' in node.sh(metrics, check=False), "the metrics", common.PATIENCE)

        node.put("/etc/bayplan/config.toml", f"[cpu]\nreserved = {[0, 1, *sorted(before.cpus)]}")
        report = json.loads(node.sh("bayplan doctor --json", check=False))
        assert [each["pod"] for each in report["refused"]] == ["db"]
        assert "/dev/fuse" in report["admit"]["toml"]
        troubled = {each["check"] for each in report["findings"] if each["level"] != "ok"}
        assert troubled >= {"kubelet", "pods"}
        assert not troubled & {"kernel", "cgroups", "runtime", "door", "units"}, report["findings"]
        assert probes.container(node, "db", "main") == before

        node.sh("bayplan repin db")
        until(lambda: not probes.process(node, before.pid).cpus & before.cpus, "the move", common.PATIENCE)
        assert len(probes.process(node, before.pid).cpus) == 2
    finally:
        node.sh("rm /etc/bayplan/config.toml")
        node.delete("db")
