"""The main job, with the real kubelet. A test uses the pods that an earlier one has left."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent.topology import cpulist
from testnode import image, probes, product
from testnode.pods import container, pod
from testnode.wait import until
from tests import manual
from tests.node import common


@pytest.fixture(scope="module", autouse=True)
def neighbour(node):
    common.configure(node)
    node.apply(common.neighbour())
    node.wait_running("neighbour")
    yield
    node.delete("neighbour", "tuned")


@pytest.fixture
def tuned(node):
    common.ensure(node, common.tuned())
    return probes.container(node, "tuned", "main")


def test_the_agent_leaves_when_idle_and_the_next_pod_starts_it(node):
    until(lambda: not probes.agent_pid(node), "the agent to leave", common.PATIENCE)
    assert node.sh("systemctl show --value -p Result bayplan.service").strip() == "success"
    node.apply(common.tuned())
    until(lambda: probes.agent_pid(node), "the agent to start", common.PATIENCE)
    node.wait_running("tuned")


def test_a_container_gets_all_that_it_asks_for_and_its_neighbours_none_of_it(node, tuned):
    main = common.check(node)
    (shown,) = [each for each in common.status(node)["containers"] if each["pool"] == "exclusive"]
    assert probes.numbers(shown["cpus"]) == main.cpus
    assert (shown["load_balancing"], shown["devices"]) == (False, ["/dev/fuse"])


@pytest.mark.extended
def test_it_all_outlasts_a_reload_and_a_restart_of_the_runtime(node, tuned):
    node.sh("systemctl daemon-reload")
    assert common.check(node) == tuned
    common.restart_runtime(node)
    node.wait_for_exec("tuned", "main")
    assert common.check(node) == tuned


@pytest.mark.extended
def test_nothing_moves_when_the_checkpoint_is_lost(node, tuned):
    node.sh("""
        systemctl stop bayplan-relay bayplan
        rm /run/bayplan/checkpoint.db*; echo garbage >/var/lib/bayplan/checkpoint.db
        systemctl start bayplan-relay
        test -e /var/lib/bayplan/checkpoint.db.damaged
    """)
    assert probes.numbers(common.status(node)["pools"]["exclusive"]) == tuned.cpus
    assert common.check(node) == tuned


@pytest.mark.extended
def test_a_deleted_state_folder_comes_back(node, tuned):
    node.sh("systemctl stop bayplan; rm -r /var/lib/bayplan")
    assert probes.numbers(common.status(node)["pools"]["exclusive"]) == tuned.cpus
    node.sh("test -s /var/lib/bayplan/checkpoint.db")


def test_a_resize_keeps_the_cpus_and_stays_free_of_quota(node, tuned):
    node.resize("tuned", "main", 6)
    grown = common.eventually(lambda: common.check(node, count=6), "the growth")
    assert grown.pid == tuned.pid
    assert grown.cpus > tuned.cpus
    node.resize("tuned", "main", 4)
    assert common.eventually(lambda: common.check(node), "the shrinking") == tuned
    node.resize("tuned", "after", "200m")
    until(lambda: not probes.agent_pid(node), "the agent to leave", common.PATIENCE)
    assert probes.container(node, "tuned", "main") == tuned
    node.sh("systemctl daemon-reload")
    assert probes.container(node, "tuned", "main") == tuned


def test_deleting_the_pod_returns_the_cpus_and_their_load_balancing(node, tuned):
    node.delete("tuned")
    common.eventually(lambda: common.check_released(node), "the CPUs to return")
    assert common.status(node)["pools"]["exclusive"] == ""


@pytest.mark.extended
def test_a_wrong_annotation_is_explained_in_the_pods_events_and_holds_nothing(node):
    node.apply(pod("wrong", container("main", 2), annotations={"devices.bayplan": "/dev/mem"}))
    try:
        until(lambda: any("devices.allow" in e for e in node.events("wrong")), "the refusal", common.PATIENCE)
        assert common.status(node)["pools"]["exclusive"] == ""
    finally:
        node.delete("wrong")


# Holds the agent as it sends its reply to the creation of a pinned container: the grant is committed, and the
# runtime is still waiting. The reply is known by a variable that lists CPUs, in protobuf's encoding.
TRAP = r"""
import os, re, runpy, signal, socket

def trapped(original):
    def send(self, data, *flags):
        if re.search(rb"(?s)BAYPLAN_EXCLUSIVE_CPUS\x12.[0-9]", bytes(data)):
            os.kill(os.getpid(), signal.SIGSTOP)
        return original(self, data, *flags)
    return send

socket.socket.send = trapped(socket.socket.send)
socket.socket.sendall = trapped(socket.socket.sendall)
runpy.run_module("agent.daemon", run_name="__main__")
"""


def test_killing_the_agent_in_the_middle_of_a_creation_loses_nothing(node):
    override = "/run/systemd/system/bayplan.service.d/trap.conf"
    node.delete("tuned")
    node.put("/run/trap.py", TRAP)
    common.configure(node, idle_seconds=600)  # the next agent would have no trap
    command = "/opt/bayplan/bin/python /run/trap.py --config /etc/bayplan/config.toml"
    node.put(override, f"[Service]\nExecStart=\nExecStart={command}\n")
    node.sh(f"systemctl daemon-reload; systemctl restart bayplan; rm {override}; systemctl daemon-reload")
    node.apply(common.tuned(runtime_class="crun"))
    node.sh("""
        pid=$(systemctl show --value -p MainPID bayplan)
        until [[ $(</proc/$pid/status) == *'(stopped)'* ]]; do sleep 0.5; done
        kill -9 $pid
    """)
    common.configure(node)
    node.wait_running("tuned")
    assert not [event for event in node.events("tuned") if "bayplan" in event], "it was never refused"
    common.check(node)


@pytest.mark.extended
def test_crun_leaves_no_quota_on_a_container_that_a_resize_pins(node):
    def quota_becomes(expected):
        assert probes.container(node, "grown", "main").quota == expected

    node.apply(pod("grown", container("main", "1500m"), runtime_class="crun"))
    try:
        node.wait_running("grown")
        node.resize("grown", "main", 2)
        until(lambda: not probes.agent_pid(node), "the agent to leave", common.PATIENCE)
        node.sh("systemctl daemon-reload")
        quota_becomes("max")
        node.resize("grown", "main", "500m")
        common.eventually(lambda: quota_becomes("50000"), "the new quota")
    finally:
        node.delete("grown")


@pytest.mark.extended
def test_after_a_reboot_a_container_has_its_old_cpus(node, tuned):
    """With another pod gone, the first choice for it would be a different one."""
    node.apply(pod("second", container("main", 2)))
    node.wait_running("second")
    second = probes.container(node, "second", "main")
    node.delete("tuned")
    old = node.get("second")["status"]["containerStatuses"][0]["containerID"]
    node.reboot()
    statuses = lambda: node.get("second")["status"]["containerStatuses"][0]  # noqa: E731
    until(lambda: statuses().get("containerID") != old and statuses()["ready"], "a restart", common.PATIENCE)
    assert probes.container(node, "second", "main").cpus == second.cpus
    relay, kubelet = node.sh("""
        systemctl show --value -p ActiveEnterTimestampMonotonic bayplan-relay
        systemctl show --value -p ExecMainStartTimestampMonotonic kubelet
    """).split()
    assert 0 < int(relay) <= int(kubelet)
    node.delete("second")


PROFILE = """
[profiles.dpdk]
load_balancing = false
interrupts = false
rlimits = { memlock = "unlimited" }
devices = ["/dev/fuse"]
"""


def pinned_in_status(node):
    return probes.numbers(common.status(node)["pools"]["exclusive"])


@pytest.mark.extended
def test_a_new_user_installs_the_package_upgrades_it_and_leaves_no_trace(node):
    with ThreadPoolExecutor() as pool:
        debs = pool.map(lambda version: product.build_package("deb", version), ("1.0", "1.1"))
        node.delete("tuned")
        node.sh("bayplan uninstall --purge", timeout=product.TIMEOUT)
        for name, deb in zip(("old", "new"), debs, strict=True):
            node.sh(f"cat >/tmp/{name}.deb", input=deb.read_bytes())
    footprint, settings = node.sh(common.FOOTPRINT), common.lasting(probes.host_settings(node))
    assert footprint.endswith((image.OVERLAYS / "common/etc/containerd/config.toml").read_text())
    assert "bayplan" not in footprint

    node.sh("dpkg -i /tmp/old.deb", timeout=product.TIMEOUT)
    assert node.sh(common.FOOTPRINT) == footprint
    common.configure(node, PROFILE)
    assert "default/neighbour/main" in node.sh("bayplan install", timeout=product.TIMEOUT)
    manifest = common.tuned()
    manifest["metadata"]["annotations"] = {"profile.bayplan/container.main": "dpdk"}
    node.apply(manifest)
    recipe = "Management pods on the reserved CPUs"
    node.put("/etc/bayplan/conf.d/recipe.toml", manual.blocks("recipes.md", "toml")[recipe])
    node.apply(common.from_manual(manual.blocks("recipes.md", "yaml")[recipe]))
    node.wait_running("tuned")
    node.wait_running("monitoring/collector")
    node.wait_for_exec("tuned", "main")
    main = common.check(node)
    assert pinned_in_status(node) == main.cpus
    assert re.search(r"reserved +1 container.*\n +monitoring/collector/main", node.sh("bayplan status"))
    node.delete("monitoring/collector")

    pids = f"systemctl show --value -p MainPID bayplan-relay {node.runtime}"
    relay, runtime = node.sh(pids).split()
    node.sh("dpkg -i /tmp/new.deb", timeout=product.TIMEOUT)
    assert [a == b for a, b in zip(node.sh(pids).split(), (relay, runtime), strict=True)] == [False, True]
    assert node.sh("echo /usr/lib/bayplan/*/lib/*/*/bayplan-*").count("bayplan-1.1.dist-info") == 2
    assert (probes.process(node, main.pid), pinned_in_status(node)) == (main, main.cpus)
    assert probes.unbalanced(node) == main.cpus

    node.sh("bayplan uninstall; dpkg --purge bayplan", timeout=product.TIMEOUT)
    assert node.sh(common.FOOTPRINT) == footprint
    assert probes.process(node, main.pid) == main, "its CPUs and no quota, also after the reload"
    assert (probes.unbalanced(node), probes.exclusive_lists(node)) == (set(), "")
    assert common.lasting(probes.host_settings(node)) == settings
    assert not node.sh("pgrep -f 'agent[.]'; ls -d /{etc,usr/lib,var/lib}/bayplan 2>/dev/null", check=False)


@pytest.mark.extended
def test_an_installation_from_git_takes_over_a_pinned_pod_as_it_stands(node, tuned):
    """The wheel needs no test of its own, since the packages are made of it."""
    common.uninstall(node)
    common.configure(node, PROFILE)
    kept = f"default/tuned/main: {cpulist.render(cpulist.of(tuned.cpus))}\n"
    assert kept in node.install("git")
    assert "/opt/from-git/" in node.sh("systemctl show -p ExecStart bayplan")
    assert probes.process(node, tuned.pid) == tuned
    assert probes.container(node, "neighbour", "main").cpus == common.ORDINARY - tuned.cpus
    assert probes.unbalanced(node) == set(), "uninstalling has undone its tuning, and adoption adds none"
    (problem,) = common.status(node)["problem_list"]
    assert (problem["reason"], "load-balancing" in problem["message"]) == ("needs_restart", True)
