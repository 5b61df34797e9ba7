"""Shows what installing will do to the containers that run now."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from agent.cgroups.tree import CPUS, MEMS, Tree
from agent.doors.installed_doors import NRI, Doors
from agent.errors import SetupError, counted
from agent.hooks.oci import bundles
from agent.host import kubelet, kubelet_watch
from agent.listing import from_bundles
from agent.policy.config import Config, Paths
from agent.policy.values import matches
from agent.problem import Reason
from agent.text import printable
from agent.topology import cpulist
from agent.workload import NEWEST, Container, Runtime

_TRUE = ("1", "t", "T", "true", "True", "TRUE")  # as Go reads it
_MANAGERS = {"CPU": kubelet.CPU_POLICY, "memory": kubelet.MEMORY_POLICY}

KEEP = "Keep the CPUs that they are pinned to"
MOVE = "Join the shared pool"
JOIN = "Join a named pool"
NARROW = "Join the part of the shared pool that their locality gives them"
STAY = "Stay as they are"
PIN = "Get CPUs of their own at their next restart"
LACK = "Go without some settings until their next restart"
REFUSE = "Will be refused at their next restart"


def static_managers(paths: Paths) -> list[str]:
    """The kubelet's managers that are configured as static, or last ran as static."""
    found = kubelet_watch.find(paths)
    policies = *found.settings.items(), *found.states.items()
    static = {key for key, policy in policies if policy.value.lower() == "static"}
    return [name for name, key in _MANAGERS.items() if key in static]


def lines(config: Config, doors: Doors, *, exemption: str) -> Iterator[str]:
    tree = Tree(config.paths.host_root)
    found = sorted(_running(tree, podman=bool(doors - {NRI})), key=lambda each: each.label)
    if not found:
        yield "No running container is affected."
        return
    found, cri_error = _with_annotations(found, config.paths)
    yield f"{counted(len(found), 'running container')}, of which none is restarted:"
    for title, entries in _effects(config, doors, tree, found).items():
        if entries:
            yield f"  {title}:"
            yield from (f"    {printable(entry)}" for entry in entries)
    if cri_error:
        yield f"  Their pods' annotations are not taken into account: {printable(cri_error)}"
    essential = [it for it in found if matches(it.pod.namespace, config.agent.essential_namespaces)]
    not_exempt = [it for it in essential if not _is_exempt(it, exemption)]
    if exemption and not_exempt:
        yield "  Are essential but not exempt, so they cannot restart while the relay is away:"
        yield from (f"    {printable(each.label)}" for each in not_exempt)


def _effects(
    config: Config, doors: Doors, tree: Tree, containers: Sequence[Container]
) -> dict[str, list[str]]:
    """The lines for each heading."""
    from agent.engine.dry_run import DryRun  # not for an upgrade or for uninstalling, which load this module
    from agent.placement.ledger import Ledger

    with _without_log():
        outcome = DryRun(config, Ledger(), containers, Runtime(), sorted(doors)).restart_all(config)
    effects: dict[str, list[str]] = {
        title: [] for title in (KEEP, MOVE, JOIN, NARROW, STAY, PIN, LACK, REFUSE)
    }
    for container, grant, planned, request, refusal in outcome.predictions:
        label, actual = container.label, tree.effective(container.cgroup, CPUS)
        own_cpus = grant.cpus if grant else 0
        if own_cpus:
            effects[KEEP].append(f"{label}: {cpulist.render(own_cpus)}")
        elif planned in (0, actual):
            effects[STAY].append(label)
        else:
            lost = actual & ~planned
            loss = f", losing {cpulist.render(lost)}" if lost else ""
            move = f"{cpulist.render(actual)} becomes {cpulist.render(planned)}{loss}"
            if grant and grant.request.named_pool:
                effects[JOIN].append(f"{label}: pool {grant.request.named_pool}, so {move}")
            elif grant and grant.request.is_local and planned != outcome.shared:
                effects[NARROW].append(f"{label}: {move}")
            else:
                effects[MOVE].append(f"{label}: {move}")
        if request is None:
            effects[REFUSE].append(f"{label}: {refusal}")
        elif request.pinned and not own_cpus:
            effects[PIN].append(label)
        if request and grant:
            waiting = (each for each in grant.unmet if each.reason == Reason.NEEDS_RESTART)
            # That one lacks its exclusive CPUs, and no more than that, is said above.
            effects[LACK] += [
                f"{label}: {it.message}" for it in waiting if it.message != grant.request.kept_shared
            ]
    return effects


@contextlib.contextmanager
def _without_log() -> Iterator[None]:
    """Without a handler, Python would print the agent's warnings in the middle of the preview."""
    logger, handler = logging.getLogger("agent"), logging.NullHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _running(tree: Tree, *, podman: bool) -> Iterator[Container]:
    def is_managed(container: Container, _spec: object) -> bool:
        if container.pod.standalone:
            return podman and from_bundles.is_podmans(container)
        return True

    known = bundles.known_to_runtimes(tree.host_root)
    for listed in from_bundles.running(tree, known, is_managed):
        container = from_bundles.with_sandbox_spec(listed, known[listed.id])
        has_cpuset = bool(tree.mask(container.cgroup, CPUS))
        yield container._replace(
            cpus=tree.effective(container.cgroup, CPUS) if has_cpuset else 0,
            mems=tree.mask(container.cgroup, MEMS),
            # A spec does not name its runtime's version.
            runtime=Runtime(container.runtime.name, NEWEST) if container.runtime else None,
        )


def _with_annotations(containers: list[Container], paths: Paths) -> tuple[list[Container], str]:
    """Asks the runtime about each pod. Also returns the error, if the runtime does not answer."""
    from agent import cri
    from agent.listing import from_cri

    if paths.host_root != "/" and not paths.cri_socket:
        return containers, ""
    runtimes = {it.pod.sandbox: it.runtime for it in containers if it.runtime and not it.pod.standalone}
    statuses, failure = {}, ""
    try:
        for sandbox, runtime in runtimes.items():
            statuses[sandbox] = cri.sandbox(cri.socket_path(paths, runtime), sandbox)
    except SetupError as error:
        failure = str(error)
    completed = []
    for container in containers:
        pod = container.pod
        if pod.sandbox in statuses:
            pod = from_cri.with_sandbox_status(pod, statuses[pod.sandbox])
        completed.append(container._replace(pod=pod))
    return completed, failure


def _is_exempt(container: Container, key: str) -> bool:
    """NRI's validator reads the most specific of these keys."""
    for scope in f"/container.{container.name}", "/pod", "":
        if key + scope in container.pod.annotations:
            return container.pod.annotations[key + scope] in _TRUE
    return False
