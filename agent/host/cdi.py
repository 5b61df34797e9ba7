"""Finds the device nodes of CDI devices, in the spec files that the runtimes read by default."""

import json
import logging
import os
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from agent import files

FOLDERS = "etc/cdi", "var/run/cdi"  # where both have a device, the later one counts
_LARGEST_FILE = 4 << 20

Nodes = Mapping[str, str]  # from a node's path in the container to its path on the host

log = logging.getLogger(__name__)


def nodes(root: str, names: Collection[str]) -> dict[str, Nodes]:
    """By a name such as vendor.com/class=device. Those that no spec has are left out."""
    found: dict[str, Nodes] = {}
    parts = [name.partition("=") for name in names]
    for folder in FOLDERS if names else ():
        for file in files.names(os.path.join(root, folder)):
            path = os.path.join(root, folder, file)
            text = _text(path) if file.endswith((".json", ".yaml")) else ""
            # A DRA driver writes a file for each claim, and searching is far cheaper than parsing.
            if any(kind in text and device in text for kind, _, device in parts):
                devices = _devices(path, text)
                found |= {name: devices[name] for name in names if name in devices}
    return found


def _text(path: str) -> str:
    try:
        is_usable = os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_FILE
    except OSError:  # its claim has just been released
        return ""
    return (files.read(path) or "") if is_usable else ""


@lru_cache(maxsize=8)
def _devices(path: str, text: str) -> dict[str, Nodes]:
    try:
        spec = json.loads(text) if path.endswith(".json") else _load_yaml(text)
        return {f"{spec['kind']}={device['name']}": _nodes_of(device) for device in spec["devices"]}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        log.warning("%s is no CDI spec, so CPUs are placed without its devices: %r", path, error)
        return {}


def _nodes_of(device: Any) -> Nodes:
    listed = (device.get("containerEdits") or {}).get("deviceNodes") or ()
    paths = {node["path"]: node.get("hostPath") or node["path"] for node in listed}
    return {inside: on_host for inside, on_host in paths.items() if on_host.isprintable()}


def _load_yaml(text: str) -> Any:
    import yaml

    try:
        # A base loader leaves every value as text, so a device named 00 keeps its name.
        return yaml.load(text, yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
