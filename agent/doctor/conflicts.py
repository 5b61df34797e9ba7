"""Findings about conflicts with the kubelet's managers and with other NRI plugins. No I/O."""

import os
import re
from collections.abc import Iterable, Iterator

from agent.doctor.findings import OK, PROBLEM, WARNING, Finding, short_list
from agent.host.kubelet import AMOUNTS, CPU_POLICY, MEMORY_POLICY, RESERVED, Kubelet, Setting
from agent.policy import values
from agent.simulate import quantities
from agent.topology import cpulist
from agent.topology.cpulist import Mask

_MANAGERS = {CPU_POLICY: ("CPU", "none"), MEMORY_POLICY: ("memory", "None")}
_CPUSETS = "cpusets"
# What each sets that bayplan does too.
_PLUGINS = {
    "topology-aware": _CPUSETS,
    "balloons": _CPUSETS,
    "koordlet": _CPUSETS,
    "dracpu": _CPUSETS,
    "cri-resmgr": _CPUSETS,
    "ulimit-adjuster": "rlimits",
    "device-injector": "devices",
    "memory-qos": "cgroup files",
    "memory-policy": "memory policies",
}
# A program is nri-resource-policy-NAME, nri-NAME or 10-NAME, and its pod has a suffix.
# NAME alone counts only where it is not a common word.
_PLUGIN = re.compile(
    rf"(?:(?:^|-)nri-(?:resource-policy-|plugin-)?|^[0-9][0-9]-|^(?!balloons|memory-|topology-))"
    rf"({'|'.join(_PLUGINS)})(?:-|$)"
)


def while_observing(found: Finding) -> Finding:
    """In observe mode the agent changes nothing, so a conflict is only a warning."""
    if found.level != PROBLEM:
        return found
    return found._replace(level=WARNING, remedy=f"before bayplan leaves observe mode, {found.remedy}")


def kubelet(found: Kubelet, reserved: Mask) -> Iterator[Finding]:
    """`reserved` are the CPUs that bayplan reserves."""
    for failure in found.unreadable:
        yield Finding(
            "kubelet", WARNING, f"{failure}, so it was not checked", "make it readable, or correct it"
        )
    if not (found.running or found.settings or found.states):
        yield Finding("kubelet", OK, "none was found")
        return
    conflicts = [finding for key in _MANAGERS for finding in _manager(found, key)]
    yield from conflicts or [Finding("kubelet", OK, "its CPU and memory managers are off")]
    if found.running or found.settings:  # an embedded one, as in k3s, shows only its state
        yield from _reserved(found, reserved)


def _manager(found: Kubelet, key: str) -> Iterator[Finding]:
    noun, off = _MANAGERS[key]
    setting, state = found.settings.get(key, Setting()), found.states.get(key, Setting())
    steps = f"stop the kubelet, delete {state.origin or 'its state file'} and start it; see docs/migration.md"
    if setting.value.lower() not in ("", "none"):
        message = (
            f"its {noun} manager is {setting.value} ({setting.origin}), and would set cpusets against bayplan"
        )
        yield Finding("kubelet", PROBLEM, message, f"set {key} to {off} there, then {steps}")
    elif state.value.lower() not in ("", "none"):
        message = (
            f"its {noun} manager last ran as {state.value} ({state.origin}), "
            "so it either still does or cannot start"
        )
        yield Finding("kubelet", PROBLEM, message, f"with {key} at {off}, {steps}")


def _reserved(found: Kubelet, bayplan_cpus: Mask) -> Iterator[Finding]:
    setting = found.settings.get(RESERVED, Setting())
    try:
        kubelet_cpus = values.cpus(setting.value)
        amount = sum(quantities.parse(found.settings.get(key, Setting()).value or "0") for key in AMOUNTS)
    except ValueError as error:
        yield Finding("kubelet", WARNING, "its reserved CPUs cannot be read", str(error))
        return
    shown = cpulist.named("CPU", bayplan_cpus) if bayplan_cpus else "no CPU"
    if kubelet_cpus and kubelet_cpus != bayplan_cpus:
        named = cpulist.named("CPU", kubelet_cpus)
        message = f"it reserves {named} ({setting.origin}), but bayplan reserves {shown}"
        remedy = f'set cpu.reserved = "{cpulist.render(kubelet_cpus)}", or change the kubelet\'s {RESERVED}'
        yield Finding("kubelet", PROBLEM, message, remedy)
    elif not kubelet_cpus and amount < 1000 * bayplan_cpus.bit_count():
        message = (
            f"it holds back {amount}m, but bayplan reserves {shown}, so too many pods may be scheduled here"
        )
        yield Finding("kubelet", WARNING, message, f'set its {RESERVED} to "{cpulist.render(bayplan_cpus)}"')
    elif kubelet_cpus:
        yield Finding("kubelet", OK, f"it reserves {shown}, as bayplan does")


def plugins(programs: Iterable[str], files: Iterable[str], pods: Iterable[str]) -> Iterator[Finding]:
    """Finds plugins by name, since a runtime does not list them. `pods` are NAMESPACE/NAME."""
    evidence: dict[str, list[str]] = {}
    for kind, names in ("process", programs), ("file", files), ("pod", pods):
        for name in sorted(set(names)):
            if match := _PLUGIN.search(os.path.basename(name)):
                evidence.setdefault(match[1], []).append(f"{kind} {name[:120]}")
    for name, where in evidence.items():
        seen, what = short_list(where), _PLUGINS[name]
        remedy = "take it off this node; bayplan reads its annotations, see docs/migration.md"
        if what == _CPUSETS:
            message = f"{name} sets cpusets too ({seen}), and the runtime fails a container that both set"
            yield Finding("plugins", PROBLEM, message, "take it off this node; see docs/migration.md")
        else:
            message = f"{name} sets {what} too ({seen}), which can fail a pod that has its annotations"
            yield Finding("plugins", WARNING, message, remedy)
    if not evidence:
        yield Finding("plugins", OK, "none is known to set what bayplan sets")
