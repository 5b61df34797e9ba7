"""What a request goes without at its present size. It is not stored, so it follows a resize."""

from collections.abc import Iterable, Iterator

from agent.policy import settings, tuning
from agent.policy.request import Request
from agent.policy.values import listed
from agent.problem import Reason, Unmet

_SIZE_CAPPED = Unmet(
    Reason.CPU_REQUEST_UNCLEAR,
    "it has 256 CPUs and may have requested more: CPU shares end at 256, and it has no quota that tells",
    "turn cpuCFSQuota on in the kubelet and restart it, or request fewer than 256 CPUs",
)


def unmet(request: Request) -> Iterator[Unmet]:
    by_design = _is_shared_by_design(request)
    yield from (each for each in request.unmet if not (each.needs_pinning and by_design))
    if request.named_pool and request.numa_scope == "pod" and request.guaranteed and not by_design:
        message = f"{named(request, ['numa_scope'])} was skipped, since it runs in pool {request.cpu_pool}"
        yield Unmet(Reason.SETTING_SKIPPED, message, "ask for numa-scope.bayplan: container")
    if request.pinned:
        if request.size.capped:
            yield _SIZE_CAPPED
    elif request.pinnable:
        yield _kept_shared(request)
    elif not by_design and (skipped := _for_want_of_pinning(request)):
        yield skipped


def notes(request: Request) -> list[str]:
    """What a sidecar goes without, which is no loss."""
    if not _is_shared_by_design(request):
        return []
    stored = [each for each in request.unmet if each.needs_pinning and each.reason == Reason.SETTING_SKIPPED]
    return [each.sentence for each in (*stored, _for_want_of_pinning(request)) if each]


def values_for_pinning(request: Request) -> dict[str, object]:
    """By name, the settings that it was given and that need exclusive CPUs."""
    values = {name: _value(request, name) for name in request.origins}
    if request.pod_scoped:  # the policy is the pod's, and covers its shared containers too
        values.pop("numa", None)
    return {
        name: value
        for name, value in values.items()
        if value is not None and settings.needs_pinning(name, value)
    }


def named(request: Request, names: Iterable[str]) -> str:
    """Some settings, in the words of those who gave them. An annotation is one setting, a profile many."""
    by_origin: dict[str, list[str]] = {}
    for name in names:
        by_origin.setdefault(request.origins.get(name, "its request"), []).append(settings.public_name(name))
    parts = [
        origin if origin.startswith("annotation ") else f"{listed(words, 'and')} of {origin}"
        for origin, words in by_origin.items()
    ]
    return listed(parts, "and")


def _value(request: Request, name: str) -> object:
    """None for a setting that the request holds in another form."""
    if name == settings.OPT_IN:
        return True
    if name == "cpus":
        return request.cpus_as_asked
    if name in tuning.Tuning._fields:
        return getattr(request.tuning, name)
    return getattr(request, name) if name in settings.OPTIONS else None


def _is_shared_by_design(request: Request) -> bool:
    """A sidecar, or a container that has been taken out of its pod's pinning by name."""
    opted_out = request.wants not in settings.PINNED and "cpus" in request.container_scoped
    return request.is_sidecar or opted_out


def _for_want_of_pinning(request: Request) -> Unmet | None:
    names = values_for_pinning(request) if request.origins else ()
    if not names:
        return None
    cause, remedy = request.why_not_pinned()
    verb, needs = ("was", "it needs") if len(names) == 1 else ("were", "they need")
    message = f"{named(request, names)} {verb} skipped: {needs} exclusive CPUs, but {cause}"
    return Unmet(Reason.SETTING_SKIPPED, message, remedy)


def _kept_shared(request: Request) -> Unmet:
    message, remedy = request.kept_shared, "restart it to pin it"
    if names := [name for name in values_for_pinning(request) if name not in ("cpus", settings.OPT_IN)]:
        message += f", so it also lacks {named(request, names)}"
    if any(each.reason == Reason.SETTINGS_REFUSED for each in request.unmet):
        remedy = "a restart pins it only once its settings are no longer refused"
    return Unmet(Reason.NEEDS_RESTART, message, remedy)
