"""The host's processes."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from agent import files
from agent.host import proc_stat


class Process(NamedTuple):
    pid: int
    started: str  # it tells this process from a later one with the same id
    command: list[str]


def commands(root: str) -> list[list[str]]:
    return [command for pid in _pids(root) if (command := _command(root, pid))]


def named(root: str, pattern: re.Pattern[str]) -> Iterator[Process]:
    """Root's processes whose name matches. The kernel keeps only 15 characters of a name."""
    for pid in _pids(root):
        # The name comes first, since reading a command line waits for a process whose memory is locked.
        name = _read(root, pid, "comm")
        if name is not None and not pattern.search(name):
            continue
        if _status(root, pid, "Uid")[:1] in ([], ["0"]) and (command := _command(root, pid)):
            yield Process(pid, _start_time(root, pid), command)


def is_running(root: str, process: Process) -> bool:
    return os.path.exists(f"{root}/proc/{process.pid}") and _start_time(root, process.pid) == process.started


def is_in_a_pod(root: str, pid: int) -> bool:
    """Or in any container that has process ids of its own."""
    return len(_status(root, pid, "NSpid")) > 1 or "kubepods" in (_read(root, pid, "cgroup") or "")


def sees_file(root: str, pid: int, path: str) -> bool:
    """Whether one of the process's mounts holds this file of the host's."""
    try:
        device = os.stat(path).st_dev
    except OSError:
        return False
    number, real = f"{os.major(device)}:{os.minor(device)}", os.path.realpath(path) + "/"
    mounts = (line.split() for line in (_read(root, pid, "mountinfo") or "").splitlines())
    # The third field is the device, and the fourth the part of its file system that is mounted.
    return any(fields[2] == number and fields[3].rstrip("/") + "/" in real for fields in mounts)


def working_folder(root: str, pid: int) -> str:
    """A process with fewer capabilities may not ask. Then it is the folder in which systemd starts units."""
    try:
        return os.readlink(f"{root}/proc/{pid}/cwd")
    except OSError:
        return "/"


def _pids(root: str) -> list[int]:
    return sorted(int(name) for name in files.names(os.path.join(root, "proc")) if name.isdecimal())


def _read(root: str, pid: int, name: str) -> str | None:
    return files.read(f"{root}/proc/{pid}/{name}")


def _command(root: str, pid: int) -> list[str]:
    text = _read(root, pid, "cmdline")
    return text.split("\0") if text else []


def _status(root: str, pid: int, key: str) -> list[str]:
    found = re.search(rf"^{key}:(.*)", _read(root, pid, "status") or "", re.MULTILINE)
    return found[1].split() if found else []


def _start_time(root: str, pid: int) -> str:
    _, fields = proc_stat.split(_read(root, pid, "stat") or "")
    return fields[proc_stat.START_TIME] if len(fields) > proc_stat.START_TIME else ""
