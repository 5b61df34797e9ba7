"""How each event in a container's life changes the ledger. Duplicate, late and unknown events are harmless.

A function that raises Refusal may have changed the ledger; the caller rolls the event back.
"""

from collections.abc import Callable

from agent.errors import NoRoom, Refusal
from agent.placement import local_containers, named_pools, placing, pod_cpus, pod_level
from agent.placement.ledger import Ledger
from agent.placement.pod_cpus import GrowthCheck
from agent.placement.pools import Pools
from agent.placement.records import (
    CREATED,
    PROVISIONAL,
    RETURNED,
    BeforeResize,
    Grant,
    RestartClaim,
    Virtual,
)
from agent.policy import resolve, settings
from agent.policy.request import Request
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Container, Pod, Size

# Well past the two minutes after which the kubelet gives up on a call to the runtime.
PROVISIONAL_SECONDS = 300
# How long the CPUs of the previous boot are kept for their pods.
REBOOT_SECONDS = 3600


def new_grant(container: Container, request: Request, now: float) -> Grant:
    pod = container.pod
    return Grant(
        id=container.id,
        sandbox=pod.sandbox,
        uid=pod.uid,
        namespace=pod.namespace,
        pod=pod.name,
        name=container.name,
        cgroup=container.cgroup,
        pod_cgroup=pod.cgroup,
        request=request,
        since=now,
        oci=container.oci,
        gpus_by_hook=container.gpus_by_hook,
        virtual=Virtual(container.throttled) if pod.virtual else None,
        overhead=pod.overhead,
        had_quota=not request.pinned,
        has_no_limit=request.guaranteed and request.size.millicpus > 0 and not container.throttled,
    )


def create(
    pools: Pools,
    ledger: Ledger,
    container: Container,
    request: Request,
    now: float,
    check: GrowthCheck | None = None,
) -> Grant:
    settle(pools, ledger)
    grant = new_grant(container, request, now)
    if replaced := ledger.grants.by_container_key.get(grant.container_key):
        stop(ledger, replaced.id, now)
    return _place(pools, ledger, grant, container.pod.total, check)


def admit(
    pools: Pools,
    ledger: Ledger,
    container: Container,
    request: Request,
    now: float,
    check: GrowthCheck | None = None,
) -> Grant:
    """As `create`, but raises NoRoom if the container would fit without the other pods."""
    try:
        return create(pools, ledger, container, request, now, check)
    except Refusal as refusal:
        alone = Ledger()
        for grant in ledger.grants.in_pod(container.pod.uid):
            alone.grants.put(grant.id, grant)
        try:
            create(pools._replace(usable={}), alone, container, request, now)
        except Refusal:
            raise refusal from None
        raise NoRoom(*refusal.args) from None


def resize(
    pools: Pools,
    ledger: Ledger,
    grant: Grant,
    size: Size,
    pod_total: Size,
    named: tuple[Mask, Mask] = (0, 0),
    check: GrowthCheck | None = None,
    *,
    has_passed: bool = False,
) -> Grant:
    """`named` are the CPUs and memory nodes that its user has chosen anew.

    If the resize `has_passed`, a named pool that has no room for it is widened.
    """
    request = resolve.with_named(grant.request._replace(size=size), *named)
    resolve.check_resizable(grant.request, request)
    had_quota = grant.had_quota or not request.pinned
    before = BeforeResize(
        grant.request.size, grant.placement, grant.why, grant.request if any(named) else None
    )
    resized = grant._replace(request=request, before_resize=before, had_quota=had_quota)
    return _place(pools, ledger, resized, pod_total, check, has_passed=has_passed)


def cancel_resize(ledger: Ledger, grant: Grant) -> None:
    """Unless another container has been given the CPUs since. Then the resize has to stand."""
    before = grant.before_resize
    if not before:
        return
    request = before.request or grant.request._replace(size=before.size)
    restored = grant._replace(request=request, placement=before.placement, why=before.why, before_resize=None)
    if grant.request.shares_pod_cpus:  # those go by the pod's total, which the kubelet does not take back
        restored = restored._replace(placement=grant.placement, why=grant.why)
    held_by_others = ledger.grants.held & ~grant.cpus
    if not restored.cpus & held_by_others:
        placing.record(ledger, restored)


def advance(ledger: Ledger, grant: Grant, phase: str) -> None:
    """Sets the phase. A late "created" event does not take a started container back."""
    if phase != CREATED or grant.phase == PROVISIONAL:
        ledger.grants.put(grant.id, grant if grant.phase == phase else grant._replace(phase=phase))


def stop(ledger: Ledger, container_id: str, now: float, *, seen: bool = True) -> None:
    """`seen` is false where the container is only presumed gone, and may yet turn up."""
    if (grant := ledger.grants.rows.get(container_id)) is None:
        return
    ledger.grants.put(grant.id, None)
    if grant.request.shares_pod_cpus and grant.placement.cpu_order:
        grant = pod_cpus.leave(ledger, grant)
    name = grant.request.named_pool
    if grant.placement.holds_any or name:
        stopped = grant.id if seen else ""
        # A restart takes its former CPUs whatever others request. A first creation that has failed may not.
        has_had_cpus = grant.phase != PROVISIONAL or grant.why.basis == RETURNED
        cpu_order = grant.placement.cpu_order if has_had_cpus else ()
        claim = RestartClaim(grant.uid, grant.name, grant.sandbox, grant.pod_cgroup, cpu_order, now, stopped)
        devices = tuple(each.device.path for each in grant.placement.devices)
        pool_cpus = ledger.named_pools.cpus(name) if has_had_cpus else 0
        ledger.claims.put(grant.container_key, claim._replace(devices=devices, pool_cpus=pool_cpus))


def run_pod(ledger: Ledger, pod: Pod) -> None:
    """A pod's claims follow it to a new sandbox, so that removing the old one does not drop them."""
    for key, claim in list(ledger.claims.rows.items()):
        if claim.uid == pod.uid:
            ledger.claims.put(key, claim._replace(sandbox=pod.sandbox))


def stop_pod(ledger: Ledger, pod: Pod, now: float) -> None:
    for grant in [grant for grant in ledger.grants.rows.values() if grant.sandbox == pod.sandbox]:
        stop(ledger, grant.id, now)


def remove_pod(ledger: Ledger, pod: Pod, now: float) -> None:
    stop_pod(ledger, pod, now)
    drop_claims(ledger, lambda claim: claim.sandbox == pod.sandbox)


def drop_claims(ledger: Ledger, gone: Callable[[RestartClaim], bool]) -> None:
    for key in [key for key, claim in ledger.claims.rows.items() if gone(claim)]:
        ledger.claims.put(key, None)


def expire(ledger: Ledger, now: float) -> None:
    for grant in list(ledger.grants.provisional.values()):
        if now - grant.since > PROVISIONAL_SECONDS:
            stop(ledger, grant.id, now, seen=False)
    drop_claims(ledger, lambda claim: not claim.sandbox and now - claim.since > REBOOT_SECONDS)


def reboot(ledger: Ledger, boot: str, now: float) -> None:
    for container_id in list(ledger.grants.rows):
        stop(ledger, container_id, now, seen=False)
    for key, claim in list(ledger.claims.rows.items()):
        ledger.claims.put(key, claim._replace(sandbox="", since=now))
    for key in list(ledger.refusals.rows):  # their times mean nothing by this boot's clock
        ledger.refusals.put(key, None)
    for name in list(ledger.named_pools.rows):
        ledger.named_pools.put(name, None)
    ledger.forget_runtime()
    ledger.note(boot=boot, slices=())


def settle(pools: Pools, ledger: Ledger) -> list[str]:
    """Has named pools and local containers follow all that has changed. Returns the local ones that move."""
    if ledger.is_settled(pools):
        return []
    named_pools.settle(pools, ledger)
    moved = local_containers.settle(pools, ledger)
    ledger.note_settled(pools)
    return moved


def _place(
    pools: Pools,
    ledger: Ledger,
    grant: Grant,
    pod_total: Size,
    check: GrowthCheck | None,
    *,
    has_passed: bool = False,
) -> Grant:
    if grant.request.pool == settings.RESERVED and not pools.reserved:
        raise Refusal("it asks for the reserved CPUs, but this node has none; set cpu.reserved")
    if grant.request.named_cpus:
        _check_named_cpus(pools, ledger, grant)
    earlier, claim = ledger.grants.rows.get(grant.id), ledger.claims.rows.get(grant.container_key)
    if pod_level.applies(ledger, grant, pod_total):
        pod_cpus.place(pools, ledger, grant, pod_total, check)
    else:
        placing.record(ledger, placing.placed(pools, ledger, grant, pod_total))
    if ledger.grants.rows[grant.id].request.named_pool and not has_passed:
        join_pool(pools, ledger, grant.id, earlier, claim.pool_cpus if claim else 0)
    settle(pools, ledger)
    ledger.refusals.put(grant.container_key, None)
    return ledger.grants.rows[grant.id]


def join_pool(
    pools: Pools, ledger: Ledger, container_id: str, earlier: Grant | None, former: Mask = 0
) -> None:
    """Makes room for a member that is in the ledger, or raises Refusal.

    `earlier` is its grant before this event, and `former` are its pool's CPUs before its restart.
    """
    grant = ledger.grants.rows[container_id]
    if former:
        named_pools.take_back(pools, ledger, grant.request.named_pool, former)
    settle(pools, ledger)
    named_pools.admit(pools, ledger, grant, earlier, is_restart=bool(former))


def _check_named_cpus(pools: Pools, ledger: Ledger, grant: Grant) -> None:
    named = grant.request.named_cpus & ~grant.cpus
    owners = [(other.label, other.cpus) for other in ledger.grants.pinned.values()]
    owners += [(f"pool {name}", cpus) for name, cpus in ledger.plan(pools).named.items()]
    for owner, cpus in owners:
        if named & cpus:
            raise Refusal(
                f"its --cpuset-cpus name {cpulist.named('CPU', named & cpus)}, which {owner} has to itself; "
                f"choose among {cpulist.render(pools.shared(ledger.taken))}"
            )
