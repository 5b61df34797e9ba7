"""Single facts from /proc."""

import os
import re

from agent import files
from agent.topology import cpulist, sysfs
from agent.topology.cpulist import Mask
from agent.workload import version_numbers

# In the kernel's order.
_RLIMITS = (
    *("cpu", "fsize", "data", "stack", "core", "rss", "nproc", "nofile"),
    *("memlock", "as", "locks", "sigpending", "msgqueue", "nice", "rtprio", "rttime"),
)


def boot_id(root: str) -> str:
    return files.read(os.path.join(root, "proc/sys/kernel/random/boot_id")) or ""


def release(root: str) -> tuple[int, ...]:
    """Empty if it is not known."""
    return version_numbers(files.read(os.path.join(root, "proc/sys/kernel/osrelease")) or "")


def nr_open(root: str) -> int:
    text = files.read(os.path.join(root, "proc/sys/fs/nr_open")) or ""
    return int(text) if text.isdecimal() else 1024 * 1024  # the kernel's default


def possible_cpus(root: str) -> Mask:
    """All that can ever be online in this boot. A cpuset that lists them needs no change after hotplug."""
    return cpulist.parse(files.read(os.path.join(root, sysfs.CPU, "possible")) or "") | sysfs.present(root)


def balanced(root: str) -> Mask | None:
    """The CPUs that are in a scheduler domain. None on a kernel that keeps no statistics."""
    if not (text := files.read(os.path.join(root, "proc/schedstat"))):
        return None
    return cpulist.of(int(cpu) for cpu in re.findall(r"^cpu([0-9]+) .*\ndomain", text, re.MULTILINE))


def rlimits(root: str, pid: int) -> dict[str, str]:
    """A process's limits by type, as "soft:hard". The file is open to all, unlike prlimit()."""
    lines = (files.read(os.path.join(root, f"proc/{pid}/limits")) or "").splitlines()[1:]
    return {kind: ":".join(line[26:].split()[:2]) for kind, line in zip(_RLIMITS, lines, strict=False)}
