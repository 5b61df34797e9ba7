"""The chart on the node, with the real Helm, controller manager and scheduler."""

import re
import tomllib

import pytest

from agent.rollout import job
from testnode import controllers, helm, host, probes, product
from testnode.image import VENVS
from testnode.pods import NODE_NAME, container, pod
from testnode.wait import until
from tests.node import common

pytestmark = pytest.mark.extended

VERSION = tomllib.loads((host.CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
SPEC = "rollout.bayplan/spec"
NEXT = "99.0.0"
PODS = f"/api/v1/namespaces/{helm.NAMESPACE}/pods"
PINNED = pod("pinned", container("main", 2), annotations={"profile.bayplan": "radio"})
RADIO = {"name": "radio", "rlimits": {"memlock": "unlimited"}}
# Every file of the host, but for those that the kubelet, the runtime and the journal keep. Those that
# bayplan writes are compared by their content, and the others by their size and time.
HOST_FILES = r"""
    theirs='/var/(log|tmp|cache|lib/(cni|containerd|containers|crio|kubelet))'
    find /etc /opt /usr /var /root -regextype egrep -regex "$theirs" -prune -o -type d -printf '%p %m %U\n' \
        -o -regex '/etc/.*|/usr/local/bin/bayplan.*' -printf '%p %m %U %l\n' \
        -o -printf '%p %m %U %s %T@ %l\n' | sort
    find /etc /usr/local/bin -type f ! -name kubelet ! -name crio -exec cksum {} + | sort
"""


@pytest.fixture(scope="module", autouse=True)
def cluster(node):
    load = "podman load -qi" if "crio" in node.runtime else "ctr -n k8s.io images import"
    for version in None, NEXT:
        node.ssh.copy(product.build_image(version), "/var/tmp/bayplan.tar", 0o644)
        node.sh(f"{load} /var/tmp/bayplan.tar; rm /var/tmp/bayplan.tar", timeout=product.TIMEOUT)
    with controllers.running(node.machine):
        yield
    node.sh(f"test -e /etc/bayplan/doors || {VENVS['make']}/bin/bayplan install", timeout=product.TIMEOUT)


@pytest.fixture(autouse=True)
def no_release_afterwards(node):
    yield
    node.delete("pinned", "neighbour", "later")
    helm.uninstall(node.machine, "--ignore-not-found")
    until(lambda: not chart_pods(node), "the chart's pods to go", common.PATIENCE)


def chart_pods(node):
    return node.api.request("GET", PODS)["items"]


def status(node):
    return node.api.request("GET", f"/apis/cluster.bayplan/v1alpha1/bayplannodes/{NODE_NAME}")["status"]


def roll_out(node, config, **more):
    """Returns the failure, if there is one. Otherwise, no pod is left."""
    helm.upgrade(node.machine, {"config": {"profiles": [RADIO]} | config} | more)

    def ended():
        sets = node.api.request("GET", f"/apis/apps/v1/namespaces/{helm.NAMESPACE}/daemonsets")["items"]
        specs = {each["spec"]["template"]["metadata"]["labels"][SPEC] for each in sets}
        pods = chart_pods(node)
        for each in pods:
            last = [
                it.get("lastState", {}).get("terminated")
                for it in each["status"].get("containerStatuses", ())
            ]
            if any(last) and each["metadata"]["labels"][SPEC] in specs:
                return [last[0]["message"]]
        idle = all(
            (each["status"].get("observedGeneration"), each["status"]["desiredNumberScheduled"])
            == (each["metadata"]["generation"], 0)
            for each in sets
        )
        return [None] if idle and not pods else None

    return until(ended, "the rollout to end", product.TIMEOUT, 2)[0]


def running(node):
    """What the kernel says of the pods."""
    return {name: probes.container(node, name, "main") for name in ("pinned", "neighbour")}


def differences(before, after):
    return sorted(set(before.splitlines()) ^ set(after.splitlines()))


def test_a_node_that_doctor_fails_is_left_as_it_was(node):
    common.uninstall(node)
    files = node.sh(HOST_FILES)
    started = f"systemctl show -p InvocationID {node.runtime}"
    runtime = node.sh(started)

    node.sh(
        "systemd-run -q --collect -u other-plugin bash -c 'exec -a nri-resource-policy-balloons sleep 1h'"
    )
    try:
        assert "doctor fails: balloons" in roll_out(node, {})
    finally:
        node.sh("systemctl stop other-plugin")
    assert (differences(files, node.sh(HOST_FILES)), node.sh(started)) == ([], runtime)

    # This shows only once the agent runs, so the installation has to be taken back.
    failure = roll_out(node, {"plugins": {"absent": {}}})
    assert failure.startswith("doctor fails: ") and "absent" in failure
    assert (differences(files, node.sh(HOST_FILES)), node.sh(started) != runtime) == ([], True)
    assert status(node)["rollout"]["summary"].startswith(f"FAILED: {failure[:100]}")
    assert job.REVISION not in node.api.find(f"/api/v1/nodes/{NODE_NAME}")["metadata"]["labels"]


def test_install_upgrade_configure_and_uninstall(node):
    common.uninstall(node)
    files, settings = node.sh(HOST_FILES), common.lasting(probes.host_settings(node))

    assert roll_out(node, {}) is None
    common.ensure(node, PINNED, common.neighbour())
    before = running(node)
    pinned = before["pinned"]
    assert (len(pinned.cpus), pinned.quota, pinned.memlock) == (2, "max", "unlimited")
    assert before["neighbour"].cpus == common.ORDINARY - pinned.cpus

    # A new release that doctor fails gives way to the one before it.
    assert "absent" in roll_out(node, {"plugins": {"absent": {}}}, image={"tag": NEXT})
    assert (node.sh("bayplan --version").split()[1], running(node)) == (VERSION, before)
    assert roll_out(node, {}, image={"tag": NEXT}) is None
    assert (node.sh("bayplan --version").split()[1], running(node)) == (NEXT, before)
    assert len(set(node.sh("realpath /var/lib/bayplan-releases/{current,release-*}").split())) == 1

    assert not pinned.cpus & {14, 15}
    group = {"name": "small", "selector": {"matchLabels": {"kubernetes.io/hostname": NODE_NAME}}}
    groups = [group | {"config": {"cpu_pools": {"batch": {"cpus": "14-15"}}}}]
    untouched = "cksum /etc/bayplan/conf.d/*; systemctl show -p InvocationID bayplan-relay"
    seen = node.sh(untouched)
    assert roll_out(node, {}, image={"tag": NEXT}, preview={"groups": groups}) is None
    (effect,) = status(node)["preview"]["details"]
    assert effect.startswith("default/neighbour/main changes at once: cpuset: ")
    assert (node.sh(untouched), running(node)) == (seen, before)
    common.eventually(lambda: check_row(node, "none", "applied", "1 at-once"), "the node's row")

    assert roll_out(node, {}, image={"tag": NEXT}, groups=groups) is None
    after = running(node)
    assert (
        after["neighbour"].cpus == before["neighbour"].cpus - {14, 15} == probes.numbers(effect.split()[-1])
    )
    assert (after["pinned"], node.sh(untouched).split()[-1]) == (pinned, seen.split()[-1])
    shown = node.sh("bayplan config")
    assert 'cpu_pools.batch.cpus = "14-15"  # /etc/bayplan/conf.d/50-chart.toml, group small' in shown

    seen = node.sh(untouched)
    failure = roll_out(node, {"profiles": []}, image={"tag": NEXT}, groups=groups)
    assert failure.startswith("it would harm pods: default/pinned/main would be refused at its next restart")
    assert (node.sh(untouched), running(node)) == (seen, after)
    common.eventually(lambda: check_row(node, "none", "FAILED: it would harm", "+small."), "the node's row")

    node.delete("pinned", "neighbour")
    helm.uninstall(node.machine)
    assert differences(files, node.sh(HOST_FILES)) == []
    assert common.lasting(probes.host_settings(node)) == settings
    found = node.api.find(f"/api/v1/nodes/{NODE_NAME}")
    assert not [key for key in found["metadata"]["labels"] if "bayplan" in key]
    assert "BayplanReady" not in [each["type"] for each in found["status"]["conditions"]]


def check_row(node, *words):
    _, row = node.kubectl("get", "bayplannodes").splitlines()
    assert row.split()[:3] == [NODE_NAME, NEXT, "50-chart.toml"]
    assert [word for word in words if word not in row] == []


def test_the_chart_takes_over_an_installation_changes_its_door_and_mode_and_gives_it_back(node):
    node.sh(f"{VENVS['make']}/bin/bayplan install --door nri", timeout=product.TIMEOUT)
    common.configure(node, '[profiles.radio]\nrlimits = { memlock = "unlimited" }\n')
    common.ensure(node, PINNED, common.neighbour())
    before, files = running(node), node.sh(HOST_FILES)

    assert roll_out(node, {}, observe=True) is None
    assert (common.status(node)["mode"], running(node)) == ("observe", before)
    assert roll_out(node, {}, door="hooks") is None
    assert (node.sh("cat /etc/bayplan/doors").split(), running(node)) == (["hooks"], before)

    helm.uninstall(node.machine)
    assert running(node) == before
    changed = differences(files, node.sh(HOST_FILES))
    # The hooks' empty folders stay in the install manifest, for that installation's own end.
    records = r"/var/lib/bayplan/|/installed\.json$|^/(etc|usr/share)/containers\S* 755 0 ?$"
    assert "\n".join(line for line in changed if not re.search(records, line)) == ""
    common.ensure(node, pod("later", container("main", 2)))
    assert not probes.container(node, "later", "main").cpus & before["pinned"].cpus
    common.configure(node)
