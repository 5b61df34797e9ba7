"""Resizes that no event has reported. The kernel shows them, since the runtime and the kubelet write cgroups.

A hook is not called for an update, and a pod's own resources can change without any of its containers.
Following a resize leaves updates pending.
"""

from collections.abc import Iterator

from agent.cgroups import sizes
from agent.cgroups.tree import Tree
from agent.engine import decide, pending_updates, pod_totals, quota_files
from agent.engine.steps import Steps
from agent.errors import Refusal
from agent.placement import cpu_requests
from agent.placement.ledger import Ledger
from agent.placement.records import Grant
from agent.problem import Problem, Reason
from agent.topology import cpulist
from agent.topology.machine import RAM
from agent.workload import Size


def follow_pods(steps: Steps) -> None:
    """For the pods with pod-level resources."""
    environment, ledger = steps.environment, steps.ledger
    for uid in list(ledger.grants.pod_level):
        if uid not in ledger.grants.pod_level:  # its last grant has expired meanwhile
            continue
        first = ledger.grants.in_pod(uid)[0]
        current = pod_totals.current(environment, ledger, first.container)
        if current.pod.total.millicpus == first.container.pod.total.millicpus:
            continue
        with steps.begin():
            decide.pod_resize(environment, ledger, current.pod)
            changes = steps.commit()
        steps.applier.widen_pod_cpusets(steps.plan, ledger.grants.in_pod(uid))
        steps.apply(changes)


def follow_containers(steps: Steps) -> None:
    """For the containers of the OCI door. Each has a transaction, so that one refusal stops no other."""
    environment, ledger, rows = steps.environment, steps.ledger, steps.ledger.grants.rows
    resized = [(grant, size) for grant in rows.values() if (size := _unseen_size(environment.tree, grant))]
    # One that shrinks may free the CPUs that another needs.
    resized.sort(key=lambda pair: pair[1].millicpus - pair[0].request.size.millicpus)
    for grant, size in resized:
        try:
            with steps.begin(memory=True):
                decide.past_resize(environment, ledger, grant.container, size)
                pending_updates.mark(
                    ledger, [grant.id] if grant.exclusive_cpus or rows[grant.id].exclusive_cpus else []
                )
                changes = steps.commit()
        except Refusal as refusal:
            steps.event_log.add(
                "refused", f"its resize cannot be followed: {refusal}", grant, level="warning"
            )
            continue
        steps.applier.widen_pod_cpusets(steps.plan, [rows[grant.id]])
        steps.apply(changes)


def _unseen_size(tree: Tree, grant: Grant) -> Size | None:
    layers = tree.layers(grant.cgroup) if quota_files.may_be_resized_unseen(grant) else []
    if not layers:
        return None
    had = size = grant.request.size
    if limit := quota_files.unseen_limit(tree, grant):
        size = _with_limit(size, limit)
    memory = sizes.memory_limit(tree, layers[-1])
    if RAM in had.memory and memory is not None and not sizes.is_rounded(memory, had.memory[RAM]):
        size = size.updated(Size(0, {RAM: memory}))
    return None if size == had else size


def _with_limit(size: Size, limit: int) -> Size:
    is_above_request = size.cpu_limit and limit > size.millicpus
    return size._replace(cpu_limit=limit) if is_above_request else size.updated(Size(limit))


def with_unfollowed_size(tree: Tree, grant: Grant) -> Grant:
    """For one that leaves its CPUs. If they could not follow a resize, only its quota shows its request."""
    if not (grant.unfollowed_resize and (limit := quota_files.current_limit(tree, grant))):
        return grant
    request = grant.request._replace(size=_with_limit(grant.request.size, limit))
    return grant._replace(request=request, unfollowed_resize="")


def problems(tree: Tree, ledger: Ledger) -> Iterator[Problem]:
    for grant in ledger.grants.on_exclusive_cpus():
        if grant.unfollowed_resize:
            cpus = cpulist.named("CPU", grant.exclusive_cpus)
            message = f"it was resized unseen, and still has {cpus}: {grant.unfollowed_resize}"
            yield Problem(Reason.RESIZE_NOT_FOLLOWED, message, "then resize or restart it", grant.label)
        elif limit := quota_files.unseen_limit(tree, grant):
            yield Problem(
                Reason.RESIZE_NOT_FOLLOWED,
                f"it was resized to {cpu_requests.in_cpus(limit)}, and still has "
                f"{cpulist.named('CPU', grant.exclusive_cpus)} and a quota",
                "`bayplan reconcile` follows the resize if it can, and else `bayplan history` says why not",
                grant.label,
            )
