"""A checkpoint without the values of plugins' variables, which may be licence keys.

It is rebuilt from its rows, since a file's free pages and its log still hold deleted rows.
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path

from agent.bundle.secrets import MARK
from agent.state import copies
from agent.state.database import Damaged, Database, digest


def redacted(path: str) -> bytes:
    """Raises Damaged, OSError or sqlite3.Error."""
    with tempfile.TemporaryDirectory(prefix="bayplan-") as scratch:
        generation, found = copies.read(path, os.path.join(scratch, "old"))
    rows = {key: _without_values(row) if key[0] == "grant" else row for key, row in found.items()}
    total = 0
    for key, row in rows.items():
        total ^= digest(key, row)
    with tempfile.TemporaryDirectory(prefix="bayplan-") as scratch:
        with contextlib.closing(Database(os.path.join(scratch, "new"))) as new:
            new.rewrite(rows, generation, total)
        return Path(new.path).read_bytes()


def _without_values(row: str) -> str:
    try:
        grant = json.loads(row)
        for allocation in grant.get("allocations", ()):
            if "variables" in allocation:
                allocation["variables"] = dict.fromkeys(allocation["variables"].keys(), MARK.decode())
    except (ValueError, TypeError, AttributeError):
        raise Damaged("a grant cannot be read") from None
    return json.dumps(grant, separators=(",", ":"))
