"""The settings that a profile bundles and an annotation overrides."""

from typing import Any, NamedTuple

from agent.policy import devices, rlimits
from agent.policy.values import Parser, choice, switch

EXCLUSIVE = "exclusive"
ISOLATED = "isolated"
SHARED = "shared"
RESERVED = "reserved"
UNTOUCHED = "untouched"
PINNED = (EXCLUSIVE, ISOLATED)

RESTRICTED = "restricted"
SINGLE_NODE = "single-numa-node"

# A profile's keys. The annotation for `numa_scope` is `numa-scope.bayplan`, and so on.
PARSERS: dict[str, Parser] = {
    "cpus": choice(EXCLUSIVE, SHARED, ISOLATED, RESERVED, UNTOUCHED),
    "numa": choice("none", "best-effort", RESTRICTED, SINGLE_NODE),
    "numa_scope": choice("container", "pod"),
    "bind_memory": switch,
    "load_balancing": switch,
    "rlimits": rlimits.parse,
    "devices": devices.parse,
}


class Setting(NamedTuple):
    value: Any
    origin: str  # for messages: "annotation KEY" or "profile NAME"
    aimed: bool  # at this one container, which makes it an error if it cannot apply
