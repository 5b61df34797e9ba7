"""What a container's spec does not say about its pod."""

import contextlib
import os

from agent.errors import Refusal, SetupError
from agent.hooks.oci import spec_json, translate
from agent.policy.config import ALL, Config
from agent.policy.values import matches
from agent.workload import Container


def completed(found: Container, bundle: str, config: Config, *, thorough: bool = False) -> Container:
    """`thorough` is for a container that may have come by NRI, and so has no annotations in its spec."""
    pod = found.pod
    if pod.standalone or not found.runtime:
        return found
    if pod.guaranteed:
        # Both runtimes keep bundles side by side, under their ids.
        with contextlib.suppress(Refusal):
            spec = spec_json.read(os.path.join(bundle.replace(found.id, pod.sandbox), "config.json"))
            pod = translate.with_sandbox(pod, spec)
    needed = any(
        match
        and (match.labels or match.annotations or match.runtime_handlers != ALL)
        and matches(pod.namespace, match.namespaces)
        for match in (profile.match for profile in config.profiles.values())
    )
    if (needed or (thorough and pod.guaranteed)) and config.paths.host_root == "/":
        from agent import cri

        try:
            told = cri.sandbox(cri.socket_path(config.paths, found.runtime), pod.sandbox)
            notes = {**pod.annotations, **told.annotations}
            pod = pod._replace(labels=told.labels, annotations=notes, runtime_handler=told.runtime_handler)
        except SetupError as error:
            if not (thorough or matches(pod.namespace, config.agent.essential_namespaces)):
                raise Refusal(
                    f"a profile may match its pod's labels, which cannot be read: {error}"
                ) from None
    return found._replace(pod=pod)
