"""A checkpoint without the values of plugins' variables, which may be licence keys.

It is rebuilt from its rows, since a file's free pages and its log still hold deleted rows.
"""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from agent.bundle.secrets import MARK
from agent.state.database import Damaged, Database, Key, digest

_ATTEMPTS = 3  # a copy is torn if the agent commits meanwhile


def redacted(path: str) -> bytes:
    """Raises Damaged, OSError or sqlite3.Error."""
    generation, found = _read(path)
    rows = {key: _without_values(row) if key[0] == "grant" else row for key, row in found.items()}
    total = 0
    for key, row in rows.items():
        total ^= digest(key, row)
    with tempfile.TemporaryDirectory(prefix="bayplan-") as scratch:
        with contextlib.closing(Database(os.path.join(scratch, "new"))) as new:
            new.rewrite(rows, generation, total)
        return Path(new.path).read_bytes()


def _read(path: str) -> tuple[int, dict[Key, str]]:
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(Damaged):
            return _read_copy(path)
    return _read_copy(path)


def _read_copy(path: str) -> tuple[int, dict[Key, str]]:
    """Opening the original would change it, and could block the agent."""
    with tempfile.TemporaryDirectory(prefix="bayplan-") as scratch:
        copy = shutil.copyfile(path, os.path.join(scratch, "copy"))
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(f"{path}-wal", f"{copy}-wal")
        with contextlib.closing(Database(copy)) as database:
            return database.read()


def _without_values(row: str) -> str:
    try:
        grant = json.loads(row)
        for allocation in grant.get("allocations", ()):
            if "variables" in allocation:
                allocation["variables"] = dict.fromkeys(allocation["variables"].keys(), MARK.decode())
    except (ValueError, TypeError, AttributeError):
        raise Damaged("a grant cannot be read") from None
    return json.dumps(grant, separators=(",", ":"))
