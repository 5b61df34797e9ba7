"""A CPU's idle states and frequency."""

import os

from agent import files
from agent.host import attributes
from agent.policy import tuning
from agent.policy.tuning import Frequency, Tuning
from agent.policy.values import listed
from agent.topology import cpulist, sysfs
from agent.topology.cpulist import Mask

KIND = attributes.Kind("power", may_return=True)

_LATENCY = "power/pm_qos_resume_latency_us"
_GOVERNOR = "cpufreq/scaling_governor"
# These read as what the driver has made of them: a step of its table, or less under a thermal limit.
ENDS = ("cpufreq/scaling_min_freq", "cpufreq/scaling_max_freq")
_LATENCY_WORDS = {0: "n/a", tuning.ANY_LATENCY: "0"}


def _file(root: str, cpu: int, name: str) -> str:
    return os.path.join(root, sysfs.CPU, f"cpu{cpu}", name)


def wanted(root: str, asked: Tuning, running: Mask, held: Mask) -> dict[str, tuple[str, str]]:
    """The setting and the value, by path. A sibling that is kept idle may sleep, but shares the clock."""
    values = {}
    if (latency := asked.wake_latency) is not None:
        for cpu in cpulist.members(running):
            values[_file(root, cpu, _LATENCY)] = "wake_latency", _LATENCY_WORDS.get(latency, str(latency))
    for cpu in cpulist.members(held) if asked.governor or any(asked.frequency) else ():
        # The CPUs of one policy share their files.
        folder = os.path.realpath(_file(root, cpu, "cpufreq"))
        if asked.governor:
            values[f"{folder}/{os.path.basename(_GOVERNOR)}"] = "governor", asked.governor
        for name, end in zip(ENDS, asked.frequency, strict=True):
            if end:
                values[f"{folder}/{os.path.basename(name)}"] = "frequency", str(end)
    return values


def obstacle(root: str, asked: Tuning, held: Mask, *, is_pool: bool = False) -> tuple[str, str] | None:
    """The setting that these CPUs cannot have, and why."""
    clocked = ""  # the setting to name if a CPU's clock cannot be set at all
    if asked.governor:
        clocked = "governor"
    elif any(asked.frequency):
        clocked = "frequency"
    for cpu in cpulist.members(held):
        if asked.wake_latency is not None and not os.path.exists(_file(root, cpu, _LATENCY)):
            return "wake_latency", f"CPU {cpu} has no {_LATENCY}; drop the setting, or use another node"
        if clocked and (found := _clock_obstacle(root, asked, cpu, held, is_pool=is_pool)):
            return found[0] or clocked, found[1]
    return None


def with_own_clocks(root: str, cpus: Mask) -> Mask:
    """Those of these CPUs that share their clock with no other CPU than these."""
    return cpulist.of(cpu for cpu in cpulist.members(cpus) if not _on_same_clock(root, cpu) & ~cpus)


def _on_same_clock(root: str, cpu: int) -> Mask:
    words = (files.read(_file(root, cpu, "cpufreq/affected_cpus")) or "").split()
    return cpulist.of(int(word) for word in words if word.isdecimal())


def _clock_obstacle(
    root: str, asked: Tuning, cpu: int, held: Mask, *, is_pool: bool
) -> tuple[str, str] | None:
    def words(name: str) -> list[str]:
        return (files.read(_file(root, cpu, f"cpufreq/{name}")) or "").split()

    if not (governors := words("scaling_available_governors")):
        return "", f"CPU {cpu} has no cpufreq driver; drop the setting, or let the kernel control frequencies"
    if others := _on_same_clock(root, cpu) & ~held:
        remedy = "request all CPUs of a clock, with cores.bayplan: whole"
        if is_pool:
            remedy = "give the pool all CPUs of a clock, with its key cpus"
        return "", f"CPU {cpu} shares its clock with {cpulist.named('CPU', others)}; {remedy}"
    if asked.governor and asked.governor not in governors:
        return "governor", f"CPU {cpu} has no such governor; use {listed(governors)}"
    ends = [word for name in ("cpuinfo_min_freq", "cpuinfo_max_freq") for word in words(name)]
    can = Frequency(*map(int, ends)) if len(ends) == 2 and all(map(str.isdecimal, ends)) else None
    if can and not all(can.least <= end <= can.most for end in asked.frequency if end):
        return "frequency", f"CPU {cpu} runs at {can}; stay within that"
    # The kernel takes an end that crosses the other, and then ignores it.
    least, most = (
        given or int(next(iter(words(os.path.basename(end))), 0))
        for given, end in zip(asked.frequency, ENDS, strict=True)
    )
    if least > most > 0:
        return "frequency", f"on CPU {cpu} that would be {Frequency(least, most)}; give both ends"
    return None


def frequency_of(root: str, cpu: int) -> Frequency:
    ends = (files.read(_file(root, cpu, end)) or "" for end in ENDS)
    return Frequency(*(int(end) if end.isdecimal() else 0 for end in ends))


def actual(root: str, name: str, cpus: Mask) -> str:
    """A setting as the CPUs have it now. Where they differ, each value once."""
    found: dict[str, None] = {}
    for cpu in cpulist.members(cpus):
        if name == "frequency":
            text = str(frequency_of(root, cpu))
        elif name == "governor":
            text = files.read(_file(root, cpu, _GOVERNOR)) or ""
        else:
            word = files.read(_file(root, cpu, _LATENCY)) or ""
            text = word and tuning.show_latency({v: k for k, v in _LATENCY_WORDS.items()}.get(word, word))
        found[text] = None
    return ", ".join(found)
