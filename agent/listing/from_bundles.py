"""Lists running containers from their OCI bundles. This needs no daemon, so it finds Podman's too."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping

from agent import files
from agent.cgroups.tree import Tree
from agent.errors import Refusal
from agent.hooks.oci import spec_json, translate
from agent.hooks.oci.spec_json import Table
from agent.workload import Container


def running(
    tree: Tree, bundles: Mapping[str, str], is_wanted: Callable[[Container, Table], bool]
) -> Iterator[Container]:
    """`bundles` are folders by container id. Sandboxes and unreadable specs are left out.

    A spec shows a container as it was created, and lacks most of what is known about its pod.
    """
    for identifier, bundle in bundles.items():
        try:
            spec = spec_json.read(f"{bundle}/config.json")
            container = translate.container(identifier, spec)
            if translate.is_sandbox(spec, container) or not is_wanted(container, spec):
                continue
        except Refusal:
            continue
        if tree.threads(container.cgroup):
            yield container._replace(running=True, throttled=_has_quota(tree, container))


def is_podmans(container: Container) -> bool:
    return "/libpod-" in container.cgroup


def with_sandbox_spec(container: Container, bundle: str, *, needs_netns: bool = False) -> Container:
    """Adds a Guaranteed pod's totals and network namespace. Another pod gets at most the namespace."""
    pod = container.pod
    if (pod.guaranteed or needs_netns) and not pod.standalone:
        # Both runtimes keep bundles side by side, under their ids.
        sandbox_bundle = bundle.replace(container.id, pod.sandbox)
        with contextlib.suppress(Refusal):
            whole = translate.with_sandbox(pod, spec_json.read(os.path.join(sandbox_bundle, "config.json")))
            pod = whole if pod.guaranteed else pod._replace(netns=whole.netns)
    return container._replace(pod=pod)


def _has_quota(tree: Tree, container: Container) -> bool:
    """Without a quota, the file starts with "max" on cgroup v2 and with "-1" on v1."""
    quota = files.read(tree.file(container.cgroup, tree.quota_file)) or ""
    return quota[:1].isdigit()
