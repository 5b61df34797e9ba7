"""Recent decisions on disk: one JSON object a line, in a current file and an older one.

It is apart from the checkpoint, so that it costs a commit nothing and can be read without the agent.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

EVENTS = (
    *("granted", "adopted", "changed", "freed", "refused", "repaired", "released", "repinned", "tuned"),
    *("widened", "narrowed", "grew", "shrank"),
)

FILE = "history.jsonl"
OLDER = f"{FILE}.1"
MOST_BYTES = 4 << 20  # of each file; about 12,000 entries, or several for each container of a full node


class Entry(NamedTuple):
    time: float
    event: str
    message: str
    level: str = "info"  # or warning, or error
    namespace: str = ""
    pod: str = ""
    container: str = ""
    uid: str = ""
    id: str = ""
    pool: str = ""
    cpus: str = ""  # those that it has to itself
    mems: str = ""
    mode: str = "apply"
    cpu_pool: str = ""  # the named pool that it is about, or of which its container is a member

    @property
    def sentence(self) -> str:
        label = f"{self.namespace}/{self.pod}/{self.container}: " if self.pod or self.container else ""
        return f"{label}{self.message}{' (only observed)' if self.mode == 'observe' else ''}"


class Repeat(Entry):
    """A refusal that the history has already. It is only counted and logged."""


def append(folder: str, entries: Iterable[Entry]) -> None:
    """Raises OSError. There is no fsync: power loss may cost the last lines."""
    lines = "".join(map(_line, entries)).encode()
    path = os.path.join(folder, FILE)
    with contextlib.suppress(FileNotFoundError):
        if os.stat(path).st_size + len(lines) >= MOST_BYTES:
            os.replace(path, os.path.join(folder, OLDER))
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
        size = file.tell()
        torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # as a full disk leaves it
        file.write(b"\n" + lines if torn else lines)


def _line(entry: Entry) -> str:
    fields = entry._asdict()
    if not entry.cpu_pool:  # most have none, and the file's size is limited
        del fields["cpu_pool"]
    return json.dumps(fields, separators=(",", ":")) + "\n"


def read(folder: str) -> Iterator[Entry]:
    """Oldest first, without the lines that are damaged. Raises OSError."""
    for name in OLDER, FILE:
        with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, name), "rb") as file:
            yield from filter(None, map(_entry, file))


def _entry(line: bytes) -> Entry | None:
    try:
        entry = Entry(**{name: value for name, value in json.loads(line).items() if name in Entry._fields})
        return entry if 0 <= entry.time < 1e11 and all(isinstance(text, str) for text in entry[1:]) else None
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
