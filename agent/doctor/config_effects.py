"""What a configuration means for each running container. No I/O."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agent.engine.dry_run import Outcome, Prediction
from agent.placement import groups, operator_moves
from agent.placement.pools import Pools
from agent.policy import settings
from agent.policy.request import Request
from agent.topology import cpulist
from agent.topology.cpulist import Mask

AT_ONCE, AT_RESTART, REFUSED, ON_RESERVED = KINDS = "at-once", "at-restart", "refused", "on-reserved"


class Effect(NamedTuple):
    kind: str
    namespace: str
    pod: str
    container: str
    message: str


def of(outcome: Outcome, actual: Mapping[str, Mask]) -> list[Effect]:
    """Compares with what the containers have. The files on disk may be in force already."""
    found = []
    for prediction in outcome.predictions:
        container, pod = prediction.container, prediction.container.pod
        for kind, message in _effects(prediction, outcome.pools, actual.get(container.id, 0)):
            found.append(Effect(kind, pod.namespace, pod.name, container.name, message))
    return sorted(found, key=lambda effect: KINDS.index(effect.kind))


def _effects(prediction: Prediction, pools: Pools, actual: Mask) -> Iterator[tuple[str, str]]:
    if prediction.refusal:
        yield REFUSED, prediction.refusal
    grant = prediction.grant
    if grant is None:
        return
    if taken := operator_moves.on_reserved(pools, grant):
        yield ON_RESERVED, f"it holds {cpulist.named('CPU', taken)}, which this configuration reserves"
    now = (actual or pools.machine.online) & pools.machine.online
    if groups.group_of(grant).follows_pool and prediction.cpuset != now:
        yield AT_ONCE, f"cpuset: {cpulist.render(now)} -> {cpulist.render(prediction.cpuset)}"
    if prediction.request:
        before, after = _shown(grant.request), _shown(prediction.request)
        names = [name for name in before | after if before.get(name) != after.get(name)]
        if names:
            changes = (f"{name}: {before.get(name, 'unset')} -> {after.get(name, 'unset')}" for name in names)
            yield AT_RESTART, "; ".join(changes)


def _shown(request: Request) -> dict[str, str]:
    """The settings that apply, as an annotation would spell them."""
    shown = {"cpus": request.pool, "profile": request.profile}
    if request.pinned or request.pod_scoped:
        shown |= settings.shown(request)
        shown["plugins"] = str(request.plugins) if request.plugins else ""
    shown |= settings.shown(request.tuned)
    public = {settings.public_name(name): value for name, value in shown.items()}
    public |= {f"rlimit {kind}": str(limit) for kind, limit in request.rlimits.items()}
    public["devices"] = ",".join(sorted(device.path for device in request.devices))
    public |= request.cgroup_keys
    return {name: value for name, value in public.items() if value}
