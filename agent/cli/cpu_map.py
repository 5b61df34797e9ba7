"""Draws the machine: a box for each socket, a row for each cache, and a symbol for each CPU."""

import itertools
import math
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
_NAMED_POOL_COLOURS = ("cyan", "yellow", "bright_magenta", "bright_red", "bright_blue")
_UNITS = {"Ti": 1 << 40, "Gi": 1 << 30, "Mi": 1 << 20, "Ki": 1 << 10}
_BORDER_WIDTH = 4  # a line and a space on each side
_BAR_WIDTH = 10
_MIN_LIST_WIDTH = 16  # what a row leaves for its CPUs' numbers


class Symbols(NamedTuple):
    shared: str
    reserved: str
    isolated: str
    idle: str
    full: str
    empty: str
    corners: str
    horizontal: str
    vertical: str


UNICODE = Symbols("·", "#", "+", "_", "█", "░", "┌┐└┘", "─", "│")
ASCII = Symbols(".", "#", "+", "_", "=", ".", "++++", "-", "|")


class Owner(NamedTuple):
    """How a pinned container or a named pool is drawn."""

    key: str
    style: str


def owners(containers: Sequence[v1.Container], least_width: int) -> dict[str, Owner]:
    """By id, lettered in the order of their CPUs. Past 52, every key has two letters, and so on."""
    pinned = [each for each in containers if each.exclusive_cpus]
    pinned.sort(key=lambda each: cpulist.lowest(parse(each.exclusive_cpus)))
    alphabets = [string.ascii_uppercase + string.ascii_lowercase]
    if len(pinned) > 52 or least_width > 1:
        alphabets = [string.ascii_uppercase]
        while 26 ** len(alphabets) < len(pinned) or len(alphabets) < least_width:
            alphabets.append(string.ascii_lowercase)
    keys = map("".join, itertools.product(*alphabets))
    return {
        each.id: Owner(key, f"black on {colour}")
        for each, key, colour in zip(pinned, keys, itertools.cycle(_COLOURS), strict=False)
    }


def pool_owners(pools: Sequence[v1.CpuPool], width: int) -> dict[str, Owner]:
    """By name. They are numbered, since the letters are the containers'."""
    colours = itertools.cycle(_NAMED_POOL_COLOURS)
    return {
        pool.name: Owner(f"{number:0{width}}", f"bold {next(colours)}")
        for number, pool in enumerate(pools, 1)
    }


def size(amount: int) -> str:
    if not amount:
        return "0"
    unit = next((unit for unit, scale in _UNITS.items() if amount >= scale), "Ki")
    return f"{amount / _UNITS[unit]:.1f}".removesuffix(".0") + unit


class CpuMap:
    def __init__(self, status: v1.Status, symbols: Symbols, width: int) -> None:
        digits = len(str(len(status.cpu_pools)))
        self.owners = owners(status.containers, digits)
        self._status, self._symbols, self._width = status, symbols, width - _BORDER_WIDTH
        topology, pools = status.topology or v1.Topology(), status.pools or v1.Pools()
        self._sockets = [*map(parse, topology.sockets)]
        self._caches = [*map(parse, topology.caches)]
        self._cores = [*map(parse, topology.cores)]
        self._efficient = parse(topology.efficient)
        self._cell_width = max((len(owner.key) for owner in self.owners.values()), default=digits)
        self.pool_owners = pool_owners(status.cpu_pools, self._cell_width)
        self._cells: dict[int, tuple[str, str]] = {}
        for pool in "shared", "isolated", "reserved":
            self._assign(getattr(pools, pool), getattr(symbols, pool) * self._cell_width, POOL_STYLES[pool])
        for named in status.cpu_pools:
            self._assign(named.cpus, *self.pool_owners[named.name])
        for each in status.containers:
            if owner := self.owners.get(each.id):
                self._assign(each.exclusive_cpus, *owner)
                self._assign(each.idle_cpus, symbols.idle * self._cell_width, owner.style)

    def lines(self) -> Iterator[Text]:
        nodes = self._status.nodes
        boxes = {
            f"socket {number}": [line for node in nodes for line in self._node(node, socket)]
            for number, socket in enumerate(self._sockets)
        }
        boxes["no CPUs"] = [line for node in nodes if not node.cpus for line in self._memory(node)]
        inner = max(*map(len, boxes), *map(len, itertools.chain(*boxes.values())))
        top_left, top_right, bottom_left, bottom_right = tuple(self._symbols.corners)
        horizontal, vertical = self._symbols.horizontal, self._symbols.vertical
        for title, body in boxes.items():
            if body:
                rest = horizontal * (inner - len(title) - 1)
                yield Text.assemble(
                    (f"{top_left}{horizontal} ", "dim"), (title, "bold"), (f" {rest}{top_right}", "dim")
                )
                for line in body:
                    padding = " " * (inner - len(line))
                    yield Text.assemble((vertical, "dim"), " ", line, padding, " ", (vertical, "dim"))
                yield Text.assemble((f"{bottom_left}{horizontal * (inner + 2)}{bottom_right}", "dim"))
        yield from terminal.flow(Text(), list(self._legend()), 0, self._width + _BORDER_WIDTH)

    def _assign(self, cpus: str, symbol: str, style: str) -> None:
        self._cells |= dict.fromkeys(cpulist.members(parse(cpus)), (symbol, style))

    def _legend(self) -> Iterator[Text]:
        used = {symbol for symbol, _ in self._cells.values()}
        for pool, style in POOL_STYLES.items():
            if (symbol := getattr(self._symbols, pool) * self._cell_width) in used:
                yield Text.assemble((symbol, style), f" {pool}")
        for name, owner in self.pool_owners.items():
            if owner.key in used:
                yield Text.assemble(owner, f" pool {name}")
        if first := next(iter(self.owners.values()), None):
            yield Text.assemble(first, " a container's own")
        if (idle := self._symbols.idle * self._cell_width) in used:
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
        step = max(core.bit_count() for core in cores) * self._cell_width + 1
        fitting = max((self._width - len(title) - _MIN_LIST_WIDTH - 1) // step, 1)
        # Cores that need several rows are split at a power of two.
        power_of_two = 1 << (fitting.bit_length() - 1)
        count = len(cores) if len(cores) <= fitting else power_of_two
        for start in range(0, len(cores), count):
            row, chunk = Text(" " * len(title) if start else title), cores[start : start + count]
            for core in chunk:
                for cpu in cpulist.members(core):
                    row.append(*self._cells.get(cpu, ("?" * self._cell_width, "")))
                row.append(" ")
            row.pad_right(len(title) + count * step + 1 - len(row))
            row.append(_shortened(cpulist.render(cpulist.union(chunk)), self._width - len(row)), "dim")
            yield row

    def _memory(self, node: v1.Node) -> Iterator[Text]:
        digits = max(len(str(each.id)) for each in self._status.nodes)
        title = Text.assemble((f"node {node.id:<{digits}}", "bold"))
        bars = [self._memory_bar(each, node) for each in node.memory] or [Text("no memory", "dim")]
        return terminal.flow(title, bars, len(title) + 2, self._width)

    def _memory_bar(self, memory: v1.Memory, node: v1.Node) -> Text:
        name = node.memory_type if memory.kind == RAM and node.memory_type != DRAM else memory.kind
        name = printable(name)
        if not memory.total:
            return Text(f"{name} of unknown size", "dim")
        filled = min(math.ceil(memory.charged * _BAR_WIDTH / memory.total), _BAR_WIDTH)
        reserved = memory.total - memory.allocatable
        return Text.assemble(
            f"{name} ",
            (self._symbols.full * filled, "yellow"),
            (self._symbols.empty * (_BAR_WIDTH - filled), "dim"),
            f" {size(memory.charged)} of {size(memory.total)}",
            f" ({size(reserved)} reserved)" if reserved else "",
        )


def _shortened(cpus: str, width: int) -> str:
    """Some machines number their CPUs across the nodes, which makes for long lists."""
    if len(cpus) <= width or cpus.count(",") < 2:
        return cpus
    first, *middle, last = cpus.split(",")
    while middle and len(",".join([first, *middle, "...", last])) > width:
        middle.pop()
    return ",".join([first, *middle, "...", last])
