"""Removes a run's trace instances and its scratch folder, however the run ends.

A trace instance outlives its maker. So a shell in a session of its own waits for the end of a pipe that only
the command holds, and then removes them. If that shell is killed too, the next run does it.
"""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agent import files
from agent.noise import procfs
from agent.noise.tracefs import Mount

_NAME = re.compile(r"bayplan-noise-([0-9]+)-([0-9]+)(-[a-z]+)?")
# The pipe may close before the command's other files do, and an instance with an open file is busy.
_SCRIPT = """
trap '' HUP INT TERM
read -r _
rm -rf "$1"
for folder in ${2:+"$2"-*}; do
    tries=50
    while [ -d "$folder" ] && ! rmdir "$folder" && [ $((tries -= 1)) -gt 0 ]; do sleep 0.2; done
done
"""


class Workspace(NamedTuple):
    scratch: str  # a folder that does not exist yet
    instances: str  # how the paths of the run's instances start; empty without tracefs
    cleaner: int  # the id of the cleanup process


@contextlib.contextmanager
def workspace(run_dir: str, mount: Mount) -> Iterator[Workspace]:
    name = f"bayplan-noise-{os.getpid()}-{_start_time(os.getpid())}"
    inherited = [] if mount.descriptor is None else [mount.descriptor]
    scratch = os.path.abspath(f"{run_dir}/{name}")
    instances = f"{mount.folder}/instances/{name}" if inherited else ""
    with subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "cleanup", scratch, instances],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '/bin')}"},
        pass_fds=inherited,
        start_new_session=True,
    ) as cleaner:
        yield Workspace(scratch, instances, cleaner.pid)


def remove_stale(space: Workspace) -> None:
    """What earlier runs have left. A run that is still going keeps its own."""
    for path in _stale(os.path.dirname(space.scratch)):
        shutil.rmtree(path, ignore_errors=True)
    for path in _stale(os.path.dirname(space.instances)):
        with contextlib.suppress(OSError):
            os.rmdir(path)


def _stale(folder: str) -> Iterator[str]:
    for name in files.names(folder):
        if (match := _NAME.fullmatch(name)) and _start_time(int(match[1])) != int(match[2]):
            yield f"{folder}/{name}"


def _start_time(pid: int) -> int | None:
    """None if the process has ended."""
    try:
        stat = procfs.parse_stat(Path(f"/proc/{pid}/stat").read_bytes())
    except OSError:
        return None
    return stat.started if stat and not stat.is_exiting else None
