"""The engine's state as the control API shows it."""

from collections.abc import Iterator

from agent.api import comparison
from agent.engine import cpusets, updates
from agent.engine.core import Engine
from agent.engine.problems import problems as problems
from agent.gen.rpc.bayplan import v1
from agent.placement import explain, lifecycle
from agent.placement.records import STARTED, Grant, Refused
from agent.policy import tuning
from agent.policy.request import Request
from agent.topology.cpulist import render
from agent.topology.machine import Node
from agent.topology.sysfs import UNKNOWN_SIZE

_OPTIONS = (
    *("numa", "numa_scope", "numa_spread", "prefer", "align", "cores", "core_type", "smt", "plus_shared"),
    *("bind_memory", "memory_type", "memory_policy"),
)


def status(engine: Engine) -> v1.Status:
    pools, ledger = engine.environment.pools, engine.ledger
    held, machine = ledger.grants.held, pools.machine
    return v1.Status(
        runtime=" ".join(ledger.node_state.runtime).strip(),
        pools=v1.Pools(
            online=render(pools.machine.online),
            reserved=render(pools.reserved),
            isolated=render(pools.isolated),
            shared=render(pools.shared(held)),
            exclusive=render(held),
        ),
        nodes=[_node(engine, node) for node in machine.nodes.values()],
        containers=[
            _container(engine, g) for g in sorted(ledger.grants.rows.values(), key=lambda g: g.label)
        ],
        problems=[*problems(engine), *(() if engine.store.observing else _drifted(engine))],
        mode=engine.store.mode,
        topology=v1.Topology(
            sockets=list(map(render, machine.sockets)),
            caches=list(map(render, machine.caches)),
            cores=list(map(render, machine.cores)),
            efficient=render(machine.efficient),
        ),
    )


def accounts(engine: Engine, namespace: str, pod: str) -> list[v1.Account]:
    ledger = engine.ledger

    def asked(row: Grant | Refused) -> bool:
        return pod in (row.pod, row.uid) and namespace in ("", row.namespace)

    # By name, not uid: a pod that was deleted and made anew replaces its namesake's refusals.
    found: dict[tuple[str, str, str], v1.Account] = {}
    since = {}
    for grant in sorted(filter(asked, ledger.grants.rows.values()), key=lambda grant: grant.since):
        key = grant.namespace, grant.pod, grant.name
        reasons = explain.reasons(engine.environment.pools, ledger, grant)
        found[key], since[key] = v1.Account(*key, _container(engine, grant), reasons), grant.since
    for row in sorted(filter(asked, ledger.refusals.rows.values()), key=lambda row: row.last):
        if row.last >= since.get(key := (row.namespace, row.pod, row.name), 0):
            account = found.setdefault(key, v1.Account(*key))
            account.refusal = v1.Refusal(row.event, row.message, row.times, row.last)
    return [found[key] for key in sorted(found)]


def _container(engine: Engine, grant: Grant) -> v1.Container:
    request = grant.request
    return v1.Container(
        id=grant.id,
        namespace=grant.namespace,
        pod=grant.pod,
        name=grant.name,
        pool=request.pool,
        cpus=render(lifecycle.cpuset(engine.environment.pools, engine.ledger, grant)),
        mems=render(grant.placement.mems),
        load_balancing=request.tuned.load_balancing or grant.id in engine.tuner.failures,
        profile=request.profile,
        rlimits={kind: str(limit) for kind, limit in request.rlimits.items()},
        devices=[device.path for device in grant.devices] + grant.from_plugins,
        notes=list(grant.notes),
        settings=list(comparison.settings(engine.tuner.tree, engine.environment.pools, engine.ledger, grant)),
        exclusive_cpus=render(grant.cpus),
        idle_cpus=render(grant.placement.hidden),
        options=_options(request),
    )


def _drifted(engine: Engine) -> Iterator[str]:
    for grant in engine.ledger.grants.rows.values():
        order = updates.for_one(engine.environment.pools, engine.ledger, grant)
        if grant.phase == STARTED and (difference := cpusets.difference(engine.tuner.tree, grant, order)):
            yield f"{grant.label}: {difference}; `bayplan reconcile` repairs that"


def _node(engine: Engine, node: Node) -> v1.Node:
    memory = []
    for kind, total in node.memory.items():
        charged = engine.ledger.grants.charged.get(kind, {}).get(node.id, 0)
        if total > UNKNOWN_SIZE // 2:
            memory.append(v1.Memory(kind, charged=charged))
        elif total:
            memory.append(v1.Memory(kind, total, engine.environment.pools.capacity[kind][node.id], charged))
    return v1.Node(node.id, render(node.cpus), node.memory_type, memory)


def _options(request: Request) -> dict[str, str]:
    return {
        tuning.spelt(name): ",".join(value) if isinstance(value, tuple) else tuning.show(name, value)
        for name in _OPTIONS
        if (value := getattr(request, name)) != Request._field_defaults[name]
    }
