"""Other projects' keys are honoured or warned of, and the relay's fallback agrees with the agent."""

import json
from fnmatch import fnmatchcase

import pytest

from agent.doors import fallback_file
from agent.errors import Refusal
from agent.hooks import protocol
from agent.hooks.fallback_rule import Facts, PodFacts, Rules, decide
from agent.install.containerd_text import GLOBS
from agent.policy import annotations, config, peer_warnings
from agent.policy.tuning import Realtime
from agent.workload import Runtime
from tests.engine.conftest import (
    agent,  # noqa: F401
    cluster,  # noqa: F401
    host,  # noqa: F401
)
from tests.fakes.pure_node import PureNode

OPEN = """
    cpu.allow = ["isolated", "reserved", "untouched", "plus-shared"]
    tuning = { allow = ["load-balancing", "realtime"], cgroup_keys = ["memory.*"] }
"""
CONTAINERD, CRIO = Runtime("containerd", "2.3.0"), Runtime("cri-o", "1.37.0")
NRI, QOS, KOORD = ".resource-policy.nri.io", ".memory-qos.nri.io", "scheduling.koordinator.sh"
POLICY, CLASS = "policy.memory-policy.nri.io", "class.memory-policy.nri.io"
BIND = "mode: MPOL_BIND\nnodes: cpu-nodes"
MANAGEMENT = "target.workload.openshift.io/management"
WORKLOAD = f'cpu.reserved = "0"\n[profiles.infra]\ncpus = "reserved"\nmatch.annotations."{MANAGEMENT}" = "*"'


def request(given, toml=OPEN, runtime=CONTAINERD, **more):
    return PureNode(toml=toml, runtime=runtime).request(given, **more)


def falls_back(given, toml=""):
    """Whether the relay would start it without the agent."""
    rules = Rules(json.loads(json.dumps(fallback_file._rules(config.parse({"a": toml})))))
    pod = PodFacts(namespace="shop", cgroup="", annotations=given, labels={}, runtime_handler="")
    return not decide(rules, Facts(protocol.CREATE, pod, container_id="", name="app", shares=0)).refusal


@pytest.mark.parametrize(
    ("key", "text", "field", "value"),
    [
        ("memory-policy.noderesource.dev/pod", BIND, "memory_policy", "bind"),
        ("memory-policy.nri.io", '{"mode":\t"MPOL_LOCAL"}', "memory_policy", "default"),
        (
            f"{POLICY}/container.app",
            "  mode: mpol_interleave\r\n  nodes: allowed-mems\r\n",
            "memory_policy",
            "interleave",
        ),
        (f"memory.high{QOS}/app", "1000", "cgroup_keys", {"memory.high": "1000"}),
        (f"memory.swap.max{QOS}", "max", "cgroup_keys", {"memory.swap.max": "max"}),
        (f"topologyhints{NRI}", "false", "numa", "none"),
        (f"strict.topologyhints{NRI}/pod", "true", "numa", "restricted"),
        (f"pick-resources-by-hints{NRI}", "true", "prefer", "devices"),
        (f"{KOORD}/resource-spec", '{"requiredCPUBindPolicy": "FullPCPUs"}', "cores", "whole"),
        (f"{KOORD}/resource-spec", '{"preferredCPUBindPolicy": "SpreadByPCPUs"}', "cores", "spread"),
        (
            f"{KOORD}/numa-topology-spec",
            '{"numaTopologyPolicy": "SingleNUMANode"}',
            "numa",
            "single-numa-node",
        ),
    ],
)
@pytest.mark.parametrize("typed", [str, str.upper])
def test_a_key_acts_as_its_setting(key, text, field, value, typed):
    got = request({typed(key): text})
    assert (getattr(got, field), got.notes, field.removesuffix("_keys") in got.origins) == (value, (), True)
    assert not falls_back({typed(key): text})


def test_a_scheduling_policy_is_real_time_under_the_same_permission():
    given = {"scheduling-policy.noderesource.dev/container.app": "policy: SCHED_RR\npriority: 7\nflags: []"}
    assert (request(given).tuned.realtime, request(given).notes) == (Realtime("rr", 7), ())
    for refused in given, {f"memory.high{QOS}": "1"}:
        with pytest.raises(Refusal, match="not allowed on this node"):
            request(refused, toml="")


def test_memory_qos_scopes_each_file_by_itself():
    given = {f"memory.high{QOS}": "1", f"memory.high{QOS}/app": "2", f"memory.low{QOS}": "3"}
    assert request(given).cgroup_keys == {"memory.high": "2", "memory.low": "3"}
    assert request(given, name="side").cgroup_keys == {"memory.high": "1", "memory.low": "3"}
    given["cgroup.bayplan"] = "memory.high=4;memory.low=5;memory.min=6"
    assert request(given).cgroup_keys == {"memory.high": "2", "memory.low": "5", "memory.min": "6"}
    with pytest.raises(Refusal, match="for bayplan and the runtime"):
        request({f"cpuset.cpus{QOS}": "0"}, 'tuning.cgroup_keys = ["*"]')


def test_a_containers_memory_class_hides_the_pods_policy():
    given = {POLICY: BIND, f"{CLASS}/container.app": "fast"}
    assert (request(given).memory_policy, request(given, name="side").memory_policy) == ("default", "bind")


def test_topology_aware_decides_in_its_own_order_whatever_the_scope():
    given = {f"prefer-shared-cpus{NRI}": "true", f"require-isolated-cpus{NRI}/container.app": "true"}
    assert request(given).pool == "shared"


def test_an_explicit_false_leaves_the_reserved_or_the_shared_pool():
    infra = 'cpu.reserved = "0"\nprofiles.infra = { cpus = "reserved", match.namespaces = ["*"] }'
    assert request({}, infra).pool == "reserved"
    assert request({f"prefer-reserved-cpus{NRI}": "false"}, infra).pinned
    unshared = {f"prefer-shared-cpus{NRI}/container.app": "false"}
    assert request(unshared, cpus=2.5).whole_cpus == 2
    assert not request(unshared, cpus=0.5).pinned
    assert request(unshared, 'cpu.pin = "opt-in"').pinned
    with pytest.raises(Refusal, match="plus-shared"):
        request(unshared, "", cpus=2.5)


def test_a_workload_of_crios_is_a_profile_that_matches_its_annotation():
    got = request({MANAGEMENT: "{}"}, WORKLOAD)
    assert (got.pool, got.notes, request({}, WORKLOAD).pool) == ("reserved", (), "exclusive")
    assert (falls_back({MANAGEMENT: "{}"}, WORKLOAD), falls_back({}, WORKLOAD)) == (False, True)


UNKNOWN = [
    *(f"{name}.noderesource.dev" for name in ("cdi-devices", "mounts", "io-priority", "network-devices")),
    *(f"{name}{NRI}/pod" for name in ("cold-start", "irq-affinity", "cpu-class")),
    *(f"{name}{NRI}" for name in ("scheduling-class", "rdtclass", "blockioclass", "balloon.balloons")),
    f"deny.topologyhints{NRI}/container.app",
    "resource-policy.nri.io/anti-affinity",
    "noderesource.dev/resources",
    "required-plugins.noderesource.dev",
    f"class{QOS}/app",
    CLASS,
    f"{KOORD}/resource-status",
    MANAGEMENT,
    "resources.workload.openshift.io/app",
    "umask.crio.io",
]
MISSCOPED = [
    "ulimits.noderesource.dev",
    "ulimits.nri.containerd.io/pod",
    "devices.nri.io/app",
    f"{POLICY}/pod",
    f"memory.high{QOS}/container.app",
    f"memory.high{QOS}/pod",
    "cpu-load-balancing.crio.io/container.app",
    "cpu-c-states.crio.io/app",
    "cpu-shared.crio.io",
    "devices.crio.io/app",
    "io.kubernetes.cri-o.UnifiedCgroup.app",
]


@pytest.mark.parametrize("key", UNKNOWN + MISSCOPED)
def test_a_key_that_does_nothing_says_so(key):
    got = request({key: "x"})
    assert got._replace(notes=()) == request({})
    assert [note.partition(": ")[0] for note in got.notes] == [f"bayplan ignores annotation {key}"]
    assert key in MISSCOPED or falls_back({key: "x"})


@pytest.mark.parametrize("key", [*UNKNOWN, f"memory.high{QOS}/app", "CPUS.BAYPLAN", "cpus.Bayplan/pod"])
def test_containerd_hands_the_key_to_the_oci_door(key):
    assert any(fnmatchcase(key, glob) and glob.count("/") == key.count("/") for glob in GLOBS)


@pytest.mark.parametrize(
    ("key", "text", "words"),
    [
        (POLICY, "{mode: MPOL_BIND, nodes: all}", "part of"),
        (POLICY, "{mode: MPOL_BIND, nodes: cpu-nodes, flags: [MPOL_F_STATIC_NODES]}", "no flags"),
        ("scheduling-policy.nri.io", "policy: SCHED_DEADLINE", "the only policies"),
        ("scheduling-policy.nri.io", "{policy: SCHED_OTHER, nice: 5}", "does not set nice"),
        (f"topologyhints{NRI}", "mounts", "only devices"),
        (f"prefer-shared-cpus{NRI}", "yes", "use true or false"),
        ("cpu-load-balancing.crio.io", "disabled", "counts as enable"),
    ],
)
def test_a_value_that_is_not_honoured_in_full_says_so(key, text, words):
    got = request({key: text})
    (note,) = *got.notes, *(each.message for each in got.unmet)
    assert words in note


def test_a_neighbours_key_and_a_strangers_give_no_warning():
    keys = f"cold-start{NRI}/container.side", "cpu-quota.crio.io/side", f"class{QOS}/side", "a.org/x.nri.io"
    assert not request(dict.fromkeys(keys, "x")).notes
    assert not request({"umask.crio.io": "1", "io.kubernetes.cri-o.Name": "x"}, runtime=CRIO).notes


def test_warnings_are_bounded_and_printable():
    notes = request({f"{number}\x1b[2J\n{'x' * 900}.nri.io": "" for number in range(50)}).notes
    assert (len(notes), "46 more annotations" in notes[-1]) == (peer_warnings.MOST, True)
    assert all(note.isprintable() and len(note) < 250 for note in notes)


def test_a_warning_reaches_the_log_and_the_grant(agent, cluster, caplog):  # noqa: F811
    container = cluster.run("web", 0.5, "burstable", {f"rdtclass{NRI}": "gold"})
    (note,) = agent.engine.view.ledger.grants.rows[container.id].notes
    assert caplog.messages == [f"default/web/main: {note}"]


def test_a_plain_pods_keys_are_never_looked_up(monkeypatch):
    monkeypatch.setattr(annotations, "spelling_of", None)
    monkeypatch.setattr(annotations, "_lookup", None)
    plain = {"kubernetes.io/config.source": "api", "io.kubernetes.cri-o.Name": "x"}
    assert request(plain, runtime=CRIO) == request({}, runtime=CRIO)
