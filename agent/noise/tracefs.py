"""Trace instances: buffers of the command's own, which leave any other tracing alone."""

import bisect
import contextlib
import ctypes
import os
import re
import select
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from agent import files
from agent.noise import ring
from agent.noise.ring import Event
from agent.topology import cpulist
from agent.topology.cpulist import Mask

_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432  # the same on every architecture that Kubernetes runs on
_FSCONFIG_CMD_CREATE, _CLOEXEC = 6, 1
_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # its inode
_PAGES_AT_ONCE = 256  # of all CPUs together, so that a flood of events cannot hold up the watch


class Mount(NamedTuple):
    descriptor: int | None = None
    missing: str = ""  # why there is none

    @property
    def folder(self) -> str:
        """It is the same in a child that inherits the descriptor."""
        return f"/proc/self/fd/{self.descriptor}"


@contextlib.contextmanager
def mounted(root: str) -> Iterator[Mount]:
    mount = _open(root)
    try:
        yield mount
    finally:
        if mount.descriptor is not None:
            os.close(mount.descriptor)


def _open(root: str) -> Mount:
    usual = os.path.join(root, "sys/kernel/tracing")
    try:
        if root == "/" and os.stat("/proc/self/ns/pid").st_ino != _FIRST_PID_NAMESPACE:
            return Mount(missing="it has the host's process ids, and this command has others")
        if root == "/" and not os.path.isdir(f"{usual}/instances"):
            return Mount(_mount_nowhere())
        return Mount(os.open(usual, os.O_RDONLY | os.O_DIRECTORY))
    except OSError as error:
        return Mount(missing=f"it is not mounted, and cannot be: {error.strerror}")


def _mount_nowhere() -> int:
    """A mount that is attached to no folder ends with its last descriptor."""
    libc = ctypes.CDLL(None, use_errno=True)

    def call(*arguments: int | bytes) -> int:
        result = libc.syscall(*(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments))
        if result < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return int(result)

    context = call(_FSOPEN, b"tracefs", _CLOEXEC)
    try:
        call(_FSCONFIG, context, _FSCONFIG_CMD_CREATE, 0, 0, 0)
        return call(_FSMOUNT, context, _CLOEXEC, 0)
    finally:
        os.close(context)


class Instance:
    """Raises OSError or ValueError if the kernel lacks what it needs. Whoever names the folder removes it.

    `stack` closes its files. `spare` are the CPUs that it may disturb.
    """

    def __init__(self, stack: contextlib.ExitStack, folder: str, cpus: Mask, spare: Mask) -> None:
        self._stack, self._folder, self._spare = stack, folder, spare
        self._layouts: dict[int, ring.Layout] = {}
        self._pending: list[Event] = []
        os.mkdir(folder)
        self._set("tracing_on", "0")
        self._set("trace_clock", "mono")
        self._set("tracing_cpumask", cpulist.render_hex(cpus))
        self._pages = ring.Pages(files.read(f"{folder}/events/header_page") or "")
        # An instance inherits the machine's options. An older kernel lacks some.
        for option, value in {"overwrite": "1", "record-cmd": "0", "pause-on-trace": "0"}.items():
            with contextlib.suppress(FileNotFoundError):
                self._set(f"options/{option}", value)
        with contextlib.suppress(OSError):
            self._set("buffer_percent", "0")  # `wait` returns at the first event
            # A buffer is resized by a worker on its own CPU, so those of pinned CPUs keep their size.
            for cpu in cpulist.members(spare & ~cpus):
                self._set(f"per_cpu/cpu{cpu}/buffer_size_kb", "1")
        self._stop_at_exit(cpulist.lowest(cpus))
        self._buffers = {
            cpu: self._open(f"per_cpu/cpu{cpu}/trace_pipe_raw", os.O_RDONLY | os.O_NONBLOCK)
            for cpu in cpulist.members(cpus)
        }

    def ignore(self, threads: Iterable[int]) -> None:
        """The kernel then drops the switches among these threads and their future children (Linux 5.7)."""
        self._set("options/event-fork", "1")
        with contextlib.suppress(FileNotFoundError):
            descriptor = self._open("set_event_notrace_pid", os.O_WRONLY)
            rest = "".join(f"{thread} " for thread in threads).encode()
            while rest:
                rest = rest[os.write(descriptor, rest) :]

    def start(self, events: Mapping[str, Sequence[str]], optional: tuple[str, ...] = ()) -> None:
        """An event may be missing if its name starts with one of `optional`."""
        for name, fields in events.items():
            description = files.read(f"{self._folder}/events/{name}/format")
            if description is None and name.startswith(optional):
                continue
            layout = ring.Layout(name, description or "", fields)
            self._layouts[layout.id] = layout
            self._set(f"events/{name}/enable", "1")
        self._set("tracing_on", "1")

    def stop(self) -> None:
        self._set("tracing_on", "0")

    def wait(self, seconds: float) -> list[Event]:
        """Reads the spare CPUs that get events within that time. Waiting on a CPU costs it an interrupt."""
        cpus = {descriptor: cpu for cpu, descriptor in self._buffers.items() if self._spare >> cpu & 1}
        waiting = select.poll()
        for descriptor in cpus:
            waiting.register(descriptor, select.POLLIN)
        return self._read([cpus[descriptor] for descriptor, _ in waiting.poll(1000 * seconds)])

    def read(self) -> list[Event]:
        """Returns what is new, and keeps it for `take`. It may leave some in the kernel for the next call."""
        return self._read(list(self._buffers))

    def take(self, until: int) -> list[Event]:
        """Those that have been read, up to that time and in order."""
        self._pending.sort(key=_time)
        count = bisect.bisect_right(self._pending, until, key=_time)
        taken, self._pending = self._pending[:count], self._pending[count:]
        return taken

    def lost(self) -> int:
        texts = (files.read(f"{self._folder}/per_cpu/cpu{cpu}/stats") or "" for cpu in self._buffers)
        return sum(map(int, re.findall(r"(?:overrun|dropped events): *([0-9]+)", "\n".join(texts))))

    def _read(self, cpus: list[int]) -> list[Event]:
        found = []
        for cpu in cpus:
            with contextlib.suppress(BlockingIOError):
                for _ in range(max(_PAGES_AT_ONCE // len(cpus), 4)):
                    if not (page := os.read(self._buffers[cpu], self._pages.size)):
                        break
                    found += self._pages.events(page, cpu, self._layouts)
        self._pending += found
        return found

    def _stop_at_exit(self, cpu: int) -> None:
        """Closing `free_buffer` stops the tracing, even if the cleanup process is killed too.

        It would also resize every CPU's buffer, which an open `trace` file prevents. One is opened on each
        side of it, since kernels differ in the order in which they close the files of a killed process.
        """
        self._set("options/disable_on_free", "1")
        self._open(f"per_cpu/cpu{cpu}/trace", os.O_RDONLY)
        self._open("free_buffer", os.O_WRONLY)
        self._open(f"per_cpu/cpu{cpu}/trace", os.O_RDONLY)

    def _open(self, name: str, flags: int) -> int:
        descriptor = os.open(f"{self._folder}/{name}", flags)
        self._stack.callback(os.close, descriptor)
        return descriptor

    def _set(self, name: str, value: str) -> None:
        files.set_attribute(f"{self._folder}/{name}", value)


def _time(event: Event) -> int:
    return event.time
