"""The table of settings. A profile bundles them, and an annotation overrides one.

A row is all that the annotations, the profiles, the permissions and the display know about a setting.
"""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from agent.policy import devices, plugins, rlimits, tuning
from agent.policy.values import Parser, choice, switch, words
from agent.policy.values import name as any_name
from agent.topology.machine import MEMORY_TYPES

SUFFIX = ".bayplan"  # of a setting's annotation

EXCLUSIVE = "exclusive"
ISOLATED = "isolated"
SHARED = "shared"
RESERVED = "reserved"
UNTOUCHED = "untouched"
PINNED = (EXCLUSIVE, ISOLATED)
# Only another project's annotation can say this: isolated CPUs if enough are free, else exclusive ones.
PREFER_ISOLATED = "prefer-isolated"
EMPTY_NODES, FAR_DEVICES = "empty-nodes", "far-devices"

RESTRICTED = "restricted"
SINGLE_NODE = "single-numa-node"
STRICT = (RESTRICTED, SINGLE_NODE)

MACHINE, SOCKET, NUMA_NODE, CACHE, DEVICES = LOCALITIES = "machine", "socket", "numa-node", "cache", "devices"

PACKED = "packed"
WHOLE = "whole"
SPREAD = "spread"

PERFORMANCE = "performance"
EFFICIENCY = "efficiency"
_PREFERRED_TYPES = (f"prefer-{PERFORMANCE}", f"prefer-{EFFICIENCY}")

# Not a setting: what another project's annotation means when all that it needs is exclusive CPUs.
OPT_IN = "opt_in"


class Permission(enum.Enum):
    """What the configuration must say before an annotation may give a setting any value but its default."""

    TUNING_ALLOW = enum.auto()  # tuning.allow lists the setting's name
    OWN_REQUEST = enum.auto()  # nothing, as the setting only lays out what the pod has requested
    CPU_ALLOW = enum.auto()  # cpu.allow lists the setting's name
    CPU_POOL = enum.auto()  # cpu.allow lists the value, unless that is exclusive or shared
    NAMED_POOL = enum.auto()  # the pool is open to the namespace
    CGROUP_KEYS = enum.auto()  # tuning.cgroup_keys lists each file
    OWN_TABLE = enum.auto()  # the table of the same name is open to the namespace, and allows each entry
    DEVICE_POOLS = enum.auto()  # each pool is open to the namespace
    PLUGINS = enum.auto()  # each plugin is open to the namespace


class Clash(NamedTuple):
    """A reason why a setting cannot be combined with another. No values means any but the default."""

    other: str
    why: str
    own_values: tuple[object, ...] = ()
    other_values: tuple[object, ...] = ()


def _plain_text(value: object) -> str:
    if isinstance(value, bool):
        return tuning.ON if value else tuning.OFF
    if type(value) is tuple:
        return ",".join(value)
    return str(value)


class Row(NamedTuple):
    parser: Parser
    default: Any = None  # it asks for nothing, so it needs neither permission nor pinning
    permission: Permission = Permission.TUNING_ALLOW  # so a row that says nothing is denied
    needs_pinning: bool = False  # and so it also opts in to pinning
    unpinned_values: tuple[object, ...] = ()  # the exceptions to `needs_pinning`
    clashes: tuple[Clash, ...] = ()
    show: Callable[[Any], str] = _plain_text
    copied: bool = True  # to the field of the same name in Tuning or Request; if not, `resolve` works on it
    can_wait: bool = False  # a running container can still be given it, so the fallback lets one start


def memory_types(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(choice(*MEMORY_TYPES), words(value) or [""])))


_OWN_REQUEST = Permission.OWN_REQUEST

# By a profile's key. The annotation for `numa_scope` is `numa-scope.bayplan`, and so on.
TABLE: dict[str, Row] = {
    "cpus": Row(
        choice(EXCLUSIVE, SHARED, ISOLATED, RESERVED, UNTOUCHED),
        permission=Permission.CPU_POOL,
        needs_pinning=True,
        unpinned_values=(SHARED, RESERVED, UNTOUCHED, PREFER_ISOLATED),
        copied=False,
    ),
    "cpu_pool": Row(
        any_name,
        default="",
        permission=Permission.NAMED_POOL,
        clashes=(
            Clash("locality", "each chooses the container's CPUs"),
            Clash("cpus", "each chooses the container's CPUs", other_values=(RESERVED, UNTOUCHED)),
        ),
    ),
    "locality": Row(choice(*LOCALITIES), default=MACHINE, permission=_OWN_REQUEST, can_wait=True),
    "numa": Row(
        choice("none", "best-effort", RESTRICTED, SINGLE_NODE),
        default="best-effort",
        permission=_OWN_REQUEST,
        needs_pinning=True,
        unpinned_values=("none",),
    ),
    "numa_scope": Row(choice("container", "pod"), default="container", permission=_OWN_REQUEST),
    "numa_spread": Row(
        choice("none", "even", "all"),
        default="none",
        permission=_OWN_REQUEST,
        needs_pinning=True,
        clashes=(
            Clash("numa", "one wants every node and the other the fewest", ("all",), STRICT),
            Clash("align", "one scatters CPUs and the other gathers them", ("all",)),
        ),
    ),
    "prefer": Row(
        choice("caches", "close-nodes", "devices", EMPTY_NODES, FAR_DEVICES),
        default="caches",
        permission=_OWN_REQUEST,
    ),
    "align": Row(
        choice("none", "cache", "socket"), default="none", permission=_OWN_REQUEST, needs_pinning=True
    ),
    "cores": Row(choice(PACKED, WHOLE, SPREAD), default=PACKED, permission=_OWN_REQUEST, needs_pinning=True),
    "core_type": Row(
        choice("any", PERFORMANCE, EFFICIENCY, *_PREFERRED_TYPES),
        default="any",
        permission=_OWN_REQUEST,
        needs_pinning=True,
        unpinned_values=_PREFERRED_TYPES,
    ),
    "smt": Row(
        switch,
        default=True,
        permission=_OWN_REQUEST,
        needs_pinning=True,
        clashes=(
            Clash(
                "cores", "one holds a core's other threads and the other leaves them", other_values=(SPREAD,)
            ),
        ),
    ),
    "plus_shared": Row(
        switch,
        default=False,
        permission=Permission.CPU_ALLOW,
        needs_pinning=True,
        clashes=(
            Clash("load_balancing", "a partition holds no shared CPUs"),
            Clash("host_processes", "a partition holds no shared CPUs"),
            Clash("realtime", "a real-time thread would starve the shared pool"),
        ),
    ),
    "bind_memory": Row(switch, default=True, permission=_OWN_REQUEST),
    "memory_type": Row(
        memory_types,
        default=(),
        permission=_OWN_REQUEST,
        needs_pinning=True,
        clashes=(Clash("bind_memory", "unbound memory can be of any type"),),
    ),
    "memory_policy": Row(
        choice("default", "bind", "interleave", "preferred"),
        default="default",
        permission=_OWN_REQUEST,
        needs_pinning=True,
        clashes=(Clash("bind_memory", "a policy needs nodes"),),
    ),
    "strict": Row(switch, default=False, permission=_OWN_REQUEST),
    "load_balancing": Row(switch, default=tuning.NONE.load_balancing, needs_pinning=True),
    "host_processes": Row(switch, default=tuning.NONE.host_processes, needs_pinning=True),
    "interrupts": Row(tuning.interrupts, default=tuning.NONE.interrupts, needs_pinning=True),
    "kernel_work": Row(switch, default=tuning.NONE.kernel_work, needs_pinning=True),
    "exec_cpus": Row(
        choice(tuning.ANY, tuning.HOUSEKEEPING), default=tuning.NONE.exec_cpus, needs_pinning=True
    ),
    "wake_latency": Row(
        tuning.wake_latency, default=tuning.NONE.wake_latency, needs_pinning=True, show=tuning.show_latency
    ),
    "governor": Row(tuning.governor, default=tuning.NONE.governor, needs_pinning=True),
    "frequency": Row(tuning.frequency, default=tuning.NONE.frequency, needs_pinning=True),
    "realtime": Row(tuning.realtime, default=tuning.NONE.realtime, needs_pinning=True),
    "realtime_budget": Row(
        tuning.budget, default=tuning.NONE.realtime_budget, needs_pinning=True, show="{}%".format
    ),
    "cgroup": Row(tuning.cgroup_keys, default={}, permission=Permission.CGROUP_KEYS, copied=False),
    "rlimits": Row(rlimits.parse, default={}, permission=Permission.OWN_TABLE, copied=False),
    "devices": Row(devices.parse, default=(), permission=Permission.OWN_TABLE, copied=False),
    "device_pools": Row(devices.parse_counts, default={}, permission=Permission.DEVICE_POOLS, copied=False),
    "plugins": Row(plugins.parse_requests, default={}, permission=Permission.PLUGINS, copied=False),
}

# The settings that are fields of Request itself.
OPTIONS = tuple(name for name, row in TABLE.items() if row.copied and name not in tuning.Tuning._fields)


class Setting(NamedTuple):
    value: Any
    origin: str  # for messages: "annotation KEY", "profile NAME" or "its resource request"
    container_scoped: bool  # it names this one container, which makes it an error if it cannot apply

    @property
    def is_own_key(self) -> bool:
        """Whether it comes from an annotation of bayplan's, and not from a profile or a peer's key."""
        return self.origin.startswith("annotation ") and SUFFIX in self.origin.lower()

    def overrides(self, other: "Setting") -> bool:
        """An annotation overrides a profile, and a key for one container overrides one for its pod."""
        own, theirs = (
            (each.origin.startswith("annotation "), each.container_scoped) for each in (self, other)
        )
        return own > theirs


def public_name(name: str) -> str:
    """As in annotations, messages and the lists of what is allowed."""
    return name.replace("_", "-")


def allowed_by(permission: Permission) -> list[str]:
    return [public_name(name) for name, row in TABLE.items() if row.permission is permission]


def needs_pinning(name: str, value: object) -> bool:
    if name == OPT_IN:
        return True
    row = TABLE[name]
    return row.needs_pinning and value != row.default and value not in row.unpinned_values


def clash(chosen: Mapping[str, object]) -> tuple[str, str, str] | None:
    """Two of the chosen settings that cannot be combined, and why."""

    def has(name: str, values: tuple[object, ...]) -> bool:
        if name not in chosen:
            return False
        return chosen[name] in values if values else chosen[name] != TABLE[name].default

    if not chosen:
        return None
    for name, row in TABLE.items():
        for each in row.clashes:
            if has(name, each.own_values) and has(each.other, each.other_values):
                return name, each.other, each.why
    return None


def show(name: str, value: object) -> str:
    """As an annotation would have it."""
    return TABLE[name].show(value)


def shown(record: NamedTuple) -> dict[str, str]:
    """The settings among the fields of a Request or a Tuning that are not at their defaults."""
    return {
        name: row.show(getattr(record, name))
        for name, row in TABLE.items()
        if row.copied and name in record._fields and getattr(record, name) != row.default
    }
