"""Reads the kubelet's settings. The agent needs only its reserved CPUs; `bayplan doctor` looks further."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agent import files
from agent.topology import cpulist
from agent.topology.cpulist import Mask

RESERVED = "reservedSystemCPUs"
CPU_POLICY, MEMORY_POLICY = "cpuManagerPolicy", "memoryManagerPolicy"
ENDPOINT = "containerRuntimeEndpoint"
AMOUNTS = "kubeReserved", "systemReserved"

_FOLDER = "/var/lib/kubelet"
_FLAGS = {
    "reserved-cpus": RESERVED,
    "cpu-manager-policy": CPU_POLICY,
    "memory-manager-policy": MEMORY_POLICY,
    "container-runtime-endpoint": ENDPOINT,
    "kube-reserved": AMOUNTS[0],
    "system-reserved": AMOUNTS[1],
}
_STATES = {CPU_POLICY: "cpu_manager_state", MEMORY_POLICY: "memory_manager_state"}

log = logging.getLogger(__name__)


class Setting(NamedTuple):
    value: str = ""
    origin: str = ""  # a file, or a flag


class Kubelet(NamedTuple):
    running: bool = False
    settings: Mapping[str, Setting] = {}  # for AMOUNTS, only the CPUs
    states: Mapping[str, Setting] = {}  # by the setting, the policy that each manager last ran with
    unreadable: tuple[str, ...] = ()


def reserved_cpus(root: str, path: str) -> Mask:
    path = path or _below(root, f"{_FOLDER}/config.yaml")
    if RESERVED not in (text := files.read(path) or ""):
        return 0
    try:
        return cpulist.parse(str(_document(text).get(RESERVED) or ""))
    except ValueError as error:
        log.warning(
            "%s: %s is unreadable (%s), so no CPU is reserved; set cpu.reserved", path, RESERVED, error
        )
        return 0


def inspect(root: str, path: str, command: Sequence[str]) -> Kubelet:
    """In the kubelet's own order: its file, its drop-ins, its flags. `command` is empty if none runs."""
    flags = _flags(command)
    if "config" in flags:
        names = [_below(root, flags["config"])]
    else:
        usual = path or _below(root, f"{_FOLDER}/config.yaml")
        names = [usual] if not command and os.path.exists(usual) else []
    if folder := flags.get("config-dir"):
        found = (f"{at}/{name}" for at, _, entries in os.walk(_below(root, folder)) for name in entries)
        names += sorted((name for name in found if name.endswith(".conf")), key=lambda name: name.split("/"))

    settings, unreadable = {}, []
    for name in names:
        try:
            if (text := files.read(name)) is None:
                raise ValueError("it cannot be opened")
            for key, value in _document(text).items():
                value = value.get("cpu") if isinstance(value, dict) else value
                if key in _FLAGS.values() and value is not None:
                    settings[key] = Setting(str(value), name)
        except ValueError as error:
            unreadable.append(f"{name}: {error}")
    for flag in flags.keys() & _FLAGS.keys():
        value = flags[flag]
        if _FLAGS[flag] in AMOUNTS:
            value = dict(pair.strip().partition("=")[::2] for pair in value.split(",")).get("cpu", "")
        settings[_FLAGS[flag]] = Setting(value, f"its flag --{flag}")

    states = {}
    for key, name in _STATES.items():
        file = _below(root, f"{flags.get('root-dir', _FOLDER)}/{name}")
        try:
            if policy := _document(files.read(file) or "{}").get("policyName"):
                states[key] = Setting(str(policy), file)
        except ValueError as error:
            unreadable.append(f"{file}: {error}")
    return Kubelet(bool(command), settings, states, tuple(unreadable))


def _flags(command: Sequence[str]) -> dict[str, str]:
    flags = {}
    for word, following in zip(command, (*command[1:], ""), strict=False):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags[name.replace("_", "-")] = value if equals else following
    return flags


def _below(root: str, path: str) -> str:
    return os.path.join(root, path.lstrip("/"))


def _document(text: str) -> dict[str, Any]:
    text = text.lstrip("\ufeff")
    # The kubelet's own rule, and JSON allows tabs where YAML does not.
    document = json.loads(text) if text.startswith("{") else _yaml(text)
    return document if isinstance(document, dict) else {}


def _yaml(text: str) -> object:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
