"""The annotations of NRI's sample plugins, nri-plugins and CRI-O, as other spellings of our settings."""

import binascii
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from agent.errors import quoted
from agent.policy import devices, rlimits, settings, tuning
from agent.policy.values import Parser, choice, listed

# What may follow a key, where {} is the container's name, and how wide a net it casts.
BREADTH = {"/container.{}": 0, "/{}": 0, "/pod": 1, "": 2}

# Isolated CPUs if enough are free, else ordinary exclusive ones.
PREFER_ISOLATED = "prefer-isolated"


class Spelling(NamedTuple):
    setting: str
    keys: tuple[str, ...]  # tried in order within each scope
    parser: Parser  # returns None for a value that leaves the setting alone
    scopes: tuple[str, ...] = ("/container.{}", "/pod", "")
    crio_applies: bool = False


def _flag(true: object, false: object = None) -> Parser:
    def parse(value: object) -> object:
        word = str(value).strip().lower()
        if word not in ("1", "t", "true", "0", "f", "false"):
            raise ValueError("use true or false")
        return true if word in ("1", "t", "true") else false

    return parse


def _records(value: object, fields: tuple[str, ...]) -> list[dict[str, str]]:
    """A YAML list of flat maps, built from the parser's events so that no nesting or alias can blow up."""
    import yaml

    remedy = f"write a YAML list of maps with {listed(fields, 'and')}"
    shape = (yaml.SequenceStartEvent, yaml.MappingStartEvent)
    records: list[list[str]] = []
    depth = 0
    try:
        if str(value).count("[") > devices.MOST:  # the scanner is quadratic in open brackets
            raise ValueError(remedy)
        for event in yaml.parse(str(value), yaml.BaseLoader):
            if depth < 2 and isinstance(event, shape[depth]):
                depth += 1
                records += [[]] if depth == 2 else []
            elif depth == 2 and isinstance(event, yaml.ScalarEvent):
                records[-1].append(event.value)
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            elif isinstance(event, yaml.NodeEvent):
                raise ValueError(remedy)
    except yaml.YAMLError:
        raise ValueError(remedy) from None
    maps = [dict(zip(map(str.lower, words[::2]), words[1::2], strict=True)) for words in records]
    for name in (name for record in maps for name in record if name not in fields):
        raise ValueError(f"{quoted(name)} is no known field; {remedy}")
    return maps


def _ulimits(value: object) -> object:
    records = _records(value, ("type", "soft", "hard"))
    return rlimits.collect([(r.get("type", ""), f"{r.get('soft', 0)}:{r.get('hard', 0)}") for r in records])


def _number(record: dict[str, str], field: str) -> int | None:
    if (text := record.get(field)) is None:
        return None
    try:
        number = int(text, 8) if text.startswith("0") and text.isdecimal() else int(text, 0)
    except ValueError:
        number = -1
    if not 0 <= number < 2**32:
        raise ValueError(f"{quoted(text)} is no value for {field}; use a whole number")
    return number


def _injected(value: object) -> object:
    def wish(record: dict[str, str]) -> devices.Wish:
        path = devices.parse_path(record.get("path"))
        major, minor, mode, uid, gid = (_number(record, field) for field in fields[2:])
        return devices.Wish(path, path, record.get("type"), major, minor, mode and mode & 0o777, uid, gid)

    fields = ("path", "type", "major", "minor", "file_mode", "uid", "gid")
    return devices.collect(map(wish, _records(value, fields)))


def _priority(value: object) -> object:
    word = choice("high", "normal", "low", "none", "default")(value)
    return {"high": f"prefer-{settings.PERFORMANCE}", "low": f"prefer-{settings.EFFICIENCY}"}.get(word)


def _memory_types(value: object) -> object:
    return settings.memory_types(str(value).lower().replace("mixed", "dram,pmem,hbm"))


def _disabled(value: object) -> bool:
    return value in ("disable", "true")


def _interrupts(value: object) -> object:
    return value if value == tuning.HOUSEKEEPING else tuning.OFF if _disabled(value) else tuning.ON


def _c_states(value: object) -> object:
    word, _, latency = str(value).partition(":")
    if word == "max_latency" and latency.isdecimal() and (limit := tuning.wake_latency(latency)):
        return limit
    if value not in ("enable", "disable"):
        raise ValueError("use enable, disable, or max_latency: and a number of microseconds above zero")
    return 0 if value == "disable" else tuning.ANY_LATENCY


def _unified(value: object) -> object:
    """A value may be in base64. A plain one such as 1000 decodes too, but not to text."""
    keys = tuning.cgroup_keys(value)
    for key, text in keys.items():
        with contextlib.suppress(ValueError):
            plain = binascii.a2b_base64(text, strict_mode=True).decode("ascii").strip()
            keys[key] = plain if plain.isprintable() and plain and not text.isdecimal() else text
    return keys


def _crio(name: str, setting: str, parser: Parser, *scopes: str) -> Spelling:
    return Spelling(setting, (f"{name}.crio.io",), parser, scopes, True)


def _nri_plugins(name: str, setting: str, parser: Callable[[object], object]) -> Spelling:
    return Spelling(setting, (f"{name}.resource-policy.nri.io",), parser)


SPELLINGS = (
    Spelling(
        "rlimits", ("ulimits.noderesource.dev", "ulimits.nri.containerd.io"), _ulimits, ("/container.{}",)
    ),
    Spelling("devices", ("devices.noderesource.dev", "devices.nri.io"), _injected),
    Spelling("devices", ("devices.crio.io", "io.kubernetes.cri-o.Devices"), devices.parse, ("",), True),
    Spelling(
        "cgroup", ("unified-cgroup.crio.io", "io.kubernetes.cri-o.UnifiedCgroup"), _unified, ("/{}",), True
    ),
    _crio("cpu-load-balancing", "load_balancing", lambda value: not _disabled(value), "/{}", ""),
    _crio("cpu-quota", settings.OPT_IN, lambda value: _disabled(value) or None, "/{}", ""),
    _crio("irq-load-balancing", "interrupts", _interrupts, "/{}", ""),
    _crio("cpu-c-states", "wake_latency", _c_states, ""),
    _crio("cpu-freq-governor", "governor", tuning.governor, ""),
    _crio("cpu-shared", "plus_shared", lambda value: value == "enable" or None, "/{}"),
    _nri_plugins("cpu.preserve", "cpus", _flag(settings.UNTOUCHED)),
    _nri_plugins("prefer-reserved-cpus", "cpus", _flag(settings.RESERVED)),
    _nri_plugins("prefer-shared-cpus", "cpus", _flag(settings.SHARED)),
    _nri_plugins("require-isolated-cpus", "cpus", _flag(settings.ISOLATED)),
    _nri_plugins("prefer-isolated-cpus", "cpus", _flag(PREFER_ISOLATED)),
    _nri_plugins("memory.preserve", "bind_memory", _flag(False)),
    _nri_plugins("hide-hyperthreads", "smt", _flag(False, True)),
    _nri_plugins("prefer-cpu-priority", "core_type", _priority),
    _nri_plugins("memory-type", "memory_type", _memory_types),
)
