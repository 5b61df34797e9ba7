"""Whether the node should get new pods, and the condition and the taint that say so."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from agent.gen.rpc.bayplan.cluster.v1 import Inventory

CONDITION = "BayplanReady"
TAINT = {"key": "not-ready.bayplan", "effect": "NoSchedule"}
# Under the timer's minute, so each of its runs writes, but a burst of pods does not.
_HEARTBEAT = 45
_LONGEST = 1024


class Health(NamedTuple):
    ready: bool
    reason: str
    message: str


BYPASSED = Health(False, "Bypassed", "bypass is on, so containers start unchanged; run `bayplan bypass off`")


def judge(inventory: Inventory, uses_nri: bool) -> Health:
    if uses_nri and not (inventory.relay_connected and inventory.synchronized):
        why = "the relay is not connected to the runtime; see `journalctl -u bayplan-relay.service`"
        return Health(False, "RelayDown", why)
    if inventory.unhealthy_plugins:
        return Health(False, "PluginUnhealthy", ". ".join(inventory.unhealthy_plugins)[:_LONGEST])
    if inventory.observing:
        return Health(True, "Observing", "bayplan only observes, and changes no container")
    return Health(True, "Ready", "bayplan serves this node's containers")


def stated(node: Mapping[str, Any]) -> dict[str, str]:
    """The condition as the node has it now. Empty if it has none."""
    return next((it for it in node.get("status", {}).get("conditions", ()) if it["type"] == CONDITION), {})


def condition(health: Health, old: Mapping[str, str], now: float) -> dict[str, str] | None:
    """None if the old one is true and fresh."""
    said = {
        "type": CONDITION,
        "status": str(health.ready),
        "reason": health.reason,
        "message": health.message,
    }
    beat = datetime.fromisoformat(old.get("lastHeartbeatTime") or "1970-01-01T00:00:00Z").timestamp()
    if said.items() <= old.items() and 0 <= now - beat < _HEARTBEAT:
        return None
    stamp = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    since = old.get("lastTransitionTime") if old.get("status") == said["status"] else None
    return said | {"lastHeartbeatTime": stamp, "lastTransitionTime": since or stamp}


def taints(old: Sequence[dict[str, str]], wanted: bool) -> list[dict[str, str]] | None:
    """None if they are right as they are."""
    others = [taint for taint in old if not TAINT.items() <= taint.items()]
    if wanted == (len(others) < len(old)):
        return None
    return [*others, TAINT] if wanted else others
