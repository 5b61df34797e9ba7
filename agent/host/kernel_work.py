"""The masks that say where the kernel runs its watchdog, and where it processes received packets (RPS)."""

import os
from collections.abc import Iterable, Iterator

from agent import files
from agent.errors import counted
from agent.host import attributes, kernel_threads, threads, workqueues
from agent.host.writer import HostWriter
from agent.topology import cpulist
from agent.topology.cpulist import Mask

_KIND = attributes.Kind("kernel work", other_writer=True)
WATCHDOG = "proc/sys/kernel/watchdog_cpumask"  # a list; all the others are in hex
RPS_DEFAULT = "proc/sys/net/core/rps_default_mask"


def narrow_masks(
    writer: HostWriter, root: str, banned: Mask, fallback: Mask, online: Mask
) -> attributes.Outcome:
    """An RPS mask that is empty stays so, since RPS is off there."""
    undo, wanted, drifted = writer.undo, {}, []
    in_force = attributes.in_force(undo, _KIND)
    for path, _ in _masks(root) if banned else ():
        text = attributes.original(undo, _KIND, path) or ""
        if not (cpus := _parse(path, text)) & banned:
            continue
        # A queue drops offline CPUs, and a value must read back as it was written.
        left = cpulist.without(cpus, banned, fallback, online) & online
        wanted[path] = cpulist.render(left) if path.endswith(WATCHDOG) else cpulist.hex_like(text, left)
        if path in in_force and files.attribute(path) != in_force[path]:
            drifted.append(path)
    outcome = attributes.converge(writer, _KIND, wanted, verify=True)
    return outcome._replace(repaired=[path for path in drifted if path not in outcome.failures])


def reaching(root: str, thread_ids: Iterable[int], cpus: Mask) -> list[str]:
    """The names of all the movable work that may run on these CPUs now."""
    masks = [(os.path.join(root, workqueues.MASK), "workqueues"), *_masks(root)]
    names = {name: None for path, name in masks if _parse(path, files.attribute(path) or "") & cpus}
    there = kernel_threads.movable(root, (each for each in thread_ids if threads.affinity(each) & cpus))
    # The kernel takes an interrupt's thread along whenever the interrupt moves.
    count = sum(1 for thread in there if not thread.name.startswith("irq/"))
    return [*names, *([counted(count, "kernel thread")] if count else [])]


def _masks(root: str) -> Iterator[tuple[str, str]]:
    """Each file's path, and a name for its work."""
    yield os.path.join(root, WATCHDOG), "the watchdog"
    yield os.path.join(root, RPS_DEFAULT), "RPS"
    devices = os.path.join(root, "sys/class/net")
    for device in files.names(devices):
        for queue in files.names(f"{devices}/{device}/queues"):
            if queue.startswith("rx-"):
                yield f"{devices}/{device}/queues/{queue}/rps_cpus", "RPS"


def _parse(path: str, text: str) -> Mask:
    return cpulist.parse(text) if path.endswith(WATCHDOG) else cpulist.parse_hex(text)
