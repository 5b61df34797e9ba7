"""The system extension, merged over an installation from `make install`. It makes /usr read-only."""

import pytest

from testnode import probes, product
from testnode.busybox import IMAGE
from testnode.image import VENVS
from testnode.pods import container, pod
from testnode.wait import until
from tests.node import common

pytestmark = [
    pytest.mark.extended,
    pytest.mark.not_repeated("it is about bayplan's own files and versions, which no runtime changes"),
]

RAW, ENV = "/var/lib/extensions/bayplan.raw", "/usr/lib/bayplan/extension"
COMMAND = "/usr/bin/bayplan"  # the link of `make install` comes first in PATH, and cannot be removed
RELAY = "systemctl show --value -p MainPID bayplan-relay"
# What has changed on the disk since the merge, outside the folders that bayplan may write.
ELSEWHERE = "find / -xdev '(' -path /etc -o -path /var -o -path /tmp ')' -prune -o -type f -newer {} -print"


def send(node, version):
    node.ssh.copy(product.build_package("sysext", version), RAW, 0o644)


def pinned(node, name):
    """Starts the pod if it is missing."""
    common.ensure(node, pod(name, container("main", 2)))
    seen = probes.container(node, name, "main")
    assert (len(seen.cpus), len(seen.mems), seen.quota) == (2, 1, "max")
    return seen


@pytest.fixture(scope="module")
def older(node):
    """A container that was pinned before the extension took over."""
    common.configure(node, idle_seconds=600)
    seen = pinned(node, "older")
    try:
        send(node, "1.0")
        node.sh("touch /var/tmp/merged; systemd-sysext merge")
        said = node.sh(f"{COMMAND} install --door nri 2>&1", timeout=product.TIMEOUT)
        assert "WARNING: /usr/local/bin/bayplan runs another bayplan" in said
        yield seen
        node.delete(*node.pods())
        assert "cannot be removed" in node.sh(f"{COMMAND} uninstall", timeout=product.TIMEOUT)
        assert not node.sh(
            "find /etc/{containerd,containers,systemd,udev} /var/lib/bayplan-* -name '*bayplan*' || true"
        )
    finally:
        node.delete(*node.pods())
        script = f"""
            systemctl disable --now systemd-sysext; systemd-sysext unmerge; rm -f {RAW} /var/tmp/merged
            {VENVS["make"]}/bin/bayplan install --door nri
        """
        common.configure(node)
        node.sh(script, timeout=product.TIMEOUT)


def test_it_serves_a_pinned_pod_and_moves_none(node, older):
    assert "ro" in node.sh("findmnt -no OPTIONS /usr").strip().split(",")
    new = pinned(node, "new")
    assert not new.cpus & older.cpus
    assert probes.container(node, "older", "main") == older
    programs = node.sh(f"readlink /proc/$({RELAY})/exe /proc/{probes.agent_pid(node)}/exe")
    assert programs.split() == [f"{ENV}/bin/python"] * 2
    state = node.sh("systemctl show -p NRestarts -p NFileDescriptorStore bayplan-relay").split()
    assert set(state) == {"NRestarts=0", "NFileDescriptorStore=3"}
    assert "_ctypes" not in node.sh(f"cat /proc/$({RELAY})/maps")
    assert len(set(node.sh(f"stat -c %d /dev/shm /proc/$({RELAY})/root/dev/shm").split())) == 2
    assert not node.sh(ELSEWHERE.format("/var/tmp/merged"))
    node.delete("new")


def test_after_a_refresh_the_periodic_check_upgrades_and_no_agent_mixes_two_versions(node, older):
    node.sh(f"{COMMAND} status")
    relay, build = node.sh(f"{RELAY}; cat {ENV}/BUILD").split()
    agent = probes.agent_pid(node)
    send(node, "1.1")
    node.sh("systemd-sysext refresh")
    own, merged = node.sh(f"cat /proc/{agent}/root{ENV}/BUILD {ENV}/BUILD").split()
    assert own == build != merged

    upgrades = "journalctl -q -u bayplan-extension | grep -c 'is upgraded' || true"
    before = node.sh(upgrades)
    node.sh("systemctl start bayplan-reconcile", timeout=product.TIMEOUT)
    until(lambda: node.sh(upgrades) != before, "the upgrade", common.PATIENCE)
    renewed = node.sh(RELAY).strip()
    assert "took over the connection" in node.sh(f"journalctl -q _PID={renewed}")
    assert renewed not in (relay, "0")
    assert probes.container(node, "older", "main") == older
    assert probes.numbers(common.status(node)["pools"]["exclusive"]) == older.cpus
    assert node.sh(f"cat /proc/{probes.agent_pid(node)}/root{ENV}/BUILD").strip() == merged
    assert node.sh(f"systemctl start bayplan-extension; {RELAY}").strip() == renewed


def test_the_wrapper_and_the_hooks_work_with_a_read_only_usr(node, older):
    node.sh(f"podman load -qi /opt/busybox.tar; {COMMAND} install --door hooks", timeout=product.TIMEOUT)
    try:
        node.sh(
            f"podman run -d --name box --network none --cpus 2 --annotation cpus.bayplan=exclusive {IMAGE}"
        )
        box = probes.process(node, int(node.sh("podman inspect -f '{{.State.Pid}}' box")))
        assert (len(box.cpus - older.cpus), box.quota) == (2, "max")
    finally:
        node.sh("podman rm -af", check=False)
    node.sh(f"{COMMAND} install --door wrapper", timeout=product.TIMEOUT)
    assert "/var/lib/bayplan-bin/bayplan-runtime" in node.sh("cat /etc/containerd/config.toml")
    assert not pinned(node, "wrapped").cpus & older.cpus
    assert probes.container(node, "older", "main") == older
    node.delete("wrapped")


def test_a_boot_merges_it_before_the_relay_starts(node, older):
    node.sh(f"grep -qx nri /etc/bayplan/doors || {COMMAND} install --door nri", timeout=product.TIMEOUT)
    old = node.container_id("older", "main")
    node.reboot()
    status = lambda: node.get("older")["status"]["containerStatuses"][0]  # noqa: E731
    until(
        lambda: old not in status().get("containerID", old) and status()["ready"],
        "a restart",
        common.PATIENCE,
    )
    seen = probes.container(node, "older", "main")
    assert (seen.cpus, seen.quota) == (older.cpus, "max")
    assert node.sh("systemctl show --value -p NRestarts bayplan-relay").strip() == "0"
