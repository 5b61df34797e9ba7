"""Brings the ledger into line with containers that exist already. Everything here runs in a transaction."""

import contextlib
from collections.abc import Mapping, Sequence

from agent.cgroups import quotas
from agent.engine import (
    crio_shared,
    decide,
    kernel_cpusets,
    memory_check,
    pending_updates,
    pod_totals,
    quota_files,
    unseen_start,
    virtual_pods,
)
from agent.engine.pending_updates import ContainerUpdate, update_for
from agent.engine.steps import Steps
from agent.environment import Environment
from agent.hooks import fallback_io
from agent.hooks.fallback_rule import Rules
from agent.placement import adoption, hotplug, lifecycle, pod_level
from agent.placement.held_cpus import Found
from agent.placement.ledger import Ledger
from agent.placement.records import CREATED, NRI, OCI, STARTED, Grant, RestartClaim, container_key
from agent.policy import annotations, device_pools, profiles, settings, skipped
from agent.policy.request import Request
from agent.policy.rlimits import Limit
from agent.state import upgrade
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import Container, Pod


def synchronize_all(
    steps: Steps, pods: Sequence[Pod], containers: Sequence[Container], now: float
) -> list[ContainerUpdate]:
    """NRI lists all that Kubernetes has, as they are now. Returns updates for those in the wrong place."""
    ledger, rows = steps.ledger, steps.ledger.grants.rows
    _restore_claims(steps.environment, ledger, now)
    containers = _recognized(steps, containers)
    prune(ledger, pods, containers, now)
    _forget_moved(steps, containers, now)
    _forget_without_request(ledger, containers, now)
    _forget_without_settings(steps, containers, now)
    _note_missed(ledger, containers)
    for container in containers:
        if container.id in rows:
            _catch_up(steps.environment, ledger, container)
    _note_pod_level(steps.environment, ledger, containers)
    listed = _adopt_unknown(steps, pods, containers, now)
    virtual_pods.note_by_kernel(steps.environment.tree, ledger, ledger.grants.pinned.values())
    _replace_offline_cpus(steps)
    steps.settle()
    plan, updates = steps.plan, []
    for container in listed:
        grant = rows[container.id]
        update = update_for(plan, grant, unbind=grant.needs_update)
        if not update.is_met_by(container, plan.pools.machine):
            updates.append(update)
        if grant.needs_update or grant.before_resize:
            steps.updates.confirm(grant)
    steps.updates.note_synchronized(plan)
    _note_synchronized(ledger, NRI)
    return updates


def adopt_some(steps: Steps, containers: Sequence[Container], now: float) -> list[ContainerUpdate]:
    """The OCI door lists some containers, as they were created. Returns updates as `synchronize_all` does."""
    ledger, rows = steps.ledger, steps.ledger.grants.rows
    _restore_claims(steps.environment, ledger, now)
    containers = _recognized(steps, containers)
    _forget_moved(steps, containers, now)
    for container in containers:
        if container.oci and container.id in rows:
            grant = rows[container.id]._replace(oci=True, gpus_by_hook=container.gpus_by_hook)
            lifecycle.advance(ledger, grant, STARTED)
    listed = _adopt_unknown(steps, [container.pod for container in containers], containers, now)
    _replace_offline_cpus(steps)
    steps.settle()
    plan, updates = steps.plan, []
    for container in listed:
        grant = rows[container.id]
        update = update_for(plan, grant, unbind=grant.needs_update)
        if not (update.is_met_by(container, plan.pools.machine) or grant.before_resize):
            updates.append(update)
    _note_synchronized(ledger, OCI)
    return updates


def adopt_unlisted(steps: Steps, container: Container, now: float) -> None:
    """For a container that an event names, and that has no grant."""
    ledger = steps.ledger
    if adoption.is_superseded(ledger, container):
        return
    adopt(steps.environment, ledger, [container], set(), now)
    if not ledger.grants.rows[container.id].placement.cpu_order:
        pending_updates.mark(ledger, [container.id])
    steps.updates.forget_sent()


def adopt(
    environment: Environment,
    ledger: Ledger,
    found: Sequence[Container],
    sharing: set[Mask],
    now: float,
    limits_given: Mapping[str, Limit] | None = None,
) -> None:
    """`sharing` holds the cpusets that containers known to be shared have now.

    `limits_given` are the containers' rlimits, if the caller knows them.
    """
    found = [virtual_pods.recognized(environment, ledger, each) for each in found]
    found = [pod_totals.of_running(environment, ledger, each) for each in found]
    asked = [unseen_start.request_of(environment, ledger.node_state.runtime, each) for each in found]
    requests: list[Found] = []
    for container, request in zip(found, asked, strict=True):
        picks = device_pools.found_in(container, environment.config, environment.device, environment.locator)
        request = decide.with_gpu_nodes(environment, container, request)
        request = _with_hidden_pages(environment, ledger, container, request, requests)
        own = crio_shared.with_own_cpus(environment, container, request)
        requests.append((own, request._replace(picks=picks)))
    needs_pools = environment.pools.named or any(
        request.plus_shared or not request.smt or request.pod_scoped or request.locality != settings.MACHINE
        for request in asked
    )
    last = _last_pools(environment) if needs_pools else adoption.UNKNOWN_POOLS
    adoption.adopt(environment.pools, ledger, requests, sharing, now, last)
    any_throttled = any(each.throttled and not each.pod.standalone for each in found)
    for container, request in zip(found, asked, strict=True):
        crio_shared.note(ledger, container)
        grant = ledger.grants.rows[container.id]
        if grant.has_no_limit and (any_throttled or _pod_has_quota(environment, grant)):
            grant = _with_lifted_quota(grant)
        ledger.grants.put(
            grant.id, unseen_start.adopted(environment, grant, container, request.picks, limits_given)
        )
    pending_updates.mark(ledger, [each.id for each in found if _is_left_bound(environment, ledger, each)])
    for grant in memory_check.recharged(environment, [ledger.grants.rows[each.id] for each in found]):
        ledger.grants.put(grant.id, grant)
    moved = lifecycle.settle(environment.pools, ledger)
    pending_updates.mark(ledger, set(moved).difference(each.id for each in found))


def _is_left_bound(environment: Environment, ledger: Ledger, found: Container) -> bool:
    """Nothing would watch the memory nodes of such a container, so it has to get all of them.

    A member or a local container may also get CPUs on other nodes than its former manager chose.
    """
    grant = ledger.grants.rows[found.id]
    request = grant.request
    is_placed = request.guaranteed or bool(request.named_pool) or request.is_local
    is_ours = is_placed and not grant.standalone and request.wants != settings.UNTOUCHED
    return is_ours and not grant.placement.mems and adoption.is_bound(environment.pools, found)


def _with_hidden_pages(
    environment: Environment, ledger: Ledger, container: Container, request: Request, earlier: list[Found]
) -> Request:
    """As at a creation, or its next resize would bind it to nodes without its huge pages.

    Memory that is found bound counts as bound, whatever a creation would do today.
    """
    is_bound = request.guaranteed and request.bind_memory and adoption.is_bound(environment.pools, container)
    if not ((request.binds_memory or is_bound) and container.hides_huge_pages):
        return request
    container = environment.with_pod_huge_pages(container)
    of_pod = [(each, other) for each, other in earlier if each.pod.uid == container.pod.uid]
    others = [other for each, other in of_pod if not is_bound or adoption.is_bound(environment.pools, each)]
    others += decide.siblings(ledger, container)
    if not is_bound:
        return decide.assume_huge_pages(container, request, others)
    pinned = decide.assume_huge_pages(container, request._replace(wants=settings.EXCLUSIVE), others)
    return request._replace(size=pinned.size, unlisted_pages=pinned.unlisted_pages)


def _fallback_rules(environment: Environment) -> Rules | None:
    return fallback_io.read_rules([environment.paths.run_dir], log=lambda _: None)


def _last_pools(environment: Environment) -> adoption.LastPools:
    """The fallback file outlasts a lost checkpoint, and tells a pool even if no container is in it."""
    rules = _fallback_rules(environment)
    if not rules:
        return adoption.UNKNOWN_POOLS
    try:
        named = {name: _cpu_order(texts) for name, texts in rules.named_pools.items()}
        return adoption.LastPools(cpulist.parse(rules.shared_cpus), named)
    except ValueError:
        return adoption.UNKNOWN_POOLS


def _cpu_order(texts: Sequence[str]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(cpu for text in texts for cpu in cpulist.members(cpulist.parse(text))))


def _restore_claims(environment: Environment, ledger: Ledger, now: float) -> None:
    """After a lost checkpoint. Else a pool that waits for CPUs would take those of a stopped container."""
    if ledger.node_state.synchronized or ledger.named_pools.rows or not environment.pools.named:
        return
    rules = _fallback_rules(environment)
    for key, texts in rules.claims.items() if rules else ():
        with contextlib.suppress(ValueError):
            (uid, name), (sandbox, pod_cgroup, *cpus) = key.rsplit("/", 1), texts
            ledger.claims.put(key, RestartClaim(uid, name, sandbox, pod_cgroup, _cpu_order(cpus), now))


def _pod_has_quota(environment: Environment, grant: Grant) -> bool:
    tree = environment.tree
    return (
        tree.exists(grant.pod_cgroup)
        and quotas.of_pod(tree, environment.undo, grant.pod_cgroup).microseconds > 0
    )


def _with_lifted_quota(grant: Grant) -> Grant:
    """For one that has no quota on a node where the kubelet sets them. Its former manager has lifted that."""
    if grant.standalone or grant.virtual or grant.request.wants == settings.UNTOUCHED:
        return grant
    return grant._replace(
        has_no_limit=False, needs_quota=not grant.unthrottled, had_quota=not grant.unthrottled
    )


def adopt_from_fallback(environment: Environment, ledger: Ledger, container: Container, now: float) -> None:
    """The fallback has given this new container the shared pool and the node's default rlimits."""
    if replaced := ledger.grants.by_container_key.get(container_key(container.pod.uid, container.name)):
        lifecycle.stop(ledger, replaced.id, now)
    created = container._replace(cpus=0, mems=0, running=False)
    adopt(environment, ledger, [created], set(), now, environment.config.rlimits.default)
    grant = ledger.grants.rows[container.id]
    if grant.request.wants == settings.UNTOUCHED:  # its cpuset has to follow the pool, off CPUs pinned later
        lacks = unseen_start.started_without([skipped.named(grant.request, ["cpus"])])
        request = grant.request._replace(wants=settings.SHARED).lacking(lacks)
        ledger.grants.put(grant.id, grant._replace(request=request))
    ledger.refusals.put(grant.container_key, None)
    pending_updates.mark(ledger, [grant.id])


def prune(ledger: Ledger, pods: Sequence[Pod], containers: Sequence[Container], now: float) -> None:
    """Drops the grants and claims of what Kubernetes no longer has."""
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


def _recognized(steps: Steps, containers: Sequence[Container]) -> list[Container]:
    found = [virtual_pods.recognized(steps.environment, steps.ledger, each) for each in containers]
    virtual_pods.note_listed(steps.ledger, found)
    return found


def _forget_moved(steps: Steps, containers: Sequence[Container], now: float) -> None:
    """After observe mode, a container that another manager has moved is to be adopted where it is."""
    if steps.ledger.node_state.synchronized:
        return
    plan, rows, moved = steps.plan, steps.ledger.grants.rows, []
    for container in containers:
        grant = rows.get(container.id)
        if grant and grant.request.whole_cpus:  # any other would be adopted as shared
            cpus = steps.environment.tree.as_listed(container).cpus
            if cpus not in (0, update_for(plan, grant).cpus):
                moved.append(grant.id)
    for container_id in moved:
        lifecycle.stop(steps.ledger, container_id, now, seen=False)


def _catch_up(environment: Environment, ledger: Ledger, container: Container) -> None:
    """For a known container, which may have been started or resized unseen."""
    crio_shared.note(ledger, container)
    grant = ledger.grants.rows[container.id]
    size = grant.request.size.updated(container.size)
    # Above what shares can express, only a quota shows the real size, and a pinned container has none.
    if size.capped and grant.request.size.millicpus >= size.millicpus:
        size = grant.request.size._replace(memory=size.memory)
    is_other_size = size != grant.request.size or _has_undone_resize(environment, grant, container)
    if container.size.millicpus and is_other_size and _is_current(environment, ledger, container):
        decide.unseen_resize(environment, ledger, container, size)
        grant = ledger.grants.rows[container.id]
    if container.gpus_by_hook and not grant.gpus_by_hook:
        grant = grant._replace(gpus_by_hook=True)
        ledger.grants.put(grant.id, grant)
    if container.throttled and not grant.had_quota:
        grant = grant._replace(had_quota=True)
        ledger.grants.put(grant.id, grant)
    lifecycle.advance(ledger, grant, STARTED if container.running else CREATED)


def _has_undone_resize(environment: Environment, grant: Grant, container: Container) -> bool:
    """For one that is listed at the size on record. A restarted CRI-O lists that whatever it has."""
    if not grant.unfollowed_resize:
        return False
    return quota_files.current_limit(environment.tree, grant) in (0, container.size.quota_millicpus)


def _is_current(environment: Environment, ledger: Ledger, container: Container) -> bool:
    """A restarted CRI-O reports each container as it was created. An old cpuset or quota gives that away."""
    grant, tree = ledger.grants.rows[container.id], environment.tree
    if grant.cpus:
        return container.cpus == ledger.plan(environment.pools).cpuset(grant) | grant.crio_shared_cpus
    if not ledger.node_state.runtime.is_crio:
        return True
    size = container.size
    if grant.virtual:  # it has no cgroup, so the ledger is right if it adds up to the pod's request
        known = sum(each.request.size.millicpus for each in ledger.grants.in_pod(grant.uid))
        is_same_request = size.millicpus == grant.request.size.millicpus
        return is_same_request or known != quotas.current_total(tree, environment.undo, container.pod)
    layers = tree.layers(grant.cgroup)
    if not layers:
        return False
    if grant.request.guaranteed:
        return quotas.read(tree, layers[-1]).millicpus == size.quota_millicpus
    return quotas.has_shares_for(tree, layers[-1], size.millicpus)


def _note_pod_level(environment: Environment, ledger: Ledger, containers: Sequence[Container]) -> None:
    """For known containers. An earlier release's grants do not record pod-level resources."""
    known = [each for each in containers if each.id in ledger.grants.rows]
    for container in pod_totals.of_all(environment, ledger, known):
        pod = container.pod
        if pod.uid not in ledger.grants.pod_level:
            sizes = [grant.request.size for grant in ledger.grants.in_pod(pod.uid)]
            if pod_level.is_shown_by(sizes, pod.total.millicpus, guaranteed=pod.guaranteed):
                pod_level.note_total(ledger, pod.uid, pod.total)


def _adopt_unknown(
    steps: Steps, pods: Sequence[Pod], containers: Sequence[Container], now: float
) -> list[Container]:
    """Returns all the containers, with what their cgroups list."""
    ledger, rows, tree = steps.ledger, steps.ledger.grants.rows, steps.environment.tree
    steps.use_slices_of(pod.cgroup for pod in pods)
    listed = [tree.as_listed(container) for container in containers]
    if any(container.id not in rows for container in listed):
        actual = [kernel_cpusets.in_effect(tree, ledger.node_state.slices, each) for each in listed]
        sharing = {each.cpus for each in actual if each.id in rows and each.id not in ledger.grants.pinned}
        adopt(steps.environment, ledger, [each for each in actual if each.id not in rows], sharing, now)
    return listed


def _note_missed(ledger: Ledger, containers: Sequence[Container]) -> None:
    """A runtime that has no cpuset on record for a container never had the reply to its creation."""
    for container in containers:
        grant = None if container.cpus else ledger.grants.rows.get(container.id)
        if grant and not (grant.oci or grant.missed_create or grant.request.wants == settings.UNTOUCHED):
            ledger.grants.put(grant.id, unseen_start.missed_reply(grant))


def _forget_without_request(ledger: Ledger, containers: Sequence[Container], now: float) -> None:
    for container in containers:
        grant = ledger.grants.rows.get(container.id)
        if grant and not upgrade.has_request(grant):
            lifecycle.stop(ledger, grant.id, now, seen=False)


def _forget_without_settings(steps: Steps, containers: Sequence[Container], now: float) -> None:
    """The OCI door has adopted from bundles, and may not have got their pods' annotations and labels."""
    ledger, config = steps.ledger, steps.environment.config
    for container in containers if ledger.node_state.doors == (OCI,) else ():
        grant, pod = ledger.grants.rows.get(container.id), container.pod
        has_none = grant and not (grant.request.origins or grant.request.profile or grant.request.unmet)
        if has_none and (annotations.relevant(pod.annotations) or profiles.matching(pod, config)):
            lifecycle.stop(ledger, container.id, now, seen=False)


def _replace_offline_cpus(steps: Steps) -> None:
    environment, ledger = steps.environment, steps.ledger
    measured = memory_check.for_moves(environment, ledger, hotplug.affected(environment.pools, ledger))
    with pending_updates.marking_moves(ledger):
        hotplug.run(measured, ledger)


def _note_synchronized(ledger: Ledger, door: str) -> None:
    ledger.note(synchronized=True, doors=tuple(sorted({door, *ledger.node_state.doors})))
