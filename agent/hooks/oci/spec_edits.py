"""The engine's decisions as changes to an OCI spec. Each can be made twice without harm. No I/O."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from agent.hooks.oci.spec_json import Table, dump, reach
from agent.hooks.oci.translate import ORIGINAL, original_cpu
from agent.policy.devices import Device
from agent.topology import cpulist
from agent.topology.cpulist import Mask

if TYPE_CHECKING:  # a client that stands in for a broken agent must not need the engine
    from agent.engine.pending_updates import ContainerUpdate
    from agent.placement.records import Grant


def mark(identifier: str, spec: Table) -> None:
    """Keeps the `cpu` table as it was first found, and starts from that."""
    cpu = reach(spec, "linux", "resources")["cpu"] = original_cpu(identifier, spec)
    reach(spec, "annotations")[ORIGINAL] = f"{identifier} {dump(cpu).decode()}"


def set_cpus(resources: Table, cpus: Mask) -> None:
    if cpus:
        reach(resources, "cpu")["cpus"] = cpulist.render(cpus)


def carry_out(resources: Table, order: "ContainerUpdate") -> None:
    set_cpus(resources, order.cpus)
    if order.mems:
        reach(resources, "cpu")["mems"] = cpulist.render(order.mems)
    if order.unthrottle:
        # Given a period too, crun up to 1.21 turns -1 into a quota of 1% of a CPU.
        cpu = reach(resources, "cpu")
        cpu.pop("period", None)
        cpu["quota"] = order.no_quota
    if order.cgroup_keys:
        reach(resources, "unified").update(order.cgroup_keys)


def set_rlimits(spec: Table, limits: Mapping[str, tuple[int, int]]) -> None:
    entries = [
        {"type": rlimit_name(kind), "soft": soft, "hard": hard} for kind, (soft, hard) in limits.items()
    ]
    _merge(spec, ("process",), "rlimits", entries, "type")


def rlimit_name(kind: str) -> str:
    return f"RLIMIT_{kind.upper()}"


def add_devices(spec: Table, devices: Iterable[Device]) -> None:
    for device in devices:
        rights = {"fileMode": device.mode, "uid": device.uid, "gid": device.gid}
        _merge(spec, ("linux",), "devices", [{"path": device.path, **_number(device), **rights}], "path")
        allow_device(reach(spec, "linux", "resources"), device)


def allow_device(resources: Table, device: Device) -> None:
    # The last rule that fits a device decides.
    rule = {"allow": True, **_number(device), "access": device.access}
    resources["devices"] = [*(each for each in resources.get("devices") or () if each != rule), rule]


def _number(device: Device) -> Table:
    return {"type": device.type, "major": device.major, "minor": device.minor}


def set_variables(spec: Table, variables: Mapping[str, str]) -> None:
    process = reach(spec, "process")
    kept = [each for each in process.get("env") or () if each.partition("=")[0] not in variables]
    process["env"] = [*kept, *(f"{name}={value}" for name, value in variables.items())]


def bind(spec: Table, source: str, destination: str, options: Iterable[str]) -> None:
    mount = {"destination": destination, "type": "bind", "source": source, "options": list(options)}
    _merge(spec, (), "mounts", [mount], "destination")


def add_from_plugins(spec: Table, grant: "Grant") -> None:
    if grant.allocations:
        set_variables(spec, grant.variables)
    for mount in grant.mounts:
        bind(spec, mount.source, mount.destination, mount.options)


def _merge(spec: Table, at: tuple[str, ...], name: str, entries: list[Table], key: str) -> None:
    if entries:
        table, replaced = reach(spec, *at), {entry[key] for entry in entries}
        table[name] = [*(each for each in table.get(name) or () if each.get(key) not in replaced), *entries]
