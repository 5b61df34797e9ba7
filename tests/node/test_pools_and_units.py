"""Named pools and locality, as the kernel has them."""

import json

import pytest

from testnode import probes, product
from testnode.pods import container, pod
from testnode.wait import until
from tests.node import common, device_plugin

pytestmark = pytest.mark.extended
both = pytest.mark.flavour("trixie", "bookworm")

POOL = "[cpu_pools.batch]\nmin = 2\nmax = 6\n"
QUIET = '[profiles.quiet]\ncpu_pool = "batch"\ninterrupts = false\nkernel_work = false\n'
JOIN = {"cpu-pool": "batch"}
NEAR = common.ORDINARY - common.FAR


@pytest.fixture
def run(node):
    names = []

    def run(name, main, **settings):
        names.append(name)
        node.apply(pod(name, main, annotations={f"{key}.bayplan": it for key, it in settings.items()}))
        node.wait_running(name)
        return probes.container(node, name, "main")

    common.configure(node, POOL + QUIET)
    yield run
    node.delete(*names)
    common.configure(node)
    node.sh("bayplan reconcile", check=False)


@pytest.fixture(params=["nri", "wrapper", "hooks"])
def door(node, request):
    if request.param != "nri":
        node.sh(f"bayplan install --door {request.param}", timeout=product.TIMEOUT)
    yield request.param
    if request.param != "nri":
        node.sh("bayplan install --door nri", timeout=product.TIMEOUT)


def burstable(cpu):
    return container("main", cpu, guaranteed=False)


def runs_on(node, name):
    return probes.container(node, name, "main").cpus


def check(node, size, *members):
    """The pool's CPUs, once its members have them and the pod "web" has all the others."""

    def pool():
        cpus = common.ORDINARY - runs_on(node, "web")
        assert len(cpus) == size and {cpu ^ 1 for cpu in cpus} == cpus
        assert [runs_on(node, name) for name in members] == [cpus] * len(members)
        return cpus

    return common.eventually(pool, f"a pool of {size} CPUs")


@both
def test_a_pool_grows_and_shrinks_and_outlasts_restarts(node, door, run):
    run("web", burstable("100m"))
    first = check(node, 2)
    small = run("small", burstable("500m"), **JOIN)
    assert (small.cpus, small.mems) == (first, {0, 1})
    whole = run("whole", container("main", 3), **JOIN)
    assert (len(whole.cpus), whole.quota) == (4, "300000")
    assert check(node, 4, "small", "whole") > first
    if door != "hooks":
        told = json.loads(node.exec("small", "main", "cat /.bayplan/placement.json"))
        assert (told["cpu_pool"], probes.numbers(told["shared_cpus"])) == ("batch", whole.cpus)

    node.sh("systemctl stop bayplan.service; systemctl daemon-reload")
    if door == "nri":
        common.restart_runtime(node)
    else:
        node.sh(f"systemctl restart {node.runtime}")
    node.sh("bayplan reconcile")
    assert check(node, 4, "small", "whole") == whole.cpus
    assert probes.container(node, "whole", "main") == whole

    node.apply(pod("excess", burstable(3), annotations={"cpu-pool.bayplan": "batch"}))
    try:
        until(lambda: any("cpu_pools.batch.max" in it for it in node.events("excess")), "a refusal", 240)
    finally:
        node.delete("excess")
    node.delete("whole")
    assert check(node, 4, "small") == whole.cpus
    node.delete("small")
    assert check(node, 2) == first


def test_a_pool_is_tuned_found_again_and_removed_under_its_member(node, run):
    run("web", burstable("100m"))
    member = run("member", burstable(1), profile="quiet")
    node.resize("member", "main", 3)
    cpus = check(node, 4, "member")
    assert not probes.movable_interrupts(node) & cpus
    assert not any(mask & cpus for mask in probes.kernel_work_masks(node).values())

    node.sh("systemctl stop bayplan.service; rm /var/lib/bayplan/checkpoint* /run/bayplan/checkpoint*")
    common.restart_runtime(node)
    status = common.status(node)
    assert (probes.numbers(status["cpu_pools"][0]["cpus"]), status["problems"]) == (cpus, [])
    assert check(node, 4, "member") == cpus

    common.configure(node)
    assert "has no pool batch" in node.sh("bayplan reconcile")

    def is_shared():
        now = probes.container(node, "member", "main")
        assert (now.pid, now.cpus, runs_on(node, "web")) == (member.pid, common.ORDINARY, common.ORDINARY)
        assert probes.movable_interrupts(node) & cpus

    common.eventually(is_shared, "the pool to go")


@both
def test_a_local_container_is_widened_for_a_pin_and_narrowed_again(node, run):
    common.configure(node)
    local = run("local", burstable(3), locality="numa-node")
    assert (local.cpus, local.mems) == (common.FAR, {0, 1})
    first, second = (run(name, container("main", cpu)) for name, cpu in (("first", 4), ("second", 6)))
    assert first.cpus < NEAR and second.cpus < common.FAR
    assert runs_on(node, "local") == common.ORDINARY - first.cpus - second.cpus
    assert [it["reason"] for it in common.status(node)["problem_list"]] == ["group_widened"]
    node.delete("second")

    def is_narrow():
        assert runs_on(node, "local") == common.FAR and not common.status(node)["problems"]

    common.eventually(is_narrow, "it to be narrowed")


def test_a_burstable_pod_runs_beside_its_cdi_device(node, run):
    common.configure(node)
    with device_plugin.cdi_disks(node):
        main = burstable("500m")
        main["resources"]["limits"] = {device_plugin.DISK: 1}
        # Node 1 has more CPUs, and so would be the first choice.
        assert run("ballast", burstable(4), locality="numa-node").cpus == common.FAR
        assert run("plain", burstable("500m"), locality="numa-node").cpus == NEAR
        for locality in "devices", "numa-node":
            seen = run(locality, main, locality=locality)
            assert (seen.cpus, seen.mems) == (common.FAR, {0, 1})
        assert node.exec("devices", "main", "head -c 512 /dev/far | wc -c").strip() == "512"
        assert "/dev/far" in node.sh("bayplan explain devices")
