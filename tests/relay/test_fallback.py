from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.gen import nri_pb2
from agent.hooks import globs, protocol
from agent.hooks.relay.fallback_reply import Fallback
from tests.fakes.runtime import encode
from tests.relay.helpers import container, cpus_of, event, pod, resources, write_rules

UNCHANGED = protocol.OK, b""


@pytest.fixture
def answer(tmp_path):
    def answer(kind, *parts, **rules):
        write_rules(tmp_path, **rules)
        return Fallback([str(tmp_path)], print).answer(kind, event(*parts))

    return answer


def outcome(reply: tuple[int, bytes]) -> str:
    return cpus_of(reply[1]) if reply[0] == protocol.OK else "refused"


@pytest.mark.parametrize(
    ("qos", "namespace", "cpus", "pin", "expected"),
    [
        ("burstable", "shop", 2, "guaranteed", "2-15"),
        ("besteffort", "shop", 0, "guaranteed", "2-15"),
        ("guaranteed", "shop", 1.5, "guaranteed", "2-15"),
        ("guaranteed", "shop", 2, "guaranteed", "refused"),
        ("guaranteed", "shop", 2, "opt-in", "2-15"),
        ("guaranteed", "kube-system", 2, "guaranteed", "2-15"),
    ],
)
def test_only_containers_that_would_be_pinned_are_refused(answer, qos, namespace, cpus, pin, expected):
    assert outcome(answer(protocol.CREATE, pod(qos, namespace), container(cpus=cpus), pin=pin)) == expected


@pytest.mark.parametrize(
    ("parent", "expected"),
    [
        ("/kubepods/pod1", "refused"),
        ("/kubepods/burstable/pod1", "2-15"),
        ("/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod1.slice", "refused"),
        ("", "2-15"),
    ],
)
def test_a_guaranteed_pod_is_known_by_its_cgroup(answer, parent, expected):
    sandbox = nri_pb2.Pod(linux={"cgroup_parent": parent})
    assert outcome(answer(protocol.CREATE, sandbox, container())) == expected


@pytest.mark.parametrize(
    ("key", "asks"),
    [
        ("devices.nri.io", True),
        ("devices.nri.io/pod", True),
        ("devices.nri.io/container.app", True),
        ("devices.nri.io/app", True),
        ("devices.nri.io/container.other", False),
        ("cpus.bayplan/container.app", True),
        ("cpus.bayplan/container.other", False),
        ("cpsu.bayplan", True),
        ("example.org/cpus.bayplan", False),
    ],
)
def test_a_container_that_asks_for_something_is_refused(answer, key, asks):
    status, body = answer(protocol.CREATE, pod(annotations={key: "x"}), container())
    assert (status == protocol.REFUSED) == asks
    assert (key.encode() in body) == asks


@pytest.mark.parametrize(
    ("match", "expected"),
    [
        ({}, "refused"),
        ({"namespaces": ["sh*"], "labels": {"tier": "fast"}, "handlers": ["kata"]}, "refused"),
        ({"namespaces": ["ran-*"]}, "2-15"),
        ({"labels": {"tier": "fast", "zone": "a"}}, "2-15"),
        ({"handlers": ["runc"]}, "2-15"),
        ({"labels": {"tier": "f*"}, "handlers": ["k*"]}, "refused"),
        ({"namespaces": ["*"], "open_to": ["ran-*"]}, "2-15"),
    ],
)
def test_a_profile_that_applies_unasked_counts_as_asking(answer, match, expected):
    labelled = pod().SerializeToString() + encode([(5, encode([(1, "tier"), (2, "fast")])), (7, "kata")])
    assert outcome(answer(protocol.CREATE, labelled, container(), matches=[match])) == expected


def test_the_nodes_defaults_are_merged_in(answer):
    defaults = nri_pb2.Adjustment(rlimits=[{"type": "RLIMIT_NOFILE", "hard": 9, "soft": 8}])
    _, body = answer(protocol.CREATE, pod(), container(), adjust=defaults.SerializeToString().hex())
    assert nri_pb2.CreateReply.FromString(body).adjust.rlimits == defaults.rlimits
    assert cpus_of(body) == "2-15"


@pytest.mark.parametrize(
    ("now", "wanted", "rules", "status"),
    [
        (2, 1.5, {"pinned": ["id-app"]}, protocol.REFUSED),
        (1.5, 2, {}, protocol.REFUSED),
        (2, 0, {}, protocol.REFUSED),
        (2, 1.5, {}, protocol.OK),
        (1.5, 2, {"pin": "opt-in"}, protocol.OK),
        (1.5, 2, {"pin": "opt-in", "matches": [{}]}, protocol.REFUSED),
        (0.5, 1.5, {"matches": [{}]}, protocol.REFUSED),
        (1.5, 2.5, {"matches": [{}]}, protocol.OK),
        (0.5, 1.5, {}, protocol.OK),
    ],
)
def test_an_update_that_touches_pinning_is_refused(answer, now, wanted, rules, status):
    parts = pod("guaranteed"), container(cpus=now), resources(wanted)
    assert answer(protocol.UPDATE, *parts, **rules)[0] == status


@pytest.mark.parametrize(
    ("key", "status"), [("plus-shared.bayplan", protocol.REFUSED), ("rlimits.bayplan", protocol.OK)]
)
def test_growing_to_a_fraction_is_refused_only_where_that_can_pin(answer, key, status):
    parts = pod("guaranteed", annotations={key: "on"}), container(cpus=0.5), resources(1.5)
    assert answer(protocol.UPDATE, *parts)[0] == status


def test_a_foreign_cpuset_is_overridden(answer):
    assert answer(protocol.UPDATE, pod(), container(), resources(3)) == UNCHANGED
    _, body = answer(protocol.UPDATE, pod(), container(), resources(cpuset="0-63"))
    [update] = nri_pb2.UpdatesReply.FromString(body).updates
    assert (update.container_id, update.linux.resources.cpu.cpus) == ("id-app", "2-15")


def test_only_the_start_of_a_tuned_container_is_refused(answer):
    assert answer(protocol.START, pod(), container(), tuned={"id-app": []})[0] == protocol.REFUSED
    assert answer(protocol.START, pod(), container("other"), tuned={"id-app": []}) == UNCHANGED
    assert answer(protocol.STOP, pod(), container(), tuned={"id-app": []}) == UNCHANGED


def test_an_unreadable_event_is_refused(answer):
    assert answer(protocol.CREATE, b"\xff")[0] == protocol.REFUSED


def test_the_run_directory_comes_before_the_state_directory(tmp_path):
    run, state = directories = tmp_path / "run", tmp_path / "state"
    fallback, request = Fallback(list(map(str, directories)), print), event(pod(), container())
    assert fallback.answer(protocol.CREATE, request) == UNCHANGED
    for directory, shared in ((state, "1"), (run, "2")):
        directory.mkdir()
        write_rules(directory, shared=shared)
        assert outcome(fallback.answer(protocol.CREATE, request)) == shared


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"a',
        b"\xff",
        b"[]",
        b'{"shared": 3}',
        b'{"keys": [1]}',
        b'{"adjust": "z"}',
        b'{"matches": [1]}',
    ],
)
def test_a_damaged_file_changes_nothing_and_is_reported(tmp_path, content):
    (tmp_path / "fallback.json").write_bytes(content)
    lines = []
    fallback = Fallback([str(tmp_path)], lines.append)
    assert fallback.answer(protocol.CREATE, event(pod("guaranteed"), container())) == UNCHANGED
    assert "fallback.json" in lines[0]


@settings(deadline=None, derandomize=True, database=None, max_examples=1000)
@given(
    st.text("abc-[", max_size=3),
    st.lists(st.sampled_from(["a", "b", "-", "*", "?", "[a-b]", "[!a]", "[]c]", "[c-]", "["]), max_size=3),
)
def test_patterns_mean_what_they_mean_to_the_agent(name, tokens):
    assert globs.matches(name, ["".join(tokens)]) == fnmatchcase(name, "".join(tokens))
