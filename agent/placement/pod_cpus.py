"""How the pod CPUs follow the containers of a pod with pod-level resources. `pod_level` has the terms.

A function that raises Refusal may have changed the ledger; the caller rolls the event back.
"""

import contextlib
from collections.abc import Callable

from agent.errors import Refusal, counted
from agent.placement import pod_level
from agent.placement.ledger import Ledger
from agent.placement.placing import placed, record
from agent.placement.pools import Pools
from agent.placement.records import (
    Grant,
    Placement,
)
from agent.policy import resolve, settings, tuning
from agent.topology.machine import RAM
from agent.workload import Size

# Gets a running holder before and after its pod CPUs grow. It raises Refusal to keep them as they are.
GrowthCheck = Callable[[Grant, Grant], None]


def resize(pools: Pools, ledger: Ledger, uid: str, total: Size, check: GrowthCheck) -> None:
    """For a pod with pod-level resources."""
    pod_level.note_total(ledger, uid, total)
    _fit_pod_cpus(pools, ledger, ledger.grants.in_pod(uid), check)


def place(pools: Pools, ledger: Ledger, grant: Grant, total: Size, check: GrowthCheck | None) -> Grant:
    levels = (other.request.pod_level for other in ledger.grants.in_pod(grant.uid))
    has_new_total = any(level and level.millicpus != total.millicpus for level in levels)
    pod_level.note_total(ledger, grant.uid, total)
    grant = pod_level.entering(grant, total)
    others = [other for other in ledger.grants.in_pod(grant.uid) if other.id != grant.id]
    if not pod_level.can_share(grant.request):
        _free_pod_cpus(pools, ledger, [*others, grant])
        record(ledger, placed(pools, ledger, grant, total))
    elif (holder := pod_level.holder(others)) is None:
        record(ledger, _as_holder(pools, ledger, grant, others, total, check))
    else:
        _join(pools, ledger, grant, holder)
        if grant.cpus:  # it gives up its own, and must not be left with fewer
            _resize_pod_cpus(pools, ledger, ledger.grants.in_pod(grant.uid), check)
    if grant.before_resize or has_new_total or pod_level.can_share(grant.request):
        _fit_pod_cpus(pools, ledger, ledger.grants.in_pod(grant.uid), check)
    return ledger.grants.rows[grant.id]


def _with_pod_cpus(
    pools: Pools, ledger: Ledger, grant: Grant, count: int, total: Size, check: GrowthCheck | None
) -> Grant:
    """The grant as the holder of `count` pod CPUs, not yet in the ledger. Raises Refusal."""
    if count:
        holder = pod_level.lacking_none(grant)._replace(request=pod_level.with_count(grant.request, count))
    else:
        holder = pod_level.outside(grant, pod_level.NONE_LEFT)
    holder = placed(pools, ledger, holder, total)
    if running := ledger.grants.rows.get(grant.id):
        resolve.check_resizable(running.request, holder.request)
        if check and count > len(running.placement.cpu_order):
            check(running, holder)
    return holder


def _as_holder(
    pools: Pools, ledger: Ledger, grant: Grant, others: list[Grant], total: Size, check: GrowthCheck | None
) -> Grant:
    """For want of pod CPUs, a container is refused only if it holds some or is as large as its pod."""
    count = pod_level.count([each.request for each in (*others, grant)])
    try:
        with ledger.attempt():
            return _with_pod_cpus(pools, ledger, grant, count, total, check)
    except Refusal as refusal:
        if grant.cpus or grant.request.pinned or not count:
            raise
        shared = placed(pools, ledger, grant, total)
        return pod_level.lacking_pod_cpus(shared, f"it runs {pod_level.on_its_pool(shared.request)}", refusal)


def _join(pools: Pools, ledger: Ledger, grant: Grant, holder: Grant) -> None:
    """Tuning goes by the holder's request, so a tuned container takes over from one that is not."""
    request = pod_level.with_count(grant.request, holder.request.whole_cpus)
    unpinned = request._replace(wants=settings.SHARED, numa_scope="container")
    with_devices = placed(pools, ledger, grant._replace(request=unpinned))
    grant = with_devices._replace(request=request._replace(picks=()))
    if holder.request.tuned == tuning.NONE != request.tuned and not request.tuned.private:
        grant = pod_level.taken_over(holder, grant)
        ledger.grants.put(holder.id, holder._replace(placement=Placement(devices=holder.placement.devices)))
    record(ledger, grant)


def _free_pod_cpus(pools: Pools, ledger: Ledger, members: list[Grant]) -> None:
    """Takes from the pod CPUs what one of these containers is about to have by itself."""
    holder = pod_level.holder(members)
    if holder and pod_level.count([each.request for each in members]) <= holder.request.whole_cpus:
        _fit_pod_cpus(pools, ledger, members, None)


def _fit_pod_cpus(pools: Pools, ledger: Ledger, members: list[Grant], check: GrowthCheck | None) -> None:
    """Gives the holder what the pod's total leaves beside the CPUs of its other containers."""
    holder = pod_level.holder(members)
    if holder is None:
        _find_holder(pools, ledger, members, check)
        return
    try:
        with ledger.attempt():
            _resize_pod_cpus(pools, ledger, members, check)
    except Refusal as refusal:
        count = pod_level.count([each.request for each in members])
        fact = f"its pod has {counted(holder.request.whole_cpus, 'pod CPU')} in place of {count}"
        record(ledger, pod_level.lacking_pod_cpus(holder, fact, refusal))


def _resize_pod_cpus(pools: Pools, ledger: Ledger, members: list[Grant], check: GrowthCheck | None) -> None:
    """For a pod that has a holder. Raises Refusal."""
    holder, count = pod_level.holder(members), pod_level.count([each.request for each in members])
    assert holder
    if count == holder.request.whole_cpus:
        record(ledger, pod_level.lacking_none(holder))
    else:
        record(ledger, _with_pod_cpus(pools, ledger, holder, count, holder.container.pod.total, check))


def _find_holder(pools: Pools, ledger: Ledger, members: list[Grant], check: GrowthCheck | None) -> None:
    """For a pod whose total may leave pod CPUs now. A container that asks for tuning waits for a restart."""
    able = [grant for grant in members if pod_level.can_share(grant.request)]
    if not pod_level.count([grant.request for grant in members]):
        for grant in able:
            ledger.grants.put(grant.id, pod_level.lacking_none(grant))
    elif able and all(grant.request.tuning == tuning.NONE for grant in able):
        first = max(able, key=lambda grant: grant.request.size.memory.get(RAM, 0))
        others = [grant for grant in members if grant.id != first.id]
        with contextlib.suppress(Refusal):  # then the pod is listed as a problem
            record(ledger, _as_holder(pools, ledger, first, others, first.container.pod.total, check))


def leave(ledger: Ledger, holder: Grant) -> Grant:
    """For a holder that has been removed. Returns it with what it has not handed over."""
    successor = pod_level.successor(ledger.grants.in_pod(holder.uid))
    if successor is None:
        return holder
    record(ledger, pod_level.handed_over(holder, successor))
    return holder._replace(placement=Placement(devices=holder.placement.devices))
