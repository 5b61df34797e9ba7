"""The checkpoint's names for tables and fields. They are fixed: every later release has to open format 1.

A field is stored under its own name, unless `FIELDS` gives another. So to rename a field, list it here. Never
change a field's default: a row leaves out the fields that have it. `tests/formats` holds both rules.
"""

from agent.placement.records import (
    Grant,
    NamedPool,
    NodeState,
    Placement,
    PluginHealth,
    PluginLease,
    PoolCpusets,
    Refused,
    RestartClaim,
    Why,
)
from agent.policy.request import Request

TABLES = {
    "grant": Grant,
    "claim": RestartClaim,
    "refusal": Refused,
    "facts": NodeState,
    "loan": PluginLease,
    "standing": PluginHealth,
    "cpu_pool": NamedPool,
}

FIELDS: dict[type, dict[str, str]] = {
    Grant: {"needs_update": "astray", "before_resize": "former", "missed_create": "unserved"},
    Placement: {"cpu_order": "order", "idle_siblings": "hidden"},
    Why: {"claimed_by_others": "waiting", "low_memory": "short", "hotplug_problem": "trouble"},
    PluginHealth: {
        "unhealthy_devices": "unwell",
        "timeouts": "stalls",
        "blocked_until": "until",
        "blocked_pod": "culprit",
    },
    RestartClaim: {"cpu_order": "order"},
    NodeState: {"sent": "told", "unconfirmed": "carried"},
    Request: {"requires_pinning": "insists", "container_scoped": "aimed"},
}

# Records of two texts that are stored as one, with this between them.
JOINED: dict[type, str] = {PoolCpusets: " "}
