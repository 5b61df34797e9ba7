"""The one list of what is wrong on this node. It is made when asked for, so an entry goes with its cause."""

from collections.abc import Collection, Iterator

from agent.engine import (
    crio_shared,
    kernel_cpusets,
    memory_check,
    pending_updates,
    refusal_problems,
    resizes,
    resource_counts,
    service_problems,
    tuning_problems,
    virtual_pods,
)
from agent.engine.host_tuning import failure_as_problem
from agent.engine.steps import Steps
from agent.hooks import bypass
from agent.host import conflicts, runtime_marks
from agent.placement import cpu_requests, hotplug, local_containers, named_pools, operator_moves, pod_level
from agent.placement.records import STARTED
from agent.plugins import health
from agent.plugins.manager import PluginManager
from agent.problem import Problem, Reason, merged

_CHECK_FIRMWARE = "check the firmware's tables, and that /sys is mounted"
_BYPASS_ON = Problem(
    Reason.BYPASS_ON,
    "bypass is on, so containers pass unchanged and unseen",
    "`bayplan bypass off` ends that",
)
_NOT_SYNCHRONIZED = Problem(
    Reason.NOT_SYNCHRONIZED,
    "no runtime has connected yet",
    "with NRI, check that it is on and bayplan-relay.service runs",
)


def problems(steps: Steps, plugins: PluginManager) -> list[Problem]:
    environment, ledger, pools = steps.environment, steps.ledger, steps.environment.pools
    found = [
        *_of_the_agent(steps),
        *look_for_drift(steps, steps.problem_file.content.drifted),
        *(failure_as_problem(ledger, key, why) for key, why in steps.applier.failures.items()),
        *(_missing_cpus(steps) if environment.applies else ()),
        *(virtual_pods.problems(environment.tree, steps.plan, ledger) if environment.applies else ()),
        *(_conflicts(steps) if environment.applies else ()),
        *runtime_marks.problems(environment.root),
        *(tuning_problems.problems(steps) if environment.applies else ()),
        *_unknown_to_systemd(steps),
        *crio_shared.problems(ledger),
        *_unmet(steps),
        *(resource_counts.problems(environment, ledger) if environment.applies else ()),
        *hotplug.problems(pools, ledger),
        *cpu_requests.problems(pools, ledger),
        *named_pools.problems(pools, ledger),
        *local_containers.problems(pools, ledger),
        *pod_level.problems(pools, ledger),
        *(resizes.problems(environment.tree, ledger) if environment.applies else ()),
        *operator_moves.problems(pools, ledger),
        *(memory_check.problems(environment, ledger) if environment.applies else ()),
        *health.problems(plugins),
        *(Problem(Reason.MACHINE_UNCLEAR, warning, _CHECK_FIRMWARE) for warning in pools.machine.warnings),
        *refusal_problems.loops(steps.problem_file, environment, ledger),
        *refusal_problems.at_restart(steps.problem_file, ledger),
    ]
    return list(merged(found, refusal_problems.restartable(steps.problem_file, ledger)))


def look_for_drift(steps: Steps, container_ids: Collection[str]) -> list[Problem]:
    """Reads these containers' cgroups. Those that have drifted are in the list until they are right again."""
    file, rows = steps.problem_file, steps.ledger.grants.rows
    found = {}
    for grant in (rows[key] for key in container_ids if key in rows):
        if grant.phase != STARTED or not steps.environment.applies:
            continue
        update = pending_updates.update_for(steps.plan, grant)
        if difference := kernel_cpusets.difference(steps.environment.tree, grant, update):
            remedy = "`bayplan reconcile` repairs that"
            found[grant.id] = Problem(Reason.CPUSET_DRIFTED, difference, remedy, grant.label)
    drifted = set(file.content.drifted).difference(container_ids).union(found)
    file.keep(file.content._replace(drifted=tuple(sorted(drifted))))
    return list(found.values())


def as_observed(found: list[Problem]) -> Iterator[Problem]:
    """An observing agent does nothing to a container, so its entries say what would be."""
    refused = {each.container for each in found if each.reason == Reason.REFUSAL_LOOP}
    for each in found:
        if not each.container:
            yield each
        elif each.reason == Reason.REFUSAL_LOOP or each.container not in refused:  # or it would not run
            yield each._replace(message=f"in apply mode, {each.message}")


def _of_the_agent(steps: Steps) -> Iterator[Problem]:
    paths = steps.environment.paths
    if error := steps.environment.source.problem:
        yield Problem(Reason.BAD_CONFIGURATION, error, "correct it, and run `bayplan config check`")
    yield from steps.store.checkpoint.problems
    yield from steps.door_problems.values()
    if bypass.is_on(paths.run_dir, paths.state_dir):
        yield _BYPASS_ON
    if not steps.ledger.node_state.synchronized:
        yield _NOT_SYNCHRONIZED
    yield from service_problems.of_the_relay(paths)
    yield from service_problems.of_the_publisher(steps.problem_file, steps.environment.config)
    yield from service_problems.of_the_poll(steps.environment.config)


def _conflicts(steps: Steps) -> Iterator[Problem]:
    kubelet = steps.environment.source.kubelet.current()
    yield from conflicts.managers(kubelet)
    if kubelet.running:
        yield from conflicts.unreadable(kubelet)
    for name, process in steps.environment.other_plugins.running().items():
        yield conflicts.plugin(name, f"process {process.pid}")


def _unknown_to_systemd(steps: Steps) -> Iterator[Problem]:
    for path, (record, why) in steps.systemd_failures.items():
        if steps.environment.undo.records.get(path) == record:
            message = f"systemd has not been told of {path}, and may undo or ignore it: {why}"
            yield Problem(
                Reason.HOST_WRITE_FAILED, message, "see `journalctl -b _PID=1`; bayplan tries again"
            )


def _unmet(steps: Steps) -> Iterator[Problem]:
    """Most grants lack nothing, and a full node has thousands. So each is worked out only once."""
    known, steps.grants_lacking_nothing = steps.grants_lacking_nothing, {}
    for key, grant in steps.ledger.grants.rows.items():
        unmet = () if known.get(key) is grant else grant.unmet
        if not unmet:
            steps.grants_lacking_nothing[key] = grant
        for each in unmet:
            yield Problem(each.reason, each.message, each.remedy, grant.label, grant.since)


def _missing_cpus(steps: Steps) -> Iterator[Problem]:
    tree, pools = steps.environment.tree, steps.environment.pools
    for grant in steps.ledger.grants.pinned.values():
        if grant.is_steady and (problem := kernel_cpusets.missing_cpus(tree, pools, grant)):
            yield problem
