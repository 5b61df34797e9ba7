"""Keeps the kernel's unbound workqueues off some CPUs: for `kernel-work`, and before an isolated partition.

Since Linux 6.8 the kernel moves them for such a partition while it holds the lock of all cpusets, and waits
there for new worker threads. No thread can start while a process is being moved to another cgroup, and that
move waits for the same lock. The node then hangs for good. If the mask lacks the CPUs already, the kernel
moves nothing.
"""

from agent import files
from agent.host.writer import HostWriter
from agent.state.undo import Record
from agent.topology import cpulist
from agent.topology.cpulist import Mask

MASK = "sys/devices/virtual/workqueue/cpumask"
_KIND = "workqueues"


def follow_partitions(root: str) -> bool:
    """Whether the kernel moves them for an isolated partition."""
    return bool(_read(f"{root.rstrip('/')}/{MASK}_requested"))


def keep_off(writer: HostWriter, root: str, banned: Mask, fallback: Mask) -> list[str]:
    """Off the CPUs that are `banned` or isolated, and back on all others. Raises OSError.

    `fallback` is for a mask that has no other CPU. Returns the path, if another program had changed the mask.
    """
    path = f"{root.rstrip('/')}/{MASK}"
    record = writer.undo.records.get(path)
    # Since Linux 6.8 the file itself shows the mask in force, which lacks the isolated CPUs.
    now = _read(f"{path}_requested") or _read(path) if banned or record else 0
    if not now:
        return []
    is_ours = record and cpulist.render_hex(now) in (record.value, record.was)
    before = cpulist.parse_hex(record.before) if record and is_ours else now
    # A write replaces the mask in force, so it has to leave out other programs' partitions too.
    banned |= _read(f"{path}_isolated")
    wanted = before & ~banned or fallback & ~banned or before
    if wanted != now:
        original, value, was = map(cpulist.render_hex, (before, wanted, now))
        writer.undo.write({path: Record(_KIND, original, value, was)})
        writer.set_attribute(path, value)
    if wanted == before:
        writer.undo.write({path: None})
    return [path] if record and wanted != now and record.value != cpulist.render_hex(now) else []


def _read(path: str) -> Mask:
    return cpulist.parse_hex(files.attribute(path) or "0")
