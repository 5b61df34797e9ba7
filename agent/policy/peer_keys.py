"""The keys of NRI's sample plugins, nri-plugins, CRI-O and Koordinator, as spellings of our settings."""

from typing import NamedTuple

from agent.policy import devices, peer_values, settings, tuning
from agent.policy.peer_values import disabling, flag
from agent.policy.values import Parser

# What may follow a key, where {} is the container's name, and how broad that scope is.
BREADTH = {"/container.{}": 0, "/{}": 0, "/pod": 1, "": 2}

# What an explicit "false" says. Its effect depends on the container's request, or on its profile.
NOT_SHARED, NOT_RESERVED = "not_shared", "not_reserved"

# The name of a balloon type. It is a named pool, or one of these values of `cpus`.
BALLOON = "balloon"
BUILT_IN_BALLOONS = {"default": settings.SHARED, "reserved": settings.RESERVED}

# memory-qos has a key for each cgroup file, which ends so.
CGROUP_FILE = ".memory-qos.nri.io"
POLICY = ".resource-policy.nri.io"
BALLOON_KEY = f"balloon.balloons{POLICY}"
# How the part before the slash ends, or begins, in the keys of these projects.
ENDINGS = (
    ".nri.io",
    "noderesource.dev",
    ".nri.containerd.io",
    ".crio.io",
    "scheduling.koordinator.sh",
    ".workload.openshift.io",
)
BEGINNINGS = ("io.kubernetes.cri-o.devices", "io.kubernetes.cri-o.unifiedcgroup")


class Spelling(NamedTuple):
    setting: str
    keys: tuple[str, ...]  # tried in order within each scope
    parser: Parser  # returns None for a value that leaves the setting alone, and may return Partly
    scopes: tuple[str, ...] = ("/container.{}", "/pod", "")
    any_case: bool = False  # the parser wants lower case
    final: bool = False  # the spellings after it do not override it, even in a narrower scope
    hidden_by: str = ""  # a key that bayplan does not honour, but that hides this one's wider scopes


def for_cgroup_file(key: str) -> Spelling | None:
    """`key` has no scope."""
    if not key.endswith(CGROUP_FILE) or "." not in (file := key.removesuffix(CGROUP_FILE)):
        return None
    return Spelling("cgroup", (key,), lambda value: tuning.cgroup_keys({file: value}), ("/{}", ""))


def _injector(name: str, setting: str, parser: Parser) -> Spelling:
    return Spelling(setting, (f"{name}.noderesource.dev", f"{name}.nri.io"), parser)


def _crio(name: str, setting: str, parser: Parser, *scopes: str) -> Spelling:
    return Spelling(setting, (f"{name}.crio.io",), parser, scopes, any_case=True)


def _nri_plugins(name: str, setting: str, parser: Parser, *, final: bool = False) -> Spelling:
    return Spelling(setting, (name + POLICY,), parser, final=final)


SPELLINGS = (
    Spelling(
        "rlimits",
        ("ulimits.noderesource.dev", "ulimits.nri.containerd.io"),
        peer_values.ulimits,
        ("/container.{}",),
    ),
    _injector("devices", "devices", peer_values.injected),
    _injector("scheduling-policy", "realtime", peer_values.scheduling),
    _injector("memory-policy", "memory_policy", peer_values.memory_policy),
    Spelling("devices", ("devices.crio.io", "io.kubernetes.cri-o.Devices"), devices.parse, ("",)),
    Spelling(
        "cgroup",
        ("unified-cgroup.crio.io", "io.kubernetes.cri-o.UnifiedCgroup"),
        peer_values.unified,
        ("/{}",),
    ),
    _crio("cpu-load-balancing", "load_balancing", disabling(False, True), "/{}", ""),
    _crio("cpu-quota", settings.OPT_IN, disabling(True, None), "/{}", ""),
    _crio(
        "irq-load-balancing", "interrupts", disabling(tuning.OFF, tuning.ON, tuning.HOUSEKEEPING), "/{}", ""
    ),
    _crio("cpu-c-states", "wake_latency", peer_values.c_states, ""),
    _crio("cpu-freq-governor", "governor", tuning.governor, ""),
    _crio("cpu-shared", "plus_shared", peer_values.cpu_shared, "/{}"),
    # In the order in which topology-aware decides.
    _nri_plugins("cpu.preserve", "cpus", flag(settings.UNTOUCHED), final=True),
    _nri_plugins("prefer-reserved-cpus", "cpus", flag(settings.RESERVED), final=True),
    _nri_plugins("prefer-shared-cpus", "cpus", flag(settings.SHARED), final=True),
    _nri_plugins("require-isolated-cpus", "cpus", flag(settings.ISOLATED)),
    _nri_plugins("prefer-isolated-cpus", "cpus", flag(settings.PREFER_ISOLATED)),
    _nri_plugins("prefer-reserved-cpus", NOT_RESERVED, flag(None, True)),
    _nri_plugins("prefer-shared-cpus", NOT_SHARED, flag(None, True)),
    _nri_plugins("memory.preserve", "bind_memory", flag(False)),
    _nri_plugins("hide-hyperthreads", "smt", flag(False, True)),
    _nri_plugins("prefer-cpu-priority", "core_type", peer_values.priority),
    _nri_plugins("memory-type", "memory_type", peer_values.memory_types),
    _nri_plugins("topologyhints", "numa", peer_values.hints, final=True),
    _nri_plugins("strict.topologyhints", "numa", flag(settings.RESTRICTED)),
    _nri_plugins("pick-resources-by-hints", "prefer", flag("devices")),
    _nri_plugins("unlimited-burstable", "locality", peer_values.topology_level),
    Spelling(BALLOON, (BALLOON_KEY,), lambda name: name or None),
    Spelling(
        "memory_policy",
        ("policy.memory-policy.nri.io",),
        peer_values.memory_policy,
        ("/container.{}", ""),
        hidden_by="class.memory-policy.nri.io",
    ),
    Spelling("cores", ("scheduling.koordinator.sh/resource-spec",), peer_values.bind_policy, ("",)),
    Spelling("numa", ("scheduling.koordinator.sh/numa-topology-spec",), peer_values.numa_policy, ("",)),
)
