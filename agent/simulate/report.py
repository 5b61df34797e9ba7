"""A simulation's result as plain data. The field names are those of `--json`."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from agent.engine.core import Engine
from agent.policy import settings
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
class Report:
    pools: dict[str, str]
    nodes: list[Node]
    pods: list[Pod]
    refused: int
    skipped: dict[str, int]
    warnings: list[str]


def build(
    engine: Engine, started: list[PodOutcome], skipped: dict[str, int], warnings: Iterable[str]
) -> Report:
    pools, held = engine.view.pools, engine.view.ledger.grants.held
    masks = {
        "online": pools.machine.online,
        "reserved": pools.reserved,
        "isolated": pools.isolated,
        "shared": pools.shared(held),
        "exclusive": held,
    }
    return Report(
        pools={name: render(mask) for name, mask in masks.items()},
        nodes=[Node(n.id, render(n.cpus), render(n.cpus & held)) for n in pools.machine.nodes.values()],
        pods=[
            Pod(spec.namespace, spec.name, spec.source, spec.qos, [_container(o) for o in outcomes])
            for spec, outcomes in started
        ],
        refused=sum(outcome.state == kubelet.REFUSED for pod in started for outcome in pod.containers),
        skipped=skipped,
        warnings=list(dict.fromkeys(warnings)),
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
    return shown
