"""(pools, ledger, request) -> placement or refusal. The ledger is only read."""

from collections.abc import Iterator

from agent.errors import Refusal, counted
from agent.placement import cores, search
from agent.placement.ledger import Claim, Grant, Ledger, Placement, seat
from agent.placement.memory import FreeMemory
from agent.placement.pools import Pools
from agent.placement.search import Choice
from agent.policy import settings
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.topology.machine import RAM
from agent.workload import Size


def place(pools: Pools, ledger: Ledger, grant: Grant, pod_total: Size) -> Placement:
    """CPUs and memory nodes for `grant.request`. The CPUs that the grant has already stay, oldest first."""
    room = ledger.claims.rows.get(seat(grant.uid, ""))
    within = room.nodes if room and grant.request.numa_scope == "pod" else 0
    placer = _Placer(pools, ledger, grant, pod_total, within)
    choice = placer.choose()
    earlier = grant.placement.order or placer.claimed
    kept = tuple(cpu for cpu in earlier if choice.cpus >> cpu & 1)
    order = kept + cores.in_order(pools.machine, choice.cpus & ~cpulist.of(kept))
    if not grant.request.bind_memory:
        return Placement(order)
    return Placement(order, *placer.memory.bind(choice.nodes))


def plan_pod(pools: Pools, ledger: Ledger, grant: Grant, pod_total: Size) -> Claim:
    """Room for all of a pod's containers, so that a small first one cannot trap the rest on a full node."""
    own = grant.request.size
    size = Size(max(pod_total.millicpus // 1000 * 1000, own.millicpus), {**own.memory, **pod_total.memory})
    whole = grant._replace(request=grant.request._replace(size=size), placement=Placement())
    placer = _Placer(pools, ledger, whole, pod_total, 0, whole_pod=True)
    choice = placer.choose()
    order = tuple(cpulist.members(choice.cpus))
    return Claim(grant.uid, "", grant.sandbox, grant.pod_cgroup, order, grant.since, nodes=choice.nodes)


def as_it_stands(pools: Pools, ledger: Ledger, grant: Grant, cpus: Mask, mems: Mask) -> Placement:
    """The placement of a container that was found running on these CPUs and memory nodes."""
    machine = pools.machine
    memory = _free_memory(pools, ledger, grant)
    charges = memory.bind(mems & machine.memory_nodes)[1] if mems & machine.memory_nodes else {}
    return Placement(cores.in_order(machine, cpus), mems, charges)


def _free_memory(pools: Pools, ledger: Ledger, grant: Grant, whole_pod: bool = False) -> FreeMemory:
    others = (
        other.placement
        for other in ledger.grants.pinned.values()
        if other.id != grant.id and not (whole_pod and other.uid == grant.uid)
    )
    return FreeMemory(pools.machine, others, grant.request.size.memory if grant.request.bind_memory else {})


class _Placer:
    def __init__(
        self, pools: Pools, ledger: Ledger, grant: Grant, total: Size, within: Mask, whole_pod: bool = False
    ) -> None:
        self.pools, self.machine, self.ledger = pools, pools.machine, ledger
        self.grant, self.request, self.total, self.within = grant, grant.request, total, within
        self.whole_pod = whole_pod
        self.count = self.request.whole_cpus
        self.memory = _free_memory(pools, ledger, grant, whole_pod)
        self.pod_cpus = cpulist.union(g.cpus for g in ledger.grants.pinned.values() if g.uid == grant.uid)
        self.taken = ledger.grants.held & ~(self.pod_cpus if whole_pod else grant.cpus)
        claim = ledger.claims.rows.get(grant.seat)
        self.claimed = claim.order if claim else ()
        online = [cpu for cpu in grant.placement.order if self.machine.online >> cpu & 1]
        self.keep = self.pod_cpus & self.machine.online if whole_pod else cpulist.of(online[: self.count])
        self.count = max(self.count, self.keep.bit_count())

    def choose(self) -> Choice:
        try:
            return self.choose_in(self.request.pool)
        except Refusal:
            if not self.request.or_exclusive:
                raise
        return self.choose_in(settings.EXCLUSIVE)

    def choose_in(self, pool: str) -> Choice:
        pinnable = self.pools.pinnable(pool)
        free = pinnable & ~self.taken & ~self.keep
        self.check_room(pool, pinnable, free)
        if self.within and (free & self.machine.cpus_of(self.within) | self.keep).bit_count() >= self.count:
            free &= self.machine.cpus_of(self.within)
        objection = ""
        for attempts in self.attempts(free):
            choices = [search.best(self.machine, f, keep, self.count, self.memory) for f, keep in attempts]
            for choice in sorted(filter(None, choices), key=lambda choice: choice.cost):
                if not (objection := self.objection(choice, pinnable, free)):
                    return choice
        raise Refusal(objection)

    def attempts(self, free: Mask) -> Iterator[list[tuple[Mask, Mask]]]:
        """Rounds of (free, keep). Within a round the best wins, and the earlier of equals."""
        ours, siblings, foreign = 0, 0, 0
        for claim in self.ledger.claims.rows.values():
            if claim.uid != self.grant.uid:
                foreign |= claim.cpus
            elif claim.name == self.grant.name or not claim.name:
                ours |= claim.cpus
            else:
                siblings |= claim.cpus
        own = self.keep or cpulist.of([cpu for cpu in self.claimed if free >> cpu & 1][: self.count])
        if own.bit_count() == self.count:
            yield [(0, own)]
        polite = free & (ours | siblings | ~foreign)
        # NRI does not say which containers are init containers. If the pod's total has no room for a
        # stopped sibling beside this one, the two never run together, and its CPUs are the ones to reuse.
        together = (self.pod_cpus | siblings).bit_count() + self.count - self.keep.bit_count()
        reuse = 0 < self.total.millicpus < together * 1000
        first = polite & siblings if reuse else polite & ~siblings
        yield list(dict.fromkeys([(first & ours, own), (first, own), (polite, own), (polite, self.keep)]))
        if polite != free:
            yield list(dict.fromkeys([(free, own), (free, self.keep)]))

    def asks(self, pool: str = settings.EXCLUSIVE) -> str:
        return f"{'the pod' if self.whole_pod else 'it'} asks for {counted(self.count, pool + ' CPU')}"

    def check_room(self, pool: str, pinnable: Mask, free: Mask) -> None:
        need = self.count - self.keep.bit_count()
        kept_shared = (
            self.pools.min_shared if pinnable == self.pools.ordinary or not self.pools.ordinary else 0
        )
        if not self.pools.ordinary and self.pools.reserved:
            kept_shared = 0  # the reserved CPUs serve as the shared pool
        most = max(free.bit_count() - kept_shared, 0)
        if need <= most:
            return
        if not pinnable and pool == settings.ISOLATED:
            raise Refusal(f"{self.asks(pool)}, but this node has none; boot it with isolcpus=")
        if not pinnable:
            raise Refusal(f"{self.asks(pool)}, but all of this node's CPUs are reserved; shrink cpu.reserved")
        why = f" ({free.bit_count()} free, less cpu.min_shared = {kept_shared})" if kept_shared else ""
        raise Refusal(
            f"{self.asks(pool)}, but only {most + self.keep.bit_count()} can be had{why}; "
            "request fewer or move pinned pods off this node"
        )

    def objection(self, choice: Choice, pinnable: Mask, free: Mask) -> str:
        """Why the NUMA policy rules a choice out, if it does."""
        policy = self.request.numa
        # A container that keeps or sheds CPUs is where it is; refusing would not bring it any closer.
        settled = self.keep.bit_count() == self.count and self.request.size.memory == self.earlier_memory()
        if policy not in (settings.RESTRICTED, settings.SINGLE_NODE) or settled:
            return ""
        nodes = self.machine.nodes.values()
        allowed = 1
        if policy == settings.RESTRICTED:
            allowed = search.fewest(((node.cpus & pinnable).bit_count() for node in nodes), self.count)
        remedy = f"request less, make room or relax numa={policy}"
        bound = self.within or self.machine.nodes_of(self.keep)
        if choice.cost.nodes > allowed or (self.within and choice.nodes & ~self.within):
            room = ", ".join(
                f"node {node.id} has {(node.cpus & (free | self.keep)).bit_count()}"
                for node in sorted(nodes, key=lambda node: -(node.cpus & (free | self.keep)).bit_count())[:4]
                if node.cpus & pinnable and (not bound or bound >> node.id & 1)
            )
            return f"{self.asks()} on {counted(allowed, 'NUMA node')}, but {room} free; {remedy}"
        if policy == settings.RESTRICTED:
            for kind, need in self.memory.needs.items():
                allowed = max(allowed, search.fewest((node.memory.get(kind, 0) for node in nodes), need))
        home = self.memory.home(choice.nodes)
        for kind, need in self.memory.needs.items():
            there = sum(self.memory.free[kind][node] for node in self.memory.widened(choice.nodes)[:allowed])
            if there < need:
                return (
                    f"{self.asks()} and {need >> 20} MiB of {'memory' if kind == RAM else kind} on "
                    f"{counted(allowed, 'NUMA node')}, but node {cpulist.render(cpulist.of(home))} "
                    f"has {there >> 20} MiB free; {remedy}"
                )
        return ""

    def earlier_memory(self) -> object:
        earlier = self.ledger.grants.rows.get(self.grant.id)
        return earlier.request.size.memory if earlier else None
