"""The values of other projects' annotations, as values of our settings. None leaves a setting alone."""

import binascii
import contextlib
from typing import NamedTuple

from agent.errors import quoted
from agent.policy import devices, rlimits, settings, tuning
from agent.policy.values import Parser, choice, listed, words

_TRUE, _FALSE = ("1", "t", "true"), ("0", "f", "false")  # Go's
_MODES = {
    "default": "default",
    "local": "default",
    "bind": "bind",
    "interleave": "interleave",
    "preferred": "preferred",
    "preferred_many": "preferred",
}
_LEVELS = {
    "system": settings.MACHINE,
    "package": settings.SOCKET,
    "numa": settings.NUMA_NODE,
    "l3cache": settings.CACHE,
}
_WIDER_LEVELS = {
    "die": settings.SOCKET,
    "l2cache": settings.CACHE,
    "core": settings.CACHE,
    "thread": settings.CACHE,
}


class Partly(NamedTuple):
    """What bayplan makes of a value that it cannot honour in full."""

    value: object
    why: str


def flag(true: object, false: object = None) -> Parser:
    def parse(value: object) -> object:
        word = str(value).lower()
        if word not in (*_TRUE, *_FALSE):  # as under nri-plugins, the pod runs
            return Partly(None, "use true or false")
        return true if word in _TRUE else false

    return parse


def topology_level(value: object) -> object:
    word = str(value).lower()
    if word in _LEVELS:
        return _LEVELS[word]
    if wider := _WIDER_LEVELS.get(word):
        return Partly(wider, f"it has no locality of that size, and uses {wider}")
    return Partly(None, f"use {listed(_LEVELS)}")


def _maps(value: object, fields: tuple[str, ...], *, single: bool = False) -> list[dict[str, str]]:
    """A YAML list of flat maps, or a single map, in which a list becomes a text with commas."""
    from agent.policy import bounded_yaml

    remedy = f"write a YAML {'map' if single else 'list of maps'} with {listed(fields, 'and')}"
    text = str(value).replace("\t", " ")  # YAML cannot indent with tabs, but JSON can
    entries: list[bounded_yaml.Node] = []
    for document in bounded_yaml.documents(text, bounded_yaml.Shape(2, remedy, most_entries=devices.MOST)):
        if single:
            entries.append(document)
        elif isinstance(document, list):
            entries += document
        else:
            raise ValueError(remedy)
    if len(entries) > devices.MOST:
        raise ValueError(f"list at most {devices.MOST} entries")
    known = [field.lower() for field in fields]
    return [_flat_map(entry, known, remedy) for entry in entries]


def _flat_map(entry: object, known: list[str], remedy: str) -> dict[str, str]:
    if not isinstance(entry, dict):
        raise ValueError(remedy)
    flat = {}
    for typed_name, value in entry.items():
        name = typed_name.lower()
        if isinstance(value, dict):
            raise ValueError(remedy)
        if name not in known:
            raise ValueError(f"{quoted(name)} is not a known field; {remedy}")
        if name in flat:
            raise ValueError("a field is given twice; keep one")
        flat[name] = value if isinstance(value, str) else "".join(f"{item}," for item in value)
    return flat


def _map(value: object, *fields: str) -> dict[str, str]:
    """In lower case, and without the fields that are empty or zero."""
    found = next(iter(_maps(value, fields, single=True)), {})
    return {name: text.strip().lower() for name, text in found.items() if text.strip() not in ("", "0")}


def _number(record: dict[str, str], field: str) -> int | None:
    if (text := record.get(field)) is None:
        return None
    try:
        number = int(text, 8) if text.startswith("0") and text.isdecimal() else int(text, 0)
    except ValueError:
        number = -1
    if not 0 <= number < 2**32:
        raise ValueError(f"{quoted(text)} is not a value for {field}; use a whole number")
    return number


def ulimits(value: object) -> object:
    records = _maps(value, ("type", "soft", "hard"))
    return rlimits.collect([(r.get("type", ""), f"{r.get('soft', 0)}:{r.get('hard', 0)}") for r in records])


def injected(value: object) -> object:
    def requested(record: dict[str, str]) -> devices.DeviceRequest:
        path, kind = devices.parse_path(record.get("path")), record.get("type")
        major, minor, mode, uid, gid = (_number(record, field) for field in fields[2:])
        kind = None if kind is None else kind.lower()
        mode = None if mode is None else mode & 0o777
        return devices.DeviceRequest(path, path, kind, major, minor, mode, uid, gid)

    fields = ("path", "type", "major", "minor", "file_mode", "uid", "gid")
    return devices.collect(map(requested, _maps(value, fields)))


def scheduling(value: object) -> object:
    given = _map(value, "policy", "nice", "priority", "flags", "runtime", "deadline", "period")
    policy = given.pop("policy", "none").removeprefix("sched_")
    if policy not in ("fifo", "rr", "other", "none"):
        return Partly(None, "the only policies are SCHED_FIFO, SCHED_RR and SCHED_OTHER")
    word = f"{policy}:{given.pop('priority', 1)}" if policy in ("fifo", "rr") else tuning.OFF
    realtime = tuning.realtime(word)
    return Partly(realtime, f"it does not set {listed(given)}") if given else realtime


def memory_policy(value: object) -> object:
    if not (given := _map(value, "mode", "nodes", "flags")):
        return None
    word = given.get("mode", "").removeprefix("mpol_")
    if word == "weighted_interleave":
        return Partly("interleave", "it interleaves without weights, over the container's memory nodes")
    if (mode := _MODES.get(word)) is None:
        raise ValueError(f"use the mode {listed(f'MPOL_{name.upper()}' for name in _MODES)}")
    if mode != "default" and (given.get("nodes") not in ("allowed-mems", "cpu-nodes") or "flags" in given):
        return Partly(mode, "the mode applies to the container's own memory nodes, with no flags")
    return mode


def priority(value: object) -> object:
    word = choice("high", "normal", "low", "none", "default")(value)
    return {"high": f"prefer-{settings.PERFORMANCE}", "low": f"prefer-{settings.EFFICIENCY}"}.get(word)


def memory_types(value: object) -> object:
    return settings.memory_types(str(value).lower().replace("mixed", "dram,pmem,hbm"))


def hints(value: object) -> object:
    given = set(words(str(value).lower()))
    if given & {"none", *_FALSE}:
        return "none"
    numa = None if given & {"all", "devices", "pod-resources", *_TRUE} else "none"
    if given - {"all", "devices", "pod-resources", *_TRUE}:
        return Partly(numa, "only devices draw a container to a NUMA node")
    return numa


def disabling(disabled: object, enabled: object, *others: str) -> Parser:
    """CRI-O takes any other word for `enable`. `others` stand for themselves."""

    def parse(value: object) -> object:
        if value in ("disable", "true", *others):
            return value if value in others else disabled
        if value in ("enable", "false"):
            return enabled
        return Partly(enabled, f"it counts as enable; write {listed(('disable', *others))} to change that")

    return parse


def cpu_shared(value: object) -> object:
    if value in ("enable", "disable"):
        return True if value == "enable" else None
    return Partly(None, "write enable")


def c_states(value: object) -> object:
    word, _, latency = str(value).partition(":")
    if word == "max_latency" and latency.strip().isdecimal() and (limit := tuning.wake_latency(latency)):
        return limit
    if value not in ("enable", "disable"):
        raise ValueError("use enable, disable, or max_latency: and a number of microseconds above zero")
    return 0 if value == "disable" else tuning.ANY_LATENCY


def unified(value: object) -> object:
    """A value may be in base64. A plain one such as 1000 decodes too, but not to text."""
    keys = tuning.cgroup_keys(value)
    for key, text in keys.items():
        with contextlib.suppress(ValueError):
            plain = binascii.a2b_base64(text, strict_mode=True).decode("ascii").strip()
            keys[key] = plain if plain.isprintable() and plain and not text.isdecimal() else text
    return keys


def bind_policy(value: object) -> object:
    given = _map(value, "requiredCPUBindPolicy", "preferredCPUBindPolicy", "preferredCPUExclusivePolicy")
    required, preferred = (given.get(f"{how}cpubindpolicy", "default") for how in ("required", "preferred"))
    policy = preferred if required == "default" else required
    # The default takes whole cores where it can, which is all that a preference asks.
    cores = {"fullpcpus": settings.WHOLE if policy == required else None, "spreadbypcpus": settings.SPREAD}
    if policy not in ("default", *cores) or given.get("preferredcpuexclusivepolicy", "none") != "none":
        return Partly(cores.get(policy), "it follows only the bind policies FullPCPUs and SpreadByPCPUs")
    return cores.get(policy)


def numa_policy(value: object) -> object:
    given = _map(value, "numaTopologyPolicy", "singleNUMANodeExclusive")
    policies = {"besteffort": "best-effort", "restricted": settings.RESTRICTED}
    policies["singlenumanode"] = settings.SINGLE_NODE
    if (word := given.pop("numatopologypolicy", "")) and word not in policies:
        raise ValueError("use the policy BestEffort, Restricted or SingleNUMANode")
    return Partly(policies.get(word), "it follows only numaTopologyPolicy") if given else policies.get(word)
