"""The kernel's counters and threads. Each `parse_` function is pure, and the others read its file."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from agent import files
from agent.cgroups.tree import Tree
from agent.host import command_line, proc_stat
from agent.noise import ring
from agent.topology import cpulist
from agent.topology.cpulist import Mask

_STEAL_COLUMN = 8
_TICK_NANOSECONDS = 10**9 // os.sysconf("SC_CLK_TCK")

Cgroups = Mapping[int, str]  # a process's, by the number of the hierarchy


class Row(NamedTuple):
    """Of /proc/interrupts or /proc/softirqs."""

    counts: dict[int, int]  # by CPU
    name: str = ""  # an interrupt's device
    chip: str = ""


class Throttling(NamedTuple):
    periods: int = 0
    nanoseconds: int = 0


class Counters(NamedTuple):
    interrupts: Mapping[str, Row] = {}
    softirqs: Mapping[str, Row] = {}  # in the order of their numbers
    steal: Mapping[int, int] = {}  # nanoseconds by CPU
    throttling: Mapping[str, Throttling] = {}  # by container; the pod's own has no name


class Stat(NamedTuple):
    name: str
    cpu: int  # where it ran last, however long ago
    started: int = 0  # it tells this thread from a later one with the same id
    is_kernel: bool = False
    is_exiting: bool = False
    nanoseconds: int = 0  # that it has run, on any CPU
    runs: int = 0


class Boot(NamedTuple):
    """The CPUs that boot parameters protect."""

    nohz_full: Mask = 0
    rcu_nocbs: Mask = 0
    managed_irq: Mask = 0


def parse_table(text: str, cpus: Mask) -> dict[str, Row]:
    """The header says which CPUs have a column: in /proc/interrupts, only the online ones do."""
    header, *lines = text.split("\n")
    numbers = [int(word.removeprefix("CPU")) for word in header.split()]
    columns = [(column, cpu) for column, cpu in enumerate(numbers) if cpus >> cpu & 1]
    rows = {}
    for line in lines:
        label, _, rest = line.partition(":")
        cells = rest.split(None, len(numbers))
        # Some rows, such as ERR, have one count for the whole machine.
        if len(cells) >= len(numbers) and all(cells[column].isdecimal() for column, _ in columns):
            *chip, name = re.split(r"\s{2,}", "".join(cells[len(numbers) :]).strip())
            counts = {cpu: int(cells[column]) for column, cpu in columns}
            rows[label.strip()] = Row(counts, name, " ".join(chip))
    return rows


def parse_steal(text: str, cpus: Mask) -> dict[int, int]:
    rows = (line.split() for line in re.findall(r"^cpu[0-9].*", text, re.MULTILINE))
    ticks = {int(row[0].removeprefix("cpu")): int(row[_STEAL_COLUMN]) for row in rows}
    return {cpu: count * _TICK_NANOSECONDS for cpu, count in ticks.items() if cpus >> cpu & 1}


def parse_throttling(text: str) -> Throttling:
    values = {key: int(value) for key, value in re.findall(r"^(\w+) ([0-9]+)$", text, re.MULTILINE)}
    nanoseconds = values.get("throttled_time", 1000 * values.get("throttled_usec", 0))  # cgroup v1, or v2
    return Throttling(values.get("nr_throttled", 0), nanoseconds)


def parse_stat(raw: bytes) -> Stat | None:
    name, fields = proc_stat.split(ring.text(raw))
    if len(fields) <= proc_stat.LAST_CPU:
        return None
    flags = int(fields[proc_stat.FLAGS])
    return Stat(
        name=name,
        cpu=int(fields[proc_stat.LAST_CPU]),
        started=int(fields[proc_stat.START_TIME]),
        is_kernel=bool(flags & proc_stat.PF_KTHREAD),
        is_exiting=bool(flags & proc_stat.PF_EXITING),
        nanoseconds=(int(fields[proc_stat.USER_TIME]) + int(fields[proc_stat.SYSTEM_TIME]))
        * _TICK_NANOSECONDS,
    )


def parse_cgroups(text: str) -> dict[int, str]:
    rows = re.findall(r"^([0-9]+):[^:\n]*:(.*)$", text, re.MULTILINE)
    return {int(number): path.removesuffix(" (deleted)") for number, path in rows}


def parse_boot(text: str, nohz_full: Mask, online: Mask) -> Boot:
    found = command_line.parse(text, online.bit_length() - 1)
    rcu = cpulist.union(each.cpus for each in found if each.name == command_line.RCU_NOCBS)
    managed = cpulist.union(each.cpus for each in found if command_line.MANAGED_IRQ in each.flags)
    return Boot(nohz_full, rcu | nohz_full, managed)  # one implies the other


def parse_symbols(kallsyms: bytes, addresses: Collection[int]) -> dict[int, str]:
    if not addresses:
        return {}
    pattern = rb"\n0*(%b) \w (\S+)" % b"|".join(b"%x" % each for each in addresses)
    return {int(address, 16): ring.text(name) for address, name in re.findall(pattern, b"\n" + kallsyms)}


class Proc:
    """A thread may end at any moment. Whatever is asked about it is then None."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._folder = tree, os.path.join(tree.host_root, "proc")

    def counters(self, cpus: Mask, cgroups: Mapping[str, str]) -> Counters:
        return Counters(
            parse_table(self._text("interrupts"), cpus),
            parse_table(self._text("softirqs"), cpus),
            parse_steal(self._text("stat"), cpus),
            {name: self._throttling(cgroup) for name, cgroup in cgroups.items()},
        )

    def processes(self) -> Iterator[tuple[int, list[int]]]:
        """Each with its threads."""
        for name in filter(str.isdecimal, files.names(self._folder)):
            yield int(name), [int(each) for each in files.names(f"{self._folder}/{name}/task")]

    def stat(self, thread: int, times_on: Mask = 0) -> Stat | None:
        """If its last CPU is among `times_on`, it gets the scheduler's exact figures, where there are any."""
        stat = parse_stat(self._bytes(f"{thread}/task/{thread}/stat"))
        if stat and times_on >> stat.cpu & 1:
            figures = self._text(f"{thread}/task/{thread}/schedstat").split()
            if len(figures) == 3 and int(figures[2]):
                return stat._replace(nanoseconds=int(figures[0]), runs=int(figures[2]))
        return stat

    def cgroups(self, thread: int) -> Cgroups | None:
        found = parse_cgroups(self._text(f"{thread}/task/{thread}/cgroup"))
        # Cgroup v1 shows the root cgroup for a thread that is exiting.
        if self._tree.version == 1 and ((stat := self.stat(thread)) is None or stat.is_exiting):
            return None
        return found or None

    def boot(self, nohz_full: Mask, online: Mask) -> Boot:
        return parse_boot(self._text("cmdline"), nohz_full, online)

    def symbols(self, addresses: Collection[int]) -> dict[int, str]:
        """Empty if kernel.kptr_restrict hides the addresses."""
        return parse_symbols(self._bytes("kallsyms"), addresses) if addresses else {}

    def is_fixed(self, interrupt: str) -> bool:
        """Newer kernels make the affinity read-only if only they may place the interrupt."""
        try:
            return not os.stat(f"{self._folder}/irq/{interrupt}/smp_affinity_list").st_mode & 0o200
        except OSError:
            return False

    def _throttling(self, cgroup: str) -> Throttling:
        """crun sets the quota on its own cgroup too, below the container's."""
        texts = (files.read(self._tree.file(each, "cpu.stat")) for each in self._tree.layers(cgroup))
        return max((parse_throttling(text or "") for text in texts), default=Throttling())

    def _text(self, name: str) -> str:
        return files.read(f"{self._folder}/{name}") or ""

    def _bytes(self, name: str) -> bytes:
        try:
            with open(f"{self._folder}/{name}", "rb", buffering=0) as file:
                return file.read()
        except OSError:
            return b""
