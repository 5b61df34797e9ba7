"""On small machines the choice is the best of all subsets, and nothing that fits is refused."""

import os
from itertools import chain, combinations, product
from random import Random

import pytest

from agent.errors import Refusal
from agent.placement import search
from agent.placement.memory import FreeMemory
from agent.placement.subsets import Work
from agent.policy.request import Request
from agent.topology import costs, cpulist
from agent.topology.machine import RAM
from tests.fakes import random_machines
from tests.fakes.pure_node import GIB, PureNode

SEEDS = int(os.environ.get("BAYPLAN_SEEDS", 200))
POOLS = 'device_pools.gpu.devices = ["/dev/gpu*"]\ndevice_pools.nic.devices = ["/dev/nic*"]\n'


def touched(groups, cpus):
    return sum(bool(group & cpus) for group in groups)


def subsets(cpus, count):
    return map(sum, combinations([1 << cpu for cpu in cpulist.members(cpus)], count))


class Case:
    """A partly filled machine and one request, judged without any of the engine's search."""

    def __init__(self, seed, settings, devices):
        random = Random(seed)
        machine = self.machine = random_machines.machine(random, 10 if devices else 13)
        pure_node = self.rig = PureNode(
            machine, POOLS + 'device_links.fast = { between = ["/dev/gpu[02]"], cost = 1 }'
        )
        self.settings, self.has, self.pools = dict(settings), [], []
        everything = cpulist.members(machine.online)
        busy = random.sample(everything, random.randint(0, len(everything) // 2))
        self.memory_left = dict.fromkeys(machine.nodes, 8)
        for cpu in busy:
            for node, size in (
                pure_node.occupy(str(cpu), random.choice([0, 3])).placement.charges.get(RAM, {}).items()
            ):
                self.memory_left[node] -= size // GIB
        self.free = machine.online & ~cpulist.of(busy)
        self.count = random.randint(1, max(self.free.bit_count() - 1, 1))
        self.memory = random.choice([0, 4]) if settings.get("numa") == "single-numa-node" else 0
        if devices:

            def plug(name):
                return pure_node.host.plug(
                    f"/dev/{name}", random.choice(list(machine.nodes)), random.choice("ab")
                )

            self.has = [plug(f"own{n}") for n in range(random.randint(0, 2))]
            wanted = {"gpu": random.randint(1, 2), "nic": random.randint(0, 1)}
            self.pools = [
                (n, [pure_node.host.site(plug(f"{pool}{i}")) for i in range(3)]) for pool, n in wanted.items()
            ]
            self.settings["device_pools"] = ",".join(f"{pool}={n}" for pool, n in wanted.items() if n)
        self.own = [pure_node.host.site(device) for device in self.has]
        self.sets = [tuple(chain(*p)) for p in product(*(combinations(sites, n) for n, sites in self.pools))]
        self.empty = list(subsets(machine.online, self.count)) if settings.keys() & {"numa", "align"} else []
        if settings.get("cores") == "whole":
            self.empty = [cpus for cpus in self.empty if not self.splits(cpus)]
        self.most_nodes = 1
        if settings.get("numa") == "restricted":
            self.most_nodes = min((len(self.span(c, s)) for c in self.empty for s in self.sets), default=0)
        self.groups = {"cache": machine.caches, "socket": machine.sockets}.get(settings.get("align"), ())
        self.most_groups = min((touched(self.groups, cpus) for cpus in self.empty), default=0)

    def splits(self, cpus):
        return sum(core & cpus not in (0, core) for core in self.machine.cores)

    def span(self, cpus, chosen):
        return {*cpulist.members(self.machine.nodes_of(cpus)), *(site.node for site in (*self.own, *chosen))}

    def allows(self, cpus, chosen):
        if self.settings.get("cores") == "whole" and self.splits(cpus):
            return False
        if "numa" in self.settings:
            span = self.span(cpus, chosen)
            if len(span) > self.most_nodes or sum(self.memory_left[node] for node in span) < self.memory:
                return False
        return touched(self.groups, cpus) <= self.most_groups

    def score(self, cpus, chosen):
        machine, link = self.machine, [costs.Link(("/dev/gpu0", "/dev/gpu2"), 1)]
        nodes = cpulist.members(machine.nodes_of(cpus))

        def to_cpus(sites):
            return sum(min(machine.nodes[site.node].distances[n] for n in nodes) for site in sites)

        own, among = to_cpus(self.own), sum(costs.between(machine, *p, link) for p in combinations(chosen, 2))
        devices = own + among + to_cpus(chosen)
        devices += sum(costs.between(machine, *pair, link) for pair in product(chosen, self.own))
        if self.settings.get("numa") == "restricted" and self.pools:
            return (len(self.span(cpus, chosen)),)
        distance = sum(machine.nodes[a].distances[b] for a, b in combinations(nodes, 2))
        first = {
            "caches": own,
            "devices": devices,
            "close-nodes": (own, distance),
            "empty-nodes": (own, devices, -(machine.cpus_of(cpulist.of(nodes)) & self.free).bit_count()),
            "far-devices": (own, -among),
        }[self.settings.get("prefer", "caches")]
        if self.settings.get("cores") == "spread":
            return len(nodes), touched(machine.cores, cpus) < self.count
        return len(nodes), first, touched(machine.caches, cpus), self.splits(cpus), devices, distance

    def best(self):
        options = product(subsets(self.free, self.count), self.sets)
        return min((self.score(*option) for option in options if self.allows(*option)), default=None)

    def outcome(self):
        try:
            grant = self.rig.ask(self.count, memory=self.memory, has=self.has, **self.settings)
        except Refusal:
            return None
        chosen = [member.site for member in grant.placement.devices]
        assert grant.cpus.bit_count() == self.count
        assert not grant.cpus & ~self.free
        assert self.allows(grant.cpus, chosen)
        return self.score(grant.cpus, chosen)


@pytest.mark.parametrize(
    ("settings", "devices"),
    [
        ({}, False),
        ({}, True),
        ({"prefer": "devices"}, True),
        ({"prefer": "close-nodes"}, False),
        ({"prefer": "close-nodes"}, True),
        ({"prefer": "empty-nodes"}, False),
        ({"prefer": "empty-nodes"}, True),
        ({"prefer": "empty-nodes", "numa": "single-numa-node"}, True),
        ({"prefer": "empty-nodes", "numa": "restricted"}, False),
        ({"prefer": "empty-nodes", "cores": "whole"}, False),
        ({"prefer": "empty-nodes", "align": "cache"}, False),
        ({"prefer": "far-devices"}, True),
        ({"prefer": "far-devices", "numa": "single-numa-node"}, True),
        ({"prefer": "far-devices", "numa": "restricted"}, True),
        ({"align": "cache"}, True),
        ({"numa": "single-numa-node"}, False),
        ({"numa": "single-numa-node"}, True),
        ({"numa": "restricted"}, False),
        ({"numa": "restricted"}, True),
        ({"cores": "whole"}, False),
        ({"cores": "whole", "numa": "restricted"}, False),
        ({"cores": "spread"}, False),
        ({"align": "cache"}, False),
        ({"align": "cache", "numa": "single-numa-node"}, False),
        ({"align": "socket", "cores": "whole"}, False),
    ],
    ids=str,
)
def test_the_choice_is_the_best(settings, devices):
    placed = 0
    for seed in range(SEEDS // 2 if devices else SEEDS):
        case = Case(seed, settings, devices)
        whole = settings.get("cores") == "whole"
        if whole and all(map(case.splits, subsets(case.machine.online, case.count))):
            continue  # the setting is skipped for a number that no cores add up to
        best = case.best()
        assert case.outcome() == best, f"seed {seed}"
        placed += best is not None
    assert placed > 20


def test_a_search_is_skipped_only_if_it_could_not_win():
    skipped = 0
    for seed in range(SEEDS):
        random = Random(seed)
        machine = random_machines.machine(random, 13)
        free = cpulist.of(cpu for cpu in cpulist.members(machine.online) if random.random() < 0.8)
        count = random.randint(1, max(free.bit_count(), 1))
        goal = search.Goal(count, FreeMemory(PureNode(machine).pools, Request(), []), Work(machine))
        best = search.best(machine, goal, free)
        for cpus in subsets(free, count):
            choice = search.best(machine, goal, cpus)
            if search.is_unbeatable(machine, goal, choice, free):
                assert choice.cost == best.cost, f"seed {seed}"
                skipped += 1
    assert skipped > 20
