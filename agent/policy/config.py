"""The configuration's keys, and the step from TOML texts to a checked, immutable whole."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from agent.errors import SetupError, quoted
from agent.policy import (
    cluster,
    cpu_pools,
    devices,
    plugins,
    rlimits,
    settings,
    toml_spelling,
    tuning,
    values,
)
from agent.policy.cluster import Cluster
from agent.policy.cpu_pools import CpuPool
from agent.policy.plugins import Plugin
from agent.policy.rlimits import Limit
from agent.policy.values import Parser, choice, each
from agent.topology import cpulist
from agent.topology.costs import Link
from agent.topology.cpulist import Mask

ALL = ("*",)


class Paths(NamedTuple):
    host_root: str = "/"
    nri_socket: str = "/var/run/nri/nri.sock"
    state_dir: str = "/var/lib/bayplan"
    run_dir: str = "/run/bayplan"
    cri_socket: str = ""  # empty: where the runtime on the NRI socket has it by default
    kubelet_config: str = ""  # empty: the file that the kubelet's --config names
    metrics_file: str = ""  # empty: beside run_dir, which only root may enter

    @property
    def metrics(self) -> str:
        return self.metrics_file or f"{self.run_dir}-metrics/bayplan.prom"


class Agent(NamedTuple):
    idle_seconds: float = 30
    essential_namespaces: tuple[str, ...] = ("kube-system",)
    tell_containers: bool = True
    mode: str = "apply"


class Cpu(NamedTuple):
    reserved: Mask | None = None  # None: as the kubelet has it
    pin: str = "guaranteed"
    min_shared: int = 1
    allow: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ALL
    shared_by: str = "slices"
    host_millicpus: int = 0  # not a key: the amount that the kubelet reserves, where no CPU is reserved


class Rlimits(NamedTuple):
    default: Mapping[str, Limit] = {}
    max: Mapping[str, int] = {}
    namespaces: tuple[str, ...] = ALL


class Devices(NamedTuple):
    allow: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ALL


class HostTuning(NamedTuple):
    allow: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ALL
    max_priority: int = 49  # the kernel's interrupt threads have 50
    cgroup_keys: tuple[str, ...] = ()
    virtual_handlers: tuple[str, ...] = ("*kata*", "*runsc*", "*gvisor*")


class Memory(NamedTuple):
    reserved: int = 0  # bytes on each node
    reserved_on: Mapping[int, int] = {}  # for the nodes that differ


class DevicePool(NamedTuple):
    devices: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ALL


class Match(NamedTuple):
    """The pods that get a profile without asking. All conditions must hold."""

    namespaces: tuple[str, ...] = ALL
    labels: Mapping[str, str] = {}
    runtime_handlers: tuple[str, ...] = ALL
    annotations: Mapping[str, str] = {}


class Profile(NamedTuple):
    settings: Mapping[str, Any]
    namespaces: tuple[str, ...] = ALL
    match: Match | None = None
    virtual_handlers: tuple[str, ...] = ()  # those whose pods get its tuning all the same


class Config(NamedTuple):
    paths: Paths = Paths()
    agent: Agent = Agent()
    cpu: Cpu = Cpu()
    rlimits: Rlimits = Rlimits()
    devices: Devices = Devices()
    tuning: HostTuning = HostTuning()
    profiles: Mapping[str, Profile] = {}
    memory: Memory = Memory()
    device_pools: Mapping[str, DevicePool] = {}
    device_links: Mapping[str, Link] = {}
    cluster: Cluster = Cluster()
    plugins: Mapping[str, Plugin] = {}
    cpu_pools: Mapping[str, CpuPool] = {}


class Limits(NamedTuple):
    """What this machine makes impossible."""

    present: Mask
    nr_open: int
    isolated: Mask = 0
    reserved: Mask = 0  # by the kubelet, which counts where cpu.reserved is not set


def _run_dir(value: object) -> str:
    folder = values.path(value)
    if len(folder.encode()) > 94:  # sun_path holds 108 bytes
        raise ValueError("use a path of at most 94 bytes, since it holds sockets")
    return folder


def _metrics_file(value: object) -> str:
    if not (file := values.path(value)).endswith(".prom"):
        raise ValueError("name a file that ends in .prom, since node_exporter reads no others")
    return file


def _sizes_by_node(value: object) -> dict[int, int]:
    if not isinstance(value, dict) or not all(re.fullmatch("[0-9]{1,4}", node) for node in value):
        raise ValueError('use a table of node numbers and sizes, such as { 0 = "4Gi" }')
    return {int(node): values.size(size) for node, size in value.items()}


def _labels(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or not value or not all(isinstance(v, str) for v in value.values()):
        raise ValueError(
            'use a table with names and values in quotes, such as { "example.org/tier" = "infra" }'
        )
    return value


_PATHS = each(devices.parse_path)
_NAMES = each(values.lower_name)
_CPU_POOLS = (settings.ISOLATED, settings.RESERVED, settings.UNTOUCHED)
_ANY_NAME = toml_spelling.ANY_NAME
SCHEMA: dict[str, Any] = {
    "paths": dict.fromkeys(Paths._fields, values.path) | {"run_dir": _run_dir, "metrics_file": _metrics_file},
    "agent": {
        "idle_seconds": values.seconds,
        "essential_namespaces": _NAMES,
        "tell_containers": values.switch,
        "mode": choice("apply", "observe"),
    },
    "cpu": {
        "reserved": values.cpus,
        "pin": choice("guaranteed", "opt-in"),
        "min_shared": values.at_least(1),  # to the kernel, an empty cpuset means every CPU
        "allow": each(choice(*_CPU_POOLS, *settings.allowed_by(settings.Permission.CPU_ALLOW))),
        "namespaces": _NAMES,
        "shared_by": choice("slices", "updates"),
    },
    cpu_pools.TABLE: {_ANY_NAME: cpu_pools.SCHEMA},
    "rlimits": {
        "default": {kind: partial(rlimits.parse_limit, kind) for kind in rlimits.TYPES},
        "max": {kind: partial(rlimits.parse_amount, kind) for kind in rlimits.TYPES},
        "namespaces": _NAMES,
    },
    "devices": {"allow": _PATHS, "namespaces": _NAMES},
    "device_pools": {_ANY_NAME: {"devices": _PATHS, "namespaces": _NAMES}},
    "device_links": {_ANY_NAME: {"between": _PATHS, "cost": values.at_least(0)}},
    "cluster": cluster.SCHEMA,
    "plugins": {_ANY_NAME: plugins.SCHEMA},
    "memory": {"reserved": values.size, "reserved_on": _sizes_by_node},
    "tuning": {
        "allow": each(choice(*settings.allowed_by(settings.Permission.TUNING_ALLOW))),
        "namespaces": _NAMES,
        "max_priority": values.at_least(1),
        "cgroup_keys": each(tuning.cgroup_file),
        "virtual_handlers": _NAMES,
    },
    "profiles": {
        _ANY_NAME: {
            **{name: row.parser for name, row in settings.TABLE.items()},
            "namespaces": _NAMES,
            "virtual_handlers": _NAMES,
            "match": {
                "namespaces": _NAMES,
                "labels": _labels,
                "annotations": _labels,
                "runtime_handlers": _NAMES,
            },
        }
    },
}

Key = tuple[str, ...]


def parse(texts: Mapping[str, str], limits: Limits | None = None) -> Config:
    """`texts` maps file names to contents. A later file overrides an earlier one, key by key."""
    tree: dict[str, Any] = {}
    origins: dict[Key, str] = {}
    names: dict[Key, str] = {}
    for file, text in texts.items():
        for key, value, parser in entries(file, toml_spelling.load(file, text, SCHEMA, names)):
            table = tree
            for part in key[:-1]:
                table = table.setdefault(part, {})
            if parser is None:
                table.setdefault(key[-1], {})
            else:
                try:
                    table[key[-1]] = parser(value)
                except ValueError as error:
                    raise SetupError(f"{file}: {'.'.join(key)} cannot be {quoted(value)}: {error}") from None
            origins[key] = file
    config = _build(tree)
    if not limits:  # the texts may be only a part of the configuration
        return config
    for key, remedy in (*_incomplete(config), *_impossible(config, limits)):
        if key in origins:
            raise SetupError(f"{origins[key]}: {'.'.join(key)}: {remedy}")
    return config


def entries(
    file: str, table: Mapping[str, Any], schema: dict[str, Any] = SCHEMA, at: Key = ()
) -> Iterator[tuple[Key, object, Parser | None]]:
    """Each key with its value as written, and its parser. A table has none, and precedes its keys."""
    for name, value in table.items():
        key = (*at, name)
        rule: Parser | dict[str, Any] | None = schema.get(name) or schema.get(_ANY_NAME)
        where = f"{file}: {'.'.join(key)}"
        if rule is None:
            raise SetupError(f"{where} is not a known key; {_suggestion(name, schema)}")
        if isinstance(rule, dict):
            if not isinstance(value, dict):
                raise SetupError(f"{where} is a table; write [{'.'.join(key)}] with its keys below")
            yield key, value, None
            yield from entries(file, value, rule, key)
        else:
            yield key, value, rule


def _suggestion(name: str, schema: dict[str, Any]) -> str:
    import difflib

    if close := difflib.get_close_matches(name.lower(), schema, n=1):
        return f"did you mean {close[0]}?"
    return f"remove it or use {values.listed(schema)}"


def _build(tree: dict[str, Any]) -> Config:
    profiles, pools = {}, tree.get(cpu_pools.TABLE, {})
    for name, table in tree.get("profiles", {}).items():
        if "cpu_pool" in table:
            table["cpu_pool"] = values.as_configured(table["cpu_pool"], pools)
        match = Match(**table.pop("match")) if "match" in table else None
        # Otherwise any pod could name a profile, or through it a pool, that is meant for a few namespaces.
        of_pool = pools.get(table.get("cpu_pool"), {}).get("namespaces", ALL)
        namespaces = table.pop("namespaces", match.namespaces if match else of_pool)
        named = match.runtime_handlers if match and match.runtime_handlers != ALL else ()
        profiles[name] = Profile(table, namespaces, match, table.pop("virtual_handlers", named))
    return Config(
        paths=Paths(**tree.get("paths", {})),
        agent=Agent(**tree.get("agent", {})),
        cpu=Cpu(**tree.get("cpu", {})),
        rlimits=Rlimits(**tree.get("rlimits", {})),
        devices=Devices(**tree.get("devices", {})),
        tuning=HostTuning(**tree.get("tuning", {})),
        profiles=profiles,
        cluster=Cluster(**tree.get("cluster", {})),
        memory=Memory(**tree.get("memory", {})),
        device_pools={name: DevicePool(**table) for name, table in tree.get("device_pools", {}).items()},
        device_links={name: Link(**table) for name, table in tree.get("device_links", {}).items()},
        plugins={name: Plugin(**table) for name, table in tree.get("plugins", {}).items()},
        cpu_pools=cpu_pools.build(pools, tree.get("profiles", {})),
    )


def _incomplete(config: Config) -> Iterator[tuple[Key, str]]:
    yield from cpu_pools.incomplete(
        config.cpu_pools, {name: it.settings for name, it in config.profiles.items()}
    )
    for name, pool in config.device_pools.items():
        if not pool.devices:
            yield ("device_pools", name), 'it is empty; list its devices, as in devices = ["/dev/vfio/4?"]'
    for name, link in config.device_links.items():
        if not link.between:
            yield ("device_links", name), 'it joins nothing; add a list such as between = ["/dev/nvidia[01]"]'
    for name, profile in config.profiles.items():
        for pool_name in profile.settings.get("device_pools", {}).keys() - config.device_pools.keys():
            yield ("profiles", name, "device_pools"), f"there is no such pool; add [device_pools.{pool_name}]"
        if clash := settings.clash(profile.settings):
            yield ("profiles", name), f"{clash[0]} and {clash[1]} cannot be combined, as {clash[2]}; drop one"


def _impossible(config: Config, limits: Limits) -> Iterator[tuple[Key, str]]:
    has = f"this machine has CPUs {cpulist.render(limits.present)}"
    if absent := (config.cpu.reserved or 0) & ~limits.present:
        yield ("cpu", "reserved"), f"there is no CPU {cpulist.render(absent)}, as {has}; choose among those"
    if config.cpu.min_shared > limits.present.bit_count():
        yield ("cpu", "min_shared"), f"{has}; lower it"
    unusable = {"cpu.reserved": config.cpu.reserved or 0, "isolcpus=": limits.isolated}
    if config.cpu.reserved is None:
        unusable["the kubelet's reservedSystemCPUs"] = limits.reserved
    yield from cpu_pools.impossible(config.cpu_pools, limits.present, unusable, config.cpu.min_shared)
    if reason := rlimits.beyond_kernel(dict(config.rlimits.default), limits.nr_open):
        yield ("rlimits", "default", "nofile"), reason
    for name, profile in config.profiles.items():
        if reason := rlimits.beyond_kernel(profile.settings.get("rlimits", {}), limits.nr_open):
            yield ("profiles", name, "rlimits"), reason
