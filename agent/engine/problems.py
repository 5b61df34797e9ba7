"""What is wrong on this node. Apart from the report, since the metrics must do without gRPC."""

from agent.engine import cpusets, host_tuning
from agent.engine.core import Engine
from agent.hooks import bypass
from agent.placement import hotplug, operator_moves
from agent.placement.records import STARTED
from agent.plugins import health


def problems(engine: Engine) -> list[str]:
    found = [engine.environment.source.problem, *engine.store.checkpoint.problems]
    if bypass.is_on(engine.environment.source.paths.run_dir, engine.environment.source.paths.state_dir):
        found.append("bypass is on, so containers pass unchanged and unseen; `bayplan bypass off` ends that")
    if not engine.ledger.node_state.synchronized:
        found.append(
            "no runtime has connected yet; with NRI, check that it is on and bayplan-relay.service runs"
        )
    found += [host_tuning.describe(engine.ledger, *failure) for failure in engine.tuner.failures.items()]
    for grant in engine.ledger.grants.pinned.values():
        if grant.phase == STARTED and not (
            grant.before_resize or grant.needs_update or engine.store.observing
        ):
            why = cpusets.shortfall(engine.tuner.tree, engine.environment.pools, grant)
            found.append(why and f"{grant.label}: {why}")
    found += hotplug.problems(engine.environment.pools, engine.ledger)
    found += operator_moves.problems(engine.environment.pools, engine.ledger)
    found += health.problems(engine)
    return [*filter(None, found), *engine.environment.pools.machine.warnings]
