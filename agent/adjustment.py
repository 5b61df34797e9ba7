"""What a new container gets, in the terms of no door, and how NRI and an OCI spec each say it. No I/O.

An encoder goes through the parts that are set, and refuses one that it does not know.
The OCI clients import this when the agent is down, so it must not load the placement or protobuf.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from agent.errors import Refusal
from agent.policy import plugins
from agent.policy.devices import Device
from agent.topology import cpulist
from agent.topology.cpulist import Mask
from agent.workload import QUOTA_PERIOD, quota_for

if TYPE_CHECKING:
    from agent.gen import nri_pb2 as nri
    from agent.placement.records import Grant

Table = dict[str, Any]  # a JSON object


class BindMount(NamedTuple):
    source: str
    destination: str
    options: tuple[str, ...]


class MemoryPolicy(NamedTuple):
    mode: str
    nodes: Mask


class Notice(NamedTuple):
    """What tells a container its placement."""

    variables: Mapping[str, str] = {}
    mount: BindMount | None = None  # of its placement file's folder, if that could be made


class Adjustment(NamedTuple):
    """A part at its default leaves the container as it is. The others are encoded in this order."""

    cpus: Mask = 0
    mems: Mask = 0
    quota: int | None = None  # in microseconds of `QUOTA_PERIOD`; zero and -1 mean "no quota"
    cgroup_keys: Mapping[str, str] = {}
    rlimits: Mapping[str, tuple[int, int]] = {}  # soft and hard
    memory_policy: MemoryPolicy | None = None
    devices: tuple[Device, ...] = ()
    variables: Mapping[str, str] = {}  # from plugins
    own_variables: Mapping[str, str] = {}  # those in which bayplan says what the container has
    mounts: tuple[BindMount, ...] = ()  # from plugins
    placement_mount: BindMount | None = None

    def parts(self) -> list[str]:
        """The names of those that are set."""
        return [
            name for name, value, default in zip(self._fields, self, NOTHING, strict=True) if value != default
        ]


NOTHING = Adjustment()


class Update(Protocol):
    """The engine's ContainerUpdate: the parts that can also change while a container runs."""

    @property
    def cpus(self) -> Mask: ...
    @property
    def mems(self) -> Mask: ...
    @property
    def unthrottle(self) -> bool: ...
    @property
    def no_quota(self) -> int: ...
    @property
    def limit(self) -> int: ...
    @property
    def cgroup_keys(self) -> Mapping[str, str]: ...


def of_update(update: Update) -> Adjustment:
    quota = update.no_quota if update.unthrottle else None
    if update.limit:
        quota = quota_for(update.limit)
    return Adjustment(update.cpus, update.mems, quota, update.cgroup_keys)


def of_grant(grant: "Grant", own: Update, notice: Notice) -> Adjustment:
    """`own` has the grant's cpuset and quota, which also depend on the other containers."""
    request = grant.request
    has_policy = request.memory_policy != "default" and own.mems
    variables = dict(grant.variables)
    own_variables = {plugins.VARIABLE: variables.pop(plugins.VARIABLE)} if grant.allocations else {}
    return of_update(own)._replace(
        cgroup_keys=request.cgroup_keys,
        rlimits=request.rlimits,
        memory_policy=MemoryPolicy(request.memory_policy, grant.placement.bound) if has_policy else None,
        devices=grant.devices,
        variables=variables,
        own_variables={**own_variables, **notice.variables},
        mounts=tuple(BindMount(mount.source, mount.destination, mount.options) for mount in grant.mounts),
        placement_mount=notice.mount,
    )


def unsupported(part: str, door: str, remedy: str) -> Refusal:
    return Refusal(f"{door} cannot set its {part.replace('_', ' ')}; {remedy}")


def rlimit_name(kind: str) -> str:
    return f"RLIMIT_{kind.upper()}"


# NRI


def to_nri(adjustment: Adjustment, message: "nri.Adjustment") -> None:
    """Fills in the message. Raises Refusal."""
    if adjustment.cpus or adjustment.cgroup_keys:
        resources_to_nri(adjustment, message.linux.resources)
    for part in adjustment.parts():
        value = getattr(adjustment, part)
        match part:
            case "cpus" | "mems" | "quota" | "cgroup_keys":
                pass  # they are the resources
            case "rlimits":
                for kind, (soft, hard) in value.items():
                    message.rlimits.add(type=rlimit_name(kind), soft=soft, hard=hard)
            case "memory_policy":
                _policy_to_nri(value, message.linux.memory_policy)
            case "devices":
                for device in value:  # the runtime adds the cgroup rule along with the node
                    node = message.linux.devices.add(path=device.path, **_number(device))
                    node.mode.value, node.uid.value, node.gid.value = device.mode, device.uid, device.gid
            case "variables" | "own_variables":
                for name, text in value.items():
                    message.variables.add(name=name, value=text)
            case "mounts":
                for mount in value:
                    message.mounts.add(**_bind(mount))
            case "placement_mount":
                message.mounts.add(**_bind(value))
            case _:
                raise unsupported(part, "NRI", "remove that setting")


def resources_to_nri(adjustment: Adjustment, resources: "nri.Resources") -> None:
    resources.cpu.cpus = cpulist.render(adjustment.cpus)
    if adjustment.mems:
        resources.cpu.mems = cpulist.render(adjustment.mems)
    if adjustment.cgroup_keys:
        resources.unified.update(adjustment.cgroup_keys)
    if adjustment.quota is not None:
        # Given a period too, crun up to 1.21 turns -1 into a quota of 1% of a CPU.
        resources.cpu.quota.value = adjustment.quota
        resources.cpu.period.value = QUOTA_PERIOD if adjustment.quota > 0 else 0


def _policy_to_nri(policy: MemoryPolicy, message: "nri.MemoryPolicy") -> None:
    preferred = message.PREFERRED if policy.nodes.bit_count() == 1 else message.PREFERRED_MANY
    modes = {"bind": message.BIND, "interleave": message.INTERLEAVE, "preferred": preferred}
    message.mode, message.nodes = modes[policy.mode], cpulist.render(policy.nodes)


# The OCI spec. Each edit can be made twice without harm.


def to_spec(adjustment: Adjustment, spec: Table) -> None:
    """Edits the spec in place. Raises Refusal."""
    resources = ensure_table(spec, "linux", "resources")
    resources_to_spec(adjustment, resources)
    for part in adjustment.parts():
        value = getattr(adjustment, part)
        match part:
            case "cpus" | "mems" | "quota" | "cgroup_keys":
                pass  # they are the resources
            case "rlimits":
                for kind, (soft, hard) in value.items():
                    limit = {"type": rlimit_name(kind), "soft": soft, "hard": hard}
                    _put(ensure_table(spec, "process"), "rlimits", limit, "type")
            case "devices":
                for device in value:
                    rights = {"fileMode": device.mode, "uid": device.uid, "gid": device.gid}
                    _put(spec["linux"], "devices", {"path": device.path, **_number(device), **rights}, "path")
                allow_devices(resources, value)
            case "variables" | "own_variables":
                _set_variables(ensure_table(spec, "process"), value)
            case "mounts":
                for mount in value:
                    _put(spec, "mounts", _bind(mount), "destination")
            case "placement_mount":
                _put(spec, "mounts", _bind(value), "destination")
            case _:
                raise unsupported(part, "bayplan-runtime", "remove that setting, or use NRI")


def resources_to_spec(adjustment: Adjustment, resources: Table) -> None:
    if adjustment.cpus:
        ensure_table(resources, "cpu")["cpus"] = cpulist.render(adjustment.cpus)
    if adjustment.mems:
        ensure_table(resources, "cpu")["mems"] = cpulist.render(adjustment.mems)
    if adjustment.quota is not None:
        cpu = ensure_table(resources, "cpu")
        cpu.pop("period", None)  # for crun, as in `resources_to_nri`
        cpu["quota"] = adjustment.quota
        if adjustment.quota > 0:
            cpu["period"] = QUOTA_PERIOD
    if adjustment.cgroup_keys:
        ensure_table(resources, "unified").update(adjustment.cgroup_keys)


def allow_devices(resources: Table, devices: Iterable[Device]) -> None:
    for device in devices:
        # The last rule that fits a device decides.
        rule = {"allow": True, **_number(device), "access": device.access}
        others = [each for each in resources.get("devices") or () if each != rule]
        resources["devices"] = [*others, rule]


def ensure_table(table: Table, *keys: str) -> Table:
    """The table below these keys, made if it is absent. To Go, null is the same as absent."""
    for key in keys:
        if table.get(key) is None:
            table[key] = {}
        table = table[key]
    return table


def _set_variables(process: Table, variables: Mapping[str, str]) -> None:
    others = [each for each in process.get("env") or () if each.partition("=")[0] not in variables]
    process["env"] = [*others, *(f"{name}={value}" for name, value in variables.items())]


def _put(table: Table, name: str, entry: Table, key: str) -> None:
    """Appends to the list at `name`, and drops the entries there that have the same `key`."""
    others = [each for each in table.get(name) or () if each.get(key) != entry[key]]
    table[name] = [*others, entry]


# NRI and the OCI specification give these fields the same names.


def _number(device: Device) -> Table:
    return {"type": device.type, "major": device.major, "minor": device.minor}


def _bind(mount: BindMount) -> Table:
    options = list(mount.options)
    return {"destination": mount.destination, "type": "bind", "source": mount.source, "options": options}
