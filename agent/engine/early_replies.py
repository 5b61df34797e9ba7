"""Which events may send their reply before they are finished.

The reply has to be certain, and a kill right after it must lose nothing that the next agent does not make up
for.
"""

from agent.cgroups import quotas
from agent.engine import kernel_cpusets
from agent.engine.drift import DriftRepair
from agent.engine.pending_updates import update_for
from agent.engine.steps import Steps
from agent.placement.records import OCI, Grant
from agent.policy import tuning
from agent.policy.request import Request
from agent.state.transaction import Changes
from agent.workload import Container


def allowed_at_create(steps: Steps, drift: DriftRepair, container: Container, request: Request) -> bool:
    """A plain container is never refused and holds nothing, so adoption would give it the same grant."""
    environment, ledger = steps.environment, steps.ledger
    if container.pod.virtual or request != Request(request.size, wants=request.wants):
        return False
    # Its pod's cpuset may have to be widened first. After a kill, the OCI door would adopt it before NRI.
    if environment.tree.version == 1 or OCI in ledger.node_state.doors:
        return False
    # Its request may resize a named pool, or widen a local container.
    if environment.pools.named or ledger.grants.by_unit or ledger.has_changes:
        return False
    if ledger.grants.placed_in_pod(container.pod.uid):  # it may replace one that holds something
        return False
    may_need_updates = ledger.node_state.open_replies or drift.expects_updates
    return steps.is_applied and not (may_need_updates or steps.updates.any_pending(steps.plan))


def allowed_at_start(steps: Steps, drift: DriftRepair, container: Container, grant: Grant) -> bool:
    """Whether nothing has to be written before it runs, and nothing can refuse it."""
    if steps.ledger.has_changes or steps.applier.failures or not needs_only_its_cpuset(grant):
        return False
    if grant.needs_update or grant.needs_quota or not steps.is_applied:
        return False
    return _is_cgroup_right(steps, grant) and not drift.affects_others(container.pod)


def allowed_at_stop(changes: Changes) -> bool:
    """Anything else has to be put back while the container's cgroup exists."""
    return all(needs_only_its_cpuset(old) for old, _ in changes.grants if old)


def needs_only_its_cpuset(grant: Grant) -> bool:
    """Whether all else that bayplan does for it on the host is in place since its creation."""
    request = grant.request
    is_special = grant.virtual or grant.oci or request.pod_level or request.subscribed
    return not (is_special or request.left_to_runtime) and request.tuning == grant.tuning == tuning.NONE


def _is_cgroup_right(steps: Steps, grant: Grant) -> bool:
    plan, tree = steps.plan, steps.environment.tree
    cgroup = tree.innermost(grant.cgroup)
    if not tree.threads(cgroup, below=False):  # its pod may be a virtual one
        return False
    if grant.unthrottled and quotas.read(tree, cgroup).microseconds:
        return False
    if kernel_cpusets.difference(tree, grant, update_for(plan, grant)):
        return False
    return not kernel_cpusets.missing_cpus(tree, plan.pools, grant)
