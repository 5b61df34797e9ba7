"""What the kernel says of a plugin's processes, and the hardships of a cold start."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from agent import files


def family(pid: int) -> list[int]:
    """The process and all below it."""
    parents = {}
    for name in filter(str.isdecimal, files.names("/proc")):
        if stat := files.read(f"/proc/{name}/stat"):
            parents[int(name)] = int(stat.rpartition(")")[2].split()[1])
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found


def _total(paths: Iterable[Path], *keys: str) -> int:
    lines = (line.partition(":") for path in paths for line in (files.read(str(path)) or "").splitlines())
    return sum(int(value.split()[0]) for key, _, value in lines if key in keys)


def _of_threads(pids: list[int], name: str) -> list[Path]:
    return [path for pid in pids for path in Path(f"/proc/{pid}/task").glob(f"*/{name}")]


def resident_mib(pids: list[int]) -> float:
    """Pages that they share count once for each."""
    return _total((Path(f"/proc/{pid}/status") for pid in pids), "VmRSS") / 1024


def switches(pids: list[int]) -> int:
    return _total(_of_threads(pids, "status"), "voluntary_ctxt_switches", "nonvoluntary_ctxt_switches")


def read_mib(pids: list[int]) -> float:
    """From the disk itself."""
    return _total((Path(f"/proc/{pid}/io") for pid in pids), "read_bytes") / 2**20


def cpu_ms(pids: list[int]) -> float:
    texts = (files.read(str(path)) or "0" for path in _of_threads(pids, "schedstat"))
    return sum(int(text.split()[0]) for text in texts) / 1e6


def mapped_files(pid: int) -> set[str]:
    lines = (line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return {line[5] for line in lines if line[5:] and line[5].startswith("/")}


def evict(paths: Iterable[str]) -> None:
    """From the page cache. What another process has mapped stays, as the relay's interpreter does."""
    for path in filter(os.path.isfile, paths):
        with open(path, "rb") as file:
            os.fdatasync(file.fileno())  # a dirty page would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def saturated() -> Iterator[None]:
    """One busy loop for each CPU, which ends by itself if this process is killed."""
    loop = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: sum(range(99999))"
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            spinner = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", loop], stdout=subprocess.PIPE)
            )
            stack.callback(spinner.kill)
            spinner.stdout.readline()
        yield
