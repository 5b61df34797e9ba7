"""What an operator may ask for. A Refusal leaves everything as it was."""

from collections.abc import Sequence

from agent.engine import memory_check, pending_updates, preflight, resizes, virtual_pods
from agent.engine.drift import DriftRepair
from agent.engine.steps import Steps
from agent.errors import Refusal, quoted
from agent.host import power
from agent.placement import lifecycle, operator_moves, operator_tuning, strict
from agent.placement.records import STARTED, Grant, PluginLease, plugin_device_name
from agent.plugins.manager import PluginManager
from agent.policy.request import AS_REQUESTED, OperatorTuning
from agent.state.transaction import Changes
from agent.topology.cpulist import named

_SHORTEST_ID = 12  # as runtimes print them; a shorter one could be a pod's name too
_REASON = "at the operator's request"


class Operations:
    def __init__(self, steps: Steps, drift: DriftRepair, plugins: PluginManager) -> None:
        self._steps, self._drift, self._plugins = steps, drift, plugins
        self._environment, self._ledger = steps.environment, steps.ledger

    def reconcile(self) -> None:
        """Reads the machine again, and repairs what others have changed. That leaves updates pending."""
        steps, grants = self._steps, self._ledger.grants.rows.values()
        synchronized = self._ledger.node_state.synchronized
        with steps.begin(memory=True):
            if synchronized:
                steps.use_slices_of(grant.pod_cgroup for grant in grants)
                virtual_pods.note_by_kernel(self._environment.tree, self._ledger, grants)
            changes = steps.commit()
        if synchronized:
            steps.applier.widen_pod_cpusets(steps.plan, grants, all_pods=True)
        steps.apply(changes)
        if not synchronized:
            return
        resizes.follow_pods(steps)
        if self._environment.applies:
            resizes.follow_containers(steps)
        self.check_memory()
        # Only now is it known whether the slices can be narrowed, and so what each cgroup should list.
        with steps.begin():
            drifted = self._drift.find_all()
            changes = steps.commit()
        self._drift.repair(drifted, report=True)
        steps.apply(changes)
        steps.check_host()

    def check_memory(self) -> None:
        """Widens the containers whose memory nodes are short, and has charges follow huge pages.

        Unless there is something to change, it only reads a few files.
        """
        steps, environment, ledger = self._steps, self._environment, self._ledger
        if not (ledger.node_state.synchronized and memory_check.is_due(environment, ledger)):
            return
        with steps.begin():
            for grant in memory_check.recharged(environment, ledger.grants.all_placed()):
                ledger.grants.put(grant.id, grant)
            widened = memory_check.widen_short(ledger, memory_check.for_running(environment, ledger))
            changes = steps.commit()
        # The runtime is told later. It may be writing the cpuset of one that is being resized.
        not_resizing = [grant for grant in widened if not grant.before_resize]
        steps.applier.write_cpusets([pending_updates.update_for(steps.plan, grant) for grant in not_resizing])
        steps.apply(changes)

    def follow_pod_resizes(self) -> None:
        resizes.follow_pods(self._steps)

    def take_repairs(self) -> list[str]:
        """What has been repaired since the last call."""
        return self._steps.event_log.take_repairs()

    def release(self, name: str, *, force: bool) -> str:
        """Frees what one container holds, and says what that was."""
        steps, unreleased = self._steps, self._plugins.pending_releases()
        if leases := [it for it in unreleased if _fits(name, it)]:
            return self._drop_leases(leases, force=force)
        with steps.begin() as now:
            grant = self._with_holdings(name)
            if doubt := self._why_maybe_running(grant, now):
                outcome = self._move_to_shared_pool(grant, doubt, force=force)
            else:
                outcome = self._free(grant, now)
            changes = steps.commit()
        steps.apply(changes)
        steps.event_log.add("released", _REASON, grant, level="warning")
        return outcome

    def _with_holdings(self, name: str) -> Grant:
        found = [grant for grant in self._named(name) if grant.placement.holds_any]
        if not found:
            raise Refusal(f"no container of {quoted(name)} holds CPUs or devices; see `bayplan status`")
        if len(found) > 1:
            raise Refusal(f"{quoted(name)} fits {', '.join(sorted(g.label for g in found))}; name one")
        return found[0]

    def _why_maybe_running(self, grant: Grant, now: float) -> str:
        tree = self._environment.tree
        if grant.phase != STARTED and now - grant.since < lifecycle.PROVISIONAL_SECONDS:
            return "is still being created"
        if not tree.version:
            return "may be running"
        return "is running" if tree.threads(grant.workload_cgroup) else ""

    def _free(self, grant: Grant, now: float) -> str:
        lifecycle.stop(self._ledger, grant.id, now, seen=False)
        self._ledger.claims.put(grant.container_key, None)
        cpus = [named("CPU", grant.cpus)] if grant.cpus else []
        devices = [each.device.path for each in grant.placement.devices]
        return f"{grant.label}: released {', '.join([*cpus, *devices])}"

    def _move_to_shared_pool(self, grant: Grant, doubt: str, *, force: bool) -> str:
        if not grant.cpus:
            raise Refusal(f"{grant.label} {doubt}, and its devices cannot be taken away; delete its pod")
        if not force:
            raise Refusal(
                f"{grant.label} {doubt}; delete its pod, or add --force to move it to the shared pool"
            )
        with pending_updates.marking_moves(self._ledger):
            operator_moves.share(self._ledger, resizes.with_unfollowed_size(self._environment.tree, grant))
            if pool := self._ledger.grants.rows[grant.id].request.named_pool:
                try:
                    lifecycle.join_pool(self._environment.pools, self._ledger, grant.id, grant)
                except Refusal as refusal:
                    raise Refusal(f"{grant.label} would be a member of its pod's pool: {refusal}") from None
        target = f"pool {pool}" if pool else "the shared pool"
        return f"{grant.label}: released {named('CPU', grant.cpus)}, and moved to {target}"

    def _drop_leases(self, leases: Sequence[PluginLease], *, force: bool) -> str:
        devices = {plugin_device_name(lease.plugin, device) for lease in leases for device in lease.devices}
        what = ", ".join(sorted(devices)) or leases[0].plugin
        if not force:
            raise Refusal(
                f"a plugin has yet to clean up {what}; repair the plugin, or add --force to skip that"
            )
        with self._steps.begin():
            for lease in leases:
                self._ledger.leases.put(lease.key, None)
            changes = self._steps.commit()
        self._steps.apply(changes)
        outcome = f"released {what} without its plugin"
        self._steps.event_log.add("released", outcome, level="warning")
        return outcome

    def repin(self, name: str) -> list[str]:
        """Moves pinned containers off the CPUs that are reserved now: all of them, if there is no name."""
        steps = self._steps
        with steps.begin():
            found = self._named(name) if name else list(self._ledger.grants.pinned.values())
            if name and not found:
                raise Refusal(f"{quoted(name)} has no container here; see `bayplan status`")
            misplaced = [
                grant for grant in found if operator_moves.on_reserved(self._environment.pools, grant)
            ]
            moves = [(grant, self._move(grant)) for grant in sorted(misplaced, key=lambda grant: grant.since)]
            changes = steps.commit()
        steps.apply(changes)
        for _, moved in moves:
            steps.event_log.add("repinned", _REASON, moved, level="warning")
        return [operator_moves.outcome(self._environment.pools.machine, old, new) for old, new in moves]

    def _move(self, grant: Grant) -> Grant:
        ledger = self._ledger
        try:
            with pending_updates.marking_moves(self._ledger):
                measured = memory_check.for_moves(self._environment, ledger, [grant])
                moved = operator_moves.move(measured, ledger, ledger.grants.rows[grant.id])
            strict.check(moved, grant)
            preflight.check(self._environment, ledger, moved)
        except Refusal as refusal:
            raise Refusal(f"nothing was moved, since {grant.label} cannot be: {refusal}") from None
        return moved

    def tune(self, name: str, change: OperatorTuning | None) -> tuple[Grant, str]:
        """None goes back to what the pod asked for. Returns the new grant, and what has changed."""
        steps, environment = self._steps, self._environment
        with steps.begin():
            before = operator_tuning.chosen(name, self._named(name), reset=change is None)
            if change is None:
                after = before._replace(by_operator=AS_REQUESTED)
            else:
                after = operator_tuning.changed(self._ledger, environment.config, before, change)
                preflight.check(environment, self._ledger, after)
            self._ledger.grants.put(after.id, after)
            changes = steps.commit()
        self._write_power(changes)
        if why := self._power_failure(before, after):
            with steps.begin():
                row = self._ledger.grants.rows[before.id]
                self._ledger.grants.put(row.id, row._replace(by_operator=before.by_operator))
                changes = steps.commit(may_refuse=False)
            self._write_power(changes)
            raise Refusal(
                f"{before.label} keeps the settings that it had, since {why}; see the kernel's log, "
                "and look for another program that tunes its CPUs"
            )
        outcome = operator_tuning.outcome(before, after)
        if after != before:
            steps.event_log.add("tuned", outcome, after, level="warning")
        return after, outcome

    def _write_power(self, changes: Changes) -> None:
        self._steps.apply(changes)
        # An older kernel refuses one end of a range until the other is put back, which comes last.
        # This also writes a value that is on record already, and that another program has changed.
        self._steps.write_host(verify=True)

    def _power_failure(self, before: Grant, after: Grant) -> str:
        """Why the host does not have what has changed between these two. Other failures do not count."""
        failures = self._steps.applier.failures
        own = failures.get(after.id, "")
        if any(f"{name} cannot be set" in own for name in before.set_by_operator | after.set_by_operator):
            return own
        # A file that cannot be put back is listed by its path.
        written = power.wanted(self._environment.tree.host_root, before.tuning, 0, before.cpus)
        return next((failures[path] for path in written if path in failures), "")

    def _named(self, name: str) -> list[Grant]:
        return [grant for grant in self._ledger.grants.rows.values() if _fits(name, grant)]


def _fits(name: str, row: Grant | PluginLease) -> bool:
    """`name` is POD, NAMESPACE/POD, NAMESPACE/POD/CONTAINER, or the start of a container's id."""
    by_id = len(name) >= _SHORTEST_ID and row.id.startswith(name)
    return by_id or name in (row.pod, f"{row.namespace}/{row.pod}", f"{row.namespace}/{row.pod}/{row.name}")
