"""The settings that a profile bundles and an annotation overrides."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from agent.policy import devices, plugins, rlimits, tuning
from agent.policy.values import Parser, choice, switch, words
from agent.topology.machine import MEMORY_TYPES

EXCLUSIVE = "exclusive"
ISOLATED = "isolated"
SHARED = "shared"
RESERVED = "reserved"
UNTOUCHED = "untouched"
PINNED = (EXCLUSIVE, ISOLATED)

RESTRICTED = "restricted"
SINGLE_NODE = "single-numa-node"
STRICT = (RESTRICTED, SINGLE_NODE)

PACKED = "packed"
WHOLE = "whole"
SPREAD = "spread"

PERFORMANCE = "performance"
EFFICIENCY = "efficiency"

PLUS_SHARED = "plus-shared"

# Not a key of its own: what a peer's annotation means when all that it needs is exclusive CPUs.
OPT_IN = "opt_in"


def memory_types(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(choice(*MEMORY_TYPES), words(value) or [""])))


# A profile's keys. The annotation for `numa_scope` is `numa-scope.bayplan`, and so on.
PARSERS: dict[str, Parser] = {
    "cpus": choice(EXCLUSIVE, SHARED, ISOLATED, RESERVED, UNTOUCHED),
    "numa": choice("none", "best-effort", RESTRICTED, SINGLE_NODE),
    "numa_scope": choice("container", "pod"),
    "numa_spread": choice("none", "even", "all"),
    "prefer": choice("caches", "close-nodes", "devices"),
    "align": choice("none", "cache", "socket"),
    "cores": choice(PACKED, WHOLE, SPREAD),
    "core_type": choice("any", PERFORMANCE, EFFICIENCY, f"prefer-{PERFORMANCE}", f"prefer-{EFFICIENCY}"),
    "smt": switch,
    "plus_shared": switch,
    "bind_memory": switch,
    "memory_type": memory_types,
    "memory_policy": choice("default", "bind", "interleave", "preferred"),
    **tuning.PARSERS,
    "cgroup": tuning.cgroup_keys,
    "rlimits": rlimits.parse,
    "devices": devices.parse,
    "device_pools": devices.parse_counts,
    "plugins": plugins.parse_requests,
}


# Two settings, each with the values in question, and why those cannot be had together.
_CLASHES: tuple[tuple[str, tuple[object, ...], str, tuple[object, ...], str], ...] = (
    ("plus_shared", (True,), "load_balancing", (False,), "a partition holds no shared CPUs"),
    ("plus_shared", (True,), "host_processes", (False,), "a partition holds no shared CPUs"),
    ("numa_spread", ("all",), "numa", STRICT, "one wants every node and the other the fewest"),
    ("numa_spread", ("all",), "align", ("cache", "socket"), "one scatters CPUs and the other gathers them"),
    ("smt", (False,), "cores", (SPREAD,), "one holds a core's other threads and the other leaves them"),
    ("memory_policy", ("bind", "interleave", "preferred"), "bind_memory", (False,), "a policy needs nodes"),
)


def clash(chosen: Mapping[str, Any]) -> tuple[str, str, str] | None:
    for first, these, second, those, why in _CLASHES:
        if chosen.get(first) in these and chosen.get(second) in those:
            return first, second, why
    if chosen.get("memory_type") and chosen.get("bind_memory") is False:
        return "memory_type", "bind_memory", "unbound memory can be of any type"
    if chosen.get("plus_shared") and tuning.asks("realtime", chosen.get("realtime", tuning.NONE.realtime)):
        return "plus_shared", "realtime", "a real-time thread would starve the shared pool"
    return None


class Setting(NamedTuple):
    value: Any
    origin: str  # for messages: "annotation KEY" or "profile NAME"
    container_scoped: bool  # at this one container, which makes it an error if it cannot apply
