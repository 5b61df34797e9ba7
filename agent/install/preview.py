"""What installing will do to the containers that run now. The engine says so, on a copy of the machine."""

import contextlib
from collections.abc import Iterator, Sequence

from agent import files
from agent.cgroups.tree import CPUS, MEMS, Tree
from agent.doors.oci import pod_lookup
from agent.errors import Refusal, SetupError, counted
from agent.hooks.oci import bundles, spec_json, translate
from agent.host import kubelet, processes
from agent.policy.config import Config, Paths
from agent.policy.values import matches
from agent.text import printable
from agent.topology import cpulist
from agent.workload import Container

_TRUE = ("1", "t", "T", "true", "True", "TRUE")  # as Go reads it
_MANAGERS = {"CPU": kubelet.CPU_POLICY, "memory": kubelet.MEMORY_POLICY}

KEEP = "Keep the CPUs that they are pinned to"
MOVE = "Join the shared pool"
STAY = "Stay as they are"
PIN = "Get CPUs of their own at their next restart"
REFUSE = "Will be refused at their next restart"


def static_managers(paths: Paths) -> list[str]:
    """Those that are set to be static, or last ran so."""
    found = processes.inspect_kubelet(paths, processes.commands(paths.host_root))
    said = *found.settings.items(), *found.states.items()
    static = {key for key, policy in said if policy.value.lower() == "static"}
    return [name for name, key in _MANAGERS.items() if key in static]


def lines(file: str, config: Config, *, podman: bool, exemption: str) -> Iterator[str]:
    tree = Tree(config.paths.host_root)
    found = sorted(_running(tree, config, podman), key=lambda each: each.label)
    if not found:
        yield "No running container is affected."
        return
    found, unread = _with_annotations(found, config.paths)
    yield f"{counted(len(found), 'running container')}, of which none is restarted:"
    for title, entries in _fates(file, tree, found).items():
        if entries:
            yield f"  {title}:"
            yield from (f"    {printable(entry)}" for entry in entries)
    if unread:
        yield f"  Their pods' annotations are not taken into account: {printable(unread)}"
    essential = config.agent.essential_namespaces
    if exemption and (
        bare := [it for it in found if matches(it.pod.namespace, essential) and not _exempt(it, exemption)]
    ):
        yield "  Are essential but not exempt, so they cannot restart while the relay is away:"
        yield from (f"    {printable(each.label)}" for each in bare)


def _fates(file: str, tree: Tree, found: Sequence[Container]) -> dict[str, list[str]]:
    from agent.placement import lifecycle
    from agent.simulate import node

    fates: dict[str, list[str]] = {title: [] for title in (KEEP, MOVE, STAY, PIN, REFUSE)}
    with node.engine([], shape=None, folder=None, file=file) as engine:
        engine.synchronize([each.pod for each in found], found)
        for each in found:
            grant, label = engine.ledger.grants.rows[each.id], each.label
            now, then = (
                tree.effective(each.cgroup, CPUS),
                lifecycle.cpuset(engine.environment.pools, engine.ledger, grant),
            )
            if grant.cpus:
                fates[KEEP].append(f"{label}: {cpulist.render(grant.cpus)}")
            elif then in (0, now):
                fates[STAY].append(label)
            else:
                loss = f", losing {cpulist.render(now & ~then)}" if now & ~then else ""
                fates[MOVE].append(f"{label}: {cpulist.render(now)} becomes {cpulist.render(then)}{loss}")
            try:
                if engine.environment.request(each, node.RUNTIME).pinned and not grant.cpus:
                    fates[PIN].append(label)
            except Refusal as refusal:
                fates[REFUSE].append(f"{label}: {refusal}")
    return fates


def _running(tree: Tree, config: Config, podman: bool) -> Iterator[Container]:
    for identifier, bundle in bundles.known_to_runtimes(tree.host_root).items():
        with contextlib.suppress(Refusal):
            spec = spec_json.read(f"{bundle}/config.json")
            each = translate.container(identifier, spec)
            ours = (
                podman and "/libpod-" in each.cgroup
                if each.pod.standalone
                else not translate.is_sandbox(spec, each)
            )
            if ours and tree.threads(each.cgroup):
                each = pod_lookup.completed(each, bundle, config._replace(profiles={}))
                quota = files.read(tree.file(each.cgroup, tree.quota_file)) or ""
                cpus = tree.mask(each.cgroup, CPUS) and tree.effective(each.cgroup, CPUS)
                mems = tree.mask(each.cgroup, MEMS)
                # A spec does not name its runtime's version, so no refusal is blamed on that.
                each = each._replace(runtime=each.runtime and each.runtime._replace(version="99"))
                yield each._replace(running=True, throttled=quota[:1].isdigit(), cpus=cpus, mems=mems)


def _with_annotations(found: list[Container], paths: Paths) -> tuple[list[Container], str]:
    """A spec lacks its pod's labels and most of its annotations. Also says why the runtime did not tell."""
    from agent import cri

    told, why = {}, ""
    for sandbox, runtime in {it.pod.sandbox: it.runtime for it in found if not it.pod.standalone}.items():
        try:
            if runtime and (paths.host_root == "/" or paths.cri_socket):
                told[sandbox] = cri.sandbox(cri.socket_path(paths, runtime), sandbox)
        except SetupError as error:
            why = str(error)
            break
    completed = []
    for each in found:
        pod = each.pod
        if (status := told.get(pod.sandbox)) is not None:
            notes = {**pod.annotations, **status.annotations}
            pod = pod._replace(
                labels=status.labels, annotations=notes, runtime_handler=status.runtime_handler
            )
        completed.append(each._replace(pod=pod))
    return completed, why


def _exempt(container: Container, key: str) -> bool:
    notes, scopes = container.pod.annotations, (f"/container.{container.name}", "/pod", "")
    return next((notes[key + scope] for scope in scopes if key + scope in notes), "") in _TRUE
