"""Which CPUs each named pool has. It grows at once, and shrinks only when it is empty or others need them.

A pool's need is what its members request, and at least its `min`. What it has beyond that is its surplus.
No pinned container is ever moved for a pool.
"""

from collections.abc import Collection, Iterator, Mapping

from agent.errors import Refusal, counted
from agent.placement import cores, cpu_requests, groups
from agent.placement.cpu_requests import in_cpus, whole_cpus
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import Grant, NamedPool, RestartClaim
from agent.policy import settings, tuning
from agent.policy.values import listed
from agent.problem import Problem, Reason
from agent.topology import cpulist
from agent.topology.cpulist import Mask

_NO_CPUS = NamedPool()


def requested(ledger: Ledger, name: str) -> int:
    """By its members together, in millicpus."""
    return ledger.grants.requested(groups.named_key(name))


def _for_members(ledger: Ledger, name: str) -> int:
    return max(whole_cpus(requested(ledger, name)), name in ledger.grants.by_named_pool)


def _need(pools: Pools, ledger: Ledger, name: str) -> int:
    return max(pools.named[name].least, _for_members(ledger, name))


def _order(ledger: Ledger, name: str) -> tuple[int, ...]:
    return ledger.named_pools.rows.get(name, _NO_CPUS).cpu_order


def _put(pools: Pools, ledger: Ledger, name: str, order: tuple[int, ...]) -> None:
    if name not in ledger.grants.by_named_pool:
        row = NamedPool(order)
    else:
        is_too_small = not order or requested(ledger, name) > 1000 * len(order)
        row = NamedPool(order, is_too_small, pools.named[name].tuning)
    ledger.named_pools.put(name, row)


def _usable(pools: Pools, ledger: Ledger, name: str) -> Mask:
    """The CPUs that it may have, whether or not another pool has them now."""
    return pools.ordinary & ~ledger.grants.held & (pools.named[name].cpus or ~pools.fixed)


def _surplus(pools: Pools, ledger: Ledger, name: str) -> tuple[int, ...]:
    return _order(ledger, name)[_need(pools, ledger, name) :]


def surplus(pools: Pools, ledger: Ledger) -> Mask:
    """Of all pools. A container may be pinned there, and `settle` then takes those CPUs from the pool."""
    return cpulist.of(cpu for name in pools.named for cpu in _surplus(pools, ledger, name))


# Following the requests and the configuration


def settle(pools: Pools, ledger: Ledger) -> None:
    """Gives each pool what it needs, as far as the shared containers can spare it."""
    for name in ledger.named_pools.rows.keys() - pools.named.keys():
        ledger.named_pools.put(name, None)
    for name in pools.named:
        _put(pools, ledger, name, _kept(pools, ledger, name))
    for name in pools.named:
        if len(_order(ledger, name)) < _wanted(pools, ledger, name):
            _grow(pools, ledger, name)
    if pools.named:
        _give_to_shared_pool(pools, ledger)


def _kept(pools: Pools, ledger: Ledger, name: str) -> tuple[int, ...]:
    configured, order = pools.named[name], _order(ledger, name)
    if lost := ledger.named_pools.cpus(name) & ~_usable(pools, ledger, name):
        order = tuple(cpu for cpu in order if not lost >> cpu & 1)
    if name not in ledger.grants.by_named_pool:
        order = cores.first_cores(pools.machine, order, configured.least)
    # A max that has been lowered takes nothing that running members have requested.
    return order[: max(configured.max, _need(pools, ledger, name))] if configured.max else order


def _wanted(pools: Pools, ledger: Ledger, name: str) -> int:
    need = _need(pools, ledger, name)
    return min(need, pools.named[name].most or need)


def _spare(pools: Pools, ledger: Ledger, for_pool: str = "") -> int:
    """How many CPUs the shared pool has beyond what it must keep. Below zero, it has too few."""
    needed = whole_cpus(cpu_requests.of_shared_pool(pools, ledger, without_pool=for_pool))
    return (pools.ordinary & ~ledger.taken).bit_count() - max(needed, pools.min_shared)


def awaited_claims(ledger: Ledger) -> dict[str, RestartClaim]:
    """Those of the pinned containers that are likely to restart, which a pool leaves their CPUs.

    If its pod has created another container since it stopped, it is taken for an init container that is done.
    """
    return {
        key: claim
        for key, claim in ledger.claims.rows.items()
        if claim.name and claim.cpu_order
        if not any(grant.since > claim.since for grant in ledger.grants.in_pod(claim.uid))
    }


def _claimed(pools: Pools, ledger: Ledger) -> Mask:
    """The shared CPUs of those claims."""
    return (
        cpulist.union(claim.cpus for claim in awaited_claims(ledger).values())
        & pools.ordinary
        & ~ledger.taken
    )


def _grow(pools: Pools, ledger: Ledger, name: str) -> None:
    """Out of the shared pool. Only if that cannot spare enough do the other pools give up their surplus.

    Claimed CPUs count as pinned.
    """
    wanted, claimed = _wanted(pools, ledger, name), _claimed(pools, ledger)
    missing = wanted - len(_order(ledger, name))
    if fixed := pools.named[name].cpus:
        missing = (fixed & pools.ordinary & ~ledger.taken & ~claimed).bit_count()
    _release(pools, ledger, missing + claimed.bit_count() - _spare(pools, ledger, name))
    claimed = _claimed(pools, ledger)
    _add(pools, ledger, name, ~claimed, size=wanted, spare=_spare(pools, ledger, name) - claimed.bit_count())


def _add(pools: Pools, ledger: Ledger, name: str, among: Mask, *, size: int, spare: int) -> None:
    """Adds up to `spare` shared CPUs of those in `among`, until it has `size`, rounded up to whole cores."""
    order, most = _order(ledger, name), pools.named[name].most
    added = cores.nearest(
        pools.machine,
        own=cpulist.of(order),
        free=among & _usable(pools, ledger, name) & ~ledger.taken & ~_chosen_by_users(ledger),
        count=size - len(order),
        room=most,
        last=cpulist.union(ledger.claims.cpus.values()) | pools.pinned_last,
    )
    if most:
        spare = min(spare, max(most, size) - len(order))
    _put(pools, ledger, name, order + added[: max(spare, 0)])


def _chosen_by_users(ledger: Ledger) -> Mask:
    return cpulist.union(grant.request.named_cpus for grant in ledger.grants.with_named_cpus.values())


def _release(pools: Pools, ledger: Ledger, count: int) -> None:
    """Takes `count` CPUs of the pools' surplus, or all of it. A core is split only if that is needed."""
    for by_cores in True, False:
        for name in pools.named if count > 0 else ():
            order, need = _order(ledger, name), _need(pools, ledger, name)
            kept = order[: max(len(order) - count, need)]
            if by_cores:
                without_last = cores.without_last_cores(pools.machine, order, max(count, 0))
                kept = max(without_last, cores.first_cores(pools.machine, order, need), key=len)
            count -= len(order) - len(kept)
            _put(pools, ledger, name, kept)


def _give_to_shared_pool(pools: Pools, ledger: Ledger) -> None:
    _release(pools, ledger, -_spare(pools, ledger))
    if ledger.named_pools.taken and not pools.ordinary & ~ledger.taken:  # CPUs have gone offline
        largest = max(pools.named, key=lambda name: len(_order(ledger, name)))
        _put(pools, ledger, largest, _order(ledger, largest)[:-1])


# Joining


def take_back(pools: Pools, ledger: Ledger, name: str, former: Mask) -> None:
    """For a member's restart, before `settle`. `former` are the CPUs that its pool had when it stopped.

    Neither the shared containers' requests nor a `max` that has been lowered stand in its way.
    """
    if name not in pools.named:
        return
    claimed = _claimed(pools, ledger)
    spare = (pools.ordinary & ~ledger.taken & ~claimed).bit_count() - max(pools.min_shared, 1)
    size = min(_for_members(ledger, name), former.bit_count())
    _add(pools, ledger, name, former & ~claimed, size=size, spare=spare)


def admit(pools: Pools, ledger: Ledger, grant: Grant, earlier: Grant | None, *, is_restart: bool) -> None:
    """After `settle`. Raises Refusal if the pool has no room for one that has joined it or has grown.

    `earlier` is its grant before a resize. Claimed CPUs are taken only if it would be refused otherwise.
    """
    name, own = grant.request.named_pool, groups.needs_of_pool(grant)
    had = groups.needs_of_pool(earlier) if earlier and earlier.request.named_pool else 0
    if name not in pools.named or (own <= had and (earlier or _order(ledger, name))):
        return
    configured, total, rows = pools.named[name], requested(ledger, name), ledger.named_pools.rows
    asks = f"it requests {in_cpus(own)} of pool {name}"
    if total > own:
        asks += f", whose other members request {in_cpus(total - own)}"
    if 0 < 1000 * configured.most < total and (rows[name].widened or not is_restart):
        key = f"cpu_pools.{name}.{'cpus' if configured.cpus else 'max'}"
        limit = counted(configured.most, "CPU")
        raise Refusal(f"{asks}, but the pool may have only {limit}; request less, or raise {key}")
    for among in (~_claimed(pools, ledger), pools.ordinary) if rows[name].widened else ():
        size = _for_members(ledger, name)
        spare = min(_spare(pools, ledger, name), size - len(_order(ledger, name)))
        _add(pools, ledger, name, among, size=size, spare=spare)
    if rows[name].widened:
        raise Refusal(
            f"{asks}, but the pool can have only {counted(len(_order(ledger, name)), 'CPU')}, since "
            f"{_why_short(pools, ledger, name)}; request less, or move pods off this node"
        )


def _why_short(pools: Pools, ledger: Ledger, name: str) -> str:
    fixed, spare = pools.named[name].cpus, _spare(pools, ledger, name)
    causes = {
        "offline": fixed & ~pools.machine.online,
        "pinned": fixed & ledger.grants.held,
        "reserved": fixed & pools.reserved,
        "isolated or not for pods": fixed & ~pools.ordinary,
    }
    if spare > 0:
        shared = _usable(pools, ledger, name) & ~ledger.taken
        for grant in ledger.grants.with_named_cpus.values():
            causes[f"in the --cpuset-cpus of {grant.label}"] = shared & grant.request.named_cpus
        causes["kept for the restart of a pinned container"] = _claimed(pools, ledger)
    for state, cpus in causes.items():
        if cpus:
            return f"{cpulist.named('CPU', cpus)} {'is' if cpus.bit_count() == 1 else 'are'} {state}"
    requests = in_cpus(cpu_requests.of_shared_pool(pools, ledger, without_pool=name))
    return f"the shared containers request {requests}, and cpu.min_shared = {pools.min_shared}"


# Adoption


def adopt(
    pools: Pools,
    ledger: Ledger,
    found: Mapping[str, Mask],
    of_others: Collection[Mask],
    recorded: Mapping[str, tuple[int, ...]],
) -> None:
    """Gives the pools the CPUs that they are found to have, so that nobody has to move.

    `found` are the cpusets of the containers that have just been adopted, by id. `of_others` are those that
    the shared pool is known to have. An empty one stands for all CPUs. `recorded` is what an earlier agent
    has left of the pools. The cpusets do not show which empty pool has a CPU, or which CPUs are the newest.
    """
    for name in [name for name in pools.named if name in recorded and name not in ledger.named_pools.rows]:
        free = _usable(pools, ledger, name) & ~ledger.taken
        _put(pools, ledger, name, tuple(cpu for cpu in recorded[name] if free >> cpu & 1))
    members = ledger.grants.by_named_pool
    is_member = {key for ids in members.values() for key in ids}
    others = [*of_others, *(cpus for key, cpus in found.items() if key not in is_member)]
    in_use = cpulist.union(others)
    for name in pools.named:
        if name in recorded or name not in members or not members[name].keys() <= found.keys():
            continue
        of_other_pools = ledger.named_pools.taken & ~ledger.named_pools.cpus(name)
        usable = _usable(pools, ledger, name) & ~in_use & ~of_other_pools
        cpus = cpulist.union(found[key] for key in members[name]) & usable
        if cpus and pools.ordinary & ~ledger.taken & ~cpus:  # else they have run on the shared pool
            _put(pools, ledger, name, cores.in_order(pools.machine, cpus))
    if ledger.node_state.synchronized or not all(others):
        return
    for name in pools.named:  # what nobody runs on has been an empty pool's
        if name not in ledger.named_pools.rows:
            spare = (pools.ordinary & ~ledger.taken).bit_count() - 1
            _add(pools, ledger, name, ~in_use, size=_wanted(pools, ledger, name), spare=spare)


# In words


def reasons(pools: Pools, ledger: Ledger, grant: Grant) -> Iterator[str]:
    """For `explain` of a member. `problems` says what it lacks."""
    name, cpus = grant.request.named_pool, cpulist.render(ledger.plan(pools).cpuset(grant))
    yield f"it is a member of pool {name}, and runs on CPUs {cpus} now"
    if not (configured := pools.named.get(name)):
        return
    members = counted(len(ledger.grants.by_named_pool[name]), "member")
    if configured.cpus:
        size = f"is fixed to {cpulist.named('CPU', configured.cpus)}"
    else:
        size = (
            f"follows the requests, from {counted(configured.min, 'CPU')} to {configured.max or 'any number'}"
        )
    yield f"the pool {size}, and has {members} with requests of {in_cpus(requested(ledger, name))}"
    if configured.tuning != tuning.NONE:
        words = (
            f"{settings.public_name(key)}={value}" for key, value in settings.shown(configured.tuning).items()
        )
        yield f"the pool's CPUs have {listed(words, 'and')}, from the profiles that name it"


def problems(pools: Pools, ledger: Ledger) -> Iterator[Problem]:
    for name, members in ledger.grants.by_named_pool.items():
        if found := _of_members(pools, ledger, name):
            yield from (found._replace(container=grant.label) for grant in members.values())
    for name in ledger.named_pools.rows:
        if name in pools.named:
            yield from _of_size(pools, ledger, name)


def _of_members(pools: Pools, ledger: Ledger, name: str) -> Problem | None:
    if name not in pools.named:
        return Problem(
            Reason.SETTING_SKIPPED,
            f"it runs on the shared pool, since the configuration has no pool {name}",
            f"add [cpu_pools.{name}], or create its pod without it",
        )
    if not ledger.named_pools.rows.get(name, _NO_CPUS).widened:
        return None
    return Problem(
        Reason.GROUP_WIDENED,
        f"it runs on the shared pool too, since pool {name} has {counted(len(_order(ledger, name)), 'CPU')} "
        f"for requests of {in_cpus(requested(ledger, name))}",
        "it returns when there is room; move pods off this node",
    )


def _of_size(pools: Pools, ledger: Ledger, name: str) -> Iterator[Problem]:
    configured, count = pools.named[name], len(_order(ledger, name))
    has = f"pool {name} has {counted(count, 'CPU')}"
    if count < configured.least:
        message = f"{has} in place of {configured.least}, since {_why_short(pools, ledger, name)}"
        remedy = "it gets them when they are free; move pods off this node, or change the pool"
        yield Problem(Reason.POOL_SIZE_WRONG, message, remedy)
    elif 0 < configured.max < count:
        message = f"{has}, which is above its max of {configured.max}, since its members have requested them"
        yield Problem(Reason.POOL_SIZE_WRONG, message, "it shrinks as they end; delete some, or raise max")
