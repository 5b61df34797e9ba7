"""Gives one grant a placement that meets its request, and puts it in the ledger."""

import contextlib
from collections.abc import Callable, Iterator

from agent.errors import Refusal
from agent.placement import named_pools, pod_level, pod_scope, shortfalls
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import (
    Grant,
)
from agent.policy.request import DevicePoolRequest
from agent.workload import Size

_UNKNOWN_TOTAL = Size()


def record(ledger: Ledger, grant: Grant) -> Grant:
    """Puts a grant in the ledger. Other pods lose their claims on its CPUs, but its own pod does not."""
    ledger.grants.put(grant.id, grant)
    ledger.claims.put(grant.container_key, None)
    if cpus := ledger.grants.cpus(grant.id):
        for key in [key for key, claimed in ledger.claims.cpus.items() if claimed & cpus]:
            claim = ledger.claims.rows[key]
            if claim.uid != grant.uid:
                order = tuple(cpu for cpu in claim.cpu_order if not cpus >> cpu & 1)
                keeps_any = order or claim.nodes or claim.devices
                ledger.claims.put(key, claim._replace(cpu_order=order) if keeps_any else None)
    if grant.request.pod_level:
        pod_level.follow(ledger, grant.uid)
        return ledger.grants.rows[grant.id]
    return grant


def placed(pools: Pools, ledger: Ledger, grant: Grant, pod_total: Size = _UNKNOWN_TOTAL) -> Grant:
    """The grant with a placement that meets its request, not yet in the ledger.

    Named pools give up their surplus only for a container that would be refused otherwise.
    """
    if grant.request.pinned and pools.named and (surplus := named_pools.surplus(pools, ledger)):
        with contextlib.suppress(Refusal), ledger.attempt():
            return _placed(pools, ledger, grant, pod_total)
        pools = pools._replace(surplus=surplus)
    return _placed(pools, ledger, grant, pod_total)


def _placed(pools: Pools, ledger: Ledger, grant: Grant, pod_total: Size) -> Grant:
    place = pod_scope.place if grant.request.pod_scoped else pod_scope.alone
    if not grant.request.picks:
        return shortfalls.recorded(pools, place(pools, ledger, grant, pod_total))
    for narrowed in _narrowed_pool_requests(ledger, grant):
        with contextlib.suppress(Refusal):
            grant = place(pools, ledger, _with_pool_requests(grant, narrowed), pod_total)
            break
    else:
        grant = place(pools, ledger, grant, pod_total)
    # Devices cannot change after creation, so the pools' other devices are not worth keeping.
    return shortfalls.recorded(pools, _with_pool_requests(grant, ()))


def placed_again(pools: Pools, ledger: Ledger, grant: Grant) -> Grant:
    """As `placed`, for a pinned container that is to have other CPUs, and no more than it had."""
    return pod_level.still_lacking(grant, placed(pools, ledger, grant))


def _with_pool_requests(grant: Grant, requests: tuple[DevicePoolRequest, ...]) -> Grant:
    request = grant.request._replace(picks=requests)
    return grant._replace(request=request)


def _narrowed_pool_requests(ledger: Ledger, grant: Grant) -> Iterator[tuple[DevicePoolRequest, ...]]:
    """The devices that it had before a restart, those that plugins prefer, then all unclaimed ones."""
    claims = ledger.claims.rows

    def only(wanted: Callable[[str], bool]) -> tuple[DevicePoolRequest, ...]:
        return tuple(
            pool._replace(members=tuple(each for each in pool.members if wanted(each.device.path)))
            for pool in grant.request.picks
        )

    if (own := claims.get(grant.container_key)) and own.devices:
        yield only(own.devices.__contains__)
    foreign = {path for claim in claims.values() if claim.uid != grant.uid for path in claim.devices}
    if any(pool.preferred for pool in grant.request.picks):
        preferred = {
            path for pool in grant.request.picks for path in pool.preferred or _paths(pool)
        } - foreign
        yield only(preferred.__contains__)
    if foreign:
        yield only(lambda path: path not in foreign)


def _paths(pool: DevicePoolRequest) -> Iterator[str]:
    return (each.device.path for each in pool.members)
