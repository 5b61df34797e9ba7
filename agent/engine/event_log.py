"""What has happened, on its way to the history, the log and the counters.

An event only leaves a reference here. Words are found, and files written, after its reply.
"""

import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from agent.placement import groups
from agent.placement.records import ADOPTED, PROVISIONAL, Grant, NamedPool, Refused
from agent.state.history import Entry, Repeat
from agent.topology import cpulist
from agent.topology.cpulist import Mask, named, render

_MOST_WAITING = 10_000  # where nobody collects them, as in a simulation
_MOST_REPAIRS = 1000
_LONGEST = 2000


class EventLog:
    def __init__(self, mode: str) -> None:
        self._mode = str(mode)
        self._waiting: deque[Callable[[], Entry | None]] = deque(maxlen=_MOST_WAITING)
        self._repairs: deque[str] = deque(maxlen=_MOST_REPAIRS)
        self._listeners: list[Callable[[], None]] = []

    def subscribe(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, event: str, message: str, grant: Grant | None = None, *, level: str = "info") -> None:
        """`event` becomes a metric's label, so it is a fixed word. `level` is info, warning or error."""
        self._put(partial(_entry, time.time(), event, message, grant, level))

    def add_changes(self, pairs: Iterable[tuple[Grant | None, Grant | None]]) -> None:
        """Each grant as it was and as it is."""
        for old, new in pairs:
            has_moved = old and new and (old.widened != new.widened or old.unit != new.unit)
            if not (old and new) or old.placement is not new.placement or has_moved:
                self._put(partial(_change, time.time(), old, new))

    def add_pool_change(self, name: str, old: NamedPool | None, cpus: Mask) -> None:
        self._put(partial(_pool_change, time.time(), name, old, cpus))

    def add_refusal(self, row: Refused, earlier: Refused | None, container_id: str) -> None:
        self._put(partial(_refusal, time.time(), row, earlier, container_id))

    def add_repair(self, what: str, grant: Grant | None = None) -> None:
        self.add("repaired", what, grant, level="warning")
        self._repairs.append(f"{grant.label}: {what}" if grant else what)

    def take_repairs(self) -> list[str]:
        repairs = list(self._repairs)
        self._repairs.clear()
        return repairs

    def take(self, most: int) -> list[Entry]:
        """From the `most` that have waited longest."""
        found = (self._waiting.popleft()() for _ in range(min(most, len(self._waiting))))
        return [_clipped(entry._replace(mode=self._mode)) for entry in found if entry]

    def _put(self, make: Callable[[], Entry | None]) -> None:
        self._waiting.append(make)
        for listener in self._listeners:
            listener()


def _clipped(entry: Entry) -> Entry:
    return type(entry)(entry.time, *(text[:_LONGEST] for text in entry[1:]))


def _entry(when: float, event: str, message: str, grant: Grant | None, level: str = "info") -> Entry:
    if grant is None:
        return Entry(when, event, message, level)
    who = grant.namespace, grant.pod, grant.name, grant.uid, grant.id
    what = grant.request.pool, render(grant.cpus), render(grant.placement.mems)
    return Entry(when, event, message, level, *who, *what, cpu_pool=grant.request.named_pool)


def _refusal(when: float, row: Refused, earlier: Refused | None, container_id: str) -> Entry:
    """The kubelet retries every few seconds, so the history gets only the 10th, the 100th and so on."""
    who = row.namespace, row.pod, row.name, row.uid, container_id
    entry = Entry(when, "refused", f"{row.event} refused: {row.message}", "warning", *who)
    if earlier is None or _cause(earlier) != _cause(row):
        return entry
    if re.fullmatch("10+", str(row.times)):
        return entry._replace(message=f"{row.event} refused {row.times} times: {row.message}")
    return Repeat(*entry)


def _cause(row: Refused) -> tuple[str, str]:
    """Without numbers and lists of CPUs, which change with the other pods."""
    return row.event, re.sub(r"s? ?[0-9][0-9,.-]*", "", row.message)


def _change(when: float, old: Grant | None, new: Grant | None) -> Entry | None:
    if old and new:
        if old.widened != new.widened and old.unit and old.request.is_local and new.request.is_local:
            return _widened_or_narrowed(when, new)
        before, after = _holdings(old), _holdings(new)
        return _entry(when, "changed", f"from {before} to {after}", new) if before != after else None
    if new:
        fresh = new.phase == PROVISIONAL and new.why.basis != ADOPTED
        message = "; ".join([f"{'gets' if fresh else 'has'} {_holdings(new)}", *new.notes])
        return _entry(when, "granted" if fresh else "adopted", message, new)
    if old and old.placement.holds_any:
        return _entry(when, "freed", f"gives back {_holdings(old)}", old)
    return None


def _widened_or_narrowed(when: float, grant: Grant) -> Entry:
    unit = render(grant.unit)
    if grant.widened:
        return _entry(when, "widened", f"runs on all shared CPUs, until there is room within {unit}", grant)
    return _entry(when, "narrowed", f"runs on the shared CPUs within {unit}", grant)


def _pool_change(when: float, name: str, old: NamedPool | None, cpus: Mask) -> Entry | None:
    had = cpulist.of(old.cpu_order) if old else 0
    if had == cpus:
        return None
    growth = cpus.bit_count() - had.bit_count()
    event = "grew" if growth > 0 else "shrank" if growth < 0 else "changed"
    before, after = (named("CPU", each) if each else "no CPUs" for each in (had, cpus))
    return Entry(when, event, f"pool {name}: from {before} to {after}", cpus=render(cpus), cpu_pool=name)


def _cpus(grant: Grant) -> str:
    if grant.cpus:
        return named("CPU", grant.cpus)
    if name := grant.request.named_pool:
        return f"the CPUs of pool {name}"
    if unit := groups.unit_of(grant):
        return f"the shared CPUs within {render(unit)}"
    return f"{grant.request.pool} CPUs"


def _holdings(grant: Grant) -> str:
    return ", ".join(_parts(grant))


def _parts(grant: Grant) -> Iterator[str]:
    yield _cpus(grant)
    if grant.placement.mems:
        yield named("memory node", grant.placement.mems)
    yield from (device.path for device in grant.devices)
    if grant.request.profile:
        yield f"profile {grant.request.profile}"
