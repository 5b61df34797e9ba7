"""Random sequences of events on random machines, with every invariant checked after each."""

import json
import os
from collections import Counter
from random import Random

import pytest

from agent.errors import Refusal
from agent.placement.ledger import Ledger
from agent.state import codec
from agent.topology import cpulist
from agent.workload import Runtime
from tests.fakes import random_machines
from tests.fakes.pure_node import PureNode, altered, asking, pod, shaped, size

SEEDS = int(os.environ.get("BAYPLAN_SEEDS", 200)) // 2
EVENTS = 60
CHOICES = {
    "cpus": ["isolated", "shared", "reserved"],
    "numa": ["none", "restricted", "single-numa-node"],
    "numa_scope": ["pod"],
    "numa_spread": ["even", "all"],
    "prefer": ["devices", "close-nodes"],
    "align": ["cache", "socket"],
    "cores": ["whole", "spread"],
    "core_type": ["performance", "prefer-efficiency"],
    "smt": ["off"],
    "plus_shared": ["on"],
    "bind_memory": ["off"],
    "memory_type": ["dram", "hbm,dram"],
    "memory_policy": ["preferred"],
    "device_pools": ["gpu", "gpu=2"],
}
TOML = """
cpu = { reserved = "0", min_shared = 2, allow = ["isolated", "reserved", "plus-shared"] }
memory.reserved = "1Gi"
device_pools.gpu.devices = ["/dev/gpu*"]
"""


class Life:
    def __init__(self, seed):
        self.random = random = Random(seed)
        self.unit = 12 if seed % 5 == 0 else 1  # large machines take the heuristic paths
        machine = random_machines.machine(random, 28, odd_memory=True)
        machine = shaped(4, 32, nodes=4, caches=8) if self.unit > 1 else machine
        self.whole = altered(machine, isolated=random.choice(["", "4-7"]))
        self.rig = PureNode(self.whole, TOML, Runtime("containerd", "2.3.0"))
        self.gpus = [self.rig.host.plug(f"/dev/gpu{n}", random.choice(list(machine.nodes))) for n in range(4)]
        self.fixed = [self.rig.host.plug(f"/dev/vfio/{node}", node) for node in machine.nodes]
        self.pods = [self.new_pod(f"p{number}") for number in range(6)]
        self.seen = []
        self.outcomes = Counter()

    def new_pod(self, name):
        random = self.random
        names = (
            random.sample(list(CHOICES), random.randint(0, 3))
            + ["numa_scope", "numa"][: random.randint(0, 2)]
        )
        settings = asking(**{name: random.choice(CHOICES[name]) for name in names})
        return pod(name, settings, total=size(self.count() + self.count(), random.choice([0, 4])))

    def count(self):
        return self.random.choice([0, 0.5, 1, 2, 2, 2.5, 3, 4, 4, 6]) * self.random.choice([1, self.unit])

    def step(self):
        pure_node, random = self.rig, self.random
        rows = pure_node.ledger.grants.rows
        before, snapshot = dict(rows), pure_node.snapshot()
        event = random.choice(["create"] * 5 + ["resize"] * 2 + ["stop", "stop", "remove", "hotplug"])
        subject = None
        try:
            if event == "create":
                has = tuple(random.sample(self.fixed, random.random() < 0.2))
                amounts = {"memory": random.choice([0, 1, 3]), "huge": random.choice([0, 0, 1])}
                subject = pure_node.create(
                    self.count(), random.choice(self.pods), random.choice("abc"), devices=has, **amounts
                )
                self.seen.append(subject)
            elif event == "resize" and rows:
                old = random.choice(list(rows.values()))
                subject = pure_node.resize(old, self.count(), random.choice([1, 3]))
                kept = old.placement.cpu_order[: len(subject.placement.cpu_order)]
                assert old.placement.lost or subject.placement.cpu_order[: len(kept)] == kept
                assert subject.placement.devices == old.placement.devices
            elif event == "stop" and self.seen:
                pure_node.stop(random.choice(self.seen))  # often a late or repeated one
            elif event == "remove":
                index = random.randrange(len(self.pods))
                pure_node.remove_pod(self.pods[index])
                self.pods[index] = self.new_pod(self.pods[index].uid)
            elif event == "hotplug":
                gone = random.sample(cpulist.members(self.whole.online)[1:], random.randint(0, 3))
                pure_node.machine = altered(self.whole, offline=cpulist.render(cpulist.of(gone)))
        except Refusal as refusal:
            assert pure_node.snapshot() == snapshot
            assert "; " in str(refusal)
            self.outcomes["refused"] += 1
        if subject:
            self.check_new(subject, before.get(subject.id))
        for key in before.keys() & rows.keys() - {subject and subject.id}:
            if rows[key].request.pod_level:  # its own CPUs stay, and the pod CPUs follow the other containers
                had, total = before[key].request, rows[key].request.pod_level.millicpus
                is_own = had.pinned and not had.shares_pod_cpus and had.size.millicpus != total
                assert not is_own or rows[key].cpus == before[key].cpus
            elif rows[key] != before[key]:  # only a shared container moves, with its pod's NUMA set
                assert (rows[key].uid, rows[key].cpus, rows[key].devices) == (subject.uid, 0, ())
        for repaired in pure_node.hotplug(pure_node.machine):
            old, machine = before[repaired.id], pure_node.machine
            if not (old.cpus & ~machine.online or old.placement.lost):  # then siblings have come online
                assert old.request.cores == "whole" or not old.request.smt
                assert machine.with_siblings(old.cpus) != old.cpus
                assert machine.with_siblings(repaired.cpus) == repaired.cpus
        self.check_all()

    def check_new(self, grant, old):
        pools, request, machine = self.rig.pools, grant.request, self.rig.machine
        if request.shares_pod_cpus:
            self.outcomes["on pod CPUs"] += 1
            return
        assert grant.cpus.bit_count() == (request.whole_cpus if request.pinned else 0)
        assert not grant.cpus & ~pools.pinnable(request.pool)
        if grant.cpus & pools.ordinary & ~(old.cpus if old else 0):
            self.outcomes["pinned"] += 1
            assert (pools.ordinary & ~self.rig.ledger.grants.held).bit_count() >= pools.min_shared
        if request.numa == "single-numa-node" and grant.cpus:
            pod_wide = self.rig.ledger.grants.placed_in_pod(grant.uid) if request.pod_scoped else [grant]
            assert machine.nodes_of(cpulist.union(g.cpus for g in pod_wide)).bit_count() == 1

    def check_all(self):
        pure_node = self.rig
        pools, grants = pure_node.pools, list(pure_node.ledger.grants.rows.values())
        owned = [cpu for grant in grants for cpu in grant.placement.cpu_order]
        assert (len(owned), cpulist.of(owned)) == (len(set(owned)), pure_node.ledger.grants.held)
        devices = [device.path for grant in grants for device in grant.devices]
        assert len(devices) == len(set(devices))
        charged = Counter()
        for grant in grants:
            cpus = pure_node.ledger.plan(pools).cpuset(grant)
            pod_cpus = grant.placement.pod_cpus
            of_others = pure_node.ledger.grants.held & ~grant.cpus & ~pod_cpus
            assert cpus and not cpus & (of_others | ~pools.machine.online)
            if pod_cpus:
                holders = [other for other in grants if other.cpus & pod_cpus]
                assert [(it.uid, it.request.shares_pod_cpus) for it in holders] == [(grant.uid, True)]
            assert grant.cpus & ~pools.machine.online == grant.placement.lost
            assert bool(grant.placement.lost & ~grant.placement.idle_siblings) == any(
                grant.label in p and "went offline" in p for p in pure_node.problems()
            )
            assert not grant.placement.mems & ~pools.machine.memory_nodes
            assert pure_node.reasons(grant)
            for kind, sizes in grant.placement.charges.items():
                assert not cpulist.of(sizes) & ~grant.placement.mems
                charged.update({(kind, node): amount for node, amount in sizes.items()})
        assert all(amount <= pools.capacity[kind][node] for (kind, node), amount in charged.items())
        totals = pure_node.ledger.grants.charged
        assert charged == {(kind, node): n for kind in totals for node, n in totals[kind].items()}

    def restart_agent(self):
        ledger = Ledger()
        for name, table in self.rig.ledger.tables.items():
            for key, row in table.rows.items():
                ledger.tables[name].put(
                    key, codec.decoder(type(row))(json.loads(json.dumps(codec.encode(row))))
                )
        ledger.accept()
        before, self.rig.ledger = self.rig.snapshot(), ledger
        assert self.rig.snapshot() == before


@pytest.mark.parametrize("part", range(4))
def test_invariants_hold_and_nothing_leaks(part):
    outcomes = Counter()
    for seed in range(part, SEEDS, 4):
        print("seed", seed)
        life = Life(seed)
        for event in range(EVENTS):
            life.step()
            if event % 20 == 19:
                life.restart_agent()
        for each in life.pods:
            life.rig.remove_pod(each)
        grants, claims = life.rig.ledger.grants, life.rig.ledger.claims
        assert not (grants.held or grants.placed or grants.charged_to or claims.rows or claims.charges)
        assert not any(grants.charged.values())
        outcomes += life.outcomes
    assert min(outcomes["pinned"], outcomes["refused"]) > 50
    assert outcomes["on pod CPUs"]
