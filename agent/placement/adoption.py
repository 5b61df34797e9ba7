"""Takes in containers that exist without a grant. They are adopted as they stand, never moved."""

from collections.abc import Sequence

from agent.placement import lifecycle, pin
from agent.placement.ledger import CREATED, STARTED, Grant, Ledger, seat
from agent.placement.pools import Pools
from agent.policy import settings
from agent.policy.request import Request
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Container

Found = tuple[Container, Request]


def is_superseded(ledger: Ledger, container: Container) -> bool:
    """Whether an event about an unknown container is a late one, from before it stopped."""
    place = seat(container.pod.uid, container.name)
    claim = ledger.claims.rows.get(place)
    return place in ledger.grants.seated or bool(claim and claim.stopped == container.id)


def adopt(pools: Pools, ledger: Ledger, found: Sequence[Found], sharing: set[Mask], now: float) -> None:
    """`sharing` holds the cpusets that containers known to be shared have now."""
    sharing = sharing | {
        c.cpus for c, request in found if not request.whole_cpus or request.pool == settings.SHARED
    }
    # The surest cases go first, so that they win if two containers are on the same CPUs.
    for container, request in sorted(
        found, key=lambda f: (not f[0].running, f[0].throttled, not _is_exact(*f))
    ):
        grant = lifecycle.new_grant(container, request, now)
        grant = grant._replace(phase=STARTED if container.running else CREATED)
        if _looks_pinned(pools, ledger, container, request, sharing):
            grant = _pinned(pools, ledger, grant, container)
        elif request.pinned:
            note = "it started without exclusive CPUs and stays shared; restart it to pin it"
            grant = grant._replace(request=request._replace(wants=settings.SHARED, insists="", notes=(note,)))
        lifecycle.record(ledger, grant)


def _is_exact(container: Container, request: Request) -> bool:
    return container.cpus.bit_count() == request.whole_cpus


def _looks_pinned(
    pools: Pools, ledger: Ledger, found: Container, request: Request, sharing: set[Mask]
) -> bool:
    """A cpuset of the right size may be a shared pool that happens to be as large."""
    cpus, held = found.cpus, ledger.grants.held
    if (
        not cpus
        or not request.whole_cpus
        or cpus & held
        or request.pool in (settings.RESERVED, settings.UNTOUCHED)
    ):
        return False
    if pools.shared(held | cpus) & cpus:
        return False
    if _is_exact(found, request) and not found.throttled:
        return True
    if cpus == pools.shared(held) or not request.pinned:
        return False
    if _is_exact(found, request):
        return cpus not in sharing
    # Of the wrong size and with a quota, it is more likely an old shared pool, unless the pool is elsewhere.
    return not cpus & cpulist.union(sharing) and (any(sharing) or not found.throttled)


def _pinned(pools: Pools, ledger: Ledger, grant: Grant, found: Container) -> Grant:
    request = grant.request
    if not request.pinned:  # the configuration has changed since it was pinned
        grant = grant._replace(request=request._replace(wants=settings.EXCLUSIVE))
    return grant._replace(placement=pin.as_it_stands(pools, ledger, grant, found.cpus, found.mems))
