"""Puts into sentences why a container got what it got."""

from collections.abc import Iterator

from agent.errors import counted
from agent.placement import gpu_nodes, local_containers, memory, named_pools, operator_tuning, own_cpus
from agent.placement.ledger import Ledger
from agent.placement.pools import Pools
from agent.placement.records import ADOPTED, CHOSEN, REPAIRED, RESIZED, RETURNED, Grant, container_key
from agent.policy import settings
from agent.policy.request import Request
from agent.policy.values import listed
from agent.topology import costs, cpulist
from agent.topology.cpulist import Mask, named, render
from agent.topology.machine import Machine

_SHOWN = 8
_BASES = {
    CHOSEN: "they were the best fit among the free CPUs",
    RETURNED: "it had them before it restarted",
    RESIZED: "it was resized, and kept its oldest CPUs",
    REPAIRED: "it kept those that stayed online",
    ADOPTED: "it was found running on them",
}


def reasons(pools: Pools, ledger: Ledger, grant: Grant) -> list[str]:
    """Each stands alone, starts in lower case and has no full stop."""
    return [
        *_settings(grant.request),
        *operator_tuning.reasons(grant),
        *(_pinned(pools.machine, grant) if grant.cpus else _unpinned(pools, ledger, grant)),
        *_exec_cpus(pools, ledger, grant),
        *_pod_set(ledger, grant),
        *_memory(pools.machine, grant),
        *_devices(pools, ledger, grant),
        *_plugins(pools.machine, grant),
        *grant.notes,
        *filter(None, [grant.why.hotplug_problem]),
    ]


def _settings(request: Request) -> Iterator[str]:
    by_origin: dict[str, list[str]] = {}
    for name, origin in request.origins.items():
        word = settings.public_name(name)
        if name == "cpus":
            word += f"={request.wants}"
        elif name in settings.OPTIONS:
            word += f"={settings.show(name, getattr(request, name))}"
        by_origin.setdefault(origin, []).append(word)
    for origin, words in by_origin.items():
        yield f"{origin} sets {listed(words, 'and')}"


def _unpinned(pools: Pools, ledger: Ledger, grant: Grant) -> Iterator[str]:
    request, cpus = grant.request, render(ledger.plan(pools).cpuset(grant))
    if grant.placement.pod_cpus:
        yield f"it shares its pod's CPUs, now {cpus}, since the pod has pod-level resources"
    elif request.pool == settings.UNTOUCHED:
        yield "its cpuset is left as the runtime made it"
    elif request.pool == settings.RESERVED:
        yield f"it runs on the reserved CPUs, now {cpus}"
    elif request.named_pool:
        yield from named_pools.reasons(pools, ledger, grant)
    elif request.is_local:
        yield from local_containers.reasons(pools, ledger, grant)
    elif request.wants in settings.PINNED and not request.pinnable:
        cause, remedy = request.why_not_pinned()
        yield f"it runs on shared CPUs, now {cpus}, because {cause}; {remedy}"
    elif "cpus" in request.origins or grant.notes:
        yield f"it runs on shared CPUs, now {cpus}"
    else:
        why = "it is outside Kubernetes" if grant.standalone else "cpu.pin is opt-in"
        yield f"it runs on shared CPUs, now {cpus}, as {why}; ask for cpus.bayplan: exclusive"


def _pinned(machine: Machine, grant: Grant) -> Iterator[str]:
    cpus, why, placement = grant.cpus, grant.why, grant.placement
    caches = sum(1 for cache in machine.caches if cache & cpus)
    cores = machine.cores_of(cpus)
    splits = sum(1 for core in cores if core != machine.core_of[cpulist.lowest(core)])
    yield (
        f"it holds {named('CPU', cpus)}, on NUMA {named('node', machine.nodes_of(cpus))}, in "
        f"{counted(caches, 'L3 cache')} and {counted(len(cores), 'core')}, "
        f"{splits or 'none'} of them split"
    )
    if why.basis in _BASES:
        yield _BASES[why.basis]
    if why.free and why.basis != RETURNED:
        sizes = [
            (node.id, (node.cpus & why.free).bit_count()) for node in machine.nodes.values() if node.cpus
        ]
        ranked = sorted(sizes, key=lambda each: (not machine.nodes[each[0]].cpus & cpus, -each[1]))
        shown = ", ".join(f"{size} on node {node}" for node, size in sorted(ranked[:_SHOWN]))
        more = f", and no more on any of {len(sizes) - _SHOWN} others" if len(sizes) > _SHOWN else ""
        yield f"CPUs open to it then: {shown}{more}"
    if why.claimed_by_others & cpus:
        taken = named("CPU", why.claimed_by_others & cpus)
        yield f"it took {taken}, kept for another pod, for want of any others"
    elif why.claimed_by_others and why.basis != RETURNED:
        yield f"it avoided {named('CPU', why.claimed_by_others)}, kept for other pods"
    if placement.idle_siblings:
        idle = named("CPU", placement.idle_siblings)
        yield f"it leaves {idle} idle, so as to have one thread of each core"
    if grant.request.shares_pod_cpus:
        yield "they are its pod's, and the pod's containers without CPUs of their own share them"
    if grant.request.plus_shared:
        yield "it may run on the shared CPUs too"


def _exec_cpus(pools: Pools, ledger: Ledger, grant: Grant) -> Iterator[str]:
    if avoided := own_cpus.free_of_exec(pools, ledger, grant):
        yield f"exec-cpus keeps its probes and exec off {named('CPU', avoided)}"


def _pod_set(ledger: Ledger, grant: Grant) -> Iterator[str]:
    pod_set = ledger.claims.rows.get(container_key(grant.uid, ""))
    if pod_set and grant.request.pod_scoped:
        yield f"its pod is placed as a whole, on NUMA {named('node', pod_set.nodes)}"


def _memory(machine: Machine, grant: Grant) -> Iterator[str]:
    placement = grant.placement
    if not placement.mems:
        return
    yield f"its memory {'prefers' if placement.preferred else 'is bound to'} {named('node', placement.bound)}"
    if of_gpus := gpu_nodes.of_grant(machine, grant):
        yield f"it may also use {named('node', of_gpus)}, the memory of the GPUs that it may have"
    for kind, sizes in placement.charges.items():
        yield "it is charged " + ", ".join(
            f"{memory.amount(kind, n)} on node {node}" for node, n in sizes.items()
        )
    own = machine.nodes_of(grant.cpus)
    if without := own & ~machine.memory_nodes:
        yield f"there is no memory on {named('node', without)}, so the nearest is used"
    if grant.why.low_memory and grant.why.basis != RETURNED:
        yield f"too little memory for all of its limits was left on {named('node', grant.why.low_memory)}"


def _plugins(machine: Machine, grant: Grant) -> Iterator[str]:
    if (nodes := grant.request.preferred_nodes) and grant.cpus:
        met = "is not" if machine.nodes_of(grant.cpus) & ~nodes else "is"
        yield f"a plugin preferred NUMA {named('node', nodes)} for its CPUs, which {met} where they are"
    for each in grant.allocations:
        parts = [
            *each.devices,
            *each.nodes,
            *(f"variable {name}" for name in each.variables),
            *(f"a mount of {mount.source} at {mount.destination}" for mount in each.mounts),
            *(f"rlimit {kind}" for kind in each.rlimits),
        ]
        yield f"plugin {each.plugin} " + (f"gave it {listed(parts, 'and')}" if parts else "admitted it")


def _devices(pools: Pools, ledger: Ledger, grant: Grant) -> Iterator[str]:
    machine, picked = pools.machine, [device.site for device in grant.placement.devices]
    if not (grant.request.sites or picked):
        return
    own = grant.placement.nodes or machine.nodes_of(grant.cpus)
    if not own:
        own = machine.nodes_of(ledger.plan(pools).cpuset(grant))
        own = 0 if own == machine.nodes_of(machine.online) else own
    for site in (*grant.request.sites, *picked):
        if site in picked:
            found = " was picked from a pool and"
        else:
            found = f", found through {site.source}," if site.source else ""
        yield f"{site.name}{found} is on {_place_of_device(machine, site.node, own)}"
    if picked and grant.request.prefer == settings.FAR_DEVICES:
        yield "its pool devices were picked for the highest cost between them that was found"
    elif picked:
        yield f"the total cost of its devices was {grant.why.device_cost}, the lowest that was found"


def _place_of_device(machine: Machine, node: int, own: Mask) -> str:
    """`own` are the nodes of the container's CPUs, or none if it runs on all."""
    if node not in machine.nodes:
        return "no known node"
    if not own:
        return f"node {node}"
    if machine.nodes[node].cpus:
        return f"node {node}, {'with' if own >> node & 1 else 'away from'} its CPUs"
    distance = costs.to_nodes(machine, node, cpulist.members(own))
    is_nearest = distance <= costs.to_nodes(machine, node, [costs.home(machine, node)])
    return f"node {node}, which has no CPUs, {'next to' if is_nearest else 'away from'} its CPUs"
