"""Brings the ledger into line with containers that exist already. No I/O but what `Surroundings` does."""

import contextlib
from collections.abc import Sequence

from agent.cgroups import sizes
from agent.engine.environment import Environment
from agent.errors import Refusal
from agent.placement import adoption, lifecycle
from agent.placement.ledger import Ledger
from agent.placement.records import CREATED, STARTED, Grant
from agent.policy import device_pools, resolve, settings
from agent.policy.request import Request
from agent.topology.cpulist import Mask
from agent.topology.machine import RAM
from agent.workload import Container, Pod, Size


def adopt(
    environment: Environment, ledger: Ledger, found: Sequence[Container], sharing: set[Mask], now: float
) -> None:
    requests = []
    for container in found:
        picks = device_pools.found_in(container, environment.config, environment.device, environment.locator)
        requests.append((container, _request(environment, ledger, container)._replace(picks=picks)))
    adoption.adopt(environment.pools, ledger, requests, sharing, now)


def _request(environment: Environment, ledger: Ledger, container: Container) -> Request:
    """It runs already, so a wrong annotation cannot refuse it."""
    try:
        return environment.request(container, ledger.node_state.runtime)
    except Refusal as refusal:
        note = f"it will be refused when it restarts: {refusal}"
    with contextlib.suppress(Refusal):
        runtime = container.runtime or ledger.node_state.runtime
        return resolve.cpus_alone(container, environment.config, runtime)._replace(notes=(note,))
    wants = settings.EXCLUSIVE if resolve.pins_unasked(container, environment.config) else settings.SHARED
    return Request(container.size, container.pod.guaranteed, wants, notes=(note,))


def assume_huge_pages(ledger: Ledger, container: Container, request: Request) -> Request:
    """Where only the pod's huge pages are known, any of its containers may be the one that uses them."""
    pages = {kind: size for kind, size in container.pod.total.memory.items() if kind != RAM}
    if not (pages and container.hides_huge_pages):
        return request
    request = request._replace(unlisted_pages=True)
    if not request.pinned:
        return request
    others = [grant for grant in ledger.grants.of_pod(container.pod.uid) if grant.name != container.name]
    if not any(pages.keys() & grant.request.size.memory.keys() for grant in others):
        return request._replace(size=request.size.updated(Size(0, pages)))
    if request.pod_scoped:  # it gets all the nodes that were chosen for them
        return request
    note = (
        "its memory is not bound, since the runtime does not say which containers use the pod's huge pages; "
        "set disable_hugetlb_controller = false in containerd"
    )
    return request._replace(bind_memory=False, notes=(*request.notes, note))


def prune(ledger: Ledger, pods: Sequence[Pod], containers: Sequence[Container], now: float) -> None:
    for gone in ledger.grants.rows.keys() - {container.id for container in containers}:
        if not ledger.grants.rows[gone].standalone:
            lifecycle.stop(ledger, gone, now, seen=False)
    listed = {pod.uid for pod in pods}
    # After a reboot containerd lists the sandboxes of the boot before. Only a container proves one alive.
    alive = {container.pod.uid: container.pod.sandbox for container in containers}
    for key, claim in list(ledger.claims.rows.items()):
        if claim.uid in listed:
            ledger.claims.put(key, claim._replace(sandbox=claim.sandbox or alive.get(claim.uid, "")))
        elif claim.sandbox:
            # Without a boot id, a pod that has ended looks like one that a reboot took down.
            ledger.claims.put(key, None if ledger.node_state.boot else claim._replace(sandbox="", since=now))


def note_missed(ledger: Ledger, containers: Sequence[Container]) -> None:
    """A runtime that has no cpuset on record for a container never had the reply to its creation."""
    note = "it was created while bayplan was away, and lacks its rlimits and devices; restart it"
    for grant in (ledger.grants.rows[container.id] for container in containers if not container.cpus):
        request = grant.request
        known = grant.oci or request.wants == settings.UNTOUCHED or note in request.notes
        if (request.rlimits or grant.devices or request.picks or request.plugins) and not known:
            ledger.grants.put(
                grant.id, grant._replace(request=request._replace(notes=(*request.notes, note)))
            )


def catch_up(environment: Environment, ledger: Ledger, grant: Grant, container: Container) -> None:
    """For a known container, which may have been started or resized unseen."""
    # A restarted CRI-O reports each container as it was created. Its old cpuset gives that away.
    size = grant.request.size.updated(container.size)
    resized = container.size.millicpus and size != grant.request.size
    capped = container.size.millicpus == sizes.MOST_MILLICPUS < grant.request.size.millicpus
    current = grant.cpus and container.cpus == lifecycle.cpuset(environment.pools, ledger, grant)
    if resized and (container.throttled or not capped) and current:
        with contextlib.suppress(Refusal):
            grant = lifecycle.resize(environment.pools, ledger, grant, size, container.pod.total)
    if container.throttled and not grant.had_quota:
        ledger.grants.put(grant.id, grant := grant._replace(had_quota=True))
    lifecycle.advance(ledger, grant, STARTED if container.running else CREATED)
