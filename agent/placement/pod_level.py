"""Pod-level resources: the pod holds its CPUs once, and its containers share them.

The runtime shows shares and limits, not the manifest. The kubelet gives a container that has no CPU limit the
pod's, and shares to match if it has no request either. So in such a pod the containers seem to request more
than the pod does, or have a limit above their request although the pod is Guaranteed.

A container that is Guaranteed whole CPUs by itself gets its own, as in any pod. The rest of the pod's total
are the pod CPUs. One container, the holder, has them in its grant, and the others follow it.
"""

from collections.abc import Iterator, Sequence

from agent.errors import Refusal, counted
from agent.placement import cpu_requests, memory, shortfalls
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import Grant, Placement, Why
from agent.policy import settings, tuning
from agent.policy.request import PodLevel, Request
from agent.problem import Problem, Reason, Unmet
from agent.topology import cpulist
from agent.topology.machine import RAM
from agent.workload import Size

NONE_LEFT = "its pod's resources leave no whole CPUs for it to share"

_IN_PARTITION = "another container has its pod's CPUs in a partition, which cannot be shared"
_NOT_BOUND = "its memory is not bound, since it needs other memory than container"
_SAY_NOT_PINNED = Reason.POD_CPUS_MISSING, Reason.NEEDS_RESTART
_OWN_RESOURCES = "give each container its own CPU request and limit"


def is_shown_by(sizes: Sequence[Size], total: int, *, guaranteed: bool) -> bool:
    """Whether containers of these sizes, running together, prove that their pod has pod-level resources."""
    if not total:
        return False
    requests = [size.millicpus for size in sizes]
    if not guaranteed:
        return sum(requests) > total
    return any(size.cpu_limit for size in sizes) or (sum(requests) > total and max(requests) == total)


def applies(ledger: Ledger, grant: Grant, total: Size) -> bool:
    """For a grant that is new or being resized."""
    if grant.uid in ledger.grants.pod_level:
        return True
    # The kubelet resizes a pod and its containers one by one, so their sizes prove nothing meanwhile.
    others = [] if grant.before_resize else ledger.grants.in_pod(grant.uid)
    sizes = [grant.request.size, *(other.request.size for other in others)]
    return is_shown_by(sizes, total.millicpus, guaranteed=grant.request.guaranteed)


def with_total(request: Request, total: Size) -> Request:
    if request.pod_level:
        return request._replace(pod_level=request.pod_level._replace(millicpus=total.millicpus))
    level = PodLevel(total.millicpus, total.memory.get(RAM, 0))
    if request.pinned and request.size.millicpus == total.millicpus:  # its CPUs are the pod's
        level = level._replace(cpus=request.whole_cpus)
    return request._replace(pod_level=level)


def entering(grant: Grant, total: Size) -> Grant:
    """For one that is new or being resized. The kubelet grows a pod first, and shrinks it last."""
    request = with_total(grant.request, total)
    sizes = [request.size, *([grant.before_resize.size] if grant.before_resize else [])]
    has_pods_limit = any(size.quota_millicpus == total.millicpus for size in sizes)
    if request.pinned and has_pods_limit:
        request = with_count(request, request.whole_cpus)
    return grant._replace(request=request)


def note_total(ledger: Ledger, uid: str, total: Size) -> None:
    for grant in ledger.grants.in_pod(uid):
        ledger.grants.put(grant.id, grant._replace(request=with_total(grant.request, total)))


def with_count(request: Request, cpus: int) -> Request:
    if cpus and request.kept_shared == NONE_LEFT:
        request = request._replace(kept_shared="")
    assert request.pod_level
    return request._replace(pod_level=request.pod_level._replace(cpus=cpus))


def sharing(request: Request, cpus: int, cause: str = NONE_LEFT) -> Request:
    """With no pod CPUs to share, a container that only seems to request whole CPUs does not get those."""
    request = with_count(request, cpus)
    return request.demoted(cause) if request.pinned and not cpus else request


def can_share(request: Request) -> bool:
    """Whether the pod CPUs are the place for this container."""
    level = request.pod_level
    if not (level and request.guaranteed and request.wants in settings.PINNED):
        return False
    if request.kept_shared:
        return request.kept_shared == NONE_LEFT
    return bool(level.cpus) or not request.pinned


def count(requests: Sequence[Request]) -> int:
    """How many pod CPUs a pod with these containers has."""
    total = max(request.pod_level.millicpus for request in requests if request.pod_level)
    whole, fraction = divmod(total, 1000)
    if fraction and not any(request.plus_shared for request in requests):
        return 0
    return max(whole - sum(_needs_apart(request) for request in requests), 0)


def _needs_apart(request: Request) -> int:
    """The CPUs of its own, or those of the shared pool for one that is kept there."""
    if can_share(request) or request.kept_shared == _IN_PARTITION:
        return 0
    if request.kept_shared:
        return -(-request.size.millicpus // 1000)
    return request.whole_cpus if request.pinned else 0


def holder(members: Sequence[Grant]) -> Grant | None:
    """Under release 0.1.0 each container took the pod's total. All but the first keep it until they end."""
    holders = [grant for grant in members if grant.placement.cpu_order and can_share(grant.request)]
    return min(holders, key=lambda grant: (grant.since, grant.id), default=None)


def outside(grant: Grant, cause: str) -> Grant:
    """A container that could share pod CPUs, on the shared pool instead."""
    request = sharing(grant.request, 0, cause)
    return grant._replace(request=request, placement=Placement(devices=grant.placement.devices), why=Why())


def on_its_pool(request: Request) -> str:
    return f"in pool {request.named_pool}" if request.named_pool else "on the shared pool"


def lacking_pod_cpus(grant: Grant, fact: str, refusal: Refusal) -> Grant:
    why = lacking_none(grant).why
    unmet = Unmet(Reason.POD_CPUS_MISSING, f"{fact}: {refusal}", "then restart it")
    return grant._replace(why=why._replace(unmet=(*why.unmet, unmet)))


def lacking_none(grant: Grant) -> Grant:
    unmet = tuple(each for each in grant.why.unmet if each.reason != Reason.POD_CPUS_MISSING)
    return grant._replace(why=grant.why._replace(unmet=unmet))


def still_lacking(before: Grant, after: Grant) -> Grant:
    missing = tuple(each for each in before.why.unmet if each.reason == Reason.POD_CPUS_MISSING)
    return after._replace(why=after.why._replace(unmet=(*after.why.unmet, *missing)))


def follow(ledger: Ledger, uid: str) -> None:
    """Puts a pod's other containers where its holder is."""
    members = ledger.grants.in_pod(uid)
    held_by = holder(members)
    for grant in members:
        if grant.placement.cpu_order or not can_share(grant.request):
            continue
        if held_by and not held_by.request.tuned.private:
            ledger.grants.put(grant.id, _following(grant, held_by))
        elif held_by:
            ledger.grants.put(grant.id, outside(grant, _IN_PARTITION))
        elif grant.request.pinned:
            ledger.grants.put(grant.id, outside(grant, NONE_LEFT))


def _following(grant: Grant, held_by: Grant) -> Grant:
    theirs = held_by.placement
    request = with_count(grant.request, held_by.request.whole_cpus)
    if request.tuned not in (tuning.NONE, held_by.request.tuned):
        message = f"its tuning was skipped, since it shares its pod's CPUs with container {held_by.name}"
        request = request._replace(tuning=tuning.NONE).lacking(
            Unmet(Reason.SETTING_SKIPPED, message, _OWN_RESOURCES)
        )
    cpus = held_by.cpus & ~theirs.lost
    placement = Placement(
        pod_cpus=cpus & ~theirs.idle_siblings or cpus,
        mems=theirs.mems if _has_room_with(grant, held_by) else 0,
        devices=grant.placement.devices,
    )
    why = Why()
    if request.bind_memory and memory.asks_for_binding(request) and not placement.mems:
        message = f"{_NOT_BOUND} {held_by.name}"
        why = Why(unmet=(Unmet(Reason.SETTING_SKIPPED, message, _OWN_RESOURCES),))
    return grant._replace(request=request, placement=placement, why=why)


def _has_room_with(grant: Grant, held_by: Grant) -> bool:
    """The holder's nodes were chosen for one limit. Where that is the pod's, it covers the others too."""
    own, theirs = grant.request, held_by.request
    assert theirs.pod_level
    has_devices = grant.devices or any(not site.hint for site in own.sites)
    needs_other_nodes = own.unlisted_pages or own.size.memory.keys() - {RAM} or has_devices
    has_same_type = own.memory_type in ((), theirs.memory_type)
    charged = sum(held_by.placement.charges.get(RAM, {}).values())  # for a former holder, if it took over
    has_pods_limit = 0 < theirs.pod_level.memory <= max(theirs.size.memory.get(RAM, 0), charged)
    return has_pods_limit and has_same_type and own.bind_memory and not needs_other_nodes


def handed_over(former: Grant, successor: Grant) -> Grant:
    """Nothing moves: the successor runs on these CPUs already, and keeps its own memory nodes."""
    theirs, own = former.placement, successor.placement
    placement = theirs._replace(devices=own.devices)
    if not own.mems:
        placement = placement._replace(mems=0, preferred=0, charges={})
    of_cpus = [each for each in former.why.unmet if not each.message.startswith(_NOT_BOUND)]
    why = former.why._replace(notes=(), unmet=(*of_cpus, *successor.why.unmet))
    return successor._replace(placement=placement, why=why)


def taken_over(former: Grant, newcomer: Grant) -> Grant:
    """As `handed_over`, for one that has not been a follower. It keeps its tuning."""
    follower = _following(newcomer, former)
    return handed_over(former, follower._replace(request=newcomer.request))


def successor(members: Sequence[Grant]) -> Grant | None:
    """The follower that is to hold the pod CPUs next: a tuned one, a bound one, the one with most memory."""
    followers = [grant for grant in members if grant.request.pinned and not grant.cpus]

    def rank(grant: Grant) -> tuple[bool, bool, int, str]:
        is_untuned, limit = grant.request.tuned == tuning.NONE, grant.request.size.memory.get(RAM, 0)
        return is_untuned, not grant.placement.mems, -limit, grant.id

    return min(followers, key=rank, default=None)


def lacks_of_layout(pools: Pools, grant: Grant, held_by: Grant) -> list[Unmet]:
    """What the pod CPUs lack of a container's settings, since they were laid out by one container's."""
    cpus = Placement(held_by.placement.cpu_order, idle_siblings=held_by.placement.idle_siblings)

    def lacks(request: Request) -> list[Unmet]:
        on_them = grant._replace(request=with_count(request, len(cpus.cpu_order)), placement=cpus, why=Why())
        return list(shortfalls.recorded(pools, on_them).why.unmet)

    theirs, remedy = lacks(held_by.request), f"give the setting to the whole pod, or {_OWN_RESOURCES}"
    return [
        each if each in theirs else Unmet(Reason.SETTING_SKIPPED, each.message, remedy)
        for each in lacks(grant.request)
    ]


def _unlisted_lacks(pools: Pools, members: Sequence[Grant]) -> Iterator[Problem]:
    held_by = holder(members)
    if held_by is None or held_by.placement.lost:
        return
    listed = *held_by.unmet, *shortfalls.of_cores(pools.machine, held_by)  # `hotplug` lists the latter
    for grant in members:
        if (grant is held_by or grant.placement.pod_cpus) and not grant.request.is_sidecar:
            unlisted = [each for each in lacks_of_layout(pools, grant, held_by) if each not in listed]
            yield from (Problem(each.reason, each.message, each.remedy, grant.label) for each in unlisted)


def needs_pod_quota(members: Sequence[Grant]) -> bool:
    """Whether only the pod's own quota keeps these containers within the pod's limit."""
    levels = [grant.request.pod_level for grant in members if grant.request.pod_level]
    if not levels:
        return False
    held = sum(len(grant.placement.cpu_order) for grant in members if grant.placement.is_exclusive)
    most = 1000 * held + sum(_largest_limit(grant) for grant in members if not grant.placement.is_exclusive)
    return most > max(level.millicpus for level in levels)


def _largest_limit(grant: Grant) -> int:
    """It keeps its old quota until its resize has gone through."""
    sizes = [grant.request.size, *([grant.before_resize.size] if grant.before_resize else [])]
    return max(size.quota_millicpus for size in sizes)


def _misplaced(members: Sequence[Grant]) -> Iterator[Problem]:
    """The containers that are not where a restart would put them, unless their grants say so already."""
    held_by, left = holder(members), count([grant.request for grant in members])
    for grant in members:
        request, size = grant.request, grant.request.size
        if not (request.pod_level and request.guaranteed and request.wants in settings.PINNED):
            continue
        if request.pinnable and not can_share(request):  # it is to have CPUs of its own
            continue
        if grant.placement.is_exclusive:
            is_whole = size.millicpus % 1000 == 0 and not size.cpu_limit
            if is_whole and 0 < size.millicpus < request.pod_level.millicpus:
                message = "it requests whole CPUs by itself since a resize, and still shares its pod's"
                yield Problem(Reason.NEEDS_RESTART, message, "restart it to give it its own", grant.label)
            continue
        is_due = left > 0 if can_share(request) else request.pod_level.millicpus % 1000 == 0
        is_listed = any(each.reason in _SAY_NOT_PINNED for each in grant.unmet)
        if is_due and not is_listed and not (held_by and held_by.placement.lost):
            message = f"it runs {on_its_pool(request)}, and not on its pod's own CPUs"
            yield Problem(Reason.POD_CPUS_MISSING, message, f"restart it, or {_OWN_RESOURCES}", grant.label)


def problems(pools: Pools, ledger: Ledger) -> Iterator[Problem]:
    for uid in ledger.grants.pod_level:
        members = ledger.grants.in_pod(uid)
        held = cpulist.union(grant.cpus for grant in members)
        first = members[0]
        yield from _misplaced(members)
        yield from _unlisted_lacks(pools, members)
        if held and needs_pod_quota(members) and not any(g.has_no_limit or g.keeps_quota for g in members):
            assert first.request.pod_level
            total = cpu_requests.in_cpus(first.request.pod_level.millicpus)
            yield Problem(
                Reason.POD_QUOTA_KEPT,
                f"its pinned containers may be throttled: the pod keeps its quota of {total}, since its "
                f"containers can use more than that, with {counted(held.bit_count(), 'CPU')} pinned",
                f"create the pod again, with a whole number of CPUs, or {_OWN_RESOURCES}",
                f"{first.namespace}/{first.pod}",
            )
