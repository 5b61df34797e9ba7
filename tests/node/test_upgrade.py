"""From release 0.1.0 to the working tree and back, with pods running."""

import tomllib

import pytest

from testnode import host, probes, product
from testnode.image import VENVS
from testnode.pods import container, pod
from tests.node import common

pytestmark = [
    pytest.mark.extended,
    pytest.mark.not_repeated("it is about bayplan's own files and versions, which no runtime changes"),
]

OLD = "0.1.0"
NEW = tomllib.loads((host.CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
PROFILE = """
[profiles.radio]
load_balancing = false
interrupts = false
wake_latency = "7us"
rlimits = { memlock = "unlimited", nofile = "2000:3000" }
devices = ["/dev/fuse"]
"""
TUNED = pod(
    "tuned",
    container("main", 4, user=1000),
    container("sidecar", "100m"),
    annotations={"profile.bayplan/container.main": "radio"},
)
# A placement that is not the first choice for 2 CPUs, so that placing it anew would show.
PINNED = pod("pinned", container("main", 2), annotations={"cores.bayplan": "spread"})
CONTAINERS = [("tuned", "main"), ("tuned", "sidecar"), ("pinned", "main"), ("neighbour", "main")]
SHARED = [("tuned", "sidecar"), ("neighbour", "main")]
LATER_PODS = {NEW: "after-upgrade", OLD: "after-downgrade"}
PROGRAMS = f"{VENVS['make']}/bin"


@pytest.fixture(scope="module")
def release(node):
    return product.build_release(node.system, node.machine.parts, OLD)


@pytest.fixture(scope="module")
def debs(node, release):
    node.sh(f"cat >/tmp/{OLD}.deb", input=next(release.glob("*.deb")).read_bytes())
    node.sh(f"cat >/tmp/{NEW}.deb", input=product.build_package("deb").read_bytes())


@pytest.fixture(scope="module", autouse=True)
def installed_afterwards(node):
    yield
    node.sh(f"test -e /etc/bayplan/doors || {PROGRAMS}/bayplan install", timeout=product.TIMEOUT)


@pytest.fixture(autouse=True)
def bare_node(node):
    common.uninstall(node)
    yield
    node.delete("tuned", "pinned", "neighbour", *LATER_PODS.values())


def start_pods(node):
    """Returns a snapshot."""
    common.ensure(node, TUNED, PINNED, common.neighbour())
    found = snapshot(node, CONTAINERS)
    tuned, sidecar, pinned, neighbour = found["containers"].values()
    assert (len(tuned.cpus), len(tuned.mems), tuned.memlock) == (4, 1, "unlimited")
    assert (len({cpu // 2 for cpu in pinned.cpus}), tuned.quota, pinned.quota) == (2, "max", "max")
    assert sidecar.cpus == neighbour.cpus == common.ORDINARY - tuned.cpus - pinned.cpus
    assert probes.unbalanced(node) == tuned.cpus
    assert not probes.movable_interrupts(node) & tuned.cpus
    return found


def snapshot(node, containers):
    """What the kernel and the kubelet say of the pods and of the host."""
    seen = {each: probes.container(node, *each) for each in containers}
    tuned = seen["tuned", "main"]
    return {
        "ids": {each: node.container_id(*each) for each in containers},
        "containers": seen,
        "rlimits": node.sh("cat " + " ".join(f"/proc/{each.pid}/limits" for each in seen.values())),
        "device": node.sh(f"stat -c '%F %t:%T' /proc/{tuned.pid}/root/dev/fuse"),
        "partition": node.sh(f"cat {tuned.cgroup}/cpuset.cpus.partition"),
        "exclusive lists": sorted(probes.exclusive_lists(node).splitlines()),
        "scheduler domains": probes.domains(node),
        "host, with its interrupts": probes.host_settings(node),
    }


def pinned_containers(found):
    return {name: seen for name, seen in found["containers"].items() if name not in SHARED}


def check_nothing_has_moved(node, version, before):
    # This starts the agent, and has it compare the kernel with what it has read from the checkpoint.
    said = node.sh("bayplan --version; bayplan reconcile")
    assert said.split()[:2] == ["bayplan", version]
    assert "repaired:" not in said
    assert snapshot(node, before["containers"]) == before
    status = common.status(node)
    pinned = {cpu for seen in pinned_containers(before).values() for cpu in seen.cpus}
    assert (probes.numbers(status["pools"]["exclusive"]), status["problems"]) == (pinned, [])
    assert not node.sh("find /var/lib/bayplan /run/bayplan -name '*.damaged*'")
    if version == NEW:  # the relay has kept its connection, but not its cgroup
        script = "for pid in $(pgrep -f 'agent[.]'); do grep Cpus_allowed_list /proc/$pid/status || :; done"
        common.eventually(lambda: check_none_may_run_on(node.sh(script), pinned), "bayplan to move")


def check_none_may_run_on(listing, cpus):
    assert not any(probes.numbers(line.split()[1]) & cpus for line in listing.splitlines())


def add_pinned_pod(node, name, before):
    """It stays, so that the next version has to read what this one has stored. Returns a snapshot."""
    common.ensure(node, pod(name, container("main", 2)))
    after = snapshot(node, [*before["containers"], (name, "main")])
    new, pool = after["containers"][name, "main"], before["containers"]["neighbour", "main"].cpus
    assert (len(new.cpus), new.cpus < pool, new.quota) == (2, True, "max")
    assert [after["containers"][each].cpus for each in SHARED] == [pool - new.cpus] * 2
    assert pinned_containers(after) == pinned_containers(before) | {(name, "main"): new}
    return after


def without_wrappers(footprint):
    """A wrapper stays after the uninstalling if a running container names it."""
    return [line for line in footprint.splitlines() if not line.startswith("/usr/local/bin/bayplan-runtime")]


@pytest.mark.parametrize("door", ["nri", "wrapper"])
def test_no_container_moves_in_an_upgrade_a_downgrade_or_the_uninstalling(node, debs, door):
    footprint, settings = node.sh(common.FOOTPRINT), common.lasting(probes.host_settings(node))
    try:
        node.sh(f"dpkg -i /tmp/{OLD}.deb", timeout=product.TIMEOUT)
        common.configure(node, PROFILE, idle_seconds=60)
        node.sh(f"bayplan install --door {door}", timeout=product.TIMEOUT)
        before = start_pods(node)

        for version in NEW, OLD:
            node.sh(f"dpkg -i /tmp/{version}.deb", timeout=product.TIMEOUT)
            check_nothing_has_moved(node, version, before)
            before = add_pinned_pod(node, LATER_PODS[version], before)
        node.sh(f"dpkg -i /tmp/{NEW}.deb", timeout=product.TIMEOUT)
        check_nothing_has_moved(node, NEW, before)
    finally:
        node.sh("dpkg --purge bayplan", timeout=product.TIMEOUT)  # which uninstalls first

    for name, seen in pinned_containers(before).items():
        assert probes.container(node, *name) == seen
    assert (probes.unbalanced(node), probes.exclusive_lists(node)) == (set(), "")
    assert common.lasting(probes.host_settings(node)) == settings
    assert without_wrappers(node.sh(common.FOOTPRINT)) == without_wrappers(footprint)
    assert not node.sh("pgrep -f 'agent[.]'; ls -d /{etc,usr/lib,var/lib}/bayplan 2>/dev/null", check=False)


# Connects to the agent's socket once pip runs, and notes how far the agent's start gets until pip has ended.
CALLER = """
until pgrep -f '^/opt/bayplan/bin/python[^ ]* /opt/bayplan/bin/pip install' >/run/pip.pid; do sleep 1; done
python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect("/run/bayplan/bayplan.sock")'
while state=$(systemctl show --value -p SubState bayplan); test -e /proc/$(head -1 /run/pip.pid); do
    echo $state >>/run/agent.states; sleep 2
done
"""


def install_release_in_venv(node, release):
    (wheel,) = release.glob("*.whl")
    node.sh(f"cat >/tmp/{wheel.name}", input=wheel.read_bytes())
    common.configure(node, PROFILE, idle_seconds=600)
    script = f"{PROGRAMS}/{product.PIP_INSTALL} /tmp/{wheel.name}; {PROGRAMS}/bayplan install"
    node.sh(script, timeout=product.TIMEOUT)


def test_the_package_takes_over_from_make_install(node, release, debs):
    install_release_in_venv(node, release)
    try:
        before = start_pods(node)
        node.sh(f"dpkg -i /tmp/{NEW}.deb", timeout=product.TIMEOUT)
        assert not node.sh(f"grep -rs {VENVS['make']} /etc/systemd /usr/local/bin/bayplan* || true")
        check_nothing_has_moved(node, NEW, before)
    finally:
        node.sh("dpkg --purge bayplan", timeout=product.TIMEOUT)
        node.push()


def test_make_install_runs_no_agent_while_pip_works_and_leaves_no_old_module(node, release):
    install_release_in_venv(node, release)
    before = start_pods(node)
    assert probes.agent_pid(node)

    node.put("/run/caller.sh", CALLER)
    node.sh("rm -f /run/agent.states; systemd-run -q --collect -u caller bash /run/caller.sh")
    try:
        node.install("make")
    finally:
        node.sh("systemctl stop caller", check=False)
    assert set(node.sh("cat /run/agent.states").split()) == {"start-pre"}
    assert not node.sh("systemctl show --value -p ExecStartPre bayplan").strip()
    check_nothing_has_moved(node, NEW, before)

    # With the bytecode and the folders, since even an empty folder can be imported.
    found = node.sh(f"cd {VENVS['make']}/lib/*/site-packages; find agent ! -name __pycache__").split()
    sources = {name.replace("__pycache__/", "").split(".cpython-")[0] for name in found}
    unknown = {
        name for name in sources if not any((host.CHECKOUT / f"{name}{end}").exists() for end in ("", ".py"))
    }
    assert {name for name in unknown if not name.startswith("agent/install/units")} == set()
    common.configure(node)
