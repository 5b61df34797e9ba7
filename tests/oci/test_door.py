"""Hooks, containers outside Kubernetes, what the door is never told, and both doors at once."""

import contextlib
import copy
import json
import os
import resource
import shutil
import subprocess

import pytest

from agent import adjustment
from agent.hooks import relay_control
from agent.hooks.oci import translate
from agent.placement import explain
from tests.fakes.cluster import cpus
from tests.fakes.kernel import cgroup_of
from tests.oci.helpers import EXCLUSIVE, POOL, by_podman, cpu, in_pod


@pytest.fixture
def process():
    with subprocess.Popen(["sleep", "60"]) as running:
        yield running
        running.kill()


@pytest.fixture
def relay(door):
    descriptor = relay_control.mark_connected(door.host.run)
    yield door.cluster
    os.close(descriptor)


def test_hooks_alone_pin_limit_and_isolate_and_poststop_releases(open_door, process):
    door = open_door()
    door.host.configure('[rlimits.max]\nmsgqueue = 4096\n[tuning]\nallow = ["load-balancing"]')
    annotations = {"rlimits.bayplan": "msgqueue=99", "load-balancing.bayplan": "off"}
    assert door.hook("createRuntime", *in_pod("app", 0.5)) == (0, "")
    assert door.hook("createRuntime", *in_pod("db", annotations=annotations), pid=process.pid) == (0, "")
    assert (door.cpus("db"), door.cpus("app")) == ({2, 3}, POOL - {2, 3})
    names = "cpuset.mems", "cpu.max", "cpuset.cpus.partition"
    assert [door.kernel.read(door.cgroups["db"], name) for name in names] == ["0", "max", "isolated"]
    assert resource.prlimit(process.pid, resource.RLIMIT_MSGQUEUE) == (99, 99)
    assert any(path.endswith("db.scope/cpuset.cpus") for path in door.agent.undo_records())

    assert door.hook("poststop", "db") == (0, "")
    assert "db" in door.grants, "a container of that id runs, so this poststop is a late one"
    door.end("db")
    assert door.hook("poststop", "db") == (0, "")
    assert door.cpus("app") == POOL


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("devices.bayplan", "/dev/null", "on cgroup v2 a hook cannot"),
        ("rlimits.bayplan", "nproc=50", "runc would undo"),
        ("cgroup.bayplan", "memory.high=1G", "systemd would undo"),
    ],
)
def test_what_a_hook_cannot_do_lastingly_is_refused_with_a_pointer_to_the_wrapper(door, key, value, words):
    status, stderr = door.hook("createRuntime", *in_pod("db", annotations={key: value}))
    assert (status, stderr.count("\n"), door.grants) == (1, 1, {})
    assert words in stderr
    assert "bayplan-runtime" in stderr


def test_a_default_rlimit_that_a_hook_cannot_set_is_a_problem_and_refuses_a_strict_container(door, process):
    door.host.configure("[rlimits.default]\nnofile = 512")
    assert door.hook("createRuntime", *in_pod("app", 0.5), pid=process.pid) == (0, "")
    assert ["rlimit nofile" in each.message for each in door.grants["app"].unmet] == [True]
    status, stderr = door.hook("createRuntime", *in_pod("db", annotations={"strict.bayplan": "on"}))
    assert (status, "only with every setting" in stderr, list(door.grants)) == (1, True, ["app"])


def test_a_part_that_a_door_does_not_set_is_refused_and_holds_nothing(door, monkeypatch):
    of_grant, policy = adjustment.of_grant, adjustment.MemoryPolicy("bind", 1)
    monkeypatch.setattr(
        adjustment, "of_grant", lambda *given: of_grant(*given)._replace(memory_policy=policy)
    )
    status, message = door.hook("createRuntime", *in_pod("hooked"))
    assert status == 1 and "a hook cannot set its memory policy; use bayplan-runtime" in message
    status, message = door.try_create(*in_pod("wrapped"))
    assert status == 1 and "bayplan-runtime cannot set its memory policy" in message
    assert not door.grants


def test_on_cgroup_v1_a_hook_follows_no_link_to_make_a_device_node(v1_door, process):
    name, spec = in_pod("db", annotations={"devices.bayplan": "/dev/null:/dev/sub/sink"})
    rootfs, elsewhere = v1_door.bundle(name, spec) / "rootfs", v1_door.host.folder / "elsewhere"
    (rootfs / "dev").mkdir(parents=True)
    elsewhere.mkdir()
    (rootfs / "dev/sub").symlink_to(elsewhere)
    status, stderr = v1_door.hook("createRuntime", name, spec, pid=process.pid)
    assert (status, list(elsewhere.iterdir()), "Not a directory" in stderr) == (1, [], True)
    assert v1_door.kernel.read(v1_door.cgroups[name], "devices.allow") == "c 1:3 rw"


@pytest.mark.parametrize("state", [b"", b"{}", b'{"id": "x", "bundle": "/no/such"}'])
def test_a_wrong_state_is_one_line(door, state):
    status, stderr = door.client("hook", "createRuntime", input=state)
    assert (status, stderr.count("\n"), stderr.startswith("bayplan: ")) == (1, 1, True)


def test_a_hook_without_the_agent_follows_the_fallback_rule(door, process):
    door.create(*in_pod("db"))
    door.lose_agent()
    assert door.hook("createRuntime", *in_pod("more"))[0] == 1
    assert door.hook("createRuntime", *in_pod("web", 1, "burstable"), pid=process.pid) == (0, "")
    assert (door.cpus("web"), resource.prlimit(process.pid, resource.RLIMIT_CORE)) == (POOL - {2, 3}, (7, 7))
    assert door.hook("poststop", "db") == (0, "")


def test_outside_kubernetes_only_an_annotation_pins(door):
    plain = door.create(*by_podman("plain", 2))
    assert door.cpus(door.create(*by_podman("box", 2, EXCLUSIVE))) == {2, 3}
    assert (door.cpus(plain), door.spec(plain)["linux"]["resources"]["cpu"]["quota"]) == (
        POOL - {2, 3},
        200_000,
    )
    assert "whole number" in door.try_create(*by_podman("half", 1.5, EXCLUSIVE))[1]
    door.delete("box")
    assert (door.cpus(plain), door.agent.engine.view.ledger.claims.rows) == (POOL, {})


def test_a_users_cpuset_is_respected_and_nobody_is_pinned_on_it(door):
    for name in "one", "two":
        door.create(*by_podman(name, cpus="2-5", mems="1"))
    assert door.cpus(door.create(*in_pod("db"))) == {6, 7}
    assert (door.cpus("one"), door.kernel.read(door.cgroups["one"], "cpuset.mems")) == ({2, 3, 4, 5}, "1")
    assert "CPU 7, which default/db/main has" in door.try_create(*by_podman("late", cpus="7-9"))[1]
    assert "beside the --cpuset-cpus of _host/one" in door.try_create(*in_pod("big", 9))[1]
    assert door.update("one", {"cpu": {"cpus": "6"}})[0] == 1
    assert door.update("one", {"cpu": {"cpus": "8-9"}}) == (0, "")
    assert door.cpus(door.create(*in_pod("next"))) == {10, 11}


def test_a_users_cpuset_can_be_its_own(door):
    shared = door.create(*by_podman("plain"))
    name = door.create(*by_podman("box", 0, EXCLUSIVE, cpus="5,9"))
    assert (door.cpus(name), door.cpus(shared)) == ({5, 9}, POOL - {5, 9})
    assert door.update(name, {"cpu": {"cpus": "9-11"}}) == (0, "")
    assert (door.cpus(name), door.cpus(shared)) == ({9, 10, 11}, POOL - {9, 10, 11})
    assert "CPU 1 of its --cpuset-cpus" in door.try_create(*by_podman("low", 0, EXCLUSIVE, cpus="1-2"))[1]
    assert "the same number" in door.try_create(*by_podman("odd", 3, EXCLUSIVE, cpus="2-3"))[1]


def test_containers_whose_end_is_never_reported_are_found(door):
    shared, pinned = door.create(*by_podman("plain")), door.create(*by_podman("box", 12, EXCLUSIVE))
    door.end(pinned)
    assert len(door.cpus(door.create(*in_pod("db", 12)))) == 12
    door.end(shared)
    door.end("db")
    door.agent.handlers.reconcile()
    assert door.grants == {}


def test_without_a_checkpoint_running_containers_are_adopted_as_they_stand(door):
    door.create(*by_podman("hole", 2, EXCLUSIVE))
    made = [
        in_pod("db", 4),
        by_podman("box", 2, EXCLUSIVE),
        by_podman("plain", 2),
        by_podman("named", cpus="15"),
    ]
    before = {name: door.grants[door.create(name, spec)].cpus for name, spec in made}
    door.delete("hole")
    door.bundle("dockers", {"linux": {"cgroupsPath": "system.slice:docker:1", "resources": {}}})
    door.materialize("dockers")
    door.agent.close()
    shutil.rmtree(door.host.state)
    for path in door.host.run.glob("checkpoint.db*"):
        path.unlink()
    door.agent.restart_agent()
    assert {name: grant.cpus for name, grant in door.grants.items()} == before
    assert [door.grants[name].request.pool for name in ("plain", "named")] == ["shared", "untouched"]


def test_a_container_that_nri_has_handled_passes_the_wrapper_and_the_hooks(door, relay):
    created = relay.create(relay.describe(relay.run_pod("db"), cpu=2))
    _, spec = in_pod("db", annotations={"rlimits.bayplan": "nproc=50"})
    before = dict(door.grants)
    assert door.spec(door.create(created.id, spec)) == spec
    assert door.hook("createRuntime", created.id) == (0, "")
    assert (door.update(created.id, {"cpu": cpu(4)}), door.resources()) == ((0, ""), {"cpu": cpu(4)})
    door.delete(created.id)
    assert door.grants == before


@pytest.mark.parametrize("mode", ["apply", "observe"])
def test_a_container_that_the_wrapper_has_handled_passes_the_hook(open_door, mode):
    door = open_door(f'[agent]\nmode = "{mode}"')
    name, spec = in_pod("db", annotations={"devices.bayplan": "/dev/null"})
    edited = copy.deepcopy(spec)
    door.agent.handlers._oci._create(translate.container(name, spec)._replace(oci=True), "/", edited)
    assert door.hook("createRuntime", name, edited if mode == "apply" else spec) == (0, "")
    assert door.grants[name].devices


def test_each_doors_containers_follow_what_the_other_pins(door, relay):
    sidecar, plain = relay.run("app", 0.5), door.create(*by_podman("plain"))
    pinned = relay.run("db", 2)
    assert (door.cpus(plain), plain in relay.updated) == (POOL - cpus(pinned), False)
    box = door.create(*by_podman("box", 2, EXCLUSIVE))
    assert door.kernel.read(cgroup_of(sidecar)) == "6-15", "at once"
    relay.update(pinned)
    assert cpus(sidecar) == POOL - cpus(pinned) - door.cpus(box), "and then in the runtime's record"
    relay.synchronize()
    assert door.grants.keys() == {sidecar.id, pinned.id, plain, box}


def test_a_pod_under_crio_cannot_pose_as_another_namespace():
    _, spec = in_pod("db", namespace="kube-system", annotations={"io.kubernetes.pod.namespace": "shop"})
    spec["linux"]["cgroupsPath"] = "kubepods-pod1_2.slice:crio:7f"
    pod = translate.container("7f", spec).pod
    assert (pod.namespace, pod.uid, pod.guaranteed) == ("shop", "1-2", True)


@pytest.mark.parametrize(
    "annotations",
    [
        {"io.kubernetes.cri.sandbox-cpu-shares": "7168"},
        {"io.kubernetes.cri-o.PodLinuxResources": json.dumps({"cpu_shares": 7168})},
    ],
)
def test_a_pods_total_comes_from_its_sandboxs_spec(door, annotations):
    door.bundle("sandbox-db", {"annotations": annotations})
    name = door.create(*in_pod("db", 1, annotations={"numa-scope.bayplan": "pod"}))
    assert door.cpus(name) <= set(range(8, 16))


def test_a_failed_update_of_a_users_cpuset_keeps_the_old_one_from_being_pinned(door):
    name = door.create(*by_podman("named", cpus="2-5"))
    (door.host.folder / "fail-update").write_text("exit 1")
    assert door.update(name, {"cpu": {"cpus": "8-15"}})[0] == 1
    assert door.cpus(door.create(*in_pod("db"))) == {6, 7}


def test_a_users_memory_nodes_can_be_updated(door):
    name = door.create(*by_podman("named", mems="0"))
    assert door.update(name, {"cpu": {"mems": "1"}}) == (0, "")
    door.agent.handlers.reconcile()
    assert door.kernel.read(door.cgroups[name], "cpuset.mems") == "1"


def test_podmans_older_containers_are_adopted_on_the_cpus_that_they_have_now(door):
    door.bundle(*by_podman("old", cpus="8-9"))
    door.materialize("old")
    (door.kernel.folder(door.cgroups["old"]) / "cpuset.cpus").write_text("2-3")
    assert (door.cpus(door.create(*in_pod("db"))), door.cpus("old")) == ({4, 5}, {2, 3})


def test_an_image_cannot_pose_as_the_wrappers_annotation(door):
    name = door.create(*by_podman("box", 2, {translate.ORIGINAL: "{}"}))
    assert door.spec(name)["linux"]["resources"]["cpu"]["quota"] == 200_000


def test_creating_an_id_that_is_in_use_costs_its_container_nothing(door):
    name = door.create(*by_podman("box", 2, EXCLUSIVE))
    (door.host.folder / "fail-create").write_text("exit 1")
    assert (door.try_create(*by_podman(name))[0], door.grants[name].cpus) == (1, 0b1100)


def test_the_wrapper_serves_a_container_that_the_relay_found_only_after_its_creation(door, relay):
    missed = relay.plant("db", 2)
    missed.state = missed.CREATED
    relay.synchronize()
    assert door.cpus(door.create(missed.id, in_pod("db")[1])) == {2, 3}


def test_without_the_agent_the_wrapper_leaves_what_nri_has_placed(door):
    door.lose_agent()
    name, spec = in_pod("db")
    spec["linux"]["resources"]["cpu"]["cpus"] = "4-5"
    assert door.spec(door.create(name, spec)) == spec


def test_observe_mode_edits_no_spec_and_refuses_nothing(open_door, process):
    door = open_door('[agent]\nmode = "observe"')
    annotations = {"rlimits.bayplan": "msgqueue=99", "load-balancing.bayplan": "off"}
    for name, spec in in_pod("db", annotations=annotations), in_pod("greedy", 64):
        assert door.spec(door.create(name, spec)) == spec
    assert door.update("db", {"cpu": cpu(4)}) == (0, "")
    assert door.resources() == {"cpu": cpu(4)}
    before = resource.prlimit(process.pid, resource.RLIMIT_MSGQUEUE)
    assert door.hook("createRuntime", *in_pod("hooked", annotations=annotations), pid=process.pid) == (0, "")
    assert resource.prlimit(process.pid, resource.RLIMIT_MSGQUEUE) == before
    assert {name: grant.cpus.bit_count() for name, grant in door.grants.items()} == {"db": 4, "hooked": 2}
    assert door.kernel.writes == []


def test_a_pool_names_the_container_whose_chosen_cpus_keep_it_from_growing(open_door):
    door = open_door()
    door.create(*by_podman("everywhere", 0, cpus="0-15"))
    door.host.configure("[cpu_pools.batch]")
    code, message = door.try_create(*in_pod("job", 1, "burstable", {"cpu-pool.bayplan": "batch"}))
    assert code and "2-15 are in the --cpuset-cpus of" in message and "everywhere" in message


@pytest.mark.parametrize("relay_is_up", [True, False], ids=["NRI first", "bundles first"])
def test_after_a_lost_checkpoint_a_pods_settings_come_from_nri(open_door, relay_is_up):
    door = open_door("[cpu_pools.batch]\nmin = 2")
    job = door.cluster.run("job", 3, "burstable", {"cpu-pool.bayplan": "batch"})
    _, spec = in_pod("job", 3, "burstable")  # without the annotation, as containerd writes it
    spec["linux"]["resources"]["cpu"]["cpus"] = job.linux.resources.cpu.cpus
    door.bundle(job.id, spec)
    door.materialize(job.id)
    box = door.grants[door.create(*by_podman("box", 2, EXCLUSIVE))].cpus
    pools, shared = door.agent.engine.view.plan.named, door.cpus(door.create(*by_podman("plain", 1)))
    with contextlib.ExitStack() as stack:
        if relay_is_up:
            stack.callback(os.close, relay_control.mark_connected(door.host.run))
        door.agent.lose_checkpoint()
        door.agent.handlers.catch_up()  # as for a command
        door.agent.handlers.reconcile()
        assert (job.id in door.grants) != relay_is_up, "its bundle counts only while NRI has no list"
        door.cluster.synchronize()
    assert (door.grants[job.id].request.named_pool, door.grants["box"].cpus) == ("batch", box)
    if relay_is_up:
        assert (door.agent.engine.view.plan.named, door.cpus("plain")) == (pools, shared)
        assert not door.cluster.updated


def test_explain_does_not_blame_cpu_pin_outside_kubernetes(door):
    name = door.create(*by_podman("plain", 2))
    view = door.cluster.runtime.engine.view
    assert "cpu.pin" not in str(explain.reasons(view.pools, view.ledger, view.ledger.grants.rows[name]))
