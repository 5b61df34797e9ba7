"""The engine's state as the control API shows it."""

from collections.abc import Iterable

from agent.api import comparison, pool_summary
from agent.cgroups import read_back
from agent.engine.view import View
from agent.gen.rpc.bayplan import v1
from agent.placement import explain
from agent.placement.records import Grant, Refused
from agent.policy import settings
from agent.policy.request import Request
from agent.problem import Problem, Reason
from agent.topology.cpulist import render
from agent.topology.machine import Node
from agent.topology.sysfs import UNKNOWN_SIZE


def status(view: View) -> v1.Status:
    pools, ledger = view.pools, view.ledger
    held, machine = ledger.grants.held, pools.machine
    view.drifted_cpusets()
    problems = view.problems()
    return v1.Status(
        runtime=" ".join(ledger.node_state.runtime).strip(),
        pools=v1.Pools(
            online=render(pools.machine.online),
            reserved=render(pools.reserved),
            isolated=render(pools.isolated),
            shared=render(pools.shared(ledger.taken)),
            exclusive=render(held),
        ),
        nodes=[_node(view, node) for node in machine.nodes.values()],
        containers=[container(view, g) for g in sorted(ledger.grants.rows.values(), key=lambda g: g.label)],
        problems=[problem.sentence for problem in problems],
        problem_list=[_problem(view, problem) for problem in problems],
        mode=str(view.mode),
        topology=v1.Topology(
            sockets=list(map(render, machine.sockets)),
            caches=list(map(render, machine.caches)),
            cores=list(map(render, machine.cores)),
            efficient=render(machine.efficient),
        ),
        cpu_pools=[_cpu_pool(pool) for pool in pool_summary.of(pools, ledger)],
    )


def accounts(view: View, namespace: str, pod: str) -> list[v1.Account]:
    ledger = view.ledger

    def asked(row: Grant | Refused) -> bool:
        return pod in (row.pod, row.uid) and namespace in ("", row.namespace)

    # By name, not uid: a pod that was deleted and made anew replaces the refusals of the old one.
    found: dict[tuple[str, str, str], v1.Account] = {}
    since = {}
    grants = sorted(filter(asked, ledger.grants.rows.values()), key=lambda grant: grant.since)
    view.drifted_cpusets([grant.id for grant in grants])
    problems = view.problems()
    for grant in grants:
        key = grant.namespace, grant.pod, grant.name
        reasons = _reasons(view, grant, problems)
        found[key] = v1.Account(*key, container(view, grant), reasons)
        since[key] = grant.since
    for row in sorted(filter(asked, ledger.refusals.rows.values()), key=lambda row: row.last):
        key = row.namespace, row.pod, row.name
        if row.last >= since.get(key, 0):
            account = found.setdefault(key, v1.Account(*key))
            account.refusal = v1.Refusal(row.event, row.message, row.times, view.clock.wall_time(row.last))
    return [found[key] for key in sorted(found)]


def _reasons(view: View, grant: Grant, problems: list[Problem]) -> list[str]:
    """What was decided, and then where the kernel differs from that."""
    reasons = _without_refusal(grant, explain.reasons(view.pools, view.ledger, grant))
    for problem in problems:
        if problem.container == grant.label and not any(problem.message in each for each in reasons):
            reasons.append(problem._replace(container="").sentence)
    managed = view.about_managed_interrupts(grant)
    return [*reasons, managed] if managed else reasons


def _without_refusal(grant: Grant, sentences: Iterable[str]) -> list[str]:
    """Only the list of problems knows whether settings that were refused at an adoption still are."""
    stored = [each.sentence for each in grant.request.unmet if each.reason == Reason.SETTINGS_REFUSED]
    return [each for each in sentences if each not in stored]


def _is_balanced(view: View, grant: Grant) -> bool:
    """By the kernel's word, where it has one. Observe mode shows what was decided."""
    found = None if view.observing else read_back.is_balanced(view.tree, view.pools, grant)
    return grant.request.tuned.load_balancing if found is None else found


def problems_of(view: View, accounts: list[v1.Account]) -> list[v1.Problem]:
    """Those of the pods that these accounts are about."""
    pods = {(account.namespace, account.pod) for account in accounts}
    return [_problem(view, problem) for problem in view.problems() if problem.names[:2] in pods]


def _problem(view: View, problem: Problem) -> v1.Problem:
    since = view.clock.wall_time(problem.since)
    return v1.Problem(str(problem.reason), *problem.names, since, problem.message, problem.remedy)


def container(view: View, grant: Grant) -> v1.Container:
    request = grant.request
    return v1.Container(
        id=grant.id,
        namespace=grant.namespace,
        pod=grant.pod,
        name=grant.name,
        pool=request.pool,
        cpus=render(view.plan.cpuset(grant)),
        mems=render(grant.placement.mems),
        load_balancing=_is_balanced(view, grant),
        profile=request.profile,
        rlimits={kind: str(limit) for kind, limit in request.rlimits.items()},
        devices=[device.path for device in grant.devices] + grant.from_plugins,
        notes=_without_refusal(grant, grant.notes),
        settings=list(comparison.compare(view.tree, view.pools, view.ledger, grant)),
        exclusive_cpus=render(grant.cpus),
        idle_cpus=render(grant.placement.idle_siblings),
        options=_options(request),
        cpu_pool=request.named_pool,
        locality=request.locality_in_effect,
        unit=render(grant.unit) if request.is_local else "",
        widened=grant.id in view.ledger.grants.widened,
    )


def _cpu_pool(pool: pool_summary.PoolSummary) -> v1.CpuPool:
    return v1.CpuPool(
        name=pool.name,
        cpus=render(pool.cpus),
        min=pool.configured.least,
        max=pool.configured.most,
        fixed=render(pool.configured.cpus),
        members=pool.members,
        requested_millicpus=pool.requested_millicpus,
        widened=pool.widened,
    )


def _node(view: View, node: Node) -> v1.Node:
    memory = []
    for kind, total in node.memory.items():
        charged = view.ledger.grants.charged.get(kind, {}).get(node.id, 0)
        if total > UNKNOWN_SIZE // 2:
            memory.append(v1.Memory(kind, charged=charged))
        elif total:
            memory.append(v1.Memory(kind, total, view.pools.capacity[kind].get(node.id, 0), charged))
    return v1.Node(node.id, render(node.cpus), node.memory_type, memory)


def _options(request: Request) -> dict[str, str]:
    """A pinned container has no use for its pod's `cpu-pool` or `locality`, so those are left out."""
    applies = {"cpu_pool": bool(request.named_pool), "locality": request.is_local}
    shown = settings.shown(request)
    return {settings.public_name(name): value for name, value in shown.items() if applies.get(name, True)}
