"""Looks up what a container's spec does not say about its pod."""

from agent.errors import Refusal, SetupError
from agent.listing import from_bundles
from agent.policy.config import ALL, Config
from agent.policy.values import matches
from agent.workload import Container


def completed(found: Container, bundle: str, config: Config, *, adopting: bool = False) -> Container:
    """With `adopting`, the container may have come by NRI, and then its spec has no annotations."""
    if found.pod.standalone or not found.runtime:
        return found
    pod = from_bundles.with_sandbox_spec(found, bundle).pod
    needed = any(
        match
        and (match.labels or match.annotations or match.runtime_handlers != ALL)
        and matches(pod.namespace, match.namespaces)
        for match in (profile.match for profile in config.profiles.values())
    )
    if (needed or (adopting and pod.guaranteed)) and config.paths.host_root == "/":
        from agent import cri
        from agent.listing import from_cri

        try:
            status = cri.sandbox(cri.socket_path(config.paths, found.runtime), pod.sandbox)
            pod = from_cri.with_sandbox_status(pod, status)
        except SetupError as error:
            if not (adopting or matches(pod.namespace, config.agent.essential_namespaces)):
                raise Refusal(
                    f"a profile may match its pod's labels, which cannot be read: {error}"
                ) from None
    return found._replace(pod=pod)
