"""Keeps device interrupts off some CPUs: those that exist, and through the default mask those to come."""

import errno
import os

from agent import files
from agent.host import attributes
from agent.state.undo import Undo
from agent.topology import cpulist
from agent.topology.cpulist import Mask

# The kernel alone places the timer's interrupts, and the managed ones of a device with a queue for each CPU.
KIND = attributes.Kind("interrupts", other_writer=True, tolerated=(errno.EIO, errno.EPERM))


def default_file(root: str) -> str:
    return os.path.join(root, "proc/irq/default_smp_affinity")


def _files(root: str) -> list[str]:
    folder = os.path.join(root, "proc/irq")
    return [f"{folder}/{name}/smp_affinity_list" for name in files.names(folder) if name.isdecimal()]


def wanted(root: str, undo: Undo, banned: Mask, fallback: Mask) -> dict[str, str]:
    """`fallback` is for an interrupt that has no CPU left."""
    path = default_file(root)
    _follow_other_writers(undo, path)
    if not banned or (text := attributes.original(undo, KIND, path)) is None:
        return {}
    default = cpulist.parse_hex(text)
    fallback = (default & fallback) or fallback
    values = {path: _padded_like(text, (default & ~banned) or fallback)} if default & banned else {}
    for path in _files(root):
        if (cpus := cpulist.parse(attributes.original(undo, KIND, path) or "")) & banned:
            values[path] = cpulist.render((cpus & ~banned) or fallback)
    return values


def _padded_like(text: str, cpus: Mask) -> str:
    """The kernel pads a mask to its number of CPUs, and a value must read back as it was written."""
    words = text.count(",") + 1
    padding = 1 << (32 * words)  # a bit above all words, which the slice cuts off again
    return cpulist.render_hex(cpus | padding)[-len(text) :]


def _follow_other_writers(undo: Undo, path: str) -> None:
    """CRI-O takes and returns its own CPUs in the default mask, so bayplan must return only what it took."""
    record, now = undo.records.get(path), files.read(path)
    if record and record.value and now and not attributes.is_ours(path, record, now):
        taken = cpulist.parse_hex(record.before) & ~cpulist.parse_hex(record.value)
        before = _padded_like(now, cpulist.parse_hex(now) | taken)
        undo.write({path: record._replace(before=before, value=now, was=now)})


def reaching(root: str, cpus: Mask) -> int:
    """How many interrupts may come to these CPUs."""
    return sum(1 for path in _files(root) if cpulist.parse(files.read(path) or "") & cpus)
