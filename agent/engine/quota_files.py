"""What the quota files of pods and containers should hold, where that is not the kubelet's value."""

from agent.cgroups import quotas
from agent.cgroups.tree import CPUS, Tree
from agent.placement import pod_level
from agent.placement.ledger import Ledger
from agent.placement.records import STARTED, Grant


def of_pods(tree: Tree, ledger: Ledger) -> dict[str, str]:
    """A pod with a pinned container has no quota, as long as its containers' CPUs and quotas bound it."""
    grants = ledger.grants
    unbounded = {
        uid
        for uid in grants.pod_level
        if pod_level.needs_pod_quota(grants.in_pod(uid))
        or any(_has_yet_to_leave_pool(tree, ledger, grant) for grant in grants.in_pod(uid))
    }
    return {
        tree.file(grant.pod_cgroup, tree.quota_file): quotas.none(tree)
        for grant in grants.pinned.values()
        if grant.pod_cgroup and not grant.keeps_quota and grant.uid not in unbounded
    }


def of_containers(tree: Tree, ledger: Ledger) -> dict[str, str]:
    """Neither a hook nor, under crun, an update can have the runtime lift a container's own quota."""
    grants, values = ledger.grants, {}
    for grant in (*grants.on_exclusive_cpus(), *(grants.rows[key] for key in grants.needing_quota)):
        if grant.phase != STARTED or _has_yet_to_leave_pool(tree, ledger, grant):
            continue
        # The quota of a resize stays until that has been followed, since nothing else shows the resize.
        lifted = grant.unthrottled and not unseen_limit(tree, grant)
        limit = grant.limit_to_give_back
        for layer in tree.layers(grant.cgroup) if lifted or limit else ():
            value = quotas.none(tree) if lifted else quotas.given_back(tree, layer, limit)
            values[tree.file(layer, tree.quota_file)] = value
    return values


def _has_yet_to_leave_pool(tree: Tree, ledger: Ledger, grant: Grant) -> bool:
    """The reply that moves it to exclusive CPUs may be discarded. Until it is there, only quotas bound it."""
    is_moving = grant.before_resize or grant.needs_update or grant.id in ledger.node_state.unconfirmed
    layers = tree.layers(grant.cgroup) if is_moving and grant.placement.is_exclusive else []
    if not (layers and quotas.read(tree, layers[-1]).microseconds):
        return False
    listed = tree.mask(layers[-1], CPUS) or tree.mask(grant.cgroup, CPUS)
    return bool(listed & ~grant.exclusive_cpus)


def current_limit(tree: Tree, grant: Grant) -> int:
    """The millicpus of the container's quota in the kernel. Zero if it has none, or no cgroup."""
    layers = tree.layers(grant.cgroup)
    return quotas.read(tree, layers[-1]).millicpus if layers else 0


def unseen_limit(tree: Tree, grant: Grant) -> int:
    """The millicpus of a quota that only a resize can have given the container. Zero if there is none."""
    if not may_be_resized_unseen(grant):
        return 0
    limit = current_limit(tree, grant)
    return limit if abs(limit - grant.request.size.quota_millicpus) > 1 else 0


def may_be_resized_unseen(grant: Grant) -> bool:
    """Only in a Guaranteed pod does a limit say what a container requests."""
    runs_unchanged = grant.phase == STARTED and not grant.before_resize
    return grant.oci and grant.request.guaranteed and runs_unchanged and not grant.virtual
