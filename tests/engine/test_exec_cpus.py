"""`exec-cpus: housekeeping`: what the wrapper and the container are told, and what is refused."""

import json
import os

import pytest

from agent import files
from agent.api import report
from agent.engine import exec_cpus
from agent.engine.dry_run import DryRun
from agent.hooks.oci import exec_affinity
from agent.placement.ledger import Ledger
from agent.topology import cpulist
from agent.workload import Runtime
from tests.engine.test_pod_level import PodLevel
from tests.fakes.cluster import cpus
from tests.fakes.machines import put, set_online
from tests.fakes.pure_node import asking
from tests.fakes.runtime import Refused
from tests.fakes.tuning import CONFIG, CRIO

ASKS = asking(exec_cpus="housekeeping")


def set_runtime(host, version):
    """As a package manager does it."""
    put(host.folder, "runtime.new", f"#!/bin/sh\necho '{version}'")
    (host.folder / "runtime.new").chmod(0o755)
    (host.folder / "runtime.new").replace(host.folder / "runtime")


def set_doors(host, doors):
    put(host.root, files.INSTALLED_DOORS.lstrip("/"), doors)


@pytest.fixture
def cluster(tunable, host, request, monkeypatch):
    """Its runtime creates each container through the wrapper."""
    cluster = tunable(CONFIG + '[cpu]\nallow = ["plus-shared"]', *getattr(request, "param", ()))
    set_doors(host, "nri wrapper")
    set_runtime(host, "runc version 1.3.6")
    monkeypatch.setattr("agent.engine.service_problems.of_the_relay", lambda _: ())
    cluster.unwrapped_start = cluster.start

    def start(container):
        os.symlink(host.folder / "runtime", exec_affinity.runtime_link(host.run, container.id))
        return cluster.unwrapped_start(container)

    cluster.start = start
    return cluster


def avoided(host, container):
    return set(cpulist.members(exec_cpus.avoided(str(host.run), container.id)))


def variables(container):
    return dict(each.decode().split("=", 1) for each in container.variables)


def told(host, container):
    (path,) = host.run.glob(f"containers/*_{container.name}/placement.json")
    return json.loads(path.read_text()).get("exec_cpus")


def test_they_get_the_oldest_core_through_resizes_a_lost_checkpoint_and_until_its_end(cluster, host):
    other = cluster.run("other", 2, annotations=asking(cpus="exclusive"))
    assert "BAYPLAN_EXEC_CPUS" not in variables(other)
    cluster.delete(other)
    other = cluster.run("lowest", 2)
    main = cluster.run("ran", 4, annotations=ASKS)
    assert (cpus(main), avoided(host, main), avoided(host, other)) == ({4, 5, 6, 7}, {6, 7}, set())
    assert variables(main)["BAYPLAN_EXEC_CPUS"] == variables(main)["BAYPLAN_HOUSEKEEPING_CPUS"] == "4-5"
    cluster.delete(other)
    cluster.update(main, cpu=6)
    assert (avoided(host, main), told(host, main)) == ({2, 3, 6, 7}, "4-5")
    (account,) = report.accounts(cluster.runtime.engine.view, "", "ran")
    assert "exec-cpus keeps its probes and exec off CPUs 2-3,6-7" in account.reasons
    cluster.runtime.lose_checkpoint()
    cluster.synchronize()
    assert (avoided(host, main), cluster.runtime.problems()) == ({2, 3, 6, 7}, [])
    with pytest.raises(Refused, match="housekeeping takes one core, and it has no other"):
        cluster.update(main, cpu=2)
    cluster.stop(main)
    assert files.names(f"{host.run}/exec") == []


def test_in_a_resize_they_avoid_the_cpus_that_it_is_about_to_lose(cluster, host, monkeypatch):
    main = cluster.run("ran", 6, annotations=ASKS)
    seen, apply = [], cluster._apply
    monkeypatch.setattr(cluster, "_apply", lambda updates: (seen.append(avoided(host, main)), apply(updates)))
    cluster.update(main, cpu=4)
    assert (seen, avoided(host, main)) == ([{4, 5, 6, 7}], {4, 5})


@pytest.mark.parametrize(
    ("online", "others", "core"), [("0-1,4-15", 0, "6-7"), ("0-1,3-15", 0, "3"), ("0-1,3-15", 8, "3")]
)
def test_cpus_that_go_offline_do_not_send_them_to_a_busy_core(cluster, host, online, others, core):
    main = cluster.run("ran", 4, annotations=ASKS)
    if others:  # so that nothing can replace an offline CPU
        cluster.run("big", others, name="big")
        cluster.run("shared", 1.9, name="shared")
    set_online(host.root, online)
    cluster.runtime.engine.operations.reconcile()
    assert (told(host, main), avoided(host, main) >= {4, 5}) == (core, True)


def test_nor_does_a_move_off_reserved_cpus(cluster, host):
    main = cluster.run("ran", 4, annotations=ASKS)
    host.config.write_text(host.config.read_text().replace('"0-1"', '"0-3"'))
    cluster.runtime.engine.operations.repin("")
    assert (told(host, main), avoided(host, main)) == ("6-7", {4, 5})


def test_a_container_that_a_resize_pins_gets_them_and_loses_them_again(cluster, host):
    main = cluster.run("ran", 1.5, annotations=ASKS)
    assert avoided(host, main) == set()
    cluster.update(main, cpu=4)
    assert avoided(host, main) == {4, 5}
    cluster.update(main, cpu=1.5)
    assert files.names(f"{host.run}/exec") == []


def test_with_shared_cpus_besides_they_get_those(cluster, host):
    main = cluster.run("ran", 2, annotations=ASKS | asking(plus_shared="on"))
    assert (avoided(host, main), variables(main)["BAYPLAN_EXEC_CPUS"]) == ({2, 3}, "4-15")
    assert "BAYPLAN_HOUSEKEEPING_CPUS" not in variables(main)
    cluster.run(cluster.pods[main.pod_id], 0.1, name="sidecar")
    cluster.start(cluster.create(cluster.describe(cluster.run_pod("other"), "other", 2)))
    assert told(host, main) == "6-15"


def test_all_containers_on_pod_cpus_have_the_same_core(cluster, host):
    pod = PodLevel(cluster, 4, annotations=ASKS)
    holder, follower = map(pod.run, "ab")
    assert avoided(host, holder) == avoided(host, follower) == {4, 5}
    assert variables(follower)["BAYPLAN_EXEC_CPUS"] == "2-3"
    cluster.stop(holder)
    assert avoided(host, follower) == {4, 5}


@pytest.mark.parametrize("cluster", [[("cri-o", "1.34.3")]], indirect=True)
@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ({"irq-load-balancing.crio.io": "housekeeping"}, {4, 5}),
        ({"cpu-shared.crio.io/main": "enable"}, {2, 3, 4, 5}),
    ],
)
def test_they_go_by_the_cpus_that_crio_sets_aside(cluster, host, theirs, expected):
    pod = cluster.run_pod("ran", annotations=ASKS | theirs)
    pod.runtime_handler = "performance"
    main = cluster.run(pod, 4)
    assert cluster.runtime.engine.view.ledger.grants.rows[main.id].request.left_to_runtime
    assert avoided(host, main) == expected


def test_it_is_refused_without_permission_without_a_second_core_and_without_the_wrapper(cluster, host):
    assert "request more CPUs, or add plus-shared" in cluster.refusal("small", 2, annotations=ASKS)
    created = cluster.create(cluster.describe(cluster.run_pod("older", annotations=ASKS), cpu=4))
    with pytest.raises(Refused, match="its pod is older than the wrapper"):
        cluster.unwrapped_start(created)
    older = cluster.run_pod("sandbox", annotations=ASKS)
    put(host.root, f"{files.CONTAINERD_BUNDLES[1:]}/{older.id}/runtime", "")
    with pytest.raises(Refused, match="its pod is older than the wrapper"):
        cluster.create(cluster.describe(older, cpu=4))
    set_doors(host, "nri hooks")
    assert "`bayplan install --door nri,hooks,wrapper`" in cluster.refusal("bare", 4, annotations=ASKS)
    host.configure()
    assert 'add "exec-cpus" to tuning.allow' in cluster.refusal("denied", 4, annotations=ASKS)


def test_a_runtime_that_cannot_do_it_is_a_problem_and_starts_no_more(cluster, host):
    first, shared = (cluster.run(f"ran{size}", size, annotations=ASKS) for size in (4, 1.5))
    set_runtime(host, "runc version 1.2.7")
    cluster.update(first, cpu=4, memory=128 << 20)
    with pytest.raises(Refused, match="starts each command on all CPUs"):
        cluster.update(shared, cpu=4)
    cluster.delete(shared)
    (problem,) = cluster.runtime.problems()
    assert "can run on all its CPUs: runc 1.2.7 starts each command" in problem
    assert "use runc 1.3 or later" in cluster.refusal("second", 4, annotations=ASKS)


@pytest.mark.parametrize("cluster", [[CRIO]], indirect=True)
def test_a_lost_file_and_under_crio_a_lost_wrapper_are_problems(cluster, host):
    main = cluster.run("ran", 4, annotations=ASKS)
    os.unlink(exec_affinity.cpus_file(host.run, main.id))
    assert "the wrapper has not been told" in cluster.runtime.problems()[0]
    cluster.runtime.engine.operations.reconcile()
    assert (avoided(host, main), cluster.runtime.problems()) == ({4, 5}, [])
    set_doors(host, "nri")
    assert "--door nri,wrapper" in cluster.runtime.problems()[0]


@pytest.mark.parametrize(
    ("text", "kernel", "why"),
    [
        ("runc version 1.1.15+ds1\ncommit: 1.1.15", (6, 12), ""),
        ("runc version 1.1.15", (6, 1), "on Linux before 6.2; use runc 1.3"),
        ("runc version 1.2.6", (6, 2), ""),
        ("runc version 1.2.7", (7, 2), "use runc 1.3"),
        ("runc version 1.3.0-rc.1", (5, 4), ""),
        ("NVIDIA Container Runtime version 1.17.8\n\nrunc version 1.4.1", (5, 15), ""),
        ("crun version 1.8.1", (6, 1), "use crun 1.19"),
        ("crun version 1.14.1", (6, 8), ""),
        ("crun version 1.21", (5, 14), ""),
        ("youki version 0.5.3", (6, 8), "neither runc nor crun"),
    ],
)
def test_which_runtimes_can_do_it(text, kernel, why):
    found = exec_cpus.runtime_obstacle(text, kernel, 1 << 191)
    assert (why in found, bool(found)) == (True, bool(why))


def test_crun_cannot_do_it_on_high_cpus_alone():
    assert "use runc" in exec_cpus.runtime_obstacle("crun version 1.28", (7, 2), 1 << 192)
    assert not exec_cpus.runtime_obstacle("crun version 1.28", (7, 2), 1 << 192 | 1 << 64)
    assert not exec_cpus.runtime_obstacle("runc version 1.3.6", (7, 2), 1 << 192)


def test_the_preview_of_an_installation_goes_by_the_doors_that_are_to_come(cluster, host):
    main = cluster.run("ran", 4, annotations=ASKS)
    found = cluster.runtime.engine.view.ledger.grants.rows[main.id].container
    found = found._replace(running=True, cpus=0b111100, pod=found.pod._replace(annotations=ASKS))
    set_doors(host, "nri")

    def refusal(*doors):
        config = cluster.runtime.environment.config
        return DryRun(config, Ledger(), [found], Runtime(), doors).restart_all(config).predictions[0].refusal

    assert ("only the wrapper" in refusal(), refusal("nri", "wrapper")) == (True, "")
