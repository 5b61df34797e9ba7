"""What an operator may do to a grant by hand. A Refusal leaves everything as it was."""

from collections.abc import Sequence

from agent.engine import preflight
from agent.engine.core import Engine
from agent.errors import Refusal, quoted
from agent.placement import lifecycle, operator_moves
from agent.placement.ledger import Ledger
from agent.placement.records import STARTED, Grant, PluginLease, plugin_device_name
from agent.topology.cpulist import named, render

_SHORTEST_ID = 12  # as runtimes print them; a shorter one could be a pod's name too


def release(engine: Engine, name: str, *, force: bool) -> str:
    """Frees what one container holds, and says what that was."""
    ledger, tree = engine.ledger, engine.tuner.tree
    if owed := [it for it in engine.plugins.owed() if _fits(name, it.namespace, it.pod, it.name, it.id)]:
        return _write_off(engine, owed, force=force)
    with engine.store.event() as now:
        found = [grant for grant in _named(ledger, name) if grant.placement.holds_any]
        if not found:
            raise Refusal(f"no container of {quoted(name)} holds CPUs or devices; see `bayplan status`")
        if len(found) > 1:
            raise Refusal(f"{quoted(name)} fits {', '.join(sorted(g.label for g in found))}; name one")
        (grant,) = found
        if grant.phase != STARTED and now - grant.since < lifecycle.PROVISIONAL_SECONDS:
            doubt = "is still being created"
        elif not tree.version:
            doubt = "may be running"
        else:
            doubt = "is running" if tree.threads(grant.cgroup) else ""
        if not doubt:
            lifecycle.stop(ledger, grant.id, now, seen=False)
            ledger.claims.put(grant.container_key, None)
            devices = [member.device.path for member in grant.placement.devices]
            held = [named("CPU", grant.cpus)] * bool(grant.cpus) + devices
            outcome = f"{grant.label}: released {', '.join(held)}"
        elif not grant.cpus:
            raise Refusal(f"{grant.label} {doubt}, and its devices cannot be taken away; delete its pod")
        elif not force:
            raise Refusal(
                f"{grant.label} {doubt}; delete its pod, or add --force to move it to the shared pool"
            )
        else:
            operator_moves.share(ledger, grant)
            outcome = f"{grant.label}: released {named('CPU', grant.cpus)}, and moved to the shared pool"
    engine.store.event_log.add("released", "at the operator's request", grant, level="warning")
    return outcome


def _write_off(engine: Engine, owed: Sequence[PluginLease], *, force: bool) -> str:
    what = ", ".join(
        sorted(
            {plugin_device_name(it.plugin, each) for it in owed for each in it.devices} or {owed[0].plugin}
        )
    )
    if not force:
        raise Refusal(f"a plugin has yet to clean up {what}; mend it, or add --force to do without")
    with engine.store.event():
        for lease in owed:
            engine.ledger.leases.put(lease.key, None)
    outcome = f"released {what} without its plugin"
    engine.store.event_log.add("released", outcome, level="warning")
    return outcome


def repin(engine: Engine, name: str) -> list[str]:
    """Moves pinned containers off the CPUs that are reserved now: all of them, if there is no name."""
    ledger, moves = engine.ledger, []
    with engine.store.event():
        pools = engine.environment.pools
        if not (found := _named(ledger, name) if name else list(ledger.grants.pinned.values())) and name:
            raise Refusal(f"{quoted(name)} has no container here; see `bayplan status`")
        for grant in sorted(found, key=lambda grant: grant.since):
            if not operator_moves.on_reserved(pools, grant):
                continue
            try:
                moved = operator_moves.move(pools, ledger, ledger.grants.rows[grant.id])
                preflight.check(engine.tuner, pools, ledger, moved)
            except Refusal as refusal:
                raise Refusal(f"nothing was moved, since {grant.label} cannot be: {refusal}") from None
            moves.append((grant, moved))
    for _, moved in moves:
        engine.store.event_log.add("repinned", "at the operator's request", moved, level="warning")
    return [f"{old.label}: moved from CPUs {render(old.cpus)} to {render(new.cpus)}" for old, new in moves]


def _named(ledger: Ledger, name: str) -> Sequence[Grant]:
    return [g for g in ledger.grants.rows.values() if _fits(name, g.namespace, g.pod, g.name, g.id)]


def _fits(name: str, namespace: str, pod: str, container: str, identifier: str) -> bool:
    """`name` is POD, NAMESPACE/POD, NAMESPACE/POD/CONTAINER, or the start of a container's id."""
    by_id = len(name) >= _SHORTEST_ID and identifier.startswith(name)
    return by_id or name in (pod, f"{namespace}/{pod}", f"{namespace}/{pod}/{container}")
