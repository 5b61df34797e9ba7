"""Keeps kernel files at the values that the grants call for, and puts back those that no grant needs.

What is wanted is worked out anew from all grants each time. So containers share a file without counting,
and the first run after a crash is the replay.
"""

import errno
import os
from collections.abc import Mapping
from typing import NamedTuple

from agent import files
from agent.host import systemd
from agent.host.writer import HostWriter
from agent.state.undo import Record, Undo

ANNOUNCED = "announced"  # the kind of a record that only has systemd told
_QUOTAS = ("cpu.max", "cpu.cfs_quota_us")
_GONE = (errno.ENOENT, errno.ENODEV)


class Kind(NamedTuple):
    """Files that are looked after together."""

    name: str
    other_writer: bool = False  # another program writes them too, and its latest value is the one to put back
    never_restored: bool = False  # their owner writes them again when bayplan stops
    may_return: bool = False  # one that cannot be read may come back with bayplan's value, as a CPU's do
    blank: str = ""  # means the same as an empty value, which a cpuset with processes does not take


class Outcome(NamedTuple):
    failures: dict[str, str]  # by path
    repaired: list[str]  # the paths that somebody else had changed
    unrestored: Mapping[str, str] = {}  # the failures to put a file back, which cost no container anything
    codes: Mapping[str, int | None] = {}  # the errno of each failure of either kind


def converge(writer: HostWriter, kind: Kind, wanted: Mapping[str, str], *, verify: bool) -> Outcome:
    """Only with `verify` does it look at files that should be right already."""
    undo = writer.undo
    if not (wanted or undo.of(kind.name)):
        return Outcome({}, [])
    records: dict[str, Record | None] = {}
    writes = {}
    drifted = []
    for path, value in wanted.items():
        record = undo.records.get(path)
        known = record is not None and record.value == value
        if known and not verify:
            continue
        if (now := files.attribute(path)) is None:
            records[path] = record if kind.may_return else None
            continue
        if not _holds(path, now, value):
            writes[path] = value
            if known:
                drifted.append(path)
        elif known:
            continue
        before = value if kind.never_restored else _original(kind, path, record, now)
        systemd_knows = (record is None and path not in writes) or systemd.call_for(path, value) is None
        records[path] = Record(kind.name, before, value, now, systemd_knows)
    undo.write(records)
    failures = _write(writer, writes)
    repaired = [path for path in drifted if path not in failures and not kind.other_writer]
    unrestored = _put_back(writer, kind, wanted)
    codes = {path: error.errno for path, error in (failures | unrestored).items()}
    return Outcome(_described(failures), repaired, _described(unrestored), codes)


def original(undo: Undo, kind: Kind, path: str) -> str | None:
    """What the file would hold without bayplan. None if there is no such file."""
    now = files.attribute(path)
    return None if now is None else _original(kind, path, undo.records.get(path), now)


def in_force(undo: Undo, kind: Kind) -> dict[str, str]:
    return {path: record.value for path, record in undo.of(kind.name).items() if record.value is not None}


def _original(kind: Kind, path: str, record: Record | None, now: str) -> str:
    if record is None:
        return now
    if record.substituted:
        return record.before if now == record.was else now
    changed_by_owner = kind.other_writer and not is_ours(path, record, now)
    return now if changed_by_owner else record.before


def is_ours(path: str, record: Record, now: str) -> bool:
    """An agent can die between a record and its write, and then the file holds what it did before."""
    return record.value is not None and (_holds(path, now, record.value) or now == record.was)


def _put_back(writer: HostWriter, kind: Kind, wanted: Mapping[str, str]) -> dict[str, OSError]:
    undo = writer.undo
    records: dict[str, Record | None] = {}
    writes: dict[str, str] = {}
    for path, record in reversed(undo.of(kind.name).items()):
        if path in wanted or (record.value is None and not record.substituted):
            continue
        if (now := files.attribute(path)) is None:
            records[path] = record if kind.may_return else None
        elif _is_superseded(kind, path, record, now):
            records[path] = None
        else:
            if now != record.before:
                writes[path] = record.before
            if record.value is None:
                systemd_knows = record.systemd_knows
            else:
                systemd_knows = systemd.call_for(path, record.before) is None
            records[path] = Record(kind.name, record.before, None, systemd_knows=systemd_knows)
    failures = _write(writer, writes)
    for path in [path for path, error in failures.items() if error.errno == errno.ENOSPC and kind.blank]:
        done = records[path]
        if done and (done == undo.records[path] or not _write(writer, {path: kind.blank})):
            records[path] = done._replace(was=kind.blank, substituted=True)
            del failures[path]
    undo.write({path: _kept(record) for path, record in records.items() if path not in failures})
    return failures


def _is_superseded(kind: Kind, path: str, record: Record, now: str) -> bool:
    """Whether what the file holds now is somebody else's, and is to stay."""
    if record.substituted:
        return record.systemd_knows and now != record.was
    return kind.never_restored or (
        kind.other_writer and (now == record.before or not is_ours(path, record, now))
    )


def _kept(record: Record | None) -> Record | None:
    """None once nothing is left to do for it."""
    if record and (record.value is not None or record.substituted or not record.systemd_knows):
        return record
    return None


def queue_for_systemd(undo: Undo, values: Mapping[str, str]) -> None:
    """For writes to a container's own cgroup: there is nothing to put back, but systemd must be told."""
    relevant = (path for path, value in values.items() if systemd.call_for(path, value))
    undo.write({path: Record(ANNOUNCED, values[path], None, systemd_knows=False) for path in relevant})


def unknown_to_systemd(undo: Undo) -> dict[str, Record]:
    return {path: record for path, record in undo.records.items() if not record.systemd_knows}


def tell_systemd(writer: HostWriter, path: str, record: Record) -> None:
    """Blocks, and touches nothing of the agent's, so it can run in a thread. Raises OSError."""
    call = systemd.call_for(path, record.before if record.value is None else record.value)
    # For a slice that has ended, systemd would make up a new one and keep the setting until a reboot.
    if call and os.path.exists(path):
        writer.call_systemd(call)


def note_systemd_told(writer: HostWriter, path: str, record: Record) -> None:
    if writer.undo.records.get(path) == record:
        # Until now systemd may have written bayplan's old value again, and it cannot empty the file either.
        if record.substituted:
            _write(writer, {path: record.was})
        writer.undo.write({path: _kept(record._replace(systemd_knows=True))})


def _holds(path: str, text: str, value: str) -> bool:
    return text == value or (path.endswith(_QUOTAS) and text.partition(" ")[0] == value)


def _write(writer: HostWriter, values: Mapping[str, str]) -> dict[str, OSError]:
    """Again while that helps: a frequency's ends, and a budget and its parent's, bound each other."""
    failures = {}
    for path, value in values.items():
        try:
            writer.set_attribute(path, value)
        except OSError as error:
            if error.errno not in _GONE:
                failures[path] = error
    if 0 < len(failures) < len(values):
        return _write(writer, {path: values[path] for path in failures})
    return failures


def _described(failures: Mapping[str, OSError]) -> dict[str, str]:
    return {
        path: f"the kernel refuses a write to {path}: {error.strerror}" for path, error in failures.items()
    }
