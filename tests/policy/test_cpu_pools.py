"""Named pools and locality in the configuration, and in a pod's annotations."""

import pytest

from agent.errors import NotPermitted, Refusal, SetupError
from agent.policy import config
from agent.topology import cpulist
from tests.fakes.pure_node import PureNode, asking
from tests.policy.test_peers import falls_back

POOLS = """
[cpu]
allow = ["reserved"]
[tuning]
allow = ["governor", "load-balancing"]
[cpu_pools.Batch]
max = 4
[cpu_pools.closed]
namespaces = ["ran-*"]
"""
FENCE = POOLS + '[profiles.fence]\nmatch = {}\ncpu_pool = "CLOSED"\n'
DEFAULT = POOLS + '[profiles.default]\nmatch = {}\nlocality = "socket"\n'
MANAGEMENT = POOLS + '[profiles.management]\nmatch = {}\ncpus = "reserved"\n'
BALLOON, BURSTABLE = (f"{key}.resource-policy.nri.io" for key in ("balloon.balloons", "unlimited-burstable"))
PROFILE = "[cpu_pools.a]\n[profiles.p]\ncpu_pool = 'a'\n"


def request(given, toml=POOLS, **about):
    return PureNode(toml=toml).request(given, **about)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (
            "[cpu_pools.a]\ncpus = '2-4'\n[cpu_pools.b]\ncpus = '4-5'",
            r"cpu_pools.b.cpus: cpu_pools.a.cpus has CPU 4",
        ),
        ("[cpu_pools.a]\ncpus = '6-9'", r"cpu_pools.a.cpus: there is no CPU 8-9"),
        ("[cpu_pools.a]\ncpus = '1-2'", r"cpu_pools.a.cpus: the kubelet's reservedSystemCPUs has CPU 1"),
        ("[cpu]\nreserved = '3'\n[cpu_pools.a]\ncpus = '1-3'", r"cpu_pools.a.cpus: cpu.reserved has CPU 3"),
        ("[cpu_pools.a]\ncpus = '7'", r"cpu_pools.a.cpus: isolcpus= has CPU 7"),
        ("[cpu_pools.a]\ncpus = '2-6'", r"cpu_pools.a.cpus: it needs 5 CPUs, .* leave 4"),
        ("[cpu_pools.a]\nmin = 2\n[cpu_pools.b]\nmin = 3", r"cpu_pools.b.min: it needs 3 CPUs, .* leave 2"),
        ("[cpu]\nmin_shared = 4\n[cpu_pools.a]\nmin = 2", r"cpu_pools.a.min: .*cpu.min_shared = 4"),
        ("[cpu_pools.a]\nmax = 9", r"cpu_pools.a.max: this machine has 8 CPUs"),
        ("[cpu_pools.a]\nmin = 3\nmax = 2", r"cpu_pools.a.min: it is above max"),
        ("[cpu_pools.a]\nmax = 0", r"cpu_pools.a.max cannot be"),
        ("[cpu_pools.a]\ncpus = '2'\nmax = 2", r"cpu_pools.a.max: the pool has fixed CPUs"),
        ("[cpu_pools.a]\ncpus = ''", r"cpu_pools.a.cpus: it is empty"),
        ("[cpu_pools.'../a']", r"cpu_pools.../a: name it with"),
        ("[profiles.p]\ncpu_pool = 'a'", r"profiles.p.cpu_pool: there is no pool 'a'; add it"),
        (
            "[cpu_pools.a]\n[profiles.p]\ncpu_pool = 'a.'",
            r"profiles.p.cpu_pool: there is no pool 'a\.'; use a$",
        ),
        (PROFILE + "locality = 'cache'", r"profiles.p: cpu_pool and locality cannot be combined"),
        (PROFILE + "cpus = 'reserved'", r"profiles.p: cpu_pool and cpus cannot be combined"),
        (PROFILE + "load_balancing = false", r"profiles.p.load_balancing: pool a cannot have that"),
        (PROFILE + "host_processes = false", r"profiles.p.host_processes: pool a cannot have that"),
        (PROFILE + "realtime = 'fifo:1'", r"profiles.p.realtime: pool a cannot have that"),
        (PROFILE + "realtime_budget = '9%'", r"profiles.p.realtime_budget: pool a cannot have that"),
        (PROFILE + "interrupts = 'housekeeping'", r"profiles.p.interrupts: pool a cannot have that"),
        (PROFILE + "exec_cpus = 'housekeeping'", r"profiles.p.exec_cpus: pool a cannot have that"),
        (
            PROFILE + "governor = 'x'\n[profiles.q]\ncpu_pool = 'a'\ngovernor = 'y'",
            r"profiles.q.governor: profiles.p.governor gives pool a another value",
        ),
    ],
)
def test_a_wrong_pool_is_refused_by_its_key(text, error):
    limits = config.Limits(cpulist.parse("0-7"), 1024, isolated=1 << 7, reserved=0b11)
    with pytest.raises(SetupError, match=f"c.toml: {error}"):
        config.parse({"c.toml": text}, limits)


def test_the_settings_of_a_profile_that_pins_are_not_its_pools():
    text = PROFILE + "cpus = 'exclusive'\nload_balancing = false\ngovernor = 'x'"
    read = config.parse({"c.toml": text}, config.Limits(0xFF, 1024))
    assert read.cpu_pools["a"].tuning.governor == ""


@pytest.mark.parametrize(
    ("toml", "given", "expected"),
    [
        (POOLS, asking(cpu_pool=" batch "), ("shared", "Batch", False)),
        (POOLS, asking(cpu_pool="batch", cpus="exclusive"), ("exclusive", "", False)),
        (
            POOLS,
            asking(cpu_pool="batch") | {"cpus.bayplan/container.app": "reserved"},
            ("reserved", "", False),
        ),
        (POOLS, asking(locality="cache"), ("exclusive", "", False)),
        (POOLS, asking(locality="cache", cpus="shared"), ("shared", "", True)),
        (POOLS, asking(locality="cache", cpus="shared", numa_scope="pod"), ("shared", "", False)),
        (FENCE, {}, ("shared", "closed", False)),
        (FENCE, asking(cpus="reserved"), ("reserved", "", False)),
        (FENCE, {BURSTABLE: "numa"}, ("shared", "closed", False)),
        (DEFAULT, asking(cpu_pool="batch"), ("shared", "Batch", False)),
        (DEFAULT, asking(cpus="shared", locality="machine"), ("shared", "", False)),
        (MANAGEMENT, {BALLOON: "batch"}, ("shared", "Batch", False)),
        (POOLS, {BALLOON: "closed", f"{BALLOON}/container.app": "batch"}, ("shared", "Batch", False)),
        (POOLS, {BALLOON: "closed"} | asking(cpu_pool="batch"), ("shared", "Batch", False)),
        (POOLS, {f"{BALLOON}/pod": "default"}, ("shared", "", False)),
        (POOLS, {BALLOON: "reserved"}, ("reserved", "", False)),
        (POOLS + "[cpu_pools.default]", {BALLOON: "default"}, ("shared", "default", False)),
    ],
)
def test_who_is_a_member_and_who_is_local(toml, given, expected):
    got = request(given, toml)
    assert (got.pool, got.named_pool, got.is_local) == expected and not got.unmet


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (asking(cpu_pool="other"), "names pool 'other', which this node lacks; use Batch or closed"),
        ({BALLOON: "other"}, "names pool 'other'"),
        (asking(cpu_pool="batch", locality="cache"), "cpu_pool .* and locality .* cannot be combined"),
        (asking(cpu_pool="batch", cpus="reserved"), "cpu_pool .* and cpus .* cannot be combined"),
        (asking(cpu_pool="batch", governor="powersave"), "governor .* would change the CPUs of all members"),
        (asking(cpu_pool="batch", load_balancing="off"), "load-balancing .* needs a partition"),
    ],
)
def test_what_a_member_cannot_have_is_refused_by_name(given, error):
    with pytest.raises(Refusal, match=error):
        request(given)


@pytest.mark.parametrize("key", ["cpu-pool.bayplan", BALLOON])
def test_a_pool_is_open_only_to_its_namespaces(key):
    with pytest.raises(NotPermitted, match=r"add it to cpu_pools\.closed\.namespaces"):
        request({key: "closed"})
    assert request({key: "closed"}, namespace="ran-1").named_pool == "closed"


def test_a_locality_that_a_pool_replaces_is_unmet():
    (unmet,) = request(asking(locality="cache"), FENCE).unmet
    assert unmet.message.startswith("annotation locality.bayplan was skipped, since profile fence")


@pytest.mark.parametrize(
    ("level", "locality", "warns"),
    [
        ("system", "machine", False),
        ("package", "socket", False),
        ("NUMA", "numa-node", False),
        ("l3cache", "cache", False),
        ("die", "socket", True),
        ("core", "cache", True),
        ("rack", "machine", True),
    ],
)
def test_unlimited_burstable_acts_as_locality(level, locality, warns):
    got = request({BURSTABLE: level}, guaranteed=False)
    assert (got.locality, bool(got.notes), got.unmet) == (locality, warns, ())


def test_without_the_agent_a_local_container_starts_and_a_member_waits():
    named = (
        POOLS + '[profiles.near]\nlocality = "cache"\n[profiles.more]\nlocality = "cache"\ncores = "whole"'
    )
    assert falls_back(asking(locality="cache")) and falls_back({}, DEFAULT)
    assert falls_back(asking(profile="near"), named) and not falls_back(asking(profile="more"), named)
    assert not falls_back({"locality.bayplan/app": "cache"}), "the agent would refuse that scope"
    assert not (falls_back(asking(cpu_pool="batch"), POOLS) or falls_back({BALLOON: "batch"}, POOLS))
    assert not falls_back({}, FENCE)
