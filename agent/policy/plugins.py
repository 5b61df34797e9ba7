"""The table `[plugins.NAME]`, and how a container asks for a plugin."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from agent.errors import quoted
from agent.policy import devices, rlimits, values

NAME = "[A-Za-z0-9][A-Za-z0-9_-]{0,31}"
# Lists what a container was given. It is all that is left of that if the checkpoint is lost.
VARIABLE = "BAYPLAN_PLUGINS"
MOST = 32  # devices of one pool for one container; choosing many more would take too much of the deadline

PluginRequests = Mapping[str, Mapping[str, int]]  # how many devices, by plugin and pool


class Mount(NamedTuple):
    """As a permission, its paths are patterns, and no destination means the source's own path."""

    source: str
    destination: str = ""
    writable: bool = False

    @property
    def options(self) -> tuple[str, ...]:
        # Not recursive, since mounts below a read-only one would stay writable.
        return "bind", "rprivate", "rw" if self.writable else "ro", "nosuid", "nodev"


class Plugin(NamedTuple):
    user: str = ""
    unit: str = ""  # with neither, bayplan-plugin-NAME.service
    namespaces: tuple[str, ...] = ("*",)
    required: bool = False
    timeout_seconds: float = 1  # the relay gives up after 1.6
    devices: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    rlimits: Mapping[str, int] = {}
    config: str = "{}"  # as JSON


def plain_path(text: str) -> str:
    first, *parts = text.split("/")
    if first or not parts or {"", ".", ".."} & set(parts) or not text.isprintable() or len(text) > 1024:
        raise ValueError(f"{quoted(text)} is no plain absolute path; write one such as /opt/vendor/lib")
    return text


def _mounts(value: object) -> tuple[Mount, ...]:
    found = []
    for text in values.each(values.name)(value):
        parts = text.split(":")
        access = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "ro"
        if len(parts) > 2:
            raise ValueError(f"{quoted(text)} is not source[:destination][:rw]; drop the rest")
        source, *destination = map(plain_path, parts)
        found.append(Mount(source, "".join(destination), access == "rw"))
    return tuple(found)


def _user(value: object) -> str:
    return str(value) if type(value) is int and value >= 0 else values.name(value)


def _section(value: object) -> str:
    if not isinstance(value, dict):
        raise ValueError("use a table, with the keys that the plugin documents")
    return json.dumps(value, default=str)  # TOML has dates


SCHEMA: dict[str, object] = {
    "user": _user,
    "unit": values.name,
    "namespaces": values.each(values.lower_name),
    "required": values.switch,
    "timeout_seconds": values.seconds,
    "devices": values.each(devices.parse_path),
    "variables": values.each(values.name),
    "mounts": _mounts,
    "rlimits": {kind: partial(rlimits.parse_amount, kind) for kind in rlimits.TYPES},
    "config": _section,
}


def parse_requests(value: object) -> PluginRequests:
    """`counted/seats=2,audit`: two devices of one plugin's pool, and another plugin without devices."""
    requests: dict[str, dict[str, int]] = {}
    for item in [f"{k}={v}" for k, v in value.items()] if isinstance(value, dict) else values.words(value):
        match = re.fullmatch(rf"({NAME})(?:/({NAME})(?:\s*=\s*([0-9]{{1,3}}))?)?", item)
        plugin, pool, count = match.groups() if match else ("", "", "")
        if not plugin or pool in requests.get(plugin, ()) or not 1 <= int(count or 1) <= MOST:
            raise ValueError(
                f"write PLUGIN or PLUGIN/POOL=COUNT, with each pool once and a count from 1 to {MOST}, "
                "such as counted/seats=2"
            )
        counts = requests.setdefault(plugin, {})
        if pool:
            counts[pool] = int(count or 1)
    return requests
