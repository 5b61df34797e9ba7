"""A container learns what it got."""

import json
from pathlib import Path

from agent.hooks import protocol
from tests.fakes.cluster import resources


def mounted(cluster, container):
    (mount,) = cluster.adjustments[container.id].mounts
    assert (mount.destination, "ro" in mount.options) == ("/.bayplan", True)
    return Path(mount.source, "placement.json")


def own_cpus(file):
    return json.loads(file.read_text())["exclusive_cpus"]


def test_a_pinned_container_gets_variables_and_a_file_that_any_user_can_read(cluster):
    db = cluster.run("db", 4)
    variables = {each.name: each.value for each in cluster.adjustments[db.id].variables}
    assert variables["BAYPLAN_EXCLUSIVE_CPUS"] == db.linux.resources.cpu.cpus == "2-5"
    assert (variables["BAYPLAN_MEMORY_NODES"], variables["BAYPLAN_FILE"]) == ("0", "/.bayplan/placement.json")
    file = mounted(cluster, db)
    assert own_cpus(file) == "2-5"
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o644, 0o755)


def test_the_file_never_names_a_cpu_that_the_container_cannot_use_yet(cluster, agent):
    db = cluster.run("db", 4)
    file, pod = mounted(cluster, db), cluster.pods[db.pod_id]
    agent.restart_agent()
    agent.send(protocol.UPDATE, pod, db, resources(6))
    assert own_cpus(file) == "2-5"
    agent.send(protocol.POST_UPDATE, pod, db)
    assert own_cpus(file) == "2-7"
    agent.send(protocol.UPDATE, pod, db, resources(2))
    assert own_cpus(file) == "2-3"


def test_the_file_follows_the_pool_once_the_container_is_shared(cluster):
    db = cluster.run("db", 2)
    cluster.update(db, cpu=1.5)
    cluster.run("other", 6)
    content = json.loads(mounted(cluster, db).read_text())
    assert (content["pool"], content["exclusive_cpus"]) == ("shared", "")
    assert content["shared_cpus"] == db.linux.resources.cpu.cpus != "2-15"


def test_the_folder_stays_for_a_container_presumed_gone_and_goes_with_the_pod(cluster):
    db = cluster.run("db", 2)
    file = mounted(cluster, db)
    del cluster.containers[db.id]
    cluster.synchronize()
    assert file.exists()
    cluster.delete(db)
    assert list(file.parent.parent.iterdir()) == []


def test_nothing_is_added_to_shared_containers_or_when_it_is_turned_off(host, cluster):
    web = cluster.run("web", 2, "burstable")
    host.configure("[agent]\ntell_containers = false")
    for container in web, cluster.run("db", 2):
        adjustment = cluster.adjustments[container.id]
        assert (list(adjustment.mounts), list(adjustment.variables)) == ([], [])


def test_a_container_starts_without_the_file_if_that_cannot_be_written(host, cluster):
    (host.run / "containers").write_text("in the way")
    adjustment = cluster.adjustments[cluster.run("db", 2).id]
    assert not adjustment.mounts
    assert "BAYPLAN_FILE" not in {each.name for each in adjustment.variables} != set()


def test_a_shared_subscriber_gets_a_file_that_stays_while_it_may_yet_start(cluster):
    pod = cluster.run_pod("web", "burstable", {"notifiers.bayplan": "moved: {signal: WINCH, on: cpus}"})
    web = cluster.create(cluster.describe(pod))
    cluster.run("db", 2)
    del cluster.containers[web.id]
    cluster.synchronize()
    assert json.loads(mounted(cluster, web).read_text())["shared_cpus"] == "4-15"
