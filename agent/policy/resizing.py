"""Holds a resize to today's configuration, though its request is from the container's creation."""

from collections.abc import Mapping

from agent.policy import permissions, settings, skipped
from agent.policy.config import Config, Profile
from agent.policy.request import Request
from agent.policy.settings import Setting
from agent.policy.values import matches
from agent.problem import Reason, Unmet
from agent.workload import Pod, Size

_NO_MEMORY_POLICY = Unmet(
    Reason.NEEDS_RESTART,
    "it has no memory policy, since it started without exclusive CPUs",
    "restart it, or set the CPU's resizePolicy to RestartContainer",
    needs_pinning=True,
)


def prepared(request: Request, size: Size, pod: Pod, config: Config) -> Request:
    """The request that is to be resized, still at its old size. Raises NotPermitted."""
    after = request._replace(size=size)
    becomes_pinned = after.pinned and not request.pinned
    if becomes_pinned and not may_be_pinned(request, pod, config):
        return request._replace(wants=settings.SHARED)
    if becomes_pinned or size.millicpus > request.size.millicpus:
        check_permissions(after, pod.namespace, config)
    if becomes_pinned and request.memory_policy != "default" and not request.pod_scoped:
        return request._replace(memory_policy="default").lacking(_NO_MEMORY_POLICY)
    return request


def may_be_pinned(request: Request, pod: Pod, config: Config) -> bool:
    """One that has not asked for it is pinned only while cpu.pin says so."""
    has_asked = "cpus" in request.origins or bool(skipped.values_for_pinning(request))
    has_pod_policy = request.pod_scoped and "numa" in request.origins
    return has_asked or has_pod_policy or (config.cpu.pin == "guaranteed" and not pod.standalone)


def check_permissions(request: Request, namespace: str, config: Config) -> None:
    """For the settings that the added CPUs would get."""
    values = skipped.values_for_pinning(request) if request.pinned else {}
    if "cpus" in request.origins and (request.pinned or request.wants not in settings.PINNED):
        values["cpus"] = request.cpus_as_asked
    if request.named_pool:
        values["cpu_pool"] = request.cpu_pool
    asked = {name: Setting(value, _origin(request, name), False) for name, value in values.items()}
    check_today(asked, request, namespace, config)


def check_today(asked: Mapping[str, Setting], request: Request, namespace: str, config: Config) -> None:
    """For a running container. What its profile still gives needs no permission. Raises NotPermitted."""
    profile = config.profiles.get(request.profile)
    if not (profile and matches(namespace, profile.namespaces)):
        profile = Profile({})
    permissions.check(asked, profile, namespace, config)


def _origin(request: Request, name: str) -> str:
    origin = request.origins[name]
    if origin.startswith("profile "):
        return f"{settings.public_name(name)}, which {origin} no longer gives it,"
    return origin
