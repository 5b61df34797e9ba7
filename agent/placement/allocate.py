"""Chooses one container's CPUs, memory nodes and devices, or refuses it. The ledger is only read."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from agent.errors import Refusal, counted
from agent.placement import (
    cores,
    cpu_requests,
    device_selection,
    groups,
    host_cpus,
    layouts,
    restart_claims,
    search,
    subsets,
)
from agent.placement.cores import FreeCores
from agent.placement.layouts import Candidate, Layout
from agent.placement.ledger import Ledger
from agent.placement.memory import FreeMemory
from agent.placement.pools import Pools
from agent.placement.records import (
    CHOSEN,
    RESIZED,
    RETURNED,
    Charges,
    Grant,
    RestartClaim,
    Why,
    container_key,
)
from agent.placement.restart_claims import Claimed
from agent.placement.search import Choice, Goal, NodeLimit
from agent.policy import settings
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import Machine
from agent.workload import Size

_ANY_CPU: Mask = -1  # every bit is set


class Scope(NamedTuple):
    """What the container's pod adds to its request."""

    total: Size = Size()
    pod_set: RestartClaim | None = None
    overflow: bool = False  # it may add nodes to the pod's NUMA set
    whole_pod: bool = False  # the request stands for all of the pod's containers
    claims: Claimed | None = None  # if it has been looked up already


def place(pools: Pools, ledger: Ledger, grant: Grant, scope: Scope) -> Grant:
    """CPUs, memory nodes and devices for `grant.request`. The CPUs that it has stay, oldest first."""
    machine, request = pools.machine, grant.request
    allocator = Allocator(pools, ledger, grant, scope)
    choice, free_memory, why = allocator.choose()
    earlier = grant.placement.cpu_order or allocator.claimed
    kept = tuple(cpu for cpu in earlier if choice.cpus >> cpu & 1) if earlier else ()
    added = choice.cpus & ~cpulist.of(kept) if kept else choice.cpus
    order = cores.in_order(machine, added, over_nodes=request.numa_spread != "none")
    idle_siblings = 0 if request.smt else _all_but_first_threads(machine, choice.cpus)
    exact = request.numa in settings.STRICT or choice.nodes.bit_count() == 1
    nodes = choice.nodes if exact else machine.nodes_of(choice.cpus)
    placement = free_memory.bind(nodes, grant.placement)._replace(
        cpu_order=kept + order, idle_siblings=idle_siblings, devices=choice.picked.devices
    )
    return grant._replace(placement=placement, why=why)


def _all_but_first_threads(machine: Machine, cpus: Mask) -> Mask:
    return cpulist.union(core & (core - 1) for core in machine.cores_of(cpus))  # clears the lowest bit


@lru_cache(maxsize=256)
def _asks(whole_pod: bool, count: int, pool: str) -> str:
    return f"{'the pod' if whole_pod else 'it'} asks for {counted(count, f'{pool} CPU')}"


class Allocator:
    """One decision: it works out what is free for a grant, and `choose` searches in that."""

    def __init__(self, pools: Pools, ledger: Ledger, grant: Grant, scope: Scope) -> None:
        self.pools, self.machine, self.ledger = pools, pools.machine, ledger
        self.grant, self.request, self.scope = grant, grant.request, scope
        self.pod_cpus: Mask = 0
        self.released: list[Charges] = []
        for other in ledger.grants.placed_in_pod(grant.uid):
            self.pod_cpus |= other.cpus
            if scope.whole_pod or other.id == grant.id:
                self.released.append(other.placement.charges)
        self.pooled = (ledger.named_pools.taken | self._promised_to_pools()) & ~pools.surplus
        self.taken = ledger.grants.held & ~(self.pod_cpus if scope.whole_pod else grant.cpus) | self.pooled
        claim = None if scope.whole_pod else ledger.claims.rows.get(grant.container_key)
        self.claimed = claim.cpu_order if claim else ()
        self.count = self.request.whole_cpus
        self.whole = self.request.needs_whole_cores
        self.keep = self.pod_cpus & self.machine.online if scope.whole_pod else self._cpus_to_keep()
        self.count = max(self.count, self.keep.bit_count())
        self.memory = self._free_memory({})
        self.memory.check_types()
        self.work = subsets.Work(self.machine)
        self.devices = device_selection.for_grant(self.machine, ledger, grant)

    def _promised_to_pools(self) -> Mask:
        """The CPUs that pools are fixed to. A pod that was pinned there first may come back to them."""
        claims = self.ledger.claims.rows.values() if self.pools.fixed else ()
        return self.pools.fixed & ~cpulist.union(each.cpus for each in claims if each.uid == self.grant.uid)

    def _cpus_to_keep(self) -> Mask:
        machine, order = self.machine, self.grant.placement.cpu_order
        if not order:
            return 0
        usable = machine.online & (self.request.named_cpus or _ANY_CPU)
        keep = cpulist.of([cpu for cpu in order if usable >> cpu & 1][: self.count])
        if self.whole and self.grant.cpus & ~machine.online:
            # No whole core can make up for half of one, so the half that is still online goes too.
            width = len(machine.core_shapes[0].offsets)
            if (self.count - keep.bit_count()) % width:
                return cpulist.union(core for core in machine.cores_of(keep) if core.bit_count() == width)
        return keep

    def _free_memory(self, promised: Charges) -> FreeMemory:
        charged = [self.ledger.grants.charged, promised]
        pod_set = self.scope.pod_set
        return FreeMemory(self.pools, self.request, charged, self.released, pod_set.mems if pod_set else 0)

    def choose(self) -> tuple[Choice, FreeMemory, Why]:
        candidates: list[Candidate | Refusal] = []
        for pool, core_type in self._alternatives():
            try:
                candidates.append(self._candidate(pool, core_type))
            except Refusal as refusal:
                candidates.append(refusal)
        stopped, foreign, promised = self.scope.claims or restart_claims.seen_by(self.ledger, self.grant.uid)
        ours, siblings = self._claims(stopped)
        # What is claimed for other pods is taken only if the container could not start otherwise.
        passes = (True, False) if foreign or promised else (True,)
        for avoid_claims, region in product(passes, self._regions()):
            memory = self._free_memory(promised) if avoid_claims and promised else self.memory
            for candidate in candidates:
                if isinstance(candidate, Refusal):
                    continue
                goal = candidate.goal if memory is self.memory else candidate.goal._replace(memory=memory)
                claimed_by_others = candidate.free & foreign & ~ours & ~siblings
                free = candidate.free & ~claimed_by_others if avoid_claims else candidate.free
                if goal.prefer == settings.EMPTY_NODES:
                    goal = goal._replace(room=free | self.keep)
                for attempts in self._attempts(candidate, free & region, ours, siblings):
                    if choice := self._best(goal, candidate.layout, attempts):
                        if host := self.pools.pinned_last & ~(self.keep | ours | siblings):
                            choose = partial(self._best, goal, candidate.layout)
                            choice = host_cpus.avoid(self.machine, host, choice, attempts, choose)
                        is_preferred = candidate is candidates[0]
                        why = self._why(choice, candidate, is_preferred, claimed_by_others, memory)
                        return choice, memory, why
        last = candidates[-1]
        if isinstance(last, Refusal):
            raise last
        from agent.placement import refusal_message

        raise Refusal(
            refusal_message.sentence(
                self.machine, self.request, last, self.keep, self.scope.pod_set, self.scope.overflow
            )
        )

    def _regions(self) -> tuple[Mask, ...]:
        """A plugin's preference goes first, but does not move a container from the CPUs that it had."""
        if self.request.preferred_nodes and not (self.keep or self.claimed):
            return self.machine.cpus_of(self.request.preferred_nodes), _ANY_CPU
        return (_ANY_CPU,)

    def _alternatives(self) -> list[tuple[str, str]]:
        """Each pool and type of core that the request accepts, the preferred one first."""
        request = self.request
        if not (request.or_exclusive or request.core_type.startswith("prefer-")):
            return [(request.pool, request.core_type)]
        types = [request.core_type.removeprefix("prefer-")]
        if types[0] != request.core_type:
            types = [*types, "any"] if self.machine.efficient else ["any"]
        pools = [request.pool, settings.EXCLUSIVE] if request.or_exclusive else [request.pool]
        return [(pool, core_type) for pool in pools for core_type in types]

    def _claims(self, stopped: Mapping[str, Mask]) -> tuple[Mask, Mask]:
        """The CPUs claimed for this container or its whole pod, and those claimed for its siblings."""
        ours = self.ledger.claims.cpus.get(container_key(self.grant.uid, ""), 0)
        siblings = 0
        for name, cpus in stopped.items():
            if name == self.grant.name or self.scope.whole_pod:
                ours |= cpus
            else:
                siblings |= cpus
        return ours, siblings

    def _attempts(
        self, candidate: Candidate, free: Mask, ours: Mask, siblings: Mask
    ) -> Iterator[list[tuple[Mask, Mask]]]:
        """Rounds of (free, keep). The first round that has any choice decides."""
        if not (self.keep or self.claimed or ours or siblings):
            yield [(free, 0)]
            return
        own = self.keep
        if self.claimed and not own:
            own = cpulist.of([cpu for cpu in self.claimed if free >> cpu & 1][: self.count])
            own = FreeCores(self.machine, own).whole if candidate.goal.whole else own
        if own.bit_count() == self.count:
            yield [(0, own)]
        # NRI does not say which containers are init containers. If the pod's total is too small for a
        # stopped sibling beside this one, the two never run together, and its CPUs are the ones to reuse.
        together = (self.pod_cpus | siblings).bit_count() + self.count - self.keep.bit_count()
        reuse = 0 < self.scope.total.millicpus < together * 1000
        first = free & siblings if reuse else free & ~siblings
        pairs = dict.fromkeys([(first & ours, own), (first, own), (free, own), (free, self.keep)])
        yield [(cpus, keep) for cpus, keep in pairs if (cpus | keep).bit_count() >= self.count]

    def _best(self, goal: Goal, layout: Layout, attempts: list[tuple[Mask, Mask]]) -> Choice | None:
        """The best of a round, and the earlier of equals."""
        can_skip_search = layout == layouts.TIGHTEST and not (self.keep or self.claimed)
        best = None
        for free, keep in attempts:
            if best and can_skip_search and search.is_unbeatable(self.machine, goal, best, free):
                continue
            choice = layouts.best(self.machine, goal, layout, free, keep)
            if choice and (not best or choice.cost.rank(goal.prefer) < best.cost.rank(goal.prefer)):
                best = choice
        return best

    def _why(
        self,
        choice: Choice,
        candidate: Candidate,
        is_preferred: bool,
        claimed_by_others: Mask,
        memory: FreeMemory,
    ) -> Why:
        if self.scope.whole_pod:  # its containers each get a `Why` of their own
            return Why(claimed_by_others=claimed_by_others)
        returned = self.claimed and not choice.cpus & ~cpulist.of(self.claimed)
        if self.grant.placement.cpu_order:
            basis = RESIZED
        elif returned:
            basis = RETURNED
        else:
            basis = CHOSEN
        notes = () if is_preferred else ("the CPUs that it prefers could not be had",)
        return Why(
            basis,
            candidate.free | self.keep,
            claimed_by_others,
            memory.low_nodes(),
            choice.picked.cost,
            notes,
        )

    def _candidate(self, pool: str, core_type: str) -> Candidate:
        """Raises Refusal if counting alone rules it out."""
        machine, request, pod_set = self.machine, self.request, self.scope.pod_set
        asks = _asks(self.scope.whole_pod or request.shares_pod_cpus, self.count, pool)
        pinnable = self.pools.pinnable(pool)
        self._check_count(asks, pool, pinnable)
        if core_type != "any":
            asks += f" of {core_type} cores"
            pinnable &= machine.efficient if core_type == settings.EFFICIENCY else ~machine.efficient
            if not pinnable:
                raise Refusal(f"{asks}, but this node has none to pin; use core-type=prefer-{core_type}")
        free = pinnable & ~self.taken & ~self.keep
        if request.named_cpus or self.ledger.grants.with_named_cpus:
            free = self._respecting_named_cpus(asks, free)
        if pod_set and not self.scope.overflow:
            free &= machine.cpus_of(pod_set.nodes)
        whole = self._whole_cores(asks, pinnable)
        if whole:
            pinnable = FreeCores(machine, pinnable).whole
        anchors = pod_set.nodes & cpulist.of(machine.nodes) if pod_set and self.scope.overflow else 0
        goal = Goal(self.count, self.memory, self.work, self.devices, request.prefer, whole, None, anchors)
        # A container that keeps or sheds CPUs is where it is; refusing would not bring it any closer.
        if self._needs_nothing_more():
            return Candidate(asks, free, goal, layouts.TIGHTEST)
        if request.numa in settings.STRICT:
            goal = goal._replace(limit=self._limit(goal, pinnable))
        layout = layouts.of(machine, request, goal, pinnable)
        return Candidate(asks, free, goal, layout)

    def _respecting_named_cpus(self, asks: str, free: Mask) -> Mask:
        """Outside Kubernetes a container may name its CPUs. It is never moved, nor another pinned there."""
        needed = self.count - self.keep.bit_count()
        own = self.request.named_cpus
        if unpinnable := own & ~free & ~self.keep:
            raise Refusal(
                f"{asks}, but {cpulist.named('CPU', unpinnable)} of its --cpuset-cpus cannot be pinned; "
                f"choose among {cpulist.render(free | self.keep)}"
            )
        free &= own or _ANY_CPU
        for other in self.ledger.grants.with_named_cpus.values():
            if other.id == self.grant.id:
                continue
            free &= ~other.request.named_cpus
            if free.bit_count() < needed:
                raise Refusal(
                    f"{asks}, but too few are left beside the --cpuset-cpus of {other.label} "
                    f"({cpulist.render(other.request.named_cpus)}); narrow those, or request fewer"
                )
        return free

    def _check_count(self, asks: str, pool: str, pinnable: Mask) -> None:
        free = (pinnable & ~self.taken & ~self.keep).bit_count()
        # A pod's total includes its shared containers, so each container is held to the minimum instead.
        kept_shared = 0 if self.scope.whole_pod else self.pools.kept_shared(pool)
        requested = self._requests_left_behind(pinnable) if pinnable & self.pools.shared(0) else 0
        kept = max(kept_shared, cpu_requests.whole_cpus(requested))
        most = max(free - kept, 0) + self.keep.bit_count()
        if self.count <= most:
            return
        if not pinnable and pool == settings.ISOLATED:
            raise Refusal(f"{asks}, but this node has none; boot it with isolcpus=")
        if not pinnable:
            raise Refusal(f"{asks}, but all of this node's CPUs are reserved; shrink cpu.reserved")
        why = f" ({free} free, less cpu.min_shared = {kept_shared})" if kept_shared else ""
        if kept > kept_shared:
            why = f" ({free} free, and the shared containers request {cpu_requests.in_cpus(requested)})"
        if pooled := pinnable & self.pooled:
            why += f", and named pools need {cpulist.named('CPU', pooled)}"
        verb = "is" if most == 1 else "are"
        raise Refusal(
            f"{asks}, but only {most} {verb} available{why}; request fewer or move pinned pods off this node"
        )

    def _requests_left_behind(self, pinnable: Mask) -> int:
        """The millicpus that the CPUs which it does not take must still provide.

        None count against a restart onto its former CPUs.
        """
        pools, request = self.pools, self.request
        former = cpulist.of(self.claimed) & pinnable & ~self.taken
        if self.scope.whole_pod or former.bit_count() >= self.count:
            return 0
        if request.pod_level:  # what it takes comes out of its pod's request
            uid = self.grant.uid
            others = [grant for grant in self.ledger.grants.in_pod(uid) if grant.id != self.grant.id]
            rest = groups.needs_of_pod(others, settings.SHARED, taking=self.count)
            return cpu_requests.of_shared_pool(pools, self.ledger, without_pod=uid) + rest
        earlier = self.ledger.grants.rows.get(self.grant.id)
        no_longer = groups.needs_of_pool(earlier) if earlier and not earlier.request.named_pool else 0
        fraction = request.size.millicpus % 1000 if request.plus_shared else 0
        return cpu_requests.of_shared_pool(pools, self.ledger) - no_longer + fraction

    def _whole_cores(self, asks: str, pinnable: Mask) -> bool:
        """Whether it has to get whole cores, which some numbers cannot."""
        if not self.whole:
            return False
        usable = self.machine.with_siblings(pinnable)
        if self.count > usable.bit_count() or not FreeCores(self.machine, usable).splits(usable, self.count):
            return True
        if self.request.cores == settings.WHOLE and "cores" in self.request.container_scoped:
            width = max(core.bit_count() for core in self.machine.cores_of(usable))
            raise Refusal(
                f"{asks} in whole cores, but a core has {width} threads; request a multiple of {width}"
            )
        return False

    def _needs_nothing_more(self) -> bool:
        """Whether it has a grant already, and asks for no more CPUs or memory than that has."""
        earlier = self.ledger.grants.rows.get(self.grant.id)
        if not earlier or self.scope.whole_pod or self.keep.bit_count() != self.count:
            return False
        return all(need <= earlier.request.size.memory.get(k, 0) for k, need in self.memory.needs.items())

    def _limit(self, goal: Goal, pinnable: Mask) -> NodeLimit:
        machine, pod_set = self.machine, self.scope.pod_set
        if self.request.numa == settings.SINGLE_NODE:
            return NodeLimit(1, 1, pod_set.nodes if pod_set else -1)
        if pod_set:
            return NodeLimit(pod_set.nodes.bit_count(), max(pod_set.mems.bit_count(), 1), pod_set.nodes)
        # Restricted: no more nodes than it would need with the machine to itself.
        most = subsets.fewest(
            [(node.cpus & pinnable).bit_count() for node in machine.nodes.values()], self.count
        )
        if self.devices or goal.whole:
            alone = self.devices and device_selection.DeviceSelector(
                machine, self.request, self.grant.placement.devices, ()
            )
            ideal = search.best(
                machine, goal._replace(devices=alone, limit=NodeLimit(len(machine.nodes), 0)), pinnable
            )
            most = ideal.cost.nodes if ideal else most
        for_memory = [
            subsets.fewest(self.memory.capacity[kind].values(), need)
            for kind, need in self.memory.needs.items()
        ]
        return NodeLimit(most, max([most, *for_memory]))
