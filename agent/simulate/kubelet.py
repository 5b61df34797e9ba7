"""Starts pods on an engine with the events, and in the order, that the kubelet would."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from agent.doors.nri import translate
from agent.engine.core import Engine
from agent.errors import Refusal
from agent.placement import explain
from agent.placement.records import Grant
from agent.simulate import messages, pods, quantities, specs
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


class Played(NamedTuple):
    spec: PodSpec
    containers: list[Outcome]


def play(engine: Engine, workload: Iterable[PodSpec]) -> list[Played]:
    played = [Played(spec, list(_start_pod(engine, spec, f"{n:04}"))) for n, spec in enumerate(workload)]
    # Each later pod may have narrowed the pools, so what still runs is looked at last.
    for _, outcomes in played:
        outcomes[:] = [_observed(engine, each) if each.state == RUNNING else each for each in outcomes]
    return played


def _observed(engine: Engine, outcome: Outcome) -> Outcome:
    assert outcome.grant
    view = engine.view
    grant = view.ledger.grants.rows[outcome.grant.id]
    reasons = explain.reasons(view.pools, view.ledger, grant)
    return outcome._replace(grant=grant, cpus=view.plan.cpuset(grant), reasons=reasons)


def _start_pod(engine: Engine, spec: PodSpec, uid: str) -> Iterator[Outcome]:
    sandbox = messages.pod(spec, uid)
    pod = translate.pod(sandbox)
    engine.run_pod(pod)
    stuck = False
    for each in spec.containers:
        container = translate.container(messages.container(each, spec, sandbox), pod)
        if stuck and each.role != pods.EPHEMERAL:
            yield Outcome(each, WAITING, container.size.millicpus)
            continue
        outcome = _start(engine, each, container)
        # The kubelet retries an init container for ever, but carries on past an app container.
        stuck |= outcome.state == REFUSED and each.role in (pods.INIT, pods.SIDECAR)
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
        outcome = _observed(engine, outcome)._replace(state=COMPLETED)
        engine.stop(container.id)
    return outcome


def overbooked(engine: Engine, workload: Iterable[PodSpec]) -> Iterator[str]:
    """Where the scheduler or the kubelet would turn a pod away before bayplan saw it. One line a resource."""
    pools = engine.view.pools
    room = {kind: sum(sizes.values()) * 1000 for kind, sizes in pools.machine.capacity.items()}
    room[pods.CPU] = (pools.machine.online & ~pools.reserved).bit_count() * 1000
    asked: Counter[str] = Counter()
    first: dict[str, PodSpec] = {}
    for spec in workload:
        for name, amount in (*spec.total.requests.items(), *spec.overhead.items()):
            if kind := name if name == pods.CPU else specs.memory_kind(name):
                asked[kind] += amount
                if asked[kind] > room.get(kind, 0):
                    first.setdefault(kind, spec)
    for kind, spec in first.items():
        wanted, there = (
            quantities.show(n, binary=kind != pods.CPU) for n in (asked[kind], room.get(kind, 0))
        )
        yield (
            f"the pods request {wanted} of {kind}, but this node has {there} for them, so Kubernetes would "
            f"not admit them all; the first too many is {spec.namespace}/{spec.name}"
        )
