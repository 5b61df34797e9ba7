"""Looks up what a container's spec does not say about its pod."""

from agent.errors import Refusal, SetupError
from agent.listing import from_bundles
from agent.policy import annotations, settings
from agent.policy.config import ALL, Config
from agent.policy.values import matches
from agent.workload import Container, Pod

# How long an event waits for the runtime. The relay gives up on the agent after 1.6 seconds.
_SECONDS, _SECONDS_BESIDE_NRI = 4.0, 0.5


def completed(
    found: Container, bundle: str, config: Config, *, nri_is_up: bool, adopting: bool = False
) -> Container:
    """With `adopting`, the container may have come by NRI, and then its spec has no annotations."""
    if found.pod.standalone or not found.runtime:
        return found
    pod = from_bundles.with_sandbox_spec(found, bundle, needs_netns=_may_follow_nics(found.pod, config)).pod
    needed = any(
        match
        and (match.labels or match.annotations or match.runtime_handlers != ALL)
        and matches(pod.namespace, match.namespaces)
        for match in (profile.match for profile in config.profiles.values())
    )
    may_have_settings = pod.guaranteed or found.cpus  # any other got its cpuset from bayplan
    if (needed or (adopting and may_have_settings)) and config.paths.host_root == "/":
        from agent import cri
        from agent.doors.oci import sandbox_status
        from agent.listing import from_cri

        seconds = _SECONDS_BESIDE_NRI if nri_is_up else _SECONDS
        try:
            status = sandbox_status.fetch(cri.socket_path(config.paths, found.runtime), pod.sandbox, seconds)
            pod = from_cri.with_sandbox_status(pod, status)
        except SetupError as error:
            if not (adopting or matches(pod.namespace, config.agent.essential_namespaces)):
                raise Refusal(
                    f"a profile may match its pod's labels, which cannot be read: {error}"
                ) from None
    return found._replace(pod=pod)


def _may_follow_nics(pod: Pod, config: Config) -> bool:
    """Whether a shared container of it could have `locality: devices`."""
    by_profile = (profile.settings.get("locality") for profile in config.profiles.values())
    return settings.DEVICES in (*by_profile, *annotations.in_any_scope(pod.annotations, "locality"))
