"""What to do about each source of noise. No remedy adds a setting that the container has. No I/O."""

import re
from typing import NamedTuple

from agent.noise.procfs import Boot
from agent.noise.target import Owner, Pinned


class Remedy(NamedTuple):
    text: str
    setting: str = ""  # the one to add, with its value
    boot_parameter: str = ""


_VALUES = {"exec-cpus": "housekeeping"}  # every other one is turned off
_NEED_A_PARTITION = "host-processes", "load-balancing"
_CANNOT = "bayplan cannot move it"
_RECONCILE = "run `bayplan reconcile`, and see `bayplan explain`"
_BETWEEN_CPUS = {
    "RES": "another CPU sends it to wake a thread here",
    "CAL": "another CPU sends it to wake a thread, or to have the kernel do something here",
    "TLB": "another CPU sends it after changing the memory mappings of a process that runs here",
}

UNKNOWN = Remedy("it ended before its cgroup could be read, and may be the pod's own probe or exec")
STEAL = Remedy(f"{_CANNOT}: the hypervisor ran something else; give this machine dedicated CPUs there")
THROTTLING = Remedy("raise the CPU limit; if `bayplan explain` lists a problem with the quota, follow that")


def _add(container: Pinned, name: str, purpose: str = "") -> Remedy | None:
    """None if it has the setting, or cannot have it."""
    has = container.settings | ({"host-processes"} if "load-balancing" in container.settings else set())
    if name in has or (name in _NEED_A_PARTITION and _has_no_partition(container)):
        return None
    setting = f"{name}: {_VALUES.get(name, 'off')}"
    where = "in a profile that names its runtime handler" if container.virtual else ""
    words = f"add `{setting}` to container {container.name}", where, purpose
    return Remedy(" ".join(filter(None, words)), setting)


def _has_no_partition(container: Pinned) -> bool:
    return container.virtual or "plus-shared" in container.settings


def _boot(parameter: str, effect: str) -> Remedy:
    doctor = "`bayplan doctor` prints it if kernel-work is used"
    return Remedy(f"only the boot parameter {parameter} {effect}; {doctor}", boot_parameter=parameter)


def foreign_thread(container: Pinned, owner: Owner) -> Remedy:
    if owner.untouched:
        return Remedy("its container is `untouched`; let bayplan place it, with `cpus: shared`")
    if owner.kind == "container":
        return Remedy(f"its cpuset should not have these CPUs; {_RECONCILE}")
    if _has_no_partition(container):
        why = "is in a virtual pod" if container.virtual else "has `plus-shared`"
        return Remedy(f"set that thread's own affinity: bayplan cannot, as container {container.name} {why}")
    return _add(container, "host-processes") or Remedy(f"it should have been kept away; {_RECONCILE}")


def probe(container: Pinned, cpu: int) -> Remedy:
    has_shared = "plus-shared" in container.settings
    if not (has_shared or container.beyond_first_core):
        return Remedy(f"container {container.name} has one core; with a second, `exec-cpus` can keep it away")
    if remedy := _add(container, "exec-cpus"):
        return remedy
    if has_shared or container.beyond_first_core >> cpu & 1:
        return Remedy(f"unless it has set its own affinity, it should have been kept away; {_RECONCILE}")
    return Remedy("this is the housekeeping core, which runs probes; keep busy threads off it")


def kernel_thread(container: Pinned, name: str, cpu: int, boot: Boot) -> Remedy:
    if name.startswith(("irq/", "napi/")):
        return _add(container, "interrupts") or Remedy(f"{_CANNOT}: it runs where its interrupt arrives")
    if name.startswith("rcuc/"):
        return softirq(container, "RCU", cpu, boot)
    if not re.fullmatch(rf"(?!rcuo)[^/]+/{cpu}(:.*)?", name):  # RCU's offloaded threads are not bound
        return _add(container, "kernel-work") or Remedy(f"it is bound here, or is new; {_RECONCILE}")
    if name.startswith("migration/") and (remedy := _add(container, "kernel-work", "to stop the watchdog")):
        return remedy._replace(text=f"{_CANNOT}, but the watchdog wakes it; {remedy.text}")
    return Remedy(f"{_CANNOT}: the kernel has one on each CPU")


def device_interrupt(container: Pinned, cpu: int, boot: Boot, is_fixed: bool) -> Remedy:
    if container.housekeeping >> cpu & 1:
        return Remedy("this is the housekeeping core, which takes interrupts; keep busy threads off it")
    if not is_fixed and (remedy := _add(container, "interrupts")):
        return remedy
    if boot.managed_irq >> cpu & 1:
        return Remedy(f"{_CANNOT}: the kernel places it, and its queue serves these CPUs")
    managed = _boot("isolcpus=managed_irq", "moves a managed interrupt")
    if is_fixed:
        return managed
    return managed._replace(text=f"it has not moved, and `bayplan explain` says why; {managed.text}")


def cpu_interrupt(container: Pinned, label: str) -> Remedy:
    """One that belongs to no device."""
    if label == "NMI" and (remedy := _add(container, "kernel-work", "to stop the watchdog")):
        return remedy
    return Remedy(f"{_CANNOT}: {_BETWEEN_CPUS.get(label, 'it is meant for this very CPU')}")


def tick(cpu: int, boot: Boot) -> Remedy:
    if boot.nohz_full >> cpu & 1:
        return Remedy(f"{_CANNOT}: the tick stops only while a CPU runs one thread and has no timer due")
    return _boot("nohz_full=", "stops the tick")


def softirq(container: Pinned, name: str, cpu: int, boot: Boot) -> Remedy:
    remedy = None
    if name == "TIMER":
        return tick(cpu, boot)
    if name == "RCU" and not boot.rcu_nocbs >> cpu & 1:
        return _boot("rcu_nocbs=", "moves RCU callbacks")
    if name == "SCHED":
        remedy = _add(container, "load-balancing", "and pin each of its threads")
    elif name not in ("RCU", "HRTIMER"):  # the others finish the work of devices
        remedy = _add(container, "interrupts", "in case a device raises it")
    if name == "NET_RX":
        remedy = remedy or _add(container, "kernel-work", "in case RPS sends packets here")
    return remedy or Remedy(f"{_CANNOT}: it follows from what runs or arrives on this CPU")
