"""What one pod brings costs a bounded amount of work, and affects no other pod."""

import tempfile

import pytest
import yaml

from agent import cri
from agent.gen import nri_pb2 as nri
from agent.gen.rpc.runtime import v1
from agent.hooks import protocol
from agent.hooks.relay import trimming
from agent.hooks.relay.fallback_reply import Fallback
from agent.hooks.relay.session import Session
from agent.policy import annotations, bounded_yaml, peer_keys, resolve, settings
from agent.workload import Pod
from tests.engine.conftest import agent, cluster, tunable  # noqa: F401
from tests.fakes.cluster import Cluster, cpus
from tests.fakes.host import Host
from tests.fakes.runtime import PLUGIN_SERVICE, encode, frames
from tests.fakes.work import work_done
from tests.relay import helpers

YAML_KEYS = [
    f"{name}.{domain}{scope}"
    for name in ("devices", "scheduling-policy", "memory-policy")
    for domain in ("nri.io", "noderesource.dev")
    for scope in ("/container.main", "/pod", "")
]
SHORT_KEYS = {f"k{number}": "" for number in range(46_000)}


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory() as folder:
        yield Host(folder)


@pytest.fixture
def tokens(monkeypatch):
    """Has an entry for each token that YAML's scanner reads."""
    read, fetch = [], yaml.scanner.Scanner.fetch_more_tokens
    monkeypatch.setattr(yaml.scanner.Scanner, "fetch_more_tokens", lambda self: read.append(fetch(self)))
    return read


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (dict.fromkeys(YAML_KEYS, "{" * 1100), "19800 line breaks and separators"),
        (dict.fromkeys(YAML_KEYS, "a" * 4000), "shorten them to 65536"),
        ({f"k{number}.nri.io": "" for number in range(600)}, "600 annotations"),
        ({f"plugins.bayplan/container.c{number}": "a," * 100 for number in range(50)}, "5000 line breaks"),
    ],
)
def test_a_pod_past_the_budget_is_refused_before_a_value_is_read(cluster, agent, tokens, given, reason):  # noqa: F811
    assert reason in cluster.refusal("heavy", 2, annotations=given)
    assert resolve.possible_plugins(Pod("", "", "", "", given), agent.engine.view.config) == set()
    cluster.plant("running", 1, "burstable", annotations=given)
    cluster.synchronize()
    assert (tokens, len(cpus(cluster.run("next", 2)))) == ([], 2)


def test_open_brackets_are_not_read_to_their_end(tokens):
    with pytest.raises(ValueError, match="flatter"):
        bounded_yaml.documents("{" * 1100, bounded_yaml.Shape(2, "flatter"))
    assert len(tokens) < 20


def test_synchronize_reads_a_value_once_for_all_of_a_pods_containers(cluster, tokens):  # noqa: F811
    def policy(number):
        return {"scheduling-policy.nri.io": f"{{policy: SCHED_OTHER, nice: 1{number}}}"}

    pods = [cluster.run_pod(f"p{number}", "burstable", policy(number), quietly=True) for number in range(70)]
    for name in "abc":
        for container in (cluster.describe(pod, name) for pod in pods):
            cluster.containers[container.id] = container
    cluster.synchronize()
    assert 0 < len(tokens) <= 70 * 10


@pytest.mark.parametrize(
    ("given", "status"),
    [
        (SHORT_KEYS, protocol.OK),
        (SHORT_KEYS | {"CPUs.bayplan": "exclusive"}, protocol.REFUSED),
        (SHORT_KEYS | {"team9": "a-db"}, protocol.REFUSED),
        ({f"team{number}": "x" * 25_000 for number in range(10)}, protocol.REFUSED),
    ],
    ids=["plain", "setting", "profile", "long values"],
)
def test_the_fallback_decodes_only_the_annotations_that_it_needs(tmp_path, given, status):
    helpers.write_rules(tmp_path, matches=[{"annotations": {f"team{n}": "*-db"}} for n in range(10)])
    event = helpers.event(helpers.pod(annotations=given), helpers.container())
    with work_done() as calls:
        assert Fallback([str(tmp_path)], print).answer(protocol.CREATE, event)[0] == status
    assert calls.count < 5000


def test_the_relay_keeps_every_key_that_the_agent_reads():
    for marker in (settings.SUFFIX, *peer_keys.ENDINGS, *peer_keys.BEGINNINGS):
        assert any(word in marker for word in trimming.WORDS), marker


def snapshot_of(pods):
    """As the relay passes it on."""
    session = Session(lambda: ["Team"])
    for payload in (*(encode([(1, pod), (3, 1)]) for pod in pods), b""):
        calls = session.feed(frames(1, 1, 1, encode([(1, PLUGIN_SERVICE), (2, "Synchronize"), (3, payload)])))
    return bytes(calls[0].body)


def test_large_annotations_that_nothing_reads_are_not_held():
    needed = {"Cpus.Bayplan": "exclusive", "devices.nri.io/pod": "x" * 1000, "Team": "y" * 1000, "short": "1"}
    pod = helpers.pod(annotations=needed | {"last-applied": "cpus.bayplan" + "z" * (254 << 10)})
    body = snapshot_of([pod.SerializeToString()] * 520)
    assert len(body) < 520 * 3000
    assert list(nri.Snapshot.FromString(body).pods) == [helpers.pod(annotations=needed)] * 520


@pytest.mark.parametrize(
    "given", [{"rlimits.bayplan": "a" * 250_000}, dict.fromkeys(YAML_KEYS, "a" * 14_000)]
)
def test_a_pod_that_is_trimmed_is_still_refused(given):
    (pod,) = nri.Snapshot.FromString(snapshot_of([helpers.pod(annotations=given)])).pods
    assert pod.ByteSize() < 100 << 10
    assert annotations.beyond_budget(pod.annotations, annotations.relevant(pod.annotations))


def test_pods_with_too_many_keys_to_trim_leave_room_for_the_others(monkeypatch):
    monkeypatch.setattr(protocol, "LARGEST", 4 << 20)
    heavy, plain = (
        helpers.pod(annotations=SHORT_KEYS).SerializeToString(),
        helpers.pod(annotations={"a": "b"}),
    )
    pods = nri.Snapshot.FromString(snapshot_of([heavy] * 12 + [plain])).pods
    assert (len(pods), pods[-1]) == (13, plain)
    assert pods[-2] == nri.Pod(id="p1", name="web", namespace="shop")


@pytest.fixture
def garbled(agent, monkeypatch):  # noqa: F811
    """Each "@@" reaches the agent as two bytes that are not UTF-8."""
    handle = agent.handlers.handle
    monkeypatch.setattr(
        agent.handlers, "handle", lambda kind, body, _: handle(kind, body.replace(b"@@", b"\xff\xc3"))
    )


def test_a_text_that_is_not_utf8_matters_only_if_it_is_read(cluster, garbled):  # noqa: F811
    pod = cluster.run_pod("odd", annotations={"note": "é@@", "@@": "", "smt.bayplan": "on"})
    pod.labels["@@"], pod.name = "@@", "odd@@"
    container = cluster.describe(pod, "main@@", cpu=2)
    container.variables.append(b"BAYPLAN_PLUGINS=@@")
    assert len(cpus(cluster.start(cluster.create(container)))) == 2
    assert "cpus.bayplan cannot be" in cluster.refusal("read", 2, annotations={"cpus.bayplan": "shared@@"})
    unknown = cluster.plant("unknown", 1, "burstable", annotations={"cpus.bayplan": "@@"})
    cluster.synchronize()
    assert cpus(unknown) == set(range(2, 16)) - cpus(container)


def test_one_such_text_does_not_fail_the_runtimes_list_of_pods():
    odd = v1.ListedSandbox("a", v1.PodName("é@@"), annotations={"@@": "@@", "cpus.bayplan": "shared"})
    reply = v1.ListedSandboxes([odd, v1.ListedSandbox("b")])
    first, second = cri._Codec().decode(bytes(reply).replace(b"@@", b"\xff\xc3"), type(reply)).sandboxes
    assert (first.metadata.name, first.annotations["cpus.bayplan"], second.id) == ("é\x1a\x1a", "shared", "b")


def _with(message, path, value):
    *parents, last = path.split(".")
    for name in parents:
        message = getattr(message, name)
    setattr(message, last, value)


@pytest.mark.parametrize("cpu", [2, 0.5])
@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("id", ""),
        ("id", "../\0"),
        ("name", "a/b\0"),
        ("pod_id", "unlisted"),
        ("state", 77),
        ("linux.cgroups_path", ""),
        ("linux.cgroups_path", "/a\0b"),
        ("linux.cgroups_path", "/" + "x" * 5000),
        ("linux.resources.cpu.cpus", "9-1"),
        ("linux.resources.cpu.cpus", "900-901"),
        ("linux.resources.cpu.mems", "77"),
        ("linux.resources.cpu.shares.value", 2**64 - 1),
        ("linux.resources.cpu.quota.value", 2**63 - 1),
        ("linux.resources.cpu.period.value", 0),
        ("linux.resources.memory.limit.value", 2**63 - 1),
        ("pod.uid", ""),
        ("pod.namespace", "_host"),
        ("pod.linux.cgroup_parent", ""),
        ("pod.linux.cgroup_parent", "/kubepods/pod\0"),
    ],
)
def test_one_odd_container_does_not_fail_synchronize(tunable, path, value, cpu):  # noqa: F811
    node = Cluster(tunable('[cpu]\nshared_by = "updates"').runtime)
    db, web = node.run("db", 2), node.plant("web", 0.5, "burstable")
    odd = node.plant("odd", cpu, annotations={"numa-scope.bayplan": "pod"}, cpus="8-9", mems="1")
    odd.linux.resources.huge_pages.add(page_size="nonsense", limit=1)
    _with(node.pods[odd.pod_id] if path.startswith("pod.") else odd, path.removeprefix("pod."), value)
    for _ in range(2):
        node.synchronize()
    assert cpus(web) and not cpus(web) & cpus(db)


def test_a_bug_in_one_containers_request_does_not_fail_synchronize(cluster, agent, monkeypatch):  # noqa: F811
    db, odd = cluster.run("db", 2), cluster.plant("odd", 0.5, "burstable", {"smt.bayplan": "on"})
    monkeypatch.setattr(annotations, "_read", lambda *_: 1 / 0)
    cluster.synchronize()
    assert cpus(odd) == set(range(2, 16)) - cpus(db)
    assert any("default/odd/main" in sentence for sentence in agent.problems())
