"""From a container and the configuration to a request: defaults, then a profile, then annotations."""

import contextlib
from typing import Protocol

from agent.errors import NotPermitted, Refusal, counted, quoted
from agent.policy import (
    annotations,
    cpu_pools,
    crio,
    device_pools,
    devices,
    peer_keys,
    peer_warnings,
    permissions,
    profiles,
    resources,
    rlimits,
    settings,
    tuning,
)
from agent.policy.config import Config, Profile
from agent.policy.device_sites import Locator
from agent.policy.devices import Device
from agent.policy.plugins import PluginRequests
from agent.policy.request import Request
from agent.policy.rlimits import Limit
from agent.policy.settings import Setting
from agent.policy.values import as_configured, listed, matches
from agent.problem import Reason, Unmet
from agent.topology.cpulist import Mask
from agent.workload import Container, Pod, Runtime, Size

_NO_PROFILE = Profile({})


class Host(Protocol):
    """What a request is checked against, asked only when a container needs it."""

    def device(self, path: str) -> Device | None: ...
    def nr_open(self) -> int: ...


def resolve(
    container: Container, config: Config, runtime: Runtime, host: Host, *, locator: Locator
) -> Request:
    """Raises Refusal for an annotation that is wrong or not permitted."""
    asked = annotations.read(crio.for_bayplan(container, runtime), container.name)
    declared = asked.pop("notifiers", None)
    request, profile, pools = _choose(container, asked, config, runtime)
    if declared:
        from agent.policy import notifiers

        request = request._replace(subscribed=notifiers.admit(declared, container.pod, config))
    if asked or profile.settings or config.rlimits.default:
        request = request._replace(
            rlimits=_rlimits(asked.get("rlimits"), profile, config, runtime, host),
            devices=_devices(asked.get("devices"), profile, config, host),
            plugins=_plugins(asked.get("plugins"), profile, config, container),
        )
    if container.resources:
        wanted, namespace = resources.parse(container.resources), container.pod.namespace
        pools = resources.with_device_pools(pools, wanted, profile, namespace, config)
        request = request._replace(
            plugins=resources.with_plugins(request.plugins, wanted, profile, namespace, config)
        )
    if config.rlimits.default:
        request = _without_ignored_rlimits(request, container, runtime)
    return device_pools.located(request, container, pools, config, host.device, locator)


def possible_plugins(pod: Pod, config: Config) -> set[str]:
    """The plugins that a new pod's containers may ask for, before their names are known."""
    names: set[str] = set()
    if any("plugins" in profile.settings for profile in config.profiles.values()):
        named = annotations.in_any_scope(pod.annotations, "profile")
        for name in (*named, profiles.matching(pod, config)):
            profile = config.profiles.get(as_configured(name, config.profiles))
            if profile and matches(pod.namespace, profile.namespaces):
                names.update(profile.settings.get("plugins", ()))
    for requests in annotations.in_any_scope(pod.annotations, "plugins"):
        for name in requests:
            if name not in config.plugins or matches(pod.namespace, config.plugins[name].namespaces):
                names.add(name)
    return names


def pins_unasked(container: Container, config: Config) -> bool:
    return config.cpu.pin == "guaranteed" and not container.pod.standalone


def cpus_alone(container: Container, config: Config, runtime: Runtime) -> Request:
    """For a container that runs already, whose rlimits and devices can no longer change."""
    asked = annotations.read(crio.for_bayplan(container, runtime), container.name)
    for name in "rlimits", "devices", "device_pools", "cgroup":
        asked.pop(name, None)
    declared, asked_plugins = asked.pop("notifiers", None), asked.pop("plugins", None)
    request, profile, _ = _choose(container, asked, config, runtime)
    with contextlib.suppress(Refusal):  # without this, its devices would be given out a second time
        request = request._replace(plugins=_plugins(asked_plugins, profile, config, container))
    with contextlib.suppress(Refusal):
        wanted, namespace = resources.parse(container.resources), container.pod.namespace
        request = request._replace(
            plugins=resources.with_plugins(request.plugins, wanted, profile, namespace, config)
        )
    return request._replace(subscribed=bool(declared and any(it.on for it in declared.value.values())))


def check_pinnable(request: Request) -> None:
    if request.requires_pinning and not (request.pinned or request.kept_shared):
        cause, remedy = request.why_not_pinned()
        raise Refusal(f"{request.requires_pinning} needs exclusive CPUs, but {cause}; {remedy}")


def with_named(request: Request, cpus: Mask, mems: Mask) -> Request:
    """For a container whose user has chosen its CPUs: it is pinned to just those, or else left alone."""
    if mems:
        request = request._replace(named_mems=mems, bind_memory=False)
    size_follows_cpus = request.size.millicpus in (0, 1000 * request.named_cpus.bit_count())
    if not cpus:
        cpus = request.named_cpus
    elif request.wants in settings.PINNED and size_follows_cpus:
        size = request.size._replace(millicpus=1000 * cpus.bit_count())
        request = request._replace(size=size)
    if not cpus:
        return request
    if request.wants not in settings.PINNED:
        if request.cpu_pool:
            raise Refusal(f"it has --cpuset-cpus, and is to run in pool {request.cpu_pool} too; drop one")
        return request._replace(named_cpus=cpus, wants=settings.UNTOUCHED)
    if request.size.millicpus != 1000 * cpus.bit_count():
        raise Refusal(
            f"its --cpuset-cpus name {counted(cpus.bit_count(), 'CPU')}; give --cpus the same number"
        )
    return request._replace(named_cpus=cpus)


def check_resizable(before: Request, after: Request) -> None:
    """Refuses a resize that would leave behind what is only set at a container's start."""
    check_pinnable(after)
    remedy = "set the CPU's resizePolicy to RestartContainer, or create the pod again"
    if before.left_to_runtime and before.whole_cpus != after.whole_cpus:
        name = settings.public_name(next(iter(before.left_to_runtime)))
        raise Refusal(f"CRI-O has set {name} for its CPUs, and does not follow a resize; {remedy}")
    if before.tuned.realtime != after.tuned.realtime:
        raise Refusal(
            f"realtime goes with exclusive CPUs, and a running container cannot change that; {remedy}"
        )


def _choose(
    container: Container, asked: dict[str, Setting], config: Config, runtime: Runtime
) -> tuple[Request, Profile, Setting | None]:
    """The request without any rlimits or devices, the profile, and the device pools that are asked for."""
    namespace = container.pod.namespace
    if container.pod.standalone:  # where there is no other container that an annotation could be meant for
        asked = {name: setting._replace(container_scoped=True) for name, setting in asked.items()}
    asked = annotations.fitted(asked, container, config) if asked else asked
    named = asked.pop("profile", None)
    name = profiles.named(named, namespace, config) if named else profiles.matching(container.pod, config)
    profile = config.profiles.get(name, _NO_PROFILE) if name else _NO_PROFILE
    if not (name or annotations.relevant(container.pod.annotations)):  # as for most containers
        return _unasked(container, config), profile, None
    permissions.check(asked, profile, namespace, config)

    container_scoped = bool(named and named.container_scoped)
    if profile.settings.get("strict"):  # which no annotation can turn off
        asked.pop("strict", None)
    chosen = {
        key: Setting(value, f"profile {name}", container_scoped) for key, value in profile.settings.items()
    } | asked
    not_reserved = chosen.pop(peer_keys.NOT_RESERVED, None)
    if not_reserved and "cpus" not in asked and profile.settings.get("cpus") == settings.RESERVED:
        del chosen["cpus"]
    unmet = cpu_pools.join(chosen, config.cpu_pools) if "cpu_pool" in chosen else []
    unmet += _drop_unsupported(chosen, config, runtime, matched=not named and "cpus" not in asked)
    if "cgroup" in asked:
        keys = {**profile.settings.get("cgroup", {}), **asked["cgroup"].value}
        chosen["cgroup"] = asked["cgroup"]._replace(value=keys)
    unmet += _drop_virtual(chosen, container.pod, profile, config)
    left = _leave_to_crio(chosen, container, runtime) if runtime.is_crio else {}
    pools, notes = chosen.get("device_pools"), []
    if pools and not pools.container_scoped and _looks_ephemeral(container):
        notes.append(f"the device pools of {pools.origin} were skipped: it looks like an ephemeral container")
        del chosen["device_pools"]
    for ignored in peer_warnings.ignored(container, runtime, config, name):
        if ignored.is_loss:
            unmet.append(Unmet(Reason.SETTING_SKIPPED, ignored.text, needs_pinning=True))
        else:
            notes.append(ignored.text)
    request = _cpus(container, chosen, config)
    request = request._replace(profile=name, notes=tuple(notes), unmet=tuple(unmet), left_to_runtime=left)
    return request, profile, chosen.get("device_pools")


def _unasked(container: Container, config: Config) -> Request:
    wants = settings.EXCLUSIVE if pins_unasked(container, config) else settings.SHARED
    request = Request(container.size, container.pod.guaranteed, wants)
    return with_named(request, container.named_cpus, container.named_mems)


def _looks_ephemeral(container: Container) -> bool:
    """Every other container of a Guaranteed pod has resources; an ephemeral one cannot."""
    return container.pod.guaranteed and container.size == Size()


def _drop_unsupported(
    chosen: dict[str, Setting], config: Config, runtime: Runtime, matched: bool
) -> list[Unmet]:
    """Takes out what this node cannot do and a container can run without, and says so."""
    unmet = []
    if matched and not config.cpu.reserved and "cpus" in chosen and chosen["cpus"].value == settings.RESERVED:
        # Refusing would take down the very pods that run the node.
        message = f"{chosen['cpus'].origin} wants reserved CPUs, but there were none when it started"
        unmet.append(Unmet(Reason.SETTING_SKIPPED, message, "set cpu.reserved, and restart it"))
        chosen["cpus"] = chosen["cpus"]._replace(value=settings.SHARED)
    policy = chosen.get("memory_policy")
    if policy and policy.value != "default" and not runtime.takes_memory_policy:
        message = f"the memory policy of {chosen.pop('memory_policy').origin} was skipped"
        remedy = "it needs containerd 2.3 or CRI-O 1.37 or later, and the NRI door"
        unmet.append(Unmet(Reason.SETTING_SKIPPED, message, remedy, needs_pinning=True))
    return unmet


def _drop_virtual(chosen: dict[str, Setting], pod: Pod, profile: Profile, config: Config) -> list[Unmet]:
    """The workload in a virtual machine or a sandboxed kernel is not in the cgroup that would be tuned."""
    handler = pod.runtime_handler
    is_virtual = pod.virtual or matches(handler, config.tuning.virtual_handlers)
    if not is_virtual or matches(handler, profile.virtual_handlers):
        return []
    why, remedy = f"runtime handler {quoted(handler)} is virtual", "name it in a profile's virtual_handlers"
    unmet = []
    for name in [name for name, it in chosen.items() if tuning.asks(name, it.value) or name == "cgroup"]:
        if (setting := chosen.pop(name)).container_scoped:
            raise Refusal(f"{setting.origin} cannot set {settings.public_name(name)}, as {why}; {remedy}")
        message = f"{settings.public_name(name)} ({setting.origin}) was skipped: {why}"
        unmet.append(Unmet(Reason.SETTING_SKIPPED, message, remedy, settings.TABLE[name].needs_pinning))
    return unmet


def _leave_to_crio(chosen: dict[str, Setting], container: Container, runtime: Runtime) -> dict[str, str]:
    """One writer to a kernel file. CRI-O tunes any whole-number request, so that must not be a shared one."""
    if not Request(container.size, container.pod.guaranteed).whole_cpus:
        return {}
    left = crio.tuning_of(container, runtime)
    for name, setting in left.items():
        own = chosen.pop(name, None)
        if (
            own
            and own.container_scoped
            and own.origin.startswith("annotation")
            and own.value != setting.value
        ):
            raise Refusal(f"{own.origin} has no effect, as CRI-O applies {setting.origin} to it; drop one")
        chosen[settings.OPT_IN] = Setting(True, setting.origin, container_scoped=True)
    if "load_balancing" in left:  # its partition does this too
        chosen.pop("host_processes", None)
    left.pop(settings.OPT_IN, None)
    if "plus_shared" in left:
        _check_clashes(chosen | {"plus_shared": left["plus_shared"]})
    return {name: settings.show(name, setting.value) for name, setting in left.items()}


def _check_clashes(chosen: dict[str, Setting]) -> None:
    if clash := settings.clash({name: setting.value for name, setting in chosen.items()}):
        first, second = (f"{name} ({chosen[name].origin})" for name in clash[:2])
        raise Refusal(f"{first} and {second} cannot be combined, as {clash[2]}; drop one")


def _cpus(container: Container, chosen: dict[str, Setting], config: Config) -> Request:
    _check_clashes(chosen)
    needing = {
        name: setting for name, setting in chosen.items() if settings.needs_pinning(name, setting.value)
    }
    if "cpus" in chosen:
        wants = chosen["cpus"].value
    else:
        # A setting that only makes sense for pinned CPUs is an opt-in too.
        wants = settings.EXCLUSIVE if pins_unasked(container, config) or needing else settings.SHARED
    request = Request(
        size=container.size,
        guaranteed=container.pod.guaranteed,
        wants=settings.ISOLATED if wants == settings.PREFER_ISOLATED else wants,
        or_exclusive=wants == settings.PREFER_ISOLATED,
        origins={name: setting.origin for name, setting in chosen.items()},
        container_scoped=tuple(name for name, setting in chosen.items() if setting.container_scoped),
        tuning=tuning.Tuning(
            **{name: it.value for name, it in chosen.items() if name in tuning.Tuning._fields}
        ),
        cgroup_keys=chosen["cgroup"].value if "cgroup" in chosen else {},
        **{name: chosen[name].value for name in settings.OPTIONS if name in chosen},
    )
    request = with_named(request, container.named_cpus, container.named_mems)
    if not needing:
        return request
    if request.pod_scoped:  # the policy is the pod's, and covers its shared containers too
        needing.pop("numa", None)
    required_by = (setting.origin for setting in needing.values() if setting.container_scoped)
    request = request._replace(requires_pinning=next(required_by, ""))
    check_pinnable(request)
    return request


def _rlimits(
    asked: Setting | None, profile: Profile, config: Config, runtime: Runtime, host: Host
) -> dict[str, Limit]:
    limits: dict[str, Limit] = dict(profile.settings.get("rlimits", {}))
    for kind, limit in asked.value.items() if asked else ():
        if limit != limits.get(kind):
            ceiling = config.rlimits.max.get(kind)
            if ceiling is None:
                message = f"rlimit {kind} is not allowed on this node; add it to [rlimits.max]"
                raise NotPermitted(message, ("rlimits", "max", kind), limit.hard)
            if limit.hard > ceiling:
                raise NotPermitted(
                    f"rlimit {kind}={rlimits.show(limit.hard)} is above this node's ceiling of "
                    f"{rlimits.show(ceiling)}; ask for less or raise rlimits.max.{kind}",
                    ("rlimits", "max", kind),
                    limit.hard,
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


def _without_ignored_rlimits(request: Request, container: Container, runtime: Runtime) -> Request:
    """The node's default rlimits refuse no container. `_rlimits` and the hook's door refuse all others."""
    if runtime.takes_rlimits:
        ignored = [kind for kind in request.rlimits if kind in container.fixed_rlimits]
        why, remedy = "runc undoes what a hook sets", "use `bayplan install --door wrapper`"
    else:
        ignored = list(request.rlimits)
        why = f"{runtime.name} {runtime.version} ignores rlimits from NRI"
        remedy = "use containerd 1.7.7 or CRI-O 1.29 or later"
    if not ignored:
        return request
    message = f"it lacks the node's default for rlimit {listed(ignored, 'and')}, since {why}"
    return request.lacking(Unmet(Reason.SETTING_SKIPPED, message, f"{remedy}, and restart it"))


def _plugins(asked: Setting | None, profile: Profile, config: Config, container: Container) -> PluginRequests:
    """An annotation adds to the profile's, so it cannot remove a plugin that might refuse it."""
    requests = dict(profile.settings.get("plugins", {}))
    for name, counts in asked.value.items() if asked else ():
        given = requests.get(name)
        if name in config.plugins and (given is None or counts.items() - given.items()):
            patterns = config.plugins[name].namespaces
            profiles.check_namespace(f"plugin {name}", container.pod.namespace, patterns, f"plugins.{name}")
        requests[name] = {**(given or {}), **counts}
    container_scoped = container.pod.standalone or (asked and asked.container_scoped)
    if requests and not container_scoped and _looks_ephemeral(container):
        return {name: {} for name in requests}  # an ephemeral container takes no devices
    return requests


def _devices(asked: Setting | None, profile: Profile, config: Config, host: Host) -> tuple[Device, ...]:
    given: tuple[devices.DeviceRequest, ...] = profile.settings.get("devices", ())
    by_target = {device.target: device for device in (*given, *(asked.value if asked else ()))}
    return tuple(
        devices.resolve(device, (device.source,) if device in given else config.devices.allow, host.device)
        for device in by_target.values()
    )
