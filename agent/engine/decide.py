"""The decisions on a creation and on a resize. They read the host, and change only the ledger.

A function that raises Refusal may have changed the ledger; the caller rolls the transaction back.
"""

from collections.abc import Iterable
from functools import partial

from agent.cgroups import paths
from agent.engine import memory_check, pending_updates, pod_totals, preflight, virtual_pods
from agent.environment import Environment
from agent.errors import Refusal
from agent.placement import (
    gpu_nodes,
    lifecycle,
    operator_tuning,
    placing,
    pod_cpus,
    pod_level,
    shortage,
    strict,
)
from agent.placement.ledger import Ledger
from agent.placement.records import Grant, RestartClaim, container_key
from agent.plugins.manager import PluginManager
from agent.policy import resizing, settings
from agent.policy.request import Request
from agent.problem import Reason, Unmet
from agent.topology.cpulist import Mask
from agent.topology.machine import RAM
from agent.workload import Container, Pod, Size


def asked(environment: Environment, ledger: Ledger, container: Container) -> tuple[Container, Request]:
    """A new container with all that is known of its pod, and its request."""
    container = virtual_pods.recognized(environment, ledger, container)
    container = pod_totals.current(environment, ledger, container)
    return container, request_of(environment, ledger, container)


def creation(
    environment: Environment,
    ledger: Ledger,
    container: Container,
    request: Request,
    now: float,
    plugins: PluginManager | None,
    *,
    can_edit_spec: bool = True,
) -> Grant:
    """From what is `asked` to a grant. Without `plugins`, none is asked."""
    if request.pinned or request.pod_scoped:
        _forget_ended_pods(environment, ledger, container.pod)
    measured = memory_check.for_container(environment, ledger, container, request)
    request = memory_check.unbound_if_unknown(environment, measured, container, request)

    def check(grant: Grant) -> None:
        strict.check(grant)
        strict.check_follower(environment.pools, ledger, grant)
        preflight.check(environment, ledger, grant)
        if container.user_namespace:
            preflight.check_user_namespace(environment, grant)

    check_growth = partial(_check_growth, environment, ledger)
    with pending_updates.marking_moves(ledger, own=container.id):
        if request.plugins and plugins:
            from agent.plugins import admission  # which loads gRPC

            admission.create(
                plugins, measured.pools, container, request, now, check, check_growth, can_edit_spec
            )
            return memory_check.after_placing(ledger, measured, container.id)
        lifecycle.admit(
            measured.pools, ledger, container, _noting_unasked_plugins(request), now, check_growth
        )
        grant = memory_check.after_placing(ledger, measured, container.id)
    check(grant)
    return grant


def request_of(environment: Environment, ledger: Ledger, container: Container) -> Request:
    # One that has had devices must not restart without them, if their pool was the node's last and has gone.
    container = environment.with_resources(container, always=_has_had_devices(ledger, container))
    request = environment.request(container, ledger.node_state.runtime)
    request = with_gpu_nodes(environment, container, request)
    return assume_huge_pages(container, request, siblings(ledger, container))


def _has_had_devices(ledger: Ledger, container: Container) -> bool:
    key = container_key(container.pod.uid, container.name)
    claim, grant = ledger.claims.rows.get(key), ledger.grants.by_container_key.get(key)
    return bool((claim and claim.devices) or (grant and grant.placement.devices))


def resize(
    environment: Environment,
    ledger: Ledger,
    container: Container,
    size: Size,
    named: tuple[Mask, Mask] = (0, 0),
    *,
    has_passed: bool = False,
) -> Grant:
    """`named` are the CPUs and memory nodes that its user has chosen anew."""
    rows = ledger.grants.rows
    container = pod_totals.current(environment, ledger, container._replace(size=size))
    # A pod that was adopted in the middle of its resize may not be known to have pod-level resources.
    if pod_totals.is_shown_by_resize(environment, ledger, container):
        pod_level.note_total(ledger, container.pod.uid, container.pod.total)
    _unpin_unasked(environment, ledger, container.pod)
    grant = rows[container.id]
    request = resizing.prepared(grant.request, size, container.pod, environment.config)
    if request.unlisted_pages and not request.pinned and (after := request._replace(size=size)).pinned:
        after = assume_huge_pages(
            environment.with_pod_huge_pages(container._replace(hides_huge_pages=True)),
            after,
            siblings(ledger, container),
        )
        request, size = after._replace(size=request.size), after.size
    grant = grant._replace(request=request)
    measured = memory_check.for_container(environment, ledger, container, grant.request._replace(size=size))
    with pending_updates.marking_moves(ledger, own=container.id):
        check_growth = partial(_check_growth, environment, ledger)
        lifecycle.resize(
            measured.pools,
            ledger,
            grant,
            size,
            container.pod.total,
            named,
            check_growth,
            has_passed=has_passed,
        )
        memory_check.after_placing(ledger, measured, container.id)
    operator_tuning.check_growth(environment.config, grant, rows[container.id])
    shortage.check_resize(grant, rows[container.id])
    return rows[container.id]


def cancel_resize(ledger: Ledger, grant: Grant) -> None:
    """Another reply may have moved the container already, and lifted its quota."""
    with pending_updates.marking_moves(ledger):
        lifecycle.cancel_resize(ledger, grant)


def pod_resize(environment: Environment, ledger: Ledger, pod: Pod) -> None:
    """For a pod with pod-level resources. The kubelet has carried it out, so it cannot be refused."""
    members = ledger.grants.in_pod(pod.uid)
    if not members:  # its last grant has just expired
        return
    _unpin_unasked(environment, ledger, pod)
    measured = memory_check.for_moves(environment, ledger, members)
    with pending_updates.marking_moves(ledger):
        pod_cpus.resize(measured, ledger, pod.uid, pod.total, partial(_check_growth, environment, ledger))


def _check_growth(environment: Environment, ledger: Ledger, before: Grant, after: Grant) -> None:
    """Pod CPUs can grow without a resize of their holder, and need all that such a resize needs."""
    resizing.check_permissions(after.request, after.namespace, environment.config)
    operator_tuning.check_growth(environment.config, before, after)
    strict.check_pod_cpus(environment.pools, ledger, before, after)
    preflight.check(environment, ledger, after)


def _unpin_unasked(environment: Environment, ledger: Ledger, pod: Pod) -> None:
    """As `resizing.prepared` does for one container: no pod gets pod CPUs by a cpu.pin that has gone."""
    members = ledger.grants.in_pod(pod.uid) if pod.uid in ledger.grants.pod_level else []
    for grant in () if pod_level.holder(members) else members:
        request = grant.request
        if pod_level.can_share(request) and not resizing.may_be_pinned(request, pod, environment.config):
            ledger.grants.put(grant.id, grant._replace(request=request._replace(wants=settings.SHARED)))


def past_resize(environment: Environment, ledger: Ledger, container: Container, size: Size) -> None:
    """The runtime has carried it out already, so `strict` has no say, and a shared container has that size.

    Raises Refusal, with the grants as they were, if exclusive CPUs cannot follow.
    """
    grant = ledger.grants.rows[container.id]
    ledger.refusals.put(grant.container_key, None)  # the kubelet has no more to ask for
    try:
        with ledger.attempt():
            resized = resize(environment, ledger, container, size, has_passed=True)
            preflight.check(environment, ledger, resized)
    except Refusal as refusal:
        if grant.placement.is_exclusive:
            raise
        request = grant.request._replace(size=size)
        cause = f"it was resized unseen, and stays shared: {refusal}"
        resized = grant._replace(request=request.demoted(cause) if request.pinned else request)
        resized = shortage.charged_for(resized, size)
    placing.record(ledger, resized._replace(before_resize=None, unfollowed_resize=""))


def unseen_resize(environment: Environment, ledger: Ledger, container: Container, size: Size) -> None:
    """As `past_resize`. A container whose CPUs cannot follow keeps its new quota, and is a problem."""
    grant = ledger.grants.rows[container.id]
    try:
        past_resize(environment, ledger, container, size)
    except Refusal as refusal:
        unfollowed = grant._replace(unfollowed_resize=str(refusal), needs_quota=False)
        ledger.grants.put(grant.id, shortage.charged_for(unfollowed, size))


def has_huge_pages(size: Size) -> bool:
    return any(kind != RAM for kind in size.memory)


def with_gpu_nodes(environment: Environment, container: Container, request: Request) -> Request:
    """No other container than a Guaranteed one can be bound, now or after a resize."""
    nodes = gpu_nodes.of_container(environment.pools.machine, container) if request.guaranteed else 0
    return request._replace(gpu_nodes=nodes) if nodes else request


def siblings(ledger: Ledger, container: Container) -> list[Request]:
    """The requests of the pod's other containers that have a placement."""
    return [
        grant.request
        for grant in ledger.grants.placed_in_pod(container.pod.uid)
        if grant.name != container.name
    ]


def assume_huge_pages(container: Container, request: Request, others: Iterable[Request]) -> Request:
    """Where only the pod's huge pages are known, any of its containers may be the one that uses them."""
    pages = {kind: size for kind, size in container.pod.total.memory.items() if kind != RAM}
    if not (pages and container.hides_huge_pages):
        return request
    request = request._replace(unlisted_pages=True)
    if not request.pinned:
        return request
    if not any(pages.keys() & other.size.memory.keys() for other in others):
        return request._replace(size=request.size.updated(Size(0, pages)))
    # Under pod scope it gets all the nodes that were chosen for them.
    if request.pod_scoped or not request.bind_memory:
        return request
    unbound = Unmet(
        Reason.SETTING_SKIPPED,
        "its memory is not bound, since the runtime does not say which containers use the pod's huge pages",
        "set disable_hugetlb_controller = false in containerd, and restart the container",
        needs_pinning=True,
    )
    return request._replace(bind_memory=False).lacking(unbound)


def _noting_unasked_plugins(request: Request) -> Request:
    if not request.plugins:
        return request
    note = "plugin {} was not asked, since this is a simulation; it could refuse, or move the CPUs"
    return request._replace(notes=(*request.notes, *map(note.format, request.plugins)))


def _forget_ended_pods(environment: Environment, ledger: Ledger, running: Pod) -> None:
    """containerd never reports the end of a pod that is older than its own last start."""
    tree = environment.tree

    def has_ended(claim: RestartClaim) -> bool:
        if not (claim.sandbox and tree.version) or tree.exists(claim.pod_cgroup):
            return False
        all_pods = paths.kubepods(claim.pod_cgroup)
        # That cgroup has gone too if the kubelet has got another cgroup driver or root.
        return bool(all_pods) and (tree.exists(all_pods) or tree.exists(paths.kubepods(running.cgroup)))

    lifecycle.drop_claims(ledger, has_ended)
