"""What is wrong on this node. Apart from the report, since the metrics must do without gRPC."""

from agent.engine import cpusets, effects
from agent.engine.events import Engine
from agent.hooks import bypass
from agent.placement import repair, vacating
from agent.placement.ledger import STARTED
from agent.plugins import health


def problems(engine: Engine) -> list[str]:
    found = [engine.around.source.problem, *engine.books.checkpoint.problems]
    if bypass.is_on(engine.around.source.paths.run_dir, engine.around.source.paths.state_dir):
        found.append("bypass is on, so containers pass unchanged and unseen; `bayplan bypass off` ends that")
    if not engine.ledger.facts.synchronized:
        found.append(
            "no runtime has connected yet; with NRI, check that it is on and bayplan-relay.service runs"
        )
    found += [effects.describe(engine.ledger, *failure) for failure in engine.effects.failures.items()]
    for grant in engine.ledger.grants.pinned.values():
        if grant.phase == STARTED and not (grant.former or grant.astray or engine.books.observing):
            why = cpusets.shortfall(engine.effects.tree, engine.around.pools, grant)
            found.append(why and f"{grant.label}: {why}")
    found += repair.problems(engine.around.pools, engine.ledger)
    found += vacating.problems(engine.around.pools, engine.ledger)
    found += health.problems(engine)
    return [*filter(None, found), *engine.around.pools.machine.warnings]
