"""Serves the agent's state in the form that the publisher and the PodResources socket need."""

import os
import re
from collections.abc import Callable, Sequence

from agent.doors.dispatch import Dispatcher
from agent.engine.core import Engine
from agent.engine.view import View
from agent.gen.rpc.bayplan.cluster import v1
from agent.hooks import relay_control
from agent.placement import named_pools
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import PROVISIONAL, STARTED, Grant
from agent.plugins import background
from agent.policy import settings
from agent.policy.config import Config
from agent.policy.request import Request
from agent.problem import Problem, Reason
from agent.text import printable
from agent.topology.cpulist import render
from agent.topology.machine import Node

_REVISION = re.compile(r"# revision (\S{1,64})[ \t]*$", re.MULTILINE)


class Service(v1.ClusterBase):
    def __init__(self, engine: Engine, doors: Dispatcher, on_call: Callable[[], None]) -> None:
        self._view, self._maintenance = engine.view, engine.maintenance
        self._plugins = engine.plugins
        self._doors, self._on_call = doors, on_call

    async def get_inventory(self, message: v1.GetInventoryRequest) -> v1.Inventory:
        view = self._view
        self._doors.catch_up()
        view.refresh()
        self._on_call()
        cluster = view.config.cluster
        with_resources = message.for_publisher and cluster.resources and not view.observing
        if with_resources:
            await background.refresh(self._plugins)
        found = take(view.config, view.pools, view.ledger)
        for row in found.refusals:  # the publisher compares them with its own wall clock
            row.last, row.crowded_since = map(view.clock.wall_time, (row.last, row.crowded_since))
        found.relay_connected = relay_control.is_connected(view.paths.run_dir)
        found.unhealthy_plugins = [each.sentence for each in view.unhealthy_plugins()]
        if message.for_publisher:
            found.problems = problems(view.problems(), view.ledger, view.clock.wall_time)
            found.placements = [
                _placement(view, grant)
                for grant in view.ledger.grants.on_exclusive_cpus()
                if grant.phase != PROVISIONAL and not grant.standalone
            ]
        if with_resources:
            found.resources = [
                v1.Resource(name, free, requested, [v1.Kept(it.uid, it.name, count) for it, count in kept])
                for name, free, requested, kept in view.resource_counts()
            ]
        found.configuration = [_file_name(path, text) for path, text in view.configuration_texts.items()]
        return found

    async def report_run(self, message: v1.Run) -> v1.RunReported:
        self._maintenance.note_publisher_run(message.failure)
        self._view.problems()  # so that a change is saved, and reaches the cluster
        return v1.RunReported()


def problems(
    found: Sequence[Problem], ledger: Ledger, wall_time: Callable[[float], float]
) -> list[v1.Problem]:
    """A problem names its pod, and an Event needs the uid. Of pods with one name, the newest counts."""
    grants = sorted(ledger.grants.rows.values(), key=lambda grant: grant.since) if found else []
    uids = {
        label: it.uid
        for it in grants
        if not it.standalone
        for label in (it.label, f"{it.namespace}/{it.pod}")
    }
    refused = {row.label: row for row in sorted(ledger.refusals.rows.values(), key=lambda row: row.last)}
    messages = []
    for each in found:
        row = refused.get(each.container) if each.reason == Reason.REFUSAL_LOOP else None
        uid, times = (row.uid, row.times) if row else (uids.get(each.container, ""), 0)
        label, text = printable(each.container), printable(each.text)
        messages.append(v1.Problem(each.reason, label, text, uid, wall_time(each.since), times))
    return messages


def _placement(view: View, grant: Grant) -> v1.Placement:
    cpus, devices = grant.exclusive_cpus & view.pools.machine.online, grant.placement.devices
    paths = [printable(each.device.path) for each in devices]
    return v1.Placement(grant.uid, printable(grant.label), render(cpus), render(grant.placement.bound), paths)


def _file_name(path: str, text: str) -> str:
    name, revision = os.path.basename(path), _REVISION.match(text)
    return printable(f"{name} ({revision[1]})" if revision else name)


def take(config: Config, pools: Pools, ledger: Ledger) -> v1.Inventory:
    grants = ledger.grants
    placed = [grant for pod in grants.placed.values() for grant in pod.values() if not grant.standalone]
    default = _default_request(config)
    return v1.Inventory(
        observing=config.agent.mode == "observe",
        synchronized=ledger.node_state.synchronized,
        numa=default.numa,
        numa_scope=default.numa_scope,
        pinnable=render(pools.pinnable(settings.EXCLUSIVE) & ~pools.fixed),
        isolated=render(pools.isolated),
        held=render(grants.held),
        kept_shared=pools.kept_shared(settings.EXCLUSIVE),
        zones=[_zone(pools, ledger, node) for _, node in sorted(pools.machine.nodes.items())],
        holdings=[_holding(pools, grant) for grant in sorted(placed, key=lambda grant: grant.since)],
        claims=[v1.Claim(it.uid, it.name, render(it.cpus)) for it in ledger.claims.rows.values() if it.name],
        refusals=[
            v1.Refusal(row.uid, row.name, row.message, row.last, row.crowded_since)
            for row in ledger.refusals.rows.values()
            # A container whose resize is refused runs on.
            if row.event != "update" and not ledger.was_created_after(row)
        ],
        started_pods=sorted({grant.uid for grant in grants.rows.values() if grant.phase == STARTED}),
        cpu_pools=_cpu_pools(pools, ledger),
    )


def _cpu_pools(pools: Pools, ledger: Ledger) -> list[v1.CpuPool]:
    surplus = named_pools.surplus(pools, ledger)
    return [
        v1.CpuPool(
            name=name,
            cpus=render(ledger.named_pools.cpus(name)),
            surplus=render(ledger.named_pools.cpus(name) & surplus),
            min=configured.least,
            max=configured.most,
            requested_millicpus=named_pools.requested(ledger, name),
        )
        for name, configured in sorted(pools.named.items())
    ]


def _default_request(config: Config) -> Request:
    """The first profile that matches every pod sets the node's defaults."""
    for profile in config.profiles.values():
        match = profile.match
        if not match or match.labels or match.annotations:
            continue
        lists = profile.namespaces, match.namespaces, match.runtime_handlers
        if all("*" in patterns for patterns in lists):
            return Request(**{k: v for k, v in profile.settings.items() if k in ("numa", "numa_scope")})
    return Request()


def _zone(pools: Pools, ledger: Ledger, node: Node) -> v1.Zone:
    memory = [
        v1.Memory(
            kind,
            sizes[node.id],
            pools.capacity[kind].get(node.id, 0),
            ledger.grants.charged.get(kind, {}).get(node.id, 0),
        )
        for kind, sizes in pools.machine.capacity.items()
        if node.id in sizes
    ]
    return v1.Zone(node.id, render(node.cpus), dict(node.distances), memory)


def _holding(pools: Pools, grant: Grant) -> v1.Holding:
    charges = [
        v1.Charge(kind, node, size)
        for kind, sizes in sorted(grant.placement.charges.items())
        for node, size in sorted(sizes.items())
    ]
    return v1.Holding(
        grant.namespace, grant.pod, grant.name, render(grant.cpus & pools.machine.online), charges
    )
