"""From a container and the configuration to a request: defaults, then a profile, then annotations."""

from typing import Protocol

from agent.errors import Refusal
from agent.policy import annotations, devices, nearby, peers, profiles, rlimits, settings
from agent.policy.config import Config, Profile
from agent.policy.devices import Device
from agent.policy.nearby import Locator
from agent.policy.request import Request
from agent.policy.rlimits import Limit
from agent.policy.settings import Setting
from agent.workload import Container, Runtime, Size

# Settings that become the request's field of the same name.
_PLAIN = tuple(
    name for name in settings.PARSERS if name not in ("cpus", "rlimits", "devices", "device_pools")
)
# Those of them that ask for nothing that a shared container could not have, at any value or at these.
_HARMLESS = ("numa_scope", "prefer", "bind_memory")
_MILD = {"numa": ("none",), "core_type": (f"prefer-{settings.PERFORMANCE}", f"prefer-{settings.EFFICIENCY}")}
_NO_PROFILE = Profile({})


class Host(Protocol):
    """What a request is checked against, asked only when a container needs it."""

    def device(self, path: str) -> Device | None: ...
    def nr_open(self) -> int: ...


def resolve(
    container: Container, config: Config, runtime: Runtime, host: Host, *, locator: Locator
) -> Request:
    """Raises Refusal for an annotation that is wrong or not permitted."""
    asked = annotations.read(container.pod.annotations, container.name, runtime)
    request, profile, pools = _choose(container, asked, config, runtime)
    request = request._replace(
        rlimits=_rlimits(asked.get("rlimits"), profile, config, runtime, host),
        devices=_devices(asked.get("devices"), profile, config, host),
    )
    return nearby.located(request, container, pools, config, host.device, locator)


def cpus_alone(container: Container, config: Config, runtime: Runtime) -> Request:
    """For a container that runs already, whose rlimits and devices are past changing."""
    asked = annotations.read(container.pod.annotations, container.name, runtime)
    for name in "rlimits", "devices", "device_pools":
        asked.pop(name, None)
    return _choose(container, asked, config, runtime)[0]


def check_pinnable(request: Request) -> None:
    if request.insists and not request.pinned:
        raise Refusal(f"{request.insists} needs exclusive CPUs, but {request.why_not_pinned()}")


def _choose(
    container: Container, asked: dict[str, Setting], config: Config, runtime: Runtime
) -> tuple[Request, Profile, Setting | None]:
    """The request without any rlimits or devices, the profile, and the device pools that are asked for."""
    namespace = container.pod.namespace
    named = asked.pop("profile", None)
    name = profiles.named(named, namespace, config) if named else profiles.matching(container.pod, config)
    profile = config.profiles.get(name, _NO_PROFILE) if name else _NO_PROFILE
    _permit(asked, profile, namespace, config)

    aimed = bool(named and named.aimed)
    chosen = {
        key: Setting(value, f"profile {name}", aimed) for key, value in profile.settings.items()
    } | asked
    notes = _drop_futile(chosen, config, runtime, matched=not named and "cpus" not in asked)
    pools = chosen.get("device_pools")
    # Every other container of a Guaranteed pod has resources; an ephemeral one cannot.
    if pools and not pools.aimed and container.pod.guaranteed and container.size == Size():
        notes.append(f"the device pools of {pools.origin} were skipped: it looks like an ephemeral container")
        del chosen["device_pools"]
    request = _cpus(container, chosen, config)
    request = request._replace(profile=name, notes=(*notes, *request.notes))
    return request, profile, chosen.get("device_pools")


def _drop_futile(chosen: dict[str, Setting], config: Config, runtime: Runtime, matched: bool) -> list[str]:
    """Takes out what this node cannot do and a container can run without, and says so."""
    notes = []
    if matched and not config.cpu.reserved and "cpus" in chosen and chosen["cpus"].value == settings.RESERVED:
        # Refusing would take down the very pods that run the node.
        notes.append(f"{chosen['cpus'].origin} wants reserved CPUs, but there are none; set cpu.reserved")
        chosen["cpus"] = chosen["cpus"]._replace(value=settings.SHARED)
    policy = chosen.get("memory_policy")
    if policy and policy.value != "default" and not runtime.takes_memory_policy:
        notes.append(
            f"the memory policy of {chosen.pop('memory_policy').origin} was skipped: "
            "it needs containerd 2.3 or CRI-O 1.37 or later"
        )
    return notes


def _permit(asked: dict[str, Setting], profile: Profile, namespace: str, config: Config) -> None:
    """Whatever reaches beyond the pod's own CPU request needs leave, unless the profile gives it anyway."""

    def needs(table: str, entry: str, origin: str) -> None:
        section = getattr(config, table)
        if entry not in section.allow:
            raise Refusal(f'{origin} is not allowed on this node; add "{entry}" to {table}.allow')
        profiles.check_namespace(origin, namespace, section.namespaces, table)

    for name, (value, origin, _) in asked.items():
        if value == profile.settings.get(name):
            continue
        if name == "cpus" and value not in (settings.EXCLUSIVE, settings.SHARED):
            needs("cpu", settings.ISOLATED if value == peers.PREFER_ISOLATED else value, origin)
        elif name == "plus_shared" and value:
            needs("cpu", settings.PLUS_SHARED, origin)
        elif name == "device_pools":
            for pool in value.keys() & config.device_pools.keys():
                namespaces = config.device_pools[pool].namespaces
                profiles.check_namespace(f"device pool {pool}", namespace, namespaces, f"device_pools.{pool}")
        elif name == "load_balancing" and not value:
            needs("tuning", "load-balancing", origin)
        elif name in ("rlimits", "devices") and value:
            profiles.check_namespace(origin, namespace, getattr(config, name).namespaces, name)


def _needs_pinning(name: str, value: object) -> bool:
    if name == "cpus":
        return value in settings.PINNED
    if name not in _PLAIN or name in _HARMLESS:
        return False
    return value != Request._field_defaults[name] and value not in _MILD.get(name, ())


def _cpus(container: Container, chosen: dict[str, Setting], config: Config) -> Request:
    if clash := settings.clash({name: setting.value for name, setting in chosen.items()}):
        first, second = (f"{name} ({chosen[name].origin})" for name in clash[:2])
        raise Refusal(f"{first} and {second} cannot be combined, as {clash[2]}; drop one")
    needing = {name: setting for name, setting in chosen.items() if _needs_pinning(name, setting.value)}
    if "cpus" in chosen:
        wants = chosen["cpus"].value
    else:
        # A setting that only makes sense for pinned CPUs is an opt-in too.
        wants = settings.EXCLUSIVE if config.cpu.pin == "guaranteed" or needing else settings.SHARED
    request = Request(
        size=container.size,
        guaranteed=container.pod.guaranteed,
        wants=settings.ISOLATED if wants == peers.PREFER_ISOLATED else wants,
        or_exclusive=wants == peers.PREFER_ISOLATED,
        origins={name: setting.origin for name, setting in chosen.items()},
        aimed=tuple(name for name, setting in chosen.items() if setting.aimed),
        **{name: chosen[name].value for name in _PLAIN if name in chosen},
    )
    if not needing:
        return request
    if request.pod_scoped:  # the policy is the pod's, and covers its shared containers too
        needing.pop("numa", None)
    request = request._replace(insists=next((s.origin for s in needing.values() if s.aimed), ""))
    check_pinnable(request)
    if needing and not request.pinned:
        origin = next(iter(needing.values())).origin
        note = f"{origin} was skipped: it needs exclusive CPUs, but {request.why_not_pinned()}"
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
