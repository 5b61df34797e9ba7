"""The engine's state as the control API shows it."""

from collections.abc import Iterator

from agent.api import comparison
from agent.engine import cpusets, effects, orders
from agent.engine.events import Engine
from agent.gen.rpc.bayplan import v1
from agent.placement import explain, lifecycle, repair
from agent.placement.ledger import STARTED, Grant, Refused
from agent.topology.cpulist import render


def status(engine: Engine) -> v1.Status:
    pools, ledger = engine.around.pools, engine.ledger
    held = ledger.grants.held
    return v1.Status(
        runtime=" ".join(ledger.facts.runtime).strip(),
        pools=v1.Pools(
            online=render(pools.machine.online),
            reserved=render(pools.reserved),
            isolated=render(pools.isolated),
            shared=render(pools.shared(held)),
            exclusive=render(held),
        ),
        nodes=[v1.Node(node.id, render(node.cpus)) for node in pools.machine.nodes.values()],
        containers=[
            _container(engine, g) for g in sorted(ledger.grants.rows.values(), key=lambda g: g.label)
        ],
        problems=[*problems(engine), *_drifted(engine)],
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
        reasons = explain.reasons(engine.around.pools, ledger, grant)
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
        cpus=render(lifecycle.cpuset(engine.around.pools, engine.ledger, grant)),
        mems=render(grant.placement.mems),
        load_balancing=request.tuned.load_balancing or grant.id in engine.effects.failures,
        profile=request.profile,
        rlimits={kind: str(limit) for kind, limit in request.rlimits.items()},
        devices=[device.path for device in grant.devices],
        notes=list(grant.notes),
        settings=list(comparison.settings(engine.effects.tree, engine.around.pools, engine.ledger, grant)),
    )


def _drifted(engine: Engine) -> Iterator[str]:
    for grant in engine.ledger.grants.rows.values():
        order = orders.for_one(engine.around.pools, engine.ledger, grant)
        if grant.phase == STARTED and (difference := cpusets.difference(engine.effects.tree, grant, order)):
            yield f"{grant.label}: {difference}; `bayplan reconcile` repairs that"


def problems(engine: Engine) -> list[str]:
    found = [engine.around.source.problem, *engine.books.checkpoint.problems]
    if not engine.ledger.facts.synchronized:
        found.append(
            "no runtime has connected yet; with NRI, check that it is on and bayplan-relay.service runs"
        )
    found += [effects.describe(engine.ledger, *failure) for failure in engine.effects.failures.items()]
    for grant in engine.ledger.grants.pinned.values():
        if grant.phase == STARTED and not (grant.former or grant.astray):
            why = cpusets.shortfall(engine.effects.tree, engine.around.pools, grant)
            found.append(why and f"{grant.label}: {why}")
    found += repair.problems(engine.around.pools, engine.ledger)
    return [*filter(None, found), *engine.around.pools.machine.warnings]
