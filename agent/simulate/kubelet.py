"""Starts pods on an engine with the events, and in the order, that the kubelet would."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from agent.doors.nri import translate
from agent.engine.core import Engine
from agent.errors import Refusal
from agent.hooks import resource_requests
from agent.placement import explain
from agent.placement.records import Grant
from agent.policy import quantities
from agent.simulate import messages, pods, specs
from agent.simulate.pods import ContainerSpec, PodSpec
from agent.topology.cpulist import Mask
from agent.workload import Container

RUNNING, COMPLETED, REFUSED, WAITING = "running", "completed", "refused", "waiting"


class Outcome(NamedTuple):
    spec: ContainerSpec
    state: str
    millicpus: int  # as the agent reads them from the container's shares
    grant: Grant | None = None
    cpus: Mask = 0
    reasons: Sequence[str] = ()
    refusal: str = ""


class PodOutcome(NamedTuple):
    spec: PodSpec
    containers: list[Outcome]


def start_pods(engine: Engine, workload: Iterable[PodSpec]) -> list[PodOutcome]:
    started = [PodOutcome(spec, list(_start_pod(engine, spec, f"{n:04}"))) for n, spec in enumerate(workload)]
    # Each later pod may have narrowed the pools, so what still runs is looked at last.
    for _, outcomes in started:
        outcomes[:] = [
            _with_current_grant(engine, each) if each.state == RUNNING else each for each in outcomes
        ]
    return started


def _with_current_grant(engine: Engine, outcome: Outcome) -> Outcome:
    assert outcome.grant
    view = engine.view
    grant = view.ledger.grants.rows[outcome.grant.id]
    reasons = explain.reasons(view.pools, view.ledger, grant)
    return outcome._replace(grant=grant, cpus=view.plan.cpuset(grant), reasons=reasons)


def _start_pod(engine: Engine, spec: PodSpec, uid: str) -> Iterator[Outcome]:
    sandbox = messages.pod(spec, uid)
    pod = translate.pod(sandbox)
    engine.run_pod(pod)
    blocked = False
    for each in spec.containers:
        container = translate.container(messages.container(each, spec, sandbox), pod)
        amounts = {name: quantities.show(amount) for name, amount in each.resources.requests.items()}
        container = container._replace(resources=resource_requests.ours(amounts))
        if blocked and each.role != pods.EPHEMERAL:
            yield Outcome(each, WAITING, container.size.millicpus)
            continue
        outcome = _start(engine, each, container)
        # The kubelet retries an init container for ever, but carries on past an app container.
        if outcome.state == REFUSED and each.role in (pods.INIT, pods.SIDECAR):
            blocked = True
        yield outcome


def _start(engine: Engine, spec: ContainerSpec, container: Container) -> Outcome:
    try:
        created = engine.create(container)
        engine.created(container)
        engine.start(container)
    except Refusal as refusal:
        engine.remove(container.id)
        return Outcome(spec, REFUSED, container.size.millicpus, refusal=str(refusal))
    engine.started(container)
    outcome = Outcome(spec, RUNNING, container.size.millicpus, created.grant)
    if spec.role == pods.INIT:
        outcome = _with_current_grant(engine, outcome)._replace(state=COMPLETED)
        engine.stop(container.id)
    return outcome


def admission_warnings(engine: Engine, workload: Iterable[PodSpec]) -> Iterator[str]:
    """One for each resource for which Kubernetes would reject a pod before bayplan saw it."""
    pools = engine.view.pools
    allocatable = {kind: sum(sizes.values()) * 1000 for kind, sizes in pools.machine.capacity.items()}
    allocatable[pods.CPU] = (pools.machine.online & ~pools.reserved).bit_count() * 1000
    requested: Counter[str] = Counter()
    first_too_many: dict[str, PodSpec] = {}
    for spec in workload:
        for name, amount in (*spec.total.requests.items(), *spec.overhead.items()):
            kind = name if name == pods.CPU else specs.memory_kind(name)
            if kind:
                requested[kind] += amount
                if requested[kind] > allocatable.get(kind, 0):
                    first_too_many.setdefault(kind, spec)
    for kind, spec in first_too_many.items():
        wanted = quantities.show(requested[kind], binary=kind != pods.CPU)
        available = quantities.show(allocatable.get(kind, 0), binary=kind != pods.CPU)
        yield (
            f"the pods request {wanted} of {kind}, but this node has {available} for them, so Kubernetes "
            f"would not admit them all; the first too many is {spec.namespace}/{spec.name}"
        )
