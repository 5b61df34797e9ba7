"""Lists the containers of Kubernetes through the runtime's CRI socket."""

import contextlib
from typing import NamedTuple

from agent import cri
from agent.errors import Refusal
from agent.gen.rpc.runtime import v1
from agent.hooks.oci import translate
from agent.workload import Container, Pod, Runtime

_SECONDS = 20


class Listing(NamedTuple):
    runtime: Runtime = Runtime()
    # The latest under each name in each running pod. One that has ended may be started again.
    containers: tuple[Container, ...] = ()
    unreadable: tuple[str, ...] = ()  # the labels of those for which the runtime shows no spec


def fetch(path: str) -> Listing:
    """Raises SetupError."""
    return cri.call(path, _list, _SECONDS)


def with_sandbox_status(pod: Pod, status: v1.Sandbox) -> Pod:
    """Adds what a container's spec lacks: the pod's labels, its handler and most of its annotations."""
    return pod._replace(
        labels=status.labels,
        annotations={**pod.annotations, **status.annotations},
        runtime_handler=status.runtime_handler,
    )


async def _list(client: cri.Client) -> Listing:
    runtime = await client.version()
    ready = {each.id: each for each in await client.sandboxes() if each.state == v1.SandboxState.READY}
    latest = {
        (each.sandbox_id, each.metadata.name if each.metadata else each.id): each
        for each in sorted(await client.containers(), key=lambda each: each.created_at)
        if each.sandbox_id in ready
    }
    found, unreadable = [], []
    for (sandbox, name), listed in latest.items():
        owner = ready[sandbox].metadata or v1.PodName()
        try:
            found.append(await _container(client, listed.id, name, ready[sandbox]))
        except cri.Gone:
            continue
        except Refusal:
            unreadable.append(f"{owner.namespace}/{owner.name}/{name}")
    return Listing(runtime, tuple(sorted(found, key=lambda each: each.label)), tuple(sorted(unreadable)))


async def _container(client: cri.Client, identifier: str, name: str, sandbox: v1.ListedSandbox) -> Container:
    details = await client.details(identifier)
    found = translate.container(identifier, details.spec)
    if found.pod.standalone or not sandbox.metadata:
        raise Refusal("the runtime shows no spec for it")
    pod = found.pod
    if pod.guaranteed:
        with contextlib.suppress(Refusal):
            pod = translate.with_sandbox(pod, await client.sandbox_spec(sandbox.id))
    pod = pod._replace(
        sandbox=sandbox.id,
        uid=sandbox.metadata.uid or sandbox.id,
        namespace=sandbox.metadata.namespace,
        name=sandbox.metadata.name,
        annotations=sandbox.annotations,
        labels=sandbox.labels,
        runtime_handler=sandbox.runtime_handler,
    )
    return found._replace(name=name, pod=pod, running=details.running)
