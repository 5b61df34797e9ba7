"""The other files that outlive an upgrade, as release 0.1.0 wrote them."""

import anyio
import pytest

from agent.cgroups import shield
from agent.doors import installed_doors
from agent.gen import nri_pb2 as nri
from agent.hooks import bypass, protocol
from agent.hooks.fallback_io import read_rules
from agent.hooks.oci import bundles, client
from agent.hooks.relay.fallback_reply import Fallback
from agent.host import attributes
from agent.install import manifest
from agent.notify import subscriptions
from agent.notify.records import Records
from agent.state import history
from agent.state.undo import Undo
from tests.formats.fixtures import RELEASED, copied, dump
from tests.formats.records import HISTORY, MANIFEST, NOTIFICATION, UNDO_WRITES

EVERY_FIELD = RELEASED / "every-field"
TUNED, PINNED = f"{3:064x}", f"{5:064x}"


def assert_same_as_released(file):
    assert file.read_text() == (EVERY_FIELD / file.name).read_text()


def test_history(tmp_path):
    assert list(history.read(str(EVERY_FIELD))) == HISTORY
    history.append(str(tmp_path), HISTORY)
    assert_same_as_released(tmp_path / "history.jsonl")


def test_the_older_history_file_is_read_too(tmp_path):
    folder = copied("every-field", tmp_path)
    (folder / "history.jsonl").rename(folder / "history.jsonl.1")
    assert list(history.read(str(folder))) == HISTORY


def test_undo_records(tmp_path):
    latest = {path: record for write in UNDO_WRITES for path, record in write.items()}
    del latest["/gone"]
    assert Undo(str(EVERY_FIELD), "boot-1").records == latest
    undo = Undo(str(tmp_path), "boot-1")
    for write in UNDO_WRITES:
        undo.write(write)
    assert_same_as_released(tmp_path / "undo.jsonl")


def test_the_kinds_of_undo_record_that_the_fake_nodes_do_not_leave(tmp_path):
    assert shield._INIT == "init"
    undo = Undo(str(tmp_path), "boot-1")
    attributes.queue_for_systemd(undo, {"/sys/fs/cgroup/kubepods.slice/cpuset.cpus": "4-15"})
    assert list(undo.of("announced").values()) == [UNDO_WRITES[1]["/cpuset"]]


def test_the_install_manifest(monkeypatch):
    assert str(manifest.path()) == "/etc/bayplan/installed.json"
    monkeypatch.setattr(installed_doors, "RECORD", EVERY_FIELD / "doors")
    found = manifest.load()
    assert found._replace(files=tuple(found.files), folders=tuple(found.folders)) == MANIFEST
    assert MANIFEST.edit().text == (EVERY_FIELD / "installed.json").read_text()


def test_notification_records(tmp_path):
    folder = copied("every-field", tmp_path)
    assert anyio.run(Records(str(folder)).latest, 10) == [NOTIFICATION]
    anyio.run(Records(str(tmp_path)).add, NOTIFICATION)
    assert dump(tmp_path / "notifications.db") == dump(folder / "notifications.db")


def test_subscriptions():
    found = subscriptions._load(str(EVERY_FIELD / subscriptions.FILE))
    assert found == {"id-1": "2-3+", "id-2": "+4-15", "id-3": subscriptions._PENDING}


def test_the_containers_that_an_oci_client_let_through(tmp_path):
    missed = {"id-1": "/run/bundles/one", "id-2": "/run/bundles/with space"}
    folder = copied("every-field", tmp_path)
    assert bundles.missed(str(folder)) == missed
    assert (folder / "oci-missed.taken").exists()
    for container, bundle in missed.items():
        client.record_missed(str(tmp_path), f"{container} {bundle}")
    assert_same_as_released(tmp_path / "oci-missed")


@pytest.mark.parametrize(
    ("names", "on"),
    [(["run/bypass"], True), (["state/bypass"], True), (["state/bypass", "run/bypass-off"], False)],
)
def test_the_bypass_switch(names, on, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    assert bypass.is_on(str(tmp_path / "run"), str(tmp_path / "state")) == on


def fallback(copy):
    return Fallback([str(RELEASED / "nodes/v2-slices" / copy)], pytest.fail)


def answer(copy, kind, container_id="new", guaranteed=False, **pod):
    parent = "kubepods-pod1.slice" if guaranteed else "kubepods-burstable-pod1.slice"
    container = {
        "id": container_id,
        "name": "main",
        "linux": {"resources": {"cpu": {"shares": {"value": 2048}}}},
    }
    event = nri.Event(
        pod={"namespace": "shop", "linux": {"cgroup_parent": parent}, **pod}, container=container
    )
    return fallback(copy).answer(kind, event.SerializeToString())


@pytest.mark.parametrize(("copy", "shared"), [("run", "8-15"), ("state", "2-15")])
def test_the_fallback_file_gives_the_shared_pool_and_the_default_rlimits(copy, shared):
    status, body = answer(copy, protocol.CREATE)
    adjustment = nri.CreateReply.FromString(body).adjust
    assert (status, adjustment.linux.resources.cpu.cpus) == (protocol.OK, shared)
    assert [(it.type, it.soft, it.hard) for it in adjustment.rlimits] == [("RLIMIT_NOFILE", 1024, 4096)]
    rules = read_rules([str(RELEASED / "nodes/v2-slices" / copy)], pytest.fail)
    assert (rules.host_root, rules.rlimits) == ("/node/root", {"nofile": [1024, 4096]})


MATCHED = {
    "namespace": "ran",
    "labels": {"tier": "du"},
    "annotations": {"site": "a1"},
    "runtime_handler": "runc",
}


@pytest.mark.parametrize("copy", ["run", "state"])
@pytest.mark.parametrize(
    ("pod", "status"),
    [
        ({"guaranteed": True}, protocol.REFUSED),
        ({"guaranteed": True, "namespace": "infra"}, protocol.OK),
        ({"annotations": {"misspelt.bayplan": "x"}}, protocol.REFUSED),
        ({"annotations": {"devices.nri.io": "x"}}, protocol.REFUSED),
        ({"annotations": {"memory.high.memory-qos.nri.io": "1G"}}, protocol.REFUSED),
        (MATCHED, protocol.REFUSED),
        (MATCHED | {"namespace": "ran-2"}, protocol.OK),
        (MATCHED | {"labels": {}}, protocol.OK),
        (MATCHED | {"annotations": {}}, protocol.OK),
        (MATCHED | {"runtime_handler": "kata"}, protocol.OK),
    ],
)
def test_the_fallback_file_says_which_containers_need_the_agent(copy, pod, status):
    assert answer(copy, protocol.CREATE, **pod)[0] == status


def test_the_fallback_file_names_the_pinned_and_the_tuned_containers(tmp_path):
    assert answer("run", protocol.UPDATE, PINNED)[0] == protocol.REFUSED
    assert answer("state", protocol.UPDATE, PINNED)[0] == protocol.OK
    # A refused start kills the processes that the file lists, so those lists have to be in the test's folder.
    text = (RELEASED / "nodes/v2-slices/run/fallback.json").read_text()
    (tmp_path / "fallback.json").write_text(text.replace("/node", str(tmp_path)))
    for container_id, status in (TUNED, protocol.REFUSED), (PINNED, protocol.OK):
        event = nri.Event(container={"id": container_id}).SerializeToString()
        assert Fallback([str(tmp_path)], pytest.fail).answer(protocol.START, event)[0] == status
