"""Measures what the NUMA nodes can really back, for a placement or for the containers that are bound already.

A node can back what is free or reclaimable on it, and what bound containers use of their charges there.
The page cache is in the first part, so it is left out of the second. Huge pages are counted for each pod,
since they stay in the pod's files when a container restarts.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from agent.cgroups import sizes, usage
from agent.engine import pending_updates
from agent.environment import Environment
from agent.placement import memory, pod_level, restart_claims, shortage
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import Grant, container_key
from agent.placement.shortage import Unmapped
from agent.policy import settings
from agent.policy.request import Request
from agent.problem import Problem
from agent.topology import available, cpulist
from agent.topology.machine import RAM
from agent.workload import Container


class Measured(NamedTuple):
    pools: Pools  # with `usable` for the kinds that were read, unless there is plenty
    unmapped: Unmapped
    is_known: bool = True  # the kernel has said what is free


def has_choice(environment: Environment) -> bool:
    """Whether binding could keep a container from any memory, on a machine that can be measured."""
    return environment.has_host and environment.pools.machine.host_memory_nodes.bit_count() > 1


def for_container(
    environment: Environment, ledger: Ledger, container: Container, request: Request
) -> Measured:
    """For a creation or a resize. What the container uses now does not count against it."""
    if not (request.binds_memory and has_choice(environment)):
        return Measured(environment.pools, {})
    limits = [request.size.memory, container.pod.total.memory if request.pod_scoped else {}]
    return _Meter(environment, ledger, container, request).measure(limits)


def unbound_if_unknown(
    environment: Environment, measured: Measured, container: Container, request: Request
) -> Request:
    """Leaves memory unbound where no nodes are known to be enough, unless a setting asks for binding."""
    if not (request.binds_memory and has_choice(environment)):
        return request
    if not measured.is_known:
        why = "the kernel does not say how much is free on each NUMA node"
    elif RAM not in request.size.memory and request.pinned:
        why = "it has no memory limit"
    elif _may_map_any_huge_pages(environment, container):
        why = "nothing limits the huge pages that it may map"
    else:
        return request
    if memory.asks_for_binding(request):
        return request
    note = f"its memory is not bound, since {why}; bind-memory.bayplan: on binds it all the same"
    return request._replace(bind_memory=False, notes=(*request.notes, note))


def _may_map_any_huge_pages(environment: Environment, container: Container) -> bool:
    tree = environment.tree
    kinds = environment.pools.capacity.keys() - {RAM} if tree.version and container.hides_huge_pages else ()
    return any(sizes.huge_page_limit(tree, container.pod.cgroup, kind) is None for kind in kinds)


def for_moves(environment: Environment, ledger: Ledger, grants: Iterable[Grant]) -> Pools:
    """For running containers that are to get other CPUs."""
    limits = [grant.request.size.memory for grant in grants if grant.request.binds_memory]
    if not (limits and has_choice(environment)):
        return environment.pools
    return _Meter(environment, ledger).measure(limits).pools


def for_running(environment: Environment, ledger: Ledger) -> Measured:
    if not (has_choice(environment) and _confined(environment, ledger)):
        return Measured(environment.pools, {})
    return _Meter(environment, ledger).measure([dict.fromkeys(environment.pools.capacity, 0)])


def is_due(environment: Environment, ledger: Ledger) -> bool:
    if recharged(environment, ledger.grants.all_placed()):
        return True
    measured = for_running(environment, ledger)
    return bool(shortage.to_widen(measured.pools, ledger, measured.unmapped))


def widen_short(ledger: Ledger, measured: Measured, own: str = "") -> list[Grant]:
    """In a transaction. Those that it returns need an update, but for `own`, whose reply carries it."""
    pools = measured.pools
    short = shortage.to_widen(pools, ledger, measured.unmapped)
    widened = [shortage.widen(pools, ledger, each) for each in short]
    for holder in [grant for grant in widened if grant.request.shares_pod_cpus]:
        pod_level.follow(ledger, holder.uid)
        widened += [grant for grant in ledger.grants.in_pod(holder.uid) if grant.placement.pod_cpus]
    pending_updates.mark(ledger, [grant.id for grant in widened if grant.id != own])
    return widened


def after_placing(ledger: Ledger, measured: Measured, own: str) -> Grant:
    """Widens those that the reading for `own` has shown to be short. Returns the grant of `own`."""
    if measured.unmapped or shortage.any_node_short(measured.pools, ledger):
        widen_short(ledger, measured, own)
    return ledger.grants.rows[own]


def recharged(environment: Environment, grants: Iterable[Grant]) -> list[Grant]:
    """Those whose huge pages are not where they are charged, with the charges put right."""
    found = []
    for grant in grants if has_choice(environment) else ():
        request, charges = grant.request, dict(grant.placement.charges)
        for kind, limit in request.size.memory.items() if request.binds_memory else ():
            if kind == RAM:
                continue
            cgroup = grant.pod_cgroup if request.unlisted_pages else grant.workload_cgroup
            if mapped := usage.huge_pages(environment.tree, cgroup, kind).by_node:
                charges[kind] = memory.following(charges.get(kind, {}), mapped, limit)
        if charges != grant.placement.charges:
            found.append(grant._replace(placement=grant.placement._replace(charges=charges)))
    return found


def problems(environment: Environment, ledger: Ledger) -> list[Problem]:
    if all(shortage.may_be_widened(environment.pools, grant) for grant in _confined(environment, ledger)):
        return []
    measured = for_running(environment, ledger)
    return list(shortage.problems(measured.pools, ledger, measured.unmapped))


def _confined(environment: Environment, ledger: Ledger) -> list[Grant]:
    return [grant for grant in ledger.grants.all_placed() if shortage.is_confined(environment.pools, grant)]


class _Meter:
    """One reading. `container` is the one that is being placed, if there is one."""

    def __init__(
        self,
        environment: Environment,
        ledger: Ledger,
        container: Container | None = None,
        request: Request | None = None,
    ) -> None:
        self._environment, self._pools, self._tree = environment, environment.pools, environment.tree
        self._ledger, self._container, self._request = ledger, container, request
        self._nodes = cpulist.members(self._pools.machine.host_memory_nodes)
        self._unmapped: dict[tuple[str, str], int] = {}

    def measure(self, limits: list[Mapping[str, int]]) -> Measured:
        """Memory is measured as exactly as the largest of `limits` needs, and only their huge pages are."""
        free, wanted = self._free_and_wanted(max(each.get(RAM, 0) for each in limits))
        usable = {}
        # With enough on every node, the charges alone decide a placement, as quickly as without a reading.
        if free and (self._container is None or _any_low(free, wanted, free)):
            usable[RAM] = self._with_use(free, wanted)
        for kind in self._pools.capacity:
            if kind != RAM and any(kind in each for each in limits):
                usable[kind] = self._huge_pages(kind)
        pools = self._pools._replace(usable=usable) if usable else self._pools
        return Measured(pools, self._unmapped, is_known=bool(free))

    def _free_and_wanted(self, need: int) -> tuple[dict[int, int], dict[int, int]]:
        """By node: the memory that is free or reclaimable, and how much it takes to have `need` left."""
        pools, grants, own = self._pools, self._ledger.grants, self._container
        free = available.memory(self._environment.root, self._nodes)
        capacity = pools.machine.capacity[RAM]
        whole = sum(capacity.values()) or 1
        charged = grants.charged.get(RAM, {})
        promised = restart_claims.promised(self._ledger, own.pod.uid if own else "").get(RAM, {})
        wanted = {}
        for node in free:
            free[node] -= self._environment.memory_kept_free * capacity[node] // whole
            taken = charged.get(node, 0) + promised.get(node, 0)
            wanted[node] = need + taken + memory.margin(pools, RAM, node)
        return free, wanted

    def _with_use(self, free: Mapping[int, int], wanted: Mapping[int, int]) -> dict[int, int]:
        """Adds what bound containers use. Their cgroups are read only while a node has less than `wanted`."""
        usable, grants, own = dict(free), self._ledger.grants, self._container
        if not _any_low(usable, wanted, usable):
            return usable
        by_cgroup = _charges_by_cgroup(grants.all_placed())
        if own:
            running = grants.rows.get(own.id)
            cgroup = running.workload_cgroup if running else own.cgroup
            by_cgroup.pop(cgroup, None)
            _add(usable, usage.memory(self._tree, cgroup))
        for cgroup, charges in sorted(by_cgroup.items(), key=lambda item: -item[1].total()):
            if _any_low(usable, wanted, charges):
                _add(usable, memory.spent(charges, usage.memory(self._tree, cgroup)))
        return usable

    def _huge_pages(self, kind: str) -> dict[int, int]:
        root, ledger, own = self._environment.root, self._ledger, self._container
        usable = available.huge_pages(root, self._nodes, kind)
        in_use = {node: self._pools.capacity[kind][node] - free for node, free in usable.items()}
        reserved = available.reserved_huge_pages(root, kind)
        for uid in dict.fromkeys([*ledger.grants.placed, *([own.pod.uid] if own else [])]):
            is_own = own is not None and own.pod.uid == uid
            charges = ledger.grants.charged_to.get(uid, {}).get(kind, {})
            of_pod_set = ledger.claims.charges.get(uid, {}).get(kind, {})
            if not (charges or of_pod_set or is_own):
                continue
            pages = self._pages_of_pod(uid, kind)
            likely = charges or (self._before_restart(in_use) if is_own else {})
            mapped = memory.following(likely, pages.by_node, pages.mapped)
            _add(usable, mapped if is_own else memory.spent(charges, mapped))
            reserved -= pages.reserved if charges or is_own else 0
            self._unmapped[uid, kind] = max(sum((charges or of_pod_set).values()) - pages.mapped, 0)
        # The reservations of unbound processes may come out of any node.
        return {node: size - min(max(reserved, 0), size) for node, size in usable.items()}

    def _pages_of_pod(self, uid: str, kind: str) -> usage.HugePages:
        """Without those of its containers that have huge pages of their own and are not charged for them."""
        tree, grants = self._tree, self._ledger.grants.placed_in_pod(uid)
        members = [(grant.container, grant.request) for grant in grants]
        if self._container and self._request and self._container.pod.uid == uid:
            members.append((self._container, self._request))
        first = members[0][0]
        pod_cgroup = first.pod.cgroup
        if not pod_cgroup:
            return usage.huge_pages(tree, first.cgroup, kind)
        pages = usage.huge_pages(tree, pod_cgroup, kind)
        is_virtual = any(grant.virtual for grant in grants)
        if not pages.mapped or is_virtual or any(request.unlisted_pages for _, request in members):
            return pages
        counted = {container.cgroup for container, request in members if request.binds_memory}
        for cgroup in set(tree.children(pod_cgroup)) - counted:
            pages = pages.without(usage.huge_pages(tree, cgroup, kind))
        return pages

    def _before_restart(self, in_use: Mapping[int, int]) -> dict[int, int]:
        """Where a container has left its pages, if a strict policy has kept them on the nodes of its CPUs."""
        container, request = self._container, self._request
        if not (container and request and request.numa in settings.STRICT):
            return {}
        claim = self._ledger.claims.rows.get(container_key(container.pod.uid, container.name))
        nodes = self._pools.machine.nodes_of(claim.cpus) if claim else 0
        return {node: size for node, size in in_use.items() if nodes >> node & 1}


def _any_low(sizes: Mapping[int, int], wanted: Mapping[int, int], nodes: Iterable[int]) -> bool:
    return any(sizes[node] < wanted[node] for node in nodes if node in sizes)


def _charges_by_cgroup(grants: Iterable[Grant]) -> dict[str, Counter[int]]:
    """For memory. Under gVisor or Kata, the containers of a pod have one cgroup between them."""
    found: dict[str, Counter[int]] = {}
    for grant in grants:
        found.setdefault(grant.workload_cgroup, Counter()).update(grant.placement.charges.get(RAM, {}))
    return found


def _add(totals: dict[int, int], sizes: Mapping[int, int]) -> None:
    for node in totals.keys() & sizes.keys():
        totals[node] += sizes[node]
