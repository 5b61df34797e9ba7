"""Keeps device interrupts off some CPUs: those that exist, and through the default mask those to come."""

import errno
import os

from agent import files
from agent.host import attributes
from agent.host.writer import HostWriter
from agent.state.undo import Undo
from agent.topology import cpulist
from agent.topology.cpulist import Mask

KIND = attributes.Kind("interrupts", other_writer=True)
# The errors for the timer's interrupt, and for the managed ones of a device with a queue for each CPU.
PLACED_BY_KERNEL = (errno.EIO, errno.EPERM)


def default_file(root: str) -> str:
    return os.path.join(root, "proc/irq/default_smp_affinity")


def default(root: str) -> Mask:
    """The CPUs that a new interrupt may come to."""
    return cpulist.parse_hex(files.read(default_file(root)) or "0")


def _numbers(root: str) -> list[int]:
    return sorted(int(name) for name in files.names(os.path.join(root, "proc/irq")) if name.isdecimal())


def _folder(root: str, number: int) -> str:
    return os.path.join(root, f"proc/irq/{number}")


def _file(root: str, number: int) -> str:
    return f"{_folder(root, number)}/smp_affinity_list"


def steer(
    writer: HostWriter, root: str, banned: Mask, fallback: Mask, online: Mask
) -> tuple[attributes.Outcome, dict[int, int]]:
    """Also returns the errno of each interrupt that would not move, which is no failure of the whole.

    `fallback` is for an interrupt that has no online CPU left.
    """
    values = _wanted(root, writer.undo, banned, fallback, online)
    outcome = attributes.converge(writer, KIND, values, verify=True)
    failures, unmoved = {}, {}
    for path, why in outcome.failures.items():
        if path == default_file(root):
            failures[path] = why
        else:
            unmoved[int(os.path.basename(os.path.dirname(path)))] = outcome.codes[path] or 0
    unrestored = {
        path: why for path, why in outcome.unrestored.items() if outcome.codes[path] not in PLACED_BY_KERNEL
    }
    return attributes.Outcome(failures, outcome.repaired, unrestored), unmoved


def _wanted(root: str, undo: Undo, banned: Mask, fallback: Mask, online: Mask) -> dict[str, str]:
    path = default_file(root)
    _follow_other_writers(undo, path)
    if not banned or (text := attributes.original(undo, KIND, path)) is None:
        return {}
    usual = cpulist.parse_hex(text)
    fallback = (usual & fallback) or fallback

    def narrowed(cpus: Mask) -> Mask:
        return cpulist.without(cpus, banned, fallback, online)

    values = {path: cpulist.hex_like(text, narrowed(usual))} if usual & banned else {}
    for path in (_file(root, number) for number in _numbers(root)):
        if (cpus := cpulist.parse(attributes.original(undo, KIND, path) or "")) & banned:
            values[path] = cpulist.render(narrowed(cpus))
    return values


def _follow_other_writers(undo: Undo, path: str) -> None:
    """CRI-O takes and returns its own CPUs in the default mask, so bayplan must return only what it took."""
    record, now = undo.records.get(path), files.read(path)
    if record and record.value and now and not attributes.is_ours(path, record, now):
        taken = cpulist.parse_hex(record.before) & ~cpulist.parse_hex(record.value)
        before = cpulist.hex_like(now, cpulist.parse_hex(now) | taken)
        undo.write({path: record._replace(before=before, value=now, was=now)})


def reaches(root: str, number: int, cpus: Mask) -> bool:
    """Of an interrupt's affinity, the kernel may use only a part."""
    if not cpulist.parse(files.read(_file(root, number)) or "") & cpus:
        return False
    effective = cpulist.parse(files.read(f"{_folder(root, number)}/effective_affinity_list") or "")
    return not effective or bool(effective & cpus)


def reaching(root: str, cpus: Mask) -> list[int]:
    return [number for number in _numbers(root) if reaches(root, number, cpus)]


def described(root: str, number: int) -> str:
    """Its number, with the names under which drivers have requested it."""
    folder = _folder(root, number)
    names = [name for name in files.names(folder) if os.path.isdir(f"{folder}/{name}")]
    return f"{number} ({', '.join(names)})" if names else str(number)
