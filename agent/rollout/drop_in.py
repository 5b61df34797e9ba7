"""The text of the chart's drop-in. It is one file, so that the agent never sees half of a change. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Any

from agent.policy import config_sources
from agent.policy.config import Key

NAME = "50-chart.toml"

_FIRST_LINE = "# revision "  # the publisher reports what follows
_NOTE = (
    "# The Helm chart replaces this file. To override a key on this node, use a drop-in with a later name."
)
_SOURCE = "  # chart: "


def render(revision: str, tables: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """Raises SetupError for a key that this release does not know."""
    named = [(source, _with_named_profiles(table)) for source, table in tables]
    # The first profile that matches is used, so those of a later table have to come first to override.
    profiles = [name for _, table in reversed(named) for name in table.get("profiles", ())]

    def place(key: Key) -> tuple[str, int]:
        return key[0], profiles.index(key[1]) if key[0] == "profiles" else 0

    entries = config_sources.merged(named)
    lines = [
        f"{config_sources.dotted(key)} = {config_sources.as_toml(entry.value)}{_SOURCE}{entry.source}"
        for key, entry in sorted(entries.items(), key=lambda item: place(item[0]))
    ]
    return "\n".join([_FIRST_LINE + revision, _NOTE, *lines, ""])


def source_of(key: Key, text: str) -> str:
    """Which of the chart's values has set the key. Empty if the text is not the chart's."""
    start = f"{config_sources.dotted(key)} = "
    lines = (line for line in text.split("\n") if line.startswith(start) and _SOURCE in line)
    return next(lines, "").rpartition(_SOURCE)[2]


def _with_named_profiles(table: Mapping[str, Any]) -> dict[str, Any]:
    """The values have the profiles in a list, since Helm sorts the keys of a map."""
    profiles = {
        profile["name"]: {key: value for key, value in profile.items() if key != "name"}
        for profile in table.get("profiles", ())
    }
    others = {key: value for key, value in table.items() if key != "profiles"}
    return others | ({"profiles": profiles} if profiles else {})
