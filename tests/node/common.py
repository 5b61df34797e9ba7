"""The configuration and the pods that most node tests use, and what must be true of those pods."""

import json

import yaml

from testnode import probes, product
from testnode.busybox import IMAGE
from testnode.pods import container, pod
from testnode.wait import until
from tests import manual

CONFIG = """
[agent]
idle_seconds = {idle_seconds}
[rlimits.max]
memlock = "unlimited"
[devices]
allow = ["/dev/fuse"]
[tuning]
allow = ["load-balancing"]
"""
ASKS = {
    "rlimits.bayplan/container.main": "memlock=unlimited",
    "devices.bayplan/container.main": "/dev/fuse",
    "load-balancing.bayplan": "off",
}
# Every name where the installer writes, and the runtime's configuration.
FOOTPRINT = """
    find /etc/{containerd,containers,crio,systemd,udev} /usr/{local/bin,share/containers} | sort
    cat /etc/containerd/config.toml
"""
ORDINARY, FAR = set(range(2, 16)), set(range(8, 16))
PATIENCE = 180


def configure(node, extra="", idle_seconds=8):
    node.put("/etc/bayplan/config.toml", CONFIG.format(idle_seconds=idle_seconds) + extra)


def ensure(node, *manifests):
    """Starts those of the pods that no earlier test has left, and waits until all run."""
    names = [manifest["metadata"]["name"] for manifest in manifests]
    for name, manifest in zip(names, manifests, strict=True):
        if not node.api.find(f"/api/v1/namespaces/default/pods/{name}"):
            node.apply(manifest)
    for name in names:
        node.wait_running(name)


def uninstall(node):
    """Whatever installation there is, with its configuration."""
    node.sh("if test -e /etc/bayplan/doors; then bayplan uninstall --purge; fi", timeout=product.TIMEOUT)


def restart_runtime(node):
    synchronized = "journalctl -q -u bayplan-relay | grep -c 'synchronizing with'"
    before = node.sh(synchronized)
    node.sh(f"systemctl restart {node.runtime}")
    until(lambda: node.sh(synchronized) != before, "the relay to reconnect", PATIENCE)


def tuned(name="tuned", cpu=4, **options):
    """One sidecar is created before the tuned container, and one after."""
    sidecars = [container(each, "100m") for each in ("before", "after")]
    return pod(name, sidecars[0], container("main", cpu, user=1000), sidecars[1], annotations=ASKS, **options)


def neighbour(name="neighbour"):
    return pod(name, container("main", "100m", guaranteed=False, user=1000))


def from_manual(text):
    """With the image and the node that there are."""
    given = yaml.safe_load(text)
    containers = [each | {"image": IMAGE, "imagePullPolicy": "Never"} for each in given["spec"]["containers"]]
    return given | {"spec": pod("")["spec"] | given["spec"] | {"containers": containers}}


def recipe(node, title):
    """Installs a recipe's configuration, and returns its pod."""
    name = "".join(filter(str.isalnum, title))
    node.put(f"/etc/bayplan/conf.d/recipe-{name}.toml", manual.blocks("recipes.md", "toml")[title])
    return from_manual(manual.blocks("recipes.md", "yaml")[title])


def status(node):
    return json.loads(node.sh("bayplan status --json"))


def eventually(check, what):
    """Repeats a function of assertions until they hold, and returns its result."""
    failures = []

    def holds():
        try:
            return [check()]
        except AssertionError as failure:
            failures.append(failure)

    try:
        return until(holds, what, PATIENCE)[0]
    except TimeoutError as error:
        raise failures[-1] from error


def check(node, name="tuned", count=4):
    """All five settings, as the kernel and the containers have them. Returns the tuned container."""
    main = probes.container(node, name, "main")
    assert len(main.cpus) == count
    assert main.cpus <= ORDINARY
    assert {cpu ^ 1 for cpu in main.cpus} == main.cpus, "whole cores"
    assert main.mems == {cpu // 8 for cpu in main.cpus}
    assert len(main.mems) == 1
    assert (main.memlock, main.quota, main.pod_quota) == ("unlimited", "max", "max")
    assert probes.unbalanced(node) == main.cpus

    script = (
        "id -u; ulimit -l; test -c /dev/fuse && exec 3<>/dev/fuse && echo opens;"
        "grep Cpus_allowed_list /proc/self/status"
    )
    user, memlock, *fuse, _, cpus = node.exec(name, "main", script + ";true").split()
    assert (user, memlock, fuse, probes.numbers(cpus)) == ("1000", "unlimited", ["opens"], main.cpus)

    for other in (name, "before"), (name, "after"), ("neighbour", "main"):
        seen = probes.container(node, *other)
        assert seen.cpus == ORDINARY - main.cpus, other
        assert seen.memlock != "unlimited"
    assert node.exec("neighbour", "main", "test -e /dev/fuse || echo absent").strip() == "absent"
    return main


def check_released(node):
    assert probes.unbalanced(node) == set()
    assert probes.container(node, "neighbour", "main").cpus == ORDINARY
    assert probes.exclusive_lists(node) == ""


def lasting(settings):
    """The kernel lets no cgroup with processes have an empty cpuset again, and every CPU means the same."""
    kept = [line for line in settings if not line.endswith("burstable.slice//cpuset.cpus:0-15")]
    return ["AllowedCPUs=" if line == "AllowedCPUs=0-15" else line for line in kept]  # systemd's copy of it
