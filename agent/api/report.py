"""The engine's state as the control API shows it."""

from agent.engine import effects
from agent.engine.events import Engine
from agent.gen.rpc.bayplan import v1
from agent.placement import lifecycle, repair
from agent.placement.ledger import Grant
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
        problems=_problems(engine),
    )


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
        load_balancing=not request.unbalanced or grant.id in engine.effects.failures,
        profile=request.profile,
        rlimits={kind: str(limit) for kind, limit in request.rlimits.items()},
        devices=[device.path for device in grant.devices],
        notes=list(grant.notes),
    )


def _problems(engine: Engine) -> list[str]:
    problems = [engine.around.source.problem, *engine.books.checkpoint.problems]
    if not engine.ledger.facts.synchronized:
        problems.append("no runtime has connected yet; check that NRI is on and bayplan-relay.service runs")
    problems += [effects.describe(engine.ledger, *failure) for failure in engine.effects.failures.items()]
    problems += repair.problems(engine.around.pools, engine.ledger)
    return [*filter(None, problems), *engine.around.pools.machine.warnings]
