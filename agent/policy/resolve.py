"""From a container and the configuration to a request: defaults, then a profile, then annotations."""

from typing import Protocol

from agent.errors import Refusal, quoted
from agent.policy import annotations, devices, peers, rlimits, settings
from agent.policy.config import Config, Profile
from agent.policy.devices import Device
from agent.policy.request import Request
from agent.policy.rlimits import Limit
from agent.policy.settings import Setting
from agent.policy.values import listed, matches
from agent.workload import Container, Runtime

_PLAIN = ("numa", "numa_scope", "bind_memory", "load_balancing")


class Host(Protocol):
    """What a request is checked against, asked only when a container needs it."""

    def device(self, path: str) -> Device | None: ...
    def nr_open(self) -> int: ...


def resolve(container: Container, config: Config, runtime: Runtime, host: Host) -> Request:
    """Raises Refusal for an annotation that is wrong or not permitted."""
    namespace = container.pod.namespace
    asked = annotations.read(container.pod.annotations, container.name, runtime)
    request, profile = _choose(container, asked, namespace, config)
    return request._replace(
        rlimits=_rlimits(asked.get("rlimits"), profile, config, runtime, host),
        devices=_devices(asked.get("devices"), profile, config, host),
    )


def cpus_alone(container: Container, config: Config, runtime: Runtime) -> Request:
    """For a container that runs already, whose rlimits and devices are past changing."""
    namespace = container.pod.namespace
    asked = annotations.read(container.pod.annotations, container.name, runtime)
    asked = {name: setting for name, setting in asked.items() if name not in ("rlimits", "devices")}
    return _choose(container, asked, namespace, config)[0]


def check_pinnable(request: Request) -> None:
    if request.insists and not request.pinned:
        raise Refusal(f"{request.insists} needs exclusive CPUs, but {request.why_not_pinned()}")


def _choose(
    container: Container, asked: dict[str, Setting], namespace: str, config: Config
) -> tuple[Request, Profile]:
    named = asked.pop("profile", None)
    profile = _profile(named, namespace, config) if named else Profile({})
    _permit(asked, profile, namespace, config)
    chosen = {}
    if named:
        chosen = {k: Setting(v, f"profile {named.value}", named.aimed) for k, v in profile.settings.items()}
    return _cpus(container, chosen | asked, config)._replace(profile=named.value if named else ""), profile


def _profile(named: Setting, namespace: str, config: Config) -> Profile:
    profile = config.profiles.get(named.value)
    if profile is None:
        usable = [name for name, other in config.profiles.items() if matches(namespace, other.namespaces)]
        remedy = f"use {listed(usable)}" if usable else "add it to the node's [profiles]"
        raise Refusal(f"{named.origin} names profile {quoted(named.value)}, which this node lacks; {remedy}")
    _check_namespace(f"profile {named.value}", namespace, profile.namespaces, f"profiles.{named.value}")
    return profile


def _check_namespace(what: str, namespace: str, patterns: tuple[str, ...], table: str) -> None:
    if not matches(namespace, patterns):
        raise Refusal(f"{what} is not open to namespace {quoted(namespace)}; add it to {table}.namespaces")


def _permit(asked: dict[str, Setting], profile: Profile, namespace: str, config: Config) -> None:
    """Whatever reaches beyond the pod's own CPU request needs leave, unless the profile gives it anyway."""

    def needs(table: str, entry: str, origin: str) -> None:
        section = getattr(config, table)
        if entry not in section.allow:
            raise Refusal(f'{origin} is not allowed on this node; add "{entry}" to {table}.allow')
        _check_namespace(origin, namespace, section.namespaces, table)

    for name, (value, origin, _) in asked.items():
        if value == profile.settings.get(name):
            continue
        if name == "cpus" and value not in (settings.EXCLUSIVE, settings.SHARED):
            needs("cpu", settings.ISOLATED if value == peers.PREFER_ISOLATED else value, origin)
        elif name == "load_balancing" and not value:
            needs("tuning", "load-balancing", origin)
        elif name in ("rlimits", "devices") and value:
            _check_namespace(origin, namespace, getattr(config, name).namespaces, name)


def _cpus(container: Container, chosen: dict[str, Setting], config: Config) -> Request:
    needing = [chosen["cpus"]] if "cpus" in chosen and chosen["cpus"].value in settings.PINNED else []
    if "load_balancing" in chosen and not chosen["load_balancing"].value:
        needing.append(chosen["load_balancing"])

    if "cpus" in chosen:
        wants = chosen["cpus"].value
    else:
        # A setting that only makes sense for pinned CPUs is an opt-in too.
        strict = "numa" in chosen and chosen["numa"].value in (settings.RESTRICTED, settings.SINGLE_NODE)
        wants = settings.EXCLUSIVE if config.cpu.pin == "guaranteed" or needing or strict else settings.SHARED
    request = Request(
        size=container.size,
        guaranteed=container.pod.guaranteed,
        wants=settings.ISOLATED if wants == peers.PREFER_ISOLATED else wants,
        or_exclusive=wants == peers.PREFER_ISOLATED,
        insists=next((setting.origin for setting in needing if setting.aimed), ""),
        **{name: chosen[name].value for name in _PLAIN if name in chosen},
    )
    check_pinnable(request)
    if needing and not request.pinned:
        note = f"{needing[0].origin} was skipped: it needs exclusive CPUs, but {request.why_not_pinned()}"
        return request._replace(notes=(note,))
    return request


def _rlimits(
    asked: Setting | None, profile: Profile, config: Config, runtime: Runtime, host: Host
) -> dict[str, Limit]:
    limits: dict[str, Limit] = dict(profile.settings.get("rlimits", {}))
    for kind, limit in asked.value.items() if asked else ():
        if limit != limits.get(kind):
            ceiling = config.rlimits.max.get(kind)
            if ceiling is None:
                raise Refusal(f"rlimit {kind} is not allowed on this node; add it to [rlimits.max]")
            if limit.hard > ceiling:
                raise Refusal(
                    f"rlimit {kind}={rlimits.show(limit.hard)} is above this node's ceiling of "
                    f"{rlimits.show(ceiling)}; ask for less or raise rlimits.max.{kind}"
                )
        limits[kind] = limit
    if "nofile" in limits and (reason := rlimits.beyond_kernel(limits, host.nr_open())):
        raise Refusal(f"rlimit {reason}")
    if limits and not runtime.takes_rlimits:
        raise Refusal(
            f"{runtime.name} {runtime.version} ignores rlimits from NRI; use containerd 1.7.7 or CRI-O 1.29 "
            "or later"
        )
    return {**config.rlimits.default, **limits}


def _devices(asked: Setting | None, profile: Profile, config: Config, host: Host) -> tuple[Device, ...]:
    given: tuple[devices.Wish, ...] = profile.settings.get("devices", ())
    wishes = {wish.target: wish for wish in (*given, *(asked.value if asked else ()))}
    return tuple(
        devices.resolve(wish, (wish.source,) if wish in given else config.devices.allow, host.device)
        for wish in wishes.values()
    )
