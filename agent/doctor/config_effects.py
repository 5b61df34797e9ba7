"""What a configuration means for each running container. No I/O."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agent.engine.dry_run import Prediction, Rehearsal
from agent.placement import groups, operator_moves
from agent.placement.pools import Pools
from agent.policy import settings, tuning
from agent.policy.request import Request
from agent.topology import cpulist
from agent.topology.cpulist import Mask

AT_ONCE, AT_RESTART, REFUSED, ON_RESERVED = KINDS = "at-once", "at-restart", "refused", "on-reserved"

_PLAIN = [name for name in settings.PARSERS if name in Request._fields and name not in ("rlimits", "devices")]


class Effect(NamedTuple):
    kind: str
    namespace: str
    pod: str
    container: str
    message: str


def of(rehearsal: Rehearsal, actual: Mapping[str, Mask]) -> list[Effect]:
    """Against what the containers have, not against the files on disk, which may be in force already."""
    found = [
        Effect(kind, fate.container.pod.namespace, fate.container.pod.name, fate.container.name, message)
        for fate in rehearsal.fates
        for kind, message in _effects(fate, rehearsal.pools, actual.get(fate.container.id, 0))
    ]
    return sorted(found, key=lambda effect: KINDS.index(effect.kind))


def _effects(fate: Prediction, pools: Pools, actual: Mask) -> Iterator[tuple[str, str]]:
    if fate.refusal:
        yield REFUSED, fate.refusal
    if not (grant := fate.grant):
        return
    if taken := operator_moves.on_reserved(pools, grant):
        yield ON_RESERVED, f"it holds {cpulist.named('CPU', taken)}, which this configuration reserves"
    now = (actual or pools.machine.online) & pools.machine.online
    if groups.group_of(grant).follows_pool and fate.cpuset != now:
        yield AT_ONCE, f"cpuset: {cpulist.render(now)} -> {cpulist.render(fate.cpuset)}"
    if fate.request:
        before, after = _shown(grant.request), _shown(fate.request)
        names = [name for name in before | after if before.get(name) != after.get(name)]
        if names:
            changes = (f"{name}: {before.get(name, 'unset')} -> {after.get(name, 'unset')}" for name in names)
            yield AT_RESTART, "; ".join(changes)


def _shown(request: Request) -> dict[str, str]:
    """The settings that apply, as an annotation would spell them."""
    shown = {"cpus": request.pool, "profile": request.profile}
    for name in _PLAIN if request.pinned or request.pod_scoped else ():
        if (value := getattr(request, name)) != Request._field_defaults[name]:
            shown[name] = ",".join(map(str, value)) if isinstance(value, tuple) else tuning.show(name, value)
    shown = {tuning.spelt(name): value for name, value in (shown | request.tuned.shown()).items()}
    shown |= {f"rlimit {kind}": str(limit) for kind, limit in request.rlimits.items()}
    shown["devices"] = ",".join(sorted(device.path for device in request.devices))
    return {name: value for name, value in (shown | dict(request.cgroup_keys)).items() if value}
