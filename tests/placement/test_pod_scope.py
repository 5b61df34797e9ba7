import pytest

from agent.engine import decide
from agent.errors import Refusal
from agent.placement import lifecycle
from agent.topology.machine import RAM
from tests.fakes.pure_node import GIB, HUGE, PureNode, altered, asking, cpus, mems, pod, shaped, size

GPUS = 'device_pools.gpu.devices = ["/dev/gpu*"]'


def scoped(total, memory=0, name="a", numa="best-effort", **more):
    return pod(name, asking(numa_scope="pod", numa=numa) | more, total=size(total, memory))


@pytest.fixture
def rig():
    """Node 0 has two CPUs left, which a small container alone would take."""
    rig = PureNode(toml=GPUS)
    rig.occupy("0-5")
    return rig


@pytest.mark.parametrize("init_cpus", [1, 0.1])
def test_a_small_init_container_does_not_trap_the_pod(rig, init_cpus):
    of = scoped(6, numa="single-numa-node")
    init = rig.create(init_cpus, of, "init")
    assert mems(init) == "1"
    rig.stop(init)
    assert [mems(rig.create(count, of, name)) for name, count in (("one", 2), ("two", 4))] == ["1", "1"]


def test_the_pods_memory_counts_too():
    rig = PureNode()
    rig.occupy("0-1", memory=10)
    assert mems(rig.create(1, scoped(2, memory=8), "init", memory=1)) == "1"


def test_other_pods_keep_out_of_the_room_unless_they_must():
    rig = PureNode()
    rig.create(1, scoped(6), "init")
    assert cpus(rig.create(4)) == "8-11"
    assert rig.create(8).cpus & 0b111110


def test_other_pods_keep_off_the_rooms_memory():
    rig = PureNode()
    rig.create(1, scoped(2, memory=12), "init", memory=1)
    assert mems(rig.create(2, memory=8)) == "1"
    rig.occupy("10-15")
    assert mems(rig.ask(2, memory=8, numa="single-numa-node")) == "0"


def test_a_sidecar_shares_cpus_on_the_pods_node_and_keeps_them_from_the_rest(rig):
    of = scoped(4.5, memory=2)
    sidecar, main = rig.create(0.5, of, "sidecar", memory=1), rig.create(4, of)
    assert (cpus(main), rig.cpuset(sidecar), mems(sidecar)) == ("8-11", "12-15", "1")
    assert sidecar.placement.charges


def test_a_room_leaves_a_cpu_for_the_sidecar_where_it_can(rig):
    assert mems(rig.create(2, scoped(2.5))) == "1"
    rig.occupy("10-14")
    assert mems(rig.create(2, scoped(2.5, name="b", numa="single-numa-node"))) == "0"


def test_a_cpu_for_the_sidecar_is_no_reason_to_take_what_waits_for_another_pod(rig):
    rig.stop(rig.occupy("8-15"))
    assert cpus(rig.create(2, scoped(2.5))) == "6-7"


def test_a_sidecar_is_not_starved_on_a_full_node():
    rig, of = PureNode(), scoped(4.5)
    sidecar = rig.create(2.5, of, "sidecar")
    rig.create(2, of)
    rig.occupy("2-5")
    assert rig.cpuset(sidecar) == "6-15"


def test_a_pinned_sidecar_and_a_later_container_never_share(rig):
    of = scoped(6)
    sidecar, init = rig.create(2, of, "sidecar"), rig.create(4, of, "init")
    rig.stop(init)
    main = rig.create(4, of)
    assert (main.cpus, main.cpus & sidecar.cpus) == (init.cpus, 0)


def test_an_ephemeral_container_joins_the_pod_and_takes_nothing(rig):
    rig.host.plug("/dev/gpu0", 1)
    of = scoped(4, numa="single-numa-node", **asking(device_pools="gpu", cores="whole"))
    main, debugger = rig.create(4, of), rig.create(0, of, "debugger")
    assert (rig.cpuset(debugger), debugger.devices, len(main.devices)) == ("12-15", (), 1)


def test_a_strict_pod_is_refused_before_its_first_container(rig):
    rig.occupy("8-11")
    before = rig.snapshot()
    with pytest.raises(Refusal, match="the pod asks for 5 exclusive CPUs on 1 NUMA node, but node 1 has 4"):
        rig.create(0.1, scoped(5, numa="single-numa-node"), "init")
    assert rig.snapshot() == before


def test_a_lenient_pod_is_not_refused_for_its_total(rig):
    assert rig.create(1, scoped(40), "small").cpus
    assert rig.ledger.claims.rows["a/"].nodes == 0b11


def test_a_container_that_outgrows_the_room_widens_it_or_is_refused(rig):
    strict = rig.create(2, scoped(2, numa="single-numa-node"))
    with pytest.raises(Refusal, match="on its pod's NUMA node 0, but only 2 can be had"):
        rig.resize(strict, 4)
    rig.remove_pod(rig.pods["a"])
    grown = rig.resize(rig.create(2, scoped(2)), 4)
    assert (cpus(grown), mems(grown), "widened" in grown.notes[0]) == ("6-9", "0-1", True)


def test_an_empty_room_moves_to_the_devices_of_a_later_container():
    rig, of = PureNode(), scoped(4, numa="single-numa-node")
    rig.stop(rig.create(1, of, "init"))
    assert mems(rig.create(4, of, devices=(rig.host.plug("/dev/vfio/7", 1),))) == "1"


def test_an_empty_room_moves_when_others_have_filled_it():
    rig, of = PureNode(), scoped(4, numa="single-numa-node")
    rig.stop(rig.create(1, of, "init"))
    rig.occupy("0-5")
    assert mems(rig.create(4, of)) == "1"


def test_a_restart_returns_to_the_same_cpus(rig):
    of = scoped(4)
    first = rig.create(4, of, devices=(gpu := rig.host.plug("/dev/vfio/7", 0),))
    rig.stop(first)
    rig.remove_pod(rig.pods["pod0"])
    assert rig.create(4, of, devices=(gpu,)).cpus == first.cpus


def test_after_a_lost_checkpoint_the_pod_stays_where_it_runs():
    rig, of = PureNode(), scoped(4.5, numa="single-numa-node")
    running = rig.container(2, of, "one", throttled=False, mems=0b10)._replace(cpus=0b11 << 8)
    sidecar = rig.container(0.5, of, "sidecar", mems=0b10)._replace(cpus=0xFC00)
    assert rig.cpuset(rig.adopt(running, sidecar)[1]) == "10-15"
    assert mems(rig.create(2, of, "two")) == "1"


def test_the_room_goes_with_the_pod(rig):
    of = scoped(4, memory=4)
    rig.create(2, of)
    rig.remove_pod(of)
    assert not rig.ledger.claims.rows


@pytest.mark.parametrize("numa", ["best-effort", "single-numa-node"])
def test_a_shared_sidecar_follows_its_pod_to_a_later_containers_device(numa):
    rig, of = PureNode(), scoped(4.1, 2, numa=numa)
    sidecar = rig.create(0.1, of, "proxy", memory=1)
    assert mems(sidecar) == "0"
    main = rig.create(4, of, memory=1, devices=(rig.host.plug("/dev/vfio/7", 1),))
    sidecar = rig.current(sidecar)
    assert (cpus(main), rig.cpuset(sidecar), mems(sidecar), sidecar.needs_update) == (
        "8-11",
        "12-15",
        "1",
        True,
    )


def test_a_pod_may_mix_isolated_and_ordinary_cpus():
    rig = PureNode(altered(shaped(), isolated="4-7"), 'cpu.allow = ["isolated"]')
    of = scoped(6, numa="single-numa-node", **{"cpus.bayplan/container.fast": "isolated"})
    assert [cpus(rig.create(4, of, "fast")), cpus(rig.create(2, of, "helper"))] == ["4-7", "0-1"]


def test_a_strict_policy_holds_for_shared_containers_too():
    rig, of = PureNode(), scoped(3, 4, numa="single-numa-node")
    rig.create(2, of, memory=2)
    with pytest.raises(Refusal, match="devices on node 1, away from"):
        rig.create(0.5, of, "far", devices=(rig.host.plug("/dev/vfio/7", 1),))
    with pytest.raises(Refusal, match="more memory than is left"):
        rig.resize(rig.create(0.5, of, "hungry", memory=2), 0.5, 20)


@pytest.mark.parametrize("count", [4, 4.5])
def test_every_container_reaches_huge_pages_that_only_the_pod_lists(count):
    rig = PureNode(altered(shaped(), memory={1: {RAM: 8 * GIB, HUGE: 8 * GIB}}))
    rig.occupy("8-13")
    of = pod("a", asking(numa_scope="pod"), total=size(count + 1, 2, 4))
    for name, number in ("sidecar", 1), ("main", count):
        container = rig.container(number, of, name, memory=1, hides_huge_pages=True)
        request = decide.assume_huge_pages(rig.ledger, container, rig.resolve(container))
        assert mems(lifecycle.create(rig.pools, rig.ledger, container, request, 0)) == "0-1"
