"""What a configuration means for each running container. No I/O."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agent.engine.dry_run import Outcome, Prediction
from agent.placement import groups, operator_moves
from agent.placement.pools import Pools
from agent.placement.records import NamedPool
from agent.policy import settings
from agent.policy.cpu_pools import CpuPool
from agent.policy.request import Request
from agent.topology import cpulist
from agent.topology.cpulist import Mask

AT_ONCE, AT_RESTART, REFUSED, ON_RESERVED = KINDS = "at-once", "at-restart", "refused", "on-reserved"
NEED_ATTENTION = (REFUSED, ON_RESERVED)


class Effect(NamedTuple):
    kind: str
    namespace: str
    pod: str
    container: str
    message: str

    @property
    def label(self) -> str:
        return f"{self.namespace}/{self.pod}/{self.container}"


def of(outcome: Outcome, actual: Mapping[str, Mask], named_pools: Mapping[str, NamedPool]) -> list[Effect]:
    """Compares with what the containers have. The files on disk may be in force already."""
    found = []
    for prediction in outcome.predictions:
        container, pod = prediction.container, prediction.container.pod
        own = _effects(prediction, outcome.pools, actual.get(container.id, 0))
        for kind, message in *own, *_of_its_pool(prediction, outcome.pools, named_pools):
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
    if prediction.request and (changes := _changes(_shown(grant.request), _shown(prediction.request))):
        yield AT_RESTART, changes


def _of_its_pool(
    prediction: Prediction, pools: Pools, named_pools: Mapping[str, NamedPool]
) -> Iterator[tuple[str, str]]:
    """A named pool's host settings are no part of a member's request, and wait for no restart."""
    if name := prediction.grant and prediction.grant.request.named_pool:
        before, after = named_pools.get(name, NamedPool()), pools.named.get(name, CpuPool())
        if changes := _changes(_public(settings.shown(before.tuning)), _public(settings.shown(after.tuning))):
            yield AT_ONCE, f"pool {name}: {changes}"


def _changes(before: dict[str, str], after: dict[str, str]) -> str:
    names = [name for name in before | after if before.get(name) != after.get(name)]
    return "; ".join(f"{name}: {before.get(name, 'unset')} -> {after.get(name, 'unset')}" for name in names)


def _public(shown: Mapping[str, str]) -> dict[str, str]:
    return {settings.public_name(name): value for name, value in shown.items()}


def _shown(request: Request) -> dict[str, str]:
    """The settings that apply, as an annotation would spell them."""
    shown = {"cpus": request.pool, "profile": request.profile}
    if request.pinned or request.pod_scoped:
        shown |= settings.shown(request)
        shown["plugins"] = str(request.plugins) if request.plugins else ""
    shown |= settings.shown(request.tuned)
    shown |= {"cpu_pool": request.named_pool, "locality": request.locality_in_effect}
    public = _public(shown)
    public |= {f"rlimit {kind}": str(limit) for kind, limit in request.rlimits.items()}
    public["devices"] = ",".join(sorted(device.path for device in request.devices))
    public |= request.cgroup_keys
    return {name: value for name, value in public.items() if value}
