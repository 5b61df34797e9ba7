"""No request makes a search run long, however many devices, nodes and constraints it combines."""

import random
from itertools import combinations

import pytest

from agent.placement import device_sets
from agent.policy.devices import Device
from agent.policy.request import DevicePoolRequest, PoolDevice
from agent.topology import costs
from agent.topology.costs import Link, Site
from tests.fakes.pure_node import PureNode, shaped
from tests.fakes.work import work_done

POOLS = 'device_pools.gpu.devices = ["/dev/gpu*"]\ndevice_pools.nic.devices = ["/dev/nic*"]'


def node_with(nodes, cores, devices, behind_a_switch):
    node = PureNode(shaped(nodes, cores), toml=POOLS)
    for number in range(devices):
        node.host.plug(f"/dev/gpu{number}", number * nodes // devices, f"switch{number // behind_a_switch}")
    for number in range(nodes):
        node.host.plug(f"/dev/nic{number}", number)
    return node


@pytest.mark.parametrize(
    ("shape", "cpus", "gpus", "more", "million_lines"),
    [
        ((2, 4, 256, 8), 2, 128, {}, 0.3),
        ((2, 4, 256, 1), 2, 128, {}, 1),
        ((2, 4, 256, 1), 2, 255, {}, 2.5),
        ((4, 4, 1024, 1), 2, 256, {"numa": "single-numa-node"}, 2.5),
        ((2, 4, 256, 1), 2, 128, {"prefer": "far-devices"}, 2),
        ((4, 4, 1024, 1), 2, 256, {"prefer": "far-devices", "numa": "single-numa-node"}, 4),
        ((32, 1, 32, 8), 32, 16, {"prefer": "empty-nodes", "numa_spread": "even"}, 1),
        ((12, 2, 12, 8), 2, 11, {"cores": "whole", "numa": "restricted"}, 0.3),
        ((32, 1, 32, 8), 32, 31, {"numa_spread": "even", "numa": "restricted", "prefer": "close-nodes"}, 1),
        ((12, 2, 256, 8), 12, 128, {"align": "cache", "numa": "restricted", "numa_scope": "pod"}, 1.5),
    ],
)
def test_a_large_request_is_met_with_bounded_work(shape, cpus, gpus, more, million_lines):
    node = node_with(*shape)
    with work_done(lines=True) as work:
        grant = node.ask(cpus, device_pools=f"gpu={gpus},nic=1", **more)
    assert (grant.cpus.bit_count(), len(set(grant.placement.devices))) == (cpus, gpus + 1)
    assert work.count < million_lines * 1e6


def test_half_of_a_large_pool_is_the_half_on_one_node():
    grant = node_with(2, 4, 256, 1).ask(2, device_pools="gpu=128")
    assert len({device.site.node for device in grant.placement.devices}) == 1


@pytest.mark.parametrize("seed", range(30))
def test_costs_by_kind_are_those_by_device(seed):
    chance, machine = random.Random(seed), shaped()
    sites = [
        Site(f"d{n}", chance.choice([-1, 0, 1]), tuple(chance.choices("abc", k=chance.randrange(4))))
        for n in range(20)
    ]
    links = tuple(Link(tuple(it.name for it in chance.sample(sites, 5)), cost) for cost in (1, 3))
    fixed, pooled = tuple(sites[:2]), sites[2:]
    members = tuple(PoolDevice(Device(it.name, "c", 1, n), it) for n, it in enumerate(pooled))
    table = device_sets.CostTable(machine, (DevicePoolRequest("pool", 1, members),), fixed, links)
    pairs = [*combinations(pooled, 2), *((one, other) for one in pooled for other in fixed)]
    expected = sum(costs.between(machine, one, other, links) for one, other in pairs)
    assert table.option(tuple(range(len(pooled)))).cost == expected
