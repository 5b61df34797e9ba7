"""Draws the machine: a box for each socket, a row for each cache, and a mark for each CPU."""

import itertools
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from agent.cli import terminal
from agent.gen.rpc.bayplan import v1
from agent.text import printable
from agent.topology import cpulist
from agent.topology.cpulist import Mask, parse
from agent.topology.machine import DRAM, RAM

POOL_STYLES = {"shared": "green", "reserved": "blue", "isolated": "magenta"}

_COLOURS = ("yellow", "cyan", "bright_red", "bright_blue", "bright_magenta", "bright_green", "white")
_BAR = 10
_LIST = 16  # the least room that a row leaves for its CPUs' numbers


class Marks(NamedTuple):
    shared: str
    reserved: str
    isolated: str
    idle: str
    full: str
    empty: str
    corners: str
    across: str
    down: str


UNICODE = Marks("·", "#", "+", "_", "█", "░", "┌┐└┘", "─", "│")
ASCII = Marks(".", "#", "+", "_", "=", ".", "++++", "-", "|")


class Owner(NamedTuple):
    key: str
    style: str


def owners(containers: Sequence[v1.Container]) -> dict[str, Owner]:
    """By id, lettered in the order of their CPUs. Past 52, every key has two letters, and so on."""
    pinned = [each for each in containers if each.exclusive_cpus]
    pinned.sort(key=lambda each: cpulist.lowest(parse(each.exclusive_cpus)))
    alphabets = [string.ascii_uppercase + string.ascii_lowercase]
    if len(pinned) > 52:
        alphabets = [string.ascii_uppercase]
        while 26 ** len(alphabets) < len(pinned):
            alphabets.append(string.ascii_lowercase)
    keys = map("".join, itertools.product(*alphabets))
    return {
        each.id: Owner(key, f"black on {colour}")
        for each, key, colour in zip(pinned, keys, itertools.cycle(_COLOURS), strict=False)
    }


def size(amount: int) -> str:
    unit, shift = next((it for it in (("Ti", 40), ("Gi", 30), ("Mi", 20)) if amount >> it[1]), ("Ki", 10))
    return f"{amount / (1 << shift):.1f}".removesuffix(".0") + unit if amount else "0"


class Picture:
    def __init__(self, status: v1.Status, marks: Marks, width: int) -> None:
        self.owners = owners(status.containers)
        self._status, self._marks, self._room = status, marks, width - 4
        topology, pools = status.topology or v1.Topology(), status.pools or v1.Pools()
        online = parse(pools.online)
        # An agent of an earlier release, still running after an upgrade, sends no topology.
        self._sockets = [*map(parse, topology.sockets)] or [online]
        self._caches = [*map(parse, topology.caches)] or [online]
        self._cores = [*map(parse, topology.cores)] or [1 << cpu for cpu in cpulist.members(online)]
        self._efficient = parse(topology.efficient)
        self._cell = max((len(owner.key) for owner in self.owners.values()), default=1)
        self._cells: dict[int, tuple[str, str]] = {}
        for pool in "shared", "isolated", "reserved":
            self._paint(getattr(pools, pool), getattr(marks, pool) * self._cell, POOL_STYLES[pool])
        for each in status.containers:
            if owner := self.owners.get(each.id):
                self._paint(each.exclusive_cpus, *owner)
                self._paint(each.idle_cpus, marks.idle * self._cell, owner.style)

    def lines(self) -> Iterator[Text]:
        nodes = self._status.nodes
        boxes = {
            f"socket {number}": [line for node in nodes for line in self._node(node, socket)]
            for number, socket in enumerate(self._sockets)
        }
        boxes["no CPUs"] = [line for node in nodes if not node.cpus for line in self._memory(node)]
        inner = max(*map(len, boxes), *map(len, itertools.chain(*boxes.values())))
        (a, b, c, d), across, down = tuple(self._marks.corners), self._marks.across, self._marks.down
        for title, body in boxes.items():
            if body:
                rest = across * (inner - len(title) - 1)
                yield Text.assemble((f"{a}{across} ", "dim"), (title, "bold"), (f" {rest}{b}", "dim"))
                for line in body:
                    padding = " " * (inner - len(line))
                    yield Text.assemble((down, "dim"), " ", line, padding, " ", (down, "dim"))
                yield Text.assemble((f"{c}{across * (inner + 2)}{d}", "dim"))
        yield from terminal.flow(Text(), list(self._legend()), 0, self._room + 4)

    def _paint(self, cpus: str, mark: str, style: str) -> None:
        self._cells |= dict.fromkeys(cpulist.members(parse(cpus)), (mark, style))

    def _legend(self) -> Iterator[Text]:
        used = {mark for mark, _ in self._cells.values()}
        for pool, style in POOL_STYLES.items():
            if (mark := getattr(self._marks, pool) * self._cell) in used:
                yield Text.assemble((mark, style), f" {pool}")
        if first := next(iter(self.owners.values()), None):
            yield Text.assemble(first, " a container's own")
        if (idle := self._marks.idle * self._cell) in used:
            yield Text(f"{idle} kept idle")
        yield Text("(a mark is a CPU, a group a core)", "dim")

    def _node(self, node: v1.Node, socket: Mask) -> Iterator[Text]:
        if not (cpus := parse(node.cpus) & socket):
            return
        yield from self._memory(node)
        digits = len(str(len(self._caches) - 1))
        for number, cache in enumerate(self._caches):
            for kind, part in ("P", ~self._efficient), ("E", self._efficient):
                if here := cpus & cache & part:
                    title = f"  cache {number:<{digits}}" + (f" {kind}" if self._efficient else "")
                    yield from self._rows(f"{title}  ", [core for core in self._cores if core & here])

    def _rows(self, title: str, cores: list[Mask]) -> Iterator[Text]:
        step = max(core.bit_count() for core in cores) * self._cell + 1
        fitting = max((self._room - len(title) - _LIST - 1) // step, 1)
        count = len(cores) if len(cores) <= fitting else 1 << fitting.bit_length() - 1
        for start in range(0, len(cores), count):
            row, chunk = Text(" " * len(title) if start else title), cores[start : start + count]
            for core in chunk:
                for cpu in cpulist.members(core):
                    row.append(*self._cells.get(cpu, ("?" * self._cell, "")))
                row.append(" ")
            row.pad_right(len(title) + count * step + 1 - len(row))
            row.append(_shortened(cpulist.render(cpulist.union(chunk)), self._room - len(row)), "dim")
            yield row

    def _memory(self, node: v1.Node) -> Iterator[Text]:
        digits = max(len(str(each.id)) for each in self._status.nodes)
        title = Text.assemble((f"node {node.id:<{digits}}", "bold"))
        gauges = [self._gauge(each, node) for each in node.memory] or [Text("no memory", "dim")]
        return terminal.flow(title, gauges, len(title) + 2, self._room)

    def _gauge(self, memory: v1.Memory, node: v1.Node) -> Text:
        name = node.memory_type if memory.kind == RAM and node.memory_type != DRAM else memory.kind
        name = printable(name)
        if not memory.total:
            return Text(f"{name} of unknown size", "dim")
        filled = min(-(-memory.charged * _BAR // memory.total), _BAR)
        kept = memory.total - memory.allocatable
        return Text.assemble(
            f"{name} ",
            (self._marks.full * filled, "yellow"),
            (self._marks.empty * (_BAR - filled), "dim"),
            f" {size(memory.charged)} of {size(memory.total)}",
            f" ({size(kept)} reserved)" if kept else "",
        )


def _shortened(cpus: str, room: int) -> str:
    """Some machines number their CPUs across the nodes, which makes for long lists."""
    if len(cpus) <= room or cpus.count(",") < 2:
        return cpus
    first, *middle, last = cpus.split(",")
    while middle and len(",".join([first, *middle, "...", last])) > room:
        middle.pop()
    return ",".join([first, *middle, "...", last])
