"""The options that shape a container's CPUs. Their optimality is the brute-force test's business."""

import pytest

from agent.errors import Refusal, SetupError
from agent.policy import config
from agent.topology import cpulist
from tests.fakes.pure_node import PureNode, altered, asking, cpus, mems, pod, shaped


def by_node(pure_node, grant):
    return [(node.cpus & grant.cpus).bit_count() for node in pure_node.machine.nodes.values()]


def test_whole_cores_are_not_made_up_of_halves():
    pure_node = PureNode(shaped(1, 4))
    pure_node.occupy("0,2,4")
    with pytest.raises(Refusal, match=r"4 exclusive CPUs in whole cores, but .* 2 CPUs.*relax cores=whole"):
        pure_node.ask(4, cores="whole")
    assert cpus(pure_node.ask(2, cores="whole")) == "6-7"


def test_whole_cores_skip_an_odd_container_unless_the_setting_is_container_scoped():
    assert "request a multiple of 2" in PureNode().ask(3, cores="whole").notes[0]
    with pytest.raises(Refusal, match="a core has 2 threads; request a multiple of 2"):
        PureNode().create(3, pod("a", {"cores.bayplan/container.app": "whole"}))


def test_a_restart_does_not_return_to_half_a_core():
    pure_node, of = PureNode(), pod("a", asking(cores="whole"))
    pure_node.stop(pure_node.create(4, of))
    pure_node.occupy("1")
    assert cpus(pure_node.create(4, of)) == "2-5"


def test_without_smt_the_siblings_are_held_but_idle():
    pure_node = PureNode()
    grant = pure_node.ask(4, smt="off")
    assert (pure_node.cpuset(grant), pure_node.shared) == ("0,2", "4-15")
    assert pure_node.cpuset(pure_node.resize(grant, 6)) == "0,2,4"
    assert pure_node.cpuset(pure_node.ask(1, smt="off")) == "6"


def test_spreading_takes_idle_cores_first_and_stays_on_its_node():
    pure_node = PureNode()
    pure_node.occupy("0,8-15")
    assert cpus(pure_node.ask(3, cores="spread")) == "2,4,6"
    pure_node = PureNode()
    assert cpus(pure_node.ask(6, cores="spread")) == "0-4,6"


def test_spreading_prefers_performance_cores():
    assert cpus(PureNode(shaped(1, 2, efficient=4)).ask(2, cores="spread")) == "0,2"


@pytest.mark.parametrize(
    ("count", "spread", "expected"),
    [
        (6, "even", [6, 0, 0, 0]),
        (12, "even", [6, 6, 0, 0]),
        (8, "all", [2, 2, 2, 2]),
        (3, "all", [1, 1, 1, 0]),
    ],
)
def test_spreading_over_nodes(count, spread, expected):
    pure_node = PureNode(shaped(2, 8, nodes=2))
    assert by_node(pure_node, pure_node.ask(count, numa_spread=spread)) == expected


def test_an_even_spread_finds_close_nodes_that_allow_it():
    pure_node = PureNode(shaped(2, 8, nodes=2))
    pure_node.occupy("0-3")
    grant = pure_node.ask(12, numa_spread="even")
    assert (by_node(pure_node, grant), mems(grant)) == ([0, 0, 6, 6], "2-3")


def test_a_spread_stays_even_through_resizes():
    pure_node = PureNode()
    grant = pure_node.ask(8, numa_spread="all")
    assert [by_node(pure_node, pure_node.resize(grant, count)) for count in (4, 12)] == [[2, 2], [6, 6]]


def test_alignment_refuses_what_the_default_would_scatter():
    pure_node = PureNode(shaped(1, 8, caches=2))
    pure_node.occupy("0-4,8-12")
    with pytest.raises(Refusal, match=r"within 1 L3 cache, but at most 3 .*relax align=cache"):
        pure_node.ask(4, align="cache")
    assert cpus(pure_node.ask(4, align="socket")) == "6-7,14-15"


@pytest.mark.parametrize(("align", "count", "groups"), [("cache", 32, 2), ("socket", 128, 1)])
def test_alignment_on_a_large_machine_outranks_fewest_nodes(align, count, groups):
    pure_node = PureNode(shaped(2, 128, nodes=4, caches=16))
    # One cache in each node stays empty, or one node in each socket. The rest is half full.
    period, empty = (64, 16) if align == "cache" else (256, 64)
    pure_node.occupy(",".join(str(cpu) for cpu in range(0, 512, 2) if cpu % period >= empty))
    grant = pure_node.ask(count, align=align)
    parts = pure_node.machine.caches if align == "cache" else pure_node.machine.sockets
    assert sum(bool(part & grant.cpus) for part in parts) == groups


def test_core_types():
    pure_node = PureNode(shaped(1, 2, efficient=4))
    assert cpus(pure_node.ask(2, core_type="efficiency")) == "4-5"
    assert cpus(pure_node.ask(3, core_type="performance")) == "0-2"
    with pytest.raises(Refusal, match=r"of performance cores, but only 1 .*relax core-type"):
        pure_node.ask(2, core_type="performance")
    grant = pure_node.ask(2, core_type="prefer-performance")
    assert (cpus(grant), "prefers" in grant.notes[0]) == ("6-7", True)


def test_a_machine_with_one_type_of_core():
    assert PureNode().ask(2, core_type="performance").cpus
    assert not PureNode().ask(2, core_type="prefer-efficiency").notes
    with pytest.raises(Refusal, match="has none to pin; use core-type=prefer-efficiency"):
        PureNode().ask(2, core_type="efficiency")


def test_a_preference_is_no_reason_to_take_cpus_that_are_claimed_for_another_pod():
    pure_node = PureNode(shaped(1, 2, efficient=4))
    pure_node.stop(pure_node.create(4))
    assert cpus(pure_node.ask(2, core_type="prefer-performance")) == "4-5"


def test_exclusive_plus_shared_cpus():
    with pytest.raises(Refusal, match=r'add "plus-shared" to cpu\.allow'):
        PureNode().ask(2, plus_shared="on")
    pure_node = PureNode(toml='cpu.allow = ["plus-shared"]')
    grant = pure_node.ask(2.5, plus_shared="on")
    pure_node.occupy("4-7")
    assert (cpus(grant), pure_node.cpuset(grant), pure_node.shared) == ("0-1", "0-3,8-15", "2-3,8-15")


def test_cpusets_that_differ_from_the_cpus_held_are_adopted():
    pure_node = PureNode(toml='cpu.allow = ["plus-shared"]')
    found = [
        pure_node.container(2, pod(name, asking(**settings)), throttled=False)._replace(
            cpus=cpulist.parse(on)
        )
        for name, settings, on in (("a", {"smt": "off"}, "0"), ("b", {"plus_shared": "on"}, "2-15"))
    ]
    quiet, mixed = pure_node.adopt(*found, sharing=["4-15"])
    assert (cpus(quiet), pure_node.cpuset(quiet), cpus(mixed), pure_node.cpuset(mixed)) == (
        "0-1",
        "0",
        "2-3",
        "2-15",
    )


def test_isolated_cpus_obey_the_same_options():
    pure_node = PureNode(altered(shaped(), isolated="4-7,12-15"), 'cpu.allow = ["isolated"]')
    assert cpus(pure_node.ask(4, cpus="isolated", numa_spread="all")) == "4-5,12-13"


def test_settings_that_clash_are_named_with_their_origins():
    with pytest.raises(Refusal, match=r"smt \(profile p\) and cores \(annotation cores.bayplan\) cannot"):
        PureNode(toml="profiles.p.smt = false").ask(2, profile="p", cores="spread")
    with pytest.raises(SetupError, match=r"profiles\.p: numa_spread and numa cannot"):
        text = 'profiles.p = { numa_spread = "all", numa = "restricted" }'
        config.parse({"c.toml": text}, config.Limits(0xFF, 1024))


def test_smt_off_says_when_a_core_is_shared_after_all():
    assert "sharing a core" in PureNode().ask(3, smt="off").notes[0]
