"""Keeps kernel files at the values that the grants call for, and puts back those that no grant needs.

What is wanted is worked out anew from all grants each time. So containers share a file without counting,
and the first run after a crash is the replay.
"""

import errno
import os
from collections.abc import Collection, Mapping

from agent import files
from agent.cgroups import partitions, systemd
from agent.state.undo import Record, Undo

# The kubelet rewrites a pod's quota at a resize. Its latest value is the one to put back, not its first.
_QUOTAS = ("cpu.max", "cpu.cfs_quota_us")
_GONE = (errno.ENOENT, errno.ENODEV)


def converge(
    undo: Undo, wanted: Mapping[str, str], *, thorough: bool, one_way: Collection[str] = ()
) -> dict[str, str]:
    """Returns what went wrong, by path. Only a thorough run looks at files that should be right already.

    `one_way` files are never put back, since their owner writes them when bayplan lets go.
    """
    records: dict[str, Record | None] = {}
    writes = {}
    for path, value in wanted.items():
        record = undo.records.get(path)
        if record and record.value == value and not thorough:
            continue
        if (now := files.read(path)) is None:
            records[path] = None
        elif not _holds(path, now, value):
            before = record.before if record and not path.endswith(_QUOTAS) else now
            before = value if path in one_way else before
            records[path], writes[path] = Record(before, value, _unmanaged(path, value)), value
        elif record is None:
            records[path] = Record(now, value)
        elif record.value != value:
            records[path] = Record(record.before, value, _unmanaged(path, value))
    undo.write(records)
    failures = _write(writes)
    return failures | _put_back(undo, wanted)


def _put_back(undo: Undo, wanted: Mapping[str, str]) -> dict[str, str]:
    records: dict[str, Record | None] = {}
    writes = {}
    for path, (before, value, _) in reversed(undo.records.items()):
        if path in wanted or value is None or path.endswith(partitions.FILES):
            continue
        now = files.read(path)
        records[path] = None
        if now is None or _holds(path, before, value):
            continue
        if path.endswith(_QUOTAS) and not _holds(path, now, value):
            continue
        writes[path] = before
        if not _unmanaged(path, before):
            records[path] = Record(before, None, settled=False)
    failures = _write(writes)
    undo.write({path: record for path, record in records.items() if path not in failures})
    return failures


def unsettled(undo: Undo) -> dict[str, Record]:
    return {path: record for path, record in undo.records.items() if not record.settled}


def tell_systemd(path: str, record: Record) -> None:
    """Blocks, and touches nothing of the agent's, so it can run in a thread. Raises OSError."""
    wanted = systemd.property_for(path, record.before if record.value is None else record.value)
    # For a slice that has ended, systemd would make up a new one and keep the setting until a reboot.
    if wanted and os.path.exists(path):
        systemd.set_property(wanted)


def settle(undo: Undo, path: str, told: Record) -> None:
    if undo.records.get(path) == told:
        undo.write({path: None if told.value is None else told._replace(settled=True)})


def _holds(path: str, text: str, value: str) -> bool:
    return (text.partition(" ")[0] if path.endswith(_QUOTAS) else text) == value


def _unmanaged(path: str, value: str) -> bool:
    return systemd.property_for(path, value) is None


def _write(values: Mapping[str, str]) -> dict[str, str]:
    failures = {}
    for path, value in values.items():
        try:
            files.set_attribute(path, value)
        except OSError as error:
            if error.errno not in _GONE:
                failures[path] = f"the kernel refuses {value!r} for {path}: {error.strerror}"
    return failures
