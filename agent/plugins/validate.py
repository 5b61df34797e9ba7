"""Checks a plugin's changes to a container against what the configuration permits, and applies them."""

import os
import re
import stat
from collections.abc import Mapping
from typing import NamedTuple

from agent.environment import Environment
from agent.errors import Refusal, quoted
from agent.placement.records import Allocation, Grant
from agent.policy import device_pools, devices, plugins, rlimits
from agent.policy.devices import Device, DeviceRequest
from agent.policy.plugins import Mount, Plugin
from agent.policy.rlimits import Limit
from agent.policy.values import matches
from agent.workload import PLACEMENT_MOUNT, Runtime

_MOST_CHANGES = 256  # changes of each kind
_LONGEST_VALUE = 16384


class Changes(NamedTuple):
    refusal: str
    nodes: tuple[str, ...]
    variables: Mapping[str, str]
    mounts: tuple[Mount, ...]
    rlimits: Mapping[str, Limit]


def applied(
    grant: Grant,
    start: Allocation,
    changes: Changes,
    rules: Plugin,
    environment: Environment,
    runtime: Runtime,
) -> Grant:
    """Raises Refusal unless all of them may be made."""
    name, request = start.plugin, grant.request
    try:
        if max(map(len, changes[1:])) > _MOST_CHANGES:
            raise ValueError(
                f"it makes more than {_MOST_CHANGES} changes of one kind; report that to its maker"
            )
        nodes = tuple(_node(path, name, rules, environment) for path in dict.fromkeys(changes.nodes))
        device_pools.check_unpooled(nodes, environment.config, environment.device, environment.locator)
        for variable, value in changes.variables.items():
            _check_variable(variable, value, name, rules)
        mounts = tuple(_mount(mount, name, rules, environment.root) for mount in changes.mounts)
        _check_rlimits(changes.rlimits, name, rules, environment, runtime)
        _check_no_conflict(grant, changes, nodes, mounts)
    except (ValueError, Refusal) as error:
        raise Refusal(f"plugin {name} may not make its changes: {error}") from None
    # A limit that the pod or its profile has chosen stays.
    defaults = environment.config.rlimits.default
    limits = {k: v for k, v in changes.rlimits.items() if request.rlimits.get(k) == defaults.get(k)}
    added = tuple(node for node in nodes if node.path not in {device.path for device in grant.devices})
    allocation = start._replace(
        nodes=tuple(node.path for node in nodes),
        rlimits=tuple(limits),
        variables=changes.variables,
        mounts=mounts,
    )
    request = request._replace(devices=request.devices + added, rlimits={**request.rlimits, **limits})
    return grant._replace(request=request, allocations=(*grant.allocations, allocation))


def _node(path: str, name: str, rules: Plugin, environment: Environment) -> Device:
    path = devices.parse_path(path)
    try:
        return devices.resolve(DeviceRequest(path, path), rules.devices, environment.device)
    except Refusal as refusal:
        raise ValueError(str(refusal).replace("devices.allow", f"plugins.{name}.devices")) from None


def _check_variable(variable: str, value: str, name: str, rules: Plugin) -> None:
    # To NRI, a name that starts with a hyphen means to remove a variable.
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]{0,127}", variable) or variable.startswith("BAYPLAN_"):
        raise ValueError(f"no plugin can set a variable {quoted(variable)}; have it use another name")
    if not matches(variable, rules.variables):
        raise ValueError(f"variable {variable} is not allowed; add it to plugins.{name}.variables")
    if "\0" in value or len(value) > _LONGEST_VALUE:
        raise ValueError(
            f"{variable} has a NUL or over {_LONGEST_VALUE} characters; report that to its maker"
        )


def _mount(mount: Mount, name: str, rules: Plugin, root: str) -> Mount:
    source, destination = map(plugins.plain_path, mount[:2])
    if f"{destination}/".startswith(f"{PLACEMENT_MOUNT}/"):
        raise ValueError(f"{PLACEMENT_MOUNT} is bayplan's own; have it mount elsewhere")
    fitting = [
        rule.source
        for rule in rules.mounts
        if (
            devices.is_allowed(destination, [rule.destination]) if rule.destination else destination == source
        )
        and (rule.writable or not mount.writable)
    ]
    if not devices.is_allowed(source, fitting):
        entry = source if destination == source else f"{source}:{destination}"
        if mount.writable:
            entry += ":rw"
        raise ValueError(f"mount {quoted(entry)} is not allowed; add it to plugins.{name}.mounts")
    root = os.path.realpath(root).rstrip("/")
    try:
        real = os.path.realpath(root + source, strict=True)
        if not real.startswith(f"{root}/") or not devices.is_allowed(real.removeprefix(root), fitting):
            raise ValueError(
                f"{source} links to {quoted(real.removeprefix(root))}, which is not allowed; add that to "
                f"plugins.{name}.mounts"
            )
        _check_not_replaceable(root, real)
    except OSError as error:
        raise ValueError(f"{source} cannot be mounted: {error.strerror}; create it") from None
    return mount._replace(source=real.removeprefix(root))


def _check_not_replaceable(root: str, path: str) -> None:
    """The runtime mounts it later, so nobody but root may be able to put a link in its way meanwhile."""
    trusted = 0, os.geteuid()
    while (folder := path.rpartition("/")[0]) != root:
        entry, above = os.lstat(path), os.lstat(folder)
        sticky = above.st_mode & stat.S_ISVTX and entry.st_uid in trusted
        exposed = above.st_uid not in trusted or (above.st_mode & 0o022 and not sticky)
        if exposed or stat.S_ISLNK(entry.st_mode) or stat.S_ISLNK(above.st_mode):
            shown = folder.removeprefix(root)
            raise ValueError(
                f"others than root can replace what is in {quoted(shown)}; mount that folder whole, or let "
                "only root write to it"
            )
        path = folder


def _check_rlimits(
    limits: Mapping[str, Limit], name: str, rules: Plugin, environment: Environment, runtime: Runtime
) -> None:
    for kind, limit in limits.items():
        if limit.hard > rules.rlimits.get(kind, -1):
            raise ValueError(
                f"rlimit {kind}={rlimits.show(limit.hard)} is not allowed; set plugins.{name}.rlimits.{kind}"
            )
    if "nofile" in limits and (reason := rlimits.beyond_kernel(dict(limits), environment.nr_open())):
        raise ValueError(f"rlimit {reason}")
    if limits and not runtime.takes_rlimits:
        raise ValueError(f"{runtime.name} {runtime.version} ignores rlimits from NRI; upgrade it")


def _check_no_conflict(
    grant: Grant, changes: Changes, nodes: tuple[Device, ...], mounts: tuple[Mount, ...]
) -> None:
    """Whichever of two changes to one thing won, somebody would be wrong about the container."""
    destinations = [mount.destination for mount in (*grant.mounts, *mounts)]
    numbers = {device.path: device.number for device in grant.devices}
    twice = [
        *(changes.variables.keys() & grant.variables.keys()),
        *(path for path in destinations if destinations.count(path) > 1),
        *(node.path for node in nodes if numbers.get(node.path, node.number) != node.number),
        *(
            f"rlimit {kind}"
            for other in grant.allocations
            for kind in other.rlimits
            if changes.rlimits.get(kind) not in (None, grant.request.rlimits[kind])
        ),
    ]
    if twice:
        raise ValueError(f"{quoted(twice[0])} would be set twice; drop whatever else sets it")
