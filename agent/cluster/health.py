"""Whether the node should get new pods, and the condition and the taint that say so."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from agent.errors import counted
from agent.gen.rpc.bayplan.cluster.v1 import Inventory, Problem

CONDITION = "BayplanReady"
RELAY_DOWN = "RelayDown"
TAINT = {"key": "not-ready.bayplan", "effect": "NoSchedule"}
# Shorter than the timer's minute, so that each timed run renews the heartbeat, but a burst of pods does not.
_HEARTBEAT_SECONDS = 45
_MAX_MESSAGE_LENGTH = 1024
_MOST_SENTENCES = 5


class Health(NamedTuple):
    ready: bool
    reason: str
    message: str


BYPASSED = Health(False, "Bypassed", "bypass is on, so containers start unchanged; run `bayplan bypass off`")


def by_reason(problems: Sequence[Problem]) -> str:
    counts = Counter(each.reason for each in problems)
    return ", ".join(f"{count} {reason}" for reason, count in counts.items())


def first_sentences(problems: Sequence[Problem]) -> list[str]:
    first = problems[:_MOST_SENTENCES]
    sentences = (f"{each.label}: {each.text}" if each.label else each.text for each in first)
    return [each[:_MAX_MESSAGE_LENGTH] for each in sentences]


def summary(problems: Sequence[Problem]) -> str:
    sentences = ". ".join(first_sentences(problems))
    return f"{counted(len(problems), 'problem')} in `bayplan status` ({by_reason(problems)}): {sentences}"


def assess(inventory: Inventory, uses_nri: bool) -> Health:
    """The list of problems changes the reason and the message, but never whether the node is ready."""
    health = _of_the_services(inventory, uses_nri)
    if not inventory.problems:
        return health
    reason = "Degraded" if health.reason == "Ready" else health.reason
    message = f"{health.message}. {summary(inventory.problems)}"
    return Health(health.ready, reason, message[:_MAX_MESSAGE_LENGTH])


def _of_the_services(inventory: Inventory, uses_nri: bool) -> Health:
    if uses_nri and not (inventory.relay_connected and inventory.synchronized):
        why = "the relay is not connected to the runtime; see `journalctl -u bayplan-relay.service`"
        return Health(False, RELAY_DOWN, why)
    if inventory.unhealthy_plugins:
        return Health(False, "PluginUnhealthy", ". ".join(inventory.unhealthy_plugins)[:_MAX_MESSAGE_LENGTH])
    if inventory.observing:
        return Health(True, "Observing", "bayplan only observes, and changes no container")
    return Health(True, "Ready", "bayplan serves this node's containers")


def current_condition(node: Mapping[str, Any]) -> dict[str, str]:
    """The condition as the node has it now. Empty if it has none."""
    return next((it for it in node.get("status", {}).get("conditions", ()) if it["type"] == CONDITION), {})


def condition(health: Health, old: Mapping[str, str], now: float) -> dict[str, str] | None:
    """The condition to write. None if the old one says the same, and its heartbeat is recent."""
    new = {
        "type": CONDITION,
        "status": str(health.ready),
        "reason": health.reason,
        "message": health.message,
    }
    heartbeat = datetime.fromisoformat(old.get("lastHeartbeatTime") or "1970-01-01T00:00:00Z").timestamp()
    if new.items() <= old.items() and 0 <= now - heartbeat < _HEARTBEAT_SECONDS:
        return None
    stamp = timestamp(now)
    since = old.get("lastTransitionTime") if old.get("status") == new["status"] else None
    return new | {"lastHeartbeatTime": stamp, "lastTransitionTime": since or stamp}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def taints(old: Sequence[dict[str, str]], wanted: bool) -> list[dict[str, str]] | None:
    """The node's new taints. None if nothing has to change."""
    others = [taint for taint in old if not TAINT.items() <= taint.items()]
    is_tainted = len(others) < len(old)
    if is_tainted == wanted:
        return None
    return [*others, TAINT] if wanted else others
