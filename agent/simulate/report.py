"""A simulation's result as plain data. The field names are those of `--json`."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from agent.api import pool_summary
from agent.engine.core import Engine
from agent.placement import cpu_requests
from agent.policy import settings
from agent.problem import Reason
from agent.simulate import kubelet
from agent.simulate.kubelet import Outcome, PodOutcome
from agent.topology.cpulist import render


@dataclass
class Container:
    name: str
    role: str
    state: str
    millicpus: int
    refusal: str
    pool: str = ""
    cpus: str = ""
    mems: str = ""
    load_balancing: bool = True
    tuning: dict[str, str] = field(default_factory=dict)
    profile: str = ""
    rlimits: dict[str, str] = field(default_factory=dict)
    devices: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    cpu_pool: str = ""
    locality: str = ""
    unit: str = ""
    widened: bool = False


@dataclass
class Pod:
    namespace: str
    name: str
    source: str
    qos: str
    containers: list[Container]


@dataclass
class Node:
    id: int
    cpus: str
    exclusive: str


@dataclass
class CpuPool:
    name: str
    cpus: str
    min: int
    max: int
    fixed: str
    members: int
    requested_millicpus: int
    widened: bool


@dataclass
class Report:
    pools: dict[str, str]
    cpu_pools: list[CpuPool]
    nodes: list[Node]
    pods: list[Pod]
    refused: int
    skipped: dict[str, int]
    warnings: list[str]


def build(
    engine: Engine, started: list[PodOutcome], skipped: dict[str, int], warnings: Iterable[str]
) -> Report:
    pools, ledger = engine.view.pools, engine.view.ledger
    held = ledger.grants.held
    masks = {
        "online": pools.machine.online,
        "reserved": pools.reserved,
        "isolated": pools.isolated,
        "shared": pools.shared(ledger.taken),
        "exclusive": held,
    }
    return Report(
        pools={name: render(mask) for name, mask in masks.items()},
        cpu_pools=[_cpu_pool(pool) for pool in pool_summary.of(pools, ledger)],
        nodes=[Node(n.id, render(n.cpus), render(n.cpus & held)) for n in pools.machine.nodes.values()],
        pods=[
            Pod(spec.namespace, spec.name, spec.source, spec.qos, [_container(o) for o in outcomes])
            for spec, outcomes in started
        ],
        refused=sum(outcome.state == kubelet.REFUSED for pod in started for outcome in pod.containers),
        skipped=skipped,
        warnings=list(dict.fromkeys([*warnings, *_about_shared_pool(engine)])),
    )


def _about_shared_pool(engine: Engine) -> list[str]:
    """Kubernetes counts a named pool's idle CPUs as free, so it admits pods for which there is no room."""
    view = engine.view
    problems = cpu_requests.problems(view.pools, view.ledger) if view.pools.named else ()
    return [problem.sentence for problem in problems if problem.reason == Reason.REQUESTS_DO_NOT_FIT]


def _cpu_pool(pool: pool_summary.PoolSummary) -> CpuPool:
    return CpuPool(
        name=pool.name,
        cpus=render(pool.cpus),
        min=pool.configured.least,
        max=pool.configured.most,
        fixed=render(pool.configured.cpus),
        members=pool.members,
        requested_millicpus=pool.requested_millicpus,
        widened=pool.widened,
    )


def _container(outcome: Outcome) -> Container:
    spec = outcome.spec
    shown = Container(spec.name, spec.role, outcome.state, outcome.millicpus, outcome.refusal)
    if (grant := outcome.grant) is None:
        return shown
    request = grant.request
    shown.pool, shown.cpus, shown.mems = request.pool, render(outcome.cpus), render(grant.placement.mems)
    shown.load_balancing, shown.profile = request.tuned.load_balancing, request.profile
    shown.tuning = {
        settings.public_name(name): value for name, value in settings.shown(request.tuned).items()
    }
    shown.tuning |= request.cgroup_keys
    shown.rlimits = {kind: str(limit) for kind, limit in sorted(request.rlimits.items())}
    shown.devices = [device.path for device in grant.devices]
    shown.notes, shown.reasons = list(grant.notes), list(outcome.reasons)
    shown.cpu_pool = request.named_pool
    if request.is_local:
        shown.locality, shown.unit = request.locality, render(grant.unit)
        shown.widened = grant.widened and bool(grant.unit)
    return shown
