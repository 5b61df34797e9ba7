"""Containers whose GPUs come from NVIDIA's legacy hook, which any update through runc or systemd can undo."""

import pytest

from agent.daemon.background import Background
from agent.daemon.chores import Chores
from agent.gen import nri_pb2 as nri
from agent.host.writer import HostWriter
from tests.fakes.cluster import cpus
from tests.fakes.kernel import cgroup_of

POOL = set(range(2, 16))
VISIBLE = b"NVIDIA_VISIBLE_DEVICES=GPU-1"


def run(cluster, variable=VISIBLE, device=""):
    container = cluster.describe(cluster.run_pod("train"), cpu=0.5)
    container.variables.append(variable)
    if device:
        container.linux.devices.add(path=device, type="c", major=195)
    return cluster.start(cluster.create(container))


def told_units(cluster, monkeypatch):
    units = []
    monkeypatch.setattr(HostWriter, "call_systemd", lambda _, call: units.append(call.body[0]))
    for change in cluster.runtime.engine.maintenance.systemd_changes():
        change.send()
        change.note_sent()
    return units


def test_it_is_moved_without_its_runtime_and_without_systemd(tunable, monkeypatch):
    cluster = tunable()
    train = run(cluster)
    db = cluster.run("db", 2)
    assert (cluster.updated, cluster.kernel.runs_on(train)) == ([], POOL - cpus(db))
    units = told_units(cluster, monkeypatch)
    assert units
    assert not [unit for unit in units if train.id in unit]


@pytest.mark.parametrize(
    ("variable", "device"), [(b"NVIDIA_VISIBLE_DEVICES=void", ""), (VISIBLE, "/dev/nvidia0")]
)
def test_other_containers_are_moved_by_their_runtime(tunable, variable, device):
    cluster = tunable()
    train = run(cluster, variable, device)
    cluster.run("db", 2)
    assert cluster.updated == [train.id]


@pytest.mark.parametrize("known", [False, True])
def test_synchronize_sends_it_no_update(tunable, known):
    cluster = tunable()
    train = run(cluster, b"PATH=/bin") if known else cluster.plant("train", 0.5)
    train.variables.append(VISIBLE)
    train.state = nri.Container.RUNNING
    cluster.kernel.make(cgroup_of(train))
    cluster.runtime.host.configure('[cpu]\nreserved = "0-3"')
    cluster.synchronize()
    assert (cluster.updated, cluster.kernel.runs_on(train)) == ([], POOL - {2, 3})


def test_drift_is_repaired_and_it_is_never_the_one_to_get_an_empty_update(tunable):
    cluster = tunable()
    engine, train = cluster.runtime.engine, run(cluster)
    web, db = cluster.run("web", 0.5), cluster.run("db", 2)
    cluster.kernel.put(cluster.kernel.folder(cgroup_of(train)), "cpuset.cpus", "2-15")
    engine.operations.reconcile()
    assert cluster.kernel.runs_on(train) == POOL - cpus(db)
    assert not engine.view.has_updates_for_runtime
    doors = cluster.runtime.handlers
    assert Background(engine, doors, Chores(engine, doors))._container_to_update() == web.id
