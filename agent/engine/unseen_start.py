"""What a container lacks if it was created without the agent. Its spec and the kernel say what it has.

That is a container from before the installation, the bypass, the fallback or a gap in the connection. After
a lost checkpoint every container looks like one, and then they show that nothing is missing.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping

from agent import files
from agent.cgroups import sizes
from agent.engine import exec_cpus, tuning_found
from agent.environment import Environment
from agent.errors import Refusal
from agent.host import kernel
from agent.placement.records import Grant
from agent.policy import annotations, resolve, rlimits, settings, skipped, tuning
from agent.policy.config import Config
from agent.policy.cpu_pools import CpuPool
from agent.policy.request import DevicePoolRequest, Request
from agent.policy.rlimits import Limit
from agent.policy.values import as_configured, listed
from agent.problem import Reason, Unmet
from agent.workload import Container, Runtime, Size

log = logging.getLogger(__name__)


def request_of(environment: Environment, runtime: Runtime, container: Container) -> Request:
    """It exists already, so a wrong annotation cannot refuse it."""
    if container.size.capped and container.mems:  # which a shared container does not have
        container = _sized_by_cpuset(container)
    container, config = environment.with_resources(container), environment.config
    try:
        config = _with_missing_pools(config, container)
        if config is environment.config:
            return environment.request(container, runtime)
        runtime = container.runtime or runtime
        return resolve.resolve(container, config, runtime, environment, locator=environment.locator)
    except Refusal as refusal:
        refused = refused_settings(str(refusal))
    except Exception:  # which would fail the list of all containers, at every attempt
        log.exception("cannot work out the request of %s", container.label)
        refused = refused_settings("a bug in bayplan keeps them from being read; see the agent's journal")
    with contextlib.suppress(Exception):
        request = resolve.cpus_alone(container, config, container.runtime or runtime)
        return request.lacking(refused)
    wants = settings.EXCLUSIVE if resolve.pins_unasked(container, environment.config) else settings.SHARED
    return Request(container.size, container.pod.guaranteed, wants, unmet=(refused,))


def _with_missing_pools(config: Config, container: Container) -> Config:
    """The members of a named pool that has been removed stay its members, and return if it is added again."""
    named = annotations.in_any_scope(container.pod.annotations, "cpu_pool")
    missing = {
        name: CpuPool() for name in named if as_configured(name, config.cpu_pools) not in config.cpu_pools
    }
    return config._replace(cpu_pools={**config.cpu_pools, **missing}) if missing else config


def _sized_by_cpuset(container: Container) -> Container:
    """Pinning has lifted its quota, which was all that told a request of more than 256 CPUs."""
    millicpus = 1000 * container.cpus.bit_count()
    if millicpus <= container.size.millicpus:
        return container
    return container._replace(size=Size(millicpus, container.size.memory))


def refused_settings(refusal: str) -> Unmet:
    return Unmet(
        Reason.SETTINGS_REFUSED,
        f"bayplan found it running, and refused its settings: {refusal}",
        "restart it only after that, or the restart is refused too",
    )


def started_without(missing: list[str]) -> Unmet:
    message = f"it started without {listed(missing, 'and')}"
    return Unmet(Reason.NEEDS_RESTART, message, "restart it to apply its settings")


def adopted(
    environment: Environment,
    grant: Grant,
    found: Container,
    pools_asked: tuple[DevicePoolRequest, ...],
    limits_given: Mapping[str, Limit] | None = None,
) -> Grant:
    """Moves what it does not have from its request to `unmet`, so that nothing is applied while it runs.

    `limits_given` are its rlimits, if the caller knows them.
    """
    request = grant.request
    paths = {device.path for device in found.devices}
    devices = tuple(device for device in request.devices if device.path in paths)
    if limits_given is None:
        limits = _limits_in_force(environment, request, found)
    else:
        limits = {kind: limit for kind, limit in request.rlimits.items() if limits_given.get(kind) == limit}
    keys = {key: text for key, text in request.cgroup_keys.items() if _has_key(environment, found, key, text)}
    missing = [
        *(f"rlimit {kind}" for kind in request.rlimits if kind not in limits),
        *(f"device {device.path}" for device in request.devices if device not in devices),
        *_missing_from_pools(grant, pools_asked),
        *(f"cgroup key {key}" for key in request.cgroup_keys if key not in keys),
    ]
    if missing:
        request = request._replace(rlimits=limits, devices=devices, cgroup_keys=keys)
        request = request.lacking(started_without(missing))
    if request.pinned:
        request = _without_unapplied(environment, grant._replace(request=request), found)
    return _housekeeping_first(environment, grant._replace(request=request))


def missed_reply(grant: Grant) -> Grant:
    """For one whose runtime never had the reply to its creation. An update brings it only its cpuset."""
    request = grant.request
    missing = [
        *(f"rlimit {kind}" for kind in request.rlimits),
        *(f"device {device.path}" for device in grant.devices),
        *(f"plugin {name}" for name in request.plugins),
        *(f"cgroup key {key}" for key in request.cgroup_keys),
    ]
    if request.pinned and request.memory_policy != "default":
        missing.append("its memory policy")
    if not missing or any(each.reason == Reason.NEEDS_RESTART for each in request.unmet):
        return grant
    return grant._replace(request=request.lacking(started_without(missing)))


def _housekeeping_first(environment: Environment, grant: Grant) -> Grant:
    """Its oldest core is the housekeeping core, and after a resize that need not be the lowest."""
    if grant.request.tuned.interrupts == tuning.HOUSEKEEPING:
        quiet = tuning_found.kept_from_interrupts(environment.root, grant.cpus)
    elif exec_cpus.asks(grant):
        quiet = exec_cpus.avoided(environment.run_dir, grant.id)
    else:
        return grant
    order = sorted(grant.placement.cpu_order, key=lambda cpu: quiet >> cpu & 1)
    placement = grant.placement._replace(cpu_order=tuple(order))
    return grant._replace(placement=placement)


def _missing_from_pools(grant: Grant, pools_asked: tuple[DevicePoolRequest, ...]) -> Iterator[str]:
    held = {each.key for each in grant.placement.devices}
    for pool in pools_asked:
        if sum(1 for member in pool.members if member.key in held) < pool.number:
            yield f"its devices of pool {pool.pool}"
    allocated = {each.plugin: len(each.devices) for each in grant.allocations}
    for name, counts in grant.request.plugins.items():
        if name not in allocated or allocated[name] < sum(counts.values()):
            yield f"plugin {name}"


def _limits_in_force(environment: Environment, request: Request, found: Container) -> Mapping[str, Limit]:
    """Where no process can be read, a cpuset on record shows that the runtime had the agent's reply."""
    threads = environment.tree.threads(found.cgroup) if request.rlimits and found.running else []
    actual = kernel.rlimits(environment.root, min(threads)) if threads else {}
    if not actual:
        return request.rlimits if found.cpus else {}
    return {kind: limit for kind, limit in request.rlimits.items() if _is_met(kind, limit, actual.get(kind))}


def _is_met(kind: str, limit: Limit, shown: str | None) -> bool:
    """Many programs raise their own soft limit."""
    if not shown:
        return False
    actual = rlimits.parse_limit(kind, shown)
    return actual.hard == limit.hard and actual.soft >= limit.soft


def _has_key(environment: Environment, found: Container, key: str, text: str) -> bool:
    tree = environment.tree
    layers = tree.layers(found.cgroup)
    if not layers:
        return bool(found.cpus)
    actual = files.read(tree.file(layers[-1], key)) or ""
    if key.startswith("memory.") and text.isdecimal() and actual.isdecimal():
        return sizes.is_rounded(int(actual), int(text))
    return set(text.split()) <= set(actual.split())  # a file such as io.max shows more than was written


def _without_unapplied(environment: Environment, grant: Grant, found: Container) -> Request:
    """For a pinned container. One that has yet to start is tuned when it does."""
    request, unapplied = grant.request, []
    if found.running and request.tuning != tuning.NONE:
        actual = tuning_found.of(environment, grant)
        unapplied = [name for name in settings.shown(request.tuning) if name not in settings.shown(actual)]
        request = request._replace(tuning=actual)
    if request.memory_policy != "default" and not found.mems:  # bayplan sets the two together
        unapplied.append("memory_policy")
        request = request._replace(memory_policy="default")
    is_whole = request.size.millicpus % 1000 == 0
    if request.plus_shared and is_whole and not found.cpus & ~grant.cpus:
        unapplied.append("plus_shared")
        request = request._replace(plus_shared=False)
    if not unapplied:
        return request
    unmet = started_without([skipped.named(request, unapplied)])._replace(needs_pinning=True)
    origins = {name: origin for name, origin in request.origins.items() if name not in unapplied}
    return request._replace(origins=origins).lacking(unmet)
